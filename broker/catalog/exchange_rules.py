"""What makes an exchange or a binding valid, and when a redeclaration agrees."""

from collections.abc import Mapping
from typing import Any

from broker.catalog import names
from broker.catalog.definitions import Binding, Exchange
from broker.catalog.matchers import (
    CONSISTENT_HASH,
    DELAYED,
    EXCHANGE_TYPES,
    HASHED_PROPERTIES,
    MATCHERS,
)
from broker.catalog.options import Check, one_of, short_string
from broker.protocol.errors import AccessRefused, PreconditionFailed
from broker.protocol.tables import encode_table

BUILT_IN_EXCHANGES = tuple(
    Exchange(name, type, durable=True, auto_delete=False, internal=internal, arguments={})
    for name, type, internal in (
        ("", "direct", False),
        ("amq.direct", "direct", False),
        ("amq.fanout", "fanout", False),
        ("amq.topic", "topic", False),
        ("amq.headers", "headers", False),
        ("amq.match", "headers", False),
        ("amq.rabbitmq.trace", "topic", True),
    )
)


def exchange_name(name: str) -> str:
    """The name of an exchange that a client wants to declare, delete or bind."""
    name = names.without_line_breaks(name)
    if not name:
        raise AccessRefused("operation not permitted on the default exchange")
    names.check_name("exchange", name)
    return name


def new_exchange(
    vhost: str,
    name: str,
    *,
    type: str = "direct",
    durable: bool = True,
    auto_delete: bool = False,
    internal: bool = False,
    arguments: Mapping[str, Any] | None = None,
) -> Exchange:
    name = exchange_name(name)
    if type not in EXCHANGE_TYPES:
        raise PreconditionFailed(f"unknown exchange type {names.quoted(type)}")
    arguments = names.checked_table(arguments)
    subject = names.describe("exchange", name, vhost)
    for key, check in _checks(type, arguments).items():
        if (key in arguments or key == "x-delayed-type") and (wanted := check(arguments.get(key))):
            raise PreconditionFailed(f"invalid arg '{key}' for {subject}: expected {wanted}")
    return Exchange(name, type, durable, auto_delete, internal, arguments)


def _checks(type: str, arguments: Mapping[str, Any]) -> dict[str, Check]:
    """For the arguments that mean something to this type. Any other is only kept."""
    checks: dict[str, Check] = {"alternate-exchange": short_string}
    if type == DELAYED:
        checks["x-delayed-type"] = one_of(*MATCHERS, CONSISTENT_HASH)
        type = arguments.get("x-delayed-type", "")
    if type == CONSISTENT_HASH:
        checks["hash-header"] = short_string
        checks["hash-property"] = one_of(*HASHED_PROPERTIES)
        if "hash-header" in arguments:
            checks["hash-property"] = lambda _: "none beside hash-header"
    return checks


def check_equivalent_exchange(vhost: str, existing: Exchange, wanted: Exchange) -> None:
    subject = names.describe("exchange", existing.name, vhost)
    for field in ("type", "durable", "auto_delete", "internal"):
        names.check_same(subject, field, getattr(wanted, field), getattr(existing, field))
    for key in _checks(existing.type, existing.arguments):
        names.check_same(subject, key, wanted.arguments.get(key), existing.arguments.get(key))


def check_deletable(vhost: str, name: str) -> None:
    if name.startswith(names.RESERVED_PREFIX):
        subject = names.describe("exchange", name, vhost)
        raise AccessRefused(f"deletion of system {subject} not allowed")


def new_binding(
    source: str,
    destination: str,
    destination_type: str = "queue",
    routing_key: str = "",
    arguments: Mapping[str, Any] | None = None,
) -> Binding:
    source = exchange_name(source)
    if destination_type == "exchange":
        destination = exchange_name(destination)
    elif destination_type == "queue":
        destination = names.without_line_breaks(destination)
        names.check_name("queue", destination)
    else:
        raise PreconditionFailed(
            f"a destination is a queue or an exchange, not {names.quoted(destination_type)}"
        )
    try:
        key = routing_key.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise PreconditionFailed("the routing key is not valid text") from None
    if len(key) > names.NAME_BYTES_MAX:
        raise PreconditionFailed(f"a routing key is at most {names.NAME_BYTES_MAX} bytes")
    table = encode_table(dict(sorted(names.checked_table(arguments).items())))
    return Binding(source, destination_type, destination, key, table)
