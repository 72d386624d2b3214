"""Decides whether a name and a password get in, and from where.

A node's copy of the users may be behind, after a restart, a freeze or a partition. It still lets in
whom it knows, since an operator must be able to reach it. But it calls no login wrong: a client
that is told so gives up, where it should try again or try another node.
"""

import logging
from collections.abc import Callable

from broker.catalog.catalog import GUEST
from broker.catalog.names import quoted
from broker.catalog.passwords import PUBLISHED_PASSWORDS
from broker.metadata.metadata import Metadata
from broker.protocol.errors import AccessRefused, Unavailable
from broker.sessions.access.default_user import DefaultUser
from broker.sessions.access.hashing import Hasher
from broker.sessions.access.source import Source

logger = logging.getLogger("broker.node")

CATCH_UP_WAIT_S = 3.0


class Logins:
    """Checks logins against this node's copy of the catalog."""

    def __init__(self, metadata: Metadata, hasher: Hasher, default_user: DefaultUser) -> None:
        self._catalog = metadata.catalog
        self._doubt = metadata.lease.doubt
        self._changed = metadata.changed
        self._hasher = hasher
        self._default_user = default_user
        self.is_starting = True  # Until the node is first ready, each time that it enters service.

    def on_state_changed(self, *, in_service: bool, ready: bool) -> None:
        self.is_starting = not in_service or (self.is_starting and not ready)

    async def until_started(self) -> None:
        """For a protocol that cannot say "later" to a login. Raises Unavailable."""
        if not await self._changed.until(lambda: not self.is_starting, CATCH_UP_WAIT_S):
            raise Unavailable(f"the node is starting: {self._doubt()}")

    async def authenticate(
        self, user: str, password: str, source: Source, has_left: Callable[[], bool]
    ) -> None:
        """Raises AccessRefused or Unavailable. An unknown user looks like a wrong password."""
        if not self._catalog.initialised:
            raise Unavailable(self._doubt() or "the node is starting")
        reason = why_not_from(source, user, published=password in PUBLISHED_PASSWORDS)
        if reason is None and await self._is_right(user, password, source, has_left):
            return
        reason = reason or "wrong user name or password"
        # A name that is no user's may be a password typed in the wrong place.
        who = quoted(user) if user in self._catalog.users else "an unknown user"
        logger.warning("refused a login by %s from %s: %s", who, source, reason)
        raise AccessRefused(f"Login was refused: {reason}")

    async def _is_right(
        self, user: str, password: str, source: Source, has_left: Callable[[], bool]
    ) -> bool:
        while True:
            is_settled = await self._default_user.until_settled(CATCH_UP_WAIT_S)
            stored = self._stored_hash(user)
            was_behind = self._doubt()
            matches = await self._hasher.matches(
                user, password, stored, host=source.host, has_left=has_left
            )
            if self._stored_hash(user) != stored:
                continue  # It changed while it was being checked.
            if not (matches or is_settled):
                raise Unavailable("this node has yet to put its default user in place")
            if matches or not was_behind:
                return matches
            if not await self._changed.until(lambda: not self._doubt(), CATCH_UP_WAIT_S):
                raise Unavailable(
                    f"this node does not know that login, but may be behind: {self._doubt()}"
                )

    def _stored_hash(self, user: str) -> str | None:
        account = self._catalog.users.get(user)
        return account.password_hash if account else None


def why_not_from(source: Source, user: str, *, published: bool) -> str | None:
    """`published` is whether the password is one that everybody knows."""
    if user == GUEST and not source.is_loopback:
        return f"user {quoted(user)} can only connect via localhost, and through no proxy"
    if published and source.foreign_name:
        return "a published default password works only under localhost or a loopback address"
    return None
