"""Dead letters on their way to other queues. They stay in the log until those confirm them.

A letter has two numbers. Its message number finds its body. Its letter number gives the order of
death, and is what a target knows it by, so that one which is sent again is not doubled.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from broker.ranges import Ranges
from broker.storage.entry import NUMBER_BITS

# In place of a reason for dying: these go back to the queues that they died in.
REDRIVE = "redrive"

_GAPS_MAX = 16
_first_number = itemgetter(0)


class Parcel(NamedTuple):
    """Messages [start, stop), whose letter numbers run from `first_number`."""

    first_number: int
    start: int
    stop: int
    reason: str
    time_ms: int

    @property
    def stop_number(self) -> int:
        return self.first_number + self.stop - self.start

    def part(self, first_number: int, stop_number: int) -> "Parcel":
        start = self.start + first_number - self.first_number
        stop = start + stop_number - first_number
        return Parcel(first_number, start, stop, self.reason, self.time_ms)


class Outbox:
    """The dead letters that have yet to reach their targets."""

    def __init__(self, next_number: int = 1, parcels: Sequence[Any] = ()) -> None:
        self.next_number = next_number
        self._parcels = [Parcel(*fields) for fields in parcels]  # By letter number.
        self.numbers = Ranges()
        self.messages = Ranges()
        for parcel in self._parcels:
            self.numbers.add(parcel.first_number, parcel.stop_number)
            self.messages.add(parcel.start, parcel.stop)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def departures(self) -> int:
        """A number that grows whenever a letter leaves, and may leap between terms."""
        return self.next_number - len(self)

    def enter_term(self, term: int) -> None:
        """A leader that goes on from an older state, after an unsynchronised promotion, must not
        use a number again: its target would drop that dead letter as a repeat."""
        self.next_number = max(self.next_number, term << NUMBER_BITS)

    def add(self, messages: Ranges, reason: str, time_ms: int) -> None:
        self.messages |= messages
        self.numbers.add(self.next_number, self.next_number + len(messages))
        for start, stop in messages.runs():
            self._parcels.append(Parcel(self.next_number, start, stop, reason, time_ms))
            self.next_number += stop - start

    def parcels_of(self, numbers: Ranges) -> Iterator[Parcel]:
        """Those of these letters that are here, in order."""
        for start, stop in (numbers & self.numbers).runs():
            for parcel in self._parcels[self._around(start, stop)]:
                yield parcel.part(max(start, parcel.first_number), min(stop, parcel.stop_number))

    def numbers_of(self, messages: Ranges) -> Ranges:
        wanted = messages & self.messages
        numbers = Ranges()
        missing = len(wanted)
        low, high = (wanted.first, wanted.last) if missing else (0, 0)
        for first_number, start, stop, _, _ in self._parcels:
            if not missing:
                break
            if stop > low and start <= high:
                found = wanted.between(start, stop)
                numbers |= found.shifted(first_number - start)
                missing -= len(found)
        return numbers

    def take(self, numbers: Ranges) -> Ranges:
        """Remove these letters, and return their messages."""
        numbers = numbers & self.numbers
        messages = Ranges()
        if not numbers:
            return messages
        for parcel in self.parcels_of(numbers):
            messages.add(parcel.start, parcel.stop)
        self.numbers -= numbers
        self.messages -= messages
        around = self._around(numbers.first, numbers.last + 1)
        self._parcels[around] = [
            parcel.part(*run)
            for parcel in self._parcels[around]
            for run in self.numbers.between(parcel.first_number, parcel.stop_number).runs()
        ]
        return messages

    def _around(self, start: int, stop: int) -> slice:
        """The parcels from the one that holds `start` to the last that begins before `stop`."""
        low = bisect_right(self._parcels, start, key=_first_number) - 1
        return slice(low, bisect_left(self._parcels, stop, low, key=_first_number))

    def gaps_below(self, number: int) -> list[int]:
        """The bounds of the last few runs of letters that have left, below one that is here."""
        at = bisect_right(self.numbers.bounds, number)
        return self.numbers.bounds[max(1, at - 2 * _GAPS_MAX) : at]

    def dump(self) -> list[Any]:
        return [self.next_number, self._parcels[:]]
