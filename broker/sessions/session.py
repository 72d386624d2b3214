"""A logged-in connection, whatever its protocol. Every permission is checked here."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

from broker.catalog import names
from broker.catalog.commands import Command
from broker.catalog.definitions import Access, QueueDefinition
from broker.catalog.queue_rules import locked
from broker.metadata.metadata import Metadata
from broker.protocol.errors import AccessRefused, Unavailable
from broker.sessions.access.login import Login
from broker.sessions.traffic import Traffic

if TYPE_CHECKING:
    from broker.sessions.channel import Channel

Kind = Literal["queue", "exchange"]

_VERDICTS_MAX = 1024
# The tags that stand in for a lesser one. No tag implies `impersonator`.
_IMPLIED_BY: Mapping[str, tuple[str, ...]] = {
    "management": ("policymaker", "monitoring", "administrator"),
    "policymaker": ("administrator",),
    "monitoring": ("administrator",),
}


class SessionEvents(Protocol):
    def on_closed(self, reason: str) -> None:
        """The broker ended the session, which is closed already."""

    def on_blocked(self, reason: str | None) -> None:
        """A resource alarm began, or with None, ended."""


class Session:
    """One user in one vhost. `Sessions.open` makes it for a connection. One that lasts for a
    single HTTP request may have "" as its vhost."""

    def __init__(
        self,
        metadata: Metadata,
        login: Login,
        vhost: str,
        *,
        serial: int,
        client_id: bytes,
        events: SessionEvents,
        protocol: str,
        peer: tuple[str, int],
        client_properties: dict[str, Any],
        connected_at_ms: int = 0,
        has_left: Callable[[], bool] = lambda: False,
        on_close: Callable[["Session"], None] = lambda _: None,
    ) -> None:
        self.metadata = metadata
        self.catalog = metadata.catalog
        self.login = login
        self.user = login.user
        self.vhost = vhost
        self.serial = serial
        self.client_id = client_id
        self.events = events
        self.protocol = protocol
        self.peer = peer
        self.client_properties = client_properties
        self.connected_at_ms = connected_at_ms
        self._on_close = on_close
        self.negotiated: dict[str, int] = {}  # The limits of its protocol, for listings.
        self.tls = False
        self.channels: dict[Channel, None] = {}  # Each adds and removes itself.
        self.traffic = Traffic()
        self.steps_audited_at: dict[str, float] = {}  # For `admin/audit.py`.
        self.closed = False
        self.has_left = has_left  # For a session of one request, which nobody closes.
        self._user_id = self.catalog.user(login.user).id
        self._vhost_id = self.catalog.vhost(vhost).id if vhost else None
        self._verdicts: dict[tuple[Access, str], bool] = {}
        self._verdicts_version = self.catalog.version

    def revoked_reason(self) -> str | None:
        """Why the session must end. A namesake of a deleted user or vhost does not save it."""
        user = self.catalog.users.get(self.user)
        if user is None or user.id != self._user_id:
            return f"user {names.quoted(self.user)} is deleted"
        vhost = self.catalog.vhosts.get(self.vhost)
        if self.vhost and (vhost is None or vhost.id != self._vhost_id):
            return f"vhost {names.quoted(self.vhost)} is deleted"
        return None

    def require_open(self) -> None:
        """Before each try at a change. A client that has left may have made it through another
        node, and gone on to do what a late try would undo."""
        if self.closed or self.has_left():
            raise Unavailable("the connection has closed")
        self.login.check()

    async def change_catalog(self, command: Command, spare_indexes: int = 0) -> Any:
        return await self.metadata.change_catalog(command, self.require_open, spare_indexes)

    def require(self, permission: Access, kind: Kind, name: str) -> None:
        name = _checked_name(kind, name)
        if not self._may(permission, name):
            raise AccessRefused(
                f"{permission} access to {names.describe(kind, name, self.vhost)} "
                f"refused for user {names.quoted(self.user)}"
            )

    def require_topic(self, permission: Literal["write", "read"], exchange: str, key: str) -> None:
        """For a routing key, once `require` has passed the exchange."""
        if not self.catalog.permits_topic(self.user, self.vhost, permission, exchange, key):
            raise AccessRefused(
                f"{permission} access to topic {names.quoted(key)} in "
                f"{names.describe('exchange', exchange, self.vhost)} "
                f"refused for user {names.quoted(self.user)}"
            )

    def require_any(self, kind: Kind, name: str) -> None:
        """Any one permission will do, as for a passive declare."""
        if not any(self._may(access, _checked_name(kind, name)) for access in get_args(Access)):
            self.require("configure", kind, name)

    def _may(self, permission: Access, name: str) -> bool:
        catalog = self.catalog
        if self._verdicts_version != catalog.version or len(self._verdicts) > _VERDICTS_MAX:
            self._verdicts = {}
            self._verdicts_version = catalog.version
        verdict = self._verdicts.get((permission, name))
        if verdict is None:
            verdict = self.revoked_reason() is None and catalog.permits(
                self.user, self.vhost, permission, name
            )
            self._verdicts[permission, name] = verdict
        return verdict

    def has_tag(self, tag: str) -> bool:
        if self.revoked_reason() is not None:
            return False
        held = self.catalog.users[self.user].tags
        return any(enough in held for enough in (tag, *_IMPLIED_BY.get(tag, ())))

    def require_tag(self, tag: str) -> None:
        if not self.has_tag(tag):
            raise AccessRefused(f"user {names.quoted(self.user)} needs the {tag} tag for this")

    def find_queue(self, name: str) -> QueueDefinition:
        """Raises NotFound, or ResourceLocked if it is exclusive to another client."""
        name = names.without_line_breaks(name)
        queue = self.catalog.find_queue(self.vhost, name)
        if queue is None:
            raise names.not_found("queue", name, self.vhost)
        if queue.owner is not None and queue.owner.client_id != self.client_id:
            raise locked(queue)
        return queue

    def close(self) -> None:
        """Channels that are still open did not end cleanly: their client may resend elsewhere."""
        if self.closed:
            return
        self.closed = True
        for channel in list(self.channels):
            channel.close(clean=False)
        self._on_close(self)


def _checked_name(kind: Kind, name: str) -> str:
    """The name that permissions are matched against."""
    if len(name) > names.NAME_BYTES_MAX:
        names.check_name(kind, name)
    name = names.without_line_breaks(name)
    return "amq.default" if kind == "exchange" and not name else name
