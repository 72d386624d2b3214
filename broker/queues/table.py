"""Each live message's size, arrival time and TTL, in about four bytes a message."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from broker.ranges import Ranges

PAGE_BITS = 10


class Page:
    """Consecutive messages from `start`. It only grows, so a checkpoint may read it in a thread."""

    __slots__ = ("offsets", "sizes", "start", "times", "ttls")

    def __init__(self, start: int) -> None:
        self.start = start
        self.sizes = array("I")
        # The message at `offsets[n]`, and those up to the next offset, arrived at `times[n]`.
        self.offsets, self.times = array("H"), array("q")
        # -1 for none. It ends at the last message that has one, so it is usually empty.
        self.ttls = array("q")

    def arrival_ms(self, number: int) -> int:
        return self.times[bisect_right(self.offsets, number - self.start) - 1]

    def deadlines(
        self, start: int, stop: int, ttl_ms: int | None
    ) -> Iterator[tuple[int, int, int]]:
        """(start, stop, expiry time) for the messages in this span that can expire."""
        while start < stop:
            offset = start - self.start
            at = bisect_right(self.offsets, offset)
            end = min(stop, self.start + self.offsets[at]) if at < len(self.offsets) else stop
            ttl = ttl_ms
            if offset < len(self.ttls):
                end, own = start + 1, self.ttls[offset]
                if own >= 0 and (ttl is None or own < ttl):
                    ttl = own
            if ttl is not None:
                yield start, end, self.times[at - 1] + ttl
            start = end


def split_by_page(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """(page number, start, stop) for each page that a span touches."""
    while start < stop:
        key = start >> PAGE_BITS
        end = min(stop, (key + 1) << PAGE_BITS)
        yield key, start, end
        start = end


class Table:
    def __init__(self, pages: dict[int, Page] | None = None) -> None:
        self.pages = pages or {}

    def add(self, first: int, sizes: Sequence[int], time_ms: int, ttl_ms: int | None) -> None:
        for key, start, stop in split_by_page(first, first + len(sizes)):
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

    def weigh(self, numbers: Ranges) -> int:
        """The body bytes of these live messages."""
        total = 0
        for run in numbers.runs():
            for key, start, stop in split_by_page(*run):
                page = self.pages[key]
                total += sum(page.sizes[start - page.start : stop - page.start])
        return total

    def arrival_ms(self, number: int) -> int:
        return self.pages[number >> PAGE_BITS].arrival_ms(number)

    def drop_dead_pages(self, removed: Ranges, live: Ranges) -> None:
        for run in removed.runs():
            for key, _, _ in split_by_page(*run):
                start, stop = key << PAGE_BITS, (key + 1) << PAGE_BITS
                if start not in live and live.next_bound(start, stop) == stop:
                    self.pages.pop(key, None)

    def frozen(self) -> "Table":
        """A copy that later additions do not reach. Only the newest page can still grow."""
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
    columns = page.sizes, page.offsets, page.times, page.ttls
    return [page.start, *(column.tobytes() for column in columns)]


def _load_page(fields: Sequence[Any]) -> Page:
    page = Page(fields[0])
    columns = page.sizes, page.offsets, page.times, page.ttls
    for column, data in zip(columns, fields[1:], strict=True):
        column.frombytes(data)
    return page
