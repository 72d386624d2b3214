"""Background work that belongs to something, and ends with it.

No failure goes unnoticed. Every one is logged, and how the work was started says what follows:

- `Tasks.spawn` is for work that ends with one request or connection. Nothing more follows.
- `Tasks.keep` and `call_until_done` are for chores that others rely on. They are started again.
- `stop_if_it_fails` is for work that cannot be taken up halfway. The node stops, with the cause.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from broker.protocol.errors import BrokerError

T = TypeVar("T")
logger = logging.getLogger("broker.tasks")

RESTART_S = 1.0
RESTART_S_MAX = 30.0


class Tasks:
    """The running tasks of one owner, which can cancel them together."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._finish)
        return task

    def keep(self, chore: Callable[[], Awaitable[object]]) -> "asyncio.Task[None]":
        """Run `chore` until it returns or is cancelled, starting it again whenever it raises."""
        return self.spawn(_run_until_done(chore))

    async def shield(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await work that must go on to its end even if the caller is cancelled."""

        async def run() -> T | BrokerError:
            try:
                return await coroutine
            except BrokerError as error:  # It is the caller's to report, and no failure to log.
                return error

        if isinstance(result := await asyncio.shield(self.spawn(run())), BrokerError):
            raise result
        return result

    def _finish(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            logger.error("background work failed", exc_info=error)

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()


async def _run_until_done(chore: Callable[[], Awaitable[object]]) -> None:
    loop = asyncio.get_running_loop()
    pause_s = RESTART_S
    while True:
        started_at = loop.time()
        try:
            await chore()
            return
        except Exception:
            if loop.time() - started_at > RESTART_S_MAX:
                pause_s = RESTART_S
            logger.exception("a chore failed, and starts again in %g s", pause_s)
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, RESTART_S_MAX)


async def sliced(items: Iterable[T], count: int = 1000) -> AsyncIterator[T]:
    """The items, with a turn of the loop after each `count`, so that the node goes on serving.

    All work that grows with the number of queues, bindings or consumers is done this way. Anything
    may change between two items, so pass a copy of a collection that others use.
    """
    for done, item in enumerate(items, 1):
        yield item
        if done % count == 0:
            await asyncio.sleep(0)


class Turnstile:
    """As `sliced`, for work that many tasks would otherwise do in the same turn of the loop."""

    def __init__(self, count: int) -> None:
        self._places = asyncio.Semaphore(count)

    async def wait(self) -> None:
        await self._places.acquire()
        asyncio.get_running_loop().call_soon(self._places.release)


def call_until_done(delay_s: float, callback: Callable[[], object]) -> None:
    """`call_later` for a callback that sets its own next timer, which an exception would skip."""

    def call() -> None:
        try:
            callback()
        except Exception:
            logger.exception("a chore failed, and starts again in %g s", RESTART_S)
            call_until_done(RESTART_S, callback)

    asyncio.get_running_loop().call_later(delay_s, call)


def stop_if_it_fails(task: "asyncio.Task[Any]", aim: str, stop: Callable[[str], None]) -> None:
    """If the task raises, call `stop` with the cause. `aim` completes the words "cannot ..."."""

    def check(_: object) -> None:
        if not task.cancelled() and (error := task.exception()):
            stop(f"cannot {aim}: {type(error).__name__}: {error}")

    task.add_done_callback(check)


class Signal:
    """Lets coroutines wait for a condition, which is tested again at each `notify`."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        if not self._waiters:
            return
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
