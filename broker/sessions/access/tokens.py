"""Logins that a browser keeps.

A token is signed, so every node can check it and none stores it. A logout is in the catalog, and a
node honours tokens only while it knows that it has the whole catalog, so none can miss one.
"""

import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgpack

from broker.catalog import commands
from broker.catalog.definitions import User
from broker.metadata.metadata import Metadata
from broker.protocol.errors import AccessRefused, Unavailable
from broker.sessions.access.logins import CATCH_UP_WAIT_S, why_not_from
from broker.sessions.access.source import Source
from broker.tasks import Tasks

LIFETIME_S = 8 * 60 * 60
LOGINS_WHILE_BEHIND_MAX = 1000  # Past this the oldest must log in again.


class Unchecked(Unavailable):
    """The node cannot tell yet whether a token is good, so its holder should keep it."""


class Token(NamedTuple):
    user: str
    id: bytes
    issued_index: int  # How far the catalog had come.
    expires_ms: int
    published: bool  # Whether it was had for a password that everybody knows.


class Tokens:
    """Issues, checks and revokes login tokens."""

    def __init__(
        self,
        cluster_secrets: Sequence[str],
        metadata: Metadata,
        tasks: Tasks,
        wall_ms: Callable[[], int],
    ) -> None:
        # It signs with the first and honours each, so that a rotation logs nobody out.
        self._keys = [each.encode() for each in cluster_secrets] or [secrets.token_bytes(32)]
        self._metadata = metadata
        self._catalog = metadata.catalog
        self._doubt = metadata.lease.doubt
        self._changed = metadata.changed
        self._tasks = tasks
        self._wall_ms = wall_ms
        # So that an operator can use the page of a node that is cut off, having logged in again.
        self._issued_while_behind: dict[bytes, None] = {}
        self._ending: set[bytes] = set()  # Logouts that the catalog has yet to take.

    def on_state_changed(self, *, ready: bool) -> None:
        if ready:
            self._issued_while_behind.clear()

    def issue(self, user: str, *, published: bool) -> str:
        """Returns the text that stands for this authenticated user."""
        expires_ms = self._wall_ms() + LIFETIME_S * 1000
        token = Token(
            user, secrets.token_bytes(16), self._metadata.catalog_state.index, expires_ms, published
        )
        if self._doubt():
            self._issued_while_behind[token.id] = None
            if len(self._issued_while_behind) > LOGINS_WHILE_BEHIND_MAX:
                del self._issued_while_behind[next(iter(self._issued_while_behind))]
        name = user.encode(errors="surrogateescape")
        body = msgpack.packb(token[1:])
        parts = name, body, self._signature(self._keys[0], self._catalog.user(user), body)
        return ".".join(urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

    async def holder(self, text: str, source: Source) -> str:
        """The user that it stands for. Raises AccessRefused or Unchecked."""
        token = self._read(text)
        if not (token and token.id in self._issued_while_behind):
            if not await self._catch_up():
                raise Unchecked("this node is starting or cut off, so it cannot check your login")
            token = self._read(text)
        if token is None or token.id in self._ending:
            raise AccessRefused("this needs a login")
        if reason := why_not_from(source, token.user, published=token.published):
            raise AccessRefused(reason)
        return token.user

    async def revoke(self, text: str) -> bool:
        """Whether it has ended on every node. If not, this one goes on trying."""
        is_current = await self._catch_up()
        if (token := self._read(text)) is None:
            return is_current
        if token.id not in self._ending:
            self._ending.add(token.id)
            self._tasks.keep(lambda: self._end(token))
        wait_s = CATCH_UP_WAIT_S if is_current else 0
        return await self._changed.until(lambda: token.id not in self._ending, wait_s)

    async def _end(self, token: Token) -> None:
        await self._metadata.change_catalog_eventually(commands.LogOut(token.user, token.id))
        await self._changed.until(lambda: self._has_ended(token), CATCH_UP_WAIT_S)
        self._ending.discard(token.id)
        self._changed.notify()

    async def _catch_up(self) -> bool:
        return await self._changed.until(lambda: not self._doubt(), CATCH_UP_WAIT_S)

    def _read(self, text: str) -> Token | None:
        """None unless it is ours and still good, as far as this node's catalog tells."""
        try:
            name, body, signature = (urlsafe_b64decode(f"{part}==") for part in text.split("."))
        except ValueError:
            return None
        user = self._catalog.users.get(name.decode(errors="surrogateescape"))
        if user is None or not any(
            hmac.compare_digest(signature, self._signature(key, user, body)) for key in self._keys
        ):
            return None
        token = Token(user.name, *msgpack.unpackb(body))
        return None if token.expires_ms < self._wall_ms() or self._has_ended(token) else token

    def _has_ended(self, token: Token) -> bool:
        return self._catalog.logouts.has_ended(token.user, token.id, token.issued_index)

    def _signature(self, key: bytes, user: User, body: bytes) -> bytes:
        """It covers the account, so that a new password or a namesake ends the token."""
        signed = msgpack.packb(("token", user.id, user.name, user.password_hash, body))
        return hmac.digest(key, signed, "sha256")
