"""The native client protocol's frames and limits. docs/protocol.md is the specification."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from broker.protocol.checks import Unsigned, checked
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


class Shape:
    """The fields that follow a frame's kind, and their types. Later versions may append more."""

    def __init__(self, *, appended: Sequence[str] = (), **fields: Any) -> None:
        """Those that were `appended` are integers, and 0 if an earlier release leaves them out."""
        self.fields = fields | dict.fromkeys(appended, Unsigned)
        self.needed = len(fields)
        optional = [(name, Unsigned, 0) for name in appended]
        layout: list[Any] = [("kind", str), *fields.items(), *optional]
        self.record = msgspec.defstruct("Frame", layout, array_like=True)


CLIENT_FRAMES: Mapping[str, Shape] = {
    "hello": Shape(options=dict),
    "heartbeat": Shape(),
    # `check_messages` walks the messages, so they are not walked here too.
    "publish": Shape(first=Unsigned, lowest_unresolved=Unsigned, mandatory=bool, messages=Any),
    "settle": Shape(subscription=Unsigned, settlement=Unsigned, ranges=tuple),
    "postpone": Shape(subscription=Unsigned, delay_ms=Unsigned, ranges=tuple),
    "retry": Shape(subscription=Unsigned, ranges=tuple),
    "prefetch": Shape(subscription=Unsigned, count=Unsigned),
    "acknowledge": Shape(queue_id=Unsigned, ranges=tuple, appended=["incarnation"]),
    "call": Shape(request=Unsigned, operation=str, arguments=dict),
    "consume": Shape(request=Unsigned, subscription=Unsigned, queue=str, options=dict),
    "get": Shape(request=Unsigned, subscription=Unsigned, queue=str),
    "cancel": Shape(request=Unsigned, subscription=Unsigned),
    "flush": Shape(request=Unsigned, queue_id=Unsigned),
    "goodbye": Shape(),
}
SERVER_FRAMES: Mapping[str, Shape] = {
    "welcome": Shape(options=dict),
    "heartbeat": Shape(ready=bool),
    "reply": Shape(request=Unsigned, value=Any),
    "error": Shape(request=Unsigned, code=str, text=str),
    "resolved": Shape(ranges=tuple, outcome=Unsigned, reason=str),
    "deliver": Shape(
        subscription=Unsigned,
        queue_id=Unsigned,
        first=Unsigned,
        redelivered=bool,
        messages=tuple,
        appended=["incarnation"],
    ),
    "cancelled": Shape(subscription=Unsigned, code=str, text=str),
    "blocked": Shape(reason=str),  # Empty once the alarm is over.
    "closing": Shape(code=str, text=str),
}

# The reason given for a mandatory message that no queue would take.
UNROUTABLE = "unroutable"


def kind_of(frame: object) -> str:
    if type(frame) is not tuple or not frame or type(frame[0]) is not str:
        raise ProtocolError("a frame must be an array that starts with its kind")
    return frame[0]


def fields_of(frame: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """The fields that this version knows, checked against their types."""
    try:
        return msgspec.structs.astuple(msgspec.convert(frame, shape.record))[1:]
    except msgspec.ValidationError:
        # Only a bad frame pays for finding which field is at fault.
        for value, (name, wanted) in zip(frame[1:], shape.fields.items(), strict=False):
            checked(value, wanted, f"the field {name} of a {frame[0]} frame", ProtocolError)
    raise ProtocolError(f"a {frame[0]} frame needs {shape.needed} fields after its kind")


def option(options: Mapping[str, Any], key: str, wanted: type, default: object = None) -> Any:
    """One checked value of a map. It is required unless it has a default."""
    value = options.get(key, default)
    return checked(value, Unsigned if wanted is int else wanted, key, ProtocolError)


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
