"""Direct reply-to: a reply goes straight to the channel that asked, at most once.

An address names a node and a token. A native client has the same token on every connection, so a
reply that does not find it on the named node is offered to all the others.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING

from broker.forwarding.sender import weight_of
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import PropertiesTooLarge
from broker.protocol.message import REPLY_TO, Delivery, Message, Settlement
from broker.queues.envelopes import fitted
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.sessions.channel import Channel
    from broker.sessions.subscription import ConsumerEvents

# Replies wait for clients that read slowly, up to this much on a node. Any more are dropped.
HELD_BYTES_MAX = 64 << 20
_ROAMING = "r"  # Starts the token of a client that may move to another node.

AWAITS_REPLY = Call[[str], bool]("awaits_reply")


class ReplySubscription:
    """A channel's consumer of direct replies."""

    queue_id = incarnation = 0

    def __init__(self, channel: "Channel", sink: "ConsumerEvents", tag: str, epoch: int) -> None:
        self.epoch = epoch  # How often its client has reconnected.
        self.channel = channel
        self._sink = sink
        self.tag = tag
        self._replies = channel.messaging.replies
        self.address = self._replies.add(self)
        self._delivered = 0
        self._held = deque[Sequence[Message]]()

    def deliver(self, messages: Sequence[Message]) -> None:
        if bytes_max := self.channel.properties_bytes_max:
            try:
                messages = [fitted(message, bytes_max) for message in messages]
            except PropertiesTooLarge as error:
                self._sink.on_cancelled(self, error)
                return
        if self.channel.room(counted=False) > 0 and not self._held:
            self._pass_on(messages)
        elif self._replies.held_bytes < HELD_BYTES_MAX:
            self._held.append(messages)
            self._replies.held_bytes += weight_of(messages)

    def drain(self) -> None:
        while self._held and self.channel.room(counted=False) > 0:
            messages = self._held.popleft()
            self._replies.held_bytes -= weight_of(messages)
            self._pass_on(messages)

    def _pass_on(self, messages: Sequence[Message]) -> None:
        first = self._delivered + 1
        self._delivered += len(messages)
        self._sink.on_delivery(self, Delivery(first, messages, False))

    def close(self) -> None:
        self._replies.remove(self)
        self._replies.held_bytes -= sum(map(weight_of, self._held))
        self._held.clear()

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
        self._waiting: dict[str, ReplySubscription] = {}  # By token.
        self.held_bytes = 0
        links.handlers |= wire.DIRECT_REPLY.handled_by(self._receive)
        links.handlers |= wire.REPLIES_MOVED.handled_by(self._on_moved)
        calls.serve(AWAITS_REPLY, self._awaits)

    def add(self, subscription: ReplySubscription) -> str:
        """Returns its address."""
        session = subscription.channel.session
        if session.protocol == "native":
            # The client's id is its secret, and whoever serves a request sees the token.
            digest = hashlib.sha256(session.client_id + session.user.encode())
            token = _ROAMING + digest.hexdigest()[:32]
            if subscription.epoch:  # Its last node may take the old connection for alive.
                self._links.broadcast(wire.REPLIES_MOVED(token, subscription.epoch))
        else:
            token = self._random.randbytes(16).hex()
        self._waiting[token] = subscription
        return f"{REPLY_TO}.{self._links.node_id}.{token}"

    def remove(self, subscription: ReplySubscription) -> None:
        _, token = _split(subscription.address)
        if self._waiting.get(token) is subscription:  # Or its client's next connection has it.
            del self._waiting[token]

    def _on_moved(self, _: str, token: str, epoch: int) -> None:
        if (waiting := self._waiting.get(token)) and waiting.epoch < epoch:
            del self._waiting[token]

    def send(self, vhost: str, address: str, messages: Sequence[Message]) -> None:
        if address.isascii():
            node, _ = _split(address)
            first_stop = node if self._links.reachable(node) else self._links.node_id
            self._links.send(first_stop, wire.DIRECT_REPLY(vhost, address, messages, True))

    def _receive(
        self, _: str, vhost: str, address: str, messages: Sequence[Message], may_search: bool
    ) -> None:
        _, token = _split(address)
        if waiting := self._waiting.get(token):
            if waiting.channel.session.vhost == vhost:
                waiting.deliver(messages)
        elif may_search and token.startswith(_ROAMING):
            self._links.broadcast(wire.DIRECT_REPLY(vhost, address, messages, False))

    async def is_waiting(self, address: str) -> bool:
        """Whether the requester is still there."""
        node, _ = _split(address)
        reachable = address.isascii() and self._links.reachable(node)
        return reachable and await self._calls.call(node, AWAITS_REPLY(address))

    async def _awaits(self, address: str) -> bool:
        return _split(address)[1] in self._waiting


def _split(address: str) -> tuple[str, str]:
    node, _, token = address.removeprefix(REPLY_TO + ".").partition(".")
    return node, token
