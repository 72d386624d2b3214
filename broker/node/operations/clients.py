"""Connections, channels and consumers, on every node in reach."""

import logging
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from broker.catalog.names import quoted
from broker.node.access.session import Session
from broker.node.leading.stats import Detail
from broker.node.monitoring.monitor import ASK_TIMEOUT_S
from broker.node.node import Node
from broker.node.operations.describing import stats_of
from broker.node.operations.registry import operation
from broker.protocol.errors import NotFound

logger = logging.getLogger("broker.node")

_REASON_MAX = 200


def own_unless(session: Session, tag: str) -> str | None:
    """Whose connections the session may reach: its user's, or with that tag, anybody's."""
    session.require_tag("management")
    return None if session.has_tag(tag) else session.user


async def _gathered(node: Node, call: str, *arguments: object) -> list[dict[str, Any]]:
    answers = await node.monitor.ask_all(call, *arguments)
    return [row for _, rows in sorted(answers.items(), key=itemgetter(0)) for row in rows]


@operation("connection.list", http_only=True)
async def list_connections(session: Session) -> list[dict[str, Any]]:
    return await _gathered(session.node, "connections", own_unless(session, "monitoring"))


@operation("channel.list", http_only=True)
async def list_channels(session: Session) -> list[dict[str, Any]]:
    return await _gathered(session.node, "channels", own_unless(session, "monitoring"))


@operation("connection.close", http_only=True)
async def close_connection(
    session: Session, *, name: str, reason: str = "closed by an operator"
) -> None:
    user = own_unless(session, "administrator")
    name, reason = (text.encode(errors="replace").decode() for text in (name, reason))
    closed = await session.node.monitor.ask_all(
        "close_connection", user, name, reason[:_REASON_MAX]
    )
    if not any(closed.values()):
        raise NotFound(f"no connection {quoted(name)}")
    logger.info("user %s closed the connection %s", quoted(session.user), quoted(name))


async def describe_consumers(
    node: Node, vhosts: Sequence[str], queue_id: int | None = None
) -> list[dict[str, Any]]:
    """A client's node knows its consumers, but only the leader knows which one is active."""
    rows = await _gathered(node, "consumers", vhosts, queue_id)
    keys = [tuple(row.pop("key")) for row in rows]
    single = {
        each
        for each, _, _ in keys
        if each in node.catalog.queues
        and node.catalog.settings(each).single_active_consumer
        and node.cluster.directory.lead(each)
    }
    stats = await stats_of(node, sorted(single), Detail.COUNTS, ASK_TIMEOUT_S)
    active = {(each.id, *each.active_consumer) for each in stats.values() if each.active_consumer}
    for row, key in zip(rows, keys, strict=True):
        status = "up" if key[0] not in single else "single_active" if key in active else "waiting"
        row |= {"active": status != "waiting", "activity_status": status}
    return rows
