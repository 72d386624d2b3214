"""Peek and redrive, which the broker does a bounded step at a time."""

from functools import partial
from typing import NamedTuple

from broker.client.context import Context
from broker.client.link import Timeout
from broker.client.message import PeekedMessage


async def peek(
    context: Context, queue: str, count: int, position: int, timeout: Timeout
) -> list[PeekedMessage]:
    found: list[PeekedMessage] = []
    while step := await context.call(
        "queue.peek",
        timeout=timeout,
        name=queue,
        position=position + len(found),
        count=count - len(found),
    ):
        found += [PeekedMessage(tuple(encoded), *rest) for encoded, *rest in step]
        if len(found) >= count:
            break
    return found


class Redriven(NamedTuple):
    """How far a redrive has got."""

    moved: int
    skipped: int  # Left in place, having no queue to go back to.
    remaining: int  # Not looked at.


class Redrive:
    """The caller drives the steps, so that the blocking client reports in its caller's thread."""

    def __init__(self, context: Context, queue: str, count: int | None, timeout: Timeout) -> None:
        self._call = partial(context.call, timeout=timeout, name=queue)
        self._count = count
        self._cursor: str | None = None
        self.so_far = Redriven(0, 0, 0)
        self.done = False

    async def step(self) -> None:
        moved, skipped, _ = self.so_far
        count = None if self._count is None else self._count - moved
        step = await self._call("queue.choose_redrive", count=count, cursor=self._cursor)
        left = await self._call("queue.redrive_chosen", choice=step["choice"])
        self._cursor = step["cursor"]
        self.so_far = Redriven(moved + left, skipped + step["skipped"], step["remaining"])
        self.done = self._cursor is None or left == count
