"""Sessions that last for one HTTP request, and the vhosts that their users may look into."""

from collections.abc import Callable

from broker.catalog.names import quoted
from broker.metadata.metadata import Metadata
from broker.protocol.errors import AccessRefused
from broker.sessions.access.login import Login
from broker.sessions.session import Session


class _Unheard:
    def on_closed(self, reason: str) -> None:
        """The request ends by itself."""

    def on_blocked(self, reason: str | None) -> None:
        """A request that publishes looks for an alarm first."""


def request_session(
    metadata: Metadata,
    login: Login,
    peer: tuple[str, int],
    has_left: Callable[[], bool],
    vhost: str = "",
) -> Session:
    """For an authenticated user, who must have the management tag."""
    session = Session(
        metadata,
        login,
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
    _check_may_enter(session, vhost, to_change)
    return request_session(session.metadata, session.login, session.peer, session.has_left, vhost)


def require_tag_in_vhost(session: Session, tag: str) -> None:
    """For what a tag allows in the session's own vhost. A connection outlasts the permissions that
    let it in, so each request must pass the same test as one over HTTP."""
    session.require_tag(tag)
    _check_may_enter(session, session.vhost, to_change=tag != "management")


def visible_vhosts(session: Session) -> list[str]:
    session.require_tag("management")
    return [name for name in sorted(session.catalog.vhosts) if _may_enter(session, name)]


def _check_may_enter(session: Session, vhost: str, to_change: bool) -> None:
    if not _may_enter(session, vhost, to_change):
        raise AccessRefused(
            f"access to vhost {quoted(vhost)} refused for user {quoted(session.user)}"
        )


def _may_enter(session: Session, vhost: str, to_change: bool = False) -> bool:
    permitted = session.user in session.catalog.vhost(vhost).permissions
    return permitted or session.has_tag("administrator" if to_change else "monitoring")
