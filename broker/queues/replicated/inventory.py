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


class _Rehearsal(QueueState):
    """A copy of the state that also follows the messages which were in a salvaged log's gaps."""

    def __init__(self, state: bytes) -> None:
        super().__init__()
        self.load(state)
        self.in_gaps = Ranges()

    def _dequeue(self, numbers: Ranges) -> tuple[Ranges, int]:
        self.in_gaps -= numbers
        return super()._dequeue(numbers)

    def play(self, entries: Sequence[Entry]) -> None:
        # A state that was rebuilt from bodies is followed by one gap, even if no message is lost.
        gap_start = 0 if self.next_number == NO_NUMBER and self.lost else None
        for position, entry in enumerate(entries):
            if entry.kind == GAP and gap_start is None:
                if self.next_number != NO_NUMBER:
                    gap_start = self.next_number
                elif position:
                    gap_start = 0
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
    state: bytes, unapplied: Sequence[Entry], missing: Ranges, repaired_ms: int
) -> Inventory:
    """No leader will say which of the unapplied entries are committed, so all count. Blocking."""
    rehearsal = _Rehearsal(state)
    rehearsal.play(unapplied)
    wanted = rehearsal.live | rehearsal.in_gaps
    inherited = wanted.between(0, rehearsal.end_of_terms_before(repaired_ms))
    return Inventory((rehearsal.live - missing).bounds, wanted.bounds, inherited.bounds)
