"""AMQP tables in a definitions file, so that what is read is what was written.

`arguments` has what RabbitMQ takes, and `broker_arguments` the rest. Where JSON has no type for a
value, as for bytes, a time or a NaN, those hold a likeness, and `broker_exact_arguments` holds the
value itself, as an AMQP table in base64.
"""

from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from typing import Any

from broker.catalog.names import plain
from broker.protocol.errors import PreconditionFailed
from broker.protocol.tables import decode_table, encode_table


def argument_fields(arguments: Mapping[str, Any], refused: Collection[str] = ()) -> dict[str, Any]:
    shown = plain(dict(arguments))
    ours = {key: value for key, value in shown.items() if key in refused or _has_null(value)}
    fields: dict[str, Any] = {"arguments": {key: shown[key] for key in shown if key not in ours}}
    if ours:
        fields["broker_arguments"] = ours
    inexact = {
        plain(key)
        for key, value in arguments.items()
        if encode_table({key: value}) != encode_table(plain({key: value}))
    }
    if exact := {key: value for key, value in arguments.items() if plain(key) in inexact}:
        fields["broker_exact_arguments"] = b64encode(encode_table(exact)).decode()
    return fields


def with_exact_values(shown: Mapping[str, Any], encoded: str) -> dict[str, Any]:
    """A likeness that somebody has since changed or removed stays so."""
    try:
        exact = decode_table(b64decode(encoded, validate=True))
    except ValueError:
        raise PreconditionFailed("'broker_exact_arguments' is not a table in base64") from None
    intact = {key for key, value in plain(exact).items() if key in shown and shown[key] == value}
    others = {key: value for key, value in shown.items() if key not in intact}
    return others | {key: value for key, value in exact.items() if plain(key) in intact}


def _has_null(value: object) -> bool:
    """RabbitMQ refuses a file with one."""
    if isinstance(value, dict | list):
        return any(map(_has_null, value.values() if isinstance(value, dict) else value))
    return value is None
