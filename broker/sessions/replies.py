"""Direct reply-to: a reply goes straight to the channel that asked, at most once."""

from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING

from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import PropertiesTooLarge
from broker.protocol.message import Delivery, Message, Settlement
from broker.queues.envelopes import fitted
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.sessions.channel import Channel
    from broker.sessions.subscription import ConsumerEvents

REPLY_TO = "amq.rabbitmq.reply-to"

AWAITS_REPLY = Call[[str], bool]("awaits_reply")


class ReplySubscription:
    queue_id = 0

    def __init__(self, channel: "Channel", sink: "ConsumerEvents", tag: str) -> None:
        self.channel = channel
        self._sink = sink
        self.tag = tag
        self.address = channel.messaging.replies.add(self)
        self._delivered = 0

    def deliver(self, messages: Sequence[Message]) -> None:
        # There is no queue to wait in, so a client that is not reading loses them.
        if bytes_max := self.channel.properties_bytes_max:
            try:
                messages = [fitted(message, bytes_max) for message in messages]
            except PropertiesTooLarge as error:
                self._sink.on_cancelled(self, error)
                return
        if self.channel.room(counted=False) > 0:
            first = self._delivered + 1
            self._delivered = self._delivered + len(messages)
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
    """The consumers of direct replies on this node, and the way to those on other nodes."""

    def __init__(self, links: Links, calls: Calls, random: Random) -> None:
        self._links = links
        self._calls = calls
        self._random = random
        self.waiting: dict[str, ReplySubscription] = {}
        links.handlers |= wire.DIRECT_REPLY.handled_by(self._receive)
        calls.serve(AWAITS_REPLY, self._awaits)

    def add(self, subscription: ReplySubscription) -> str:
        """Returns its address, which names this node."""
        address = f"{REPLY_TO}.{self._links.node_id}.{self._random.randbytes(16).hex()}"
        self.waiting[address] = subscription
        return address

    def send(self, vhost: str, address: str, messages: Sequence[Message]) -> None:
        if address.isascii():
            self._links.send(_node_of(address), wire.DIRECT_REPLY(vhost, address, messages))

    def _receive(self, _: str, vhost: str, address: str, messages: Sequence[Message]) -> None:
        if (waiting := self.waiting.get(address)) and waiting.channel.session.vhost == vhost:
            waiting.deliver(messages)

    async def is_waiting(self, address: str) -> bool:
        """Whether the requester is still there."""
        node = _node_of(address)
        reachable = address.isascii() and self._links.reachable(node)
        return reachable and await self._calls.call(node, AWAITS_REPLY(address))

    async def _awaits(self, address: str) -> bool:
        return address in self.waiting


def _node_of(address: str) -> str:
    return address.removeprefix(REPLY_TO + ".").partition(".")[0]
