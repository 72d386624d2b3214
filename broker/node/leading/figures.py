"""Takes the statistics of a queue that this node leads."""

from typing import TYPE_CHECKING

from broker.node.leading.led_queue import LedQueue
from broker.node.leading.stats import Detail, QueueStats, Readings, Replicas
from broker.replication.roster import Rule

if TYPE_CHECKING:
    from broker.replication.feed import Feed


def measure(led: LedQueue, detail: Detail) -> QueueStats:
    if detail == Detail.HEALTH:
        return QueueStats(id=led.id, degraded=int(is_degraded(led)))
    state = led.state
    stats = QueueStats(
        id=led.id,
        vhost=led.vhost,
        term=led.term,
        degraded=int(is_degraded(led)),
        is_serving=led.queue is not None,
        counts=led.readings(),
        message_bytes=state.queued_bytes + state.outbox_bytes,
        messages_lost=state.lost,
    )
    if queue := led.queue:
        stats.consumers = len(queue.consumers.subscribed)
        stats.active_consumer = queue.consumers.active
        stats.deaths_uncommitted = queue.backlog.deaths_uncommitted
    if led in led.node.monitor.busy:
        stats.rates = Readings(*led.meter.rates(led.now()))
    if detail >= Detail.LAGS:
        stats.head_message_age_ms = _head_age_ms(led)
        lags = (_lag_of(led, feed) or 0 for feed in _feeds_of(led).values())
        stats.replica_lag_max = max(lags, default=0)
    if detail >= Detail.REPLICAS:
        stats.replicas = _replicas_of(led)
    return stats


def _head_age_ms(led: LedQueue) -> int | None:
    """Of the oldest message, ready or unacked. An earlier leader's clock may have dated it."""
    oldest = led.queue.backlog.oldest if led.queue else None
    return None if oldest is None else max(0, led.wall_ms() - led.state.table.ttl_start_ms(oldest))


def _feeds_of(led: LedQueue) -> "dict[str, Feed]":
    leader = led.hosted.replica.leader
    return leader.feeds if leader else {}


def _lag_of(led: LedQueue, feed: "Feed | None") -> int | None:
    """The committed entries that a follower lacks. None until it has answered in this term."""
    if feed is None or not feed.match_index:
        return None
    return max(0, led.hosted.replica.commit_index - feed.match_index)


def is_degraded(led: LedQueue) -> bool:
    """Whether one of its replicas could not take over now, or its policy asks for more."""
    feeds, cluster = _feeds_of(led).values(), led.hosted.cluster
    if any(not feed.is_current or feed.missing for feed in feeds):
        return True
    queue = cluster.catalog.queues.get(led.id)
    return queue is not None and 1 + len(feeds) < cluster.placement.replicas_asked(queue)


def _replicas_of(led: LedQueue) -> Replicas:
    cluster, replica = led.hosted.cluster, led.hosted.replica
    assert replica.leader is not None
    feeds, name_of = replica.leader.feeds, cluster.membership.name_of
    if replica.roster.rule is Rule.MIRROR:
        record = cluster.membership.record_of(cluster.catalog.queues[led.id])
        others = list(record.awaited)
        whole = [mirror.node for mirror in record.mirrors if mirror.synchronised]
    else:
        others = list(feeds)
        whole = replica.leader.successors()
    online = [node for node in others if node in feeds and feeds[node].online]
    return Replicas(
        members=[name_of(node) for node in (cluster.id, *others)],
        online=[name_of(node) for node in (cluster.id, *online)],
        synchronised=[name_of(n) for n in (cluster.id, *online) if n in (cluster.id, *whole)],
        syncing={
            name_of(node): feeds[node].missing
            for node in online
            if feeds[node].may_fetch and feeds[node].missing
        },
        lags=[0, *(_lag_of(led, feeds.get(node)) for node in others)],
    )
