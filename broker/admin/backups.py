"""The steps of a backup and of a restore. They reach every vhost, so they take an administrator."""

from typing import Annotated, Any

import msgspec

from broker.admin.accounts import administer
from broker.admin.audit import Audit
from broker.admin.describing import stats_of
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog import names
from broker.hosting.led_queues import BEGIN_RESTORE, LOAD_BACKUP, READ_FOR_BACKUP
from broker.hosting.stats import Detail
from broker.protocol.checks import Unsigned
from broker.protocol.chunks import decode_chunk
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.queues.jobs.backups import Step
from broker.sessions.moved import mark_of_stored
from broker.sessions.session import Session

_QUEUES_AT_ONCE = 1000
_CHUNK_MESSAGES_MAX = 2000
Token = Annotated[bytes, msgspec.Meta(min_length=1, max_length=32, description="a backup's token")]


@operation("backup.list")
async def list_queues(admin: Admin, session: Session) -> list[tuple[int, str, str]]:
    """The durable queues, but for exclusive ones, and dormant ones that are empty."""
    queues, rows = [it for it in administer(session).queues.values() if it.owner is None], []
    for start in range(0, len(queues), _QUEUES_AT_ONCE):
        part = [queue for queue in queues[start : start + _QUEUES_AT_ONCE] if queue.durable]
        stats = await stats_of(admin, [queue.id for queue in part], Detail.REPLICAS)
        empty = {id for id, it in stats.items() if it.is_dormant and not it.counts.messages}
        rows += [(queue.id, queue.vhost, queue.name) for queue in part if queue.id not in empty]
    return rows


@operation("backup.read", audit=Audit.STEPS)
async def read(
    admin: Admin,
    session: Session,
    *,
    id: Unsigned,
    incarnation: Unsigned | None,
    start: Unsigned,
    stop: Unsigned | None,
    letters_only: bool,
) -> Step:
    administer(session)
    return await admin.call_leader(
        session, READ_FOR_BACKUP(id, incarnation, start, stop, letters_only)
    )


@operation("restore.check", audit=Audit.NONE)
async def check(admin: Admin, session: Session, *, vhost: str, name: str, token: Token) -> None:
    await admin.call_leader(session, BEGIN_RESTORE(_queue_id(session, vhost, name), token, False))


@operation("restore.begin")
async def begin(admin: Admin, session: Session, *, vhost: str, name: str, token: Token) -> int:
    return await admin.call_leader(
        session, BEGIN_RESTORE(_queue_id(session, vhost, name), token, True)
    )


@operation("restore.load", audit=Audit.STEPS)
async def load(
    admin: Admin,
    session: Session,
    *,
    vhost: str,
    name: str,
    token: Token,
    position: Unsigned,
    chunk: bytes,
) -> None:
    queue_id = _queue_id(session, vhost, name)
    if reason := admin.messaging.gate.blocked_reason:
        raise Unavailable(f"the broker is taking no messages: {reason}")
    try:
        decoded = decode_chunk(chunk)
        if not 0 < len(decoded.facts) == len(decoded.messages) <= _CHUNK_MESSAGES_MAX:
            raise ValueError("its counts are wrong")
        pairs = zip(decoded.messages, decoded.facts, strict=True)
        marks = [mark_of_stored(message, facts.death) for message, facts in pairs]
    except (ValueError, msgspec.DecodeError) as error:
        raise PreconditionFailed(f"the backup holds messages that are not valid: {error}") from None
    rows: list[Any] = msgspec.to_builtins(decoded.facts)
    await admin.call_leader(
        session, LOAD_BACKUP(queue_id, token, position, decoded.messages, marks, rows)
    )


def _queue_id(session: Session, vhost: str, name: str) -> int:
    if (queue := administer(session).find_queue(vhost, name)) is None:
        raise names.not_found("queue", name, vhost)
    return queue.id
