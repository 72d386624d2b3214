"""A native connection's publishes: numbering, credit and outcomes."""

from collections.abc import Callable

from broker.listeners.native.socket_io import NativeSocket
from broker.protocol.errors import BrokerError, ProtocolError
from broker.protocol.message import Message, Outcome
from broker.protocol.native import NUMBER_LIMIT, UNROUTABLE, check_messages
from broker.ranges import Ranges
from broker.sessions.channel import Channel
from broker.sessions.inflow import ITEM_BYTES
from broker.sessions.messaging import Messaging
from broker.sessions.publisher import URGENT_CONFIRMS
from broker.sessions.session import Session

# A client may send another frame while its unresolved bytes are below the credit, so a message of
# any legal size always fits.
CREDIT_BYTES = 8 * 1024 * 1024
CREDIT_MESSAGES = 65536


class Publishing:
    """Raises Unavailable if the node is out of service."""

    def __init__(
        self,
        messaging: Messaging,
        session: Session,
        socket: NativeSocket,
        on_resolved: Callable[[], None],
        *,
        epoch: int,
        resent_below: int,
    ) -> None:
        self._socket = socket
        self._on_resolved = on_resolved
        self._resent_below = resent_below
        self._next_number = 1
        self._unresolved = 0
        self._returned = Ranges()
        self.channel = Channel(
            messaging,
            session,
            self,
            producer=session.client_id,
            epoch=epoch,
            resent_below=resent_below,
        )

    @property
    def pending_bytes(self) -> int:
        return self.channel.unresolved_bytes + self._unresolved * ITEM_BYTES

    def publish(
        self, first: int, lowest_unresolved: int, mandatory: bool, messages: object
    ) -> None:
        if not self._next_number <= first < NUMBER_LIMIT:
            raise ProtocolError(f"publish numbers must rise: the next is {self._next_number}")
        if not 1 <= lowest_unresolved <= first:
            raise ProtocolError("the lowest unresolved number must be from 1 to the frame's first")
        if type(messages) is not tuple or not messages:
            raise ProtocolError("a publish frame needs an array of at least one message")
        # Twice the credit, because the channel counts properties after it has rewritten them.
        if (
            self._unresolved + len(messages) > CREDIT_MESSAGES
            or self.channel.unresolved_bytes >= 2 * CREDIT_BYTES
        ):
            raise ProtocolError(
                f"publishes exceed the credit of {CREDIT_MESSAGES} messages or {CREDIT_BYTES} bytes"
            )
        check_messages(messages)
        self._next_number = first + len(messages)
        self._unresolved += len(messages)
        self.channel.publish(
            first, list(messages), mandatory=mandatory, lowest_unresolved=lowest_unresolved
        )

    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        if self._returned:
            returned = numbers & self._returned
            self._returned -= returned
            self._refuse(returned, UNROUTABLE)
            numbers = numbers - returned
        self._report(numbers, outcome, reason)

    def on_returned(self, number: int, message: Message) -> None:
        self._returned.add(number, number + 1)

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None:
        self._refuse(numbers, str(error))

    def _refuse(self, numbers: Ranges, reason: str) -> None:
        # What is turned away now may have been accepted on an earlier connection.
        resent = numbers.between(0, self._resent_below)
        self._report(resent, Outcome.UNKNOWN, reason)
        self._report(numbers - resent, Outcome.REFUSED, reason)

    def _report(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        if numbers:
            self._unresolved -= len(numbers)
            self._socket.send("resolved", numbers.bounds, outcome, reason)
            if len(numbers) >= URGENT_CONFIRMS:
                self._socket.flush()
            self._on_resolved()
