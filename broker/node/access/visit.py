"""A session that lasts for one management request. It is no connection, and may have no vhost."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from broker.catalog.names import quoted
from broker.node.access.session import Session
from broker.protocol.errors import AccessRefused

if TYPE_CHECKING:
    from broker.node.node import Node


class _Unheard:
    def on_closed(self, reason: str) -> None:
        """The request ends by itself."""

    def on_blocked(self, reason: str | None) -> None:
        """A request that publishes looks for an alarm first."""


def visit(
    node: "Node", user: str, peer: tuple[str, int], has_left: Callable[[], bool], vhost: str = ""
) -> Session:
    """For an authenticated user, who must have the management tag."""
    session = Session(
        node,
        user,
        vhost,
        serial=0,
        client_id=b"",
        events=_Unheard(),
        protocol="HTTP",
        peer=peer,
        client_properties={},
        has_left=has_left,
    )
    session.require_tag("management")
    return session


def enter(session: Session, vhost: str, *, to_change: bool = False) -> Session:
    """The same user in that vhost. A tag may open it, but grants no permission in it."""
    if not _may_enter(session, vhost, to_change):
        raise AccessRefused(
            f"access to vhost {quoted(vhost)} refused for user {quoted(session.user)}"
        )
    return visit(session.node, session.user, session.peer, session.has_left, vhost)


def visible_vhosts(session: Session) -> list[str]:
    session.require_tag("management")
    return [name for name in sorted(session.node.catalog.vhosts) if _may_enter(session, name)]


def _may_enter(session: Session, vhost: str, to_change: bool = False) -> bool:
    permitted = session.user in session.node.catalog.vhost(vhost).permissions
    return permitted or session.has_tag("administrator" if to_change else "monitoring")
