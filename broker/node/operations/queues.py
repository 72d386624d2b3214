"""Declaring, inspecting, purging and deleting queues."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from broker.catalog import commands, names
from broker.catalog.definitions import QueueDefinition
from broker.catalog.queue_rules import check_equivalent, new_queue
from broker.node.figures import DEPTHS
from broker.node.node import Node
from broker.node.operations.clients import describe_consumers
from broker.node.operations.registry import operation
from broker.node.replies import REPLY_TO
from broker.node.session import Session
from broker.protocol.errors import NotFound, QueueDown, Unavailable

GENERATED_PREFIX = "amq.gen-"
DESCRIBE_TIMEOUT_S = 2.0


@operation("queue.declare")
async def declare_queue(
    session: Session,
    *,
    name: str = "",
    type: str | None = None,
    durable: bool = True,
    exclusive: bool = False,
    auto_delete: bool = False,
    arguments: Mapping[str, Any] | None = None,
    node: str | None = None,
    passive: bool = False,
) -> dict[str, Any]:
    here = session.node
    await here.catalog_ready()
    if name == REPLY_TO or name.startswith(REPLY_TO + "."):
        if name != REPLY_TO and not await here.replies.is_waiting(name):
            raise names.not_found("queue", name, session.vhost)
        return {"name": name, "id": 0, "type": "classic", "messages": 0, "consumers": 1}
    if passive:
        session.require_any("queue", name)
        return await _counted(here, session.find_queue(name))
    # A client may name a generated queue that exists, or, after a reconnect, its own exclusive one.
    known = exclusive or here.catalog.find_queue(session.vhost, name) is not None
    wanted = new_queue(
        session.vhost,
        name
        or GENERATED_PREFIX + base64.urlsafe_b64encode(here.random.randbytes(16)).decode()[:22],
        type=type,
        durable=durable,
        exclusive=exclusive,
        auto_delete=auto_delete,
        server_named=not name or (name.startswith(GENERATED_PREFIX) and known),
        arguments=arguments,
        default_type=here.catalog.default_queue_type(session.vhost),
    )
    session.require("configure", "queue", wanted.name)
    if (exchange := wanted.arguments.get("x-dead-letter-exchange")) is not None:
        session.require("read", "queue", wanted.name)
        session.require("write", "exchange", exchange)
    wanted = replace(wanted, owner=here.owner_for(session) if exclusive else None)
    # An exclusive queue made for a client that has just left must still be cleared away.
    return await here.see_through(_declare(session, wanted, node))


async def _declare(session: Session, wanted: QueueDefinition, leader: str | None) -> dict[str, Any]:
    node = session.node
    if existing := node.catalog.find_queue(wanted.vhost, wanted.name):
        if await _is_on_its_way_out(node, existing):
            await node.change_catalog(commands.delete_queue(existing.id, existing.owner))
        else:
            check_equivalent(existing, wanted)
            if wanted.owner != existing.owner and not session.closed:  # Its client has reconnected.
                await node.change_catalog(commands.update_queue(existing.id, owner=wanted.owner))
            _adopt(session, existing)
            try:
                return await _counted(node, existing)
            except (NotFound, QueueDown) as error:
                if isinstance(error, QueueDown) and existing.durable:
                    raise
                await node.change_catalog(commands.delete_queue(existing.id))
    with node.cluster.placement.found(wanted, leader) as nodes:
        reports = filter(None, map(node.cluster.health.report_of, nodes))
        if wanted.durable and wanted.owner is None and any("disk" in r.alarms for r in reports):
            raise Unavailable(f"no durable queue can be made now: {node.blocked_reason}")
        founders = tuple((each, node.cluster.boot_of(each)) for each in nodes)
        placed = replace(wanted, founders=founders, nodes=tuple(nodes))
        queue_id, created = await node.change_catalog(commands.declare_queue(placed))
        if wanted.owner and not created:  # Its client's previous connection got there first.
            return await _declare(session, wanted, leader)
        _adopt(session, replace(placed, id=queue_id))
        return await _counted(node, replace(placed, id=queue_id))


async def _is_on_its_way_out(node: Node, queue: QueueDefinition) -> bool:
    if queue.durable:
        return False
    if queue.owner is not None and queue.owner[1:3] == (node.id, node.cluster.identity.boot):
        return queue.id not in node.exclusive_queues.get(queue.owner[3], ()) and not any(
            session.serial == queue.owner[3] for session in node.sessions
        )
    return await node.cluster.janitor.is_orphan(queue, grace_s=0.5)


def _adopt(session: Session, queue: QueueDefinition) -> None:
    node = session.node
    if queue.owner is not None:
        owned = node.exclusive_queues.setdefault(session.serial, {})
        for gone in [each for each in owned if each not in node.catalog.queues]:
            del owned[gone]
        owned[queue.id] = None
        if session.closed:
            node.on_session_closed(session)


async def _counted(node: Node, queue: QueueDefinition) -> dict[str, Any]:
    messages, consumers = await node.routes.call_leader(queue.id, "count", True)
    kind = node.catalog.queues.get(queue.id, queue).type
    return {
        "name": queue.name,
        "id": queue.id,
        "type": kind,
        "messages": messages,
        "consumers": consumers,
    }


@operation("queue.delete")
async def delete_queue(
    session: Session, *, name: str, if_unused: bool = False, if_empty: bool = False
) -> int:
    """Returns how many ready messages went with it. A missing queue is no error."""
    node = session.node
    await node.catalog_ready()
    session.require("configure", "queue", name)
    try:
        queue, messages = session.find_queue(name), 0
        if if_unused or if_empty:
            await node.change_catalog(commands.noop())  # Condemn only what can then be deleted.
            messages = await node.routes.call_leader(queue.id, "condemn", if_unused, if_empty)
        # One that cannot answer can still be deleted: that is the way out for a lost queue.
        elif node.cluster.directory.lead(queue.id):
            messages, _ = await node.routes.call_leader(queue.id, "count", False)
    except NotFound:
        return 0
    await node.change_catalog(commands.delete_queue(queue.id))
    return messages


@operation("queue.purge")
async def purge_queue(session: Session, *, name: str) -> int:
    await session.node.catalog_ready()
    session.require("read", "queue", name)
    return int(await session.node.routes.call_leader(session.find_queue(name).id, "purge"))


def find_any_queue(session: Session, name: str) -> QueueDefinition:
    """For looking and managing, so another connection's exclusive queue is found too."""
    if queue := session.node.catalog.find_queue(session.vhost, name):
        return queue
    if not session.node.cluster.catalog_state.trusted:
        raise Unavailable(session.node.unready_reason() or "this node is not ready")
    raise names.not_found("queue", name, session.vhost)


