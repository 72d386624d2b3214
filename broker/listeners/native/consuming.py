"""A native connection's consumers and gets, under the ids that the client gave them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakValueDictionary

from broker.listeners.native.socket_io import NativeSocket
from broker.protocol.errors import BrokerError, NotAllowed, ProtocolError
from broker.protocol.message import (
    ANY_BACKOFF,
    DURATION_MS_MAX,
    REPLY_TO,
    Delivery,
    Message,
    Outcome,
    Settlement,
)
from broker.protocol.native import PREFETCH_MAX, option, ranges_of
from broker.ranges import Ranges
from broker.sessions.channel import Channel
from broker.sessions.messaging import Messaging
from broker.sessions.session import Session
from broker.sessions.subscription import Subscription

# A checked request, to be run in a task. It is given the function that sends its reply.
Reply = Callable[[object], None]
Work = Callable[[Reply], Coroutine[Any, Any, None]]


class _Sink:
    """One subscription's way to the client. It is kept until it has ended and holds nothing."""

    def __init__(
        self, id: int, socket: NativeSocket, sinks: dict[int, "_Sink"], *, consumes: bool
    ) -> None:
        if id in sinks:
            raise ProtocolError(f"subscription {id} is in use")
        sinks[id] = self
        self._id = id
        self._socket = socket
        self._sinks = sinks
        self._held = Ranges()
        # Delivered again while held. The client may hand back one delivery and still ack the other.
        self._doubled = Ranges()
        self.consumes = consumes
        self.subscription: Subscription | None = None
        self.opened = asyncio.Event()
        self.ended = False

    def on_delivery(self, subscription: Subscription, delivery: Delivery) -> None:
        first, messages, redelivered = delivery
        if redelivered:
            self._doubled |= self._held.between(first, first + len(messages))
        self._held.add(first, first + len(messages))
        queue_id, incarnation = subscription.queue_id, subscription.incarnation
        self._socket.send("deliver", self._id, queue_id, first, redelivered, messages, incarnation)

    def on_cancelled(self, subscription: Subscription, error: BrokerError) -> None:
        self._socket.send("cancelled", self._id, error.code, str(error))
        self.end()

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        if self._doubled and how is Settlement.ACK:
            self._doubled -= numbers
        self._held -= numbers
        if self.subscription is not None:
            self.subscription.settle(numbers, how, delay_ms)
        if self.ended:
            self.end()

    def end(self) -> None:
        self.ended = True
        self.opened.set()
        if not self._held and not self._doubled and self._sinks.get(self._id) is self:
            del self._sinks[self._id]


class Consuming:
    """Has a channel of its own, so that settles never wait for publishes held by an alarm."""

    def __init__(
        self,
        messaging: Messaging,
        session: Session,
        socket: NativeSocket,
        publishing_channel: Channel,
    ) -> None:
        self._socket = socket
        self._consumers_max = messaging.config.channels_max
        self._publishing_channel = publishing_channel
        self._sinks: dict[int, _Sink] = {}
        self._get_locks = WeakValueDictionary[str, asyncio.Lock]()  # A queue takes one at a time.
        self._refusals: dict[int, BrokerError] = {}
        self.channel = Channel(messaging, session, _NoPublishes())

    def consume(self, id: int, queue: str, options: dict[str, Any]) -> Work:
        prefetch = option(options, "prefetch", int, 0)
        auto_ack = option(options, "auto_ack", bool, False)
        exclusive = option(options, "exclusive", bool, False)
        arguments = option(options, "arguments", dict, {})
        _check_prefetch(prefetch)
        consumers = sum(sink.consumes and not sink.ended for sink in self._sinks.values())
        sink = _Sink(id, self._socket, self._sinks, consumes=True)
        # Direct replies come back to the channel that published the request.
        channel = self._publishing_channel if queue == REPLY_TO else self.channel

        async def work(reply: Reply) -> None:
            try:
                if consumers >= self._consumers_max:
                    raise NotAllowed(f"a connection has at most {self._consumers_max} consumers")
                sink.subscription = await channel.consume(
                    queue,
                    sink,
                    tag=f"native-{id}",
                    prefetch=prefetch,
                    auto_ack=auto_ack,
                    exclusive=exclusive,
                    arguments=arguments,
                )
            except BaseException:
                sink.end()
                raise
            reply(None)
            sink.subscription.start()
            sink.opened.set()

        return work

    def get(self, id: int, queue: str) -> Work:
        sink = _Sink(id, self._socket, self._sinks, consumes=False)

        async def work(reply: Reply) -> None:
            try:
                async with self._get_locks.setdefault(queue, asyncio.Lock()):
                    fetched = await self.channel.get(queue, auto_ack=False)
                if fetched is not None:
                    sink.subscription = fetched.subscription
                    sink.on_delivery(fetched.subscription, fetched.delivery)
            finally:
                sink.end()
            reply(None)

        return work

    def cancel(self, id: int) -> Work:
        sink = self._sinks.get(id)

        async def work(reply: Reply) -> None:
            if sink is not None:
                await sink.opened.wait()
                if sink.subscription is not None and not sink.ended:
                    await sink.subscription.cancel()
                    sink.end()
            reply(None)

        return work

    def settle(self, id: int, how: int, bounds: tuple[Any, ...]) -> None:
        if how > max(Settlement):
            raise ProtocolError(f"a settlement is from 0 to {max(Settlement).value}")
        numbers = ranges_of(bounds)
        if numbers and (sink := self._sinks.get(id)):
            sink.settle(numbers, Settlement(how))

    def postpone(self, id: int, delay_ms: int, bounds: tuple[Any, ...]) -> None:
        if delay_ms > DURATION_MS_MAX:
            raise ProtocolError(f"a delay is at most {DURATION_MS_MAX} ms")
        numbers = ranges_of(bounds)
        if numbers and (sink := self._sinks.get(id)):
            sink.settle(numbers, Settlement.REQUEUE, delay_ms)

    def retry(self, id: int, bounds: tuple[Any, ...]) -> None:
        numbers = ranges_of(bounds)
        if numbers and (sink := self._sinks.get(id)):
            sink.settle(numbers, Settlement.REQUEUE, ANY_BACKOFF)

    def set_prefetch(self, id: int, count: int) -> None:
        _check_prefetch(count)
        sink = self._sinks.get(id)
        if sink and sink.subscription is not None and not sink.ended:
            sink.subscription.set_prefetch(count)

    def acknowledge(self, queue_id: int, bounds: tuple[Any, ...], incarnation: int) -> None:
        if numbers := ranges_of(bounds):
            try:
                self.channel.acknowledge(queue_id, incarnation, numbers)
            except BrokerError as error:
                self._refusals[queue_id] = error

    async def flush(self, queue_id: int) -> None:
        """Also reports a refused `acknowledge`, which has no reply of its own."""
        if refusal := self._refusals.pop(queue_id, None):
            raise refusal
        await (self.channel.flush(queue_id) if queue_id else self.channel.catch_up())


def _check_prefetch(count: int) -> None:
    if count > PREFETCH_MAX:
        raise ProtocolError(f"prefetch is at most {PREFETCH_MAX}")


class _NoPublishes:
    """The events of a channel that never publishes."""

    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None: ...

    def on_returned(self, number: int, message: Message) -> None: ...

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None: ...
