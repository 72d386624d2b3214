"""The log's line for each administrative or destructive act: who, from where, and on what.

The registry records every operation that does not say otherwise, and an argument's text is shown
only if it is listed here. So a new operation can neither go unrecorded nor leak a secret.
"""

import asyncio
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

from broker.catalog.names import NAME_BYTES_MAX
from broker.config import join_address
from broker.protocol.errors import AccessRefused, BrokerError, Unavailable
from broker.sessions.session import Session

logger = logging.getLogger("broker.audit")

STEPS_QUIET_S = 60.0
_STEPS_REMEMBERED_MAX = 1024
_TABLE_CHARACTERS_MAX = 1024
_SHOWN = frozenset(
    (
        *("name", "vhost", "user", "node", "exchange", "source", "destination", "message_id"),
        *("type", "destination_type", "default_queue_type", "routing_key", "tags", "limit"),
        *("pattern", "definition", "apply_to", "configure", "write", "read", "reason"),
    )
)


class Audit(Enum):
    """Which calls of an operation get a line."""

    EACH = auto()
    STEPS = auto()  # A long job calls it for each batch, so one a minute for a session and object.
    NONE = auto()  # It only reads.


class _Act:
    def __init__(self) -> None:
        self.task = asyncio.current_task()
        self.is_routine = False
        self.facts: dict[str, object] = {}


_act = ContextVar[_Act | None]("act", default=None)


def _current() -> _Act | None:
    """Tasks and callbacks inherit the variable, but are no part of the act that began them."""
    act = _act.get()
    return act if act and act.task is asyncio.current_task() else None


def routine() -> None:
    """The running operation has turned out to be nothing to record, such as a repeated declare."""
    if act := _current():
        act.is_routine = True


def note(**facts: object) -> None:
    """Add these to the running operation's line. They are shown as they are."""
    if act := _current():
        act.facts |= facts


@contextmanager
def recorded(
    session: Session, operation: str, arguments: Mapping[str, Any], audit: Audit = Audit.EACH
) -> Iterator[None]:
    """Logs the block's outcome, unless it is a mistake that changed nothing, or the block is a
    part of another act."""
    if _current():
        yield
        return
    token = _act.set(act := _Act())
    outcome: str | None = "unknown"
    try:
        yield
        outcome = "done"
    except AccessRefused:
        outcome = "refused"
        raise
    except Unavailable:  # It may yet have taken effect.
        raise
    except BrokerError:
        outcome = None
        raise
    finally:
        _act.reset(token)
        act.task = None
        if outcome and not act.is_routine:
            if audit is not Audit.STEPS:
                _log(session, operation, outcome, arguments, act.facts)
            elif _is_due(session, f"{operation} {outcome} {_object_of(arguments)}"):
                _log(
                    session, operation, outcome, arguments, {}
                )  # One step's figures would mislead.


def _object_of(arguments: Mapping[str, Any]) -> str:
    return " ".join(_shown(arguments.get(key)) for key in ("vhost", "name"))


def _is_due(session: Session, step: str) -> bool:
    now, logged_at = asyncio.get_running_loop().time(), session.steps_audited_at
    if step in logged_at and now - logged_at[step] < STEPS_QUIET_S:
        return False
    if len(logged_at) >= _STEPS_REMEMBERED_MAX:
        logged_at.clear()
    logged_at[step] = now
    return True


def _log(
    session: Session,
    operation: str,
    outcome: str,
    arguments: Mapping[str, Any],
    facts: Mapping[str, object],
) -> None:
    fields: dict[str, object] = {
        "by": session.user,
        "from": join_address(*session.peer),
        "over": session.protocol,
        "in": session.vhost,
    }
    shown = {key: _shown(value) for key, value in fields.items() if value}
    for key, value in arguments.items():
        if value in (None, {}) or value is False:
            continue
        # Until the operation has accepted a table or a list, it may be of any size and depth.
        is_safe = key in _SHOWN and (isinstance(value, str) or outcome == "done")
        shown[key] = _shown(value) if is_safe or isinstance(value, int) else "..."
    shown |= {key: _shown(value) for key, value in facts.items()}
    pairs = " ".join(f"{key}={text}" for key, text in shown.items())
    logger.info("audit: %s %s %s", operation, outcome, pairs)


def _shown(value: object) -> str:
    """As JSON, so that no text can pass for another field or another line."""
    if isinstance(value, str) and len(value) > NAME_BYTES_MAX:
        value = value[:NAME_BYTES_MAX] + "..."
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    if len(text) > _TABLE_CHARACTERS_MAX and not isinstance(value, str):
        return "..."
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
