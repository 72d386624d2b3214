"""Single definitions by name, which HTTP needs to choose between its status codes."""

from typing import Any, Literal

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.queues import find_any_queue
from broker.admin.registry import operation
from broker.catalog import names
from broker.catalog.definitions import Binding
from broker.sessions.session import Session


@operation("exists", http_only=True, unguarded=True, audit=Audit.NONE)
async def exists(
    admin: Admin,
    session: Session,
    *,
    kind: Literal["vhost", "user", "exchange", "queue"],
    name: str,
) -> bool:
    catalog = admin.catalog
    if kind == "exchange":
        return catalog.find_exchange(session.vhost, name) is not None
    if kind == "queue":
        return catalog.find_queue(session.vhost, name) is not None
    return name in (catalog.vhosts if kind == "vhost" else catalog.users)


@operation("require", http_only=True, unguarded=True, audit=Audit.NONE)
async def require(
    admin: Admin, session: Session, *, kind: Literal["user", "exchange", "queue"], name: str
) -> None:
    """Raises NotFound if there is no such thing."""
    if kind == "user":
        admin.catalog.user(name)
    elif kind == "queue":
        find_any_queue(admin, session, name)
    elif not await exists(admin, session, kind=kind, name=name):
        raise names.not_found(kind, name, session.vhost)


@operation("whoami", http_only=True, unguarded=True, audit=Audit.NONE)
async def whoami(admin: Admin, session: Session) -> dict[str, Any]:
    user = admin.catalog.user(session.user)
    return {"name": user.name, "tags": user.tags}


@operation("binding.between", http_only=True, unguarded=True, audit=Audit.NONE)
async def bindings_between(
    admin: Admin, session: Session, *, source: str, destination_type: str, destination: str
) -> list[Binding]:
    """As they are stored, since a listing cannot show every key and argument exactly."""
    ends = source, destination_type, destination
    bindings = admin.catalog.vhost(session.vhost).bindings
    return [
        each for each in bindings if (each.source, each.destination_type, each.destination) == ends
    ]
