"""`serve`: runs a handler for each message, then replies and settles by what it did."""

import asyncio
import contextvars
import copy
import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from broker.client import tracing
from broker.client.connection import Numbering
from broker.client.consumer import TURN_S
from broker.client.context import Context, leave
from broker.client.errors import PublishError
from broker.client.feed import Feed
from broker.client.link import logger
from broker.client.message import (
    JSON_TYPE,
    RETRY,
    Body,
    Disposition,
    Message,
    Properties,
    as_json,
    encode_properties,
)
from broker.client.requests import ERROR_HEADER
from broker.protocol.errors import BrokerError
from broker.protocol.message import Settlement, encode_route
from broker.protocol.native import PREFETCH_MAX
from broker.protocol.properties import has_reply_to, inspect_properties

_TICK_S = 0.1
_AHEAD_MAX = 2000
_AHEAD_BYTES_MAX = 16 << 20
_ERROR_CHARACTERS_MAX = 2000
_ACK = Settlement.ACK
# The runner that the current code belongs to, even on a thread. A handler may close its client,
# which must not then wait for that handler.
_runner = contextvars.ContextVar["asyncio.Task[Any] | None"]("runner", default=None)


class Flag(Protocol):
    """An event of asyncio, threading or multiprocessing."""

    def is_set(self) -> bool: ...


def check_handler(handler: object, concurrency: int) -> None:
    if not callable(handler):
        raise TypeError("a handler must be a function that takes a message")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("a handler must not yield: calling it would run nothing")
    if type(concurrency) is not int or not 1 <= concurrency <= PREFETCH_MAX:
        raise ValueError(f"concurrency must be a whole number from 1 to {PREFETCH_MAX}")


def _is_request(message: Message) -> bool:
    """An empty `reply_to` names nobody who could hear of a failure."""
    properties = message._encoded[1]
    return has_reply_to(properties) and bool(inspect_properties(properties).reply_to)


