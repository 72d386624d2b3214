"""The cluster's status, and each node's service and type."""

import asyncio
from typing import Any, Literal

from broker import __version__
from broker.admin.audit import Audit
from broker.admin.describing import can_lose_a_zone
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog import commands
from broker.catalog.names import quoted
from broker.control.removal import DRAIN_WAIT_S, POLL_S
from broker.control.service import SERVE
from broker.metadata.membership import UpdateNode
from broker.peers import wire
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.sessions.session import Session


@operation("status", unguarded=True, audit=Audit.NONE)
async def status(admin: Admin, session: Session) -> dict[str, Any]:
    reason = admin.metadata.lease.unready_reason()
    voters = admin.membership.voters_among(admin.membership.nodes)
    nodes = [
        {
            "name": record.name,
            "type": record.type,
            "address": record.address,
            "zone": record.zone or None,
            "version": admin.links.release_of(node),
            "votes": node in voters,
            "running": admin.links.is_in_service(node) is not None,
            "in_service": bool(admin.links.is_in_service(node)),
            "leaving": record.leaving,
            "alarms": list(report.alarms) if (report := admin.metadata.reports.of(node)) else [],
            "leaders": admin.directory.queue_counts[node],
        }
        for node, record in sorted(admin.membership.nodes.items(), key=lambda pair: pair[1].name)
    ]
    return {
        "node": admin.node_name,
        "ready": reason is None,
        "reason": reason,
        "cluster_id": admin.metadata.identity.cluster_id,
        "version": __version__,
        "alarms": list(admin.metadata.reports.own_alarms),
        "nodes": nodes,
        "can_lose_a_zone": can_lose_a_zone(admin),
    }


async def managed_node(admin: Admin, session: Session, name: str) -> str:
    """The guard for operations on nodes. Unlike the usual one it does not wait for the catalog,
    since changing the nodes may be what brings that back. Returns the node's id."""
    # A node that has just stood still has yet to read whether this client is still there.
    await admin.metadata.changed.until(lambda: not admin.links.may_be_stale(), DRAIN_WAIT_S)
    session.require_open()
    session.require_tag("administrator")
    return admin.membership.find(name)


async def _set_service(admin: Admin, session: Session, name: str, wanted: bool) -> None:
    node = await managed_node(admin, session, name)
    if not await admin.metadata.changed.until(
        lambda: admin.links.is_in_service(node) is not None, 1
    ):
        raise Unavailable(f"node {quoted(name)} is not running")
    await admin.calls.call(node, SERVE(wanted))
    if not await admin.metadata.changed.until(
        lambda: admin.links.is_in_service(node) is wanted, DRAIN_WAIT_S
    ):
        raise Unavailable(f"node {quoted(name)} is still {'starting' if wanted else 'stopping'}")


@operation("node.stop", unguarded=True)
async def stop_node(admin: Admin, session: Session, *, name: str) -> None:
    await _set_service(admin, session, name, False)


@operation("node.start", unguarded=True)
async def start_node(admin: Admin, session: Session, *, name: str) -> None:
    await _set_service(admin, session, name, True)


@operation("node.remove", unguarded=True)
async def remove_node(
    admin: Admin, session: Session, *, name: str, force: bool = False
) -> dict[str, Any]:
    return await admin.removal.remove(await managed_node(admin, session, name), force)


@operation("node.reset", unguarded=True)
async def reset_node(
    admin: Admin, session: Session, *, name: str, force: bool = False
) -> dict[str, Any]:
    return await admin.removal.reset(await managed_node(admin, session, name), force)


@operation("node.set_type", unguarded=True)
async def set_node_type(
    admin: Admin, session: Session, *, name: str, type: Literal["disc", "ram"]
) -> None:
    node = await managed_node(admin, session, name)
    check = admin.links.pause_check()
    await admin.metadata.catalog_state.change(commands.Noop())  # The change needs the disc nodes.
    disc_nodes = {*admin.membership.staying("disc"), node} - ({node} if type == "ram" else set())
    if disc_nodes and sum(map(admin.links.reachable, disc_nodes)) <= len(disc_nodes) // 2:
        raise PreconditionFailed("that would leave no majority of the disc nodes up")
    await admin.metadata.membership_state.change(UpdateNode(node, {"type": type}), check=check)
    await _until_catalog_moved(admin)


async def _until_catalog_moved(admin: Admin) -> None:
    """The caller may be about to switch off the old disc node, so wait for the new ones to vote."""
    for _ in range(int(DRAIN_WAIT_S / POLL_S)):
        voters = await admin.removal.voters_of(wire.CATALOG)
        chosen = admin.membership.voters_among(admin.membership.staying("disc"))
        wanted = list(filter(admin.links.reachable, chosen))
        if voters and set(wanted) <= set(voters) <= set(admin.membership.staying("disc")):
            return
        await asyncio.sleep(POLL_S)
    raise Unavailable("the type is set, but the catalog is still moving to its new disc nodes")
