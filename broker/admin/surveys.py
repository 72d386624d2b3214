"""Questions about many queues at once, which cost less than describing each."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from broker.admin.describing import describe_each, state_rank, type_rank, why_not_served
from broker.admin.parts import Admin
from broker.admin.scope import enter
from broker.catalog.definitions import QueueDefinition
from broker.hosting.led_queues import STATS
from broker.hosting.stats import DEPTHS, TRAFFIC, Detail, Query, QueueStats, total
from broker.peers.calls import ASK_TIMEOUT_S
from broker.sessions.session import Session
from broker.tasks import sliced

_SURVEYED_PER_S_MIN = 20_000
_SUMMED_AT_ONCE = 5000
# The fields of a described queue that come from its statistics, and where those hold them.
_FIGURES = {
    **{name: name for name in ("consumers", "message_bytes", "messages_lost")},
    **{name: f"counts.{name}" for name in DEPTHS},
    **{f"{name}_details.rate": f"rates.{name}" for name in DEPTHS},
    **{f"message_stats.{name}": f"counts.{name}" for name in TRAFFIC},
    **{f"message_stats.{name}_details.rate": f"rates.{name}" for name in TRAFFIC},
    "head_message_age_ms": "head_message_age_ms",
}


async def survey(admin: Admin, query: Query) -> list[QueueStats]:
    """The statistics of every queue whose leader is in reach, or each node's totals by vhost."""
    timeout_s = ASK_TIMEOUT_S + len(admin.catalog.queues) / _SURVEYED_PER_S_MIN
    answers = await admin.calls.call_all(STATS(query), timeout_s)
    return [stats for records in answers.values() for stats in records]


async def led_here(admin: Admin) -> list[tuple[QueueDefinition, QueueStats]]:
    records = await admin.led_queues.measure(Query(Detail.LAGS))
    return [
        (queue, stats)
        async for stats in sliced(records, _SUMMED_AT_ONCE)
        if (queue := admin.catalog.queues.get(stats.id))
    ]


async def total_here(admin: Admin) -> QueueStats:
    records = await admin.led_queues.measure(Query(Detail.LAGS))
    starts = sliced(range(0, len(records), _SUMMED_AT_ONCE), 1)
    return total([total(records[at : at + _SUMMED_AT_ONCE]) async for at in starts])


def queues_in(admin: Admin, session: Session, vhosts: Sequence[str]) -> list[QueueDefinition]:
    """By vhost, and then by name."""
    queues = list[QueueDefinition]()
    for vhost in vhosts:
        ids = admin.catalog.vhost(enter(session, vhost).vhost).queue_ids
        queues += (admin.catalog.queues[ids[name]] for name in sorted(ids))
    return queues


async def unhealthy(admin: Admin, queues: Sequence[QueueDefinition]) -> list[QueueDefinition]:
    """Those that are down or degraded."""
    records = [] if why_not_served(admin) else await survey(admin, Query(Detail.HEALTH))
    healthy = {stats.id for stats in records if not stats.degraded}
    return [queue for queue in queues if queue.id not in healthy]


async def column(admin: Admin, queues: Sequence[QueueDefinition], field: str) -> list[Any] | None:
    """One field of each queue, or None if there is no short cut to it."""
    if field in ("name", "vhost", "durable", "auto_delete"):
        return [getattr(queue, field) for queue in queues]
    if field == "type":
        return [type_rank(admin, queue) async for queue in sliced(queues, 250)]
    if field == "state":
        health = {stats.id: stats for stats in await survey(admin, Query(Detail.HEALTH))}
        return [state_rank(admin, it, health.get(it.id)) async for it in sliced(queues)]
    if field in ("leader", "node"):
        leads = [admin.directory.lead(queue.id) async for queue in sliced(queues, 5000)]
        return [lead and admin.membership.name_of(lead.node) for lead in leads]
    if field in _FIGURES:
        records = await survey(admin, Query(Detail.LAGS if "age_ms" in field else Detail.COUNTS))
        value_of = attrgetter(_FIGURES[field])
        values = {stats.id: value_of(stats) for stats in records if stats.is_serving}
        return [values.get(queue.id) for queue in queues]
    return None


async def depths_by_vhost(admin: Admin) -> dict[str, dict[str, int]]:
    parts = await survey(admin, Query(skips_empty=True, by_vhost=True))
    depths = {vhost: dict.fromkeys(DEPTHS, 0) for vhost in admin.catalog.vhosts}
    for part in parts:
        for name in depths.get(part.vhost, ()):
            depths[part.vhost][name] += getattr(part.counts, name)
    return depths


async def critical_queues(
    admin: Admin, session: Session, *, quorum: bool, whole_zone: bool
) -> list[dict[str, Any]]:
    """The quorum or mirrored queues that could not go on if this node, or its zone, stopped now."""
    session.require_tag("monitoring")
    membership, own, catalog = admin.membership, admin.links.node_id, admin.catalog
    in_zone = [n for n in membership.nodes if membership.zone_of(n) == membership.zone_of(own)]
    stopping = set(map(membership.name_of, in_zone if whole_zone else [own]))
    of_kind = [
        queue
        async for group in sliced(list(catalog.queues if whole_zone else admin.replicas.paths))
        if (queue := catalog.queues.get(group))
        and (queue.type == "quorum" if quorum else catalog.mirroring(queue.id))
    ]
    critical = []
    async for _, shown in describe_each(admin, of_kind):
        whole = set(shown["synchronised"] or shown["online"])
        needed = len(shown["members"]) // 2 + 1 if quorum else 1
        if whole & stopping and len(whole - stopping) < needed:
            critical.append(
                {"name": shown["name"], "virtual_host": shown["vhost"], "type": shown["type"]}
            )
    return critical
