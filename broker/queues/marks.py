"""What a queue must know about a message without reading it. Most messages have no marks."""

from collections.abc import Mapping, Sequence

from broker.protocol.properties import Traits
from broker.queues.settings import QueueSettings

TTL_MS_MAX = 315_360_000_000  # Ten years.

# Any of "transient", "priority" and "ttl".
Mark = Mapping[str, int]
# Runs of (count, mark) that cover a batch.
Marks = Sequence[tuple[int, Mark]]


def marks_of(traits: Traits) -> Mark:
    """Raises ValueError."""
    mark = {} if traits.persistent else {"transient": 1}
    if traits.priority is not None:
        mark["priority"] = traits.priority
    if traits.expiration is not None:
        if not traits.expiration.isdigit() or int(traits.expiration) > TTL_MS_MAX:
            shown = ascii(traits.expiration.decode(errors="replace"))
            raise ValueError(f"invalid expiration {shown}: expected 0 to {TTL_MS_MAX} ms")
        mark["ttl"] = int(traits.expiration)
    return mark


def as_queue_reads(mark: Mark, settings: QueueSettings) -> Mark:
    """Without what this queue ignores, and with the priority clamped."""
    if not mark:
        return mark
    own = dict(mark)
    if settings.persists_all:
        own.pop("transient", None)
    priority = min(own.pop("priority", settings.priority_default), settings.priority_max)
    if priority != settings.priority_default:
        own["priority"] = priority
    return own
