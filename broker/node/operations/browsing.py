"""Looking into a queue, and sending its dead letters back."""

import re
from typing import Any

from broker.node.access.session import Session
from broker.node.leading.browsing import MESSAGES_MAX, Found, Peeked
from broker.node.operations.registry import operation
from broker.protocol.errors import PreconditionFailed

_POSITION_MAX = 1 << 62  # Past the end of any queue, and still fit to send to its leader.


@operation("queue.peek")
async def peek(session: Session, *, name: str, position: int = 0, count: int = 1) -> list[Peeked]:
    """Fewer than `count` come if they are many or large. An empty list is the end of the queue."""
    await session.node.catalog_ready()
    session.require("read", "queue", name)
    if position < 0 or count < 1:
        raise PreconditionFailed("the position is at least 0, and the count at least 1")
    queue_id, call = session.find_queue(name).id, session.node.forwarders.call_leader
    found = await call(queue_id, "peek", min(position, _POSITION_MAX), min(count, MESSAGES_MAX))
    return [Peeked(*fields) for fields in found]


@operation("queue.redrive")
async def redrive(
    session: Session, *, name: str, count: int | None = None, cursor: str | None = None
) -> dict[str, Any]:
    """One step. Call again with its `cursor`, until that is None or enough have moved."""
    await session.node.catalog_ready()
    session.require("read", "queue", name)
    session.require("write", "exchange", "")
    if count is not None and count < 1:
        raise PreconditionFailed("the count is at least 1")
    if cursor is not None and not re.fullmatch(r"[0-9]{1,19}:[0-9]{1,19}", cursor):
        raise PreconditionFailed("that cursor is not one that a redrive returned")
    start, stop = map(int, cursor.split(":")) if cursor else (0, None)
    queue_id, call = session.find_queue(name).id, session.node.forwarders.call_leader
    # Chosen apart from the move, so that a move repeated after a failover takes no others.
    step = min(count or MESSAGES_MAX, MESSAGES_MAX)
    found = Found(*await call(queue_id, "find_dead", start, stop, step))
    return {
        "moved": await call(queue_id, "redrive", found.redrivable),
        "skipped": found.skipped,
        "remaining": found.remaining,
        "cursor": f"{found.start}:{found.stop}" if found.remaining else None,
    }
