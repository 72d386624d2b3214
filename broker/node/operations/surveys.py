"""Questions about many queues at once, which cost less than describing each."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from broker.catalog.definitions import QueueDefinition
from broker.node.access.session import Session
from broker.node.access.visit import enter
from broker.node.leading.stats import DEPTHS, TRAFFIC, Detail, Query, QueueStats, unpack_stats
from broker.node.node import Node
from broker.node.operations.describing import describe_many

# The fields of a described queue that come from its statistics, and where those hold them.
_FIGURES = {
    **{name: name for name in ("consumers", "message_bytes", "messages_lost")},
    **{name: f"counts.{name}" for name in DEPTHS},
    **{f"{name}_details.rate": f"rates.{name}" for name in DEPTHS},
    **{f"message_stats.{name}": f"counts.{name}" for name in TRAFFIC},
    **{f"message_stats.{name}_details.rate": f"rates.{name}" for name in TRAFFIC},
    "head_message_age_ms": "head_message_age_ms",
}


async def survey(node: Node, query: Query) -> list[QueueStats]:
    """The statistics of every queue whose leader is in reach, or each node's totals by vhost."""
    answers = await node.monitor.ask_all("stats", *query)
    return [stats for packed in answers.values() for stats in unpack_stats(packed)]


async def led_here(node: Node) -> list[tuple[QueueDefinition, QueueStats]]:
    records = await node.leaders.measure(Query(Detail.LAGS))
    return [(queue, stats) for stats in records if (queue := node.catalog.queues.get(stats.id))]


def queues_in(session: Session, vhosts: Sequence[str]) -> list[QueueDefinition]:
    """By vhost, and then by name."""
    catalog = session.node.catalog
    return [
        catalog.queues[queue_id]
        for vhost in vhosts
        for _, queue_id in sorted(catalog.vhost(enter(session, vhost).vhost).queue_ids.items())
    ]


async def unhealthy(node: Node, queues: Sequence[QueueDefinition]) -> list[QueueDefinition]:
    """Those that are down or degraded."""
    records = await survey(node, Query(Detail.HEALTH))
    healthy = {stats.id for stats in records if not stats.degraded}
    return [queue for queue in queues if queue.id not in healthy]


async def column(node: Node, queues: Sequence[QueueDefinition], field: str) -> list[Any] | None:
    """One field of each queue, or None if there is no short cut to it."""
    if field in ("name", "vhost", "durable", "auto_delete"):
        return [getattr(queue, field) for queue in queues]
    if field == "type":
        return [queue.type == "quorum" for queue in queues]
    if field in ("leader", "node", "state"):
        leads = [node.cluster.directory.lead(queue.id) for queue in queues]
        if field == "state":
            return [lead is not None for lead in leads]
        return [lead and node.cluster.membership.name_of(lead.node) for lead in leads]
    if field in _FIGURES:
        records = await survey(node, Query(Detail.LAGS if "age_ms" in field else Detail.COUNTS))
        value_of = attrgetter(_FIGURES[field])
        values = {stats.id: value_of(stats) for stats in records if stats.is_serving}
        return [values.get(queue.id) for queue in queues]
    return None


async def depths_by_vhost(node: Node) -> dict[str, dict[str, int]]:
    parts = await survey(node, Query(skips_empty=True, by_vhost=True))
    depths = {vhost: dict.fromkeys(DEPTHS, 0) for vhost in node.catalog.vhosts}
    for part in parts:
        for name in depths.get(part.vhost, ()):
            depths[part.vhost][name] += getattr(part.counts, name)
    return depths


async def critical_queues(session: Session, *, quorum: bool) -> list[dict[str, Any]]:
    """The quorum or mirrored queues that could not go on if this node stopped now."""
    node, name = session.node, session.node.name
    session.require_tag("monitoring")
    held = [node.catalog.queues.get(group) for group in node.cluster.replicas.hosted]
    of_kind = [
        queue
        for queue in held
        if queue and (queue.type == "quorum" if quorum else node.catalog.mirroring(queue.id))
    ]
    return [
        {"name": shown["name"], "virtual_host": shown["vhost"], "type": shown["type"]}
        for shown in await describe_many(node, of_kind)
        if name in (whole := shown["synchronised"] or shown["online"])
        and len(whole) - 1 <= (len(shown["members"]) // 2 if quorum else 0)
    ]
