"""Ledgers for a queue alone, for a fan-out, and for a queue whose messages die into another."""

import time

from broker.protocol.message import Outcome
from tests.simulator.ledger import Ledger


class Book(Ledger):
    """A queue that is published to by its name, and whose consumers ack."""

    exchange = ""

    def __init__(self, name, type):
        super().__init__(name, time.monotonic)
        self.type, self.arguments = type, {}
        self.deliveries = 0

    def rejects(self, line):
        return False

    def on_delivery(self, line, message, subscribed_at):
        super().on_delivery(line, message, subscribed_at)
        self.deliveries += 1


class FanOut(Book):
    """An exchange. What is published to it is entered in the book of each queue that is bound."""

    def __init__(self, name, leaves):
        super().__init__(name, "fanout")
        self.exchange, self.leaves = name, leaves

    def enter(self, publisher, body, persistent=True):
        for leaf in self.leaves:
            leaf.enter(publisher, body)
        return super().enter(publisher, body)

    def resolve(self, line, outcome):
        super().resolve(line, outcome)
        if outcome is Outcome.CONFIRMED:  # If one queue refuses it, the others may have it.
            for leaf in self.leaves:
                leaf.resolve(leaf.lines[line.body], outcome)


class Target(Book):
    """A queue of dead letters. Each must have died once, in the way that was meant for it."""

    def __init__(self, name, type):
        super().__init__(name, type)
        self.sources = {}  # By body.

    def on_delivery(self, line, message, subscribed_at):
        super().on_delivery(line, message, subscribed_at)
        source = self.sources[line.body]
        deaths = [(it["queue"], it["reason"], it["count"]) for it in message.headers["x-death"]]
        assert deaths == [(source.name, source.reason, 1)], f"{self.name}: {line} died as {deaths}"
        assert source.may_have_died(line.body), f"{self.name}: {line} died before its time"


class _Source(Book):
    """The target owes each doomed message, and takes any other for an invention."""

    def __init__(self, name, type, target):
        super().__init__(name, type)
        self.target = target
        self.arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target.name}

    def _doom(self, line):
        self.target.sources[line.body] = self
        return self.target.enter(line.publisher, line.body)

    def resolve(self, line, outcome):
        super().resolve(line, outcome)
        if letter := self.target.lines.get(line.body):
            self.target.resolve(letter, outcome)


class Rejecting(_Source):
    """A message's number decides its fate, so that a repeat is settled as the first was."""

    reason = "rejected"

    def rejects(self, line):
        return line.number % 2 == 1

    def enter(self, publisher, body, persistent=True):
        if self.rejects(line := super().enter(publisher, body)):
            self._doom(line).lane = None  # Two consumers reject in no common order.
        return line

    def may_have_died(self, body):
        return self.lines[body].settled

    def check(self):
        super().check()
        # This covers those whose publish ended as unknown, too.
        rejected = [it for it in self.lines.values() if it.settled and self.rejects(it)]
        lost = [it for it in rejected if not self.target.lines[it.body].settled]
        assert not lost, f"{len(lost)} that {self.name} rejected never arrived: {lost[:20]}"


class Expiring(_Source):
    """It has no consumer, so its target answers for every message."""

    reason = "expired"

    def __init__(self, name, type, target, ttl_s):
        super().__init__(name, type, target)
        self._ttl_s = ttl_s
        self.arguments["x-message-ttl"] = 1000 * ttl_s

    def enter(self, publisher, body, persistent=True):
        self._doom(line := super().enter(publisher, body))
        line.excused = True
        return line

    def may_have_died(self, body):
        # The broker rounds times to milliseconds.
        return time.monotonic() > self.lines[body].sent_at + self._ttl_s - 0.002


def table(rows):
    """The counts of each named group of books. `missing` are confirmed and never delivered."""
    outcomes = [outcome.name.lower() for outcome in Outcome]
    lines = [["", "queues", *outcomes, "delivered", "repeats", "missing"]]
    for name, books in rows.items():
        delivered = sum(it.settled for book in books for it in book.lines.values())
        counts = [
            len(books),
            *(sum(book.count(outcome) for book in books) for outcome in Outcome),
            delivered,
            sum(book.deliveries for book in books) - delivered,
            sum(it.outcome is Outcome.CONFIRMED for book in books for it in book.owed()),
        ]
        lines.append([name, *(f"{count:,}" for count in counts)])
    return "\n".join(f"  {name:28}" + "".join(f"{it:>10}" for it in rest) for name, *rest in lines)
