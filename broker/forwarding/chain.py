"""One producer's batches on their way to one queue, kept until the queue has answered them.

The chain that makes resending safe is described in queues/replicated/producers.py.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

from broker.forwarding.batch import Batch, Packed, Run, Verdict
from broker.protocol.message import NODE_RESEND_S_MAX, PRODUCER_IDLE_S, Message
from broker.queues import wire
from broker.queues.marks import Mark
from broker.queues.replicated.producers import Epoch
from broker.ranges import Ranges

NO_NUMBER = 1 << 64


@dataclass(slots=True)
class Source:
    """A producer that numbers its own messages, since it may send them again by another node: a
    native client, or a queue with its dead letters."""

    producer: bytes
    epoch: int = 0
    resent_below: int = 0  # It may have sent lower numbers by another way.
    # It may not have heard what this node has, and may ask again from this number on.
    lowest_unresolved: int = NO_NUMBER
    finished: Sequence[int] | None = None  # A queue's: see `Origin`.


class Chain:
    """A chain that is `shared` carries the messages of every client that never resends, under
    numbers of its own. So what many such clients publish in one turn is one batch."""

    def __init__(self, source: Source, serial: int, shared: bool = False) -> None:
        self.source = source
        self.key = source.producer, source.epoch
        self.in_flight_bytes = 0
        self._next_number = 1 if shared else 0
        self._sent: deque[Batch] = deque()
        self._unsent: deque[Batch] = deque()
        self._sent_below = source.resent_below
        self._sent_at = 0.0
        self.restart(serial)

    def __bool__(self) -> bool:
        return bool(self._sent or self._unsent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent) and not self._unsent[0].is_held

    def add(
        self, run: Run, messages: Sequence[Message], mark: Mark, packed: Packed | None, now: float
    ) -> Batch:
        """Messages that come `packed` are a batch of their own."""
        unsent = self._unsent
        if packed or not unsent or unsent[-1].payload:
            unsent.append(Batch(now))
        first = self._next_number or run.start
        if self._next_number:
            self._next_number += len(messages)
        if unsent[-1].add(run, first, messages, mark) or packed:
            unsent[-1].seal(packed)
        return unsent[-1]

    def may_be_forgotten(self, now: float) -> bool:
        """A queue forgets a producer that is long silent, and then takes only a new chain."""
        return now - self._sent_at > PRODUCER_IDLE_S / 2

    def restart(self, serial: int) -> None:
        """Begin a new chain, from the first unanswered batch."""
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self.epoch: Epoch = self.source.epoch, serial
        self.in_flight_bytes = self._previous = 0
        self._resent_below = self._sent_below

    def take_next(self, now: float) -> wire.Publish:
        """The message that sends the next batch."""
        batch = self._unsent.popleft()
        source = self.source
        if not batch.payload:
            batch.seal()
        self._sent.append(batch)
        lowest = min(self._sent[0].bounds[0], source.lowest_unresolved)
        origin = source.producer, self.epoch, self._previous, lowest, source.finished
        self.in_flight_bytes += len(batch.payload)
        self._previous = batch.bounds[-1] - 1
        self._sent_at = now
        self._sent_below = max(self._sent_below, batch.bounds[-1])
        batch.was_sent = True
        return wire.Publish(
            origin, batch.bounds, self._resent_below, batch.sizes, batch.marks, batch.payload
        )

    def take_answered(self, last_number: int) -> Batch | None:
        if not self._sent or self._sent[0].bounds[-1] != last_number + 1:
            return None
        batch = self._sent.popleft()
        self.in_flight_bytes -= len(batch.payload)
        return batch

    def count_overdue(self, now: float, stuck_since: float, timeout_s: float) -> int:
        def is_overdue(batch: Batch) -> bool:
            since = now if batch.is_held else max(batch.released_at, stuck_since)
            return now - since > timeout_s or now - batch.queued_at > NODE_RESEND_S_MAX

        return len(list(takewhile(is_overdue, chain(self._sent, self._unsent))))

    def count_outdated(self, wall_ms: int) -> int:
        """The batches to give up if the next is too old to send. Only the wall clock shows the time
        for which a machine was suspended."""
        oldest_ms = wall_ms - NODE_RESEND_S_MAX * 1000
        if self._unsent[0].queued_wall_ms >= oldest_ms:
            return 0
        outdated = takewhile(lambda batch: batch.queued_wall_ms < oldest_ms, self._unsent)
        return len(self._sent) + len(list(outdated))

    def give_up(self, count: int | None, reason: str, queue_is_gone: bool = False) -> None:
        """End the oldest batches of a chain that has just restarted, or all of them. Only what was
        never sent, by any node, is certain to be absent."""
        for batch in [self._unsent.popleft() for _ in range(count or len(self._unsent))]:
            numbers = Ranges(batch.bounds)
            unknown = numbers if batch.was_sent else numbers.between(0, self.source.resent_below)
            batch.finish(Verdict(numbers - unknown, unknown, reason, queue_is_gone))
