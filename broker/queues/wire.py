"""What a client's node and a queue's leader say to each other.

Every message is addressed to one reign, and is dropped in any other. After a change of leader or
a broken link the client's node starts again with a `Claim`, and repeats what was unanswered.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from broker.queues.marks import Marks
from broker.ranges import Bounds
from broker.records import Record, parser

BATCH_BYTES_MAX = 1 << 20
# More would save little, and a window that moves as one batch keeps one process busy at a time.
BATCH_MESSAGES_ENOUGH = 192


class ConsumerOptions(NamedTuple):
    """What a consumer asks for. One that is not `subscribed` receives only through `Get`."""

    id: int
    subscribed: bool
    prefetch: int
    auto_ack: bool
    exclusive: bool
    priority: int
    properties_bytes_max: int = 0  # What its protocol can carry, or 0 for anything.


class ToLeader(Record):
    """Any message from a client's node. One with a serial is answered by `Settled`."""


class Publish(ToLeader):
    """A batch of one producer's messages, which `bounds` numbers."""

    kind = 0
    origin: Sequence[Any]  # The fields of an `Origin`.
    bounds: Bounds
    resent_below: int  # Messages with lower numbers may have been sent before.
    sizes: Sequence[int]
    marks: Marks
    payload: bytes


class Forget(ToLeader):
    """The producer will send nothing again."""

    kind = 1
    producer: bytes


class Claim(ToLeader):
    """The node's consumers, in place of all that it had."""

    kind = 2
    consumers: Sequence[tuple[Sequence[Any], Bounds]]  # The options of each, and what it holds.


class Attach(ToLeader):
    """A new consumer."""

    kind = 3
    options: Sequence[Any]  # The fields of `ConsumerOptions`.


class Detach(ToLeader):
    """Deliver no more to the consumer, and leave it what it holds."""

    kind = 4
    consumer_id: int


class Close(ToLeader):
    """Release what the consumer holds, and forget it."""

    kind = 5
    consumer_id: int


class Nack(ToLeader):
    """Reject, requeue or release these messages."""

    kind = 6
    serial: int
    consumer_id: int
    how: int  # A `Settlement`.
    bounds: Bounds
    delay_ms: int | None  # For a requeue, in place of the queue's back-off, or ANY_BACKOFF.


class Credit(ToLeader):
    """The consumer has room for more."""

    kind = 7
    consumer_id: int
    written_bytes: int
    released_count: int  # Auto-acked messages that it is done with.
    prefetch: int


class Get(ToLeader):
    """Deliver one message to the consumer, or say that there is none."""

    kind = 8
    consumer_id: int


class Postpone(ToLeader):
    """An unanswered requeue, sent again ahead of a `Claim`."""

    kind = 9
    serial: int
    bounds: Bounds
    delay_ms: int | None


class Ack(ToLeader):
    """The acks of one turn."""

    kind = 10
    serial: int
    acks: Sequence[tuple[int, Bounds]]  # By consumer id.


class FromLeader(Record):
    """Any message from a queue's leader."""


class Published(FromLeader):
    """The batch that ends at `last_number` is confirmed, but for the messages named here."""

    kind = 20
    producer: bytes
    epoch: tuple[int, int]
    last_number: int
    refused: Bounds
    unknown: Bounds


class Resend(FromLeader):
    """The producer's chain is broken, so it must send every unanswered batch again."""

    kind = 21
    producer: bytes
    epoch: tuple[int, int]


class Recall(FromLeader):
    """Send a `Claim`, even with nothing to claim."""

    kind = 22


class Attached(FromLeader):
    """Answers an attach or a claim. With a failure, it ends the consumer."""

    kind = 23
    consumer_id: int
    failure: tuple[str, str] | None  # An error's code and text.
    lost: Bounds  # Claimed messages that are no longer its own.


class Detached(FromLeader):
    """The consumer has had its last delivery."""

    kind = 24
    consumer_id: int
    queue_has_ended: bool


class Settled(FromLeader):
    """What was sent with this serial has committed."""

    kind = 25
    serial: int


class Deliver(FromLeader):
    """Messages for a consumer."""

    kind = 26
    consumer_id: int
    size_bytes: int
    ready_count: int  # How many are left in the queue.
    deliveries: Sequence[Sequence[Any]]  # Each has the fields of a `Delivery`.


parse_to_leader = parser(ToLeader)
parse_from_leader = parser(FromLeader)
