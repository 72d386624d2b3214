"""A queue that this node leads, for one term: joins its `QueueLeader` to its replica and links."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, cast

import msgpack

from broker.catalog import commands as catalog_commands
from broker.forwarding.forwarders import Forwarders
from broker.hosting.dormant import Woken
from broker.hosting.headroom import Headroom
from broker.hosting.hosted import HostedReplica
from broker.hosting.letter_routes import LetterRoutes
from broker.hosting.rows import Summary, fingerprint
from broker.hosting.stats import DROP_CAUSES, NOTHING, Readings
from broker.metadata.metadata import Metadata
from broker.meters import Meter, Meters
from broker.peers import wire
from broker.peers.links import Links
from broker.protocol.errors import Unavailable
from broker.protocol.message import PRODUCER_IDLE_S, Message, unpack_messages
from broker.queues.jobs.dead_letters import DeadLetterMover
from broker.queues.leader.clocks import Clocks
from broker.queues.leader.leader import QueueLeader
from broker.queues.leader.reader import BodiesVanished
from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import MESSAGES_PER_SLICE
from broker.queues.wire import FromLeader, ToLeader, parse_to_leader
from broker.ranges import Ranges
from broker.records import flatten
from broker.replication.host import Timer
from broker.replication.reign import incarnation_of
from broker.replication.roster import Rule
from broker.storage.entry import Bodies
from broker.tasks import Signal, Tasks
from broker.turn import Turn

P = ParamSpec("P")
logger = logging.getLogger("broker.queues")

READ_BYTES_MAX = 1 << 20
START_POLL_S = 0.25
_pack = msgpack.Packer().pack


class LedQueue:
    """The `QueueHost` and `JobHost` of one queue's leader."""

    def __init__(
        self,
        hosted: HostedReplica,
        woken: Woken | None,
        is_held_up: Callable[[], bool],
        *,
        links: Links,
        metadata: Metadata,
        forwarders: Forwarders,
        headroom: Headroom,
        turn: Turn,
        meters: Meters,
        wall_ms: Callable[[], int],
    ) -> None:
        assert hosted.replica.leader is not None
        self.hosted = hosted
        self.id = hosted.group
        self.term = hosted.replica.log.term
        self.reign = hosted.replica.reign
        self.incarnation = incarnation_of(self.reign)
        self.state = cast(QueueState, hosted.replica.machine)
        self.settings = metadata.catalog.settings(self.id)
        # Kept here, since the catalog forgets a deleted queue a moment before this stops.
        self.definition = metadata.catalog.queues[self.id]
        self.label = hosted.label
        self._replica = hosted.replica
        self._leader = hosted.replica.leader
        self._persist_index = 0  # Of its last `Persist` while it serves.
        self._is_held_up = is_held_up  # Whether its node keeps messages back as it catches up.
        self._links = links
        self._metadata = metadata
        self._forwarders = forwarders
        self._headroom = headroom
        self._turn = turn
        self._meters = meters
        self.now = hosted.now
        self.wall_ms = wall_ms
        self.barrier = hosted.barrier
        self.reachable = links.reachable
        self.is_gone = links.is_gone
        self.cached_bodies = hosted.replica.log.cached_bodies
        self.queue: QueueLeader | None = None
        self._mover: DeadLetterMover | None = None
        self._tasks = Tasks()
        self._early: list[tuple[str, ToLeader]] = []
        self._timers: dict[object, Timer] = {}
        self._stopped = self._is_noting = False
        self._progress = Signal()
        self._woken = woken  # Set if nobody has led the queue since it fell asleep.
        # How long it slept, if a client ended that.
        self.slept_s: float | None = None
        self.is_used = True  # By a client, since `idle_s` last looked.
        self._used_at = self.now()
        self.meter = Meter(self.readings)

    @property
    def routes(self) -> LetterRoutes:
        return LetterRoutes(
            self.definition, self.reign, self.state, self._metadata, self._forwarders
        )

    @property
    def mover(self) -> DeadLetterMover:
        """It is made for the first dead letter."""
        self._mover = self._mover or DeadLetterMover(self)
        return self._mover

    @property
    def is_busy(self) -> bool:
        return self.meter in self._meters.busy

    def start(self) -> None:
        """First log what this replica cannot serve, then serve the rest."""
        replica, state = self._replica, self.state
        alone_or_master = replica.roster.rule is Rule.MIRROR or replica.roster.is_sole
        # A repair may have given up the entry that made them persistent.
        may_have_persisted = self.settings.persists_all and replica.incarnation
        if alone_or_master and (self.missing or state.has_gaps):
            logger.warning(
                "%s has lost %d messages in all", self.label, state.lost + len(self.missing)
            )
            self.propose(commands.Lose(self.missing.bounds, state.gap_sum), lambda _: self.start())
        elif state.transient and replica.may_lack_entries and not may_have_persisted:
            # The log may lack their deliveries and acks, so no change of type saves them.
            dropped = state.transient.head(MESSAGES_PER_SLICE)
            self.propose(commands.Remove(dropped.bounds), lambda _: self.start())
        elif state.transient and self.settings.persists_all:  # It is no longer a classic queue.
            self.propose(commands.Persist(), lambda _: self.start())
        elif self._must_note_its_repair():
            if not self._is_noting:
                self._is_noting = True
                self.spawn(self._note_its_repair())
            self.later(START_POLL_S, self.start)
        elif self._must_move_first():
            self.later(START_POLL_S, self.start)
        else:
            replica.is_warm = True
            self._serve(QueueLeader(self, state, self.label, self.definition.auto_delete))

    def _must_note_its_repair(self) -> bool:
        return self._metadata.catalog.incarnation_of(self.id) < self.incarnation

    async def _note_its_repair(self) -> None:
        """One try. `start` goes by the catalog, which has the note before lost nodes have been
        waited for, and may have it though the answer is Unavailable."""
        note = catalog_commands.NoteRepair(self.id, self.incarnation)
        with suppress(Unavailable):
            await self._metadata.change_catalog(note)
        self._is_noting = False

    def _must_move_first(self) -> bool:
        """A node that may be leaving takes no queue's first message. It may have founded the queue
        after it was found to hold nothing, and its removal may be on its way. Other replicas are no
        safeguard: they may be leaving too, or be dropped."""
        is_new = self.state.is_unused and self.definition.owner is None
        return is_new and self._metadata.may_be_leaving()

    def _serve(self, queue: QueueLeader) -> None:
        if not queue.backlog.inherit():
            self.later(0, lambda: self._serve(queue))
            return
        self.queue = queue
        queue.start()
        if self._woken:
            self._resume(queue, self._woken)
        self.meter = Meter(self.readings)  # What it inherits did not arrive just now.
        self.on_dead_letters()
        while self._early:
            queue.receive(*self._early.pop(0))

    def _resume(self, queue: QueueLeader, woken: Woken) -> None:
        counts = woken.row.summary.counts
        queue.intake.published_count = counts.publish
        queue.backlog.dispatcher.delivered_count = counts.deliver_get
        queue.acked_count = counts.ack
        for cause in DROP_CAUSES:
            queue.backlog.count_dropped(cause, getattr(counts, f"drop_{cause}"))
        if woken.nap:
            slept_s = self.now() - woken.nap.began_at
            self.slept_s = slept_s if woken.is_for_a_client else None
            clocks = woken.nap.clocks.after(slept_s)
            queue.intake.resume(clocks)
            # As for a queue that is awake, new settings and a node's return count as uses.
            if woken.row.summary.holds_under(self.settings):
                queue.lifetime.note_use(min(clocks.unused_s, self.now() - self._links.linked_at))

    def idle_s(self) -> float:
        """How long no client has used it, or 0 while it has a consumer."""
        if self.is_used or self.queue is None or self.queue.consumers.by_key:
            self.is_used = False
            self._used_at = self.now()
            return 0
        return self.now() - self._used_at

    def prepare_to_sleep(self) -> tuple[Summary, Clocks] | None:
        """What the queue would leave if it fell asleep now. None if it has work to do."""
        queue, state = self.queue, self.state
        if queue is None or not queue.may_sleep:
            return None
        if not queue.backlog.dispatcher.withdraw_horizon():  # Or they would wake as redelivered.
            return None
        oldest = queue.backlog.oldest
        head_ms = None if oldest is None else state.table.ttl_start_ms(oldest)
        settings = fingerprint(self.settings, is_empty=not state.live)
        summary = Summary(
            settings, self.readings(), state.queued_bytes, state.lost, head_ms, queue.due_ms
        )
        return summary, queue.intake.clocks(queue.lifetime.unused_s)

    def stop(self) -> None:
        self._stopped = True
        self._progress.notify()
        self._tasks.cancel()
        for timer in self._timers.values():
            timer.cancel()

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if self.hosted.link_changes:
            self.hosted.catch_up()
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

    def receive(self, node: str, array: Sequence[Any]) -> None:
        """Call it through `run`, so that a message which cannot be parsed only ends the term."""
        message = parse_to_leader(array)
        self.is_used = True
        if self.queue:
            self.queue.receive(node, message)
        else:
            self._early.append((node, message))

    def on_definition_changed(self) -> None:
        if self.queue and self._must_note_its_repair():  # A forced recovery has lost the note.
            self.run(self._replica.step_down)
            return
        settings = self._metadata.catalog.settings(self.id)
        if settings != self.settings:
            begins_to_persist = settings.persists_all and not self.settings.persists_all
            if begins_to_persist and not self._replica.may_lack_entries:
                self.run(self.propose, commands.Persist())
                self._persist_index = self._replica.log.last_index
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

    def readings(self) -> Readings[int]:
        if (queue := self.queue) is None:
            return NOTHING
        waiting = queue.backlog.waiting
        unacked = queue.consumers.held_count(self.state.queued) + queue.backlog.returning_count
        parts = waiting.due_count, unacked, len(waiting.delays.pending), len(self.state.outbox)
        delivered = queue.backlog.dispatcher.delivered_count
        published = queue.intake.published_count
        dropped = queue.backlog.dropped
        drops = [dropped.get(cause, 0) for cause in DROP_CAUSES] if dropped else ()
        return Readings(sum(parts), *parts, published, delivered, queue.acked_count, *drops)

    def _timed(self, on_applied: Callable[[Any], object]) -> Callable[[Any], None]:
        proposed_at = self.hosted.now()

        def finish(result: object) -> None:
            self._meters.commit.observe(self.hosted.now() - proposed_at)
            on_applied(result)

        return finish

    async def read(self, wanted: Ranges) -> dict[int, Message]:
        """About a mebibyte of these messages, the lowest first. Some may have gone meanwhile."""
        if wanted & self.missing:
            raise Unavailable(f"{self.label} is still fetching its messages")
        reads = [cached] if (cached := self._cached(wanted)) else []

        def done(records: list[Bodies]) -> None:
            reads.append(records)
            self.notify()

        if not reads:
            self.read_bodies(wanted, done)
            await self.until(lambda: reads)
        found: dict[int, Message] = {}
        for first, size, payload in reads[0]:
            messages = unpack_messages(payload)
            found |= {n: messages[n - first] for n in wanted.between(first, first + size)}
        if wanted and wanted.first not in found and wanted.first in self.state.live:
            self.hosted.contain(BodiesVanished(f"message {wanted.first} is in no segment"))
            raise Unavailable(f"{self.label} is changing leader")
        return found

    def _cached(self, wanted: Ranges) -> list[Bodies]:
        records = list[Bodies]()
        room = READ_BYTES_MAX
        wanted = wanted.copy()
        while wanted and room > 0 and (record := self.cached_bodies(wanted.first)):
            records.append(record)
            room -= len(record.payload)
            wanted.remove(0, record.first + record.size)
        return records

    def notify(self) -> None:
        self._progress.notify()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Raises Unavailable if the term ends first."""
        await self._progress.until(lambda: condition() or self._stopped, timeout_s)
        if self._stopped and not condition():
            raise Unavailable(f"{self.label} is changing leader")

    # What follows is the rest of `QueueHost`.

    @property
    def missing(self) -> Ranges:
        return self._replica.backfill.missing

    @property
    def letters_are_stuck(self) -> bool:
        return self._mover is not None and self._mover.is_stuck

    def may_lack_a_policy(self) -> bool:
        catalog = self._metadata.catalog
        is_current = self.id in catalog.queues and catalog.settings(self.id) == self.settings
        return not is_current or self._metadata.lease.doubt() is not None

    def hears_everyone(self) -> bool:
        if self.may_be_stale() or self._is_held_up():
            return False
        nodes = self._metadata.membership.nodes
        return all(self.reachable(n) or self.is_gone(n) for n in nodes)

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        timer = _Timer(self._timers)

        def fire() -> None:
            timer.cancel()
            self.run(callback)

        self._timers[timer] = asyncio.get_running_loop().call_later(delay_s, fire)
        return timer

    def at_end_of_turn(self, callback: Callable[[], object]) -> None:
        self._turn.step(partial(self.run, callback))

    def may_have_forgotten(self) -> bool:
        roster = self._replica.roster
        is_recent = self.now() - self.hosted.reopened_at < PRODUCER_IDLE_S
        skipped_syncs = self.definition.type != "quorum" or bool(self.definition.conversion)
        is_inherited = self.wall_ms() < roster.doubts_until_ms
        return (is_recent and roster.is_sole and skipped_syncs) or is_inherited

    def may_be_unaware(self, node: str) -> bool:
        return self._links.may_be_unaware(node)

    def may_be_stale(self) -> bool:
        return self._links.may_be_stale()

    def take_room(self, body_bytes: int) -> bool:
        return self._headroom.take(self._leader.progress, body_bytes)

    def queue_exists(self, queue_id: int) -> bool:
        return queue_id in self._metadata.catalog.queues

    def send(self, node: str, message: FromLeader) -> None:
        self._meters.busy[self.meter] = None
        self._links.send(node, wire.FROM_LEADER(self.id, self.reign, flatten(message)))

    def propose(
        self,
        command: commands.Command,
        on_applied: Callable[[Any], object] | None = None,
        *,
        payload: bytes = b"",
        size: int = 0,
        sync: bool = True,
    ) -> None:
        self._meters.busy[self.meter] = None
        if size and on_applied:
            on_applied = self._timed(on_applied)
        # Until a `Persist` is applied, the caller takes messages for transient that it will keep.
        sync = sync or self._replica.applied_index < self._persist_index
        self._leader.propose(
            _pack(flatten(command)), on_applied, payload=payload, size=size, sync=sync
        )

    def read_bodies(self, wanted: Ranges, done: Callable[[list[Bodies]], None]) -> None:
        self._replica.log.read_bodies(wanted, READ_BYTES_MAX, lambda found: self.run(done, found))

    def keep_cached_from(self, number: int | None) -> None:
        self._replica.upkeep.next_wanted = number

    def on_dead_letters(self) -> None:
        if self.state.outbox:
            self.mover.wake()

    def on_tombstone(self) -> None:
        delete = catalog_commands.DeleteQueue(self.id, ended_in=self.incarnation)
        self.spawn(self._metadata.change_catalog_eventually(delete))


class _Timer:
    """A timer that ends with the term, so that a deleted queue leaves nothing on the loop."""

    def __init__(self, timers: dict[object, Timer]) -> None:
        self._timers = timers

    def cancel(self) -> None:
        if handle := self._timers.pop(self, None):
            handle.cancel()
