"""Every method's fields as a table, and the codec that reads it."""

import struct
from typing import Any, NamedTuple

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import METHOD, encode_frame
from broker.protocol.tables import decode_table, encode_table

# Each field is `name:type`, and `_` is one that the broker neither reads nor sets. The types:
#   bit, u8, u16, u32, u64, table
#   str, a short string in UTF-8; name, the same, read without CR and LF as RabbitMQ does
#   raw, a short string of any bytes; blob, a long one
#   route, an exchange and a routing key, left encoded
_CLOSE = "code:u16 text:raw class_id:u16 method_id:u16"
_TUNE = "channel_max:u16 frame_max:u32 heartbeat_s:u16"
_EXCHANGE_BIND = "_:u16 destination:name source:name routing_key:str nowait:bit arguments:table"
_TABLE = {
    "connection.start": (10, 10, "major:u8 minor:u8 server:table mechanisms:blob locales:blob"),
    "connection.start-ok": (10, 11, "client:table mechanism:str response:blob _:raw"),
    "connection.tune": (10, 30, _TUNE),
    "connection.tune-ok": (10, 31, _TUNE),
    "connection.open": (10, 40, "vhost:str _:raw _:bit"),
    "connection.open-ok": (10, 41, "_:raw"),
    "connection.close": (10, 50, _CLOSE),
    "connection.close-ok": (10, 51, ""),
    "connection.blocked": (10, 60, "reason:raw"),
    "connection.unblocked": (10, 61, ""),
    "connection.update-secret": (10, 70, "_:blob _:raw"),
    "connection.update-secret-ok": (10, 71, ""),
    "channel.open": (20, 10, "_:raw"),
    "channel.open-ok": (20, 11, "_:blob"),
    "channel.flow": (20, 20, "active:bit"),
    "channel.flow-ok": (20, 21, "active:bit"),
    "channel.close": (20, 40, _CLOSE),
    "channel.close-ok": (20, 41, ""),
    "access.request": (30, 10, "_:raw _:u8"),
    "access.request-ok": (30, 11, "ticket:u16"),
    "exchange.declare": (
        40,
        10,
        "_:u16 name:name type:str passive:bit durable:bit auto_delete:bit internal:bit nowait:bit"
        " arguments:table",
    ),
    "exchange.declare-ok": (40, 11, ""),
    "exchange.delete": (40, 20, "_:u16 name:name if_unused:bit nowait:bit"),
    "exchange.delete-ok": (40, 21, ""),
    "exchange.bind": (40, 30, _EXCHANGE_BIND),
    "exchange.bind-ok": (40, 31, ""),
    "exchange.unbind": (40, 40, _EXCHANGE_BIND),
    "exchange.unbind-ok": (40, 51, ""),
    "queue.declare": (
        50,
        10,
        "_:u16 queue:name passive:bit durable:bit exclusive:bit auto_delete:bit nowait:bit"
        " arguments:table",
    ),
    "queue.declare-ok": (50, 11, "queue:str messages:u32 consumers:u32"),
    "queue.bind": (
        50,
        20,
        "_:u16 queue:name source:name routing_key:str nowait:bit arguments:table",
    ),
    "queue.bind-ok": (50, 21, ""),
    "queue.purge": (50, 30, "_:u16 queue:name nowait:bit"),
    "queue.purge-ok": (50, 31, "messages:u32"),
    "queue.delete": (50, 40, "_:u16 queue:name if_unused:bit if_empty:bit nowait:bit"),
    "queue.delete-ok": (50, 41, "messages:u32"),
    "queue.unbind": (50, 50, "_:u16 queue:name source:name routing_key:str arguments:table"),
    "queue.unbind-ok": (50, 51, ""),
    "basic.qos": (60, 10, "size:u32 count:u16 shared:bit"),
    "basic.qos-ok": (60, 11, ""),
    "basic.consume": (
        60,
        20,
        "_:u16 queue:name tag:str _:bit auto_ack:bit exclusive:bit nowait:bit arguments:table",
    ),
    "basic.consume-ok": (60, 21, "tag:str"),
    "basic.cancel": (60, 30, "tag:str nowait:bit"),
    "basic.cancel-ok": (60, 31, "tag:str"),
    "basic.publish": (60, 40, "_:u16 route:route mandatory:bit immediate:bit"),
    "basic.return": (60, 50, "code:u16 text:raw route:route"),
    "basic.deliver": (60, 60, "consumer_tag:str tag:u64 redelivered:bit route:route"),
    "basic.get": (60, 70, "_:u16 queue:name auto_ack:bit"),
    "basic.get-ok": (60, 71, "tag:u64 redelivered:bit route:route messages:u32"),
    "basic.get-empty": (60, 72, "_:raw"),
    "basic.ack": (60, 80, "tag:u64 multiple:bit"),
    "basic.reject": (60, 90, "tag:u64 requeue:bit"),
    "basic.recover-async": (60, 100, "requeue:bit"),
    "basic.recover": (60, 110, "requeue:bit"),
    "basic.recover-ok": (60, 111, ""),
    "basic.nack": (60, 120, "tag:u64 multiple:bit requeue:bit"),
    "confirm.select": (85, 10, "nowait:bit"),
    "confirm.select-ok": (85, 11, ""),
    "tx.select": (90, 10, ""),
    "tx.select-ok": (90, 11, ""),
    "tx.commit": (90, 20, ""),
    "tx.commit-ok": (90, 21, ""),
    "tx.rollback": (90, 30, ""),
    "tx.rollback-ok": (90, 31, ""),
}
_IDS = struct.Struct(">HH")
_NAMES = {(class_id, method_id): name for name, (class_id, method_id, _) in _TABLE.items()}
FIELDS = {name: [field.split(":") for field in row[2].split()] for name, row in _TABLE.items()}
_WIDTHS = {"u8": 1, "u16": 2, "u32": 4, "u64": 8}


