"""What a channel in tx mode holds back until it commits."""

from collections import defaultdict
from typing import TYPE_CHECKING

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.protocol.message import Message, Settlement
from broker.ranges import Ranges
from broker.sessions.inflow import ITEM_BYTES

if TYPE_CHECKING:
    from broker.listeners.amqp.channel import AmqpChannel


class Transaction:
    """As in RabbitMQ, a commit is a batch and is not atomic."""

    def __init__(self, channel: "AmqpChannel") -> None:
        self.settled = defaultdict[Settlement, Ranges](Ranges)
        self._channel = channel
        self._published: list[tuple[list[Message], bool]] = []
        self._held_bytes = 0

    def publish(self, messages: list[Message], mandatory: bool) -> None:
        size = sum(sum(map(len, message)) + ITEM_BYTES for message in messages)
        self._published.append((messages, mandatory))
        self._held_bytes += size
        self._channel.socket.hold(size)

    async def commit(self) -> None:
        channel = self._channel
        failures = channel.publishing.failures
        for messages, mandatory in self._published:
            if channel.open:
                channel.publishing.publish(messages, mandatory)
        # Settle only once the publishes are safe, so that moving a message cannot lose it.
        await channel.flush()
        if channel.publishing.failures != failures:
            raise AmqpError(Reply.PRECONDITION_FAILED, "partial tx completion")
        for how, tags in self.settled.items():
            channel.consuming.redeem(tags, how)
        self.clear()
        await channel.flush(commits=True)
        channel.reply("tx.commit-ok")

    def rollback(self) -> None:
        for tags in self.settled.values():
            self._channel.consuming.tags.hand_back(tags)
        self.clear()
        self._channel.reply("tx.rollback-ok")

    def clear(self) -> None:
        self._channel.socket.hold(-self._held_bytes)
        self.settled = defaultdict(Ranges)
        self._published = []
        self._held_bytes = 0
