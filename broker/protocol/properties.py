"""A message's properties in AMQP's encoding: 16 bits of flags, then each flagged value in order.

Bad input of any kind raises ValueError.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from broker.protocol.tables import decode_table, encode_table, join_table, split_table


@dataclass(slots=True)
class Properties:
    """The basic properties, in their order on the wire. None means absent."""

    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] | None = None
    delivery_mode: int | None = None
    priority: int | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: str | None = None
    message_id: str | None = None
    timestamp: int | None = None  # Seconds since 1970.
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None
    cluster_id: str | None = None


class Traits(NamedTuple):
    """The properties that the broker acts on."""

    persistent: bool
    priority: int | None
    expiration: bytes | None
    user_id: bytes | None
    reply_to: bytes | None
    message_id: bytes | None
    headers: bytes


_FLAGS = {field.name: 0x8000 >> place for place, field in enumerate(fields(Properties))}
_INTEGER_SIZES = {"delivery_mode": 1, "priority": 1, "timestamp": 8}
_UNKNOWN_FLAGS = 0x0003
_MALFORMED = "the message properties do not match their flags"


def encode_properties(properties: Properties) -> bytes:
    parts = {}
    for name in _FLAGS:
        value = getattr(properties, name)
        if value is None:
            continue
        if name == "headers":
            if not isinstance(value, Mapping):
                raise ValueError("the property headers must be a mapping")
            value = encode_table(value)
        elif isinstance(value, str):
            value = value.encode(errors="surrogateescape")
        parts[name] = value
    return join_properties(parts)


def decode_properties(data: bytes) -> Properties:
    """A short string may be any bytes, so it round-trips through surrogates."""
    parts = split_properties(data)
    for name, value in parts.items():
        if name == "headers":
            parts[name] = decode_table(value)
        elif isinstance(value, bytes):
            parts[name] = value.decode(errors="surrogateescape")
    return Properties(**parts)


def split_properties(data: bytes) -> dict[str, Any]:
    """The properties that are present. Strings and the headers table stay as bytes."""
    flags = int.from_bytes(data[:2])
    at = 2
    parts: dict[str, Any] = {}
    for name, flag in _FLAGS.items():
        if not flags & flag:
            continue
        if size := _INTEGER_SIZES.get(name):
            parts[name] = int.from_bytes(data[at : at + size])
            at += size
        else:
            start = at + (4 if name == "headers" else 1)
            at = start + int.from_bytes(data[at:start])
            parts[name] = data[start:at]
    if at != len(data) or flags & _UNKNOWN_FLAGS:
        raise ValueError(_MALFORMED)
    return parts


def join_properties(parts: Mapping[str, Any]) -> bytes:
    """The inverse of split_properties. A value of None is left out."""
    flags = 0
    pieces = []
    for name, flag in _FLAGS.items():
        value = parts.get(name)
        if value is None:
            continue
        flags |= flag
        if size := _INTEGER_SIZES.get(name):
            if not isinstance(value, int) or not 0 <= value < 256**size:
                raise ValueError(f"the property {name} must be an integer, 0 to {256**size - 1}")
            pieces.append(value.to_bytes(size))
        elif name == "headers":
            pieces += [len(value).to_bytes(4), value]
        elif isinstance(value, bytes) and len(value) <= 255:
            pieces += [len(value).to_bytes(1), value]
        else:
            raise ValueError(f"the property {name} must be a string of at most 255 bytes")
    return flags.to_bytes(2) + b"".join(pieces)


def with_headers(
    properties: bytes, changes: Mapping[str, Any], remove: Iterable[str] = ()
) -> bytes:
    """Set and remove some headers. Every other header and property keeps its bytes."""
    parts = split_properties(properties)
    headers = split_table(parts.get("headers", b""))
    for name in remove:
        headers.pop(name.encode(), None)
    headers |= split_table(encode_table(changes))
    if headers or "headers" in parts:
        parts["headers"] = join_table(headers)
    return join_properties(parts)


def has_reply_to(data: bytes) -> bool:
    return bool(data[0] << 8 & _FLAGS["reply_to"])


def inspect_properties(data: bytes) -> Traits:
    """Check the structure and pick out the traits. Unrolled, since every publish comes here."""
    persistent, headers = False, b""
    priority = expiration = user_id = reply_to = message_id = None
    try:
        flags = data[0] << 8 | data[1]
        at = 2
        if flags & 0x8000:  # content_type
            at += 1 + data[at]
        if flags & 0x4000:  # content_encoding
            at += 1 + data[at]
        if flags & 0x2000:
            start = at + 4
            at = start + int.from_bytes(data[at:start])
            headers = data[start:at]
        if flags & 0x1000:
            persistent = data[at] == 2
            at += 1
        if flags & 0x0800:
            priority = data[at]
            at += 1
        if flags & 0x07FC:
            if flags & 0x0400:  # correlation_id
                at += 1 + data[at]
            if flags & 0x0200:
                reply_to = data[at + 1 : (at := at + 1 + data[at])]
            if flags & 0x0100:
                expiration = data[at + 1 : (at := at + 1 + data[at])]
            if flags & 0x0080:
                message_id = data[at + 1 : (at := at + 1 + data[at])]
            if flags & 0x0040:  # timestamp
                at += 8
            if flags & 0x0020:  # type
                at += 1 + data[at]
            if flags & 0x0010:
                user_id = data[at + 1 : (at := at + 1 + data[at])]
            if flags & 0x0008:  # app_id
                at += 1 + data[at]
            if flags & 0x0004:  # cluster_id
                at += 1 + data[at]
    except IndexError:
        raise ValueError(_MALFORMED) from None
    if at != len(data) or flags & _UNKNOWN_FLAGS:
        raise ValueError(_MALFORMED)
    traits = persistent, priority, expiration, user_id, reply_to, message_id, headers
    return tuple.__new__(Traits, traits)  # Its constructor would double the cost of all this.
