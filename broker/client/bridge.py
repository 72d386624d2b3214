"""How the blocking client reaches the event loop that it runs in a thread of its own."""

import asyncio
import copy
import selectors
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from broker.client.errors import ConnectionFailed, PublishError
from broker.client.message import Disposition, Item, Message, as_bytes
from broker.protocol.errors import BrokerError

T = TypeVar("T")

_CLOSED = "the client is closed"
_PIPE_MESSAGES = 1024
_PIPE_BYTES = 1024 * 1024


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that is safe beside a fork, and that outlives the main thread."""

    def __init__(self) -> None:
        # An epoll set would be shared with a forked child, which could then change it.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> Any:  # type: ignore[override]
        """Host names are looked up here. Python's own pools refuse work once `__main__` ends."""
        future = Future[T]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="broker-lookup", daemon=True).start()
        return asyncio.wrap_future(future, loop=self)


class Bridge:
    """Every method may be called from any thread but the loop's own."""

    def __init__(self) -> None:
        self._loop = _Loop()
        # Held while handing over work, so that none is handed to a loop that has stopped. A
        # signal handler may come for it while its own thread has it.
        self._lock = threading.RLock()
        self.closed = self.is_inherited = False
        self._settles: deque[tuple[Message, Disposition]] = deque()
        self._settling = False
        self._thread = threading.Thread(target=self._serve, name="broker-client", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self.closed:
                work.close()
                raise ConnectionFailed(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return result_of(self.start(work))

    def settle(self, message: Message, how: Disposition) -> None:
        """Does not wait, and wakes the loop only for the first of a run."""
        # With the lock, the loop sees this before anything that the caller hands over next.
        with self._lock:
            self._settles.append((message, how))
            if not self._settling:
                self._settling = True
                self.soon(self._pass_settles)

    def stream(
        self, bodies: Iterable[Item], publish: Callable[[Any], Coroutine[Any, Any, int]]
    ) -> int:
        """Run a `publish_many`, reading its input here, where it cannot hold up heartbeats."""
        if isinstance(bodies, list | tuple):
            return self.run(publish(bodies))
        pipe = _Pipe(self.soon)
        future = self.start(publish(pipe.drain()))
        future.add_done_callback(lambda _: pipe.end())
        try:
            try:
                pipe.fill(bodies)
            except Exception:
                result_of(future)
                raise
            return result_of(future)
        except PublishError as error:
            error.positions += range(error.taken, pipe.taken)
            error.taken = pipe.taken
            raise
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def disown(self) -> None:
        """In a forked child, where the loop has no thread and the lock may be held for ever."""
        self._lock = threading.RLock()
        self.closed = self.is_inherited = True

    def soon(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.closed:
                self._loop.call_soon_threadsafe(callback)

    def _pass_settles(self) -> None:
        self._settling = False
        while self._settles:
            message, how = self._settles.popleft()
            # If the client has just failed, the caller's next step raises that.
            with suppress(BrokerError):
                message._settle(how)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()


class _Pipe:
    """A bounded run of bodies from the caller's thread to the loop."""

    def __init__(self, soon: Callable[[Callable[[], object]], None]) -> None:
        self.taken = 0
        self._soon = soon
        self._bodies: list[Item] = []
        self._bytes = 0
        self._ended = False
        self._room = threading.Condition()
        self._filled = asyncio.Event()

    def fill(self, bodies: Iterable[Item]) -> None:
        try:
            for body in bodies:
                if not self._put(*_frozen(body)):
                    return
        finally:
            self.end()
            self._soon(self._filled.set)

    def end(self) -> None:
        with self._room:
            self._ended = True
            self._room.notify()

    async def drain(self) -> AsyncIterator[Item]:
        ended = False
        while not ended:
            await self._filled.wait()
            self._filled.clear()
            with self._room:
                bodies = self._bodies
                self._bodies = []
                self._bytes = 0
                ended = self._ended
                self._room.notify()
            for body in bodies:
                yield body

    def _put(self, body: Item, size: int) -> bool:
        """False once the other side has stopped reading."""
        with self._room:
            if not self._bodies:
                self._soon(self._filled.set)
            self._bodies.append(body)
            self._bytes += size
            self.taken += 1
            while not self._ended and (
                len(self._bodies) >= _PIPE_MESSAGES or self._bytes >= _PIPE_BYTES
            ):
                self._room.wait()
            return not self._ended


def _frozen(item: Item) -> tuple[Item, int]:
    """A copy that the input cannot change before the loop reads it, and the size of its body."""
    if not isinstance(item, tuple):
        return (body := as_bytes(item)), len(body)
    given, properties = item
    return (body := as_bytes(given), copy.deepcopy(properties)), len(body)


def result_of(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise ConnectionFailed(_CLOSED) from None
    finally:
        future.cancel()  # After a Ctrl-C, the work must not go on unseen.
