"""AMQP field tables, with the type tags that RabbitMQ and its clients use.

A table here is its content, without the four-byte length that precedes it on the wire. Decoding
gives plain values and so forgets integer widths; an edit that must keep them splits the table,
which leaves each value as the bytes that arrived. Bad input of any kind raises ValueError.
"""

import struct
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

NESTING_MAX = 32

_LENGTH = struct.Struct(">I")
_SIZED = struct.Struct(">BI")  # A tag and a length.
_STRING = ord("S")
_DECIMAL = struct.Struct(">Bi")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
_NUMBERS = {
    ord(tag): struct.Struct(">" + layout)
    for tag, layout in zip("tbBsuIilLfdT", "?bBhHiIqqfdQ", strict=True)
}
_FIXED_SIZES = {tag: number.size for tag, number in _NUMBERS.items()} | {
    ord("D"): _DECIMAL.size,
    ord("V"): 0,
}


def decode_table(data: bytes) -> dict[str, Any]:
    return _decode_table(data, 0, len(data), 1)


def encode_table(table: Mapping[str, Any]) -> bytes:
    """Integers take 64 bits, and a time with no zone is UTC."""
    return _encode_table(table, 1)


def decode_value(field: bytes) -> Any:
    """Decode a tag and its value. A long string that is not UTF-8 comes back as bytes."""
    if _field_end(field, 0, len(field)) != len(field):
        raise ValueError("a field has bytes after its value")
    return _decode_field(field, 0, len(field), 1)


def split_table(data: bytes) -> dict[bytes, bytes]:
    """Each name with its tag and value untouched. Nested values are not looked into."""
    fields = {}
    at = 0
    end = len(data)
    last_sized = end - _SIZED.size
    read_sized = _SIZED.unpack_from
    while at < end:
        start = at + 1 + data[at]
        tag, size = read_sized(data, start) if start <= last_sized else (0, 0)
        # Most are strings, and every publish comes here.
        if tag != _STRING or (stop := start + 5 + size) > end:
            stop = _field_end(data, start, end)
        fields[data[at + 1 : start]] = data[start:stop]
        at = stop
    return fields


def join_table(fields: Mapping[bytes, bytes]) -> bytes:
    return b"".join([_name(name) + field for name, field in fields.items()])


def _field_end(data: bytes, at: int, end: int) -> int:
    if at >= end:
        raise ValueError("a field table is cut short")
    tag = data[at]
    size = _FIXED_SIZES.get(tag)
    if size is None:
        if tag not in b"SxAF":
            raise ValueError(f"a field table has the unknown type tag 0x{tag:02x}")
        size = _LENGTH.size + int.from_bytes(data[at + 1 : at + 5])
    if at + 1 + size > end:
        raise ValueError("a field table is cut short")
    return at + 1 + size


def _check_depth(depth: int) -> None:
    if depth > NESTING_MAX:
        raise ValueError(f"a field table is nested more than {NESTING_MAX} deep")


def _decode_table(data: bytes, at: int, end: int, depth: int) -> dict[str, Any]:
    _check_depth(depth)
    table = {}
    while at < end:
        start = at + 1 + data[at]
        stop = _field_end(data, start, end)
        name = data[at + 1 : start].decode(errors="surrogateescape")
        table[name] = _decode_field(data, start, stop, depth)
        at = stop
    return table


def _decode_array(data: bytes, at: int, end: int, depth: int) -> list[Any]:
    _check_depth(depth)
    values = []
    while at < end:
        stop = _field_end(data, at, end)
        values.append(_decode_field(data, at, stop, depth))
        at = stop
    return values


def _decode_field(data: bytes, at: int, end: int, depth: int) -> Any:
    match chr(data[at]):
        case "S":
            try:
                return data[at + 5 : end].decode()
            except UnicodeDecodeError:
                return data[at + 5 : end]
        case "x":
            return data[at + 5 : end]
        case "F":
            return _decode_table(data, at + 5, end, depth + 1)
        case "A":
            return _decode_array(data, at + 5, end, depth + 1)
        case "V":
            return None
        case "D":
            scale, digits = _DECIMAL.unpack_from(data, at + 1)
            return Decimal(f"{digits}e-{scale}")
        case "T":
            seconds = int.from_bytes(data[at + 1 : end])
            try:
                return _EPOCH + seconds * _SECOND
            except OverflowError:  # Some clients send milliseconds, which no calendar holds.
                return int.from_bytes(data[at + 1 : end], signed=True)  # As it can be written.
    return _NUMBERS[data[at]].unpack_from(data, at + 1)[0]


def _name(name: bytes) -> bytes:
    if len(name) > 255:
        raise ValueError("a field name is at most 255 bytes")
    return b"%c%b" % (len(name), name)


def _sized(tag: bytes, content: bytes | bytearray) -> bytes:
    return tag + _LENGTH.pack(len(content)) + content


def _encode_table(table: Mapping[Any, Any], depth: int) -> bytes:
    _check_depth(depth)
    pieces = []
    for name, value in table.items():
        if not isinstance(name, str):
            raise ValueError(f"a field name must be a string, not {type(name).__name__}")
        pieces += [_name(name.encode(errors="surrogateescape")), _encode_field(value, depth)]
    return b"".join(pieces)


def _encode_field(value: object, depth: int) -> bytes:
    match value:
        case str():
            return _sized(b"S", value.encode(errors="surrogateescape"))
        case bool():
            return b"t\x01" if value else b"t\x00"
        case int():
            if not -(2**63) <= value < 2**63:
                raise ValueError("an integer in a field table must fit in 64 bits")
            return b"l" + value.to_bytes(8, signed=True)
        case float():
            return b"d" + _NUMBERS[ord("d")].pack(value)
        case bytes() | bytearray():
            return _sized(b"x", value)
        case None:
            return b"V"
        case Mapping():
            return _sized(b"F", _encode_table(value, depth + 1))
        case list() | tuple():
            _check_depth(depth + 1)
            return _sized(b"A", b"".join([_encode_field(item, depth + 1) for item in value]))
        case Decimal():
            return b"D" + _encode_decimal(value)
        case datetime():
            seconds = (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // _SECOND
            if seconds < 0:
                raise ValueError("a time in a field table cannot be before 1970")
            return b"T" + seconds.to_bytes(8)
    raise ValueError(f"a field table cannot hold a value of type {type(value).__name__}")


def _encode_decimal(value: Decimal) -> bytes:
    exponent = value.as_tuple().exponent
    if isinstance(exponent, int) and exponent >= -255 and value.adjusted() < 10:
        scale = max(0, -exponent)
        numerator, denominator = value.as_integer_ratio()
        digits = numerator * 10**scale // denominator
        if -(2**31) <= digits < 2**31:
            return _DECIMAL.pack(scale, digits)
    raise ValueError("the digits of a decimal in a field table must fit in 32 bits")
