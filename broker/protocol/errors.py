"""The errors that a node reports. Each has a stable code, which is what crosses the wire."""

from typing import ClassVar


class BrokerError(Exception):
    """Something that the broker, or the way to it, refused or could not do."""

    code: ClassVar[str] = "internal_error"


class NotFound(BrokerError):
    """The named object does not exist."""

    code = "not_found"


class AccessRefused(BrokerError):
    """The login is wrong, a permission is missing, or the name is reserved."""

    code = "access_refused"


class ResourceLocked(BrokerError):
    """The queue is exclusive to another connection."""

    code = "resource_locked"


class PreconditionFailed(BrokerError):
    """An argument is invalid, or conflicts with what exists."""

    code = "precondition_failed"


class PropertiesTooLarge(PreconditionFailed):
    """An AMQP consumer's frames are too small for a message, which stays in its queue."""

    code = "properties_too_large"


class NotAllowed(BrokerError):
    """The connection may not do this: an unknown vhost, or a limit reached."""

    code = "not_allowed"


class NodeFull(NotAllowed):
    """The node has as many connections as it may."""


class Unavailable(BrokerError):
    """The nodes that must agree are out of reach. The request may yet have taken effect."""

    code = "unavailable"


class QueueDown(Unavailable):
    """The only node that can serve this queue is down."""

    code = "queue_down"


class ProtocolError(BrokerError):
    """The other side broke the protocol."""

    code = "protocol_error"


_BY_CODE = {
    kind.code: kind
    for kind in (
        NotFound,
        AccessRefused,
        ResourceLocked,
        PreconditionFailed,
        PropertiesTooLarge,
        NotAllowed,
        Unavailable,
        QueueDown,
        ProtocolError,
    )
}


def error_from(code: str, text: str) -> BrokerError:
    """Rebuild an error. A code from a later version becomes a plain BrokerError."""
    return _BY_CODE.get(code, BrokerError)(text)
