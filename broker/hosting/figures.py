"""Takes the statistics of a queue that this node leads, or keeps while it is dormant."""

from bisect import bisect_right
from collections.abc import Callable

from broker.catalog.definitions import QueueDefinition
from broker.hosting.led_queue import LedQueue
from broker.hosting.rows import Row
from broker.hosting.stats import Detail, QueueStats, Readings, ReplicaStats
from broker.metadata.metadata import Metadata
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.queues.replicated.state import QueueState
from broker.replication.progress import Progress
from broker.replication.reign import split_reign
from broker.replication.roster import Rule


class Figures:
    """Fills in a queue's `QueueStats`."""

    def __init__(
        self,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        replicas_asked: Callable[[QueueDefinition], int],
        wall_ms: Callable[[], int],
    ) -> None:
        self._links = links
        self._directory = directory
        self._wall_ms = wall_ms
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._replicas_asked = replicas_asked

    def measure(self, led: LedQueue, detail: Detail) -> QueueStats:
        if detail == Detail.HEALTH:
            return QueueStats(id=led.id, degraded=int(self.is_degraded(led)))
        state = led.state
        stats = QueueStats(
            id=led.id,
            vhost=led.definition.vhost,
            term=led.term,
            degraded=int(self.is_degraded(led)),
            is_serving=led.queue is not None,
            counts=led.readings(),
            message_bytes=state.queued_bytes + state.outbox_bytes,
            messages_lost=state.lost,
        )
        if queue := led.queue:
            stats.consumers = len(queue.consumers.subscribed)
            stats.active_consumer = queue.consumers.active
            stats.deaths_uncommitted = queue.backlog.deaths_uncommitted
        if led.is_busy:
            stats.rates = Readings(*led.meter.rates(led.now()))
        if detail >= Detail.LAGS:
            stats.head_message_age_ms = _head_age_ms(led)
            lags = (_lag_of(led, follower) or 0 for follower in _progress_of(led).values())
            stats.replica_lag_max = max(lags, default=0)
        if detail >= Detail.REPLICAS:
            stats.replicas = self._replicas_of(led)
        if detail >= Detail.TTLS:
            stats.ttl_spent_ms = self._since(earliest_ttl_start_ms(state))
        return stats

    def measure_dormant(self, queue: QueueDefinition, row: Row, detail: Detail) -> QueueStats:
        summary, dormant_nodes = row.summary, self._directory.dormant_nodes(queue.id)
        stats = QueueStats(id=queue.id, degraded=int(len(dormant_nodes) < len(row.voters)))
        if detail >= Detail.COUNTS:
            stats.vhost = queue.vhost
            _, stats.term = split_reign(row.reign)
            stats.counts = summary.counts
            stats.message_bytes = summary.message_bytes
            stats.messages_lost = summary.messages_lost
        if detail >= Detail.LAGS:
            stats.head_message_age_ms = self._since(summary.head_arrived_ms)
        if detail >= Detail.REPLICAS:
            own, name_of = self._links.node_id, self._membership.name_of
            members = [own, *(node for node in row.voters if node != own)]
            stats.is_dormant = True
            stats.replicas = ReplicaStats(
                members=[name_of(node) for node in members],
                online=[name_of(node) for node in members if self._links.reachable(node)],
                synchronised=[name_of(node) for node in members if node in dormant_nodes],
                syncing={},
                lags=[0 if node in dormant_nodes else None for node in members],
            )
        if detail >= Detail.TTLS:
            stats.ttl_spent_ms = self._since(summary.ttl_start_ms)
        return stats

    def _since(self, time_ms: int | None) -> int | None:
        return None if time_ms is None else max(0, self._wall_ms() - time_ms)

    def is_degraded(self, led: LedQueue) -> bool:
        """Whether one of its replicas could not take over now, or its policy asks for more."""
        followers = _progress_of(led).values()
        if any(not follower.is_current or follower.missing for follower in followers):
            return True
        queue = self._catalog.queues.get(led.id)
        return queue is not None and 1 + len(followers) < self._replicas_asked(queue)

    def _replicas_of(self, led: LedQueue) -> ReplicaStats:
        replica, own = led.hosted.replica, led.hosted.node_id
        assert replica.leader is not None
        followers, name_of = replica.leader.progress, self._membership.name_of
        if replica.roster.rule is Rule.MIRROR:
            record = self._membership.record_of(self._catalog.queues[led.id])
            others = list(record.awaited)
            whole = [mirror.node for mirror in record.mirrors if mirror.synchronised]
        else:
            others = list(followers)
            whole = replica.leader.successors()
        online = [node for node in others if node in followers and followers[node].online]
        return ReplicaStats(
            members=[name_of(node) for node in (own, *others)],
            online=[name_of(node) for node in (own, *online)],
            synchronised=[name_of(n) for n in (own, *online) if n in (own, *whole)],
            syncing={
                name_of(node): followers[node].missing
                for node in online
                if followers[node].may_fetch and followers[node].missing
            },
            lags=[0, *(_lag_of(led, followers.get(node)) for node in others)],
        )


def earliest_ttl_start_ms(state: QueueState) -> int | None:
    """No queued message's TTL begins before this. Delays and restores put TTLs out of order, so it
    reads every page, from its first queued message to its last."""
    starts = []
    for page in state.table.pages.values():
        if not (queued := state.queued.between(page.start, page.start + len(page.sizes))):
            continue
        first, last = queued.first - page.start, queued.last - page.start
        arrivals = slice(bisect_right(page.offsets, first) - 1, bisect_right(page.offsets, last))
        undelayed_ms = min(page.ttl_starts[first : last + 1]) if last < len(page.ttl_starts) else 0
        starts.append(max(min(page.times[arrivals]), undelayed_ms))
    return min(starts, default=None)


def _head_age_ms(led: LedQueue) -> int | None:
    """Of the oldest message, ready or unacked. An earlier leader's clock may have dated it."""
    oldest = led.queue.backlog.oldest if led.queue else None
    return None if oldest is None else max(0, led.wall_ms() - led.state.table.ttl_start_ms(oldest))


def _progress_of(led: LedQueue) -> dict[str, Progress]:
    leader = led.hosted.replica.leader
    return leader.progress if leader else {}


def _lag_of(led: LedQueue, follower: Progress | None) -> int | None:
    """The committed entries that a follower lacks. None until it has answered in this term."""
    if follower is None or not follower.match_index:
        return None
    return max(0, led.hosted.replica.commit_index - follower.match_index)
