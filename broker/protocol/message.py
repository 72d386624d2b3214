"""A message as it travels and is stored, and what can become of it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import msgpack

from broker.protocol.bulk import ends_in_bulk, pack_in_pieces

# (route, properties, body). The first two are in AMQP 0-9-1's encoding, so that they pass from
# publisher to consumer untouched: the route is two short strings, exchange and routing key, and
# the properties are a content header from its flags on.
Message = tuple[bytes, bytes, bytes]

# What fits in one AMQP content header frame, so that any consumer can take any message.
PROPERTIES_BYTES_MAX = (128 << 10) - 20
DURATION_MS_MAX = 315_360_000_000  # Ten years: the longest TTL, delay or window.
# In place of a requeue's delay: wait by the queue's back-off or, if it has none, by these steps.
ANY_BACKOFF = -1
DEFAULT_BACKOFF_MS = (1000, 2000, 4000, 8000, 16_000, 32_000, 60_000)

REPLY_TO = "amq.rabbitmq.reply-to"  # What a client consumes, and names, for direct replies.
# A header that holds the route which a message had in another broker. See sessions/moved.py.
MOVED_ROUTE = "x-moved-route"

# A queue forgets a silent producer, and would then take a resend for a new message. So the time
# that a client goes on resending, plus that of its node, must stay below the first of these.
PRODUCER_IDLE_S = 600.0
CLIENT_RESEND_S_MAX = 300.0
NODE_RESEND_S_MAX = 240.0


class Outcome(IntEnum):
    """How a publish ended."""

    CONFIRMED = 0
    REFUSED = 1
    UNKNOWN = 2


class Settlement(IntEnum):
    """What a consumer does with a delivery."""

    ACK = 0
    REQUEUE = 1  # Costs the message a delivery attempt.
    REJECT = 2  # Dead-letters it, or drops it.
    RELEASE = 3  # Hands it back unseen, at no cost in attempts.


class Delivery(NamedTuple):
    """Messages numbered `first`, `first + 1` and so on in their queue."""

    first: int
    messages: Sequence[Message]
    redelivered: bool


def encode_route(exchange: str, routing_key: str) -> bytes:
    """Raises ValueError if either is over 255 bytes."""
    name = exchange.encode()
    key = routing_key.encode(errors="surrogateescape")
    if len(name) > 255 or len(key) > 255:
        raise ValueError("an exchange name or routing key is at most 255 bytes")
    return b"%c%b%c%b" % (len(name), name, len(key), key)


def decode_route(route: bytes) -> tuple[str, str]:
    """(exchange, routing key). A key may be any bytes, so it round-trips through surrogates."""
    split = route[0] + 1
    return route[1:split].decode(errors="replace"), route[split + 1 :].decode(
        errors="surrogateescape"
    )


def pack_messages(messages: Sequence[Message]) -> bytes:
    """The payload of a log entry."""
    if ends_in_bulk(messages):
        return b"".join(pack_in_pieces(messages))
    payload: bytes = msgpack.packb(messages)
    return payload


def join_payloads(counted: Sequence[tuple[int, bytes]]) -> bytes:
    """One payload with the messages of several, each of which is given with its count."""
    header = msgpack.Packer().pack_array_header
    bare = [payload[len(header(count)) :] for count, payload in counted]
    return b"".join([header(sum(count for count, _ in counted)), *bare])


def unpack_messages(payload: bytes) -> Sequence[Message]:
    messages: Sequence[Message] = msgpack.unpackb(payload, use_list=False)
    return messages
