"""The blocking `serve`: the asyncio worker, with each handler on a thread of a pool."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from broker.client.bridge import Bridge, result_of
from broker.client.message import RETRY, Message
from broker.client.targets import Queue
from broker.client.worker import Flag
from broker.protocol.errors import BrokerError

M = TypeVar("M")
_Job = tuple[Message, contextvars.Context, "asyncio.Future[Any]"]

# Nothing would await it, and its message would be acked as if it had been handled.
_NOT_ASYNC = "the blocking client cannot run an async handler; use broker.client.connect"


class _Stop:
    """Set by the application's own event, or by an exception in the thread that waits."""

    def __init__(self, given: Flag | None) -> None:
        self._given = given
        self.is_interrupted = False

    def is_set(self) -> bool:
        return self.is_interrupted or (self._given is not None and self._given.is_set())


class _Pool(Generic[M]):
    """Daemon threads that run a handler. Unlike Python's own pools, they go on working after the
    main thread has returned, and do not hold up an exit."""

    def __init__(
        self,
        bridge: Bridge,
        handler: Callable[[M], Any],
        carry_over: Callable[[Message], M],
        stop: _Stop,
    ) -> None:
        self._bridge = bridge
        self._handler = handler
        self._carry_over = carry_over
        self._stop = stop
        self._jobs = SimpleQueue[_Job | None]()
        self.exit: BaseException | None = None  # What a handler raised in order to end the program.

    def open(self, size: int) -> None:
        for _ in range(size):
            threading.Thread(target=self._serve, name="broker-handler", daemon=True).start()

    def close(self) -> None:
        self._jobs.put(None)

    def submit(self, message: Message) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((message, contextvars.copy_context(), future))
        return future

    def _serve(self) -> None:
        while job := self._jobs.get():
            message, variables, future = job
            outcome: tuple[Any, Exception | None]
            try:
                outcome = variables.run(self._call, message), None
            except Exception as error:
                outcome = None, error
            self._bridge.soon(partial(_complete, future, *outcome))
        self.close()  # For the next thread.

    def _call(self, message: Message) -> Any:
        try:
            result = self._handler(self._carry_over(message))
        except StopIteration as error:  # A future cannot carry it.
            raise RuntimeError("the handler raised StopIteration") from error
        except Exception:
            raise
        except BaseException as error:  # Such as SystemExit, which would end the loop's thread.
            self.exit = error
            self._stop.is_interrupted = True
            self._bridge.settle(message, RETRY)
            return None
        if inspect.isawaitable(result):
            raise TypeError(_NOT_ASYNC)
        return result


def _complete(future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def serve_on_threads(
    bridge: Bridge,
    queue: Queue,
    handler: Callable[[M], Any],
    carry_over: Callable[[Message], M],
    concurrency: int,
    given_stop: Flag | None,
) -> None:
    if inspect.iscoroutinefunction(handler):
        raise TypeError(_NOT_ASYNC)
    stop = _Stop(given_stop)
    with closing(_Pool(bridge, handler, carry_over, stop)) as pool:
        pool.open(concurrency)
        serving = bridge.start(queue.serve(pool.submit, concurrency=concurrency, stop=stop))
        try:
            serving.exception()
        except CancelledError:
            return  # Its client was closed, which has let the handlers finish.
        except BaseException:
            stop.is_interrupted = True
            with suppress(BrokerError):
                result_of(serving)
            raise
    if pool.exit is not None:
        raise pool.exit
    result_of(serving)
