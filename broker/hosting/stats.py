"""A queue's statistics, as its leader reports them to any node.

Fields that RabbitMQ's HTTP API also shows have the names that they have there.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

N = TypeVar("N", int, float)
_ZERO: Any = 0  # Of either type.


class Detail(IntEnum):
    """How much of a record to fill in. Each level adds to the one before, and costs more."""

    HEALTH = 0
    COUNTS = 1
    LAGS = 2
    REPLICAS = 3
    TTLS = 4


class Query(NamedTuple):
    """What a node is asked about the queues that it leads."""

    detail: Detail = Detail.COUNTS
    queue_ids: Sequence[int] | None = None  # None stands for all.
    skips_empty: bool = False
    by_vhost: bool = False  # Only each vhost's total is sent.


class Readings(NamedTuple, Generic[N]):
    """A queue's depth and its traffic in this term, or how fast each of them changes."""

    messages: N
    messages_ready: N
    messages_unacknowledged: N
    messages_delayed: N
    messages_dead_lettering: N
    publish: N
    deliver_get: N
    ack: N
    # Messages that went nowhere, by cause. A dormant queue's stored row may lack these.
    drop_maxlen: N = _ZERO
    drop_expired: N = _ZERO
    drop_delivery_limit: N = _ZERO
    drop_dead_letter: N = _ZERO


DROPS = tuple(name for name in Readings._fields if name.startswith("drop_"))
DROP_CAUSES = tuple(name.removeprefix("drop_") for name in DROPS)
TRAFFIC = ("publish", "deliver_get", "ack", *DROPS)
DEPTHS = tuple(name for name in Readings._fields if name not in TRAFFIC)
NOTHING = Readings(0, 0, 0, 0, 0, 0, 0, 0)
AT_REST = Readings(*map(float, NOTHING))


class ReplicaStats(msgspec.Struct, array_like=True):
    """Where a queue's replicas are, by node name. Each list starts with the leader."""

    members: list[str]
    online: list[str]
    synchronised: list[str]
    syncing: dict[str, int | None]  # The messages that each has yet to fetch.
    lags: list[int | None]  # For each member, the committed entries that it lacks, if known.


class QueueStats(msgspec.Struct, omit_defaults=True, gc=False):
    """One queue's statistics, or the `total` of several."""

    id: int = 0
    queues: int = 1  # How many queues the record covers.
    degraded: int = 0  # How many of them have a replica that could not take over now.
    # From Detail.COUNTS on.
    vhost: str = ""
    term: int = 0
    is_serving: bool = True  # A leader that is starting knows its bytes and losses, but no counts.
    counts: Readings[int] = NOTHING
    rates: Readings[float] = AT_REST
    message_bytes: int = 0
    messages_lost: int = 0
    deaths_uncommitted: int = 0  # Messages that are about to become dead letters.
    consumers: int = 0
    active_consumer: tuple[str, int] | None = None  # The node and id of a single active consumer.
    # From Detail.LAGS on.
    head_message_age_ms: int | None = None
    replica_lag_max: int = 0
    # From Detail.REPLICAS on.
    replicas: ReplicaStats | None = None
    is_dormant: bool = False
    # From Detail.TTLS on.
    ttl_spent_ms: int | None = None  # No message's TTL has run for longer.

    @property
    def head_message_age_s(self) -> float:
        return (self.head_message_age_ms or 0) / 1000


def total(records: Sequence[QueueStats], vhost: str = "") -> QueueStats:
    """The sums of the counts and rates, and the worst of the ages and lags."""
    counts = [each.counts for each in records if each.counts != NOTHING]
    rates = [each.rates for each in records if each.rates != AT_REST]
    return QueueStats(
        vhost=vhost,
        queues=sum(each.queues for each in records),
        degraded=sum(each.degraded for each in records),
        counts=Readings(*map(sum, zip(NOTHING, *counts, strict=True))),
        rates=Readings(*(round(sum(each), 1) for each in zip(AT_REST, *rates, strict=True))),
        message_bytes=sum(each.message_bytes for each in records),
        messages_lost=sum(each.messages_lost for each in records),
        consumers=sum(each.consumers for each in records),
        head_message_age_ms=max((each.head_message_age_ms or 0 for each in records), default=0),
        replica_lag_max=max((each.replica_lag_max for each in records), default=0),
    )


def pack_stats(records: Sequence[QueueStats]) -> bytes:
    return msgspec.msgpack.encode(records)


def unpack_stats(packed: bytes) -> list[QueueStats]:
    return msgspec.msgpack.decode(packed, type=list[QueueStats])
