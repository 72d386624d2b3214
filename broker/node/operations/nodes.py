"""The cluster's status, and each node's service and type."""

import asyncio
from typing import Any, Literal

from broker import __version__
from broker.catalog import commands
from broker.catalog.names import quoted
from broker.cluster import wire
from broker.cluster.cluster import Cluster
from broker.node.access.session import Session
from broker.node.operations.registry import operation
from broker.protocol.errors import PreconditionFailed, Unavailable

DRAIN_WAIT_S = 20.0
POLL_S = 0.1


def serves(cluster: Cluster, node: str) -> bool | None:
    """None if it is out of reach."""
    if node == cluster.id:
        return cluster.in_service
    return peer.hello.in_service if (peer := cluster.links.peers.get(node)) else None


@operation("status")
async def status(session: Session) -> dict[str, Any]:
    cluster, reason = session.node.cluster, session.node.unready_reason()
    nodes = [
        {
            "name": record.name,
            "type": record.type,
            "address": record.address,
            "running": serves(cluster, node) is not None,
            "in_service": bool(serves(cluster, node)),
            "leaving": record.leaving,
            "alarms": list(report.alarms) if (report := cluster.health.report_of(node)) else [],
            "leaders": cluster.directory.queue_counts[node],
        }
        for node, record in sorted(cluster.membership.nodes.items(), key=lambda pair: pair[1].name)
    ]
    return {
        "node": session.node.name,
        "ready": reason is None,
        "reason": reason,
        "cluster_id": cluster.identity.cluster_id,
        "version": __version__,
        "alarms": list(cluster.health.alarms),
        "nodes": nodes,
    }


async def managed_node(session: Session, name: str) -> tuple[Cluster, str]:
    """It does not wait for the catalog, since changing nodes may be what brings that back."""
    cluster = session.node.cluster
    # A node that has just stood still has yet to read whether this client is still there.
    await cluster.changed.until(lambda: not cluster.links.may_be_stale(), DRAIN_WAIT_S)
    session.require_open()
    session.require_tag("administrator")
    return cluster, cluster.membership.find(name)


async def _set_service(session: Session, name: str, wanted: bool) -> None:
    cluster, node = await managed_node(session, name)
    if not await cluster.changed.until(lambda: serves(cluster, node) is not None, 1):
        raise Unavailable(f"node {quoted(name)} is not running")
    await cluster.calls.call(node, "serve", wanted)
    if not await cluster.changed.until(lambda: serves(cluster, node) is wanted, DRAIN_WAIT_S):
        raise Unavailable(f"node {quoted(name)} is still {'starting' if wanted else 'stopping'}")


@operation("node.stop")
async def stop_node(session: Session, *, name: str) -> None:
    await _set_service(session, name, False)


@operation("node.start")
async def start_node(session: Session, *, name: str) -> None:
    await _set_service(session, name, True)


@operation("node.set_type")
async def set_node_type(session: Session, *, name: str, type: Literal["disc", "ram"]) -> None:
    cluster, node = await managed_node(session, name)
    check = cluster.links.vigil()
    await cluster.catalog_state.change(commands.noop())  # The change needs the disc nodes.
    disc_nodes = {*cluster.membership.staying("disc"), node} - ({node} if type == "ram" else set())
    if disc_nodes and sum(map(cluster.reachable, disc_nodes)) <= len(disc_nodes) // 2:
        raise PreconditionFailed("that would leave no majority of the disc nodes up")
    await cluster.membership_state.change(("update", node, {"type": type}), check=check)
    await _until_catalog_moved(cluster)


async def voters_of(cluster: Cluster, group: int) -> list[str] | None:
    """None unless the group has a leader, and its roster is committed."""
    if (lead := cluster.directory.lead(group)) is None:
        return None
    voters: list[str] | None
    voters = (await cluster.calls.call_each([lead.node], "voters", group)).get(lead.node)
    return voters


async def _until_catalog_moved(cluster: Cluster) -> None:
    """The caller may be about to switch off the old disc node, so wait for the new ones to vote."""
    for _ in range(int(DRAIN_WAIT_S / POLL_S)):
        voters = await voters_of(cluster, wire.CATALOG)
        wanted = [n for n in cluster.membership.staying("disc") if cluster.reachable(n)]
        if voters and set(wanted) <= set(voters) <= set(cluster.membership.staying("disc")):
            return
        await asyncio.sleep(POLL_S)
    raise Unavailable("the type is set, but the catalog is still moving to its new disc nodes")
