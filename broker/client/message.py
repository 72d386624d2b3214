"""A message as the application sees it: the properties it publishes with, and a delivery."""

import json as jsonlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from datetime import UTC, datetime
from types import EllipsisType
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypedDict, TypeVar, Unpack

from broker.client import tracing
from broker.protocol import properties as codec
from broker.protocol.errors import BrokerError, ProtocolError
from broker.protocol.message import (
    ANY_BACKOFF,
    DURATION_MS_MAX,
    Settlement,
    decode_route,
    encode_route,
)
from broker.protocol.message import Message as Encoded

Body = bytes | bytearray | memoryview
T = TypeVar("T")

_TRANSIENT, _PERSISTENT = 1, 2
_PLAIN = codec.encode_properties(codec.Properties(delivery_mode=_PERSISTENT))
_ACK = Settlement.ACK
JSON_TYPE = "application/json"
_JSON = jsonlib.JSONEncoder(allow_nan=False, separators=(",", ":"))


class Properties(TypedDict, total=False):
    """The keywords that `publish` and `publish_many` take to describe a message."""

    persistent: bool
    headers: Mapping[str, Any] | None
    content_type: str | None
    content_encoding: str | None
    priority: int | None
    correlation_id: str | None
    reply_to: str | None
    expiration: int | None  # Milliseconds.
    message_id: str | None
    timestamp: int | None  # Seconds since 1970.
    type: str | None
    user_id: str | None
    app_id: str | None
    delay: int | None  # Milliseconds. Sent as the header `x-delay`.
    order_key: str | bytes | int | None  # Sent as the header `x-order-key`.


# What `publish_many` reads: a body, alone or with properties that override the call's.
Item = Body | tuple[Body, Properties]


def encode_properties(properties: Properties) -> bytes:
    if not properties:
        return _PLAIN
    for name in properties:
        if name not in Properties.__optional_keys__:
            raise TypeError(f"{name!r} is not a message property")
    values: dict[str, Any] = dict(properties)
    values["delivery_mode"] = _PERSISTENT if values.pop("persistent", True) else _TRANSIENT
    if values.get("expiration") is not None:
        values["expiration"] = str(values["expiration"])
        if not values["expiration"].isdecimal():
            raise ValueError("expiration must be a whole number of milliseconds")
    if (delay := values.pop("delay", None)) is not None:
        values["headers"] = {**(values.get("headers") or {}), "x-delay": _checked_delay(delay)}
    if (key := values.pop("order_key", None)) is not None:
        if not (type(key) is int or (isinstance(key, str | bytes) and key)):
            raise ValueError("order_key must be a non-empty string or an integer")
        values["headers"] = {**(values.get("headers") or {}), "x-order-key": key}
    return codec.encode_properties(codec.Properties(**values))


def with_headers(properties: Properties, headers: Mapping[str, Any]) -> Properties:
    if not headers:
        return properties
    return {**properties, "headers": {**(properties.get("headers") or {}), **headers}}


def body_of(body: Body | EllipsisType, json: Any, properties: Properties) -> bytes:
    """Whichever of the two was given. JSON sets the content type, unless there is one."""
    if json is ... and body is not ...:
        return as_bytes(body)
    if json is ... or body is not ...:
        raise TypeError("give either a body or json=")
    properties.setdefault("content_type", JSON_TYPE)
    return as_json(json)


def as_json(value: Any) -> bytes:
    return _JSON.encode(value).encode()


def _checked_delay(delay: object) -> int:
    if type(delay) is not int or not 0 <= delay <= DURATION_MS_MAX:
        raise ValueError(f"delay must be a whole number of milliseconds, 0 to {DURATION_MS_MAX}")
    return delay


def as_bytes(body: Body) -> bytes:
    """Copies a mutable buffer, since the body may have to be resent."""
    if not isinstance(body, Body):
        raise TypeError(f"a body must be bytes, not {type(body).__name__}")
    return bytes(body)


class Postponement(NamedTuple):
    """A requeue that waits this long, in place of the queue's back-off."""

    delay_ms: int


Disposition = Settlement | Postponement
RETRY = Postponement(ANY_BACKOFF)


def disposition_of_nack(requeue: bool, delay: int | None) -> Disposition:
    if delay is None:
        return Settlement.REQUEUE if requeue else Settlement.REJECT
    if not requeue:
        raise ValueError("a delay needs requeue=True, since a rejected message does not come back")
    return Postponement(_checked_delay(delay))


class SettleTarget(Protocol):
    """Where a delivery is settled."""

    queue: str

    def settle(self, number: int, how: Disposition) -> None: ...


