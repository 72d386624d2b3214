"""The whole cluster at a glance. A node out of reach is left out of the sums."""

import asyncio
from collections.abc import Sequence
from typing import Any

from broker import __version__
from broker.admin.audit import Audit
from broker.admin.clients import own_unless
from broker.admin.describing import with_rates
from broker.admin.monitor import REPORT
from broker.admin.nodes import status
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import visible_vhosts
from broker.admin.surveys import survey
from broker.catalog.matchers import EXCHANGE_TYPES
from broker.catalog.names import quoted
from broker.hosting.stats import DEPTHS, Query, total
from broker.meters import MESSAGE_STATS
from broker.peers.calls import ASK_TIMEOUT_S
from broker.protocol.errors import Unavailable
from broker.sessions.session import Session
from broker.sessions.subscription import QueueSubscription
from broker.tasks import sliced

# Tools choose their requests by this. It is the last RabbitMQ that had mirrored queues.
RABBITMQ_VERSION = "3.13.0"


def product() -> dict[str, str]:
    return {
        "product_name": "mini-broker",
        "product_version": __version__,
        "rabbitmq_version": RABBITMQ_VERSION,
    }


def cluster_name(admin: Admin) -> str:
    return f"broker-{admin.metadata.identity.cluster_id}"


@operation("overview", http_only=True, unguarded=True, audit=Audit.NONE)
async def overview(admin: Admin, session: Session) -> dict[str, Any]:
    """Without the monitoring tag: the user's own vhosts and connections, and no traffic."""
    user = own_unless(session, "monitoring")
    vhosts = visible_vhosts(session)
    hosts = [admin.catalog.vhost(name) for name in vhosts]
    parts, answers = await asyncio.gather(
        survey(admin, Query(by_vhost=True)), admin.calls.call_all(REPORT(user))
    )
    visible = set(vhosts)
    sums = total([part for part in parts if part.vhost in visible])
    reports = list(answers.values())
    listeners = [listener for each in reports for listener in each["resources"]["listeners"]]
    state = await status(admin, session)
    queues = sum(len(host.queue_ids) for host in hosts)
    return product() | {
        "management_version": RABBITMQ_VERSION,
        "cluster_name": cluster_name(admin),
        "node": admin.node_name,
        "ready": state["ready"],
        "reason": state["reason"],
        "alarms": [
            {"node": each["name"], "resource": kind}
            for each in state["nodes"]
            for kind in each["alarms"]
        ],
        "rates_mode": "basic",
        "disable_stats": False,
        "exchange_types": [{"name": name, "enabled": True} for name in EXCHANGE_TYPES],
        "listeners": [] if user else listeners,
        "contexts": [] if user else _contexts(listeners),
        "message_stats": {} if user else _traffic(reports),
        "queue_totals": with_rates(DEPTHS, sums.counts, sums.rates),
        "queue_health": {"down": max(0, queues - sums.queues), "degraded": sums.degraded}
        if state["ready"]
        else {"down": queues, "degraded": 0},
        "can_lose_a_zone": state["can_lose_a_zone"],
        "object_totals": {
            "connections": sum(each["connections"] for each in reports),
            "channels": sum(each["channels"] for each in reports),
            "consumers": sums.consumers,
            "exchanges": sum(len(host.exchanges) for host in hosts),
            "queues": queues,
        },
    }


def _contexts(listeners: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """RabbitMQ's name for the places where it serves HTTP. It gives their ports as text."""
    return [
        {"node": each["node"], "description": "Management API", "path": "/"}
        | {"ip": each["ip_address"], "port": str(each["port"])}
        for each in listeners
        if each["protocol"] == "http"
    ]


def _traffic(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name in MESSAGE_STATS:
        shown[name] = sum(each["traffic"][name] for each in reports)
        shown[f"{name}_details"] = {"rate": round(sum(each["rates"][name] for each in reports), 1)}
    return shown


async def node_figures(admin: Admin) -> dict[str, Any]:
    """This node's resources and its view of the cluster. They name no queue, vhost or user."""
    members, down = admin.membership.nodes, 0
    async for queue_id in sliced(list(admin.catalog.queues), 5000):
        down += admin.directory.lead(queue_id) is None
    figures = await admin.monitor.resources() | await _client_figures(admin)
    return figures | {
        "ready": admin.metadata.lease.unready_reason() is None,
        "nodes": len(members),
        "nodes_reachable": sum(map(admin.links.reachable, members)),
        "queues_down": down,
        "queues_led": admin.directory.queue_counts[admin.links.node_id],
        "replicas_fenced": len(admin.replicas.fenced),
    }


async def _client_figures(admin: Admin) -> dict[str, Any]:
    channels = [each async for session in sliced(admin.sessions) for each in list(session.channels)]
    subscriptions = list[QueueSubscription]()
    publishers = consumers = 0
    async for channel in sliced(channels):
        publishers += channel.has_published
        subscriptions += channel.subscriptions
    async for subscription in sliced(subscriptions):
        consumers += subscription.options.subscribed
    return {
        "channels": len(channels),
        "publishers": publishers,
        "consumers": consumers,
        "connections_opened": admin.sessions.opened_count,
        "connections_closed": admin.sessions.opened_count - len(admin.sessions),
    }


@operation("node.list", http_only=True, unguarded=True, audit=Audit.NONE)
async def list_nodes(admin: Admin, session: Session) -> list[dict[str, Any]]:
    """Without the monitoring tag, only what `status` tells every user."""
    session.require_tag("management")
    name_of = admin.membership.name_of
    answers = await admin.calls.call_all(REPORT(None)) if session.has_tag("monitoring") else {}
    resources = {
        name_of(node): report["resources"]
        | {"contexts": _contexts(report["resources"]["listeners"])}
        for node, report in answers.items()
    }
    return [
        each
        | {"partitions": [], "being_drained": each["running"] and not each["in_service"]}
        | resources.get(each["name"], {})
        for each in (await status(admin, session))["nodes"]
    ]


async def why_unready(admin: Admin, name: str) -> str | None:
    """Why that node cannot serve clients, in its own words if it answers. Raises NotFound."""
    node = admin.membership.find(name)
    try:
        report = await admin.calls.call(node, REPORT(None), timeout_s=ASK_TIMEOUT_S)
    except Unavailable:
        return f"node {quoted(name)} does not answer"
    reason: str | None = report["unready_reason"]
    return reason
