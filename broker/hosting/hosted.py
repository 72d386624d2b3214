"""A replica running on this node: gives it a clock, links and a disk, and contains its faults."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from broker.peers import wire
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import Unavailable
from broker.replication.host import Machine, Timer, Tuning
from broker.replication.leader import Leader
from broker.replication.replica import APPLY_BYTES_MAX, Replica, Unsound
from broker.storage.disk import Disk
from broker.storage.entry import COMMAND, GAP, Entry
from broker.storage.errors import StorageError
from broker.storage.log import Log
from broker.turn import Turn

P = ParamSpec("P")
T = TypeVar("T")
logger = logging.getLogger("broker.hosting")

# A leader that keeps failing waits twice as long each time before it serves again.
RELAPSE_PAUSE_S = 0.25
RELAPSE_PAUSE_S_MAX = 4.0
RESERVED_AT_ONCE = 2000


class ReplicaEvents(Protocol):
    """What a hosted replica reports to the rest of the node."""

    def on_established(self, hosted: "HostedReplica") -> None:
        """It leads, and has applied everything that was committed before its term."""

    def on_deposed(self, hosted: "HostedReplica") -> None: ...

    def on_unreconciled(self, hosted: "HostedReplica") -> None:
        """Its group may need a change of members, or a new master."""

    def on_bodies(self, hosted: "HostedReplica") -> None:
        """It leads, and has received bodies that it lacked."""

    def on_failed(self, hosted: "HostedReplica", error: BaseException) -> None:
        """Its files or its state cannot be trusted."""

    def on_retired(self, hosted: "HostedReplica") -> None:
        """Its group no longer has a place for it."""

    def is_damaged_elsewhere(self, hosted: "HostedReplica") -> bool: ...

    def on_peer(self, hosted: "HostedReplica", node: str, up: bool) -> None:
        """It has been told of a link that came or went."""

    def on_sleep(self, hosted: "HostedReplica", note: Sequence[Any]) -> bool:
        """Its group is falling asleep. Returns whether it has been stopped."""

    def on_closed(self, hosted: "HostedReplica") -> None: ...


class HostedReplica:
    """The `Host` of one replica."""

    def __init__(
        self,
        group: int,
        log: Log,
        machine: Machine,
        *,
        checkpoint_bytes: int,
        links: Links,
        directory: Directory,
        turn: Turn,
        disk: Disk,
        random: Random,
        label: Callable[[int], str],
        events: ReplicaEvents,
    ) -> None:
        self.group = group
        self.node_id = links.node_id
        self._links = links
        self._directory = directory
        self._turn = turn
        self._disk = disk
        self._random = random
        self._label = label
        self._events = events
        self.closed = False
        self.is_being_mended = False  # It may not fall asleep meanwhile.
        self.link_changes: list[tuple[str, bool]] = []
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._commits: dict[asyncio.Future[Any], None] = {}
        self._pause_s = self._failed_at = 0.0
        self.reopened_at = self.now() if log.last_index else -math.inf
        self._opened_index = log.last_index
        self.has_been_unwanted = False  # Its leader may have left it out, even if that has changed.
        log.on_failure = self._fence
        self.replica = Replica(self, log, machine, Tuning(checkpoint_bytes, eager=group < 0))

    @property
    def label(self) -> str:
        return self._label(self.group)

    @property
    def members(self) -> list[str]:
        return list(self.replica.roster.members)

    @property
    def voters(self) -> list[str]:
        return [] if self.closed else self.replica.roster.voters

    def has_a_veto(self, index: int, logged_index: int) -> bool:
        """Whether no command past `index` can have been committed, or can be, without it.
        `logged_index` is that of the last command which its log held when it was opened."""
        replica = self.replica
        logged_index = max(logged_index, replica.follower.command_index)
        if self.closed or logged_index > max(index, replica.applied_index):
            return False
        # The other of two voters goes on alone if this replica is unwanted, or does not run.
        is_counted_on = replica.log.last_index > self._opened_index and not self.has_been_unwanted
        if len(replica.roster.voters) > 1 and not is_counted_on:
            return False
        # It can also give a learner its vote, and then do without this replica.
        return all(
            self.node_id in roster.voters and (len(roster.voters) == 1 or len(roster.members) == 2)
            for _, roster in replica.rosters
        )

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if self.link_changes:
            self.catch_up()
        if not self.closed:
            try:
                callback(*args, **kwargs)
            except Exception as error:
                self.contain(error)

    def catch_up(self) -> None:
        """Act on the links that have come or gone. Nothing else may happen to it before that."""
        changes, self.link_changes = self.link_changes, []
        for node, up in changes:
            self.run(self.replica.on_peer, node, up)
            self.run(self._events.on_peer, self, node, up)

    def note_woken(self) -> None:
        self.reopened_at = -math.inf  # It wrote everything down before it slept.

    def contain(self, error: BaseException) -> None:
        """Fence the replica if its files or its state are in doubt. Whatever else a leader knows
        ends with its term, so any other fault in a leader costs only an election."""
        if self.replica.leader is None or isinstance(error, OSError | StorageError | Unsound):
            self._fence(error)
            return
        logger.error("giving up the lead of %s after a fault", self.label, exc_info=error)
        relapsed = self._failed_at and self.now() - self._failed_at < 2 * RELAPSE_PAUSE_S_MAX
        doubled_s = min(2 * self._pause_s or RELAPSE_PAUSE_S, RELAPSE_PAUSE_S_MAX)
        self._pause_s = doubled_s if relapsed else 0
        self._failed_at = self.now()
        self.run(self.replica.step_down)

    def _fence(self, error: BaseException) -> None:
        if not self.closed:
            self._events.on_failed(self, error)

    def close(self) -> "asyncio.Future[None]":
        """Stops at once. The future resolves when the files are closed too."""
        self.closed = True
        self.replica.step_down()
        self._events.on_closed(self)
        done: asyncio.Future[None] = self._loop.create_future()
        self.replica.log.close(lambda: None if done.done() else done.set_result(None))
        return done

    async def ask(self, request: Callable[[Callable[[T], None]], None]) -> T:
        """What the request gives to its callback, which a replica that stops never calls."""
        answer: asyncio.Future[T] = self._loop.create_future()
        self.run(request, answer.set_result)
        while not answer.done():
            if self.closed:
                raise Unavailable("that replica has stopped")
            await asyncio.wait([answer], timeout=1)
        return answer.result()

    async def unapplied_commands(self) -> list[Entry]:
        """After a restart these are all since the checkpoint, whether committed or not. Those of
        a salvaged log include its gaps."""
        log = self.replica.log
        entries: list[Entry] = []
        index = self.replica.applied_index
        while index < log.last_index:
            read = partial(log.read_entries, index + 1, log.last_index + 1, APPLY_BYTES_MAX)
            more: list[Entry] = await self.ask(read)
            if not more:
                raise Unavailable(f"{self.label} changed meanwhile: try again")
            entries += more
            index = more[-1].index
        return [it for it in entries if it.kind == GAP or (it.kind == COMMAND and it.command)]

    def _leader(self) -> Leader:
        self.catch_up()
        if (leader := self.replica.leader) is None or not leader.established:
            raise Unavailable("this node does not lead that group")
        return leader

    async def reserve(self, count: int) -> None:
        """Log that many empty entries in one term. It does not wait for the last of them."""
        leader = self._leader()
        for reserved in range(1, count + 1):
            if reserved % RESERVED_AT_ONCE:
                self.run(leader.propose, b"")
                continue
            await self.barrier()
            if self._leader() is not leader:
                raise Unavailable("the leader changed")

    async def commit(self, command: bytes) -> tuple[int, Any]:
        """Log a command as leader. Returns its index and result."""
        leader = self._leader()
        future = self._loop.create_future()
        self._commits[future] = None
        self.run(leader.propose, command, lambda r: None if future.done() else future.set_result(r))
        index = self.replica.log.last_index
        try:
            return index, await future
        finally:
            del self._commits[future]

    async def barrier(self) -> None:
        """Returns once all that was proposed before is committed and synced. That proves that this
        replica still leads, which one that is cut off cannot otherwise know."""
        await self.commit(b"")

    # What follows is `replication.host.Host`.

    def between(self, low: float, high: float) -> float:
        return self._random.uniform(low, high)

    def guard(self, callback: Callable[P, object]) -> Callable[P, None]:
        return cast(Callable[P, None], partial(self.run, callback))

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(self.run, callback)

    def at_end_of_turn(self, callback: Callable[[], object]) -> None:
        self._turn.step(partial(self.run, callback))

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        return self._loop.call_later(delay_s, self.run, callback)

    def offload(self, job: Callable[[], T], done: Callable[[T], None]) -> None:
        def finish(result: T | None, error: BaseException | None) -> None:
            if error:
                self._fence(error)
            else:
                self.run(done, cast(T, result))

        self._disk.run(job, finish)

    def reachable(self, node: str) -> bool:
        return self._links.reachable(node)

    def announced_leader(self) -> str | None:
        lead = self._directory.lead(self.group)
        return lead.node if lead else None

    def send(self, node: str, message: tuple[Any, ...]) -> None:
        self._links.send(node, wire.REPLICATE(self.group, message))

    def on_established(self) -> None:
        leader = self.replica.leader

        def serve() -> None:
            if leader is self.replica.leader:
                self._events.on_established(self)

        if (wait_s := self._failed_at + self._pause_s - self.now()) > 0:
            self.later(wait_s, serve)
        else:
            serve()

    def on_deposed(self) -> None:
        for future in self._commits:
            if not future.done():
                future.set_exception(Unavailable("the leader changed"))
        self._events.on_deposed(self)

    def on_change(self) -> None:
        self._events.on_unreconciled(self)

    def on_masterless(self) -> None:
        self._events.on_unreconciled(self)

    def on_bodies(self) -> None:
        if self.replica.leader:
            self._events.on_bodies(self)

    def is_damaged_elsewhere(self) -> bool:
        return self._events.is_damaged_elsewhere(self)

    def on_retired(self) -> None:
        self._events.on_retired(self)

    def on_sleep(self, note: Sequence[Any]) -> bool:
        return self._events.on_sleep(self, note)
