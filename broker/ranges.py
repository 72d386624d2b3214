"""Sets of integers held as runs, so that a million consecutive messages cost two numbers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import sub

# Beyond this many bounds, one pass costs less than shifting a long list once for each run.
_FEW_BOUNDS = 32

Bounds = Sequence[int]  # A set of numbers as it is sent or stored: `Ranges.bounds`.


class Ranges:
    """A mutable set of integers.

    `bounds` is strictly increasing and alternates starts and stops: [1, 4, 7, 8] holds 1, 2, 3
    and 7. The same list is the form on the wire and on disk.
    """

    __slots__ = ("_count", "bounds")

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = own = [*bounds]
        if not own:
            self._count = 0
        elif len(own) == 2:  # Nearly always. One run has a shortcut wherever that pays.
            self._count = own[1] - own[0]
        else:
            self._count = sum(own[1::2]) - sum(own[::2])

    @classmethod
    def span(cls, start: int, stop: int) -> "Ranges":
        return cls((start, stop) if start < stop else ())

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Ranges":
        ranges = cls()
        for number in numbers:
            ranges.add(number, number + 1)
        return ranges

    @classmethod
    def checked(cls, bounds: object) -> "Ranges":
        """Build from untrusted input. Raises ValueError unless it is a valid `bounds` list."""
        if not isinstance(bounds, list | tuple) or len(bounds) % 2:
            raise ValueError("ranges must be a list of start, stop pairs")
        floor = -1
        for bound in bounds:
            if type(bound) is not int or bound <= floor:
                raise ValueError("range bounds must be increasing integers")
            floor = bound
        return cls(bounds)

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.bounds, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(range, self.bounds[::2], self.bounds[1::2]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.bounds == other.bounds

    def __repr__(self) -> str:
        return f"Ranges({self.bounds})"

    @property
    def first(self) -> int:
        return self.bounds[0]

    @property
    def last(self) -> int:
        return self.bounds[-1] - 1

    def runs(self) -> Iterable[tuple[int, int]]:
        """Each (start, stop), as of this call."""
        bounds = self.bounds
        if len(bounds) == 2:
            return ((bounds[0], bounds[1]),)
        return zip(bounds[::2], bounds[1::2], strict=True) if bounds else ()

    def next_bound(self, number: int, limit: int) -> int:
        """Where membership next changes above `number`, or `limit` if that is sooner."""
        at = bisect_right(self.bounds, number)
        return min(self.bounds[at], limit) if at < len(self.bounds) else limit

    def copy(self) -> "Ranges":
        return Ranges(self.bounds)

    def shifted(self, offset: int) -> "Ranges":
        return Ranges([bound + offset for bound in self.bounds])

    def add(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        bounds = self.bounds
        if not bounds or start > bounds[-1]:
            bounds += (start, stop)
            self._count += stop - start
        elif start == bounds[-1]:
            bounds[-1] = stop
            self._count += stop - start
        else:
            self._paint(start, stop, 0)

    def remove(self, start: int, stop: int) -> None:
        bounds = self.bounds
        if not bounds or stop <= (lowest := bounds[0]):
            return
        if start > lowest or stop > bounds[1]:
            if start < stop:
                self._paint(start, stop, 1)
            return
        self._count -= stop - lowest
        if stop == bounds[1]:
            del bounds[:2]
        else:
            bounds[0] = stop

    def _paint(self, start: int, stop: int, parity: int) -> None:
        """Make [start, stop) all present (parity 0) or all absent (parity 1)."""
        bounds = self.bounds
        low = bisect_left(bounds, start)
        high = bisect_right(bounds, stop)
        inside = bounds[low:high]
        if low % 2:
            inside.insert(0, start)
        if high % 2:
            inside.append(stop)
        self._count -= sum(inside[1::2]) - sum(inside[::2])
        if not parity:
            self._count += stop - start
        edges = [start] if low % 2 == parity else []
        if high % 2 == parity:
            edges.append(stop)
        bounds[low:high] = edges

    def _paint_all(self, other: "Ranges", parity: int) -> None:
        """`_paint` each run of `other`, replacing the stretch that they span in one go."""
        bounds = self.bounds
        painted = list[int]()
        begin = at = bisect_left(bounds, other.first)
        for start, stop in other.runs():
            low = bisect_left(bounds, start, at)
            painted += bounds[at:low]
            at = bisect_right(bounds, stop, low)
            if low % 2 == parity:
                painted.append(start)
            if at % 2 == parity:
                painted.append(stop)
        old = bounds[begin:at]
        gain = sum(painted[1::2]) - sum(painted[::2]) - sum(old[1::2]) + sum(old[::2])
        self._count += -gain if begin % 2 else gain
        bounds[begin:at] = painted

    def between(self, start: int, stop: int) -> "Ranges":
        """The members in [start, stop)."""
        return Ranges(self._clip(start, stop) if start < stop else ())

    def _clip(self, start: int, stop: int) -> list[int]:
        bounds = self.bounds
        if len(bounds) == 2 and bounds[0] <= start and stop <= bounds[1]:
            return [start, stop]
        low = bisect_right(bounds, start)
        high = bisect_left(bounds, stop)
        inside = bounds[low:high]
        if low % 2:
            inside.insert(0, start)
        if high % 2:
            inside.append(stop)
        return inside

    def head(self, count: int) -> "Ranges":
        """The lowest `count` members."""
        bounds = self.bounds
        taken = list[int]()
        for at in range(0, len(bounds), 2):
            if count <= 0:
                break
            start = bounds[at]
            stop = min(bounds[at + 1], start + count)
            taken += (start, stop)
            count -= stop - start
        return Ranges(taken)

    def after(self, count: int) -> "Ranges":
        """All but the lowest `count` members."""
        totals = list(accumulate(map(sub, self.bounds[1::2], self.bounds[::2])))
        at = bisect_right(totals, count)
        rest = self.bounds[2 * at :]
        return Ranges([rest[1] - (totals[at] - count), *rest[1:]] if rest else ())

    def __and__(self, other: "Ranges") -> "Ranges":
        if len(self.bounds) == 2:
            return Ranges(other._clip(*self.bounds))
        small, large = (self, other) if len(self.bounds) < len(other.bounds) else (other, self)
        if small.bounds == large.bounds:
            return small.copy()
        common: list[int] = []
        bounds, at = large.bounds, 0
        for run in small.runs():
            at = bisect_right(bounds, run[0], at)
            common += run if at % 2 and run[1] <= bounds[at] else large._clip(*run)
        return Ranges(common)

    def __ior__(self, other: "Ranges") -> "Ranges":
        bounds, theirs = self.bounds, other.bounds
        if not theirs:
            return self
        if not bounds or theirs[0] > bounds[-1]:
            bounds += theirs
            self._count += other._count
        elif theirs[0] == bounds[-1]:
            bounds[-1:] = theirs[1:]
            self._count += other._count
        elif len(theirs) > _FEW_BOUNDS:
            self._paint_all(other, 0)
        else:
            for start, stop in other.runs():
                self.add(start, stop)
        return self

    def __isub__(self, other: "Ranges") -> "Ranges":
        if not self.bounds:
            return self
        if self.bounds == other.bounds:
            self.bounds.clear()
            self._count = 0
        elif len(other.bounds) == 2:
            self.remove(other.bounds[0], other.bounds[1])
        elif other.bounds:
            if len(other.bounds) > len(self.bounds):
                other = other & self
            if len(other.bounds) > _FEW_BOUNDS:
                self._paint_all(other, 1)
            else:
                for start, stop in other.runs():
                    self.remove(start, stop)
        return self

    def __or__(self, other: "Ranges") -> "Ranges":
        return self.copy().__ior__(other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self.copy().__isub__(other)
