"""What crosses a peer link once both ends have proved the secret: (kind, *fields)."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

REPORT: Final = 0  # See `Report`. It is the heartbeat.
CALL: Final = 1  # serial, name, arguments. Each key of `Calls.handlers` is part of this format.
REPLY: Final = 2  # serial, None or (error code, text), result
REPLICATE: Final = 3  # group, a message of replication/messages.py
LEADS: Final = 4  # (group, term) of each
RESIGNS: Final = 5  # group
TO_LEADER: Final = 6  # queue id, term, a message of queues/wire.py
FROM_LEADER: Final = 7  # queue id, term, a message of queues/wire.py
DIRECT_REPLY: Final = 8  # vhost, reply address, messages
ADMISSION: Final = 9  # None or (error code, text). The answer to a node that asks to join.
EXPELLED: Final = 10  # The receiver has been removed from the cluster.
PING: Final = 11  # serial
PONG: Final = 12  # The serial of the PING that it answers.
GOODBYE: Final = 13  # The sender is leaving service, so its boot is over.
STAMPS: Final = 14  # A `stamps.Sighting` by node id: the sender's own, and any that it passes on.
OBJECTION: Final = 15  # See `copies.Objection`. The answer to a hello that is turned away.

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


class Report(NamedTuple):
    # For the catalog, then for membership: (applied index, whether that is known to be current).
    states: Sequence[tuple[int, bool]]
    alarms: Sequence[str]
    replica_count: int
    fenced: Sequence[tuple[int, str]]
    short: Sequence[tuple[int, str]] = ()  # Replicas that wait out a shortage, and will return.
    room_bytes: int = 1 << 62  # What message bodies may still take of its disk, at least.

    @property
    def fenced_by_group(self) -> Mapping[int, str]:
        return dict(self.fenced)
