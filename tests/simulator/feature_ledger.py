"""A ledger that also knows what deduplication, delays, retries, keys, peek and redrive promise."""

from dataclasses import dataclass

from broker.protocol.message import Outcome
from tests.simulator.ledger import Ledger, Line
from tests.simulator.purges import Purges

ROUNDING_S = 0.002  # The broker counts whole milliseconds.


def clock_skew_s(cluster):
    """How far two leaders can disagree about a length of time."""
    return max(cluster.clock_offsets_s) - min(cluster.clock_offsets_s) + ROUNDING_S


@dataclass(eq=False, repr=False)
class FeatureLine(Line):
    original: "FeatureLine | None" = None  # The earlier line whose message id it repeats.
    delay_s: float = 0.0
    key: int | None = None
    rejected: bool = False
    peeked: bool = False
    retry_times: tuple = ()  # For each requeue, the soonest that it may come back.
    desertions_before: int = 0
    buried: bool = False
    next_life: "FeatureLine | None" = None  # What a redrive made of it.

    @property
    def was_queued(self):
        return self.settled or self.peeked or self.first_seen_at is not None


def _deaths(message):
    return sum(death["count"] for death in message.headers.get("x-death", ()))


class FeatureLedger(Ledger):
    line_type = FeatureLine

    def __init__(self, cluster, name, plan):
        super().__init__(name, cluster.loop.time)
        self._cluster, self._plan, self._queue_id = cluster, plan, cluster.queue_id(name)
        self.purges = Purges(name, cluster.loop.time)
        self._later_lives = []
        self._holders = {}  # By key, the line that came last.
        self._latest_in_key = {}

    @property
    def _skew_s(self):
        return clock_skew_s(self._cluster)

    @property
    def _desertions(self):
        return self._cluster.invariants.desertions[self._queue_id]

    def new_line(self, publisher, size, persistent=True):
        line = super().new_line(publisher, size, persistent)
        line.desertions_before = self._desertions
        return line

    def line_of(self, message):
        line = super().line_of(message)
        for _ in range(_deaths(message) if self._plan.redrives else 0):
            line = self._life_after(line)
        return line

    def _life_after(self, line):
        """A redriven message has a line of its own, and accounts for the one before."""
        assert not line.buried, f"{self.name}: {line} was redriven and stayed in the graveyard"
        if line.next_life is None:
            line.settled = True
            line.next_life = FeatureLine(line.publisher, line.number, line.body, line.persistent)
            line.next_life.lane = None
            self._later_lives.append(line.next_life)
        return line.next_life

    def bury(self, message):
        """A dead letter is accounted for by arriving in the graveyard, exactly once."""
        line = super().line_of(message)
        for _ in range(_deaths(message) - 1):
            line = self._life_after(line)
        assert not line.buried, f"{self.name}: {line} was dead-lettered twice"
        assert not line.next_life, f"{self.name}: {line} was redriven and stayed in the graveyard"
        line.buried = line.settled = True

    def on_peek(self, message):
        (line := self.line_of(message)).peeked = True
        return line

    def on_requeue(self, line, message, delay_ms):
        steps_ms = self._plan.backoff_ms or (0,)
        if delay_ms is None:
            delay_ms = steps_ms[min(message.headers.get("x-delivery-count", 0), len(steps_ms) - 1)]
        line.retry_times += (self._clock() + delay_ms / 1000,)

    def on_delivery(self, line, message, subscribed_at):
        if not message.redelivered:
            self.purges.check_first_delivery(line, subscribed_at)
        if line.delay_s:
            self._check_not_early(line, line.sent_at + line.delay_s, "its x-delay")
        if line.retry_times and self._plan.backoff_ms:
            self._check_retry(line, message.headers.get("x-delivery-count", 0))
        is_new = line.first_seen_at is None
        if is_new and line.key is not None and line.persistent and not self._plan.drops_unasked:
            self._check_key(line)
        super().on_delivery(line, message, subscribed_at)

    def _check_not_early(self, line, due, cause):
        early_s = due - self._clock()
        assert early_s < self._skew_s, f"{self.name}: {line} came {early_s:.3f} s before {cause}"

    def _check_retry(self, line, attempts):
        """A nack can be lost, but each attempt that was counted has had its wait."""
        by_nack = attempts - (self._desertions - line.desertions_before)
        nacks = len(line.retry_times)
        assert by_nack <= nacks, f"{self.name}: {line} used {attempts} attempts on {nacks} nacks"
        if by_nack > 0:
            self._check_not_early(line, sorted(line.retry_times)[by_nack - 1], "its retry")

    def _check_key(self, line):
        if holder := self._holders.get(line.key):
            is_free = holder.settled or holder.rejected
            assert is_free, f"{self.name}: {line} came while {holder} held their key"
            self.committed([holder])  # Nothing less releases a key.
        latest = self._latest_in_key.get((line.key, line.publisher), -1)
        assert line.number > latest, f"{self.name}: {line} came after number {latest} of its key"
        self._holders[line.key] = line
        self._latest_in_key[line.key, line.publisher] = line.number

    def _repeats(self):
        """Each repeat with its original, and the least and the most time between their arrivals."""
        for repeat in self.lines.values():
            if original := repeat.original:
                ends = [it.confirmed_at or self._clock() for it in (original, repeat)]
                least_s, most_s = repeat.sent_at - ends[0], max(ends) - original.sent_at
                yield original, repeat, least_s - self._skew_s, most_s + self._skew_s

    def owed(self):
        owed = dict.fromkeys(super().owed())
        for original, repeat, least_s, _ in self._repeats():
            if least_s * 1000 > self._plan.dedup_window_ms:
                continue
            # Either may have been dropped for the other, whichever arrived first.
            if repeat.was_queued and not original.was_queued:
                owed.pop(original, None)
            elif not repeat.was_queued and (original.was_queued or original.confirmed_at):
                owed.pop(repeat, None)
        owed = [*owed, *(it for it in self._later_lives if it.is_owed)]
        return self.purges.unexplained(it for it in owed if it.confirmed_at or it.was_queued)

    def check(self, reported_lost=0):
        for original, repeat, _, most_s in self._repeats():
            if most_s * 1000 < self._plan.dedup_window_ms:
                both = original.was_queued and repeat.was_queued
                assert not both, f"{self.name} took {repeat}, which repeats {original}"
        shown = [it for it in self.lines.values() if it.peeked and it.outcome is Outcome.REFUSED]
        assert not shown, f"a peek at {self.name} showed refused messages: {shown[:20]}"
        if not self._plan.auto_acks:
            super().check(reported_lost)
            gone = [it for it in self.owed() if it.peeked]
            assert len(gone) <= reported_lost, f"{self.name} lost what a peek showed: {gone[:20]}"
