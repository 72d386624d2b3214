"""What a policy means to RabbitMQ, as 3.13 and 4.2 have it.

Here every feature works on every type of queue. RabbitMQ passes over the whole of a policy that has
one key unfit for a queue's type, and gives the queue the next policy. So the same rule can reach
other queues there, and leaving out a key, or a policy, can change which one a queue gets.
"""

from collections.abc import Mapping
from typing import Any

from broker.catalog.options import RETRY_KEYS
from broker.catalog.policy_rules import CLASSIC, MIRROR_KEYS, POLICY_KEYS, QUORUM, REACH, reach_of

_FOR_STREAMS = ("max-age", "stream-max-segment-size-bytes", "initial-cluster-size")
_UNFIT = {
    CLASSIC: {
        *_FOR_STREAMS,
        *RETRY_KEYS,
        *("delivery-limit", "dead-letter-strategy", "target-group-size"),
        *("max-in-memory-length", "max-in-memory-bytes"),
    },
    QUORUM: {*_FOR_STREAMS, *MIRROR_KEYS, "queue-mode", "queue-master-locator"},
}
OWN_KEYS = ("retry-backoff", "dedup-window")


def is_unfit(key: str, kind: str, major: int | None) -> bool:
    """`major` is RabbitMQ's version. None asks whether the key is unfit in either."""
    if key == "queue-leader-locator":
        return kind == CLASSIC and (major is None or major < 4)
    return key in _UNFIT.get(kind, ())


def reach_in_rabbitmq(definition: Mapping[str, Any], apply_to: str, major: int | None) -> set[str]:
    kinds = REACH.get(apply_to, ())
    return {kind for kind in kinds if not any(is_unfit(key, kind, major) for key in definition)}


def adopted(
    definition: Mapping[str, Any], apply_to: str, major: int
) -> tuple[dict[str, Any], str | None]:
    """The keys and the `apply-to` that mean here what these mean there, or None for no target.

    A policy that is left with no keys still keeps those of lower priority from its queues.
    """
    known = {key: value for key, value in definition.items() if key in POLICY_KEYS}
    if apply_to not in (*REACH, "streams"):
        return known, apply_to  # To be refused with the reason.
    kinds = reach_in_rabbitmq(definition, apply_to, major)
    if QUORUM in kinds:
        known.pop("queue-version", None)  # It does nothing here, but would turn quorum queues away.
    if kinds and reach_of(known, apply_to) == kinds:
        return known, apply_to
    return known, next((name for name, reach in REACH.items() if reach == kinds), None)
