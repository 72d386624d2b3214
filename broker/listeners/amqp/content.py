"""Puts a published message together frame by frame, when it cannot be read in one step."""

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import BASIC_CONTENT, CONTENT_START, HEADER
from broker.listeners.amqp.socket_io import AmqpSocket
from broker.protocol.message import Message
from broker.sessions.inflow import ITEM_BYTES


class Content:
    """The frames that follow one basic.publish."""

    def __init__(
        self, socket: AmqpSocket, route: bytes, mandatory: bool, body_bytes_max: int
    ) -> None:
        self.mandatory = mandatory
        self._link = socket
        self._route = route
        self._body_bytes_max = body_bytes_max
        self._properties: bytes | None = None
        self._pieces: list[bytes] = []
        self._lacking = 0
        self._held_bytes = 0
        self._refused = False

    @property
    def complete(self) -> bool:
        return self._properties is not None and not self._lacking

    def add(self, kind: int, payload: bytes) -> Message | None:
        """The message, once it is whole. One too large is refused at its header, then skipped."""
        if (kind == HEADER) != (self._properties is None):
            raise self.interrupted()
        if self._properties is None:
            self._properties = payload[CONTENT_START.size :]
            self._read_size(payload)
        elif len(payload) > self._lacking:
            raise AmqpError(Reply.FRAME_ERROR, "a body is longer than its content header says")
        else:
            self._lacking -= len(payload)
        if self._refused:
            return None
        if kind != HEADER:
            self._pieces.append(payload)
        if self._lacking:
            self._held_bytes += len(payload) + ITEM_BYTES
            self._link.hold(len(payload) + ITEM_BYTES)
            return None
        self.release()
        return self._route, self._properties, b"".join(self._pieces)

    def interrupted(self) -> AmqpError:
        expected = "header" if self._properties is None else "body"
        return AmqpError(
            Reply.UNEXPECTED_FRAME,
            f"expected content {expected} for class 60, got non content {expected} frame instead",
        )

    def release(self) -> None:
        self._link.hold(-self._held_bytes)
        self._held_bytes = 0

    def _read_size(self, header: bytes) -> None:
        if len(header) < CONTENT_START.size + 2:
            raise AmqpError(Reply.FRAME_ERROR, "a content header is too short")
        content, self._lacking = CONTENT_START.unpack_from(header)
        if content >> 16 != BASIC_CONTENT >> 16:
            raise AmqpError(
                Reply.UNEXPECTED_FRAME,
                f"expected content header for class 60, got one for class {content >> 16} instead",
            )
        if self._lacking > self._body_bytes_max:
            self._refused = True
            raise AmqpError(
                Reply.PRECONDITION_FAILED,
                f"message size {self._lacking} is larger than configured max size"
                f" {self._body_bytes_max}",
            )
