"""Taking a node out of the cluster, in good order or by force."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.cluster import wire
from broker.cluster.cluster import Cluster
from broker.cluster.founding import listed
from broker.cluster.membership import last_disc_node
from broker.node.access.session import Session
from broker.node.operations.nodes import DRAIN_WAIT_S, POLL_S, managed_node, serves, voters_of
from broker.node.operations.registry import operation
from broker.protocol.errors import PreconditionFailed, Unavailable

ELECTION_WAIT_S = 3.0
Check = Callable[[], None]


@operation("node.reset")
async def reset_node(session: Session, *, name: str, force: bool = False) -> dict[str, Any]:
    """Remove a running node, which then erases its data and becomes a cluster of one."""
    cluster, node = await managed_node(session, name)
    if serves(cluster, node) is None:
        raise Unavailable(f"node {quoted(name)} is not running: remove it, and erase its directory")
    if len(cluster.membership.nodes) > 1:
        return await _remove(cluster, node, force, resets=True)
    if cluster.catalog.queues and not force:
        raise PreconditionFailed("this is the only node, so every queue would be lost: use --force")
    await cluster.calls.call(node, "expect_reset", True)
    cluster.events.on_expelled()
    return {"warnings": []}


@operation("node.remove")
async def remove_node(session: Session, *, name: str, force: bool = False) -> dict[str, Any]:
    return await _remove(*await managed_node(session, name), force, resets=False)


async def _remove(cluster: Cluster, node: str, force: bool, resets: bool) -> dict[str, Any]:
    name, drains = cluster.membership.name_of(node), bool(serves(cluster, node))
    if len(cluster.membership.nodes) == 1 or (
        drains and cluster.membership.staying("disc") == [node]
    ):
        raise last_disc_node(name)
    if not cluster.in_service:
        raise Unavailable("this node is out of service: ask another one")
    check = cluster.links.vigil()
    warnings = await _restore_cluster_groups(cluster, force and not drains, check)
    if cluster.membership.staying("disc") == [node]:
        raise last_disc_node(name)
    await cluster.changed.until(lambda: not cluster.health.unready_reason(), ELECTION_WAIT_S)
    await cluster.changed.until(lambda: not _at_risk(cluster, node, drains), ELECTION_WAIT_S)
    await cluster.changed.until(lambda: drains or force or not _obscure(cluster), ELECTION_WAIT_S)
    check()
    # It may have returned meanwhile, and be the very vote that these waits were for.
    drains = bool(serves(cluster, node))
    if (at_risk := _at_risk(cluster, node, drains)) and not force:
        remedy = "`queue repair` lets it move" if drains else "once it serves, its queues can move"
        raise PreconditionFailed(
            f"node {quoted(name)} holds the last replica, or part of the majority, of "
            f"{listed(at_risk)}: {remedy}, or --force accepts losing messages there"
        )
    if not drains and not force and (obscure := _obscure(cluster)):
        raise PreconditionFailed(
            f"node {quoted(name)} may hold part of the majority of {listed(obscure)}, where "
            "there is no leader to ask: --force accepts that it may then need `queue repair`"
        )
    if resets or drains:  # A removal overrules a reset that did not go through.
        await cluster.calls.call(node, "expect_reset", resets)
    if not drains and not at_risk and not warnings:
        return await _remove_absent(cluster, node, force, check)
    if drains:
        for queue in at_risk:
            await cluster.catalog_state.change(commands.delete_queue(queue.id), check=check)
        await cluster.membership_state.change(("update", node, {"leaving": True}), check=check)
        gone = await cluster.changed.until(
            lambda: node in cluster.membership.removed or not cluster.links.peers, DRAIN_WAIT_S
        )
        warnings += [f"deleted {listed(at_risk)}, which had no other replica"] * bool(at_risk)
        if not gone:
            warnings.append("it is still moving its queues: keep it running until it has left")
            return {"warnings": warnings, "leaving": True}
    else:
        await cluster.membership_state.change(("remove", node), check=check)
        warnings += [await _recover(cluster, queue, check) for queue in at_risk]
    return {"warnings": warnings}


async def _remove_absent(cluster: Cluster, node: str, force: bool, check: Check) -> dict[str, Any]:
    """A removed node is turned away, so it must first be a vote that nobody needs. It may return
    at any moment, and cast the very vote that commits its removal."""
    await cluster.membership_state.change(("update", node, {"leaving": True}), check=check)
    deadline = asyncio.get_running_loop().time() + DRAIN_WAIT_S
    while node not in cluster.membership.removed:
        if asyncio.get_running_loop().time() > deadline:
            warning = "the node is still needed: it leaves when it has returned, or if asked again"
            return {"warnings": [warning], "leaving": True}
        is_needed = await _may_be_needed(cluster, node) or (_obscure(cluster) and not force)
        check()
        if is_needed or serves(cluster, node) or _at_risk(cluster, node, drains=False):
            await asyncio.sleep(POLL_S)
            continue
        try:
            await cluster.membership_state.change(("remove", node), patient=False)
            break
        except Unavailable:
            await asyncio.sleep(POLL_S)
    return {"warnings": []}


async def _may_be_needed(cluster: Cluster, node: str) -> bool:
    for group in cluster.shared:
        voters = await voters_of(cluster, group)
        if voters is None or node in voters:
            return True
    leaders = [each for each, led in cluster.directory.queue_counts.items() if led]
    answers = await cluster.calls.call_each(leaders, "relies_on", node)
    return any(answers.get(leader, True) for leader in leaders)


def _obscure(cluster: Cluster) -> list[QueueDefinition]:
    """The queues whose voters are unknown. The catalog says only which they should become."""
    voting = [q for q in cluster.catalog.queues.values() if q.type == "quorum" or q.conversion]
    return [queue for queue in voting if not cluster.directory.lead(queue.id)]


async def _restore_cluster_groups(cluster: Cluster, force: bool, check: Check) -> list[str]:
    warnings, health = [], cluster.health
    for group, why in (
        (wire.MEMBERSHIP, health.why_no_membership),
        (wire.CATALOG, health.why_no_catalog),
    ):
        if await cluster.changed.until(partial(cluster.directory.lead, group), ELECTION_WAIT_S):
            continue
        if not force:
            raise Unavailable(f"{why()}; if they are lost for good, --force goes on without them")
        await cluster.forcing.force_best(group, check)
        warnings.append(
            f"{cluster.label(group)} had lost its majority, and its latest changes may be lost. "
            "Never start the lost nodes together again: they would form a second cluster"
        )
    return warnings


def _at_risk(cluster: Cluster, node: str, drains: bool) -> list[QueueDefinition]:
    """The durable queues that cannot simply carry on without that node."""
    held = [q for q in cluster.catalog.queues.values() if node in cluster.health.holders(q)]
    if drains:  # Each leader moves its own queue, so only one that has none is left behind.
        held = [queue for queue in held if cluster.health.holders(queue) == [node]]
    return [queue for queue in held if queue.durable and not cluster.directory.lead(queue.id)]


async def _recover(cluster: Cluster, queue: QueueDefinition, check: Check) -> str:
    label = cluster.label(queue.id)
    if best := await cluster.forcing.force_best(queue.id, check):
        name = quoted(cluster.membership.name_of(best))
        return f"{label} goes on from its replica on {name}: messages that it lacked are lost"
    if any(holder in cluster.membership.nodes for holder in cluster.health.holders(queue)):
        return f"{label} stays down until another of its nodes returns or is removed"
    await cluster.catalog_state.change(commands.delete_queue(queue.id), check=check)
    return f"deleted {label}, which had no other replica"
