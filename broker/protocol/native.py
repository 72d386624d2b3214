"""The native client protocol's frames and limits. docs/protocol.md is the specification."""

from collections.abc import Mapping
from typing import Any

from broker.protocol.errors import ProtocolError
from broker.ranges import Ranges

HEARTBEAT_S = 1.0
LOGIN_FRAME_BYTES_MAX = 16 * 1024
# A frame may be this much larger than the largest body.
FRAME_OVERHEAD_BYTES = 1024 * 1024
CLIENT_ID_BYTES = 16
PREFETCH_MAX = 65535
NUMBER_LIMIT = 2**62
RANGE_MEMBERS_MAX = 2**32

# The types of the fields that follow each kind. Later versions may append more.
Shapes = Mapping[str, tuple[type, ...]]
CLIENT_FRAMES: Shapes = {
    "hello": (dict,),
    "heartbeat": (),
    "publish": (int, int, bool, tuple),  # first, lowest unresolved, mandatory, messages
    "settle": (int, int, tuple),  # subscription, settlement, ranges
    "postpone": (int, int, tuple),  # subscription, delay in ms, ranges
    "acknowledge": (int, tuple),  # queue id, ranges
    "call": (int, str, dict),  # request, operation, arguments
    "consume": (int, int, str, dict),  # request, subscription, queue, options
    "get": (int, int, str),  # request, subscription, queue
    "cancel": (int, int),  # request, subscription
    "flush": (int, int),  # request, queue id
    "goodbye": (),
}
SERVER_FRAMES: Shapes = {
    "welcome": (dict,),
    "heartbeat": (bool,),  # ready
    "reply": (int, object),  # request, value
    "error": (int, str, str),  # request, code, text
    "resolved": (tuple, int, str),  # ranges, outcome, reason
    "deliver": (int, int, int, bool, tuple),  # subscription, queue id, first, redelivered, messages
    "cancelled": (int, str, str),  # subscription, code, text
    "blocked": (str,),  # reason, empty once the alarm is over
    "closing": (str, str),  # code, text
}

# The reason given for a mandatory message that no queue would take.
UNROUTABLE = "unroutable"


def kind_of(frame: object) -> str:
    if type(frame) is not tuple or not frame or type(frame[0]) is not str:
        raise ProtocolError("a frame must be an array that starts with its kind")
    return frame[0]


def fields_of(frame: tuple[Any, ...], shape: tuple[type, ...]) -> tuple[Any, ...]:
    """The fields that this version knows, checked against their types."""
    fields = frame[1 : 1 + len(shape)]
    if len(fields) < len(shape):
        raise ProtocolError(f"a {frame[0]} frame needs {len(shape)} fields after its kind")
    for place, (value, wanted) in enumerate(zip(fields, shape, strict=True), 1):
        if wanted is not object and not _is_a(value, wanted):
            raise ProtocolError(f"field {place} of a {frame[0]} frame must be {_NAMES[wanted]}")
    return fields


def option(options: Mapping[str, Any], key: str, wanted: type, default: object = None) -> Any:
    """One checked value of a map. It is required unless it has a default."""
    value = options.get(key, default)
    if not _is_a(value, wanted):
        raise ProtocolError(f"{key} must be {_NAMES[wanted]}")
    return value


def ranges_of(bounds: tuple[Any, ...]) -> Ranges:
    try:
        ranges = Ranges.checked(bounds)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if sum(bounds[1::2]) - sum(bounds[::2]) > RANGE_MEMBERS_MAX:
        raise ProtocolError(f"ranges may hold at most {RANGE_MEMBERS_MAX} numbers")
    return ranges


def check_messages(messages: tuple[Any, ...]) -> None:
    """Check the form of each message and its route. The channel judges the properties."""
    checked_route = None
    for message in messages:
        if type(message) is not tuple or len(message) != 3:
            raise ProtocolError("a message must be an array of route, properties and body")
        route, properties, body = message
        if not (type(route) is type(properties) is type(body) is bytes):
            raise ProtocolError("a message's route, properties and body must be binary")
        if route != checked_route:
            key_at = route[0] + 1 if route else 0
            if key_at >= len(route) or key_at + 1 + route[key_at] != len(route):
                raise ProtocolError("a route must be two short strings: exchange and routing key")
            checked_route = route


def _is_a(value: Any, wanted: type) -> bool:
    return type(value) is wanted and not (type(value) is int and value < 0)


_NAMES: Mapping[type, str] = {
    int: "an unsigned integer",
    bool: "a boolean",
    str: "a string",
    bytes: "binary",
    tuple: "an array",
    dict: "a map",
}
