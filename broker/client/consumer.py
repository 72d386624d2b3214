"""Receiving by hand: a consumer to iterate over, and a single get."""

import asyncio
import copy
from collections import deque
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from broker.client.connection import Connection
from broker.client.context import Context, leave
from broker.client.feed import Feed, Subscription
from broker.client.message import Message
from broker.client.settler import Settles
from broker.protocol.errors import BrokerError
from broker.protocol.message import Settlement

# A handler that never awaits would otherwise keep heartbeats and acks from going out.
TURN_S = 0.05


async def get(context: Context, queue: str, timeout_s: float | None) -> Message | None:
    async def attempt(connection: Connection) -> Message | None:
        context.settler.write()
        buffer = deque[Message]()
        settles = Settles(context.settler, connection, queue, auto_ack=False, prefetch=0)
        subscription = Subscription(settles, buffer, lambda _: None)
        try:
            await connection.request("get", settles.id, queue)
            if subscription.error is not None:
                raise subscription.error
            return buffer.popleft() if buffer else None
        finally:
            subscription.release()

    with context.link.receiving():
        async with context.link.within(timeout_s):
            return await context.link.repeat(attempt)


class Consumer:
    """The messages of one queue. Enter it with `async with`, then iterate over it.

    Iteration raises if the consumer cannot go on, for example because its queue was deleted.
    """

    def __init__(
        self,
        context: Context,
        queue: str,
        options: dict[str, Any],
        idle_s: float | None,
        timeout_s: float | None,
    ) -> None:
        self._context = context
        self._loop = context.link.loop
        self._auto_ack: bool = options["auto_ack"]
        self._idle_s = idle_s
        self._timeout_s = timeout_s
        # One that is to end by itself must not wait out an outage for ever.
        self._feed = Feed(context, queue, options, None if idle_s is None else timeout_s)
        self._is_entered = self._is_stopping = False
        self._turn_ends = 0.0

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("a consumer can be entered only once; call consume() again")
        self._is_entered = True
        feed = self._feed
        feed.start(waits_for_queue=False)
        try:
            self._context.consumers[self] = self.stop
            async with self._context.link.within(self._timeout_s):
                while not (feed.has_subscribed or feed.has_stopped):
                    if feed.error is not None:
                        raise feed.error
                    feed.changed.clear()
                    await feed.changed.wait()
        except BaseException:
            del self._context.consumers[self]
            feed.stop()
            raise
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
            self._turn_ends = self._loop.time() + TURN_S
        while (message := self._take()) is None:
            if not await self._wait():
                raise StopAsyncIteration
        if self._auto_ack:
            with suppress(BrokerError):
                message._settle(Settlement.ACK)  # Only returns credit.
        return message

    async def stop(self) -> None:
        """End the iteration, from any task. Messages that it has yielded can still be settled."""
        self._is_stopping = True
        await asyncio.wait([self._feed.stop()])

    def _take(self) -> Message | None:
        """Any thread may call this. Auto-acked messages cannot go back, so a stop yields them."""
        if self._is_stopping and not self._auto_ack:
            return None
        try:
            return self._feed.buffer.popleft()
        except IndexError:
            return None

    async def _wait(self) -> bool:
        """Until there may be a message to take. False if iteration is over."""
        feed = self._feed
        if not self._is_entered:
            raise RuntimeError("enter the consumer first: `with queue.consume() as messages`")
        if self._is_stopping and not self._auto_ack:
            return False
        if feed.buffer:
            return True
        if feed.has_stopped:
            return False
        if feed.error is not None:
            raise copy.copy(feed.error)
        feed.changed.clear()
        try:
            # An outage is not idleness: the queue may be full.
            async with asyncio.timeout(self._idle_s if feed.is_subscribed else None):
                await feed.changed.wait()
        except TimeoutError:
            return feed.changed.is_set()
        return True

    async def _finish(self) -> None:
        self._context.consumers.pop(self, None)
        await self.stop()
        await self._feed.commit()
