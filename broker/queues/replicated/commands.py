"""The facts that a queue's log holds. Their kinds and fields are part of the disk format.

Times are the leader's, in milliseconds since 1970. A dead letter has a number of its own in the
outbox, which `letters` fields hold.
"""

from collections.abc import Sequence
from typing import Any

from broker.queues.marks import Marks
from broker.queues.replicated.producers import Part
from broker.ranges import Bounds
from broker.records import Record, parser


class Command(Record):
    """Any command in a queue's log."""


class Enqueue(Command):
    """The batches of one turn, whose bodies are the entry's payload, and that turn's acks."""

    kind = 15
    acked: Bounds
    time_ms: int
    parts: Sequence[Part]
    sizes: Sequence[int]
    marks: Marks
    limit: Sequence[Any] | None  # See admission.py.
    seen: bool  # Whether these messages may be delivered without a `Seen`.
    columns: Sequence[Any] | None  # See columns.py.


class Remove(Command):
    """These messages were acked or dropped."""

    kind = 1
    messages: Bounds


class Return(Command):
    """Each of these messages has used a delivery attempt."""

    kind = 2
    messages: Bounds


class Seen(Command):
    """These messages may be delivered from now on, so a later leader flags them as redelivered."""

    kind = 3
    messages: Bounds


class Unseen(Command):
    """These messages were never delivered after all, so a later leader does not flag them."""

    kind = 16
    messages: Bounds


class DeadLetter(Command):
    """These messages move to the outbox."""

    kind = 4
    messages: Bounds
    reason: str
    time_ms: int


class Lose(Command):
    """No remaining replica holds the bodies of these messages."""

    kind = 6
    messages: Bounds
    gap_sum: int | None = None  # Which gaps of a salvaged log it closes. None: any.


class SetAudience(Command):
    """What the next leader must know of the consumers. See `Audience`."""

    kind = 7
    nodes: tuple[str, ...]
    active: tuple[str, int] | None
    has_subscribed: bool
    away: tuple[str, ...] = ()  # Format 1 lacks it.


class Forget(Command):
    """These producers will send nothing again."""

    kind = 8
    producers: Sequence[bytes]


class Postpone(Command):
    """These messages are not to be delivered before `due_ms`."""

    kind = 9
    messages: Bounds
    due_ms: int


class ForgetIds(Command):
    """Empty the deduplication window, if nothing has come since `before_ms`."""

    kind = 10
    before_ms: int


class Persist(Command):
    """The transient messages are persistent from now on."""

    kind = 11


class LettersLeft(Command):
    """These dead letters have left the outbox."""

    kind = 12
    letters: Bounds


class Purge(Command):
    """These messages and dead letters are removed, and counted under the token."""

    kind = 13
    token: int
    messages: Bounds
    letters: Bounds


class Tombstone(Command):
    """If the outbox is known to be empty, the queue has ended and takes nothing more."""

    kind = 14


class BeginRestore(Command):
    """If the queue is empty, it takes the messages of this backup from now on."""

    kind = 17
    token: bytes


class Restore(Command):
    """A backup's messages from `position` on, if those are the next. The payload has them."""

    kind = 18
    token: bytes
    position: int
    sizes: Sequence[int]
    marks: Marks
    keys: bytes  # See columns.py.
    facts: Sequence[Sequence[Any]]  # The fields of each message's `chunks.Facts`.


class Discard(Command):
    """These messages are removed, and counted under the token. A restore goes on."""

    kind = 19
    token: int
    messages: Bounds


# Only logs of format 1 hold these two.


class EnqueueOne(Command):
    """As `Enqueue`, with one producer's batch and no acks."""

    kind = 0
    time_ms: int
    origin: Sequence[Any]
    bounds: Bounds
    sizes: Sequence[int]
    marks: Marks
    limit: Sequence[Any] | None
    seen: bool
    columns: Sequence[Any] | None


class Moved(Command):
    """Some messages have left the outbox, and others go to its back."""

    kind = 5
    left: Bounds
    again: Bounds


# Changes nothing. A leader proposes it in order to act once all before it has committed.
NO_OP = Seen(())

parse = parser(Command)
