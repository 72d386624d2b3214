"""Dead letters on their way to other queues. They stay in the log until those confirm them."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from broker.ranges import Ranges
from broker.storage.entry import NUMBER_BITS

# In place of a reason for dying: these go back to the queues that they died in.
REDRIVE = "redrive"


class Parcel(NamedTuple):
    """Messages [start, stop), to be published under the producer numbers from `first_number`."""

    first_number: int
    start: int
    stop: int
    reason: str
    time_ms: int

    def part(self, start: int, stop: int) -> "Parcel":
        return Parcel(
            self.first_number + start - self.start, start, stop, self.reason, self.time_ms
        )


class Outbox:
    def __init__(self, next_number: int = 1, parcels: Sequence[Any] = ()) -> None:
        self._next_number = next_number
        self.parcels = deque(Parcel(*fields) for fields in parcels)
        self.messages = Ranges()
        for parcel in self.parcels:
            self.messages.add(parcel.start, parcel.stop)

    def enter_term(self, term: int) -> None:
        """A leader that goes on from an older state, after a repair or an unsynchronised promotion,
        must not use a number again: its target would drop that dead letter as a repeat."""
        self._next_number = max(self._next_number, term << NUMBER_BITS)

    def add(self, messages: Ranges, reason: str, time_ms: int) -> None:
        self.messages |= messages
        for start, stop in messages.runs():
            self.parcels.append(Parcel(self._next_number, start, stop, reason, time_ms))
            self._next_number += stop - start

    def take(self, messages: Ranges) -> list[Parcel]:
        """Remove these messages, which are nearly always at the front."""
        wanted, taken, kept = messages & self.messages, list[Parcel](), list[Parcel]()
        self.messages -= wanted
        while wanted:
            parcel = self.parcels.popleft()
            found = wanted.between(parcel.start, parcel.stop)
            wanted -= found
            taken += [parcel.part(*run) for run in found.runs()]
            kept += [
                parcel.part(*r) for r in (Ranges.span(parcel.start, parcel.stop) - found).runs()
            ]
        self.parcels.extendleft(reversed(kept))
        return taken

    def dump(self) -> list[Any]:
        return [self._next_number, list(self.parcels)]
