"""Makes the settings `default_user` and `default_password` hold, whenever they were first set."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from broker.catalog import commands
from broker.catalog.catalog import GUEST
from broker.catalog.definitions import User
from broker.catalog.names import quoted
from broker.catalog.passwords import PUBLISHED_PASSWORDS
from broker.metadata.metadata import Metadata
from broker.protocol.errors import PreconditionFailed
from broker.sessions.access.hashing import Hasher
from broker.tasks import Tasks

logger = logging.getLogger("broker.node")


class DefaultUser:
    """Makes a new cluster's first user, and replaces a login whose password is published."""

    def __init__(
        self, name: str, password: str, metadata: Metadata, hasher: Hasher, tasks: Tasks
    ) -> None:
        self._name = name
        self._password = password
        self._catalog = metadata.catalog
        self._change_catalog = metadata.change_catalog_eventually
        self._hasher = hasher
        self._tasks = tasks
        self._is_initialising = False
        self._has_looked = (name, password) == (GUEST, GUEST)
        self._settled = asyncio.Event()
        self._settled.set()

    def on_state_changed(self, *, leads_catalog: bool, ready: bool) -> None:
        if leads_catalog and not self._catalog.initialised and not self._is_initialising:
            self._is_initialising = True
            self._tasks.keep(self._initialise)
        if ready and not self._has_looked:
            self._has_looked = True
            self._settled.clear()
            self._tasks.keep(self._replace_published_logins)

    async def until_settled(self, timeout_s: float) -> bool:
        """False if it is still open which users there will be."""
        with suppress(TimeoutError):
            if not self._settled.is_set():
                await asyncio.wait_for(self._settled.wait(), timeout_s)
        return self._settled.is_set()

    async def _initialise(self) -> None:
        await self._change_catalog(
            commands.initialise(self._name, await self._hasher.hash(self._password))
        )
        self._is_initialising = False

    async def _replace_published_logins(self) -> None:
        for user in self._predecessors():
            if await self._has_published_password(user):
                await self._replace(user)
        self._settled.set()

    def _predecessors(self) -> list[User]:
        """Those that other settings may have made. One added beside the default user is meant."""
        users, vhosts = self._catalog.users, self._catalog.vhosts
        ids = [user.id for user in users.values()] + [vhost.id for vhost in vhosts.values()]
        oldest = min(ids, default=0)
        return [
            user
            for user in users.values()
            if (user.name == self._name and self._password not in PUBLISHED_PASSWORDS)
            or (user.name != self._name and user.id == oldest and "administrator" in user.tags)
            or (user.name == GUEST and self._name not in users)
        ]

    async def _has_published_password(self, user: User) -> bool:
        matches = partial(self._hasher.matches, user.name, stored=user.password_hash)
        if user.name == self._name and await matches(self._password):
            return False  # The usual case, at the cost of one hash.
        return any([await matches(password) for password in PUBLISHED_PASSWORDS])

    async def _replace(self, old: User) -> None:
        password_hash = await self._hasher.hash(self._password)
        try:
            await self._change_catalog(
                commands.replace_user(old.name, old.password_hash, self._name, password_hash)
            )
        except PreconditionFailed as error:
            logger.error("the default user cannot replace %s: %s", quoted(old.name), error)
        else:
            logger.warning(
                "the default user %s has replaced the login of %s, whose password is published",
                quoted(self._name),
                quoted(old.name),
            )
