"""AMQP's reply codes, and which of them each broker error becomes."""

from enum import IntEnum

from broker.protocol import errors


class Reply(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


_REPLIES = {
    errors.AccessRefused.code: Reply.ACCESS_REFUSED,
    errors.NotFound.code: Reply.NOT_FOUND,
    errors.QueueDown.code: Reply.NOT_FOUND,
    errors.ResourceLocked.code: Reply.RESOURCE_LOCKED,
    errors.PreconditionFailed.code: Reply.PRECONDITION_FAILED,
    errors.PropertiesTooLarge.code: Reply.PRECONDITION_FAILED,
    errors.ProtocolError.code: Reply.SYNTAX_ERROR,
    errors.NotAllowed.code: Reply.NOT_ALLOWED,
}


class AmqpError(Exception):
    """A reason to close a channel or a connection."""

    def __init__(self, reply: Reply, detail: str, *, is_outage: bool = False) -> None:
        super().__init__(f"{reply.name} - {detail}")
        self.reply = reply
        self.is_outage = is_outage  # So what the client holds is not to blame.

    @classmethod
    def of(cls, error: Exception) -> "AmqpError":
        if isinstance(error, AmqpError):
            return error
        if isinstance(error, errors.BrokerError):
            reply = _REPLIES.get(error.code, Reply.INTERNAL_ERROR)
            return cls(reply, str(error), is_outage=isinstance(error, errors.Unavailable))
        unexpected = cls(Reply.INTERNAL_ERROR, "see the broker's log")
        unexpected.__cause__ = error
        return unexpected

    @property
    def closes_connection(self) -> bool:
        return not 400 <= self.reply < 500

    @property
    def text(self) -> bytes:
        """Cut to fit a short string, between characters."""
        return str(self).encode(errors="replace")[:255].decode(errors="ignore").encode()
