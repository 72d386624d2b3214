"""Sends acks and nacks as ranges, and remembers each ack until it is known to be committed.

An ack names a queue, its incarnation and a message number, which no other message of that cluster
ever has, so it is safe to repeat on any connection to it. A nack means something only on the
connection that got the delivery: when that ends, the message is requeued anyway.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from broker.client.connection import Connection, Numbering
from broker.client.link import Link, Party, logger
from broker.client.message import RETRY, Disposition, Postponement
from broker.protocol.errors import AccessRefused, BrokerError, ResourceLocked
from broker.protocol.message import Settlement
from broker.ranges import Ranges

_COMMIT_INTERVAL_S = 1.0
_BOUNDS_PER_FRAME = 20_000


class Settles:
    """The settles of one subscription that have yet to be written."""

    def __init__(
        self,
        settler: "Settler",
        connection: Connection,
        queue: str,
        *,
        auto_ack: bool,
        prefetch: int,
    ) -> None:
        self.connection = connection
        self.id = connection.new_id()
        self.queue = queue
        self.numbering = Numbering()
        self.auto_ack = auto_ack
        self.pending: dict[Disposition, Ranges] = {}
        self._settler = settler
        self._count = 0
        self.set_prefetch(prefetch)

    def set_prefetch(self, prefetch: int) -> None:
        # Credit goes back at half the prefetch, so the node refills while the rest is handled.
        self._count_max = prefetch // 2 or 1000

    def settle(self, number: int, how: Disposition) -> None:
        numbers = self.pending.get(how)
        if numbers is None:
            self._settler.expect(self)
            if not self.pending:
                self._count = 0
            numbers = self.pending[how] = Ranges()
        numbers.add(number, number + 1)
        self._count += 1
        if self._count >= self._count_max:
            self._settler.write()


class Settler(Party):
    """Writes every subscription's settles, and sees that acks are committed."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unwritten: dict[Settles, None] = {}
        # The acks of each queue that has uncommitted settles, and how often it has had some.
        self._uncommitted: dict[Numbering, Ranges] = {}
        self._writes = Counter[Numbering]()
        self._committer: asyncio.Task[None] | None = None

    def expect(self, settles: Settles) -> None:
        """Have these written at the end of the loop turn. Raises if they never can be."""
        if not settles.auto_ack:
            self._link.check()
        if not self._unwritten:
            self._link.loop.call_soon(self.write)
        self._unwritten[settles] = None

    def write(self) -> None:
        unwritten = self._unwritten
        self._unwritten = {}
        for settles in unwritten:
            pending = settles.pending
            settles.pending = {}
            for how, numbers in pending.items():
                for bounds in _pieces(numbers):
                    if how is RETRY:
                        settles.connection.send("retry", settles.id, bounds)
                    elif isinstance(how, Postponement):
                        settles.connection.send("postpone", settles.id, how.delay_ms, bounds)
                    else:
                        settles.connection.send("settle", settles.id, how, bounds)
            if not settles.auto_ack:
                self._remember(settles, pending.get(Settlement.ACK, Ranges()))

    def has_acked(self, numbering: Numbering, number: int) -> bool:
        """Whether an ack for that message is on its way."""
        self.write()
        return number in self._uncommitted.get(numbering, ())

    async def commit(self, numbering: Numbering) -> None:
        """Wait until every settle so far in that queue is committed, or raise."""
        self.write()
        if numbering in self._uncommitted:
            await self._link.repeat(partial(self._flush, numbering))

    async def commit_all(self) -> None:
        """A queue that is down fails this, but only once the others have committed."""
        self.write()
        failure = None
        for numbering in list(self._uncommitted):
            try:
                await self.commit(numbering)
            except BrokerError as error:
                failure = error
        if failure:
            raise failure

    async def catch_up(self) -> None:
        """Wait until the settles so far show in the counts of those queues that are running."""
        self.write()
        if self._uncommitted:
            with suppress(BrokerError):
                await self._link.repeat(lambda connection: connection.request("flush", 0))

    def needs_messaging(self) -> bool:
        return bool(self._uncommitted)

    def on_connected(self, connection: Connection) -> None:
        for numbering, acks in self._uncommitted.items():
            _acknowledge(connection, numbering, acks)

    def _remember(self, settles: Settles, acks: Ranges) -> None:
        uncommitted = self._uncommitted.setdefault(settles.numbering, Ranges())
        uncommitted |= acks
        self._writes[settles.numbering] += 1
        connection = self._link.connection
        if connection is not None and connection is not settles.connection:
            _acknowledge(connection, settles.numbering, acks)
        if self._link.failure is None and (self._committer is None or self._committer.done()):
            self._committer = self._link.spawn(self._keep_committing())

    async def _keep_committing(self) -> None:
        while self._uncommitted and self._link.failure is None:
            await asyncio.sleep(_COMMIT_INTERVAL_S)
            with suppress(BrokerError):
                await self.commit_all()

    async def _flush(self, numbering: Numbering, connection: Connection) -> None:
        if (acks := self._uncommitted.get(numbering)) is None:
            return
        writes = self._writes[numbering]
        covered = acks.copy()
        try:
            await connection.request("flush", numbering.queue_id)
        except (AccessRefused, ResourceLocked) as error:
            logger.warning("some acks were refused, so their messages may return: %s", error)
            self._forget(numbering, acks, covered, writes)
            raise
        self._forget(numbering, acks, covered, writes)

    def _forget(self, numbering: Numbering, acks: Ranges, covered: Ranges, writes: int) -> None:
        acks -= covered
        if self._uncommitted.get(numbering) is acks and self._writes[numbering] == writes:
            del self._uncommitted[numbering], self._writes[numbering]


def _acknowledge(connection: Connection, numbering: Numbering, acks: Ranges) -> None:
    if numbering.cluster != connection.cluster:
        return
    for bounds in _pieces(acks):
        connection.send("acknowledge", numbering.queue_id, bounds, numbering.incarnation)


def _pieces(numbers: Ranges) -> Iterator[list[int]]:
    for at in range(0, len(numbers.bounds), _BOUNDS_PER_FRAME):
        yield numbers.bounds[at : at + _BOUNDS_PER_FRAME]
