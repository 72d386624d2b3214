"""Rewrites a dead-lettered message, and keeps its history in `x-death` as RabbitMQ does."""

from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from broker.protocol.message import Message, decode_route, encode_route
from broker.protocol.properties import (
    inspect_properties,
    join_properties,
    split_properties,
    with_headers,
)
from broker.protocol.tables import decode_value, split_table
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

Death = dict[str, Any]
Headers = dict[bytes, bytes]  # As `split_table` gives them.


def headers_of(message: Message) -> Headers:
    return split_table(inspect_properties(message[1]).headers)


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


def history_of(headers: Headers) -> list[Death]:
    """Its `x-death` entries, the newest first, if the broker wrote them."""
    history = decode_value(headers[b"x-death"]) if OWN_HISTORY.encode() in headers else []
    return [death | {"routing-keys": _as_keys(death["routing-keys"])} for death in history]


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
    exchange, routing_key = decode_route(route)
    fields = split_properties(properties)
    headers = split_table(fields.get("headers", b""))
    death: Death = {
        "count": 1,
        "exchange": exchange,
        "queue": queue,
        "reason": reason,
        "routing-keys": [routing_key, *header_keys(headers, b"CC")],
        "time": datetime.fromtimestamp(time_ms // 1000, UTC),
    }
    if (expiration := fields.pop("expiration", None)) is not None:
        death["original-expiration"] = expiration.decode()
    history = history_of(headers)
    for earlier in history:
        if (earlier["queue"], earlier["reason"]) == (queue, reason):
            history.remove(earlier)
            death = earlier | {"count": earlier["count"] + 1}
            break
    changes: dict[str, Any] = {"x-death": [death, *history]}
    for which in ("last",) if history or death["count"] > 1 else ("first", "last"):
        changes[f"x-{which}-death-queue"] = queue
        changes[f"x-{which}-death-reason"] = reason
        changes[f"x-{which}-death-exchange"] = exchange
    other_keys: list[str] = []
    if settings.dead_letter_routing_key is not None:
        routing_key, other_keys = settings.dead_letter_routing_key, ["CC", "BCC"]
    properties = with_headers(join_properties(fields), changes, other_keys)
    return encode_route(settings.dead_letter_exchange or "", routing_key), properties, body
