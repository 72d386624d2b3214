"""The sessions that are open on this node."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from broker.catalog.names import checked_table, quoted
from broker.node.access.session import Session, SessionEvents
from broker.protocol.errors import NotAllowed, Unavailable

if TYPE_CHECKING:
    from broker.node.node import Node


class Sessions:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._open: dict[int, Session] = {}
        self._last_serial = 0
        self._reviewed_revocations = -1

    def __iter__(self) -> Iterator[Session]:
        """Sessions may close during the iteration."""
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    def open(
        self,
        user: str,
        vhost: str,
        *,
        events: SessionEvents,
        protocol: str,
        peer: tuple[str, int],
        client_id: bytes | None = None,
        client_properties: dict[str, Any] | None = None,
    ) -> Session:
        """Begin a session for an authenticated user. Raises BrokerError."""
        node = self._node
        known = node.catalog.vhosts.get(vhost)
        if not (known and user in known.permissions) and (doubt := node.catalog_doubt()):
            raise Unavailable(f"this node cannot tell who may use vhost {quoted(vhost)}: {doubt}")
        if known is None:
            raise NotAllowed(f"vhost {quoted(vhost)} not found")
        if user not in known.permissions:
            raise NotAllowed(f"access to vhost {quoted(vhost)} refused for user {quoted(user)}")
        if len(self._open) >= node.config.connections_max:
            raise NotAllowed(
                f"connection refused: the node's limit of {node.config.connections_max} "
                "connections is reached (connections_max)"
            )
        properties = checked_table(client_properties, "client properties")
        self._last_serial += 1
        session = self._open[self._last_serial] = Session(
            node,
            user,
            vhost,
            serial=self._last_serial,
            client_id=client_id or node.random.randbytes(16),
            events=events,
            protocol=protocol,
            peer=peer,
            client_properties=properties,
        )
        return session

    def forget(self, session: Session) -> None:
        self._open.pop(session.serial, None)  # A visit was never here.

    def review(self) -> None:
        """End the sessions whose user or vhost has gone. Cheap when none has."""
        catalog = self._node.catalog
        if self._reviewed_revocations == catalog.revocations:
            return
        self._reviewed_revocations = catalog.revocations
        for session in self:
            if reason := session.revoked_reason():
                _end(session, reason)

    def close_all(self, reason: str, *, only_with_channels: bool = False) -> None:
        for session in self:
            if session.channels or not only_with_channels:
                _end(session, reason)

    def announce_blocked(self, reason: str | None) -> None:
        for session in self:
            if not session.closed:
                session.events.on_blocked(reason)


def _end(session: Session, reason: str) -> None:
    if not session.closed:
        session.close()
        session.events.on_closed(reason)
