"""Peek and redrive, which the broker does a bounded step at a time."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict

from broker.client.context import Context
from broker.client.link import Timeout
from broker.client.message import PeekedMessage


class Filter(TypedDict, total=False):
    """The keywords that pick out messages. A message must have all that are given."""

    message_id: str | None
    headers: dict[str, Any] | None


async def peek(
    context: Context, queue: str, count: int, start: int, timeout: Timeout, wanted: Filter
) -> list[PeekedMessage]:
    found: list[PeekedMessage] = []
    position: int | None = start
    while True:
        rows, position = await context.call(
            "queue.browse",
            timeout=timeout,
            name=queue,
            position=position,
            count=count - len(found),
            **wanted,
        )
        found += [PeekedMessage(tuple(encoded), *rest) for encoded, *rest in rows]
        if position is None or len(found) >= count:
            return found


class _Counts(NamedTuple):
    moved: int
    skipped: int  # Left in place, having no queue to go back to.
    remaining: int  # Not looked at.


class Redriven(_Counts):
    """How far a redrive has got. `reasons` counts the skipped messages by why they were."""

    reasons: Mapping[str, int] = MappingProxyType({})


class Redrive:
    """The caller drives the steps, so that the blocking client reports in its caller's thread."""

    def __init__(
        self, context: Context, queue: str, count: int | None, timeout: Timeout, wanted: Filter
    ) -> None:
        self._wanted = wanted
        self._reasons = Counter[str]()
        self._call = partial(context.call, timeout=timeout, name=queue)
        self._count = count
        self._cursor: str | None = None
        self.so_far = Redriven(0, 0, 0)
        self.done = False

    async def step(self) -> None:
        moved, skipped, _ = self.so_far
        count = None if self._count is None else self._count - moved
        step = await self._call(
            "queue.choose_redrive", count=count, cursor=self._cursor, **self._wanted
        )
        left = await self._call("queue.redrive_chosen", choice=step["choice"])
        self._cursor = step["cursor"]
        self.so_far = Redriven(moved + left, skipped + step["skipped"], step["remaining"])
        self._reasons.update(step["reasons"])
        self.so_far.reasons = dict(self._reasons)
        self.done = self._cursor is None or left == count
