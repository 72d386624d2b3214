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

# The client's connection (or, for a queue's dead letters, its reign), then the node's attempt.
Epoch = tuple[int, int]
# A client's producer id starts with its user's name, which is UTF-8 and so never has these bytes.
_QUEUE_PREFIX = b"\xff"
_NODE_PREFIX = b"\xfe"


def queue_as_producer(queue_id: int, incarnation: int = 0) -> bytes:
    """A repaired queue is a new producer, since it may give a number to a second letter."""
    return _QUEUE_PREFIX + b"%d" % queue_id + (b"/%d" % incarnation if incarnation else b"")


def node_as_producer(token: bytes) -> bytes:
    return _NODE_PREFIX + token


def source_queue(producer: bytes) -> int | None:
    """The queue whose dead letters this producer sends, or None if it is no queue."""
    return int(producer[1:].partition(b"/")[0]) if producer.startswith(_QUEUE_PREFIX) else None


class Origin(NamedTuple):
    producer: bytes
    epoch: Epoch
    previous: int  # 0 starts a chain.
    lowest_unresolved: int
    # From a queue: the bounds of some higher numbers that it will never send again either.
    finished: Sequence[int] | None = None


# One batch within an entry: its origin's fields, the bounds of its numbers, and the bounds of any
# that the leader passes over, because they may have been delivered before a restart.
Part = tuple[Sequence[Any], Sequence[int], Sequence[int]]


@dataclass(slots=True)
class Producer:
    epoch: Epoch
    chain_end: int = 0
    # Every number up to `highest` has its answer: accepted, or else refused. One that was
    # skipped stays refused, since taking it late would put it behind its successors.
    highest: int = 0
    accepted: Ranges = field(default_factory=Ranges)


class Producers:
    def __init__(self, dumped: Sequence[Any] = ()) -> None:
        self.by_id = {
            producer: Producer(tuple(epoch), chain_end, highest, Ranges(accepted))
            for producer, epoch, chain_end, highest, accepted in dumped
        }

    def admit(self, part: Part, after_gap: bool) -> Ranges | None:
        """Extend the producer's chain with this batch, and accept those of its numbers that have
        no answer yet. Returns them, or None if the batch does not follow."""
        (name, epoch, previous, lowest_unresolved, finished), bounds, passed_over = part
        producer = self.by_id.get(name)
        if producer and epoch < producer.epoch and not after_gap:
            return None
        chain_end = producer.chain_end if producer and epoch == producer.epoch else 0
        if previous != chain_end and not after_gap:
            return None
        if producer is None:
            producer = self.by_id[name] = Producer(epoch)
        producer.epoch = epoch
        producer.chain_end = last = bounds[-1] - 1
        accepted = producer.accepted
        new = Ranges(bounds)
        accepted.remove(0, lowest_unresolved)
        # After a gap nothing is a repeat, since the earlier copy may have been refused at the time.
        if finished is not None:
            accepted -= Ranges(finished)
            if after_gap:  # Its sender may still hold it, and this copy may have expired.
                accepted -= new
                return new
            new -= accepted
        elif bounds[0] <= producer.highest and not after_gap:
            new.remove(0, producer.highest + 1)
        if passed_over:
            new -= Ranges(passed_over)
        if last > producer.highest:
            producer.highest = last
        accepted |= new
        return new

    def retract(self, name: bytes, numbers: Ranges) -> None:
        """There was no room for these after all."""
        self.by_id[name].accepted -= numbers

    def refused(self, part: Part) -> Sequence[int]:
        return (Ranges(part[1]) - self.by_id[part[0][0]].accepted).bounds

    def dump(self) -> list[Any]:
        return [
            (key, p.epoch, p.chain_end, p.highest, p.accepted.bounds[:])
            for key, p in self.by_id.items()
        ]
