"""The metrics that a node has: their names, their help texts, and where each value comes from.

A name that starts with `rabbitmq_` means what it does there, so that dashboards carry over.
"""

from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter
from typing import Any

from prometheus_client.core import HistogramMetricFamily, Metric

from broker.admin.overview import product
from broker.admin.parts import Admin
from broker.hosting.stats import QueueStats
from broker.meters import LATENCY_BOUNDS_S, Histogram
from broker.tls.certificates import Certificates

# For each field of a record, the name and the help text of the metric that shows it.
Table = dict[str, tuple[str, str]]

_COUNTERS = {
    "publish": ("rabbitmq_global_messages_received", "Messages published through this node"),
    "confirm": ("rabbitmq_global_messages_confirmed", "Publishes that ended confirmed"),
    "refuse": ("broker_messages_unconfirmed", "Publishes that ended refused or unknown"),
    "drop_unroutable": ("rabbitmq_global_messages_unroutable_dropped", "Unroutable, dropped"),
    "return_unroutable": ("rabbitmq_global_messages_unroutable_returned", "Unroutable, returned"),
    "deliver_get": ("rabbitmq_global_messages_delivered", "Deliveries to this node's clients"),
    "redeliver": ("rabbitmq_global_messages_redelivered", "Deliveries flagged as redelivered"),
    "ack": ("rabbitmq_global_messages_acknowledged", "Acks from this node's clients"),
    "routed": ("rabbitmq_global_messages_routed", "Messages sent to queues, once for each queue"),
    "deliver": ("rabbitmq_global_messages_delivered_consume_manual_ack", "To consumers that ack"),
    "deliver_no_ack": ("rabbitmq_global_messages_delivered_consume_auto_ack", "To other consumers"),
    "get": ("rabbitmq_global_messages_delivered_get_manual_ack", "Gets that need an ack"),
    "get_no_ack": ("rabbitmq_global_messages_delivered_get_auto_ack", "Gets that need no ack"),
    "get_empty": ("rabbitmq_global_messages_get_empty", "Gets that found no message"),
    "channels_opened": ("rabbitmq_channels_opened", "Channels opened"),
    "channels_closed": ("rabbitmq_channels_closed", "Channels closed"),
    "queues_declared": ("rabbitmq_queues_declared", "Declares by this node's clients"),
    "queues_created": ("rabbitmq_queues_created", "Those that made a queue"),
    "queues_deleted": ("rabbitmq_queues_deleted", "Queues that this node's clients deleted"),
}
# By the field of `QueueStats` that each shows.
QUEUE_GAUGES = {
    "counts.messages": ("rabbitmq_queue_messages", "Messages in any state"),
    "counts.messages_ready": ("rabbitmq_queue_messages_ready", "Messages waiting for a consumer"),
    "counts.messages_unacknowledged": (
        "rabbitmq_queue_messages_unacked",
        "Messages delivered and not yet settled",
    ),
    "counts.messages_delayed": (
        "broker_queue_messages_delayed",
        "Messages waiting out a delay or a back-off",
    ),
    "counts.messages_dead_lettering": (
        "broker_queue_messages_dead_lettering",
        "Dead letters that no queue has taken yet",
    ),
    "message_bytes": ("rabbitmq_queue_messages_bytes", "Bytes in the bodies of those messages"),
    "consumers": ("rabbitmq_queue_consumers", "Consumers"),
    "messages_lost": ("broker_queue_messages_lost", "Messages given up in a promotion or a repair"),
    "degraded": ("broker_queue_degraded", "Queues with a replica that could not take over now"),
    "head_message_age_s": ("broker_queue_oldest_message_age_seconds", "Age of the oldest message"),
    "replica_lag_max": (
        "broker_queue_replica_lag_entries",
        "Committed entries that the slowest replica lacks",
    ),
}
TERM = {"term": ("rabbitmq_raft_term", "The leader's term")}
QUEUE_COUNTERS = {
    "counts.publish": ("rabbitmq_queue_messages_published", "Messages stored under this leader"),
    "counts.deliver_get": (
        "rabbitmq_queue_messages_delivered",
        "Messages delivered under this leader",
    ),
    "counts.ack": ("rabbitmq_queue_messages_acked", "Messages acked under this leader"),
    "counts.drop_maxlen": ("broker_queue_dropped_maxlen", "Dropped at a length limit"),
    "counts.drop_expired": ("broker_queue_dropped_expired", "Dropped on expiring"),
    "counts.drop_delivery_limit": (
        "broker_queue_dropped_delivery_limit",
        "Dropped out of attempts",
    ),
    "counts.drop_dead_letter": ("broker_queue_dropped_dead_letter", "Dead letters with no target"),
}
_Samples = list[tuple[dict[str, str], float]]