class Worker:
    """Up to `concurrency` tasks, called runners, each take messages until the buffer is empty.

    The queue keeps order by key, since it delivers a key's next message only after an ack.
    """

    def __init__(
        self,
        context: Context,
        queue: str,
        handler: Callable[[Message], Any],
        concurrency: int,
        stop: Flag | None,
    ) -> None:
        self._context = context
        self._loop = context.link.loop
        self._queue = queue
        self._handler = handler
        self._concurrency = concurrency
        self._stop = stop or asyncio.Event()
        self._is_stopping = False
        self._feed = Feed(context, queue, {"prefetch": concurrency, "auto_ack": False}, None)
        self._feed.on_filled = self._on_filled
        self._variables = contextvars.copy_context()
        self._runners: set[asyncio.Task[None]] = set()
        self._running: dict[tuple[Numbering, int], Message] = {}  # By queue id and number.
        self._closers: set[object] = set()  # Runners whose handlers are closing the client.
        self._runner_left = asyncio.Event()
        self._done_count = self._done_bytes = 0  # In this tick.
        self._turn_ends = 0.0

    async def run(self) -> None:
        self._context.link.check()
        self._context.workers[self] = self._wind_down
        self._feed.start(waits_for_queue=True)
        try:
            await self._supervise()
        except BaseException as error:
            await self._finish_handlers()
            await leave(self._feed.commit(), error)
            raise
        await self._finish_handlers()
        if self._context.link.failure is None:  # Or it was closed, and has done this itself.
            await self._feed.commit()

    async def _supervise(self) -> None:
        while not (self._is_stopping or self._stop.is_set()):
            if self._feed.error is not None:
                raise copy.copy(self._feed.error)
            await asyncio.sleep(_TICK_S)
            self._start_runners()  # In place of any that a handler has cancelled.
            self._adjust_prefetch()

    def _adjust_prefetch(self) -> None:
        """Hold half a tick of work ahead, which for slow handlers is none.

        Messages that waited here for longer would be kept from idle workers, and would not expire.
        """
        ahead = min(max(0, self._done_count - self._concurrency) // 2, _AHEAD_MAX)
        if self._done_bytes:
            ahead = min(ahead, _AHEAD_BYTES_MAX * self._done_count // self._done_bytes)
        self._done_count = self._done_bytes = 0
        self._feed.set_prefetch(min(self._concurrency + ahead, PREFETCH_MAX))
        if not ahead and len(self._runners) == self._concurrency:
            with suppress(BrokerError):
                while self._feed.buffer:
                    self._feed.buffer.popleft()._settle(Settlement.RELEASE)

    async def _finish_handlers(self) -> None:
        """Cancelling this cancels the handlers, which is what a second Ctrl-C should do."""
        try:
            await self._wind_down()
        except asyncio.CancelledError:
            for runner in self._runners:
                runner.cancel()
            raise
        finally:
            del self._context.workers[self]

    async def _wind_down(self) -> None:
        self._is_stopping = True
        self._closers.add(_runner.get())
        self._runner_left.set()
        stopping = self._feed.stop()
        while self._runners - self._closers:
            self._runner_left.clear()
            await self._runner_left.wait()
        await asyncio.wait([stopping])

    def _on_runner_done(self, runner: asyncio.Task[None]) -> None:
        self._runners.discard(runner)
        self._runner_left.set()

    def _on_filled(self, redelivered: bool) -> None:
        buffer = self._feed.buffer
        if redelivered:
            fresh = [message for message in buffer if not self._is_repeat(message)]
            buffer.clear()
            buffer += fresh
        self._start_runners()

    def _start_runners(self) -> None:
        if not self._is_stopping:
            for _ in range(min(len(self._feed.buffer), self._concurrency - len(self._runners))):
                runner = self._loop.create_task(self._run(), context=self._variables.copy())
                self._runners.add(runner)
                runner.add_done_callback(self._on_runner_done)

    def _is_repeat(self, message: Message) -> bool:
        """After a reconnect, the messages in hand come again. A second run could overlap the
        next message with the same key, so the first run stands for both deliveries."""
        first = self._running.get((self._feed.numbering, message._number))
        if first and first.body == message.body and first.settlement != "requeued":
            if first._how is not None:
                message._settle(first._how)
            first._origin = message._origin
            return True
        if self._context.settler.has_acked(self._feed.numbering, message._number):
            message._settle(_ACK)
            return True
        return False

    async def _run(self) -> None:
        runner = asyncio.current_task()
        assert runner is not None
        _runner.set(runner)
        buffer, running, clock = self._feed.buffer, self._running, self._loop.time
        is_traced = tracing.is_on()
        while buffer and not (self._is_stopping or self._stop.is_set()):
            message = buffer.popleft()
            key = self._feed.numbering, message._number
            running[key] = message
            how: Disposition = Settlement.REQUEUE
            try:
                how = await self._handle(message, is_traced)
            finally:
                if running.get(key) is message:  # Its handler may have handed it back.
                    del running[key]
                try:
                    message._settle(how)
                except BrokerError as error:
                    logger.warning("a message of %r will come again: %s", self._queue, error)
            self._done_count += 1
            self._done_bytes += len(message.body)
            if clock() > self._turn_ends:
                await asyncio.sleep(0)
                self._turn_ends = clock() + TURN_S
        self._on_runner_done(runner)  # Now, so that a delivery in this turn finds its place free.

    async def _handle(self, message: Message, is_traced: bool) -> Disposition:
        try:
            if is_traced:
                with message._handling():
                    return await self._call(message)
            return await self._call(message)
        except (Exception, asyncio.CancelledError) as error:
            runner = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and runner and runner.cancelling():
                raise  # Any other CancelledError is of something that the handler awaited.
            return await self._on_failure(message, error)

    async def _call(self, message: Message) -> Disposition:
        result = self._handler(message)
        if inspect.isawaitable(result):
            result = await result
        if _is_request(message) and message.settlement in (None, "acked"):
            properties: Properties = {}
            if not isinstance(result, Body):
                result = as_json(result)
                properties["content_type"] = JSON_TYPE
            self._check_size(body := bytes(result))
            try:
                await self._reply(message, body, properties)
            except PublishError as error:  # The handler did not fail, so no error is replied.
                logger.warning("a reply may be lost, so its request is retried: %s", error)
                return RETRY
        return _ACK

    def _check_size(self, reply: bytes) -> None:
        """No retry could send such a reply, so it counts as the handler's failure."""
        connection = self._context.link.connection
        if connection and len(reply) > (limit := connection.limits.message_bytes_max):
            raise ValueError(f"a reply of {len(reply)} bytes is over the limit of {limit}")

    async def _on_failure(self, message: Message, error: BaseException) -> Disposition:
        logger.error("the handler of %r failed", self._queue, exc_info=error)
        if not _is_request(message) or message.settlement == "requeued":
            return RETRY
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = summary[:_ERROR_CHARACTERS_MAX].encode(errors="replace")
        marked: Properties = {
            "content_type": "text/plain",
            "headers": {ERROR_HEADER: text.decode()},
        }
        try:
            await self._reply(message, text, marked)
        except (BrokerError, ValueError) as trouble:
            logger.warning("cannot tell the caller, so the request is retried: %s", trouble)
            return RETRY
        return Settlement.REJECT

    async def _reply(self, request: Message, body: bytes, properties: Properties) -> None:
        """Not mandatory: a caller who has left is no reason to do the work again."""
        if request.reply_to:
            properties["correlation_id"] = request.correlation_id
            properties["persistent"] = request.persistent
            reply = (encode_route("", request.reply_to), encode_properties(properties), body)
            await self._context.publisher.publish(reply, False, self._context.link.timeout_s)
