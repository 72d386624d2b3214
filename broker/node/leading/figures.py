"""What a queue's leader can tell about it, in the fields of RabbitMQ's HTTP API."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from broker.node.leading.led_queue import LedQueue
    from broker.replication.feed import Feed

# Together, the order of `LedQueue.readings`.
DEPTHS = (
    "messages",
    "messages_ready",
    "messages_unacknowledged",
    "messages_delayed",
    "messages_dead_lettering",
)
TRAFFIC = ("publish", "deliver_get", "ack")


def with_rates(rows: Iterable[tuple[str, int, float]]) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name, count, rate in rows:
        shown[name], shown[f"{name}_details"] = count, {"rate": rate}
    return shown


def figures_of(led: "LedQueue") -> dict[str, Any]:
    state = led.state
    figures = {
        "message_bytes": state.queued_bytes + state.outbox_bytes,
        "messages_lost": state.lost,
    }
    if led.queue is None:
        return figures
    rates = led.meter.rates(asyncio.get_running_loop().time())
    rows = list(zip((*DEPTHS, *TRAFFIC), led.readings(), rates, strict=True))
    return figures | {
        **with_rates(rows[: len(DEPTHS)]),
        "consumers": len(led.queue.consumers.subscribed),
        "head_message_age_ms": head_age_ms(led),
        "message_stats": with_rates(rows[len(DEPTHS) :]),
    }


def depth_rates(led: "LedQueue", now: float) -> Iterator[tuple[str, float]]:
    return zip(DEPTHS, led.meter.rates(now), strict=False)


def head_age_ms(led: "LedQueue") -> int | None:
    """Of the oldest message, ready or unacked. An earlier leader's clock may have dated it."""
    oldest = led.queue.backlog.oldest if led.queue else None
    return None if oldest is None else max(0, led.wall_ms() - led.state.table.ttl_start_ms(oldest))


def feeds_of(led: "LedQueue") -> "dict[str, Feed]":
    leader = led.hosted.replica.leader
    return leader.feeds if leader else {}


def lag_of(led: "LedQueue", feed: "Feed | None") -> int | None:
    """The committed entries that a follower lacks. None until it has answered in this term."""
    if feed is None or not feed.match_index:
        return None
    return max(0, led.hosted.replica.commit_index - feed.match_index)


def is_degraded(led: "LedQueue") -> bool:
    """Whether one of its replicas could not take over now, or its policy asks for more."""
    feeds, cluster = feeds_of(led).values(), led.hosted.cluster
    if any(not feed.is_current or feed.missing for feed in feeds):
        return True
    queue = cluster.catalog.queues.get(led.id)
    return queue is not None and 1 + len(feeds) < cluster.placement.replicas_asked(queue)


def field_at(shown: Any, path: str) -> Any:
    """A field by its dotted name, or None."""
    for name in path.split("."):
        shown = shown.get(name) if isinstance(shown, dict) else None
    return shown
