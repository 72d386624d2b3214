"""Which messages a replica would have if it went on alone, for a repair to choose among several."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.queues.replicated.restoring import NO_NUMBER
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges
from broker.storage.entry import GAP, NUMBER_BITS, Entry


class Inventory(NamedTuple):
    """Each field is the bounds of a set of message numbers."""

    held: Sequence[int]  # Live, and with their bodies.
    wanted: Sequence[int]  # Live, or lost to damage and not known to have left the queue.
    inherited: Sequence[int]  # The wanted ones from before the last repair.
    left: Sequence[int]  # Known to have left, even if another replica has lost the news of that.


class _Rehearsal(QueueState):
    """A copy of the state that also follows which messages leave, and which were lost to damage."""

    def __init__(self, state: bytes) -> None:
        super().__init__()
        self.load(state)
        self.in_gaps = self.unaccounted.copy()
        is_complete = self.next_number != NO_NUMBER and not self.has_gaps
        self.left = Ranges.span(0, self.next_number if is_complete else 0) - self.live

    def _dequeue(self, numbers: Ranges) -> tuple[Ranges, int]:
        self.in_gaps -= numbers
        self.left |= numbers
        return super()._dequeue(numbers)

    def play(self, applied_index: int, entries: Sequence[Entry]) -> None:
        gap_start = None
        for entry in entries:
            if entry.kind == GAP and gap_start is None:
                if self.next_number != NO_NUMBER:
                    gap_start = self.next_number
                elif entry.index > applied_index + 1:  # A rebuilt state is always followed by one.
                    gap_start = self.live.last + 1 if self.live else 0
            if entry.first and gap_start is not None:
                self.in_gaps.add(gap_start, entry.first)
                gap_start = None
            self.apply(entry)
        if gap_start is not None:
            self.in_gaps.add(gap_start, NO_NUMBER)

    def end_of_terms_before(self, time_ms: int) -> int:
        """The number after the last term whose live messages began to arrive before that time."""
        stop = 0
        while later := self.live.between(stop, NO_NUMBER):
            if self.table.arrival_ms(later.first) >= time_ms:
                break
            stop = ((later.first >> NUMBER_BITS) + 1) << NUMBER_BITS
        return stop


def take_inventory(
    state: bytes, applied_index: int, unapplied: Sequence[Entry], missing: Ranges, repaired_ms: int
) -> Inventory:
    """No leader will say which of the unapplied entries are committed, so all count. Blocking."""
    rehearsal = _Rehearsal(state)
    rehearsal.play(applied_index, unapplied)
    wanted = rehearsal.live | rehearsal.in_gaps
    # A rebuilt state has no times of arrival, but what it lacks is as a rule its oldest part.
    inherited = wanted.between(0, rehearsal.end_of_terms_before(repaired_ms))
    inherited |= wanted & rehearsal.unaccounted
    held, left = rehearsal.live - missing, rehearsal.left - wanted
    return Inventory(held.bounds, wanted.bounds, inherited.bounds, left.bounds)
