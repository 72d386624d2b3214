"""Filtering, sorting and paging a list, and choosing its columns, as the query asks."""

from collections.abc import AsyncIterable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from broker.catalog.patterns import matcher
from broker.listeners.http.call import Fields
from broker.protocol.errors import NotFound, PreconditionFailed
from broker.tasks import sliced

T = TypeVar("T")
Row = dict[str, Any]

PAGE_SIZE = 100
PAGE_SIZE_MAX = 500
_COLUMNS_MAX = 100


class Listing:
    """The steps are apart so that a costly list can be cut to one page before it is filled in."""

    def __init__(self, query: Fields) -> None:
        self._query = query
        self.sort = query.text("sort", "")
        self._page = query.number("page", low=1, high=1 << 31) if "page" in query else None
        self._size = query.number("page_size", PAGE_SIZE, low=1, high=PAGE_SIZE_MAX)
        self._total = self._filtered = 0

    async def filter(self, items: Sequence[T], *names_of: Callable[[T], str]) -> list[T]:
        """The items for which any one of these names matches."""
        wanted = self._query.text("name", "")
        found = list(items)
        if wanted:
            is_regex = self._query.flag("use_regex")
            matches = (
                matcher(f"(?i){wanted}") if is_regex else partial(_contains, wanted.casefold())
            )
            found = [
                item
                async for item in sliced(items, 5000 // len(names_of))
                if any(matches(name_of(item)) for name_of in names_of)
            ]
        self._total = len(items)
        self._filtered = len(found)
        return found

    async def order(self, items: Sequence[T], values: Sequence[Any]) -> list[T]:
        """Items without a value come last either way."""
        numbered = sliced(enumerate(values), 5000)
        ranks = {at: _rank(value) async for at, value in numbered if value is not None}
        known = sorted(ranks, key=ranks.__getitem__, reverse=self._query.flag("sort_reverse"))
        unknown = [at for at, value in enumerate(values) if value is None]
        return [items[at] for at in known + unknown]

    def cut(self, items: list[T]) -> list[T]:
        if self._page is None:
            return items
        if self._page > max(1, self._page_count):
            raise PreconditionFailed(f"page {self._page} is out of range: {self._page_count} pages")
        return items[(self._page - 1) * self._size : self._page * self._size]

    @property
    def _page_count(self) -> int:
        return -(-self._filtered // self._size)

    async def arrange(self, items: list[T], rows: AsyncIterable[Row]) -> list[T]:
        """The page, for an order that depends on each item's row."""
        values = [_field_at(row, self.sort) async for row in rows]
        return self.cut(await self.order(items, values))

    async def wrap(self, rows: AsyncIterable[Row]) -> AsyncIterable[Row] | Row:
        """A list that has no pages is made as it is sent."""
        columns = _columns(self._query)
        if self._page is None:
            return (_picked(row, columns) async for row in rows)
        items = [_picked(row, columns) async for row in rows]
        return {
            "items": items,
            "item_count": len(items),
            "filtered_count": self._filtered,
            "total_count": self._total,
            "page": self._page,
            "page_size": self._size,
            "page_count": self._page_count,
        }


def _contains(wanted: str, name: str) -> bool:
    return wanted in name.casefold()


def _text_in(field: str, row: Row) -> str:
    return "" if row[field] is None else str(row[field])


async def listed(query: Fields, rows: Sequence[Row], *searched: str) -> object:
    """The query's `name` is looked for in the `searched` fields, or else in `name`."""
    listing = Listing(query)
    found = await listing.filter(rows, *(partial(_text_in, it) for it in searched or ["name"]))
    page = await listing.arrange(found, sliced(found)) if listing.sort else listing.cut(found)
    return await listing.wrap(sliced(page))


def having(rows: Sequence[Row], **fields: object) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in fields.items())]


def one(query: Fields, rows: Sequence[Row], what: str, **fields: object) -> Row:
    if not (found := having(rows, **fields)):
        raise NotFound(f"no such {what}")
    return with_columns(query, found[0])


def with_columns(query: Fields, row: Row) -> Row:
    return dict(_picked(row, _columns(query)))


def _columns(query: Fields) -> list[list[str]]:
    """The paths to the wanted fields. The empty path stands for all of them."""
    columns = [name.split(".") for name in query.text("columns", "").split(",") if name]
    if len(columns) > _COLUMNS_MAX:
        raise PreconditionFailed(f"at most {_COLUMNS_MAX} columns")
    return columns or [[]]


def _picked(value: Any, paths: list[list[str]]) -> Any:
    if not isinstance(value, dict) or [] in paths:
        return value
    return {
        name: _picked(value[name], [path[1:] for path in paths if path[0] == name])
        for name in dict.fromkeys(path[0] for path in paths)
        if name in value
    }


def _field_at(shown: Any, path: str) -> Any:
    """A field by its dotted name, or None."""
    for name in path.split("."):
        shown = shown.get(name) if isinstance(shown, dict) else None
    return shown


def _rank(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))
