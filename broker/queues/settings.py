"""How a queue behaves, once its arguments and its policy are merged."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class QueueSettings:
    """The leader reads these and logs what it decides, so replicas never need them."""

    message_ttl_ms: int | None = None
    expires_ms: int | None = None
    length_max: int | None = None
    bytes_max: int | None = None
    overflow: Literal["drop-head", "reject-publish", "reject-publish-dlx"] = "drop-head"
    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None
    # At least once: a dead letter with nowhere to go waits, instead of being dropped.
    keeps_unroutable_dead_letters: bool = False
    delivery_limit: int | None = None
    backoff_ms: tuple[int, ...] = ()  # The wait after each attempt. The last repeats.
    dedup_window_ms: int | None = None
    priority_max: int = 0
    priority_default: int = 0
    single_active_consumer: bool = False
    refuses_get: bool = False
    consumer_timeout_ms: int | None = None
    # Whether every message is persistent, whatever its delivery mode.
    persists_all: bool = False
    # Whether consumers keep their unacked deliveries when the leader changes.
    keeps_deliveries: bool = False
    # Whether a redelivery carries `x-delivery-count`.
    shows_delivery_count: bool = False

    @property
    def drops_head(self) -> bool:
        is_limited = self.length_max is not None or self.bytes_max is not None
        return is_limited and self.overflow == "drop-head"

    @property
    def dead_letters_overflow(self) -> bool:
        """Whether a message that is refused for want of room is dead-lettered too."""
        return self.overflow == "reject-publish-dlx" and self.dead_letter_exchange is not None
