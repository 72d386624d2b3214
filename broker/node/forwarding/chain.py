"""One producer's batches on their way to one queue, kept until the queue has answered them.

The chain that makes resending safe is described in queues/replicated/producers.py.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from broker.protocol.message import NODE_RESEND_S_MAX
from broker.queues import wire
from broker.queues.marks import Marks
from broker.queues.replicated.producers import Epoch, Origin
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.forwarding.forwarder import Forwarder
    from broker.node.forwarding.sender import Sender


@dataclass(slots=True)
class Verdict:
    """Numbers not named here are confirmed."""

    refused: Ranges
    unknown: Ranges
    reason: str = ""
    queue_is_gone: bool = False


@dataclass(slots=True)
class Batch:
    numbers: Ranges
    sizes: Sequence[int]
    marks: Marks
    payload: bytes
    done: Callable[[Verdict], None]
    queued_at: float
    was_sent: bool = False
    is_held: bool = False  # See pacing.py.
    released_at: float = 0.0


class Chain:
    def __init__(self, forwarder: "Forwarder", sender: "Sender") -> None:
        self.forwarder, self._sender = forwarder, sender
        self.producer = sender.producer
        self._sent: deque[Batch] = deque()
        self._unsent: deque[Batch] = deque()
        self.restart()

    def __bool__(self) -> bool:
        return bool(self._sent or self._unsent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent) and not self._unsent[0].is_held

    def add(self, batch: Batch) -> None:
        self._unsent.append(batch)
        self.forwarder.on_batch(self)

    def restart(self) -> None:
        """Begin a new chain, from the first unanswered batch."""
        self.forwarder.in_flight_bytes -= sum(len(batch.payload) for batch in self._sent)
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self.epoch: Epoch = self._sender.epoch, self.forwarder.next_serial()
        self._previous = 0

    def send_next(self) -> None:
        batch = self._unsent.popleft()
        self._sent.append(batch)
        lowest = min(self._sent[0].numbers.first, self._sender.lowest_unresolved)
        origin = Origin(self.producer, self.epoch, self._previous, lowest, self._sender.finished)
        self.forwarder.send(
            wire.PUBLISH, origin, batch.numbers.bounds, batch.sizes, batch.marks, batch.payload
        )
        self.forwarder.in_flight_bytes += len(batch.payload)
        self._previous, batch.was_sent = batch.numbers.last, True

    def on_published(self, last_number: int, refused: Ranges) -> None:
        if self._sent and self._sent[0].numbers.last == last_number:
            batch = self._sent.popleft()
            self.forwarder.in_flight_bytes -= len(batch.payload)
            reason = f"{self.forwarder.label} refused it: it is full" if refused else ""
            batch.done(Verdict(refused, Ranges(), reason))

    def is_overdue(self, now: float, stuck_since: float, timeout_s: float) -> bool:
        batch = (self._sent or self._unsent)[0]
        since = now if batch.is_held else max(batch.queued_at, batch.released_at, stuck_since)
        return now - since > timeout_s or now - batch.queued_at > NODE_RESEND_S_MAX

    def give_up(self, reason: str, queue_is_gone: bool = False) -> None:
        """End every batch. Only what was never sent, by any node, is certain to be absent."""
        self.restart()
        batches, self._unsent = self._unsent, deque()
        for batch in batches:
            batch.is_held = False
            doubtful_below = batch.numbers.last + 1 if batch.was_sent else self._sender.resent_below
            unknown = batch.numbers.between(0, doubtful_below)
            batch.done(Verdict(batch.numbers - unknown, unknown, reason, queue_is_gone))
