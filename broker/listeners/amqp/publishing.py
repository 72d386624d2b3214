"""The publishing half of a channel: numbering, confirms and returns."""

from typing import TYPE_CHECKING

from broker.listeners.amqp.errors import Reply
from broker.listeners.amqp.frames import ACK, NACK, encode_confirms, encode_content
from broker.listeners.amqp.methods import encode_method
from broker.protocol.errors import BrokerError
from broker.protocol.message import Message, Outcome
from broker.ranges import Ranges
from broker.sessions.inflow import ITEM_BYTES
from broker.sessions.publisher import URGENT_CONFIRMS

if TYPE_CHECKING:
    from broker.listeners.amqp.channel import AmqpChannel


class Publishing:
    """Receives the node's ChannelEvents."""

    def __init__(self, channel: "AmqpChannel") -> None:
        self.failures = 0  # Batches that ended as anything but confirmed.
        self._channel = channel
        self._last_number = 0
        self._unresolved = 0
        # Confirm tags count from confirm.select: a tag is a number less this offset.
        self._offset: int | None = None
        self._unconfirmed = Ranges()

    @property
    def confirming(self) -> bool:
        return self._offset is not None

    @property
    def in_flight_bytes(self) -> int:
        return self._channel.core.unresolved_bytes + self._unresolved * ITEM_BYTES

    def start_confirming(self) -> None:
        if self._offset is None:
            self._offset = self._last_number

    def publish(self, messages: list[Message], mandatory: bool) -> None:
        first = self._last_number + 1
        self._last_number += len(messages)
        self._unresolved += len(messages)
        if self._offset is not None:
            self._unconfirmed.add(first, self._last_number + 1)
        self._channel.core.publish(first, messages, mandatory=mandatory)
        self._channel.update_charge()

    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        self._unresolved -= len(numbers)
        if outcome != Outcome.CONFIRMED:
            self.failures += 1
        if self._offset is not None:
            self._confirm(numbers, ACK if outcome == Outcome.CONFIRMED else NACK, self._offset)
            if len(numbers) >= URGENT_CONFIRMS:
                self._channel.socket.flush()
        self._channel.update_charge()

    def on_returned(self, number: int, message: Message) -> None:
        route, properties, body = message
        channel, reply = self._channel, Reply.NO_ROUTE
        channel.send(
            encode_method(channel.number, "basic.return", code=reply, text=reply.name, route=route)
            + encode_content(channel.number, properties, body, channel.frame_max)
        )

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None:
        self._channel.fail(error, "basic.publish")

    def _confirm(self, numbers: Ranges, ids: int, offset: int) -> None:
        for start, stop in numbers.runs():
            tags = range(max(start - offset, 1), stop - offset)
            # `multiple` speaks for every earlier tag, so none of those may still be open.
            multiple = len(tags) > 1 and self._unconfirmed.first >= start
            self._unconfirmed.remove(start, stop)
            frames = encode_confirms(
                self._channel.number, ids, tags[-1:] if multiple else tags, multiple
            )
            self._channel.send(frames)
