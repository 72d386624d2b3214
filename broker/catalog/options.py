"""The options that a queue takes from its arguments or its policy, and what they add up to.

An option has one name. A policy uses it as it is, and an argument puts `x-` before it.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any, Literal

from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import NAME_BYTES_MAX
from broker.protocol.message import DURATION_MS_MAX
from broker.queues.settings import QueueSettings

# Says what a value should have been, or None if it is good.
Check = Callable[[Any], str | None]

BACKOFF_STEPS_MAX = 100
QUORUM_PRIORITY_MAX = 31
QUORUM_PRIORITY_DEFAULT = 4


def integer(low: int, high: int | None = None) -> Check:
    wanted = f"an integer of at least {low}" if high is None else f"an integer, {low} to {high}"

    def check(value: Any) -> str | None:
        fits = type(value) is int and low <= value and (high is None or value <= high)
        return None if fits else wanted

    return check


def one_of(*choices: str) -> Check:
    return lambda value: None if value in choices else "one of " + ", ".join(choices)


def short_string(value: Any) -> str | None:
    fits = isinstance(value, str) and len(value.encode()) <= NAME_BYTES_MAX
    return None if fits else f"a string of at most {NAME_BYTES_MAX} bytes"


def boolean(value: Any) -> str | None:
    return None if isinstance(value, bool) else "true or false"


def waits(value: Any) -> str | None:
    fits = isinstance(value, list | tuple) and 0 < len(value) <= BACKOFF_STEPS_MAX
    if fits and not any(map(integer(0, DURATION_MS_MAX), value)):
        return None
    return f"a list of 1 to {BACKOFF_STEPS_MAX} integers, each 0 to {DURATION_MS_MAX}"


_LOCATOR = one_of("client-local", "balanced", "least-leaders", "min-masters", "random")

QUEUE_OPTIONS: Mapping[str, Check] = {
    "message-ttl": integer(0, DURATION_MS_MAX),
    "expires": integer(1, DURATION_MS_MAX),
    "max-length": integer(0),
    "max-length-bytes": integer(0),
    "overflow": one_of("drop-head", "reject-publish", "reject-publish-dlx"),
    "dead-letter-exchange": short_string,
    "dead-letter-routing-key": short_string,
    "dead-letter-strategy": one_of("at-most-once", "at-least-once"),
    "delivery-limit": integer(-1),
    "retry-backoff": waits,
    "dedup-window": integer(1, DURATION_MS_MAX),
    "consumer-timeout": integer(1, DURATION_MS_MAX),
    "queue-leader-locator": _LOCATOR,
    "queue-master-locator": _LOCATOR,
    # These tune RabbitMQ's storage. They are accepted, and there is nothing here for them to do.
    "queue-mode": one_of("default", "lazy"),
    "queue-version": integer(1, 2),
    "max-in-memory-length": integer(0),
    "max-in-memory-bytes": integer(0),
}

# Options that are fixed at the declaration, so no policy can set them.
DECLARED_OPTIONS: Mapping[str, Check] = {
    "max-priority": integer(0, 255),
    "single-active-consumer": boolean,
    "quorum-initial-group-size": integer(1),
}
# RabbitMQ 4.3's form of a back-off.
RETRY_KEYS = ("delayed-retry-type", "delayed-retry-min", "delayed-retry-max")


def with_whole_numbers(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """JavaScript and Terraform write 60000 as 60000.0. RabbitMQ 4.2 refuses such a TTL."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(whole, value))
        return (
            int(value)
            if type(value) is float and value.is_integer() and abs(value) < 2**63
            else value
        )

    return {key: whole(value) if key in keys else value for key, value in table.items()}


def linear_backoff(table: Mapping[str, Any], prefix: str = "") -> list[int]:
    """The waits that `RETRY_KEYS` ask for: the least, then twice that, and so on up to the most."""
    keys = [prefix + key for key in RETRY_KEYS]
    if table.get(keys[0]) not in ("all", "failed", "returned"):
        return []
    given = with_whole_numbers(table, keys)
    least = given.get(keys[1], 0)
    most = given.get(keys[2], least)
    if waits([least, most]) or not least:
        return []
    return [*range(least, most, least)[: BACKOFF_STEPS_MAX - 1], most]


def merge_settings(queue: QueueDefinition, policy: Mapping[str, Any]) -> QueueSettings:
    """Of two limits the lower wins. Otherwise the argument does, but for a quorum's overflow."""
    arguments = queue.arguments
    quorum = queue.type == "quorum"
    quorum_rules = (queue.rules_type or queue.type) == "quorum"

    def lower(option: str) -> int | None:
        limits = (arguments.get(f"x-{option}", -1), policy.get(option, -1))
        return min((limit for limit in limits if limit >= 0), default=None)

    def chosen(option: str) -> Any:
        return arguments.get(f"x-{option}", policy.get(option))

    overflow: Any = (quorum_rules and policy.get("overflow")) or chosen("overflow") or "drop-head"
    delivery_limit = lower("delivery-limit")
    backoff_ms = tuple(
        arguments.get("x-retry-backoff")
        or linear_backoff(arguments, "x-")
        or policy.get("retry-backoff", ())
    )
    priority_max = arguments.get("x-max-priority", 0)
    priority_default = 0
    if queue.declared_type == "quorum" and not priority_max:  # So a conversion reorders nothing.
        priority_max, priority_default = QUORUM_PRIORITY_MAX, QUORUM_PRIORITY_DEFAULT
    return QueueSettings(
        message_ttl_ms=lower("message-ttl"),
        expires_ms=lower("expires"),
        length_max=lower("max-length"),
        bytes_max=lower("max-length-bytes"),
        overflow=overflow,
        dead_letter_exchange=chosen("dead-letter-exchange"),
        dead_letter_routing_key=chosen("dead-letter-routing-key"),
        # Under drop-head, dead letters that wait would let the queue outgrow its limit.
        keeps_unroutable_dead_letters=(
            chosen("dead-letter-strategy") == "at-least-once"
            and chosen("dead-letter-exchange") is not None
            and overflow != "drop-head"
        ),
        delivery_limit=delivery_limit,
        backoff_ms=backoff_ms,
        dedup_window_ms=chosen("dedup-window"),
        priority_max=priority_max,
        priority_default=priority_default,
        single_active_consumer=arguments.get("x-single-active-consumer", False),
        refuses_get=quorum_rules and arguments.get("x-single-active-consumer", False),
        consumer_timeout_ms=chosen("consumer-timeout"),
        persists_all=quorum or (queue.durable and "ha-mode" in policy),
        keeps_deliveries=quorum,
        shows_delivery_count=quorum or delivery_limit is not None or bool(backoff_ms),
    )


def leader_locator(
    queue: QueueDefinition, policy: Mapping[str, Any]
) -> Literal["client-local", "balanced"] | None:
    """RabbitMQ's older locators all spread leaders, so they count as balanced."""
    if queue.owner is not None:
        return "client-local"
    locator = (
        queue.arguments.get("x-queue-leader-locator")
        or queue.arguments.get("x-queue-master-locator")
        or policy.get("queue-leader-locator")
        or policy.get("queue-master-locator")
    )
    if locator is None:
        return None
    return "client-local" if locator == "client-local" else "balanced"
