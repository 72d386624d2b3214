"""The blocking `serve`: the asyncio worker, with each handler on a thread of a pool."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from broker.client.bridge import Bridge, result_of
from broker.client.message import Message
from broker.client.targets import Queue
from broker.client.worker import Flag
from broker.protocol.errors import BrokerError

M = TypeVar("M")

# Nothing would await it, and its message would be acked as if it had been handled.
_NOT_ASYNC = "the blocking client cannot run an async handler; use broker.client.connect"


class _Stop:
    """Set by the application's own event, or by an exception in the thread that waits."""

    def __init__(self, given: Flag | None) -> None:
        self._given = given
        self.is_interrupted = False

    def is_set(self) -> bool:
        return self.is_interrupted or (self._given is not None and self._given.is_set())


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
    pool = ThreadPoolExecutor(concurrency, "broker-handler")
    stop = _Stop(given_stop)

    def call(message: Message) -> Any:
        try:
            result = handler(carry_over(message))
        except StopIteration as error:  # A future cannot carry it, and would never complete.
            raise RuntimeError("the handler raised StopIteration") from error
        except (SystemExit, KeyboardInterrupt) as error:  # On the loop, it would end that thread.
            exits.append(error)
            stop.is_interrupted = True
            raise RuntimeError("the handler is exiting") from error
        if inspect.isawaitable(result):
            raise TypeError(_NOT_ASYNC)
        return result

    def on_a_thread(message: Message) -> asyncio.Future[Any]:
        return asyncio.wrap_future(pool.submit(contextvars.copy_context().run, call, message))

    exits: list[BaseException] = []
    serving = bridge.start(queue.serve(on_a_thread, concurrency=concurrency, stop=stop))
    try:
        serving.exception()
    except CancelledError:
        return  # Its client was closed, which has let the handlers finish.
    except BaseException:
        stop.is_interrupted = True
        with suppress(BrokerError):
            result_of(serving)
        raise
    finally:
        pool.shutdown(wait=False)
    if exits:
        raise exits[0]
    result_of(serving)
