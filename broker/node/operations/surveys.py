"""Questions about many queues at once, which cost less than describing each."""

from collections.abc import Sequence
from typing import Any

from broker.catalog.definitions import QueueDefinition
from broker.node.access.session import Session
from broker.node.access.visit import enter
from broker.node.leading.figures import DEPTHS
from broker.node.node import Node
from broker.node.operations.describing import describe_many

_FIGURES = (*DEPTHS, "message", "consumers", "head_message_age_ms")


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
    healthy = {each for ids in (await node.monitor.ask_all("healthy")).values() for each in ids}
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
    if field.startswith(_FIGURES):
        answers = await node.monitor.ask_all("column", field.encode(errors="replace").decode())
        values = dict(pair for pairs in answers.values() for pair in pairs)
        return [values.get(queue.id) for queue in queues]
    return None


async def depths_by_vhost(node: Node) -> dict[str, dict[str, int]]:
    depths = {vhost: dict.fromkeys(DEPTHS, 0) for vhost in node.catalog.vhosts}
    for rows in (await node.monitor.ask_all("depths")).values():
        for vhost, counts in rows:
            for name, count in zip(DEPTHS, counts, strict=True):
                if vhost in depths:
                    depths[vhost][name] += count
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
