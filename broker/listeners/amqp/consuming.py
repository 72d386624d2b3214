"""The consuming half of a channel: consumers, basic.get, prefetch and settling."""

from base64 import urlsafe_b64encode
from typing import TYPE_CHECKING, Any

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import TagSpan, content_pieces, encode_deliveries
from broker.listeners.amqp.methods import Method, encode_method
from broker.listeners.amqp.tags import DeliveryTags
from broker.protocol.errors import BrokerError, PropertiesTooLarge
from broker.protocol.message import Delivery, Settlement
from broker.ranges import Ranges
from broker.sessions.subscription import Subscription

if TYPE_CHECKING:
    from broker.listeners.amqp.channel import AmqpChannel


class Consuming:
    """Receives the node's ConsumerEvents."""

    def __init__(self, channel: "AmqpChannel") -> None:
        self.tags = DeliveryTags[Subscription]()
        self._channel = channel
        self._prefetch = 0
        self._consumers: dict[str, Subscription] = {}
        self._auto_acked: set[Subscription] = set()

    def qos(self, size: int, count: int, shared: bool) -> None:
        if size:
            raise AmqpError(Reply.NOT_IMPLEMENTED, f"prefetch_size!=0 ({size})")
        self._channel.reply("basic.qos-ok")
        if shared:
            self._channel.core.set_shared_prefetch(count)
            return
        # Running consumers too: Celery raises its prefetch for each task that it holds for later.
        self._prefetch = count
        for subscription in list(self._consumers.values()):
            if subscription not in self._auto_acked:
                subscription.set_prefetch(count)

    async def consume(
        self, queue: str, tag: str, auto_ack: bool, exclusive: bool, arguments: dict[str, Any]
    ) -> None:
        channel = self._channel
        if tag in self._consumers:
            raise AmqpError(Reply.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
        if not tag:
            token = urlsafe_b64encode(channel.backend.random.randbytes(16))
            tag = f"amq.ctag-{token.decode().rstrip('=')}"
        subscription = await channel.core.consume(
            channel.topology.queue_name(queue),
            self,
            tag=tag,
            prefetch=0 if auto_ack else self._prefetch,
            auto_ack=auto_ack,
            exclusive=exclusive,
            arguments=arguments,
        )
        if channel.open:
            self._consumers[tag] = subscription
            if auto_ack:
                self._auto_acked.add(subscription)
            channel.reply("basic.consume-ok", tag=tag)
            subscription.start()

    async def cancel(self, tag: str) -> None:
        # The consumer is still due the channel's earlier publishes.
        await self._channel.flush()
        if subscription := self._consumers.pop(tag, None):
            await subscription.cancel()
            self._auto_acked.discard(subscription)
        self._channel.reply("basic.cancel-ok", tag=tag)

    async def get(self, queue: str, auto_ack: bool) -> None:
        channel = self._channel
        await channel.socket.writable.wait()
        if not channel.open:
            return
        fetched = await channel.core.get(channel.topology.queue_name(queue), auto_ack=auto_ack)
        if fetched is None:
            channel.reply("basic.get-empty")
            return
        delivery = fetched.delivery
        ((route, properties, body),) = delivery.messages
        channel.reply(
            "basic.get-ok",
            tag=self._tag(fetched.subscription, delivery, auto_ack),
            redelivered=delivery.redelivered,
            route=route,
            messages=fetched.remaining,
        )
        if channel.open:
            channel.socket.write_all(
                content_pieces(channel.number, properties, body, channel.frame_max)
            )

    def ack(self, spans: list[TagSpan]) -> None:
        self._settle(spans, Settlement.ACK)

    def nack(self, tag: int, requeue: bool, multiple: bool = False) -> None:
        how = Settlement.REQUEUE if requeue else Settlement.REJECT
        self._settle([(tag, tag + 1, multiple)], how)

    def recover_async(self, requeue: bool) -> None:
        if not requeue:
            raise AmqpError(Reply.NOT_IMPLEMENTED, "requeue=false")
        tags = Ranges()
        self.tags.take([(0, 1, True)], tags)
        self.redeem(tags, Settlement.REQUEUE)

    def recover(self, requeue: bool) -> None:
        if requeue:
            self._channel.reply("basic.recover-ok")
        self.recover_async(requeue)

    def redeem(self, tags: Ranges, how: Settlement) -> None:
        for subscription, numbers in self.tags.redeem(tags).items():
            subscription.settle(numbers, how)

    def on_delivery(self, subscription: Subscription, delivery: Delivery) -> None:
        channel = self._channel
        frames = encode_deliveries(
            channel.number,
            subscription.tag.encode(),
            self._tag(subscription, delivery, subscription in self._auto_acked),
            delivery.redelivered,
            delivery.messages,
            channel.frame_max,
        )
        channel.socket.write_all(frames)

    def on_cancelled(self, subscription: Subscription, error: BrokerError) -> None:
        if isinstance(error, PropertiesTooLarge):  # A cancel could not say why.
            self._channel.fail(error, "basic.consume")
            return
        # In its turn: a client that deletes the queue itself expects delete-ok first.
        self._channel.submit(Method("consumer cancelled", {"subscription": subscription}), 0)

    def announce_cancel(self, subscription: Subscription) -> None:
        channel, tag = self._channel, subscription.tag
        self._auto_acked.discard(subscription)
        if self._consumers.get(tag) is subscription:
            del self._consumers[tag]
            if channel.connection.understands("consumer_cancel_notify"):
                channel.send(encode_method(channel.number, "basic.cancel", tag=tag, nowait=True))

    def _tag(self, subscription: Subscription, delivery: Delivery, auto_ack: bool) -> int:
        if auto_ack:
            return self.tags.skip(len(delivery.messages))
        return self.tags.issue(subscription, delivery.first, len(delivery.messages))

    def _settle(self, spans: list[TagSpan], how: Settlement) -> None:
        if transaction := self._channel.transaction:
            self.tags.take(spans, transaction.settled[how])
            return
        tags = Ranges()
        try:
            self.tags.take(spans, tags)
        finally:  # The tags before an unknown one still count.
            self.redeem(tags, how)