class _Property(Generic[T]):
    """Reads the property of the same name, decoding all of them on first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, message: "Received", owner: type) -> T | None:
        value: T | None = getattr(message._properties(), self._name) if message else None
        return value


class Received:
    """What the asyncio, the blocking and the peeked message have in common."""

    __slots__ = ("_decoded", "_encoded", "body", "redelivered")

    def __init__(self, encoded: Encoded, redelivered: bool) -> None:
        self.body = encoded[2]
        self.redelivered = redelivered
        self._encoded = encoded
        self._decoded: codec.Properties | None = None

    content_type = _Property[str]()
    content_encoding = _Property[str]()
    priority = _Property[int]()
    correlation_id = _Property[str]()
    reply_to = _Property[str]()
    message_id = _Property[str]()
    timestamp = _Property[int]()
    type = _Property[str]()
    user_id = _Property[str]()
    app_id = _Property[str]()

    @property
    def headers(self) -> dict[str, Any]:
        return self._properties().headers or {}

    @property
    def persistent(self) -> bool:
        return self._properties().delivery_mode == _PERSISTENT

    @property
    def expiration(self) -> int | None:
        expiration = self._properties().expiration
        return None if expiration is None else int(expiration)

    @property
    def exchange(self) -> str:
        return decode_route(self._encoded[0])[0]

    @property
    def routing_key(self) -> str:
        return decode_route(self._encoded[0])[1]

    def json(self) -> Any:
        """The body, parsed. Raises ValueError if it is not JSON."""
        return jsonlib.loads(self.body)

    def __repr__(self) -> str:
        return f"<Message of {len(self.body)} bytes, routing key {self.routing_key!r}>"

    def _properties(self) -> codec.Properties:
        if self._decoded is None:
            try:
                self._decoded = codec.decode_properties(self._encoded[1])
            except ValueError as error:
                raise ProtocolError(f"the publisher sent bad properties: {error}") from None
        return self._decoded


class Settleable(Received):
    """What the asyncio and the blocking message have in common."""

    __slots__ = ("_how", "_number", "_origin")

    def __init__(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        redelivered: bool = False,
        exchange: str = "",
        routing_key: str = "",
        **properties: Unpack[Properties],
    ) -> None:
        """A message that comes from no broker, for testing a handler."""
        body = body_of(body, json, properties)
        route = encode_route(exchange, routing_key)
        super().__init__((route, encode_properties(properties), body), redelivered)
        self._origin: SettleTarget | None = None
        self._number = 0
        self._how: Disposition | None = None

    @classmethod
    def _delivered(
        cls, origin: SettleTarget | None, number: int, encoded: Encoded, redelivered: bool
    ) -> Self:
        message = cls.__new__(cls)
        message.body = encoded[2]
        message.redelivered = redelivered
        message._encoded = encoded
        message._decoded = message._how = None
        message._origin = origin
        message._number = number
        return message

    @property
    def settlement(self) -> Literal["acked", "requeued", "rejected"] | None:
        """What has been done with it, if anything."""
        if self._how is None:
            return None
        if self._how is _ACK:
            return "acked"
        return "rejected" if self._how is Settlement.REJECT else "requeued"

    def _settle(self, how: Disposition) -> None:
        if self._how is None:
            if self._origin is not None:
                self._origin.settle(self._number, how)
            self._how = how

    def _handling(self) -> AbstractContextManager[object]:
        return tracing.handling(self._origin.queue if self._origin else "", self)


State = Literal["ready", "behind", "delayed"]


class PeekedMessage(Received):
    """A copy of a message that is still in its queue, so there is nothing to ack.

    Its `state` is "ready", "behind" an earlier message of its order key, or "delayed". It
    `arrived` in the queue, and a delayed one is `due`, at these times.
    """

    __slots__ = ("arrived", "due", "position", "state")

    def __init__(
        self,
        encoded: Encoded,
        redelivered: bool,
        state: State,
        position: int,
        arrived_ms: int,
        due_ms: int | None,
    ) -> None:
        super().__init__(encoded, redelivered)
        self.state = state
        self.position = position
        self.arrived = datetime.fromtimestamp(arrived_ms / 1000, UTC)
        self.due = None if due_ms is None else datetime.fromtimestamp(due_ms / 1000, UTC)


class Message(Settleable):
    """A delivery. Only its first `ack` or `nack` counts."""

    __slots__ = ()

    async def ack(self) -> None:
        """Queue the message's removal. Leaving `consume` or closing the client commits it."""
        self._settle(_ACK)

    async def nack(self, *, requeue: bool = True, delay: int | None = None) -> None:
        """Hand the message back, or with `requeue=False` dead-letter or drop it.

        It is ready again after `delay` milliseconds, or else after the queue's back-off.
        """
        self._settle(disposition_of_nack(requeue, delay))

    @asynccontextmanager
    async def process(self, *, requeue: bool = True) -> AsyncIterator[Self]:
        """Ack if the block succeeds, nack if it raises. An interrupted block always requeues."""
        try:
            with self._handling():
                yield self
        except BaseException as error:
            with suppress(BrokerError):
                await self.nack(requeue=requeue or not isinstance(error, Exception))
            raise
        await self.ack()
