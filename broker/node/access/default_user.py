"""Makes the settings `default_user` and `default_password` hold, whenever they were first set."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from broker.catalog import commands
from broker.catalog.catalog import GUEST, Catalog
from broker.catalog.definitions import User
from broker.catalog.names import quoted
from broker.cluster.tasks import Tasks
from broker.node.access.hashing import Hasher
from broker.protocol.errors import Unavailable

logger = logging.getLogger("broker.node")


class DefaultUser:
    def __init__(
        self,
        name: str,
        password: str,
        catalog: Catalog,
        hasher: Hasher,
        tasks: Tasks,
        insist: Callable[[Sequence[Any]], Awaitable[None]],
    ) -> None:
        self._name, self._password = name, password
        self._catalog, self._hasher, self._tasks, self._insist = catalog, hasher, tasks, insist
        self._is_founding = False
        self._has_looked = (name, password) == (GUEST, GUEST)
        self._settled = asyncio.Event()
        self._settled.set()

    def on_state_changed(self, *, leads_catalog: bool, ready: bool) -> None:
        if leads_catalog and not self._catalog.initialised and not self._is_founding:
            self._is_founding = True
            self._tasks.keep(self._found)
        if ready and not self._has_looked:
            self._has_looked = True
            if GUEST in self._catalog.users:
                self._settled.clear()
                self._tasks.keep(self._replace_guest)

    async def until_settled(self, timeout_s: float) -> None:
        """Raises Unavailable if it is still open which of the two users there will be."""
        if not self._settled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), timeout_s)
        if not self._settled.is_set():
            raise Unavailable("the node is putting its default user in the place of guest")

    async def _found(self) -> None:
        await self._insist(commands.initialise(self._name, await self._hasher.hash(self._password)))
        self._is_founding = False

    async def _replace_guest(self) -> None:
        guest = self._catalog.users.get(GUEST)
        if guest and await self._is_left_over(guest):
            password_hash = await self._hasher.hash(self._password)
            await self._insist(
                commands.replace_guest(guest.password_hash, self._name, password_hash)
            )
            logger.warning("the default user %s has replaced guest/guest", quoted(self._name))
        self._settled.set()

    async def _is_left_over(self, guest: User) -> bool:
        """An operator meant a `guest` with another password, or added beside the default user."""
        users, vhosts = self._catalog.users, self._catalog.vhosts
        ids = [user.id for user in users.values()] + [vhost.id for vhost in vhosts.values()]
        is_oldest = guest.id == min(ids)
        if self._name != GUEST and self._name in users and not is_oldest:
            return False
        return await self._hasher.matches(GUEST, GUEST, guest.password_hash)
