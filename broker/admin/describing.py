"""A queue as `queue show` and the HTTP API present it."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from broker.admin.parts import Admin
from broker.catalog import names
from broker.catalog.definitions import QueueDefinition
from broker.hosting.led_queues import STATS
from broker.hosting.stats import DEPTHS, TRAFFIC, Detail, Query, QueueStats
from broker.metadata.zones import outlasts_any_zone
from broker.protocol.errors import BrokerError

DESCRIBE_TIMEOUT_S = 2.0
# Described at one go. Between slices the node goes on with its other work.
SLICE = 250


async def describe_each(
    admin: Admin, queues: Sequence[QueueDefinition]
) -> AsyncIterator[tuple[QueueDefinition, dict[str, Any]]]:
    for start in range(0, len(queues), SLICE):
        part = queues[start : start + SLICE]
        for pair in zip(part, await describe_queues(admin, part), strict=True):
            yield pair
        await asyncio.sleep(0)


def describe_many(admin: Admin, queues: Sequence[QueueDefinition]) -> AsyncIterator[dict[str, Any]]:
    return (shown async for _, shown in describe_each(admin, queues))


async def describe_queues(admin: Admin, queues: Sequence[QueueDefinition]) -> list[dict[str, Any]]:
    """A queue whose leader does not answer shows as down."""
    stats = await stats_of(admin, [queue.id for queue in queues], Detail.REPLICAS)
    return [_describe(admin, queue, stats.get(queue.id)) for queue in queues]


async def stats_of(
    admin: Admin, queue_ids: Iterable[int], detail: Detail, timeout_s: float = DESCRIBE_TIMEOUT_S
) -> dict[int, QueueStats]:
    """One call to each leading node. A queue whose leader does not answer is left out."""
    by_leader: dict[str, list[int]] = {}
    for queue_id in queue_ids:
        if lead := admin.directory.lead(queue_id):
            by_leader.setdefault(lead.node, []).append(queue_id)
    found: dict[int, QueueStats] = {}

    async def ask(leader: str, ids: list[int]) -> None:
        with suppress(BrokerError):
            records = await admin.calls.call(leader, STATS(Query(detail, ids)), timeout_s=timeout_s)
            found.update((stats.id, stats) for stats in records)

    await asyncio.gather(*(ask(*pair) for pair in by_leader.items()))
    return found


def with_rates(names: Iterable[str], counts: object, rates: object) -> dict[str, Any]:
    """Those fields of two records, as RabbitMQ shows a count and its change per second."""
    shown: dict[str, Any] = {}
    for name in names:
        shown[name] = getattr(counts, name)
        shown[f"{name}_details"] = {"rate": getattr(rates, name)}
    return shown


def _figures(stats: QueueStats) -> dict[str, Any]:
    assert stats.replicas is not None
    shown = asdict(stats.replicas) | {
        "term": stats.term,
        "message_bytes": stats.message_bytes,
        "messages_lost": stats.messages_lost,
    }
    if stats.is_serving:
        shown |= with_rates(DEPTHS, stats.counts, stats.rates) | {
            "consumers": stats.consumers,
            "head_message_age_ms": stats.head_message_age_ms,
            "message_stats": with_rates(TRAFFIC, stats.counts, stats.rates),
        }
    return shown


def why_not_served(admin: Admin) -> str | None:
    """A node that is not ready refuses work for every queue, even for one that it leads."""
    reason = admin.metadata.lease.unready_reason()
    return reason and f"node {names.quoted(admin.node_name)} cannot serve clients: {reason}"


def _state(admin: Admin, queue: QueueDefinition, *, is_led: bool) -> str:
    if is_led:
        return "unavailable" if admin.metadata.lease.unready_reason() else "running"
    holders = admin.metadata.diagnosis.holders(queue) if queue.type == "quorum" else ()
    return "minority" if any(map(admin.links.reachable, holders)) else "down"


def type_rank(admin: Admin, queue: QueueDefinition) -> int:
    """For sorting: classic, mirrored and then quorum."""
    if queue.type == "quorum":
        return 2
    return int(queue.id in admin.catalog.queues and admin.catalog.mirroring(queue.id) is not None)


def state_rank(admin: Admin, queue: QueueDefinition, health: QueueStats | None) -> int:
    """For sorting: the worst first, and degraded queues before the others that run."""
    state = _state(admin, queue, is_led=health is not None)
    if health and state == "running":
        return 3 if health.degraded else 4
    return ("down", "minority", "unavailable").index(state)


def _describe(admin: Admin, queue: QueueDefinition, live: QueueStats | None) -> dict[str, Any]:
    catalog = admin.catalog
    holders = admin.metadata.diagnosis.holders(queue)
    name_of = admin.membership.name_of
    online = [holder for holder in holders if admin.links.reachable(holder)]
    policy = catalog.policy_of(queue)
    reason = why_not_served(admin) if live else str(admin.metadata.diagnosis.why_leaderless(queue))
    quorum = queue.type == "quorum"
    imposed = catalog.policy_of(queue, operator=True)
    shown: dict[str, Any] = {
        "name": queue.name,
        "vhost": queue.vhost,
        "type": "quorum" if quorum else "classic",
        "mirrored": catalog.mirroring_of(queue) is not None,
        "converting": bool(queue.conversion),
        "durable": queue.durable,
        "auto_delete": queue.auto_delete,
        "exclusive": queue.owner is not None,
        "arguments": names.plain(queue.arguments),
        "policy": policy.name if policy else None,
        "operator_policy": imposed.name if imposed else None,
        "effective_policy_definition": names.plain(catalog.effective_definition(queue)),
        "state": _state(admin, queue, is_led=live is not None),
        "dormant": live is not None and live.is_dormant,
        "reason": reason,
        "members": [name_of(holder) for holder in holders],
        "online": [name_of(holder) for holder in online],
        "synchronised": [],
        "syncing": {},
        "message_stats": {},
        "head_message_age_ms": None,
    }
    shown |= dict.fromkeys((*DEPTHS, "consumers", "term", "message_bytes", "messages_lost"))
    if live:
        shown |= _figures(live)
    shown["leader"] = shown["members"][0] if live else None
    shown["node"] = shown["members"][0]
    lags = shown.pop("lags", [None] * len(shown["members"]))
    shown["replicas"] = [
        {
            "node": name,
            "leader": name == shown["leader"],
            "online": name in shown["online"],
            "synchronised": name in shown["synchronised"],
            "lag": lag,
            # A follower that has answered this leader, and still does, is in its term.
            "term": shown["term"] if lag is not None and name in shown["online"] else None,
        }
        for name, lag in zip(shown["members"], lags, strict=True)
    ]
    shown["can_lose_a_zone"] = _queue_can_lose_a_zone(admin, shown)
    if not quorum:
        shown["slave_nodes"] = list(shown["members"][1:])
        shown["synchronised_slave_nodes"] = list(shown["synchronised"][1:])
    return shown


def can_lose_a_zone(admin: Admin) -> bool | None:
    """Whether the catalog and membership would keep a majority. None if no node names a zone."""
    membership = admin.membership
    if not membership.has_zones:
        return None
    return all(
        outlasts_any_zone(
            list(filter(admin.links.reachable, voters)), len(voters) // 2 + 1, membership.zone_of
        )
        for voters in map(membership.voters_among, (membership.nodes, membership.staying("disc")))
    )


def _queue_can_lose_a_zone(admin: Admin, shown: dict[str, Any]) -> bool | None:
    if not (cluster_can := can_lose_a_zone(admin)):
        return cluster_can
    needed = len(shown["members"]) // 2 + 1 if shown["type"] == "quorum" else 1
    whole = [id for id, it in admin.membership.nodes.items() if it.name in shown["synchronised"]]
    return outlasts_any_zone(whole, needed, admin.membership.zone_of)