def of_queues(
    metrics: Table,
    rows: list[tuple[dict[str, str], QueueStats]],
    kind: str = "gauge",
) -> Iterator[Metric]:
    for field, (name, text) in metrics.items():
        value_of = attrgetter(field)
        yield _family(name, text, [(labels, value_of(stats)) for labels, stats in rows], kind)


def of_identity(admin: Admin, endpoint: str) -> Iterator[Metric]:
    """Dashboards join on these. The endpoint keeps two scrapes of one node from being added up."""
    identity = {
        "rabbitmq_node": admin.node_name,
        "rabbitmq_cluster": admin.metadata.identity.cluster_id,
        "rabbitmq_endpoint": endpoint,
    }
    yield _family("rabbitmq_identity_info", "This node", [(identity, 1)])
    yield _family("rabbitmq_build_info", "The versions in its overview", [(product(), 1)])


def of_node(admin: Admin, figures: dict[str, Any]) -> Iterator[Metric]:
    meters = admin.monitor.meters
    yield _family("broker_build_info", "Its version", [({"version": figures["version"]}, 1)])
    for name, text, value in (
        ("broker_ready", "Whether it can serve clients", figures["ready"]),
        ("broker_uptime_seconds", "Time since it started", figures["uptime"] / 1000),
        ("broker_cluster_nodes", "Members of the cluster", figures["nodes"]),
        ("broker_cluster_nodes_reachable", "Those in reach", figures["nodes_reachable"]),
        ("broker_cluster_queues_down", "Queues with no leader in reach", figures["queues_down"]),
        ("broker_replicas", "Queue replicas that it holds", figures["replicas"]),
        ("broker_replicas_fenced", "Replicas stopped by a fault", figures["replicas_fenced"]),
        ("rabbitmq_queues", "Queues that it leads", figures["queues_led"]),
        ("rabbitmq_connections", "Open connections", figures["connections"]),
        ("rabbitmq_channels", "Open channels", figures["channels"]),
        ("rabbitmq_consumers", "Consumers on those channels", figures["consumers"]),
        ("rabbitmq_global_consumers", "Consumers on those channels", figures["consumers"]),
        ("rabbitmq_global_publishers", "Open channels that have published", figures["publishers"]),
        ("rabbitmq_process_open_fds", "Open files and sockets", figures["fd_used"]),
        ("rabbitmq_process_max_fds", "Their limit", figures["fd_total"]),
        ("rabbitmq_process_resident_memory_bytes", "Memory in use", figures["mem_used"]),
        ("rabbitmq_resident_memory_limit_bytes", "The alarm's level", figures["mem_limit"]),
        ("rabbitmq_alarms_memory_used_watermark", "The memory alarm", figures["mem_alarm"]),
        ("rabbitmq_disk_space_available_bytes", "Free disk", figures["disk_free"]),
        ("rabbitmq_disk_space_available_limit_bytes", "Its floor", figures["disk_free_limit"]),
        ("rabbitmq_alarms_free_disk_space_watermark", "Disk alarm", figures["disk_free_alarm"]),
    ):
        if value is not None:
            yield _family(name, text, [({}, value)])
    for counter, (name, text) in _COUNTERS.items():
        yield _family(name, text, [({}, getattr(meters.counters, counter))], "counter")
    won = "Times that it took over a queue, by election, promotion, hand-over or restart"
    # Dashboards subtract the confirmed ones from this, and here any publish can end as confirmed.
    awaited = "Publishes that the node follows to an outcome, which is all of them"
    for name, text, value in (
        ("broker_leader_takeovers", won, meters.takeovers),
        ("rabbitmq_global_messages_received_confirm", awaited, meters.counters.publish),
        ("rabbitmq_connections_opened", "Connections opened", figures["connections_opened"]),
        ("rabbitmq_connections_closed", "Connections closed", figures["connections_closed"]),
    ):
        yield _family(name, text, [({}, value)], "counter")
    yield _histogram("broker_fsync_seconds", "Time of each sync of a file", meters.fsync)
    yield _histogram("broker_commit_seconds", "Time to commit a batch of messages", meters.commit)
    yield _histogram("broker_event_loop_lag_seconds", "How late timers fire", meters.loop_lag)


def of_certificates(certificates: Certificates | None) -> Iterator[Metric]:
    if certificates:
        expiries = certificates.current.expiries
        first: _Samples = [({"file": setting}, min(times)) for setting, times in expiries.items()]
        yield _family("broker_tls_expiry_timestamp_seconds", "Its first certificate to end", first)
        refused: _Samples = [({}, bool(certificates.refusal))]
        yield _family("broker_tls_reload_refused", "Whether it refused its new TLS files", refused)


def _family(name: str, text: str, samples: _Samples, kind: str = "gauge") -> Metric:
    family = Metric(name, text, kind)
    for labels, value in samples:
        family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
    return family


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*map(str, LATENCY_BOUNDS_S), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(name, text, buckets=buckets, sum_value=histogram.sum_s)
