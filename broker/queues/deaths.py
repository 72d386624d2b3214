"""Rewrites a dead-lettered message, and keeps its history in `x-death` as RabbitMQ does."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from typing import Any

from broker.protocol.message import Message, decode_route, encode_route
from broker.protocol.properties import (
    inspect_properties,
    join_properties,
    split_properties,
)
from broker.protocol.tables import decode_value, encode_table, join_table, split_table
from broker.queues.settings import QueueSettings

# Only a history that the broker wrote has this header: a publish strips it. So one that a client
# copied into a new message is started afresh, and cannot pass for a cycle.
OWN_HISTORY = "x-last-death-queue"
HISTORY_SUMMARY = [
    f"x-{which}-death-{fact}"
    for which in ("first", "last")
    for fact in ("queue", "reason", "exchange")
]
HEADER_KEYS_MAX = 1000
_OWN_HISTORY = OWN_HISTORY.encode()
# Messages that die together differ in their own headers, and nearly always agree in their history.
_REMEMBERED = 16

Death = dict[str, Any]
Headers = dict[bytes, bytes]  # As `split_table` gives them.


def headers_of(message: Message) -> Headers:
    """Empty unless some of them bear on its death, which spares most messages the reading."""
    return _read(inspect_properties(message[1]).headers)


def _read(table: bytes) -> Headers:
    return split_table(table) if b"-death" in table or b"CC" in table else {}


def header_keys(headers: Headers, name: bytes) -> list[str]:
    """The routing keys in a CC or BCC header. Raises ValueError unless it is a list."""
    keys = decode_value(headers[name]) if name in headers else []
    if not isinstance(keys, list):
        raise ValueError(f"the {name.decode()} header must be an array of strings")
    if len(keys) > HEADER_KEYS_MAX:
        raise ValueError(f"the {name.decode()} header has over {HEADER_KEYS_MAX} keys")
    return _as_keys(keys)


def _as_keys(values: list[Any]) -> list[str]:
    """A key that is not UTF-8 comes out of a table as bytes. `decode_route` gives it surrogates."""
    keys = (value for value in values if isinstance(value, str | bytes))
    return [key if isinstance(key, str) else key.decode(errors="surrogateescape") for key in keys]


def history_of(headers: Headers) -> Sequence[Death]:
    """Its `x-death` entries, the newest first, if the broker wrote them. Do not change them."""
    return _decode_history(headers[b"x-death"]) if _OWN_HISTORY in headers else ()


@lru_cache(_REMEMBERED)
def _decode_history(field: bytes) -> Sequence[Death]:
    return [each | {"routing-keys": _as_keys(each["routing-keys"])} for each in decode_value(field)]


def as_published(message: Message, death: Death) -> Message:
    """With the exchange and routing key that it had before that death. It keeps its history."""
    return encode_route(death["exchange"], death["routing-keys"][0]), message[1], message[2]


def dead_letter_keys(route: bytes, headers: Headers, settings: QueueSettings) -> list[str]:
    if settings.dead_letter_routing_key is not None:
        return [settings.dead_letter_routing_key]
    return [decode_route(route)[1], *header_keys(headers, b"CC"), *header_keys(headers, b"BCC")]


def left_unaided(headers: Headers, queue: str, reason: str) -> list[str]:
    """The queues that it has left since a consumer last rejected it. Going back is a cycle."""
    if reason == "rejected":
        return []
    since = takewhile(lambda death: death["reason"] != "rejected", history_of(headers))
    return [queue, *(death["queue"] for death in since)]


def dead_letter(
    message: Message, queue: str, reason: str, time_ms: int, settings: QueueSettings
) -> Message:
    route, properties, body = message
    fields = split_properties(properties)
    table = fields.get("headers", b"")
    expiration = fields.pop("expiration", None)
    headers = _read(table)
    new_key = settings.dead_letter_routing_key
    past = headers[b"x-death"] if _OWN_HISTORY in headers else None
    added = _record(route, headers.get(b"CC"), expiration, past, queue, reason, time_ms // 1000)
    if headers:
        for name in () if new_key is None else (b"CC", b"BCC"):
            headers.pop(name, None)
        fields["headers"] = join_table(headers | split_table(added))
    else:
        fields["headers"] = table + added
    key = decode_route(route)[1] if new_key is None else new_key
    return encode_route(settings.dead_letter_exchange or "", key), join_properties(fields), body


@lru_cache(_REMEMBERED)
def _record(
    route: bytes,
    cc: bytes | None,
    expiration: bytes | None,
    past: bytes | None,
    queue: str,
    reason: str,
    time_s: int,
) -> bytes:
    """The headers that tell of one more death, as a table. `cc` and `past` are header fields."""
    exchange, routing_key = decode_route(route)
    death: Death = {
        "count": 1,
        "exchange": exchange,
        "queue": queue,
        "reason": reason,
        "routing-keys": [routing_key, *(_as_keys(decode_value(cc)) if cc else ())],
        "time": datetime.fromtimestamp(time_s, UTC),
    }
    if expiration is not None:
        death["original-expiration"] = expiration.decode()
    others = []
    for earlier in _decode_history(past) if past else ():
        if (earlier["queue"], earlier["reason"]) == (queue, reason):
            death = earlier | {"count": earlier["count"] + 1}
        else:
            others.append(earlier)
    changes: dict[str, Any] = {"x-death": [death, *others]}
    for which in ("last",) if past else ("first", "last"):
        changes[f"x-{which}-death-queue"] = queue
        changes[f"x-{which}-death-reason"] = reason
        changes[f"x-{which}-death-exchange"] = exchange
    return encode_table(changes)
