"""Single definitions by name, which HTTP needs to choose between its status codes."""

from typing import Any, Literal

from broker.catalog import names
from broker.catalog.definitions import Binding
from broker.node.access.session import Session
from broker.node.operations.queues import find_any_queue
from broker.node.operations.registry import operation


@operation("exists", http_only=True)
async def exists(
    session: Session, *, kind: Literal["vhost", "user", "exchange", "queue"], name: str
) -> bool:
    catalog = session.node.catalog
    if kind == "exchange":
        return catalog.find_exchange(session.vhost, name) is not None
    if kind == "queue":
        return catalog.find_queue(session.vhost, name) is not None
    return name in (catalog.vhosts if kind == "vhost" else catalog.users)


@operation("require", http_only=True)
async def require(
    session: Session, *, kind: Literal["user", "exchange", "queue"], name: str
) -> None:
    """Raises NotFound if there is no such thing."""
    if kind == "user":
        session.node.catalog.user(name)
    elif kind == "queue":
        find_any_queue(session, name)
    elif not await exists(session, kind=kind, name=name):
        raise names.not_found(kind, name, session.vhost)


@operation("whoami", http_only=True)
async def whoami(session: Session) -> dict[str, Any]:
    user = session.node.catalog.user(session.user)
    return {"name": user.name, "tags": user.tags}


@operation("binding.between", http_only=True)
async def bindings_between(
    session: Session, *, source: str, destination_type: str, destination: str
) -> list[Binding]:
    """As they are stored, since a listing cannot show every key and argument exactly."""
    ends = source, destination_type, destination
    bindings = session.node.catalog.vhost(session.vhost).bindings
    return [
        each for each in bindings if (each.source, each.destination_type, each.destination) == ends
    ]
