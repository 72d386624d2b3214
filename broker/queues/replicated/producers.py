"""What a queue remembers of its producers, so that a resend neither doubles nor reorders.

A sender numbers its messages, and chains its batches: each names the last number of the one
before. Whenever it is unsure what arrived it raises its epoch and starts a new chain from its
lowest unresolved number. Batches of an older epoch, and those after a gap, are turned away.

A queue that sends its dead letters differs in one way. It offers a refused letter again, under the
same number, so for such a producer only an accepted number is a repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from broker.ranges import Ranges

# The client's connection (or, for a queue's dead letters, its term), then the node's attempt.
Epoch = tuple[int, int]
# A client's producer id starts with its user's name, which is UTF-8 and so never starts like this.
_QUEUE_PREFIX = b"\xff"


def queue_as_producer(queue_id: int) -> bytes:
    return _QUEUE_PREFIX + b"%d" % queue_id


def source_queue(producer: bytes) -> int | None:
    """The queue whose dead letters this producer sends, or None if it is a client."""
    return int(producer[1:]) if producer.startswith(_QUEUE_PREFIX) else None


class Origin(NamedTuple):
    producer: bytes
    epoch: Epoch
    previous: int  # 0 starts a chain.
    lowest_unresolved: int
    # From a queue: the bounds of some higher numbers that it will never send again either.
    finished: Sequence[int] | None = None


@dataclass(slots=True)
class Producer:
    epoch: Epoch
    chain_end: int = 0
    # Every number up to `highest` has its answer: accepted, or else refused. One that was
    # skipped stays refused, since taking it late would put it behind its successors.
    highest: int = 0
    accepted: Ranges = field(default_factory=Ranges)

    def take_unanswered(self, numbers: Ranges, origin: Origin) -> Ranges:
        highest, self.highest = self.highest, max(self.highest, numbers.last)
        if origin.finished is None:
            return numbers.between(highest + 1, numbers.last + 1)
        self.accepted -= Ranges(origin.finished)
        return numbers - self.accepted


class Producers:
    def __init__(self, dumped: Sequence[Any] = ()) -> None:
        self.by_id = {
            producer: Producer(tuple(epoch), chain_end, highest, Ranges(accepted))
            for producer, epoch, chain_end, highest, accepted in dumped
        }

    def admit(self, origin: Origin, last_number: int, after_gap: bool) -> Producer | None:
        """Extend the producer's chain with this batch, or return None if it does not follow."""
        producer = self.by_id.get(origin.producer)
        if producer and origin.epoch < producer.epoch:
            return None
        chain_end = producer.chain_end if producer and origin.epoch == producer.epoch else 0
        if origin.previous != chain_end and not after_gap:
            return None
        producer = producer or self.by_id.setdefault(origin.producer, Producer(origin.epoch))
        producer.epoch, producer.chain_end = origin.epoch, last_number
        producer.accepted.remove(0, origin.lowest_unresolved)
        return producer

    def dump(self) -> list[Any]:
        return [
            (key, p.epoch, p.chain_end, p.highest, p.accepted.bounds[:])
            for key, p in self.by_id.items()
        ]
