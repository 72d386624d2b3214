"""Declaring, inspecting, purging and deleting queues."""

import base64
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from broker.admin.audit import Audit, note, routine
from broker.admin.clients import describe_consumers
from broker.admin.describing import describe_many, describe_queues
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost, visible_vhosts
from broker.admin.surveys import queues_in
from broker.catalog import commands, names
from broker.catalog.definitions import QueueDefinition
from broker.catalog.queue_rules import check_equivalent, new_queue
from broker.hosting.led_queues import COUNT_STUCK, DELETE, END, PURGE, TOUCH
from broker.metadata.spreading import UNHEARD
from broker.protocol.errors import NotFound, QueueDown, ResourceLocked, Unavailable
from broker.protocol.message import REPLY_TO
from broker.sessions.session import Session

GENERATED_PREFIX = "amq.gen-"


@operation("queue.declare")
async def declare_queue(
    admin: Admin,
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
    # An exclusive queue is its connection's own affair, and some clients make one for each request.
    known = exclusive or admin.catalog.find_queue(session.vhost, name) is not None
    is_for_replies = name == REPLY_TO or name.startswith(REPLY_TO + ".")
    if known or passive or is_for_replies:
        routine()
    if is_for_replies:
        if name != REPLY_TO and not await admin.messaging.replies.is_waiting(name):
            raise names.not_found("queue", name, session.vhost)
        return {"name": name, "messages": 0, "consumers": 1}
    if passive:
        session.require_any("queue", name)
        return await _counted(admin, session, session.find_queue(name), redeclares=False)
    # A client may name a generated queue that exists, or, after a reconnect, its own exclusive one.
    wanted = new_queue(
        session.vhost,
        name
        or GENERATED_PREFIX + base64.urlsafe_b64encode(admin.random.randbytes(16)).decode()[:22],
        type=type,
        durable=durable,
        exclusive=exclusive,
        auto_delete=auto_delete,
        server_named=not name or (name.startswith(GENERATED_PREFIX) and known),
        arguments=arguments,
        default_type=admin.catalog.default_queue_type(session.vhost),
    )
    note(name=wanted.name)
    session.require("configure", "queue", wanted.name)
    if (exchange := wanted.arguments.get("x-dead-letter-exchange")) is not None:
        session.require("read", "queue", wanted.name)
        session.require("write", "exchange", exchange)
    wanted = wanted._replace(owner=admin.exclusive.enrol(session) if exclusive else None)
    admin.messaging.counters.queues_declared += 1
    # Until the queue has a leader it counts towards its node, so the caller may not cut this short.
    return await admin.tasks.shield(_declare(admin, session, wanted, node))


async def _declare(
    admin: Admin, session: Session, wanted: QueueDefinition, leader: str | None
) -> dict[str, Any]:
    if existing := admin.catalog.find_queue(wanted.vhost, wanted.name):
        if await _is_on_its_way_out(admin, existing) or _was_left_behind(admin, existing, wanted):
            if letters := await admin.reaper.delete(existing):
                label = admin.metadata.label(existing.id)
                raise ResourceLocked(f"{label} goes once its {letters} dead letters have left")
        else:
            check_equivalent(existing, wanted)
            if wanted.owner != existing.owner and not session.closed:  # Its client has reconnected.
                await admin.metadata.change_catalog(
                    commands.UpdateQueue(existing.id, owner=wanted.owner)
                )
            admin.exclusive.adopt(session, existing)
            try:
                await admin.metadata.catalog_state.spread_own()
                return await _counted(admin, session, existing)
            except (NotFound, QueueDown) as error:
                if isinstance(error, QueueDown) and not await _is_lost(admin, existing):
                    raise
                delete = commands.DeleteQueue(existing.id, ended_in=existing.incarnation)
                await admin.metadata.change_catalog(delete)
    if not admin.catalog.find_queue(wanted.vhost, wanted.name):
        # The catalog decides, but a client that keeps trying is not to fill its log.
        admin.catalog.vhost(wanted.vhost).check_room_for_queue(wanted.name)
    with admin.placement.place(wanted, leader) as placed:
        queue_id, created = await session.change_catalog(commands.declare_queue(placed))
        admin.messaging.counters.queues_created += created
        if wanted.owner and not created:  # Its client's previous connection got there first.
            return await _declare(admin, session, wanted, leader)
        admin.exclusive.adopt(session, placed := placed._replace(id=queue_id))
        with suppress(NotFound):
            return await _counted(admin, session, placed)
    if admin.metadata.catalog_state.index < queue_id:  # An id is the index of its declare.
        raise Unavailable(UNHEARD)
    if created:  # It has been deleted since, which is no failure of this declare.
        return {"name": wanted.name, "messages": 0, "consumers": 0}
    return await _declare(admin, session, wanted, leader)  # The one that it found has ended.


async def _is_on_its_way_out(admin: Admin, queue: QueueDefinition) -> bool:
    if queue.durable:
        return False
    owner, exclusive = queue.owner, admin.exclusive
    if owner and exclusive.is_from_here(owner) and not exclusive.is_connected(owner):
        return True
    return await admin.reaper.is_orphan(queue)


async def _is_lost(admin: Admin, queue: QueueDefinition) -> bool:
    """Whether a temporary queue has no replica left, and so no dead letters to wait for."""
    return not queue.durable and await admin.reaper.is_orphan(queue._replace(owner=None))


def _was_left_behind(admin: Admin, queue: QueueDefinition, wanted: QueueDefinition) -> bool:
    """Whether its owner has given up the connection that it belonged to, and cannot take it along
    since its node is out of reach. It then ends with that connection, as it would over there."""
    old, new = queue.owner, wanted.owner
    if old is None or new is None or old == new or old.client_id != new.client_id:
        return False
    home = admin.metadata.diagnosis.holders(queue)[0]
    return home == old.node and not admin.links.reachable(home)


async def _counted(
    admin: Admin, session: Session, queue: QueueDefinition, redeclares: bool = True
) -> dict[str, Any]:
    (stats,) = await admin.call_leader(session, TOUCH(queue.id, True, redeclares))
    return {
        "name": queue.name,
        "messages": stats.counts.messages_ready,
        "consumers": stats.consumers,
    }


@operation("queue.delete")
async def delete_queue(
    admin: Admin, session: Session, *, name: str, if_unused: bool = False, if_empty: bool = False
) -> int:
    """Returns how many waiting messages went with it. A missing queue is no error."""
    session.require("configure", "queue", name)
    try:
        queue = session.find_queue(name)
        messages = 0
    except NotFound:
        routine()
        return 0
    if queue.owner:
        routine()
    has_exchange = admin.catalog.settings(queue.id).dead_letter_exchange is not None
    if if_unused or if_empty:
        await session.change_catalog(commands.Noop())  # End only what can then be deleted.
        with suppress(NotFound):
            messages = await admin.call_leader(session, DELETE(queue.id, if_unused, if_empty))
    elif has_exchange or admin.directory.lead(queue.id):  # Dead letters outlast a failover.
        # One that cannot answer can still be deleted: that is the way out for a lost queue.
        with suppress(NotFound, Unavailable):
            (stats,) = await admin.call_leader(session, TOUCH(queue.id, False, False))
            messages = stats.counts.messages_ready + stats.counts.messages_delayed
            if has_exchange or stats.counts.messages_dead_lettering or stats.deaths_uncommitted:
                _, _, letters_stop = await _end_of(admin, session, queue.id)
                messages += await _count_stuck_letters(admin, session, queue.id, letters_stop)
    ended_in = queue.incarnation if if_unused or if_empty else None
    await session.change_catalog(commands.DeleteQueue(queue.id, ended_in=ended_in))
    if ended_in is not None and admin.catalog.incarnation_of(queue.id) > ended_in:
        raise Unavailable(f"{admin.metadata.label(queue.id)} has been repaired meanwhile")
    admin.messaging.counters.queues_deleted += 1
    return messages


@operation("queue.purge")
async def purge_queue(admin: Admin, session: Session, *, name: str) -> int:
    session.require("read", "queue", name)
    queue_id = session.find_queue(name).id
    token = admin.random.getrandbits(63)
    # A call whose answer is lost is repeated, and must not then take what has arrived since.
    incarnation, stop, letters_stop = await _end_of(admin, session, queue_id)

    async def purge_below(*stops: int) -> int:
        while True:
            answer = await admin.call_leader(session, PURGE(queue_id, incarnation, token, *stops))
            if not any(stops := answer[1:]):
                return answer[0]

    count = await purge_below(stop, 0)
    if letters_stop and await _count_stuck_letters(admin, session, queue_id, letters_stop):
        count = await purge_below(0, letters_stop)
    return count


async def _end_of(admin: Admin, session: Session, queue_id: int) -> tuple[int, int, int]:
    """Waits for as long as the leader is making the dead letters that it owes."""
    rounds = None
    while True:
        answer = await admin.call_leader(session, END(queue_id, rounds))
        if (rounds := answer[0]) is None:
            return answer[1:]


async def _count_stuck_letters(admin: Admin, session: Session, queue_id: int, stop: int) -> int:
    """Waits for as long as the dead letters below `stop` are moving."""
    stuck = await admin.call_leader(session, COUNT_STUCK(queue_id, stop, True))
    while stuck is None:
        stuck = await admin.call_leader(session, COUNT_STUCK(queue_id, stop, False))
    return stuck


def find_any_queue(admin: Admin, session: Session, name: str) -> QueueDefinition:
    """For looking and managing, so another connection's exclusive queue is found too."""
    if queue := admin.catalog.find_queue(session.vhost, name):
        return queue
    if not admin.metadata.catalog_state.trusted:
        raise Unavailable(admin.metadata.lease.unready_reason() or "this node is not ready")
    raise names.not_found("queue", name, session.vhost)


@operation("queue.show", unguarded=True, audit=Audit.NONE)
async def show_queue(admin: Admin, session: Session, *, name: str) -> dict[str, Any]:
    if session.has_tag("management"):
        require_tag_in_vhost(session, "management")
    else:
        session.require_any("queue", name)
    queue = find_any_queue(admin, session, name)
    (shown,) = await describe_queues(admin, [queue])
    consumers = []
    if shown["consumers"] and session.has_tag("management"):
        consumers = await describe_consumers(admin, [queue.vhost], queue.id)
    return shown | {"consumer_details": consumers}


@operation("queue.list", unguarded=True, audit=Audit.NONE)
async def list_queues(
    admin: Admin, session: Session, *, all_vhosts: bool = False
) -> AsyncIterator[dict[str, Any]]:
    """Those of the session's vhost, or of all that its user may see."""
    if all_vhosts:
        return describe_many(admin, queues_in(admin, session, visible_vhosts(session)))
    require_tag_in_vhost(session, "management")
    queue_ids = admin.catalog.vhost(session.vhost).queue_ids
    return describe_many(admin, [admin.catalog.queues[queue_ids[it]] for it in sorted(queue_ids)])
