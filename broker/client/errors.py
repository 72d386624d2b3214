"""The errors that arise in the client. Those that a node reports are in broker.protocol.errors."""

from collections.abc import Iterable

from broker.protocol.errors import BrokerError, Unavailable


class ConnectionFailed(Unavailable):
    """No node could be reached in time, or the client is closed."""

    code = "connection_failed"


class ConnectionLost(Unavailable):
    """One connection ended, and the client is looking for another."""


class NoReply(BrokerError):
    """A request's deadline passed. Its handler may have run all the same."""

    code = "no_reply"


class HandlerFailed(BrokerError):
    """A request's handler raised. The text is that exception's type and message."""

    code = "handler_failed"


class PublishError(BrokerError):
    """Some messages were not confirmed.

    `positions` are their places in the input, and `unknown` those among them that may have been
    enqueued all the same. Every other position below `taken` was confirmed; the input from
    `taken` on was not read.
    """

    def __init__(
        self,
        text: str,
        *,
        positions: Iterable[int] = (0,),
        unknown: Iterable[int] = (),
        taken: int = 1,
    ) -> None:
        super().__init__(text)
        self.positions = list(positions)
        self.unknown = list(unknown)
        self.taken = taken


class PublishRefused(PublishError):
    """The broker turned the messages away."""

    code = "publish_refused"


class PublishUnknown(PublishError):
    """At least one message may or may not be in its queue."""

    code = "publish_unknown"
