"""Connections, channels and consumers, on every node in reach."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from broker.admin.audit import Audit
from broker.admin.connections import CHANNELS, CLOSE_CONNECTION, CONNECTIONS, CONSUMERS
from broker.admin.describing import stats_of
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog.names import quoted
from broker.hosting.stats import Detail
from broker.peers.calls import ASK_TIMEOUT_S, Request
from broker.protocol.errors import NotFound, Unavailable
from broker.sessions.session import Session

_REASON_MAX = 200


def own_unless(session: Session, tag: str) -> str | None:
    """Whose connections the session may reach: its user's, or with that tag, anybody's."""
    session.require_tag("management")
    return None if session.has_tag(tag) else session.user


async def _gathered(admin: Admin, request: Request[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    answers = await admin.calls.call_all(request)
    return [row for _, rows in sorted(answers.items(), key=itemgetter(0)) for row in rows]


@operation("connection.list", unguarded=True, audit=Audit.NONE)
async def list_connections(admin: Admin, session: Session) -> list[dict[str, Any]]:
    return await _gathered(admin, CONNECTIONS(own_unless(session, "monitoring")))


@operation("channel.list", http_only=True, unguarded=True, audit=Audit.NONE)
async def list_channels(admin: Admin, session: Session) -> list[dict[str, Any]]:
    return await _gathered(admin, CHANNELS(own_unless(session, "monitoring")))


@operation("connection.close", unguarded=True)
async def close_connection(
    admin: Admin, session: Session, *, name: str, reason: str = "closed by an operator"
) -> None:
    user = own_unless(session, "administrator")
    name, reason = (text.encode(errors="replace").decode() for text in (name, reason))
    node_name = name.partition(" -> ")[2]
    nodes = {record.name: node for node, record in admin.membership.nodes.items()}
    nodes[admin.node_name] = admin.links.node_id  # It may not be a member yet.
    request = CLOSE_CONNECTION(user, name, reason[:_REASON_MAX])
    try:
        closed = node_name in nodes and await admin.calls.call(
            nodes[node_name], request, timeout_s=ASK_TIMEOUT_S
        )
    except Unavailable:
        raise Unavailable(
            f"the connection {quoted(name)} may still be open: "
            f"its node {quoted(node_name)} does not answer"
        ) from None
    if not closed:
        raise NotFound(f"no connection {quoted(name)}")


async def describe_consumers(
    admin: Admin, vhosts: Sequence[str], queue_id: int | None = None
) -> list[dict[str, Any]]:
    """A client's node knows its consumers, but only the leader knows which one is active."""
    rows = await _gathered(admin, CONSUMERS(vhosts, queue_id))
    keys = [tuple(row.pop("key")) for row in rows]
    single = {
        each
        for each, _, _ in keys
        if each in admin.catalog.queues
        and admin.catalog.settings(each).single_active_consumer
        and admin.directory.lead(each)
    }
    stats = await stats_of(admin, sorted(single), Detail.COUNTS, ASK_TIMEOUT_S)
    active = {(each.id, *each.active_consumer) for each in stats.values() if each.active_consumer}
    for row, key in zip(rows, keys, strict=True):
        status = "up" if key[0] not in single else "single_active" if key in active else "waiting"
        row |= {"active": status != "waiting", "activity_status": status}
    return rows
