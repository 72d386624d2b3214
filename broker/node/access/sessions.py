"""Checks passwords, and keeps the sessions that are open on this node."""

import asyncio
import hmac
import ipaddress
import logging
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from broker.catalog import passwords
from broker.catalog.names import checked_table, quoted
from broker.node.access.session import Session, SessionEvents
from broker.protocol.errors import AccessRefused, NotAllowed, Unavailable

if TYPE_CHECKING:
    from broker.node.node import Node

logger = logging.getLogger("broker.node")

LOOPBACK_USER = "guest"
_HASHES_AT_ONCE = 2


class Sessions:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._open: dict[int, Session] = {}
        self._last_serial = 0
        self._hashing = asyncio.Semaphore(_HASHES_AT_ONCE)
        # For each stored hash, a quick keyed digest of the password that matched it, so that a
        # crowd of reconnecting clients costs one slow hash.
        self._proven: dict[str, bytes] = {}
        self._digest_key = secrets.token_bytes(32)
        self._reviewed_revocations = -1

    def __iter__(self) -> Iterator[Session]:
        """Sessions may close during the iteration."""
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    async def authenticate(self, user: str, password: str, *, peer_host: str) -> str:
        """Returns the user's name. An unknown user and a wrong password look the same."""
        if not self._node.catalog.initialised:
            raise Unavailable(self._node.unready_reason() or "the node is starting")
        if not may_connect_from(user, peer_host):
            reason = f"user {quoted(user)} can only connect via localhost"
        elif await self._verify(user, password):
            return user
        else:
            reason = "wrong user name or password"
        # A name that is no user's may be a password typed in the wrong place.
        who = quoted(user) if user in self._node.catalog.users else "an unknown user"
        logger.warning("refused a login by %s from %s: %s", who, peer_host, reason)
        raise AccessRefused(f"Login was refused: {reason}")

    async def _verify(self, user: str, password: str) -> bool:
        stored = self._stored_hash(user)
        if stored is None:
            await self.hash_password(password)  # Takes as long as it would for a real user.
            return False
        digest = hmac.digest(self._digest_key, passwords.password_bytes(password), "sha256")

        def is_proven() -> bool:
            return hmac.compare_digest(self._proven.get(stored, b""), digest)

        if not is_proven():
            async with self._hashing:
                if not is_proven() and await asyncio.get_running_loop().run_in_executor(
                    None, passwords.verify_password, password, stored
                ):
                    self._proven[stored] = digest
        # The password may have changed while it was being checked.
        return is_proven() and self._stored_hash(user) == stored

    def _stored_hash(self, user: str) -> str | None:
        account = self._node.catalog.users.get(user)
        return account.password_hash if account else None

    async def hash_password(self, password: str) -> str:
        salt = secrets.token_bytes(passwords.SALT_BYTES)
        async with self._hashing:
            return await asyncio.get_running_loop().run_in_executor(
                None, passwords.hash_password, password, salt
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
        """Begin a session for an authenticated user. Raises NotAllowed or PreconditionFailed."""
        node = self._node
        if vhost not in node.catalog.vhosts:
            raise NotAllowed(f"vhost {quoted(vhost)} not found")
        if user not in node.catalog.vhosts[vhost].permissions:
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
        current = {user.password_hash for user in catalog.users.values()}
        self._proven = {key: digest for key, digest in self._proven.items() if key in current}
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


def may_connect_from(user: str, host: str) -> bool:
    return user != LOOPBACK_USER or _is_loopback(host)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
