"""The steps of `broker queue move`. Going out, it copies messages and then removes them."""

from collections.abc import Sequence
from typing import Any

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.hosting.led_queues import (
    LIST_DELAYED,
    NEXT_WAITING,
    READ_WAITING,
    REMOVE_WAITING,
    TOUCH,
)
from broker.protocol.errors import NotFound, PreconditionFailed
from broker.protocol.message import Message
from broker.protocol.native import NUMBER_LIMIT
from broker.queues.jobs.handover import NUMBERS_MAX
from broker.sessions.session import Session


@operation("queue.check_intake", audit=Audit.NONE)
async def check_intake(
    admin: Admin, session: Session, *, name: str, is_idle: bool
) -> dict[str, Any]:
    """What the queue could take, so that no message is taken from its source in vain.

    It counts as a use, or the queue could expire with the messages that have been moved into it.
    If there is nothing to move, a queue that cannot expire is left asleep.
    """
    session.require_tag("administrator")
    session.require("write", "exchange", "")
    settings = admin.catalog.settings(queue_id := session.find_queue(name).id)
    if is_idle and settings.expires_ms is None:
        return {}
    (stats,) = await admin.call_leader(session, TOUCH(queue_id, True, False))

    def room(limit: int | None, used: int) -> int:
        """A queue that drops its head would take more, but only by losing others."""
        return NUMBER_LIMIT if limit is None else limit - used

    return {
        "messages": room(
            settings.length_max, stats.counts.messages - stats.counts.messages_unacknowledged
        ),
        "bytes": room(settings.bytes_max, stats.message_bytes),
        "message_bytes_max": min(admin.config.message_bytes_max, room(settings.bytes_max, 0)),
        "delivery_limit": settings.delivery_limit,
    }


@operation("queue.drop_rules", audit=Audit.NONE)
async def drop_rules(admin: Admin, session: Session, *, name: str) -> dict[str, int | None]:
    """When it confirms a message and drops one: the limits past which it drops its head, and its
    deduplication window."""
    settings = admin.catalog.settings(_readable(session, name))
    limits = {"messages": settings.length_max, "bytes": settings.bytes_max}
    limits = limits if settings.drops_head else dict.fromkeys(limits)
    return limits | {"window_ms": settings.dedup_window_ms}


@operation("queue.next_waiting", audit=Audit.NONE)
async def next_waiting(admin: Admin, session: Session, *, name: str) -> dict[str, Any]:
    queue_id = _readable(session, name)
    incarnation, numbers = await admin.call_leader(session, NEXT_WAITING(queue_id))
    return {"id": queue_id, "incarnation": incarnation, "numbers": numbers}


@operation("queue.list_delayed", audit=Audit.NONE)
async def list_delayed(admin: Admin, session: Session, *, name: str, after: int) -> dict[str, Any]:
    queue_id = _readable(session, name, numbers=[after])
    incarnation, rows = await admin.call_leader(session, LIST_DELAYED(queue_id, after))
    return {"id": queue_id, "incarnation": incarnation, "rows": rows}


@operation("queue.read_waiting", audit=Audit.NONE)
async def read_waiting(
    admin: Admin, session: Session, *, name: str, id: int, incarnation: int, numbers: Sequence[int]
) -> list[Message | None]:
    queue_id = _readable(session, name, id, numbers)
    return await admin.call_leader(session, READ_WAITING(queue_id, incarnation, numbers))


@operation("queue.remove_waiting", audit=Audit.STEPS)
async def remove_waiting(
    admin: Admin, session: Session, *, name: str, id: int, incarnation: int, numbers: Sequence[int]
) -> None:
    queue_id = _readable(session, name, id, numbers)
    await admin.call_leader(session, REMOVE_WAITING(queue_id, incarnation, numbers))


def _readable(
    session: Session, name: str, expected_id: int | None = None, numbers: Sequence[int] = ()
) -> int:
    session.require("read", "queue", name)
    queue_id = session.find_queue(name).id
    if expected_id not in (None, queue_id):
        raise NotFound("the queue that these numbers are from has been deleted")
    if (
        len(numbers) > NUMBERS_MAX
        or len(set(numbers)) < len(numbers)
        or not all(0 <= number < NUMBER_LIMIT for number in numbers)
    ):
        raise PreconditionFailed(f"expected up to {NUMBERS_MAX} different numbers of messages")
    return queue_id
