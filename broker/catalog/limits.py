"""The limits that a vhost or a user can have, under RabbitMQ's names.

A negative value is no limit. It is kept even so, since tools compare what they read with what
they set.
"""

from collections.abc import Mapping
from typing import Literal

from broker.catalog.names import quoted
from broker.protocol.checks import INTEGER_MAX
from broker.protocol.errors import PreconditionFailed

Holder = Literal["vhost", "user"]
Limits = dict[str, int]

CONNECTIONS = "max-connections"
CHANNELS = "max-channels"
QUEUES = "max-queues"
_NAMES: Mapping[Holder, tuple[str, ...]] = {
    "vhost": (CONNECTIONS, QUEUES),
    "user": (CONNECTIONS, CHANNELS),
}


def checked_limit(holder: Holder, name: str, value: object) -> int:
    if name not in _NAMES[holder]:
        known = " and ".join(_NAMES[holder])
        raise PreconditionFailed(f"a {holder} has no limit {quoted(name)}, only {known}")
    if type(value) is not int or abs(value) > INTEGER_MAX:
        raise PreconditionFailed(f"the limit {name} must be a whole number")
    return value


def in_force(limits: Mapping[str, int], name: str) -> int | None:
    value = limits.get(name, -1)
    return None if value < 0 else value
