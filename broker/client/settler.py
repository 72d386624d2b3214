"""Sends acks and nacks as ranges, and remembers each ack until it is known to be committed.

An ack names a queue id and a message number, which no other message ever has, so it is safe to
repeat on any connection. A nack means something only on the connection that got the delivery:
when that ends, the message is requeued anyway.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from broker.client.connection import Connection
from broker.client.link import Link, Party, log
from broker.protocol.errors import BrokerError
from broker.protocol.message import Settlement
from broker.ranges import Ranges

_COMMIT_INTERVAL_S = 1.0
_COMMIT_ATTEMPTS = 3
_BOUNDS_PER_FRAME = 20_000


class Settles:
    """The settles of one subscription that have yet to be written."""

    def __init__(
        self, settler: "Settler", connection: Connection, *, auto_ack: bool, prefetch: int
    ) -> None:
        self.connection = connection
        self.id = connection.new_id()
        self.queue_id = 0
        self.auto_ack = auto_ack
        self.pending: dict[Settlement, Ranges] = {}
        self._settler = settler
        self._count = 0
        # Credit goes back at half the prefetch, so the node refills while the rest is handled.
        self._count_max = prefetch // 2 or 1000

    def settle(self, number: int, how: Settlement) -> None:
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
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unwritten: dict[Settles, None] = {}
        self._uncommitted: dict[int, Ranges] = {}  # Acks, by queue id.
        self._writes = self._committed_writes = 0
        self._failures = 0
        self._committer: asyncio.Task[None] | None = None

    def expect(self, settles: Settles) -> None:
        """Have these written at the end of the loop turn. Raises if they never can be."""
        if not settles.auto_ack:
            self._link.check()
        if not self._unwritten:
            self._link.loop.call_soon(self.write)
        self._unwritten[settles] = None

    def write(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        for settles in unwritten:
            pending, settles.pending = settles.pending, {}
            for how, numbers in pending.items():
                for bounds in _pieces(numbers):
                    settles.connection.send("settle", settles.id, how, bounds)
            if not settles.auto_ack:
                self._remember(settles, pending.get(Settlement.ACK))

    async def commit(self) -> None:
        """Wait until every settle so far is committed, or raise."""
        self.write()
        if self._uncommitted or (self._link.connection and self._committed_writes < self._writes):
            await self._link.repeat(self._flush)

    def needs_messaging(self) -> bool:
        return bool(self._uncommitted)

    def on_connected(self, connection: Connection) -> None:
        self._repeat(connection)

    def _remember(self, settles: Settles, acks: Ranges | None) -> None:
        self._writes += 1
        if acks is None:
            return
        uncommitted = self._uncommitted.setdefault(settles.queue_id, Ranges())
        uncommitted |= acks
        connection = self._link.connection
        if connection is not None and connection is not settles.connection:
            _acknowledge(connection, settles.queue_id, acks)
        if self._link.failure is None and (self._committer is None or self._committer.done()):
            self._committer = self._link.spawn(self._keep_committing())

    def _repeat(self, connection: Connection) -> None:
        for queue_id, acks in self._uncommitted.items():
            _acknowledge(connection, queue_id, acks)

    async def _keep_committing(self) -> None:
        while self._uncommitted and self._link.failure is None:
            await asyncio.sleep(_COMMIT_INTERVAL_S)
            with suppress(BrokerError):
                await self.commit()

    async def _flush(self, connection: Connection) -> None:
        writes = self._writes
        covered = {queue_id: acks.copy() for queue_id, acks in self._uncommitted.items()}
        if self._failures:
            self._repeat(connection)
        try:
            await connection.request("flush")
        except BrokerError as error:
            if connection.error is None:
                self._failures += 1
                # A queue that stays down must not fail every later commit of this client.
                if self._failures >= _COMMIT_ATTEMPTS:
                    log.warning("gave up on some acks, so their messages may return: %s", error)
                    self._forget(covered, writes)
            raise
        self._forget(covered, writes)

    def _forget(self, covered: dict[int, Ranges], writes: int) -> None:
        self._failures = 0
        self._committed_writes = max(self._committed_writes, writes)
        for queue_id, acks in covered.items():
            if left := self._uncommitted.pop(queue_id, acks) - acks:
                self._uncommitted[queue_id] = left


def _acknowledge(connection: Connection, queue_id: int, acks: Ranges) -> None:
    for bounds in _pieces(acks):
        connection.send("acknowledge", queue_id, bounds)


def _pieces(numbers: Ranges) -> Iterator[list[int]]:
    for at in range(0, len(numbers.bounds), _BOUNDS_PER_FRAME):
        yield numbers.bounds[at : at + _BOUNDS_PER_FRAME]
