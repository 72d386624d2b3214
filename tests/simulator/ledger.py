"""The books of one queue: what was published, how each publish ended, and what came out."""

from dataclasses import dataclass

from broker.protocol.message import Outcome


@dataclass(eq=False)
class Line:
    publisher: int
    number: int
    body: bytes
    persistent: bool  # A restart may take a message that is not.
    lane: object = 0  # First deliveries keep a publisher's order within one, unless it is None.
    outcome: Outcome = Outcome.UNKNOWN
    sent_at: float = 0.0
    confirmed_at: float | None = None
    excused: bool = False  # The broker may confirm it and not keep it, as one that has no route.
    first_seen_at: float | None = None
    seen_fresh: bool = False
    settled: bool = False  # A consumer asked for its removal, so it need not come again.
    gone_at: float | None = None  # When that was known to be committed.

    @property
    def is_owed(self):
        """Whether it is missing, if it was ever in the queue."""
        is_excused = self.excused and self.first_seen_at is None
        return self.persistent and not self.settled and not is_excused

    def __repr__(self):
        return f"{self.publisher}:{self.number}"


class Ledger:
    line_type = Line

    def __init__(self, name, clock):
        self.name = name
        self.lines = {}
        self._clock = clock

    def new_line(self, publisher, size, persistent=True):
        number = len(self.lines)
        label = f"{self.name}/{publisher}:{number};".encode()
        body = label * max(1, size // len(label))
        return self.enter(publisher, body, persistent)

    def enter(self, publisher, body, persistent=True):
        self.lines[body] = line = self.line_type(publisher, len(self.lines), body, persistent)
        line.sent_at = self._clock()
        return line

    def resolve(self, line, outcome):
        line.outcome = outcome
        if outcome is Outcome.CONFIRMED:
            line.confirmed_at = self._clock()

    def count(self, outcome):
        return sum(line.outcome is outcome for line in self.lines.values())

    def reader(self):
        """Make one before each subscription or get."""
        return Reader(self, self._clock)

    def committed(self, lines):
        for line in lines:
            if line.gone_at is None:
                line.gone_at = self._clock()

    def line_of(self, message):
        line = self.lines.get(message.body)
        assert line is not None, f"{self.name} invented {message.body[:60]}"
        return line

    def on_delivery(self, line, message, subscribed_at):
        if line.first_seen_at is None:
            line.first_seen_at = self._clock()

    def owed(self):
        """The lines that are missing if they were ever in the queue."""
        return [it for it in self.lines.values() if it.is_owed]

    def check(self, reported_lost=0):
        """For when the queue has been drained."""
        owed = self.owed()
        lost = [it for it in owed if it.outcome is Outcome.CONFIRMED]
        assert len(lost) <= reported_lost, (
            f"{self.name} lost {len(lost)} confirmed messages: {lost[:20]}"
        )
        dropped = [it for it in owed if it.first_seen_at is not None]
        assert len({*lost, *dropped}) <= reported_lost, (
            f"{self.name} dropped messages that nobody acked: {dropped[:20]}"
        )
        kept = [it for it in self.lines.values() if it.outcome is Outcome.REFUSED and it.settled]
        assert not kept, f"{self.name} delivered {len(kept)} refused messages: {kept[:20]}"


class Reader:
    """One consumer's view.

    A delivery can wait in a client's buffer while other consumers move on, so it is held only
    against what was known before its subscription began.
    """

    def __init__(self, ledger, clock):
        self._ledger = ledger
        self._began_at = clock()
        self._latest = {}

    def receive(self, message):
        name, line = self._ledger.name, self._ledger.line_of(message)
        assert not self._predates(line.gone_at), f"{name}: {line} returned after its ack committed"
        if not message.redelivered:
            repeated = line.seen_fresh or self._predates(line.first_seen_at)
            assert not repeated, f"{name}: {line} came again without `redelivered`"
            line.seen_fresh = True
            if line.lane is not None:
                latest = self._latest.get((line.publisher, line.lane), -1)
                assert line.number > latest, f"{name}: {line} came after number {latest}"
                self._latest[line.publisher, line.lane] = line.number
        self._ledger.on_delivery(line, message, self._began_at)
        return line

    def _predates(self, time):
        return time is not None and time <= self._began_at
