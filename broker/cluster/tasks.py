"""Background work that belongs to something, and ends with it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger("broker.cluster")


class Tasks:
    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._finish)
        return task

    def _finish(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            logger.error("background work failed", exc_info=error)

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()


class Signal:
    """Lets coroutines wait for a condition, which is tested again at each `notify`."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        for future, condition in list(self._waiters.items()):
            if not future.done() and condition():
                future.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Returns whether the condition came to hold in time."""
        if condition():
            return True
        future = asyncio.get_running_loop().create_future()
        self._waiters[future] = condition
        try:
            async with asyncio.timeout(timeout_s):
                await future
        except TimeoutError:
            return False
        finally:
            del self._waiters[future]
        return True
