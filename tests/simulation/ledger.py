"""The books of one queue: what was published, how each publish ended, and what came out."""

from dataclasses import dataclass

from broker.protocol.message import Outcome


@dataclass
class Line:
    publisher: int
    number: int
    body: bytes
    persistent: bool  # A restart may take a message that is not.
    outcome: Outcome = Outcome.UNKNOWN
    first_seen_at: float | None = None
    seen_fresh: bool = False
    settled: bool = False  # A consumer asked for its removal, so it need not come again.
    gone_at: float | None = None  # When that was known to be committed.

    def __repr__(self):
        return f"{self.publisher}:{self.number}"


class Ledger:
    def __init__(self, name, clock):
        self.name = name
        self.lines = {}
        self._clock = clock

    def new_line(self, publisher, size, persistent=True):
        number = len(self.lines)
        label = f"{self.name}/{publisher}:{number};".encode()
        body = label * max(1, size // len(label))
        self.lines[body] = line = Line(publisher, number, body, persistent)
        return line

    def count(self, outcome):
        return sum(line.outcome is outcome for line in self.lines.values())

    def reader(self):
        """Make one before each subscription or get."""
        return Reader(self, self._clock)

    def committed(self, lines):
        for line in lines:
            if line.gone_at is None:
                line.gone_at = self._clock()

    def check(self):
        """For when the queue has been drained."""
        lines = self.lines.values()
        owed = [it for it in lines if it.persistent and not it.settled]
        lost = [it for it in owed if it.outcome is Outcome.CONFIRMED]
        assert not lost, f"{self.name} lost {len(lost)} confirmed messages: {lost[:20]}"
        dropped = [it for it in owed if it.first_seen_at is not None]
        assert not dropped, f"{self.name} dropped messages that nobody acked: {dropped[:20]}"
        kept = [it for it in lines if it.outcome is Outcome.REFUSED and it.settled]
        assert not kept, f"{self.name} delivered {len(kept)} refused messages: {kept[:20]}"


class Reader:
    """One consumer's view.

    A delivery can wait in a client's buffer while other consumers move on, so it is held only
    against what was known before its subscription began.
    """

    def __init__(self, ledger, clock):
        self._ledger = ledger
        self._clock = clock
        self._began_at = clock()
        self._latest = {}

    def receive(self, message):
        name, line = self._ledger.name, self._ledger.lines.get(message.body)
        assert line is not None, f"{name} invented {message.body[:60]}"
        assert not self._predates(line.gone_at), f"{name}: {line} returned after its ack committed"
        if not message.redelivered:
            repeated = line.seen_fresh or self._predates(line.first_seen_at)
            assert not repeated, f"{name}: {line} came again without `redelivered`"
            latest = self._latest.get(line.publisher, -1)
            assert line.number > latest, f"{name}: {line} came after number {latest}"
            line.seen_fresh, self._latest[line.publisher] = True, line.number
        if line.first_seen_at is None:
            line.first_seen_at = self._clock()
        return line

    def _predates(self, time):
        return time is not None and time <= self._began_at
