"""Connections, channels and consumers, on every node in reach."""

import logging
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from broker.admin.connections import CHANNELS, CLOSE_CONNECTION, CONNECTIONS, CONSUMERS
from broker.admin.describing import stats_of
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog.names import quoted
from broker.hosting.stats import Detail
from broker.peers.calls import ASK_TIMEOUT_S, Request
from broker.protocol.errors import NotFound
from broker.sessions.session import Session

logger = logging.getLogger("broker.node")

_REASON_MAX = 200


def own_unless(session: Session, tag: str) -> str | None:
    """Whose connections the session may reach: its user's, or with that tag, anybody's."""
    session.require_tag("management")
    return None if session.has_tag(tag) else session.user


async def _gathered(admin: Admin, request: Request[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    answers = await admin.calls.call_all(request)
    return [row for _, rows in sorted(answers.items(), key=itemgetter(0)) for row in rows]


@operation("connection.list", http_only=True, unguarded=True)
async def list_connections(admin: Admin, session: Session) -> list[dict[str, Any]]:
    return await _gathered(admin, CONNECTIONS(own_unless(session, "monitoring")))


@operation("channel.list", http_only=True, unguarded=True)
async def list_channels(admin: Admin, session: Session) -> list[dict[str, Any]]:
    return await _gathered(admin, CHANNELS(own_unless(session, "monitoring")))


@operation("connection.close", http_only=True, unguarded=True)
async def close_connection(
    admin: Admin, session: Session, *, name: str, reason: str = "closed by an operator"
) -> None:
    user = own_unless(session, "administrator")
    name, reason = (text.encode(errors="replace").decode() for text in (name, reason))
    closed = await admin.calls.call_all(CLOSE_CONNECTION(user, name, reason[:_REASON_MAX]))
    if not any(closed.values()):
        raise NotFound(f"no connection {quoted(name)}")
    logger.info("user %s closed the connection %s", quoted(session.user), quoted(name))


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
