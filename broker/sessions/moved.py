"""Takes in a message from another broker's queue, as it was there.

It is published to its queue through the default exchange, with its old route in a header. It was
routed, checked and delayed once already, so `CC`, `user_id` and `x-delay` are only kept. That would
let anyone forge them, and its history too, so it takes the administrator tag.
"""

from contextlib import suppress
from functools import lru_cache

from broker.protocol.message import MOVED_ROUTE, Message, decode_route, encode_route
from broker.protocol.properties import Traits, inspect_properties, join_properties, split_properties
from broker.protocol.tables import decode_value, encode_table, join_table, split_table
from broker.queues.deaths import OWN_HISTORY, header_keys
from broker.queues.marks import DELAY, Headers, Mark, marks_of
from broker.queues.replicated.outbox import REDRIVE

MOVED_HEADER = MOVED_ROUTE.encode()


def as_it_was(properties: bytes, traits: Traits, given: Headers) -> tuple[bytes, bytes, Mark]:
    """Its route, its properties and its mark. Raises ValueError."""
    headers = dict(given)
    route = _checked_route(headers.pop(MOVED_HEADER)[5:])  # After the field's tag and length.
    own = OWN_HISTORY.encode()
    if (last_queue := _last_death_queue(headers)) is None:
        headers.pop(own, None)
    elif own not in headers:
        headers |= split_table(encode_table({OWN_HISTORY: last_queue}))
    fields = split_properties(properties) | {"headers": join_table(headers) or None}
    return route, join_properties(fields), {**_mark_of(traits, headers), "moved": 1}


def mark_of_stored(message: Message, death: tuple[str, int] | None) -> Mark:
    """For a message from a backup, whose delay is known apart. Raises ValueError."""
    traits = inspect_properties(message[1])
    headers = split_table(traits.headers)
    _checked_route(message[0])
    needs_history = OWN_HISTORY.encode() in headers or (death is not None and death[0] == REDRIVE)
    if needs_history and (
        _last_death_queue(headers) is None or OWN_HISTORY.encode() not in headers
    ):
        raise ValueError("a dead letter's history is not whole")
    return _mark_of(traits, headers)


def _mark_of(traits: Traits, headers: dict[bytes, bytes]) -> Mark:
    """Without a delay, which it takes out of `headers`."""
    for name in b"CC", b"BCC":
        header_keys(headers, name)  # Checked now, since they are read again if it dies.
    headers.pop(DELAY, None)
    return marks_of(traits, headers)


@lru_cache(64)
def _checked_route(route: bytes) -> bytes:
    if not route or encode_route(*decode_route(route)) != route:
        raise ValueError("its old exchange and routing key cannot be read")
    return route


def _last_death_queue(headers: Headers) -> str | None:
    """None unless it has a history that a redrive and a further death can rely on."""
    with suppress(KeyError, IndexError, ValueError, TypeError, AttributeError):
        history = decode_value(headers[b"x-death"])
        for death in history:
            keys = death["routing-keys"]
            encode_route(death["exchange"], keys[0] if isinstance(keys[0], str) else "")
            is_whole = (
                isinstance(keys, list) and isinstance(keys[0], str | bytes) and len(keys[0]) < 256
            )
            kinds = [type(death[field]) for field in ("count", "queue", "reason")]
            if not is_whole or kinds != [int, str, str]:
                return None
        return str(history[0]["queue"])
    return None
