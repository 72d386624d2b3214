"""A queue that this node leads, for one term: joins its `QueueLeader` to its replica and links."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import msgpack

from broker.catalog import commands as catalog_commands
from broker.cluster import wire
from broker.cluster.hosted import HostedReplica
from broker.cluster.tasks import Signal, Tasks
from broker.node.leading.dead_letters import DeadLetterMover
from broker.node.leading.letter_routes import LetterRoutes
from broker.node.leading.stats import NOTHING, Readings
from broker.node.meters import Meter
from broker.protocol.errors import BrokerError, NotFound, Unavailable
from broker.protocol.message import PRODUCER_IDLE_S, Message, unpack_messages
from broker.queues.leader.backlog import Backlog
from broker.queues.leader.leader import QueueLeader
from broker.queues.leader.lifetime import LETTERS_GRACE_S
from broker.queues.leader.reader import BodiesVanished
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
T = TypeVar("T")
logger = logging.getLogger("broker.queues")

READ_BYTES_MAX = 1 << 20
LETTERS_PER_SLICE = 4096
_pack = msgpack.Packer().pack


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
        self.vhost, self._name = definition.vhost, definition.name
        self._auto_delete = definition.auto_delete
        self.wall_ms, self.reachable = node.wall_ms, self._cluster.reachable
        self.cached_bodies = self._replica.log.cached_bodies
        self.queue: QueueLeader | None = None
        self.now, self.is_gone = hosted.now, self._cluster.links.is_gone
        self._mover: DeadLetterMover | None = None  # Made for the first dead letter.
        self._tasks = Tasks()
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
        self._tasks.cancel()
        for timer in self._timers.values():
            timer.cancel()

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._stopped:
            try:
                callback(*args, **kwargs)
            except Exception as error:
                self.hosted.contain(error)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """As `run`, for work that waits. It ends with the term."""

        def check(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()) and not self._stopped:
                self.hosted.contain(error)

        self._tasks.spawn(coroutine).add_done_callback(check)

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
        if self.state.has_tombstone:
            raise NotFound(f"no {self._cluster.label(self.id)}")
        if self.queue.lifetime.is_deciding:
            raise Unavailable(f"{self._cluster.label(self.id)} is being deleted")
        return self.queue

    def readings(self) -> Readings[int]:
        if (queue := self.queue) is None:
            return NOTHING
        waiting, unacked = queue.backlog.waiting, queue.consumers.held_count(self.state.queued)
        parts = waiting.due_count, unacked, len(waiting.delays.pending), len(self.state.outbox)
        delivered = queue.backlog.dispatcher.delivered_count
        published = queue.intake.published_count
        return Readings(sum(parts), *parts, published, delivered, queue.acked_count)

    def _timed(self, on_applied: Callable[[Any], object]) -> Callable[[Any], None]:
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

    async def purge(self, token: int, stop: int, letters_stop: int) -> int:
        """Messages below `stop`, and letters below `letters_stop`.
        Returns how many have gone under this token, with any leader."""
        backlog = self.claimed_backlog()
        # From the back, so that no slice frees a key whose next message is yet to go.
        for span in reversed(self.state.table.slices() or [Ranges()]):
            self.run(backlog.purge, token, span.between(0, stop), Ranges())
            await self.hosted.barrier()
        while letters := self.state.outbox.numbers.between(0, letters_stop).head(LETTERS_PER_SLICE):
            self._dead_letters().forget(letters)
            self.run(backlog.purge, token, Ranges(), letters)
            await self.hosted.barrier()
        return self.state.purges.get(token, 0)

    async def drain(self) -> int:
        """Give the dead letters a moment to leave. Returns how many of them have not."""
        if self.serving().backlog.deaths_uncommitted:
            await self.hosted.barrier()
        return await self._let_letters_leave(self.state.outbox.next_number)

    async def see_off(self, stop: int) -> int | None:
        """As `drain`, for the letters below `stop`. None if some are still moving, so ask again."""
        self.serving()
        if await self._let_letters_leave(stop):
            if self._dead_letters().is_moving(stop):
                return None
            await self.hosted.barrier()  # For those that have only just arrived.
        return len(self.state.outbox.numbers.between(0, stop))

    async def _let_letters_leave(self, stop: int) -> int:
        def left() -> int:
            return len(self.state.outbox.numbers.between(0, stop))

        await self._until(lambda: not left(), LETTERS_GRACE_S)
        return left()

    async def delete(self, if_unused: bool, if_empty: bool) -> int:
        """Log a tombstone if the conditions hold. Returns the messages that were waiting."""
        queue = self.queue if self.queue and self.state.has_tombstone else self.serving()
        verdicts: list[BrokerError | None] = []
        queue.delete(if_unused, if_empty, self._gather_in(verdicts))
        await self._until(lambda: verdicts)
        if verdicts[0]:
            raise verdicts[0]
        return len(queue.backlog.waiting)

    async def read(self, wanted: Ranges) -> dict[int, Message]:
        """About a mebibyte of these messages, the lowest first. Some may have gone meanwhile."""
        if wanted & self.missing:
            raise Unavailable(f"{self._cluster.label(self.id)} is still fetching its messages")
        reads = [self._cached(wanted)]
        if not reads[0]:
            self.read_bodies(wanted, self._gather_in(reads := []))
            await self._until(lambda: reads)
        found: dict[int, Message] = {}
        for first, size, payload in reads[0]:
            messages = unpack_messages(payload)
            found |= {n: messages[n - first] for n in wanted.between(first, first + size)}
        if wanted and wanted.first not in found and wanted.first in self.state.live:
            self.hosted.contain(BodiesVanished(f"message {wanted.first} is in no segment"))
            raise Unavailable(f"{self._cluster.label(self.id)} is changing leader")
        return found

    def _cached(self, wanted: Ranges) -> list[Bodies]:
        records, room, wanted = list[Bodies](), READ_BYTES_MAX, wanted.copy()
        while wanted and room > 0 and (record := self.cached_bodies(wanted.first)):
            records.append(record)
            room -= len(record.payload)
            wanted.remove(0, record.first + record.size)
        return records

    def _gather_in(self, results: list[T]) -> Callable[[T], None]:
        def done(result: T) -> None:
            results.append(result)
            self._progress.notify()

        return done

    async def _until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Raises Unavailable if the term ends first."""
        await self._progress.until(lambda: condition() or self._stopped, timeout_s)
        if self._stopped and not condition():
            raise Unavailable(f"{self._cluster.label(self.id)} is changing leader")

    # For the mover of dead letters.

    def _dead_letters(self) -> DeadLetterMover:
        if self._mover is None:
            self._mover = DeadLetterMover(self, self.letter_routes())
        return self._mover

    def letter_routes(self) -> LetterRoutes:
        return LetterRoutes(self.node.catalog, self.id, self.vhost, self._name)

    def has_current_routes(self) -> bool:
        """A letter that is routed by old bindings could be dropped as unroutable."""
        is_current = not self.node.unready_reason() and not self.may_be_stale()
        return is_current and self.queue_exists(self.id)

    def on_letters_left(self, _: object) -> None:
        self._progress.notify()

    # What follows is `queues.host.QueueHost`.

    @property
    def missing(self) -> Ranges:
        return self._replica.backfill.missing

    @property
    def letters_are_stuck(self) -> bool:
        return self._mover is not None and self._mover.is_stuck

    def hears_everyone(self) -> bool:
        nodes = self._cluster.membership.nodes
        return not self.may_be_stale() and all(self.reachable(n) or self.is_gone(n) for n in nodes)

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        timer = _Timer(self._timers)

        def fire() -> None:
            timer.cancel()
            self.run(callback)

        self._timers[timer] = asyncio.get_running_loop().call_later(delay_s, fire)
        return timer

    def at_end_of_turn(self, callback: Callable[[], object]) -> None:
        self._cluster.turn.step(partial(self.run, callback))

    def may_have_forgotten(self) -> bool:
        is_recent = self.now() - self.hosted.reopened_at < PRODUCER_IDLE_S
        return is_recent and self._replica.roster.is_sole and not self.settings.persists_all

    def may_be_unaware(self, node: str) -> bool:
        return self._cluster.links.may_be_unaware(node)

    def may_be_stale(self) -> bool:
        return self._cluster.links.may_be_stale()

    def take_room(self, body_bytes: int) -> bool:
        return self._cluster.headroom.take(self._leader.feeds, body_bytes)

    def queue_exists(self, queue_id: int) -> bool:
        return queue_id in self.node.catalog.queues

    def send(self, node: str, *message: object) -> None:
        self._monitor.busy[self] = None
        self._cluster.links.send(node, (wire.FROM_LEADER, self.id, self.term, message))

    def propose(
        self,
        command: tuple[Any, ...],
        on_applied: Callable[[Any], object] | None = None,
        *,
        payload: bytes = b"",
        size: int = 0,
        sync: bool = True,
    ) -> None:
        self._monitor.busy[self] = None
        if size and on_applied:
            on_applied = self._timed(on_applied)
        self._leader.propose(_pack(command), on_applied, payload=payload, size=size, sync=sync)

    def read_bodies(self, wanted: Ranges, done: Callable[[list[Bodies]], None]) -> None:
        self._replica.log.read_bodies(wanted, READ_BYTES_MAX, lambda found: self.run(done, found))

    def keep_cached_from(self, number: int | None) -> None:
        self._replica.upkeep.next_wanted = number

    def on_dead_letters(self) -> None:
        if self.state.outbox:
            self._dead_letters().wake()

    def on_tombstone(self) -> None:
        self.spawn(self.node.insist(catalog_commands.delete_queue(self.id)))


class _Timer:
    """A timer that ends with the term, so that a deleted queue leaves nothing on the loop."""

    def __init__(self, timers: dict[object, Timer]) -> None:
        self._timers = timers

    def cancel(self) -> None:
        if handle := self._timers.pop(self, None):
            handle.cancel()
