"""A queue that this node leads, for one term: joins its `QueueLeader` to its replica and links."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, cast

import msgpack

from broker.catalog import commands as catalog_commands
from broker.cluster import wire
from broker.cluster.hosted import HostedReplica
from broker.cluster.tasks import Signal
from broker.node.leading.dead_letters import DeadLetterMover
from broker.node.meters import Meter
from broker.protocol.errors import NotFound, Unavailable
from broker.protocol.message import Message, unpack_messages
from broker.queues.leader.backlog import Backlog
from broker.queues.leader.leader import QueueLeader
from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import MESSAGES_PER_SLICE
from broker.ranges import Ranges
from broker.replication.host import Timer
from broker.replication.roster import Rule
from broker.storage.entry import Bodies

if TYPE_CHECKING:
    from broker.node.node import Node

P = ParamSpec("P")
logger = logging.getLogger("broker.queues")

READ_BYTES_MAX = 1 << 20
DELETE_RETRY_S = 1.0


class LedQueue:
    def __init__(self, node: "Node", hosted: HostedReplica) -> None:
        self.node, self.hosted, self.id = node, hosted, hosted.group
        self._cluster, self._replica = hosted.cluster, hosted.replica
        assert self._replica.leader is not None
        self._leader, self.term = self._replica.leader, self._replica.log.term
        self.state = cast(QueueState, self._replica.machine)
        self.settings = node.catalog.settings(self.id)
        # Kept here, since the catalog forgets a deleted queue a moment before this stops.
        definition = node.catalog.queues[self.id]
        self.vhost, self._auto_delete = definition.vhost, definition.auto_delete
        self.wall_ms, self.reachable = node.wall_ms, self._cluster.reachable
        self.cached_bodies = self._replica.log.cached_bodies
        self.queue: QueueLeader | None = None
        self._mover = DeadLetterMover(self)
        self._early: list[tuple[str, Sequence[Any]]] = []
        self._timers: dict[object, Timer] = {}
        self._stopped, self._progress = False, Signal()
        self._monitor, self.meter = node.monitor, Meter(self.readings)

    def start(self) -> None:
        """First log what this replica cannot serve, then serve the rest."""
        replica, state = self._replica, self.state
        alone_or_master = replica.roster.rule is Rule.MIRROR or replica.roster.is_sole
        if alone_or_master and (self.missing or state.has_gaps):
            label = self._cluster.label(self.id)
            logger.warning("%s has lost %d messages in all", label, state.lost + len(self.missing))
            self.propose((commands.LOSE, self.missing.bounds), lambda _: self.start())
        elif state.transient and self.settings.persists_all:  # It has become a quorum queue.
            self.propose((commands.PERSIST,), lambda _: self.start())
        elif state.transient and not replica.has_followed:  # Every replica has restarted.
            dropped = state.transient.head(MESSAGES_PER_SLICE)
            self.propose((commands.SETTLE, dropped.bounds), lambda _: self.start())
        else:
            replica.has_followed = True
            self._serve(QueueLeader(self, state, self._cluster.label(self.id), self._auto_delete))

    def _serve(self, queue: QueueLeader) -> None:
        if not queue.backlog.inherit():
            self.later(0, lambda: self._serve(queue))
            return
        self.queue = queue
        self.meter = Meter(self.readings)  # What it inherits did not arrive just now.
        queue.start()
        self.on_dead_letters()
        while self._early:
            queue.receive(*self._early.pop(0))

    def stop(self) -> None:
        self._stopped = True
        self._progress.notify()
        self._mover.stop()
        for timer in self._timers.values():
            timer.cancel()

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._stopped:
            self.hosted.run(callback, *args, **kwargs)

    def receive(self, node: str, message: Sequence[Any]) -> None:
        if self.queue:
            self.run(self.queue.receive, node, message)
        else:
            self._early.append((node, message))

    def on_definition_changed(self) -> None:
        settings = self.node.catalog.settings(self.id)
        if settings != self.settings:
            if settings.persists_all and not self.settings.persists_all:
                self.run(self.propose, (commands.PERSIST,))
            self.settings = settings
            if self.queue:
                self.run(self.queue.on_settings_changed)

    def on_link(self, node: str, up: bool) -> None:
        self._early = [pair for pair in self._early if pair[0] != node]
        if self.queue:
            self.run(self.queue.on_peer, node, up)

    def on_bodies(self) -> None:
        if self.queue:
            self.run(self.queue.backlog.advance)
            self.on_dead_letters()

    def serving(self) -> QueueLeader:
        """For an operation, which the caller retries if this is Unavailable."""
        if self.queue is None:
            raise Unavailable(f"{self._cluster.label(self.id)} is starting")
        if self.queue.abandoned:
            raise NotFound(f"no {self._cluster.label(self.id)}")
        return self.queue

    def readings(self) -> tuple[int, ...]:
        """Its depth, then its traffic in this term. `figures` names them."""
        if (queue := self.queue) is None:
            return 0, 0, 0, 0, 0, 0, 0
        waiting, unacked = queue.backlog.waiting, queue.consumers.held_count(self.state.queued)
        depths = len(waiting) + unacked, waiting.due_count, unacked, len(waiting.delays.pending)
        delivered = queue.backlog.dispatcher.delivered_count
        return *depths, queue.intake.published_count, delivered, queue.acked_count

    def _timed(self, on_applied: Callable[[Any], None]) -> Callable[[Any], None]:
        proposed_at = self.hosted.now()

        def finish(result: object) -> None:
            self._monitor.commit.observe(self.hosted.now() - proposed_at)
            on_applied(result)

        return finish

    def claimed_backlog(self) -> Backlog:
        """As `serving`, for an operation that must know which messages consumers hold."""
        if (backlog := self.serving().backlog).frozen:
            raise Unavailable(f"{self._cluster.label(self.id)} is waiting for its consumers")
        return backlog

    async def purge(self, stop: int) -> int:
        """From the back, so that no slice frees a key whose next message is yet to go."""
        backlog, count = self.claimed_backlog(), 0
        for span in reversed(self.state.table.slices() or [Ranges()]):
            numbers = backlog.waiting.among(span.between(0, stop))
            self.run(backlog.remove, numbers)
            await self.hosted.barrier()
            count += len(numbers)
        return count

    async def read(self, wanted: Ranges) -> dict[int, Message]:
        """About a mebibyte of these messages, the lowest first. Some may have gone meanwhile."""
        if wanted & self.missing:
            raise Unavailable(f"{self._cluster.label(self.id)} is still fetching its messages")
        reads: list[list[Bodies]] = []

        def done(records: list[Bodies]) -> None:
            reads.append(records)
            self._progress.notify()

        self.read_bodies(wanted, done)
        await self._progress.until(lambda: reads or self._stopped)
        if self._stopped:
            raise Unavailable(f"{self._cluster.label(self.id)} is changing leader")
        found: dict[int, Message] = {}
        for first, size, payload in reads[0]:
            messages = unpack_messages(payload)
            found |= {n: messages[n - first] for n in wanted.between(first, first + size)}
        return found

    # What follows is `queues.host.QueueHost`.

    @property
    def missing(self) -> Ranges:
        return self._replica.backfill.missing

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        timer = _Timer(self._timers)

        def fire() -> None:
            timer.cancel()
            self.run(callback)

        self._timers[timer] = asyncio.get_running_loop().call_later(delay_s, fire)
        return timer

    def may_be_stale(self) -> bool:
        return self._cluster.links.may_be_stale()

    def queue_exists(self, queue_id: int) -> bool:
        return queue_id in self.node.catalog.queues

    def send(self, node: str, *message: object) -> None:
        self._monitor.busy[self] = None
        self._cluster.links.send(node, (wire.FROM_LEADER, self.id, self.term, message))

    def propose(
        self,
        command: tuple[Any, ...],
        on_applied: Callable[[Any], None] | None = None,
        *,
        payload: bytes = b"",
        size: int = 0,
        sync: bool = True,
    ) -> None:
        self._monitor.busy[self] = None
        if size and on_applied:
            on_applied = self._timed(on_applied)
        self._leader.propose(
            msgpack.packb(command), on_applied, payload=payload, size=size, sync=sync
        )

    def read_bodies(self, wanted: Ranges, done: Callable[[list[Bodies]], None]) -> None:
        self._replica.log.read_bodies(wanted, READ_BYTES_MAX, lambda found: self.run(done, found))

    def keep_cached_from(self, number: int | None) -> None:
        self._replica.upkeep.next_wanted = number

    def on_dead_letters(self) -> None:
        self._mover.wake()

    def on_abandoned(self) -> None:
        self.node.spawn(self._delete())

    async def _delete(self) -> None:
        """Each try follows a barrier: a leader that is cut off sees no consumers, while its
        successor serves them. The next leader decides afresh."""
        while not self._stopped:
            try:
                await self.hosted.barrier()
                await self.node.change_catalog(catalog_commands.delete_queue(self.id))
                return
            except Unavailable:
                await asyncio.sleep(DELETE_RETRY_S)


class _Timer:
    """A timer that ends with the term, so that a deleted queue leaves nothing on the loop."""

    def __init__(self, timers: dict[object, Timer]) -> None:
        self._timers = timers

    def cancel(self) -> None:
        if handle := self._timers.pop(self, None):
            handle.cancel()
