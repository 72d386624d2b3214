"""Looking into a queue, discarding some of its messages, and sending its dead letters back."""

import re
from collections.abc import Sequence
from typing import Any

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.hosting.led_queues import DISCARD, FIND_DEAD, FIND_MATCHING, PEEK, REDRIVE
from broker.protocol.errors import NotFound, PreconditionFailed
from broker.protocol.message import Message
from broker.queues.filters import Filter, as_text
from broker.queues.jobs.browsing import MESSAGES_MAX, Peeked
from broker.ranges import Ranges
from broker.sessions.session import Session

_POSITION_MAX = 1 << 62  # Past the end of any queue, and still fit to send to its leader.


@operation("queue.peek", audit=Audit.NONE)
async def peek(
    admin: Admin, session: Session, *, name: str, position: int = 0, count: int = 1
) -> list[tuple[Message, bool, str]]:
    """Fewer than `count` come if they are many or large. An empty list is the end of the queue."""
    rows, _ = await browse(admin, session, name=name, position=position, count=count)
    return [(row.message, row.redelivered, row.state) for row in rows]


@operation("queue.browse", audit=Audit.NONE)
async def browse(
    admin: Admin,
    session: Session,
    *,
    name: str,
    position: int = 0,
    count: int = 1,
    message_id: str | None = None,
    headers: dict[str, Any] | None = None,
) -> tuple[list[Peeked], int | None]:
    """One step of a peek: up to `count` that match, and where to go on, or None at the end."""
    session.require("read", "queue", name)
    if position < 0 or count < 1:
        raise PreconditionFailed("the position is at least 0, and the count at least 1")
    scanned = min(count, MESSAGES_MAX) if message_id is None and not headers else MESSAGES_MAX
    request = PEEK(
        session.find_queue(name).id,
        min(position, _POSITION_MAX),
        scanned,
        _filter(message_id, headers),
    )
    rows, following = await admin.call_leader(session, request)
    return rows[:count], rows[count].position if len(rows) > count else following


@operation("queue.discard")
async def discard(
    admin: Admin,
    session: Session,
    *,
    name: str,
    message_id: str | None = None,
    headers: dict[str, Any] | None = None,
) -> int:
    """Removes the messages that match, whatever their state, and returns how many."""
    session.require("read", "queue", name)
    if message_id is None and not headers:
        raise PreconditionFailed("give a message id or a header; to drop every message, purge")
    queue_id, wanted = session.find_queue(name).id, _filter(message_id, headers)
    start, stop, count = 0, None, 0
    while stop is None or start < stop:
        incarnation, bounds, start, stop = await admin.call_leader(
            session, FIND_MATCHING(queue_id, start, stop, wanted)
        )
        if bounds:
            count += await admin.call_leader(session, DISCARD(queue_id, incarnation, bounds))
    return count


def _filter(message_id: str | None, headers: dict[str, Any] | None) -> Filter:
    return Filter(message_id, {name: as_text(value) for name, value in (headers or {}).items()})


@operation("queue.redrive", audit=Audit.STEPS)
async def redrive(
    admin: Admin,
    session: Session,
    *,
    name: str,
    count: int | None = None,
    cursor: str | None = None,
    message_id: str | None = None,
    headers: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """One step. Call again with its `cursor`, until that is None or enough have moved."""
    step = await choose_redrive(
        admin,
        session,
        name=name,
        count=count,
        cursor=cursor,
        message_id=message_id,
        headers=headers,
    )
    return {
        "moved": await redrive_chosen(admin, session, name=name, choice=step.pop("choice")),
        **step,
    }


@operation("queue.choose_redrive", audit=Audit.NONE)
async def choose_redrive(
    admin: Admin,
    session: Session,
    *,
    name: str,
    count: int | None = None,
    cursor: str | None = None,
    message_id: str | None = None,
    headers: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The first half of a step, which changes nothing. Its `choice` names exact messages, so the
    second half takes no others, however late or often it runs."""
    queue_id = _redrivable(session, name)
    if count is not None and count < 1:
        raise PreconditionFailed("the count is at least 1")
    if cursor is not None and not re.fullmatch(r"[0-9]{1,19}:[0-9]{1,19}", cursor):
        raise PreconditionFailed("that cursor is not one that a redrive returned")
    start, stop = map(int, cursor.split(":")) if cursor else (0, None)
    step = min(count or MESSAGES_MAX, MESSAGES_MAX)
    found = await admin.call_leader(
        session, FIND_DEAD(queue_id, start, stop, step, _filter(message_id, headers))
    )
    return {
        "choice": [queue_id, found.incarnation, *found.redrivable],
        "skipped": sum(found.skipped.values()),
        "reasons": found.skipped,
        "remaining": found.remaining,
        "cursor": f"{found.start}:{found.stop}" if found.remaining else None,
    }


@operation("queue.redrive_chosen", audit=Audit.STEPS)
async def redrive_chosen(
    admin: Admin, session: Session, *, name: str, choice: Sequence[int]
) -> int:
    """Returns how many of the chosen messages have left."""
    queue_id = _redrivable(session, name)
    try:
        numbers = Ranges.checked(choice[2:])
    except ValueError:
        numbers = None
    if numbers is None or len(choice) < 2 or sum(b - a for a, b in numbers.runs()) > MESSAGES_MAX:
        raise PreconditionFailed("that choice is not one that queue.choose_redrive returned")
    if choice[0] != queue_id:
        raise NotFound("the queue that they were chosen from has been deleted")
    return await admin.call_leader(session, REDRIVE(queue_id, choice[1], numbers.bounds))


def _redrivable(session: Session, name: str) -> int:
    session.require("read", "queue", name)
    session.require("write", "exchange", "")
    return session.find_queue(name).id
