"""Each live message's size and arrival time, in about four bytes, and what only some have."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from broker.ranges import Ranges

PAGE_BITS = 10
# Work on a whole backlog is done this much at a time, so that the node keeps answering.
PAGES_PER_SLICE = 16
MESSAGES_PER_SLICE = PAGES_PER_SLICE << PAGE_BITS
# A delayed message has to be fetched once it is due, and must not expire on the way.
DELAYED_TTL_MS_MIN = 100
_COLUMNS = "sizes", "offsets", "times", "ttls", "ttl_starts", "dues", "keys"


class Page:
    """Consecutive messages from `start`. A checkpoint may be reading it in a thread, so only the
    newest page grows, and any other change is made to a copy."""

    __slots__ = (*_COLUMNS, "start")

    def __init__(self, start: int) -> None:
        self.start = start
        self.sizes = array("I")
        # The message at `offsets[n]`, and those up to the next offset, arrived at `times[n]`.
        self.offsets = array("H")
        self.times = array("q")
        # The rest end at the last message that has a value, so they are usually empty.
        self.ttls = array("q")  # -1 for none.
        self.ttl_starts = array("q")  # When its `x-delay` ends, or 0.
        self.dues = array("q")
        self.keys = array("Q")

    def deadlines(
        self, start: int, stop: int, ttl_ms: int | None
    ) -> Iterator[tuple[int, int, int]]:
        """(start, stop, expiry time) for the messages in this span that can expire."""
        while start < stop:
            offset = start - self.start
            at = bisect_right(self.offsets, offset)
            end = min(stop, self.start + self.offsets[at]) if at < len(self.offsets) else stop
            ttl = ttl_ms
            since_ms = self.times[at - 1]
            if offset < len(self.ttl_starts):
                end = start + 1
                since_ms = max(since_ms, self.ttl_starts[offset])
            if offset < len(self.ttls):
                end = start + 1
                own = self.ttls[offset]
                if own >= 0 and (ttl is None or own < ttl):
                    ttl = own
            if ttl is not None:
                was_delayed = since_ms > self.times[at - 1]
                yield start, end, since_ms + (max(ttl, DELAYED_TTL_MS_MIN) if was_delayed else ttl)
            start = end


def page_span(key: int) -> Ranges:
    return Ranges((key << PAGE_BITS, (key + 1) << PAGE_BITS))


def split_by_page(numbers: Ranges) -> Iterable[tuple[int, int, int]]:
    """(page number, start, stop) for each run, cut where pages end."""
    bounds = numbers.bounds
    if len(bounds) == 2 and (key := bounds[0] >> PAGE_BITS) == (bounds[1] - 1) >> PAGE_BITS:
        return ((key, bounds[0], bounds[1]),)
    return _split(numbers.runs())


def _split(runs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    for start, stop in runs:
        at = start
        while at < stop:
            key = at >> PAGE_BITS
            end = min(stop, (key + 1) << PAGE_BITS)
            yield key, at, end
            at = end


class Table:
    """Each live message's size and times, in pages of packed arrays."""

    def __init__(self, pages: dict[int, Page] | None = None) -> None:
        self.pages = pages or {}

    def add(self, first: int, sizes: Sequence[int], time_ms: int, ttl_ms: int | None) -> None:
        for key, start, stop in _split(((first, first + len(sizes)),)):
            page = self.pages.get(key) or self.pages.setdefault(key, Page(start))
            offset = start - page.start
            if offset > len(page.sizes):  # Those between were refused or duplicates.
                page.sizes.extend(repeat(0, offset - len(page.sizes)))
            page.sizes.extend(sizes[start - first : stop - first])
            if not page.times or page.times[-1] != time_ms:
                page.offsets.append(offset)
                page.times.append(time_ms)
            if ttl_ms is not None:
                page.ttls.extend(repeat(-1, offset - len(page.ttls)))
                page.ttls.extend(repeat(ttl_ms, stop - start))

    def put(
        self, column: str, numbers: Ranges, values: Callable[[int, int], Iterable[int]]
    ) -> None:
        """Set a column of live messages. `values` gives those of the numbers [start, stop)."""
        copied = None
        for key, start, stop in split_by_page(numbers):
            if key != copied:
                self.pages[key] = _load_page(_dump_page(self.pages[key]))
                copied = key
            cells = getattr(self.pages[key], column)
            base = self.pages[key].start
            cells.extend(repeat(0, start - base - len(cells)))
            cells[start - base : stop - base] = array(cells.typecode, values(start, stop))

    def has_ttls(self, numbers: Ranges) -> bool:
        """Whether any of these may have a TTL of its own."""
        for key, _, _ in split_by_page(numbers):
            if (page := self.pages.get(key)) and page.ttls:
                return True
        return False

    def weigh(self, numbers: Ranges) -> int:
        """The body bytes of these live messages."""
        total = 0
        for key, start, stop in split_by_page(numbers):
            page = self.pages[key]
            total += sum(page.sizes[start - page.start : stop - page.start])
        return total

    def slices(self) -> list[Ranges]:
        """Spans that cover every message now here, the lowest first."""
        if not self.pages:
            return []
        pages = list(self.pages.values())
        starts = [page.start for page in pages[::PAGES_PER_SLICE]]
        return list(map(Ranges.span, starts, [*starts[1:], pages[-1].start + len(pages[-1].sizes)]))

    def arrival_ms(self, number: int) -> int:
        page = self.pages[number >> PAGE_BITS]
        return page.times[bisect_right(page.offsets, number - page.start) - 1]

    def due_ms(self, number: int) -> int:
        """Of a message that is marked as delayed."""
        page = self.pages[number >> PAGE_BITS]
        return page.dues[number - page.start]

    def ttl_start_ms(self, number: int) -> int:
        """When it arrived, or when its `x-delay` ends."""
        page = self.pages[number >> PAGE_BITS]
        offset = number - page.start
        return max([self.arrival_ms(number), *page.ttl_starts[offset : offset + 1]])

    def drop_dead_pages(self, removed: Ranges, live: Ranges) -> None:
        if not live.bounds:
            self.pages.clear()
            return
        for key in {key for key, _, _ in split_by_page(removed)}:
            start = key << PAGE_BITS
            stop = (key + 1) << PAGE_BITS
            if start not in live and live.next_bound(start, stop) == stop:
                self.pages.pop(key, None)

    def frozen(self) -> "Table":
        """A copy that later changes do not reach."""
        pages = self.pages.copy()
        if pages:
            key = next(reversed(pages))
            pages[key] = _load_page(_dump_page(pages[key]))
        return Table(pages)

    def dump(self) -> list[Any]:
        return [_dump_page(page) for page in self.pages.values()]

    @classmethod
    def load(cls, dumped: Sequence[Any]) -> "Table":
        return cls({fields[0] >> PAGE_BITS: _load_page(fields) for fields in dumped})


def _dump_page(page: Page) -> list[Any]:
    return [page.start, *(getattr(page, column).tobytes() for column in _COLUMNS)]


def _load_page(fields: Sequence[Any]) -> Page:
    page = Page(fields[0])
    for column, data in zip(_COLUMNS, fields[1:], strict=True):
        getattr(page, column).frombytes(data)
    return page
