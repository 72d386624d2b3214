"""A native connection's consumers and gets, under the ids that the client gave them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from broker.listeners.native.wire import Wire
from broker.node.channel import Channel
from broker.node.session import Session
from broker.node.subscription import Subscription
from broker.protocol.errors import BrokerError, NotAllowed, ProtocolError
from broker.protocol.message import Delivery, Message, Outcome, Settlement
from broker.protocol.native import DELAY_MS_MAX, PREFETCH_MAX, option, ranges_of
from broker.ranges import Ranges

_DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"

# A checked request, to be run in a task. It is given the function that sends its reply.
Reply = Callable[[object], None]
Work = Callable[[Reply], Coroutine[Any, Any, None]]


class _Feed:
    """One subscription's way to the client. It is kept until it has ended and holds nothing."""

    def __init__(self, id: int, wire: Wire, feeds: dict[int, "_Feed"], *, consumes: bool) -> None:
        if id in feeds:
            raise ProtocolError(f"subscription {id} is in use")
        feeds[id] = self
        self._id, self._wire, self._feeds = id, wire, feeds
        self._held = Ranges()
        self.consumes = consumes
        self.subscription: Subscription | None = None
        self.opened = asyncio.Event()
        self.ended = False

    def on_delivery(self, subscription: Subscription, delivery: Delivery) -> None:
        first, messages, redelivered = delivery
        self._held.add(first, first + len(messages))
        self._wire.send("deliver", self._id, subscription.queue_id, first, redelivered, messages)

    def on_cancelled(self, subscription: Subscription, error: BrokerError) -> None:
        self._wire.send("cancelled", self._id, error.code, str(error))
        self.end()

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        self._held -= numbers
        if self.subscription is not None:
            self.subscription.settle(numbers, how, delay_ms)
        if self.ended:
            self.end()

    def end(self) -> None:
        self.ended = True
        self.opened.set()
        if not self._held and self._feeds.get(self._id) is self:
            del self._feeds[self._id]


class Consuming:
    """Has a channel of its own, so that settles never wait for publishes held by an alarm."""

    def __init__(self, session: Session, wire: Wire, publishing_channel: Channel) -> None:
        self._wire = wire
        self._consumers_max = session.node.config.channels_max
        self._publishing_channel = publishing_channel
        self._feeds: dict[int, _Feed] = {}
        self._one_get_at_a_time = asyncio.Lock()
        self._refusals: dict[int, BrokerError] = {}
        self.channel = Channel(session, _NoPublishes())

    def consume(self, id: int, queue: str, options: dict[str, Any]) -> Work:
        prefetch = option(options, "prefetch", int, 0)
        auto_ack = option(options, "auto_ack", bool, False)
        exclusive = option(options, "exclusive", bool, False)
        arguments = option(options, "arguments", dict, {})
        if prefetch > PREFETCH_MAX:
            raise ProtocolError(f"prefetch is at most {PREFETCH_MAX}")
        consumers = sum(feed.consumes and not feed.ended for feed in self._feeds.values())
        feed = _Feed(id, self._wire, self._feeds, consumes=True)
        # Direct replies come back to the channel that published the request.
        channel = self._publishing_channel if queue == _DIRECT_REPLY_TO else self.channel

        async def work(reply: Reply) -> None:
            try:
                if consumers >= self._consumers_max:
                    raise NotAllowed(f"a connection has at most {self._consumers_max} consumers")
                feed.subscription = await channel.consume(
                    queue,
                    feed,
                    tag=f"native-{id}",
                    prefetch=prefetch,
                    auto_ack=auto_ack,
                    exclusive=exclusive,
                    arguments=arguments,
                )
            except BaseException:
                feed.end()
                raise
            reply(None)
            feed.subscription.start()
            feed.opened.set()

        return work

    def get(self, id: int, queue: str) -> Work:
        feed = _Feed(id, self._wire, self._feeds, consumes=False)

        async def work(reply: Reply) -> None:
            try:
                async with self._one_get_at_a_time:
                    fetched = await self.channel.get(queue, auto_ack=False)
                if fetched is not None:
                    feed.subscription = fetched.subscription
                    feed.on_delivery(fetched.subscription, fetched.delivery)
            finally:
                feed.end()
            reply(None)

        return work

    def cancel(self, id: int) -> Work:
        feed = self._feeds.get(id)

        async def work(reply: Reply) -> None:
            if feed is not None:
                await feed.opened.wait()
                if feed.subscription is not None and not feed.ended:
                    await feed.subscription.cancel()
                    feed.end()
            reply(None)

        return work

    def settle(self, id: int, how: int, bounds: tuple[Any, ...]) -> None:
        if how > max(Settlement):
            raise ProtocolError(f"a settlement is from 0 to {max(Settlement).value}")
        numbers = ranges_of(bounds)
        if numbers and (feed := self._feeds.get(id)):
            feed.settle(numbers, Settlement(how))

    def postpone(self, id: int, delay_ms: int, bounds: tuple[Any, ...]) -> None:
        if delay_ms > DELAY_MS_MAX:
            raise ProtocolError(f"a delay is at most {DELAY_MS_MAX} ms")
        numbers = ranges_of(bounds)
        if numbers and (feed := self._feeds.get(id)):
            feed.settle(numbers, Settlement.REQUEUE, delay_ms)

    def acknowledge(self, queue_id: int, bounds: tuple[Any, ...]) -> None:
        if numbers := ranges_of(bounds):
            try:
                self.channel.acknowledge(queue_id, numbers)
            except BrokerError as error:
                self._refusals[queue_id] = error

    async def flush(self, queue_id: int) -> None:
        """Also reports a refused `acknowledge`, which has no reply of its own."""
        if refusal := self._refusals.pop(queue_id, None):
            raise refusal
        await (self.channel.flush(queue_id) if queue_id else self.channel.catch_up())


class _NoPublishes:
    """The events of a channel that never publishes."""

    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None: ...

    def on_returned(self, number: int, message: Message) -> None: ...

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None: ...
