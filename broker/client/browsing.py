"""Peek and redrive, which the broker does a bounded step at a time."""

from typing import NamedTuple

from broker.client.context import Context
from broker.client.message import PeekedMessage


async def peek(context: Context, queue: str, count: int, position: int) -> list[PeekedMessage]:
    found: list[PeekedMessage] = []
    while step := await context.call(
        "queue.peek", name=queue, position=position + len(found), count=count - len(found)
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

    def __init__(self, context: Context, queue: str, count: int | None) -> None:
        self._context = context
        self._queue = queue
        self._count = count
        self._cursor: str | None = None
        self.so_far = Redriven(0, 0, 0)
        self.done = False

    async def step(self) -> None:
        moved, skipped, _ = self.so_far
        count = None if self._count is None else self._count - moved
        call, name = self._context.call, self._queue
        step = await call("queue.choose_redrive", name=name, count=count, cursor=self._cursor)
        left = await call("queue.redrive_chosen", name=name, choice=step["choice"])
        self._cursor = step["cursor"]
        self.so_far = Redriven(moved + left, skipped + step["skipped"], step["remaining"])
        self.done = self._cursor is None or left == count