class Method(NamedTuple):
    name: str
    fields: dict[str, Any]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._bits = self._bits_used = 0

    @property
    def finished(self) -> bool:
        return self._at == len(self._data)

    def read(self, kind: str) -> Any:
        if kind == "bit":
            # Neighbouring bits share a byte, and no method has more than eight.
            if not self._bits_used:
                self._bits = self._integer(1)
            self._bits_used += 1
            return bool(self._bits >> (self._bits_used - 1) & 1)
        self._bits_used = 0
        if kind in _WIDTHS:
            return self._integer(_WIDTHS[kind])
        start = self._at
        value = self._take(self._integer(4 if kind in ("blob", "table") else 1))
        match kind:
            case "table":
                return decode_table(value)
            case "str":
                return value.decode()
            case "name":
                return value.translate(None, b"\r\n").decode()
            case "route":
                self._take(self._integer(1))
                return self._data[start : self._at]
        return value

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width))

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at = self._at + size
        if self._at > len(self._data):
            raise ValueError("it ends early")
        return self._data[start : self._at]


def decode_method(payload: bytes) -> Method:
    """Raises AmqpError unless the payload is exactly one known method."""
    if len(payload) < _IDS.size:
        raise AmqpError(Reply.FRAME_ERROR, "a method frame is too short to name a method")
    class_id, method_id = _IDS.unpack_from(payload)
    name = _NAMES.get((class_id, method_id))
    if name is None:
        raise AmqpError(Reply.COMMAND_INVALID, f"unknown method {method_id} of class {class_id}")
    reader = _Reader(payload[_IDS.size :])
    try:
        fields = {field: reader.read(kind) for field, kind in FIELDS[name]}
    except UnicodeDecodeError:
        raise AmqpError(Reply.SYNTAX_ERROR, f"a string in '{name}' is not UTF-8") from None
    except ValueError as error:
        raise AmqpError(Reply.FRAME_ERROR, f"cannot decode '{name}': {error}") from None
    if not reader.finished:
        raise AmqpError(Reply.FRAME_ERROR, f"cannot decode '{name}': bytes follow its last field")
    fields.pop("_", None)
    return Method(name, fields)


def encode_method(channel: int, name: str, /, **fields: Any) -> bytes:
    """A whole frame. Fields left out are zero or empty."""
    payload = bytearray(_IDS.pack(*_TABLE[name][:2]))
    bits_used = 0
    for field, kind in FIELDS[name]:
        value = fields.get(field)
        if kind == "bit":
            if not bits_used:
                payload.append(0)
            payload[-1] |= bool(value) << bits_used
            bits_used += 1
        else:
            payload += _encode_field(kind, value)
            bits_used = 0
    return encode_frame(METHOD, channel, bytes(payload))


def encode_close(channel: int, error: AmqpError, cause: str | None) -> bytes:
    """Close a channel, or with channel 0 the connection, naming the method that caused it."""
    class_id, method_id = _TABLE[cause][:2] if cause in _TABLE else (0, 0)
    return encode_method(
        channel,
        "channel.close" if channel else "connection.close",
        code=error.reply,
        text=error.text,
        class_id=class_id,
        method_id=method_id,
    )


def _encode_field(kind: str, value: Any) -> bytes:
    if kind in _WIDTHS:
        return int(value or 0).to_bytes(_WIDTHS[kind])
    if kind == "table":
        value = encode_table(value or {})
    data: bytes = value.encode() if isinstance(value, str) else value or b""
    if kind == "route":
        return data
    return len(data).to_bytes(4 if kind in ("blob", "table") else 1) + data
