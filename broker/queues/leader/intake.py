"""The leader's side of publishing. The batches of one turn become one log entry, and each is
answered once that is applied."""

from collections.abc import Sequence
from itertools import chain

from msgspec import Struct

from broker.protocol.message import PRODUCER_IDLE_S, join_payloads
from broker.queues import wire
from broker.queues.leader.backlog import Backlog
from broker.queues.leader.clocks import Clocks
from broker.queues.leader.host import QueueHost, Timer
from broker.queues.marks import Mark, Marks, as_queue_reads
from broker.queues.replicated import commands
from broker.queues.replicated.columns import read_columns
from broker.queues.replicated.producers import Epoch, source_queue
from broker.queues.replicated.state import Enqueued, QueueState
from broker.ranges import Ranges

# Senders that gave up on a stuck leader keep sending; past this they are told to come back.
UNCOMMITTED_BYTES_MAX = 64 << 20
# Joining batches copies them, and a larger one gains nothing by sharing an entry.
JOINED_BYTES_MAX = 32 << 10


class Offer(Struct, gc=False):
    """A batch as it arrives, with the node that sent it."""

    node: str
    batch: wire.Publish


class Intake:
    """Logs the publishes that reach a queue's leader, and answers them."""

    def __init__(self, host: QueueHost, state: QueueState, backlog: Backlog) -> None:
        self._host = host
        self._state = state
        self._backlog = backlog
        self.uncommitted_count = self._uncommitted_bytes = 0
        self.published_count = 0
        self._uncommitted_marks: list[Marks] = []  # Of each entry, the oldest first.
        self._offers: list[Offer] = []  # For the next entry.
        self._offered_bytes = 0
        self._offers_are_letters = False
        self._idle: dict[bytes, None] = {}
        self._turned_away: dict[bytes, Epoch] = {}
        # Soon after a restart: for each producer, the numbers that it had sent before.
        self._sent_before: dict[bytes, int] | None = None
        if host.may_have_forgotten():
            self._sent_before = {}
            host.later(PRODUCER_IDLE_S, self._stop_doubting)
        self._swept_at = host.now()
        self._sweep_timer: Timer
        self._sweep()

    def offer(self, node: str, batch: wire.Publish) -> None:
        """Take a batch for the next entry, which `log` makes."""
        offer = Offer(node, batch)
        producer = batch.origin[0]
        size_bytes = len(batch.payload)
        if self._idle:
            self._idle.pop(producer, None)
        if self._turned_away:
            if self._turned_away.get(producer) == batch.origin[1]:
                return  # Its chain is broken, so logging it would only waste space.
            self._turned_away.pop(producer, None)
        are_letters = source_queue(producer) is not None
        if (
            self._uncommitted_bytes > UNCOMMITTED_BYTES_MAX
            or (not are_letters and self._doubts_its_window())
            or not self._host.take_room(size_bytes)
        ):
            self._turn_away(offer)
            return
        is_full = self._offered_bytes + size_bytes > JOINED_BYTES_MAX
        if is_full or are_letters != self._offers_are_letters:
            self.log()
        self._offers.append(offer)
        self._offered_bytes += size_bytes
        self._offers_are_letters = are_letters
        self.uncommitted_count += len(batch.sizes)
        self._uncommitted_bytes += size_bytes

    def _doubts_its_window(self) -> bool:
        """A repeated id is confirmed and dropped, which is a loss if the window has been lifted."""
        return self._host.settings.dedup_window_ms is not None and self._host.may_lack_a_policy()

    def _turn_away(self, offer: Offer) -> None:
        def answer(_: object = None) -> None:
            self._host.send(offer.node, wire.Resend(*offer.batch.origin[:2]))

        self._turned_away[offer.batch.origin[0]] = offer.batch.origin[1]
        # In its turn, after the answers to the batches before it, or they would be resent too.
        if self.uncommitted_count:
            self.log()
            self._host.propose(commands.NO_OP, answer)
        else:
            answer()

    def log(self) -> None:
        offers, size_bytes = self._offers, self._offered_bytes
        if not offers:
            return
        self._offers = []
        self._offered_bytes = 0
        host = self._host
        backlog = self._backlog
        are_letters = self._offers_are_letters
        sizes, marks, payload = _joined(offers)
        own_marks = []
        is_transient = True
        parts = []
        for count, mark in marks:
            own_marks.append((count, own := as_queue_reads(mark, host.settings)))
            is_transient &= "transient" in own
        for offer in offers:
            doubted = () if self._sent_before is None else self._doubted(offer, self._sent_before)
            parts.append((offer.batch.origin, offer.batch.bounds, doubted))
        acked, on_acked = backlog.take_acks() or (None, None)
        limit = backlog.limit(are_letters)
        seen = backlog.waiting.ready.count + self.uncommitted_count <= backlog.dispatcher.horizon
        # A dead letter that comes round again is the same message, and no duplicate of it.
        now_ms = host.wall_ms()
        window_ms = 0 if are_letters else host.settings.dedup_window_ms
        columns = read_columns(payload, own_marks, now_ms, window_ms or 0)

        def answer(result: Enqueued) -> None:
            self.uncommitted_count -= len(sizes)
            self._uncommitted_bytes -= size_bytes
            del self._uncommitted_marks[0]
            if on_acked:
                on_acked()
            for at, offer in enumerate(offers):
                self._answer(offer, result.refused[at], parts[at][2])
            self.published_count += len(result.added)
            backlog.add(result.added)
            if limit and limit.dead_letters:
                host.on_dead_letters()

        # A restart drops transient messages anyway. But the ids that they used must outlive it,
        # and a queue, unlike a client, sends its letters again however long that takes.
        sync = (
            not is_transient
            or bool(are_letters or window_ms)
            or (acked is not None and self._state.outlives_restart(acked))
        )
        command = commands.Enqueue(
            acked.bounds if acked else (), now_ms, parts, sizes, own_marks, limit, seen, columns
        )
        self._uncommitted_marks.append(own_marks)
        host.propose(command, answer, payload=payload, size=len(sizes), sync=sync)

    def awaits_any_with_ttl(self, ms_max: int) -> bool:
        """Whether a message that is logged, and yet to commit, has a TTL of at most this."""
        ttl_ms = self._host.settings.message_ttl_ms
        return any(
            ms is not None and ms <= ms_max
            for _, mark in chain.from_iterable(self._uncommitted_marks)
            for ms in (ttl_ms, mark.get("ttl"))
        )

    def _answer(self, offer: Offer, refused: Sequence[int] | None, doubted: Sequence[int]) -> None:
        producer, epoch = offer.batch.origin[:2]
        if refused is None:
            self._host.send(offer.node, wire.Resend(producer, epoch))
            return
        unknown = (Ranges(refused) & Ranges(doubted)).bounds if doubted else ()
        last = offer.batch.bounds[-1] - 1
        self._host.send(offer.node, wire.Published(producer, epoch, last, refused, unknown))

    def _doubted(self, offer: Offer, sent_before: dict[bytes, int]) -> Sequence[int]:
        """Its transient messages that were first sent before a restart. The only replica may have
        delivered them without writing them down, so it must not take them again."""
        if self._offers_are_letters:
            return ()
        below = sent_before.setdefault(offer.batch.origin[0], offer.batch.resent_below)
        if offer.batch.bounds[0] >= below:
            return ()
        marks = chain.from_iterable([mark] * count for count, mark in offer.batch.marks)
        numbered = zip(Ranges(offer.batch.bounds).between(0, below), marks, strict=False)
        return Ranges.of(number for number, mark in numbered if "transient" in mark).bounds

    def _stop_doubting(self) -> None:
        self._sent_before = None

    def restore(self, command: commands.Restore, payload: bytes) -> None:
        """Log a backup's messages. Like a publish, they keep the queue from being found empty."""
        count = len(command.sizes)

        def on_applied(added: Ranges) -> None:
            self.uncommitted_count -= count
            self._backlog.restores_uncommitted -= 1
            self._backlog.add_restored(added & self._state.queued)
            if added & self._state.outbox.messages:
                self._host.on_dead_letters()

        self.uncommitted_count += count
        self._backlog.restores_uncommitted += 1
        self._host.propose(command, on_applied, payload=payload, size=count)

    def forget(self, producer: bytes) -> None:
        self._host.propose(commands.Forget([producer]), sync=False)

    def _gives_up(self, producer: bytes) -> bool:
        """A client resends only for so long. A queue does whenever it runs again."""
        source = source_queue(producer)
        return source is None or not self._host.queue_exists(source)

    def clocks(self, unused_s: float) -> Clocks:
        return Clocks(unused_s, self._host.now() - self._swept_at, tuple(self._idle))

    def resume(self, clocks: Clocks) -> None:
        """Go on from where the last leader was, before any batch has been offered."""
        self._idle = dict.fromkeys(clocks.idle_producers)
        self._swept_at = self._host.now() - clocks.unswept_s
        self._sweep_timer.cancel()
        wait_s = max(PRODUCER_IDLE_S - clocks.unswept_s, 0)
        self._sweep_timer = self._host.later(wait_s, self._sweep)

    def _sweep(self) -> None:
        self._swept_at = self._host.now()
        self._turned_away.clear()
        if self._idle:
            self._host.propose(commands.Forget(list(self._idle)))
        producers = filter(self._gives_up, self._state.producers.by_id)
        self._idle = {p: None for p in producers if p not in self._idle}
        expired_ms = self._host.wall_ms() - (self._host.settings.dedup_window_ms or 0)
        if self._state.recent_ids and self._state.recent_ids.latest_ms < expired_ms:
            self._host.propose(commands.ForgetIds(expired_ms))
        self._sweep_timer = self._host.later(PRODUCER_IDLE_S, self._sweep)


def _joined(offers: Sequence[Offer]) -> tuple[Sequence[int], Marks, bytes]:
    if len(offers) == 1:
        only = offers[0].batch
        return only.sizes, only.marks, only.payload
    sizes: list[int] = []
    marks: list[tuple[int, Mark]] = []
    for offer in offers:
        sizes += offer.batch.sizes
        for count, mark in offer.batch.marks:
            if marks and marks[-1][1] == mark:
                marks[-1] = marks[-1][0] + count, mark
            else:
                marks.append((count, mark))
    return (
        sizes,
        marks,
        join_payloads([(len(offer.batch.sizes), offer.batch.payload) for offer in offers]),
    )
