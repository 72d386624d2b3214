"""Checks on the names and tables that clients supply, and how they read in errors and lists."""

import math
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from broker.protocol.errors import AccessRefused, NotFound, PreconditionFailed
from broker.protocol.tables import decode_table, encode_table

NAME_BYTES_MAX = 255
ARGUMENTS_BYTES_MAX = 64 * 1024
RESERVED_PREFIX = "amq."


def without_line_breaks(name: str) -> str:
    """RabbitMQ drops these from queue and exchange names, and clients count on it."""
    return name.replace("\r", "").replace("\n", "")


def check_name(kind: str, name: str) -> None:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise PreconditionFailed(f"the {kind} name is not valid UTF-8") from None
    if not 0 < size <= NAME_BYTES_MAX:
        raise PreconditionFailed(f"the {kind} name must be 1 to {NAME_BYTES_MAX} bytes, not {size}")


def check_unreserved(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        raise AccessRefused(f"{kind} name {quoted(name)} contains reserved prefix 'amq.*'")


def checked_table(table: Mapping[str, Any] | None, what: str = "arguments") -> dict[str, Any]:
    """A copy of the table as every node will read it from the log."""
    try:
        encoded = encode_table(table or {})
    except ValueError as error:
        raise PreconditionFailed(f"invalid {what}: {error}") from None
    if len(encoded) > ARGUMENTS_BYTES_MAX:
        raise PreconditionFailed(
            f"invalid {what}: {len(encoded)} bytes is over the limit of {ARGUMENTS_BYTES_MAX}"
        )
    return decode_table(encoded)


def quoted(value: object) -> str:
    """A client's text on one line of bounded length, its control characters escaped."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:NAME_BYTES_MAX])
    return f"'{shown}...'" if len(text) > NAME_BYTES_MAX else f"'{shown}'"


def describe(kind: str, name: str, vhost: str) -> str:
    return f"{kind} {quoted(name)} in vhost {quoted(vhost)}"


def not_found(kind: str, name: str, vhost: str) -> NotFound:
    return NotFound(f"no {describe(kind, name, vhost)}")


def check_same(subject: str, key: str, received: object, current: object) -> None:
    """Refuse a redeclaration that differs in `key`. None stands for an absent argument."""
    if received != current:
        new, old = ("none" if value is None else quoted(value) for value in (received, current))
        raise PreconditionFailed(
            f"inequivalent arg '{key}' for {subject}: received {new} but current is {old}"
        )


def plain(value: Any) -> Any:
    """A table's value as both msgpack and JSON can carry it, for a listing."""
    match value:
        case dict():
            return {plain(name): plain(item) for name, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case str():
            return value.encode(errors="surrogateescape").decode(errors="replace")
        case bytes():
            return value.decode(errors="replace")
        case float() if not math.isfinite(value):
            return str(value)
        case Decimal():
            return float(value)
        case datetime():
            return int(value.timestamp())
    return value
