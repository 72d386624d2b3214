"""What the replicas of one group say to each other.

On a link each message is (kind, the sender's reign, the sender's replica id, *fields). A link
delivers in order and loses messages only by going down, which both ends see. So nothing here is a
heartbeat or is repeated on a timer: each side starts afresh when a link comes up.
"""

from collections.abc import Sequence
from typing import Any

from broker.records import Record, members_of


class Message(Record):
    """Any message between replicas."""


# From the leader.


class Append(Message):
    """Entries that follow the previous one. With none, it is a probe or news of a commit."""

    kind = 0
    previous_index: int
    previous_term: int
    commit_index: int
    fetch_bodies: bool
    entries: Sequence[Sequence[Any]]  # Each has the fields of an `Entry`.


class Snapshot(Message):
    """One piece of the state at `index`, for a follower whose log is too far behind."""

    kind = 1
    index: int
    term: int
    roster: bytes
    total_bytes: int
    offset: int
    piece: bytes


class Resign(Message):
    """The sender no longer leads the receiver."""

    kind = 2


class Campaign(Message):
    """The receiver is to stand for election now."""

    kind = 3


class Retire(Message):
    """The committed roster has no place for the replica with this id."""

    kind = 4
    commit_index: int
    replica_id: int


class Sleep(Message):
    """The leader is about to stop, with a log that ends here and is all committed. The receiver
    may stop too, and keep the note. Any message that needs an answer starts it again."""

    kind = 15
    last_index: int
    note: Sequence[Any]


# To the leader.


class Accepted(Message):
    """The follower's log matches the leader's up to `index`, and is durable that far."""

    kind = 5
    index: int
    missing_bodies: int


class Rejected(Message):
    """The follower's log does not match at `previous_index`."""

    kind = 6
    previous_index: int
    retry_index: int


class SnapshotMore(Message):
    """The follower wants the next piece of the snapshot at `index`."""

    kind = 7
    index: int
    offset: int


class Absent(Message):
    """The sender's node has no working replica of the group."""

    kind = 8


# Among equals.


class PreVote(Message):
    """The sender knows no leader. A leader answers by probing it, and any other replica by saying
    whether it would vote for it. Its term never raises the receiver's."""

    kind = 9
    last_index: int
    last_term: int


class PreVoted(Message):
    """The sender would vote for the receiver in the term after `asked_in_term`."""

    kind = 10
    asked_in_term: int


class Vote(Message):
    """The sender asks for a vote in its term."""

    kind = 11
    last_index: int
    last_term: int


class Voted(Message):
    """The sender's vote for the receiver is on its disk."""

    kind = 12


class Fetch(Message):
    """Asks for about `bytes_max` of the bodies of these messages."""

    kind = 13
    serial: int
    bytes_max: int
    bounds: Sequence[int]


class Fetched(Message):
    """Answers the fetch with that serial."""

    kind = 14
    serial: int
    records: Sequence[Sequence[Any]]  # Each has the fields of `Bodies`.


BY_KIND = members_of(Message)
