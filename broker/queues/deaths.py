"""Rewrites a dead-lettered message, and keeps its history in `x-death` as RabbitMQ does."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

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
HEADER_KEYS_MAX = 1000


class DeadLetter(NamedTuple):
    message: Message
    keys: list[str]
    # Queues that it has left since a consumer last rejected it. Going back would be a cycle.
    left_unaided: list[str]


def header_keys(headers: dict[bytes, bytes], name: bytes) -> list[str]:
    """The routing keys in a CC or BCC header. Raises ValueError unless it is a list."""
    keys = decode_value(headers[name]) if name in headers else []
    if not isinstance(keys, list):
        raise ValueError(f"the {name.decode()} header must be an array of strings")
    if len(keys) > HEADER_KEYS_MAX:
        raise ValueError(f"the {name.decode()} header has over {HEADER_KEYS_MAX} keys")
    return [key for key in keys if isinstance(key, str)]


def last_death(message: Message) -> dict[str, Any] | None:
    """Its newest `x-death` entry, if the broker wrote one."""
    headers = split_table(inspect_properties(message[1]).headers)
    return decode_value(headers[b"x-death"])[0] if OWN_HISTORY.encode() in headers else None


def as_published(message: Message, death: dict[str, Any]) -> Message:
    """With the exchange and routing key that it had before that death. It keeps its history."""
    return encode_route(death["exchange"], death["routing-keys"][0]), message[1], message[2]


def dead_letter(
    message: Message, queue: str, reason: str, time_ms: int, settings: QueueSettings
) -> DeadLetter:
    route, properties, body = message
    exchange, routing_key = decode_route(route)
    fields = split_properties(properties)
    headers = split_table(fields.get("headers", b""))
    keys = [routing_key, *header_keys(headers, b"CC")]
    death: dict[str, Any] = {
        "count": 1,
        "exchange": exchange,
        "queue": queue,
        "reason": reason,
        "routing-keys": keys,
        "time": datetime.fromtimestamp(time_ms // 1000, UTC),
    }
    if (expiration := fields.pop("expiration", None)) is not None:
        death["original-expiration"] = expiration.decode()
    history = decode_value(headers[b"x-death"]) if OWN_HISTORY.encode() in headers else []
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
    rerouted = settings.dead_letter_routing_key is not None
    if settings.dead_letter_routing_key is not None:
        keys = [settings.dead_letter_routing_key]
    properties = with_headers(join_properties(fields), changes, ["CC"] if rerouted else [])
    left_unaided = []
    for each in changes["x-death"]:
        if each["reason"] == "rejected":
            break
        left_unaided.append(each["queue"])
    route = encode_route(settings.dead_letter_exchange or "", keys[0])
    return DeadLetter((route, properties, body), keys, left_unaided)
