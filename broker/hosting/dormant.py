"""Puts this node's idle replicas to sleep, and wakes them when they are needed.

To its group, a dormant replica is one whose node has stopped and will start again the moment that
anybody asks. It takes no part while it sleeps, and wakes as a follower with all that it had
promised. So dormancy adds no case to Raft. See control/dormancy.py for when a queue sleeps.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from broker.hosting.hosted import HostedReplica
from broker.hosting.replicas import Replicas
from broker.hosting.rows import Row, Summary, Whole, compact
from broker.hosting.stores import Stores
from broker.peers import wire
from broker.peers.directory import Directory, Rest
from broker.peers.links import Links
from broker.queues.leader.clocks import Clocks
from broker.replication import messages
from broker.tasks import Tasks

logger = logging.getLogger("broker.hosting")

WHOLE_BYTES_MAX = 2048  # A row holds no larger state than this.
# A leader that has fallen asleep stays announced for this long, until its followers' rests have
# spread. A woken replica keeps its rest until the next leader is known, or for this long.
FALLING_ASLEEP_S = 0.25
WAKING_S = 1.5
STALLED_S = 2.0  # No replica should take this long to wake.
_WAKING_KINDS = {
    each.kind
    for each in (
        messages.Append,
        messages.Snapshot,
        messages.Campaign,
        messages.Retire,
        messages.PreVote,
        messages.Vote,
        messages.Fetch,
    )
}


class Nap(NamedTuple):
    """What only memory holds of a dormant queue. After a restart its clocks begin again."""

    began_at: float
    clocks: Clocks


class Woken(NamedTuple):
    """What a replica that has woken hands to the next leader, if that is its own."""

    row: Row
    nap: Nap | None
    is_for_a_client: bool


class DormantReplicas:
    """The queues for which this node has a row, and has announced it to every node."""

    def __init__(
        self,
        replicas: Replicas,
        stores: Stores,
        links: Links,
        directory: Directory,
        tasks: Tasks,
    ) -> None:
        self._replicas = replicas
        self._stores = stores
        self._links = links
        self._directory = directory
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self.on_asleep: Callable[[int], None] = lambda _: None
        self.rows: dict[int, Row] = {}
        self.naps: dict[int, Nap] = {}
        self.woken: dict[int, Woken] = {}  # For `WAKING_S`, after which its row goes.
        # For each that is waking, the messages that have come for it and the links that they used.
        self._mail: dict[int, list[tuple[str, object, Sequence[Any]]]] = {}
        self._to_campaign: dict[int, bool] = {}  # With whether a client is waiting.
        self._falling_asleep: HostedReplica | None = None
        replicas.intercept = self._intercept
        replicas.on_erased = self._release
        links.handlers |= wire.WAKE.handled_by(lambda _, group: self.wake(group))

    @property
    def waking_count(self) -> int:
        return len(self._mail)

    def is_asleep(self, group: int) -> bool:
        return group in self.rows and group not in self.woken

    # Falling asleep.

    def is_falling_asleep(self, hosted: HostedReplica) -> bool:
        return hosted is self._falling_asleep

    def announce_rows(self, rows: dict[int, Row]) -> None:
        own, rests = self._links.node_id, []
        self.rows |= rows
        for group, row in rows.items():
            self.woken.pop(group, None)
            majority = len(row.voters) // 2 + 1
            rests.append((group, Rest(row.rest_reign, majority, row.voters[0] == own)))
            self.on_asleep(group)
        if rests:
            self._directory.announce_rests(rests)

    def sleep(self, hosted: HostedReplica, note: Sequence[Any]) -> bool:
        """The replica has applied its whole log. Returns whether it stops."""
        group, replica = hosted.group, hosted.replica
        if self._replicas.is_busy(group) or hosted.is_being_mended:
            return False
        summary, clocks = msgspec.convert(note, tuple[Summary, Clocks])
        leader = replica.leader_node or hosted.node_id
        voters = leader, *(node for node in replica.roster.voters if node != leader)
        row = Row(replica.reign, replica.log.last_index, voters, summary, _whole_of(hosted))
        if row.whole is None:  # Its directory is to hold all that the journal has of it.
            replica.log.spill()
            replica.log.settle(lambda: None)
        if leader == hosted.node_id:
            self._loop.call_later(FALLING_ASLEEP_S, self._directory.resign, group, row.reign)
        self._falling_asleep = hosted
        self._replicas.suspend(hosted, partial(self._store, group, row := compact(row)))
        self._falling_asleep = None
        self.naps[group] = Nap(self._loop.time(), clocks)
        self.announce_rows({group: row})
        return True

    async def _store(self, group: int, row: Row) -> None:
        """Its log has closed. Its files go only once the row is durable."""
        path = self._replicas.paths[group]
        try:
            if row.whole is None and not self._stores.is_settled(path):
                raise OSError("its log did not close cleanly")
            await self._stores.rows.save({group: row})
        except OSError as error:
            logger.warning("cannot put a queue's replica to sleep: %s", error)
            self._stores.distrust_row(group)
            self.wake(group, for_a_client=False)
        else:
            await self._stores.let_go(path, has_directory=row.whole is None)

    # Waking.

    def wake(self, group: int, for_a_client: bool = True) -> None:
        """For whoever needs the queue to have a leader."""
        if self.is_asleep(group):
            self._to_campaign[group] = for_a_client or self._to_campaign.get(group, False)
            self._start_waking(group)
        elif hosted := self._replicas.hosted.get(group):
            hosted.catch_up()

    async def wake_here(self, group: int) -> None:
        """Returns once this node's replica, if it was dormant, is running or has been fenced."""
        if self.is_asleep(group):
            self._start_waking(group)
            await asyncio.sleep(0)
        async with self._replicas.lock(group):
            pass

    def _intercept(self, node: str, group: int, message: Sequence[Any]) -> bool:
        """Returns whether the message is for a dormant replica."""
        if not self.is_asleep(group):
            return False
        if message[0] in _WAKING_KINDS:
            self._start_waking(group)
        if group in self._mail:  # What follows may take back what woke it, as a resignation does.
            self._mail[group].append((node, self._links.peers.get(node), message))
        return True

    def _start_waking(self, group: int) -> None:
        if group not in self._mail:
            self._mail[group] = []
            self._tasks.spawn(self._wake(group))

    async def _wake(self, group: int) -> None:
        overdue = self._loop.call_later(STALLED_S, self._stand_aside, group)
        async with self._replicas.lock(group):
            if self.is_asleep(group) and self._links.in_service:
                nap, for_a_client = self.naps.pop(group, None), self._to_campaign.get(group, False)
                woken = Woken(self.rows[group], nap, for_a_client)
                if group not in self._replicas.hosted:
                    await self._replicas.open(group)
                self.woken[group] = woken
                self._loop.call_later(WAKING_S, self._finish_waking, group, woken)
            mail = self._mail.pop(group)
        overdue.cancel()
        campaigns = self._to_campaign.pop(group, None) is not None
        if (hosted := self._replicas.hosted.get(group)) is None:
            self._release(group)
            return
        hosted.note_woken()
        for node, link, message in mail:
            if link is self._links.peers.get(node):  # Or it would never hear that the link broke.
                hosted.run(hosted.replica.receive, node, message)
        if campaigns:
            hosted.run(hosted.replica.election.hurry)

    def _stand_aside(self, group: int) -> None:
        """Its disk may have stalled. Without its rest, another replica becomes the keeper."""
        if (row := self.rows.get(group)) and len(row.voters) > 2:
            self._directory.withdraw_rests([group])

    def resumed_by(self, hosted: HostedReplica) -> Woken | None:
        """For a new leader: how its queue fell asleep, unless another has led it since."""
        woken, log = self.woken.get(hosted.group), hosted.replica.log
        follows = woken and woken.row.last_index + 1 == log.term_start(log.last_index)
        return woken if follows else None

    def _finish_waking(self, group: int, woken: Woken) -> None:
        if self.woken.get(group) is woken:
            self._release(group)

    def _release(self, group: int) -> None:
        self.woken.pop(group, None)
        self.naps.pop(group, None)
        if self.rows.pop(group, None):
            self._directory.withdraw_rests([group])

    def stop(self) -> None:
        """The node has left service, and has no links."""
        self.rows.clear()
        self.naps.clear()
        self.woken.clear()
        self._directory.forget_rests(self._links.node_id)


def _whole_of(hosted: HostedReplica) -> Whole | None:
    replica, log = hosted.replica, hosted.replica.log
    if replica.machine.live:
        return None
    state = replica.machine.freeze()[0]()
    if len(state) > WHOLE_BYTES_MAX:
        return None
    return Whole(log.replica_id, log.vote, log.last_term, replica.roster.encode(), state)
