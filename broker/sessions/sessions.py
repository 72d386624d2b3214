"""The sessions that are open on this node."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from random import Random
from typing import Any

from broker.catalog.names import checked_table, quoted
from broker.metadata.metadata import Metadata
from broker.protocol.errors import NodeFull, NotAllowed, Unavailable
from broker.sessions.access.login import Login, NotAuthenticated
from broker.sessions.exclusive import ExclusiveQueues
from broker.sessions.quotas import Quotas, connection_quotas
from broker.sessions.session import Session, SessionEvents


class Sessions:
    """Opens sessions, and closes those that may not go on."""

    def __init__(
        self,
        metadata: Metadata,
        exclusive: ExclusiveQueues,
        quotas: Quotas,
        connections_max: int,
        random: Random,
        wall_ms: Callable[[], int],
    ) -> None:
        self._metadata = metadata
        self._exclusive = exclusive
        self.quotas = quotas
        self._connections_max = connections_max
        self._random = random
        self._wall_ms = wall_ms
        self._ended_reason: str | None = None
        self._open: dict[int, Session] = {}
        self._last_serial = 0
        self._reviewed_revocations = -1
        self._in_doubt: dict[int, Session] = {}  # Those whose logins may yet prove void.

    def __iter__(self) -> Iterator[Session]:
        """Sessions may close during the iteration."""
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    @property
    def opened_count(self) -> int:
        return self._last_serial

    def is_limited(self, user: str, vhost: str) -> bool:
        return bool(self.quotas.limited(connection_quotas(user, vhost)))

    def room_for(self, user: str, vhost: str) -> AbstractAsyncContextManager[None]:
        """Call `open` inside this, unless the user and the vhost have no limit on connections."""
        self._check_may_open(user, vhost)  # An outsider learns nothing of a vhost's limit.
        return self.quotas.room_in(connection_quotas(user, vhost), user)

    def _check_may_open(self, user: str, vhost: str) -> None:
        if self._ended_reason:
            raise Unavailable(self._ended_reason)
        known = self._metadata.catalog.vhosts.get(vhost)
        if not (known and user in known.permissions) and (doubt := self._metadata.lease.doubt()):
            raise Unavailable(f"this node cannot tell who may use vhost {quoted(vhost)}: {doubt}")
        if known is None:
            raise NotAllowed(f"vhost {quoted(vhost)} not found")
        if user not in known.permissions:
            raise NotAllowed(f"access to vhost {quoted(vhost)} refused for user {quoted(user)}")
        if len(self._open) >= self._connections_max:
            raise NodeFull(
                f"connection refused: the node's limit of {self._connections_max} "
                "connections is reached (connections_max)"
            )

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
        self._check_may_open(user, vhost)
        properties = checked_table(client_properties, "client properties")
        self._last_serial += 1
        session = self._open[self._last_serial] = Session(
            self._metadata,
            Login(self._metadata, user),
            vhost,
            serial=self._last_serial,
            client_id=client_id or self._random.randbytes(16),
            events=events,
            protocol=protocol,
            peer=peer,
            client_properties=properties,
            connected_at_ms=self._wall_ms(),
            on_close=self._forget,
        )
        self.quotas.take(connection_quotas(user, vhost))
        if session.login.is_in_doubt:
            self._in_doubt[session.serial] = session
        return session

    def _forget(self, session: Session) -> None:
        del self._open[session.serial]
        self._in_doubt.pop(session.serial, None)
        self.quotas.give_back(connection_quotas(session.user, session.vhost))
        self._exclusive.on_session_closed(session)

    def review(self) -> None:
        """End the sessions whose user or vhost has gone, or whose password turns out to have been
        an old one. Cheap when there are none."""
        catalog = self._metadata.catalog
        has_revoked = self._reviewed_revocations != catalog.revocations
        self._reviewed_revocations = catalog.revocations
        if has_revoked:
            for session in self:
                if reason := session.revoked_reason():
                    _end(session, reason)
        if self._in_doubt and (has_revoked or not self._metadata.lease.doubt()):
            for session in list(self._in_doubt.values()):
                self._check_login(session)

    def _check_login(self, session: Session) -> None:
        try:
            session.login.check()
        except NotAuthenticated as error:
            _end(session, str(error))
        if not session.login.is_in_doubt:
            self._in_doubt.pop(session.serial, None)

    def close_those_with_channels(self, reason: str) -> None:
        """The rest only administer the node, which they still may when it is out of service."""
        for session in self:
            if session.channels:
                _end(session, reason)

    def end(self, reason: str) -> None:
        """Close them all, and open no more."""
        self._ended_reason = reason
        for session in self:
            _end(session, reason)

    def announce_blocked(self, reason: str | None) -> None:
        for session in self:
            if not session.closed:
                session.events.on_blocked(reason)


def _end(session: Session, reason: str) -> None:
    if not session.closed:
        session.close()
        session.events.on_closed(reason)
