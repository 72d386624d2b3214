"""Managing where a queue's replicas are, changing its type, and repairing it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.node.access.session import Session
from broker.node.operations.describing import describe_queues
from broker.node.operations.queues import find_any_queue
from broker.node.operations.registry import operation
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable

POLL_S = 0.05
CONVERSION_WAIT_S = 2.0


async def _managed(session: Session, name: str) -> QueueDefinition:
    await session.node.catalog_ready()
    session.require_open()
    session.require_tag("administrator")
    return find_any_queue(session, name)


async def _until_shown(
    session: Session, name: str, condition: Callable[[dict[str, Any]], bool], otherwise: str
) -> dict[str, Any]:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + session.node.config.operation_timeout_s
    while True:
        (shown,) = await describe_queues(session.node, [find_any_queue(session, name)])
        if shown["leader"] and condition(shown):
            return shown
        if loop.time() > deadline:
            raise Unavailable(shown["reason"] or otherwise)
        await asyncio.sleep(POLL_S)


@operation("queue.sync")
async def sync_queue(session: Session, *, name: str) -> None:
    await session.node.forwarders.call_leader((await _managed(session, name)).id, "sync", True)


@operation("queue.cancel_sync")
async def cancel_sync(session: Session, *, name: str) -> None:
    await session.node.forwarders.call_leader((await _managed(session, name)).id, "sync", False)


async def _quorum_queue(session: Session, name: str) -> QueueDefinition:
    queue = await _managed(session, name)
    if queue.type != "quorum":
        label = session.node.cluster.label(queue.id)
        raise PreconditionFailed(f"{label} is not a quorum queue: a policy places its mirrors")
    await session.node.forwarders.call_leader(queue.id, "touch", False, False)
    return find_any_queue(session, name)


@operation("queue.add_member")
async def add_member(session: Session, *, name: str, node: str) -> None:
    """Returns once the node is a member. It votes when it has caught up."""
    queue, cluster = await _quorum_queue(session, name), session.node.cluster
    if (new := cluster.membership.find(node)) not in cluster.placement.eligible():
        raise Unavailable(f"node {quoted(node)} is down or leaving")
    nodes = list(dict.fromkeys([*queue.nodes, new]))
    size = max(queue.size, len(nodes))
    command = commands.update_queue(queue.id, nodes=nodes, size=size)
    await session.change_catalog(command)
    await _until_shown(session, name, lambda q: node in q["members"], "it is still being added")


@operation("queue.remove_member")
async def remove_member(session: Session, *, name: str, node: str) -> None:
    """The queue's target size drops to what remains, or it would grow back."""
    queue, cluster = await _quorum_queue(session, name), session.node.cluster
    leaving = cluster.membership.find(node)
    nodes = [each for each in queue.nodes if each != leaving]
    if sum(map(cluster.reachable, nodes)) <= len(nodes) // 2:
        left = "no majority of its members up" if nodes else "no member"
        raise PreconditionFailed(f"that would leave {cluster.label(queue.id)} with {left}")
    if leaving in queue.nodes:
        command = commands.update_queue(queue.id, nodes, len(nodes))
        await session.change_catalog(command)
    await _until_shown(
        session, name, lambda q: node not in q["members"], "it is still being removed"
    )


@operation("queue.convert")
async def convert_queue(session: Session, *, name: str, type: str) -> None:
    """Waits a moment for it to finish. If it takes longer, `queue.show` says `converting`."""
    node, cluster = session.node, session.node.cluster
    await node.catalog_ready()
    session.require("configure", "queue", name)
    queue = await _managed(session, name)
    command = commands.convert_queue(queue.id, type, cluster.health.holders(queue))
    await session.change_catalog(command)

    def is_over() -> bool:
        return queue.id not in node.catalog.queues or not node.catalog.queues[queue.id].conversion

    await cluster.changed.until(is_over, CONVERSION_WAIT_S)


@operation("queue.rebalance")
async def rebalance(session: Session) -> list[dict[str, str]]:
    """Even out the leaders of replicated queues, in every vhost. No replica moves."""
    node, cluster = session.node, session.node.cluster
    await node.catalog_ready()
    session.require_tag("administrator")
    queues = list(node.catalog.queues.values())
    shown = zip(queues, await describe_queues(node, queues), strict=True)
    replicated = [
        (queue, each) for queue, each in shown if each["leader"] and len(each["members"]) > 1
    ]
    led, moves = Counter(each["leader"] for _, each in replicated), []
    for queue, each in replicated:
        source, target = each["leader"], min(each["synchronised"], key=led.__getitem__)
        if led[source] - led[target] < 2:
            continue
        try:
            heir = cluster.membership.find(target)
            if await node.forwarders.call_leader(queue.id, "hand_over", heir):
                await node.forwarders.call_leader(queue.id, "touch", False, False)
                led.update({source: -1, target: 1})
                moves.append(
                    {"vhost": queue.vhost, "name": queue.name, "from": source, "to": target}
                )
        except BrokerError:
            continue  # It was deleted or lost its leader meanwhile. The rest can still move.
    return moves


@operation("queue.repair")
async def repair(session: Session, *, name: str, accept_loss: bool = False) -> dict[str, Any]:
    """Bring back a queue that has no leader and will not get one by itself."""
    queue, cluster = await _managed(session, name), session.node.cluster
    holders = [node for node in cluster.health.holders(queue) if cluster.reachable(node)]
    check = cluster.links.vigil()
    if not cluster.directory.lead(queue.id):
        # A replica that only failed a write may be the best. A damaged one is left to salvage.
        await cluster.calls.call_each(holders, "reopen", queue.id, not accept_loss)
    if not await cluster.changed.until(lambda: cluster.directory.lead(queue.id), 2):
        if not accept_loss:
            raise PreconditionFailed(
                f"{cluster.health.why_leaderless(queue)}; "
                "--accept-loss goes on from the best replica in reach, and may lose messages"
            )
        home = await cluster.forcing.force_best(queue.id, check)
        if home is None:
            home = (holders or [cluster.id])[0]
            await cluster.calls.call(home, "force", queue.id)
        if queue.type == "quorum" and home not in queue.nodes:
            # It follows from the forcing, so it is due even if the caller has left.
            await session.node.change_catalog(commands.update_queue(queue.id, [home]))
    shown = await _until_shown(session, name, lambda q: q["messages"] is not None, "it is starting")
    return {"messages": shown["messages"], "messages_lost": shown["messages_lost"]}
