"""The whole cluster at a glance. A node out of reach is left out of the sums."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from broker import __version__
from broker.catalog.matchers import MATCHERS
from broker.node.access.session import Session
from broker.node.access.visit import visible_vhosts
from broker.node.leading.stats import DEPTHS, Query, total
from broker.node.meters import Counters
from broker.node.node import Node
from broker.node.operations.clients import own_unless
from broker.node.operations.describing import with_rates
from broker.node.operations.nodes import status
from broker.node.operations.registry import operation
from broker.node.operations.surveys import survey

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
    parts, answers = await asyncio.gather(
        survey(node, Query(by_vhost=True)), node.monitor.ask_all("report", user)
    )
    visible = set(vhosts)
    sums = total([part for part in parts if part.vhost in visible])
    reports = list(answers.values())
    listeners = [listener for each in reports for listener in each["resources"]["listeners"]]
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
        "listeners": [] if user else listeners,
        "message_stats": {} if user else _traffic(reports),
        "queue_totals": with_rates(DEPTHS, sums.counts, sums.rates),
        "queue_health": {"down": max(0, queues - sums.queues), "degraded": sums.degraded},
        "object_totals": {
            "connections": sum(each["connections"] for each in reports),
            "channels": sum(each["channels"] for each in reports),
            "consumers": sums.consumers,
            "exchanges": sum(len(host.exchanges) for host in hosts),
            "queues": queues,
        },
    }


def _traffic(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name in asdict(Counters()):
        shown[name] = sum(each["traffic"][name] for each in reports)
        shown[f"{name}_details"] = {"rate": round(sum(each["rates"][name] for each in reports), 1)}
    return shown


async def node_figures(node: Node) -> dict[str, Any]:
    """This node's resources and its view of the cluster. They name no queue, vhost or user."""
    cluster, members = node.cluster, node.cluster.membership.nodes
    return await node.monitor.resources() | {
        "cluster_id": cluster.identity.cluster_id,
        "ready": node.unready_reason() is None,
        "nodes": len(members),
        "nodes_reachable": sum(map(cluster.reachable, members)),
        "queues_down": sum(cluster.directory.lead(each) is None for each in node.catalog.queues),
        "queues_led": len(node.leaders.led),
        "replicas_fenced": len(cluster.replicas.fenced),
        "channels": sum(len(session.channels) for session in node.sessions),
    }


@operation("node.list", http_only=True)
async def list_nodes(session: Session) -> list[dict[str, Any]]:
    """Without the monitoring tag, only what `status` tells every user."""
    session.require_tag("management")
    name_of = session.node.cluster.membership.name_of
    answers = (
        await session.node.monitor.ask_all("report", None) if session.has_tag("monitoring") else {}
    )
    resources = {name_of(node): report["resources"] for node, report in answers.items()}
    return [
        each
        | {"partitions": [], "being_drained": each["running"] and not each["in_service"]}
        | resources.get(each["name"], {})
        for each in (await status(session))["nodes"]
    ]
