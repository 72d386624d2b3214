"""A queue's messages, arriving in a buffer from one connection after another."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from broker.client.connection import Connection, Numbering
from broker.client.context import Context
from broker.client.errors import ConnectionLost
from broker.client.link import Pauses, logger
from broker.client.message import Message
from broker.client.settler import Settles
from broker.protocol.errors import AccessRefused, BrokerError, NotFound, QueueDown, Unavailable
from broker.protocol.message import Delivery, Settlement

_LOCKED_OUT_S = 30.0  # A node closes a silent connection after 20 s.


class Subscription:
    """Fills a buffer from one connection."""

    def __init__(
        self, settles: Settles, buffer: deque[Message], on_filled: Callable[[bool], None]
    ) -> None:
        """`on_filled` is told whether the new messages were redelivered."""
        self.settles = settles
        self.is_accepted = False  # By the node, which may first have to wait for the queue.
        self.error: BrokerError | None = None
        self.ended = asyncio.Event()
        self._buffer = buffer
        self._on_filled = on_filled
        settles.connection.sinks[settles.id] = self

    def on_delivery(self, numbering: Numbering, delivery: Delivery) -> None:
        settles, redelivered, make = self.settles, delivery.redelivered, Message._delivered
        settles.numbering = numbering
        self._buffer += [
            make(settles, number, encoded, redelivered)
            for number, encoded in enumerate(delivery.messages, delivery.first)
        ]
        self._on_filled(redelivered)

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


class Feed:
    """Subscribes again after every outage, until it is stopped or meets an error that lasts."""

    def __init__(
        self, context: Context, queue: str, options: dict[str, Any], outage_s: float | None
    ) -> None:
        """It gives up on an outage that lasts `outage_s`."""
        self.buffer = deque[Message]()
        self.changed = asyncio.Event()  # Of the buffer, the subscription or the error.
        self.on_filled: Callable[[bool], None] = lambda _: self.changed.set()
        self.error: Exception | None = None
        self.has_subscribed = False
        self._context = context
        self._queue = queue
        self._options = options
        self._outage_s = outage_s
        self._subscription: Subscription | None = None
        self._numbering = Numbering()
        self._keeper: asyncio.Task[None] | None = None
        self._stopper: asyncio.Task[None] | None = None

    @property
    def is_subscribed(self) -> bool:
        subscription = self._subscription
        return subscription is not None and subscription.is_accepted and subscription.error is None

    @property
    def has_stopped(self) -> bool:
        return self._stopper is not None and self._stopper.done()

    @property
    def numbering(self) -> Numbering:
        """Of no queue until something has been delivered."""
        latest = self._subscription.settles.numbering if self._subscription else Numbering()
        return latest if latest.queue_id else self._numbering

    def start(self, *, waits_for_queue: bool) -> None:
        """Unless it waits, a queue that is down at the start is an error."""
        if self._stopper is None:
            self._keeper = self._context.link.spawn(self._keep(waits_for_queue))

    def set_prefetch(self, count: int) -> None:
        if count != self._options["prefetch"]:
            self._options = self._options | {"prefetch": count}
            self._send_prefetch()

    def _send_prefetch(self) -> None:
        if self._subscription is not None:
            settles, count = self._subscription.settles, self._options["prefetch"]
            settles.set_prefetch(count)
            settles.connection.send("prefetch", settles.id, count)

    async def _keep(self, waits_for_queue: bool) -> None:
        """The only place that subscribes, so there is never more than one subscription."""
        link = self._context.link
        try:
            with link.receiving():
                try:
                    subscription = await link.repeat(self._subscribe)
                except Unavailable as error:
                    if not waits_for_queue:
                        raise
                    subscription = await self._resubscribe(error)
                while True:
                    await subscription.ended.wait()
                    self.changed.set()
                    assert subscription.error is not None
                    subscription = await self._resubscribe(subscription.error)
        except Exception as error:
            self.error = error
            self.changed.set()

    async def _subscribe(self, connection: Connection) -> Subscription:
        options, settler = self._options, self._context.settler
        settles = Settles(
            settler,
            connection,
            self._queue,
            auto_ack=options["auto_ack"],
            prefetch=options["prefetch"],
        )
        settler.write()
        self._numbering = self.numbering
        subscription = self._subscription = Subscription(settles, self.buffer, self.on_filled)
        try:
            await connection.request("consume", settles.id, self._queue, options)
        except Exception as error:
            subscription.on_ended(error if isinstance(error, BrokerError) else BrokerError(error))
            raise
        if options is not self._options:  # The node ignored a change while it was subscribing.
            self._send_prefetch()
        self.has_subscribed = subscription.is_accepted = True
        self.changed.set()
        return subscription

    async def _resubscribe(self, error: BrokerError) -> Subscription:
        """Raises `error`, or a later one, unless it is of a kind that passes."""
        link, pauses, warned_of = self._context.link, Pauses(), ""
        if not (isinstance(error, Unavailable) or self._is_repairable(error)):
            raise error
        asked_to_end = self._options.get("arguments", {}).get("x-cancel-on-ha-failover")
        if asked_to_end and not isinstance(error, ConnectionLost | QueueDown):
            raise error
        locked_out_at = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._outage_s):
                while True:
                    await pauses.pause()
                    try:
                        return await self._try_again(error)
                    except BrokerError as later:
                        error = later
                    if link.failure is not None:
                        raise error
                    if isinstance(error, AccessRefused) and self._options["exclusive"]:
                        # Its old self locks it out, but only until that is noticed gone.
                        locked_out_at = locked_out_at or link.loop.time()
                        if link.loop.time() - locked_out_at > _LOCKED_OUT_S:
                            raise error
                    elif not (isinstance(error, Unavailable) or self._is_repairable(error)):
                        raise error
                    if str(error) != warned_of:
                        warned_of = str(error)
                        logger.warning("waiting to consume from %r: %s", self._queue, error)
        raise error if link.connection else link.overdue(self._outage_s)

    async def _try_again(self, error: BrokerError) -> Subscription:
        link, topology = self._context.link, self._context.topology
        # Otherwise messages that were acked before the loss would come again.
        await self._context.settler.catch_up()
        if self._is_repairable(error):
            await link.repeat(lambda connection: topology.repair(connection, self._queue))
        await link.connected()
        topology.check(self._queue)
        return await link.repeat(self._subscribe)

    def _is_repairable(self, error: BrokerError) -> bool:
        return isinstance(error, NotFound) and self._context.topology.may_repair(self._queue)

    def stop(self) -> asyncio.Task[None]:
        """In a task of its own, so that a cancelled caller leaves no subscription behind."""
        if self._stopper is None:
            if self._keeper is not None:
                self._keeper.cancel()
            if self.has_subscribed:
                self._context.topology.on_consumer_gone(self._queue)
            self._stopper = self._context.link.spawn(self._unsubscribe())
            self._stopper.add_done_callback(lambda _: self.changed.set())
        return self._stopper

    async def _unsubscribe(self) -> None:
        if (subscription := self._subscription) is None:
            return
        try:
            if subscription.error is None:
                # Cancel first, or what is handed back would be delivered here again.
                link, settles = self._context.link, subscription.settles
                with suppress(BrokerError):
                    async with link.within(link.farewell_s()):
                        await settles.connection.request("cancel", settles.id)
        finally:
            subscription.release()

    async def commit(self) -> None:
        """Wait until all that has been settled is committed, or raise."""
        link = self._context.link
        async with link.within(link.farewell_s()):
            await self._context.settler.commit(self.numbering)
