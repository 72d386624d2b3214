"""Direct reply-to: a reply goes straight to the channel that asked, at most once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from broker.cluster import wire
from broker.protocol.errors import PropertiesTooLarge
from broker.protocol.message import Delivery, Message, Settlement
from broker.queues.envelopes import fitted
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.channels.channel import Channel
    from broker.node.channels.subscription import ConsumerEvents
    from broker.node.node import Node

REPLY_TO = "amq.rabbitmq.reply-to"


class ReplySubscription:
    queue_id = 0

    def __init__(self, channel: "Channel", sink: "ConsumerEvents", tag: str) -> None:
        self.channel, self._sink, self.tag = channel, sink, tag
        node = channel.node
        self.address = f"{REPLY_TO}.{node.id}.{node.random.randbytes(16).hex()}"
        self._delivered = 0
        node.replies.waiting[self.address] = self

    def deliver(self, messages: Sequence[Message]) -> None:
        # There is no queue to wait in, so a client that is not reading loses them.
        if bytes_max := self.channel.properties_bytes_max:
            try:
                messages = [fitted(message, bytes_max) for message in messages]
            except PropertiesTooLarge as error:
                self._sink.on_cancelled(self, error)
                return
        if self.channel.room(counted=False) > 0:
            first, self._delivered = self._delivered + 1, self._delivered + len(messages)
            self._sink.on_delivery(self, Delivery(first, messages, False))

    def start(self) -> None:
        """Nobody has the address before the consume is answered."""

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        """Replies are never acked."""

    def set_prefetch(self, count: int) -> None:
        """Nor are they counted."""

    async def cancel(self) -> None:
        self.channel.stop_replies()


class Replies:
    def __init__(self, node: "Node") -> None:
        self._cluster = node.cluster
        self.waiting: dict[str, ReplySubscription] = {}
        self._cluster.links.handlers[wire.DIRECT_REPLY] = self._receive
        self._cluster.calls.handlers["awaits_reply"] = self._awaits

    def send(self, vhost: str, address: str, messages: Sequence[Message]) -> None:
        if address.isascii():
            self._cluster.links.send(
                _node_of(address), (wire.DIRECT_REPLY, vhost, address, messages)
            )

    def _receive(self, _: str, vhost: str, address: str, messages: Sequence[Message]) -> None:
        if (waiting := self.waiting.get(address)) and waiting.channel.session.vhost == vhost:
            waiting.deliver(messages)

    async def is_waiting(self, address: str) -> bool:
        """Whether the requester is still there."""
        node = _node_of(address)
        reachable = address.isascii() and self._cluster.reachable(node)
        return reachable and await self._cluster.calls.call(node, "awaits_reply", address)

    async def _awaits(self, address: str) -> bool:
        return address in self.waiting


def _node_of(address: str) -> str:
    return address.removeprefix(REPLY_TO + ".").partition(".")[0]
