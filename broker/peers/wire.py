"""What crosses a peer link once both ends have proved the secret: (kind, *fields).

A later release must be able to link to this one. So a message of an unknown kind is passed over, as
are further fields of a `Hello` or a `Report`, and each node says in its hello which release it is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Final, Generic, NamedTuple, ParamSpec

from broker import __version__

P = ParamSpec("P")
Array = Sequence[Any]  # A record, as it arrives.
Failure = tuple[str, str] | None  # An error's code and text.
Handlers = dict[int, Callable[..., object]]


class Kind(Generic[P]):
    """A kind of message, with the types of its fields. Calling it makes a message."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __call__(self, *fields: P.args, **_: P.kwargs) -> tuple[Any, ...]:
        return (self.number, *fields)

    def handled_by(self, handler: Callable[Concatenate[str, P], object]) -> Handlers:
        """The handler takes the sender's node id, and then the fields."""
        return {self.number: handler}


REPORT = Kind[[Array]](0)  # A `Report`. It is the heartbeat.
CALL = Kind[[int, str, Array]](1)  # serial, name, arguments. See calls.py.
REPLY = Kind[[int, Failure, Any]](2)  # serial, failure, result
REPLICATE = Kind[[int, Array]](3)  # group, a message of replication/messages.py
LEADS = Kind[[Sequence[tuple[int, int]]]](4)  # (group, reign) of each
RESIGNS = Kind[[int]](5)  # group
TO_LEADER = Kind[[int, int, Array]](6)  # queue id, reign, a message of queues/wire.py
FROM_LEADER = Kind[[int, int, Array]](7)  # queue id, reign, a message of queues/wire.py
DIRECT_REPLY = Kind[[str, str, Array, bool]](8)  # vhost, address, messages, whether to pass it on
ADMISSION = Kind[[Failure]](9)  # The answer to a node that asks to join.
EXPELLED = Kind[[]](10)  # The receiver has been removed from the cluster.
PING = Kind[[int, float]](11)  # How often the sender has stood still, and the time by its clock.
PONG = Kind[[int, float]](12)  # The fields of the ping that it answers.
GOODBYE = Kind[[]](13)  # The sender is leaving service, so its boot is over.
# A `stamps.Sighting` by node id: the sender's own, and any that it passes on.
STAMPS = Kind[[Mapping[str, Array]]](14)
OBJECTION = Kind[[Array]](15)  # A `copies.Objection`, in answer to a hello that is turned away.
RESTS = Kind[[Sequence[tuple[int, Array | None]]]](16)  # (queue id, a `directory.Rest` or None)
WAKE = Kind[[int]](17)  # The id of a queue that has no leader, and that a client is waiting for.
REPLIES_MOVED = Kind[[str, int]](18)  # A reply token, and the epoch of the connection that has it.

# A queue's group is its id. These are the other two.
CATALOG: Final = -1
MEMBERSHIP: Final = -2


class Hello(NamedTuple):
    id: str
    name: str
    address: str
    type: str
    boot: int
    cluster_id: str  # Empty until the node has founded or joined one.
    founders: Sequence[Any]
    in_service: bool
    joining: bool = False
    starting: bool = False  # It wants no link yet, only to hear of any objection.
    run: str = ""  # This and the next are explained in stamps.py.
    earlier_runs: Sequence[Any] = ()
    zone: str = ""
    release: str = __version__
    was_reset: bool = False  # So the flags of its former cluster's nodes may still name it.


FENCED_REPORTED_MAX = 100


class Report(NamedTuple):
    # For the catalog, then for membership: (applied index, whether that is known to be current).
    states: Sequence[tuple[int, bool]]
    alarms: Sequence[str]
    replica_count: int
    fenced: Sequence[tuple[int, str]]
    short: Sequence[tuple[int, str]] = ()  # Replicas that wait out a shortage, and will return.
    room_bytes: int = 1 << 62  # What message bodies may still take of its disk, at least.
    seen_through: int = 0  # It has opened, or claimed as dormant, its replicas up to this id.
    may_have_forgotten: bool = False  # Of joins that it voted for; see `metadata/voters.py`.
    voters: Sequence[str] = ()  # On the last roster in its replica of membership, if that runs.
    known_voters: Sequence[str] = ()  # Those that it goes by, which may be borrowed.
    remembered_index: int = 0  # It upholds the lease of no node whose catalog is short of this.
    unmended: Sequence[int] = ()  # Its damaged replicas that another node may mend.

    @property
    def catalog_index(self) -> int:
        return self.states[0][0]

    @property
    def membership_index(self) -> int:
        return self.states[1][0]

    @property
    def latest_voters(self) -> Sequence[str]:
        return self.voters or self.known_voters

    @property
    def upholds_a_lease(self) -> bool:
        """Whether its copies are sure to have every change that it has had a part in."""
        return self.states[0][1] and not self.may_have_forgotten

    @property
    def fenced_by_group(self) -> Mapping[int, str]:
        return dict(self.fenced)