@operation("queue.show")
async def show_queue(session: Session, *, name: str) -> dict[str, Any]:
    if not session.has_tag("management"):
        session.require_any("queue", name)
    queue = find_any_queue(session, name)
    (shown,) = await describe_queues(session.node, [queue])
    consumers = []
    if shown["consumers"] and session.has_tag("management"):
        consumers = await describe_consumers(session.node, [queue.vhost], queue.id)
    return shown | {"consumer_details": consumers}


@operation("queue.list")
async def list_queues(session: Session) -> list[dict[str, Any]]:
    session.require_tag("management")
    queues = [q for q in session.node.catalog.queues.values() if q.vhost == session.vhost]
    return await describe_queues(session.node, sorted(queues, key=lambda queue: queue.name))


async def describe_queues(node: Node, queues: Sequence[QueueDefinition]) -> list[dict[str, Any]]:
    """One call to each leading node. A queue whose leader does not answer shows as down."""
    cluster = node.cluster
    by_leader: dict[str, list[int]] = {}
    for queue in queues:
        if lead := cluster.directory.lead(queue.id):
            by_leader.setdefault(lead.node, []).append(queue.id)
    live: dict[int, dict[str, Any]] = {}

    async def ask(leader: str, ids: list[int]) -> None:
        answers = await cluster.calls.call_each(
            [leader], "describe", ids, timeout_s=DESCRIBE_TIMEOUT_S
        )
        live.update(answers.get(leader, ()))

    await asyncio.gather(*(ask(*pair) for pair in by_leader.items()))
    return [_describe(node, queue, live.get(queue.id)) for queue in queues]


def _describe(node: Node, queue: QueueDefinition, live: dict[str, Any] | None) -> dict[str, Any]:
    cluster, catalog = node.cluster, node.catalog
    holders, name_of = cluster.health.holders(queue), cluster.membership.name_of
    online = [holder for holder in holders if cluster.reachable(holder)]
    policy, quorum = catalog.policy_of(queue), queue.type == "quorum"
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
        "effective_policy_definition": names.plain(catalog.effective_definition(queue)),
        "state": "running" if live else "minority" if quorum and online else "down",
        "reason": None if live else str(cluster.health.why_leaderless(queue)),
        "members": [name_of(holder) for holder in holders],
        "online": [name_of(holder) for holder in online],
        "synchronised": [],
        "syncing": {},
        "message_stats": {},
        "head_message_age_ms": None,
    }
    counts = *DEPTHS, "consumers", "term", "message_bytes", "messages_lost"
    shown |= dict.fromkeys(counts) | (live or {})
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
    if not quorum:
        shown["slave_nodes"] = list(shown["members"][1:])
        shown["synchronised_slave_nodes"] = list(shown["synchronised"][1:])
    return shown
