"""Logins that a browser keeps.

A ticket is signed, so every node can check it and none stores it. A logout is in the catalog, and a
node honours tickets only while it knows that it has the whole catalog, so none can miss one.
"""

import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import User
from broker.cluster.tasks import Signal, Tasks
from broker.node.access.logins import CATCH_UP_WAIT_S, why_not_from
from broker.node.access.source import Source
from broker.protocol.errors import AccessRefused

LIFETIME_S = 8 * 60 * 60
LOGINS_WHILE_BEHIND_MAX = 1000  # Past this the oldest must log in again.


class Ticket(NamedTuple):
    user: str
    id: bytes
    issued_index: int  # How far the catalog had come.
    expires_ms: int
    published: bool  # Whether it was had for a password that everybody knows.


class Tickets:
    def __init__(
        self,
        cluster_secret: str,
        catalog: Catalog,
        *,
        index: Callable[[], int],
        doubt: Callable[[], str | None],
        changed: Signal,
        insist: Callable[[Sequence[Any]], Awaitable[None]],
        tasks: Tasks,
        wall_ms: Callable[[], int],
    ) -> None:
        """`index` is the catalog's, and `doubt` says why it may be behind."""
        self._key = cluster_secret.encode() or secrets.token_bytes(32)
        self._catalog, self._index, self._doubt, self._changed = catalog, index, doubt, changed
        self._insist, self._tasks, self._wall_ms = insist, tasks, wall_ms
        # So that an operator can use the page of a node that is cut off, having logged in again.
        self._issued_while_behind: dict[bytes, None] = {}
        self._ending: set[bytes] = set()  # Logouts that the catalog has yet to take.

    def on_state_changed(self, *, ready: bool) -> None:
        if ready:
            self._issued_while_behind.clear()

    def issue(self, user: str, *, published: bool) -> str:
        """Returns the text that stands for this authenticated user."""
        expires_ms = self._wall_ms() + LIFETIME_S * 1000
        ticket = Ticket(user, secrets.token_bytes(16), self._index(), expires_ms, published)
        if self._doubt():
            self._issued_while_behind[ticket.id] = None
            if len(self._issued_while_behind) > LOGINS_WHILE_BEHIND_MAX:
                del self._issued_while_behind[next(iter(self._issued_while_behind))]
        name, body = user.encode(errors="surrogateescape"), msgpack.packb(ticket[1:])
        parts = name, body, self._signature(self._catalog.user(user), body)
        return ".".join(urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

    async def holder(self, text: str, source: Source) -> str:
        """The user that it stands for. Raises AccessRefused."""
        ticket = self._read(text)
        if not (ticket and ticket.id in self._issued_while_behind):
            if not await self._catch_up():
                raise AccessRefused("this node may have missed a logout, so log in again")
            ticket = self._read(text)
        if ticket is None or ticket.id in self._ending:
            raise AccessRefused("this needs a login")
        if reason := why_not_from(source, ticket.user, published=ticket.published):
            raise AccessRefused(reason)
        return ticket.user

    async def revoke(self, text: str) -> bool:
        """Whether it has ended on every node. If not, this one goes on trying."""
        is_current = await self._catch_up()
        if (ticket := self._read(text)) is None:
            return is_current
        if ticket.id not in self._ending:
            self._ending.add(ticket.id)
            self._tasks.keep(lambda: self._end(ticket))
        wait_s = CATCH_UP_WAIT_S if is_current else 0
        return await self._changed.until(lambda: ticket.id not in self._ending, wait_s)

    async def _end(self, ticket: Ticket) -> None:
        await self._insist(commands.log_out(ticket.user, ticket.id))
        await self._changed.until(lambda: self._has_ended(ticket), CATCH_UP_WAIT_S)
        self._ending.discard(ticket.id)
        self._changed.notify()

    async def _catch_up(self) -> bool:
        return await self._changed.until(lambda: not self._doubt(), CATCH_UP_WAIT_S)

    def _read(self, text: str) -> Ticket | None:
        """None unless it is ours and still good, as far as this node's catalog tells."""
        try:
            name, body, signature = (urlsafe_b64decode(f"{part}==") for part in text.split("."))
        except ValueError:
            return None
        user = self._catalog.users.get(name.decode(errors="surrogateescape"))
        if user is None or not hmac.compare_digest(signature, self._signature(user, body)):
            return None
        ticket = Ticket(user.name, *msgpack.unpackb(body))
        return None if ticket.expires_ms < self._wall_ms() or self._has_ended(ticket) else ticket

    def _has_ended(self, ticket: Ticket) -> bool:
        return self._catalog.logouts.has_ended(ticket.user, ticket.id, ticket.issued_index)

    def _signature(self, user: User, body: bytes) -> bytes:
        """It covers the account, so that a new password or a namesake ends the ticket."""
        signed = msgpack.packb(("ticket", user.id, user.name, user.password_hash, body))
        return hmac.digest(self._key, signed, "sha256")
