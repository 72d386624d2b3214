"""Managing where a queue's replicas are, changing its type, and repairing it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, get_args

from broker.admin.audit import Audit
from broker.admin.describing import describe_each, describe_queues
from broker.admin.parts import Admin
from broker.admin.queues import find_any_queue
from broker.admin.registry import operation
from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition, QueueType
from broker.catalog.names import quoted
from broker.catalog.policy_rules import mirroring_policy
from broker.catalog.queue_rules import converted
from broker.control.reconcilers import HAND_OVER, SYNC
from broker.hosting.led_queues import TOUCH
from broker.metadata.zones import balanced
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.sessions.session import Session
from broker.tasks import sliced

POLL_S = 0.05
CONVERSION_WAIT_S = 2.0


def _managed(admin: Admin, session: Session, name: str) -> QueueDefinition:
    session.require_tag("administrator")
    return find_any_queue(admin, session, name)


async def _until_shown(
    admin: Admin,
    session: Session,
    name: str,
    condition: Callable[[dict[str, Any]], bool],
    otherwise: str,
) -> dict[str, Any]:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + admin.config.operation_timeout_s
    while True:
        (shown,) = await describe_queues(admin, [find_any_queue(admin, session, name)])
        if shown["leader"] and condition(shown):
            return shown
        if loop.time() > deadline:
            raise Unavailable(shown["reason"] or otherwise)
        await asyncio.sleep(POLL_S)


@operation("queue.sync")
async def sync_queue(admin: Admin, session: Session, *, name: str) -> None:
    await admin.call_leader(session, SYNC(_managed(admin, session, name).id, True))


@operation("queue.cancel_sync")
async def cancel_sync(admin: Admin, session: Session, *, name: str) -> None:
    await admin.call_leader(session, SYNC(_managed(admin, session, name).id, False))


async def _quorum_queue(admin: Admin, session: Session, name: str) -> QueueDefinition:
    queue = _managed(admin, session, name)
    if queue.type != "quorum":
        label = admin.metadata.label(queue.id)
        raise PreconditionFailed(f"{label} is not a quorum queue: a policy places its mirrors")
    await admin.call_leader(session, TOUCH(queue.id, False, False))
    return find_any_queue(admin, session, name)


@operation("queue.add_member")
async def add_member(admin: Admin, session: Session, *, name: str, node: str) -> None:
    """Returns once the node is a member. It votes when it has caught up."""
    queue = await _quorum_queue(admin, session, name)
    if (new := admin.membership.find(node)) not in admin.placement.eligible():
        raise Unavailable(f"node {quoted(node)} is down or leaving")
    nodes = list(dict.fromkeys([*queue.nodes, new]))
    if balanced(nodes, admin.membership.zone_of) != nodes:
        raise PreconditionFailed(
            f"that would give one zone half of the votes of {admin.metadata.label(queue.id)}: "
            "add a member in another zone first"
        )
    size = max(queue.size, len(nodes))
    command = commands.UpdateQueue(queue.id, nodes=nodes, size=size)
    await session.change_catalog(command)
    await _until_shown(
        admin, session, name, lambda q: node in q["members"], "it is still being added"
    )


@operation("queue.remove_member")
async def remove_member(admin: Admin, session: Session, *, name: str, node: str) -> None:
    """The queue's target size drops to what remains, or it would grow back."""
    queue = await _quorum_queue(admin, session, name)
    leaving = admin.membership.find(node)
    nodes = [each for each in queue.nodes if each != leaving]
    if sum(map(admin.links.reachable, nodes)) <= len(nodes) // 2:
        left = "no majority of its members up" if nodes else "no member"
        raise PreconditionFailed(f"that would leave {admin.metadata.label(queue.id)} with {left}")
    if leaving in queue.nodes:
        command = commands.UpdateQueue(queue.id, nodes, len(nodes))
        await session.change_catalog(command)
    await _until_shown(
        admin, session, name, lambda q: node not in q["members"], "it is still being removed"
    )


@operation("queue.convert")
async def convert_queue(admin: Admin, session: Session, *, name: str, type: str) -> None:
    """Waits a moment for it to finish. If it takes longer, `queue.show` says `converting`."""
    session.require("configure", "queue", name)
    queue = _managed(admin, session, name)
    command = commands.convert_queue(queue.id, type, admin.metadata.diagnosis.holders(queue))
    await session.change_catalog(command)

    def is_over() -> bool:
        return queue.id not in admin.catalog.queues or not admin.catalog.queues[queue.id].conversion

    await admin.metadata.changed.until(is_over, CONVERSION_WAIT_S)


@operation("queue.conversions", http_only=True, audit=Audit.NONE)
async def list_conversions(admin: Admin, session: Session, *, name: str) -> list[str]:
    """The types that `queue.convert` would accept now."""
    queue = _managed(admin, session, name)
    vhost = admin.catalog.vhost(session.vhost)

    def fits(type: QueueType) -> bool:
        try:
            wanted = converted(queue, type, ())
        except PreconditionFailed:
            return False
        # A policy that does not reach the queue as it is may reach what it would become.
        tables = (vhost.policy_table(operator).values() for operator in (False, True))
        return type != "classic" or not any(mirroring_policy(each, wanted) for each in tables)

    return list(filter(fits, get_args(QueueType)))


@operation("queue.rebalance")
async def rebalance(admin: Admin, session: Session) -> list[dict[str, str]]:
    """Even out the leaders of replicated queues over the zones. No replica moves."""
    session.require_tag("administrator")
    queues, membership = list(admin.catalog.queues.values()), admin.membership
    replicated = [
        (queue, each["leader"], each["synchronised"])
        async for queue, each in describe_each(admin, queues)
        if each["leader"] and len(each["members"]) > 1
    ]
    zones = {record.name: membership.zone_of(node) for node, record in membership.nodes.items()}
    led, moves = Counter(zones.get(leader) for _, leader, _ in replicated), []
    async for queue, source, synchronised in sliced(replicated):
        target = min(synchronised, key=lambda name: led[zones.get(name)])
        if led[zones.get(source)] - led[zones.get(target)] < 2:
            continue
        try:
            heir = admin.membership.find(target)
            if await admin.call_leader(session, HAND_OVER(queue.id, heir)):
                await admin.call_leader(session, TOUCH(queue.id, False, False))
                led.update({zones.get(source): -1, zones.get(target): 1})
                moves.append(
                    {"vhost": queue.vhost, "name": queue.name, "from": source, "to": target}
                )
        except BrokerError:
            continue  # It was deleted or lost its leader meanwhile. The rest can still move.
    return moves


@operation("queue.repair")
async def repair(
    admin: Admin, session: Session, *, name: str, accept_loss: bool = False
) -> dict[str, Any]:
    """Bring back a queue that has no leader and will not get one by itself."""
    await admin.recovery.repair(_managed(admin, session, name), accept_loss)
    shown = await _until_shown(
        admin, session, name, lambda q: q["messages"] is not None, "it is starting"
    )
    return {"messages": shown["messages"], "messages_lost": shown["messages_lost"]}
