"""Logins that a browser keeps. Any node honours one; none is stored on disk."""

import hashlib
import secrets
from typing import TYPE_CHECKING, NamedTuple

from broker.catalog.passwords import password_bytes
from broker.node.access.sessions import may_connect_from

if TYPE_CHECKING:
    from broker.node.node import Node

LIFETIME_S = 8 * 60 * 60
TICKETS_MAX = 10_000  # Past this the oldest is forgotten.


class Ticket(NamedTuple):
    user: str
    password_digest: bytes  # So that a change of password ends it.
    expires_ms: int


class Tickets:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._by_digest: dict[bytes, Ticket] = {}
        node.cluster.calls.handlers |= {
            "keep_ticket": self._keep,
            "find_ticket": self._find,
            "drop_ticket": self._drop,
        }

    async def issue(self, user: str) -> str:
        """Returns the secret that stands for this authenticated user."""
        secret, node = secrets.token_urlsafe(32), self._node
        password = _digest(node.catalog.user(user).password_hash)
        ticket = Ticket(user, password, node.wall_ms() + LIFETIME_S * 1000)
        await node.monitor.ask_all("keep_ticket", _digest(secret), *ticket)
        return secret

    async def holder(self, secret: str, *, peer_host: str) -> str | None:
        digest = _digest(secret)
        ticket = self._by_digest.get(digest)
        if ticket is None:  # This node may have started since.
            found = (await self._node.monitor.ask_all("find_ticket", digest)).values()
            ticket = next((Ticket(*fields) for fields in found if fields), None)
        if ticket is None or ticket.expires_ms < self._node.wall_ms():
            return None
        if not may_connect_from(ticket.user, peer_host):
            return None
        user = self._node.catalog.users.get(ticket.user)
        return user.name if user and _digest(user.password_hash) == ticket.password_digest else None

    async def revoke(self, secret: str) -> None:
        await self._node.monitor.ask_all("drop_ticket", _digest(secret))

    async def _keep(self, digest: bytes, user: str, password: bytes, expires_ms: int) -> None:
        self._by_digest[digest] = Ticket(user, password, expires_ms)
        if len(self._by_digest) > TICKETS_MAX:
            del self._by_digest[next(iter(self._by_digest))]

    async def _find(self, digest: bytes) -> Ticket | None:
        return self._by_digest.get(digest)

    async def _drop(self, digest: bytes) -> None:
        self._by_digest.pop(digest, None)


def _digest(text: str) -> bytes:
    return hashlib.sha256(password_bytes(text)).digest()
