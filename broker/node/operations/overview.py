"""The whole cluster at a glance. A node out of reach is left out of the sums."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from broker import __version__
from broker.catalog.matchers import MATCHERS
from broker.node.access.session import Session
from broker.node.access.visit import visible_vhosts
from broker.node.leading.figures import DEPTHS, with_rates
from broker.node.meters import Counters
from broker.node.operations.clients import own_unless
from broker.node.operations.nodes import status
from broker.node.operations.registry import operation

# Tools choose their requests by this. It is the last RabbitMQ that had mirrored queues.
RABBITMQ_VERSION = "3.13.0"


def product() -> dict[str, str]:
    return {
        "product_name": "mini-broker",
        "product_version": __version__,
        "rabbitmq_version": RABBITMQ_VERSION,
    }


def cluster_name(session: Session) -> str:
    return f"broker-{session.node.cluster.identity.cluster_id}"


@operation("overview", http_only=True)
async def overview(session: Session) -> dict[str, Any]:
    """Without the monitoring tag: the user's own vhosts and connections, and no traffic."""
    node, user, vhosts = session.node, own_unless(session, "monitoring"), visible_vhosts(session)
    hosts = [node.catalog.vhost(name) for name in vhosts]
    totals, resources = await asyncio.gather(
        node.monitor.ask_all("totals", vhosts if user else None, user),
        node.monitor.ask_all("resources"),
    )
    counts = _summed(answer["counts"] for answer in totals.values())
    rates = _summed(answer["rates"] for answer in totals.values())

    def metered(names: Iterable[str]) -> dict[str, Any]:
        return with_rates((name, counts[name], round(rates[name], 1)) for name in names)

    state, queues = await status(session), sum(len(host.queue_ids) for host in hosts)
    return product() | {
        "management_version": RABBITMQ_VERSION,
        "cluster_name": cluster_name(session),
        "node": node.name,
        "ready": state["ready"],
        "reason": state["reason"],
        "alarms": [
            {"node": each["name"], "resource": kind}
            for each in state["nodes"]
            for kind in each["alarms"]
        ],
        "rates_mode": "basic",
        "exchange_types": [{"name": name, "enabled": True} for name in MATCHERS],
        "listeners": [
            listener for each in resources.values() for listener in each["listeners"] if not user
        ],
        "message_stats": {} if user else metered(asdict(Counters())),
        "queue_totals": metered(DEPTHS),
        "queue_health": {
            "down": max(0, queues - counts["running"]),
            "degraded": counts["degraded"],
        },
        "object_totals": {
            **{name: counts[name] for name in ("connections", "channels", "consumers")},
            "exchanges": sum(len(host.exchanges) for host in hosts),
            "queues": queues,
        },
    }


def _summed(tables: Iterable[dict[str, Any]]) -> dict[str, Any]:
    sums: dict[str, Any] = defaultdict(int)
    for table in tables:
        for name, value in table.items():
            sums[name] += value
    return sums


@operation("node.list", http_only=True)
async def list_nodes(session: Session) -> list[dict[str, Any]]:
    """Without the monitoring tag, only what `status` tells every user."""
    session.require_tag("management")
    name_of = session.node.cluster.membership.name_of
    answers = (
        await session.node.monitor.ask_all("resources") if session.has_tag("monitoring") else {}
    )
    resources = {name_of(node): figures for node, figures in answers.items()}
    return [
        each
        | {"partitions": [], "being_drained": each["running"] and not each["in_service"]}
        | resources.get(each["name"], {})
        for each in (await status(session))["nodes"]
    ]
