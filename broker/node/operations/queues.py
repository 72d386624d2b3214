"""Declaring, inspecting, purging and deleting queues."""

import base64
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from broker.catalog import commands, names
from broker.catalog.definitions import QueueDefinition
from broker.catalog.queue_rules import check_equivalent, new_queue
from broker.node.access.session import Session
from broker.node.channels.replies import REPLY_TO
from broker.node.leading.stats import unpack_stats
from broker.node.node import Node
from broker.node.operations.clients import describe_consumers
from broker.node.operations.describing import describe_many, describe_queues
from broker.node.operations.registry import operation
from broker.protocol.errors import NotFound, QueueDown, ResourceLocked, Unavailable

GENERATED_PREFIX = "amq.gen-"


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
        return {"name": name, "messages": 0, "consumers": 1}
    if passive:
        session.require_any("queue", name)
        return await _counted(here, session.find_queue(name), redeclares=False)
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
    wanted = replace(wanted, owner=here.exclusive.enrol(session) if exclusive else None)
    # An exclusive queue made for a client that has just left must still be cleared away.
    return await here.see_through(_declare(session, wanted, node))


async def _declare(session: Session, wanted: QueueDefinition, leader: str | None) -> dict[str, Any]:
    node = session.node
    if existing := node.catalog.find_queue(wanted.vhost, wanted.name):
        if await _is_on_its_way_out(node, existing) or _was_left_behind(node, existing, wanted):
            if letters := await node.cluster.janitor.delete(existing):
                label = node.cluster.label(existing.id)
                raise ResourceLocked(f"{label} goes once its {letters} dead letters have left")
        else:
            check_equivalent(existing, wanted)
            if wanted.owner != existing.owner and not session.closed:  # Its client has reconnected.
                await node.change_catalog(commands.update_queue(existing.id, owner=wanted.owner))
            node.exclusive.adopt(session, existing)
            try:
                return await _counted(node, existing)
            except (NotFound, QueueDown) as error:
                if isinstance(error, QueueDown) and not await _is_on_its_way_out(node, existing):
                    raise
                await node.change_catalog(commands.delete_queue(existing.id))
    # An exclusive queue is seen through, since only its id lets it go with a client that has left.
    declarer = node if wanted.owner else session
    with node.cluster.placement.found(wanted, leader) as placed:
        queue_id, created = await declarer.change_catalog(commands.declare_queue(placed))
        if wanted.owner and not created:  # Its client's previous connection got there first.
            return await _declare(session, wanted, leader)
        node.exclusive.adopt(session, placed := replace(placed, id=queue_id))
        return await _counted(node, placed)


async def _is_on_its_way_out(node: Node, queue: QueueDefinition) -> bool:
    if queue.durable:
        return False
    owner, exclusive = queue.owner, node.exclusive
    if owner and exclusive.is_from_here(owner) and not exclusive.is_connected(owner):
        return True
    return await node.cluster.janitor.is_orphan(queue)


def _was_left_behind(node: Node, queue: QueueDefinition, wanted: QueueDefinition) -> bool:
    """Whether its owner has given up the connection that it belonged to, and cannot take it along
    since its node is out of reach. It then ends with that connection, as it would over there."""
    old, new = queue.owner, wanted.owner
    if old is None or new is None or old == new or old.client_id != new.client_id:
        return False
    home = node.cluster.health.holders(queue)[0]
    return home == old.node and not node.cluster.reachable(home)


async def _counted(node: Node, queue: QueueDefinition, redeclares: bool = True) -> dict[str, Any]:
    (stats,) = unpack_stats(await node.forwarders.call_leader(queue.id, "touch", True, redeclares))
    return {
        "name": queue.name,
        "messages": stats.counts.messages_ready,
        "consumers": stats.consumers,
    }


@operation("queue.delete")
async def delete_queue(
    session: Session, *, name: str, if_unused: bool = False, if_empty: bool = False
) -> int:
    """Returns how many waiting messages went with it. A missing queue is no error."""
    node = session.node
    await node.catalog_ready()
    session.require("configure", "queue", name)
    try:
        queue, messages = session.find_queue(name), 0
    except NotFound:
        return 0
    call = partial(node.forwarders.call_leader, queue.id, check=session.require_open)
    if if_unused or if_empty:
        await session.change_catalog(commands.noop())  # End only what can then be deleted.
        with suppress(NotFound):
            messages = await call("delete", if_unused, if_empty)
    elif node.cluster.directory.lead(queue.id):
        # One that cannot answer can still be deleted: that is the way out for a lost queue.
        with suppress(NotFound, Unavailable):
            (stats,) = unpack_stats(await call("touch", False, False))
            messages = stats.counts.messages_ready + stats.counts.messages_delayed
            if stats.counts.messages_dead_lettering or stats.deaths_uncommitted:
                _, letters_stop = await call("end")
                messages += await _see_off_letters(call, letters_stop)
    await session.change_catalog(commands.delete_queue(queue.id))
    return messages


@operation("queue.purge")
async def purge_queue(session: Session, *, name: str) -> int:
    node = session.node
    await node.catalog_ready()
    session.require("read", "queue", name)
    call = partial(node.forwarders.call_leader, session.find_queue(name).id)
    token = node.random.getrandbits(63)
    # A call whose answer is lost is repeated, and must not then take what has arrived since.
    stop, letters_stop = await call("end", check=session.require_open)
    count = await call("purge", token, stop, 0)
    if letters_stop and await _see_off_letters(call, letters_stop):
        count = await call("purge", token, 0, letters_stop)
    return int(count)


async def _see_off_letters(call: Callable[..., Awaitable[Any]], stop: int) -> int:
    """Waits for as long as the dead letters below `stop` are moving. Returns how many are stuck."""
    while (stuck := await call("see_off", stop)) is None:
        pass
    return int(stuck)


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
    return await describe_many(session.node, sorted(queues, key=lambda queue: queue.name))
