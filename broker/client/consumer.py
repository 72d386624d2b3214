"""Receiving: a consumer that outlives its connections, and a single get."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from broker.client.connection import Connection
from broker.client.context import Context, leave
from broker.client.errors import ConnectionLost
from broker.client.link import Patience
from broker.client.message import Message
from broker.client.settler import Settles
from broker.protocol.errors import AccessRefused, BrokerError, NotFound, QueueDown, Unavailable
from broker.protocol.message import Delivery, Settlement

# A handler that never awaits would otherwise keep heartbeats and acks from going out.
_TURN_S = 0.05


class _Subscription:
    """Fills a buffer from one connection."""

    def __init__(self, settles: Settles, buffer: deque[Message], wake: Callable[[], None]) -> None:
        self.settles = settles
        self.error: BrokerError | None = None
        self.ended = asyncio.Event()
        self._buffer = buffer
        self._wake = wake
        settles.connection.sinks[settles.id] = self

    def on_delivery(self, queue_id: int, delivery: Delivery) -> None:
        settles, redelivered = self.settles, delivery.redelivered
        settles.queue_id = queue_id
        self._buffer += [
            Message(settles, number, encoded, redelivered)
            for number, encoded in enumerate(delivery.messages, delivery.first)
        ]
        self._wake()

    def on_ended(self, error: BrokerError) -> None:
        self.error = error
        self.release()
        self.ended.set()

    def release(self) -> None:
        """Take no more, and hand back what the application has not seen."""
        self.settles.connection.sinks.pop(self.settles.id, None)
        # Auto-acked messages have left their queue, so the buffer holds the only copy.
        if not self.settles.auto_ack:
            # The blocking client pops from another thread, so only popping tells what is left.
            with suppress(IndexError, BrokerError):
                while True:
                    self._buffer.popleft()._settle(Settlement.RELEASE)
            self._buffer.clear()


async def get(context: Context, queue: str) -> Message | None:
    async def attempt(connection: Connection) -> Message | None:
        context.settler.write()
        buffer = deque[Message]()
        settles = Settles(context.settler, connection, auto_ack=False, prefetch=0)
        subscription = _Subscription(settles, buffer, lambda: None)
        try:
            await connection.request("get", settles.id, queue)
            if subscription.error is not None:
                raise subscription.error
            return buffer.popleft() if buffer else None
        finally:
            subscription.release()

    with context.link.receiving():
        return await context.link.repeat(attempt)


class Consumer:
    """The messages of one queue. Enter it with `async with`, then iterate over it.

    Iteration raises if the consumer cannot go on, for example because its queue was deleted.
    """

    def __init__(
        self, context: Context, queue: str, options: dict[str, Any], idle_s: float | None
    ) -> None:
        self._context = context
        self._loop = context.link.loop
        self._queue = queue
        self._options = options
        self._auto_ack: bool = options["auto_ack"]
        self._idle_s = idle_s
        self._buffer = deque[Message]()
        self._changed = asyncio.Event()
        self._subscription: _Subscription | None = None
        self._queue_id = 0
        self._keeper: asyncio.Task[None] | None = None
        self._stopper: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self._turn_ends = 0.0

    async def __aenter__(self) -> Self:
        if self._keeper is not None or self._stopper is not None:
            raise RuntimeError("a consumer can be entered only once; call consume() again")
        link = self._context.link
        try:
            with link.receiving():
                subscription = await link.repeat(self._subscribe)
        except BaseException:
            self._begin_stop()
            raise
        self._context.consumers[self] = self._stop
        self._keeper = link.spawn(self._keep(subscription))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await leave(self._finish(), error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if self._loop.time() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = self._loop.time() + _TURN_S
        if not self._buffer and not await self._wait():
            raise StopAsyncIteration
        message = self._buffer.popleft()
        if self._auto_ack:
            message._settle(Settlement.ACK)  # Only returns credit.
        return message

    async def _wait(self) -> bool:
        """Until the buffer has a message. False if iteration is over."""
        if self._keeper is None:
            raise RuntimeError("enter the consumer first: `with queue.consume() as messages`")
        while not self._buffer:
            if self._error is not None:
                raise copy.copy(self._error)
            if self._stopper is not None:
                return False
            self._changed.clear()
            # An outage is not idleness: the queue may be full.
            subscribed = self._subscription is not None and self._subscription.error is None
            try:
                async with asyncio.timeout(self._idle_s if subscribed else None):
                    await self._changed.wait()
            except TimeoutError:
                if not self._changed.is_set():
                    return False
        return True

    async def _subscribe(self, connection: Connection) -> _Subscription:
        settles = Settles(
            self._context.settler,
            connection,
            auto_ack=self._auto_ack,
            prefetch=self._options["prefetch"],
        )
        self._context.settler.write()
        self._queue_id = self._known_queue_id()
        subscription = self._subscription = _Subscription(settles, self._buffer, self._changed.set)
        try:
            await connection.request("consume", settles.id, self._queue, self._options)
        except Exception as error:
            subscription.on_ended(error if isinstance(error, BrokerError) else BrokerError(error))
            raise
        self._changed.set()
        return subscription

    async def _keep(self, subscription: _Subscription) -> None:
        """The only place that subscribes again, so there is never more than one subscription."""
        try:
            with self._context.link.receiving():
                while True:
                    await subscription.ended.wait()
                    self._changed.set()
                    assert subscription.error is not None
                    subscription = await self._resubscribe(subscription.error)
        except Exception as error:
            self._error = error
            self._changed.set()

    async def _resubscribe(self, error: BrokerError) -> _Subscription:
        """Raises `error`, or a later one, unless it is of a kind that passes."""
        link, topology = self._context.link, self._context.topology
        if not (isinstance(error, ConnectionLost | QueueDown) or self._is_repairable(error)):
            raise error
        await link.connected()
        patience = Patience(link.timeout_s)
        while True:
            # Otherwise messages that were acked before the loss would come again.
            await self._context.settler.catch_up()
            try:
                if self._is_repairable(error):
                    await link.repeat(lambda connection: topology.repair(connection, self._queue))
                topology.check(self._queue)
                return await link.repeat(self._subscribe)
            except BrokerError as later:
                error = later
            # An exclusive consumer is locked out by its old self until that is noticed gone.
            locked_out = isinstance(error, AccessRefused) and self._options["exclusive"]
            passes = isinstance(error, Unavailable) or locked_out or self._is_repairable(error)
            if link.failure is not None or not passes or not await patience.pause():
                raise error

    def _is_repairable(self, error: BrokerError) -> bool:
        return isinstance(error, NotFound) and self._context.topology.may_repair(self._queue)

    async def _finish(self) -> None:
        await self._stop()
        await self._context.settler.commit(self._known_queue_id())

    def _known_queue_id(self) -> int:
        """0 until something has been delivered."""
        latest = self._subscription.settles.queue_id if self._subscription else 0
        return latest or self._queue_id

    async def _stop(self) -> None:
        await asyncio.wait([self._begin_stop()])

    def _begin_stop(self) -> asyncio.Task[None]:
        """In a task of its own, so that a cancelled caller leaves no subscription behind."""
        if self._stopper is None:
            if self._keeper is not None:
                self._keeper.cancel()
                self._context.topology.on_consumer_gone(self._queue)
            self._stopper = self._context.link.spawn(self._unsubscribe())
            self._changed.set()
        return self._stopper

    async def _unsubscribe(self) -> None:
        subscription = self._subscription
        try:
            if subscription is not None and subscription.error is None:
                # Cancel first, or what is handed back would be delivered here again.
                with suppress(BrokerError):
                    await subscription.settles.connection.request("cancel", subscription.settles.id)
        finally:
            if subscription is not None:
                subscription.release()
            self._context.consumers.pop(self, None)
