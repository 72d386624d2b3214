"""Takes the node into and out of service while its process stays up, and resets it."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from broker.cluster.tasks import stop_if_it_fails
from broker.protocol.errors import Unavailable

if TYPE_CHECKING:
    from broker.node.node import Node

logger = logging.getLogger("broker.node")

# Time for the answer to an order to get out, before obeying it closes the link.
REPLY_S = 0.05
STOP_WAIT_S = 10.0


class Service:
    def __init__(self, node: "Node") -> None:
        self._node, self._cluster = node, node.cluster
        self.wanted = True
        self._resets_when_removed = self._expelled = False
        self._starting: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._cluster.calls.handlers |= {"serve": self._serve, "expect_reset": self._expect_reset}

    def start(self) -> None:
        self._starting = self._spawn_vital(self._cluster.run(), "start")

    def _spawn_vital(self, work: Coroutine[Any, Any, None], aim: str) -> "asyncio.Task[None]":
        task = self._node.spawn(work)
        stop_if_it_fails(task, aim, self._node.on_fatal)
        return task

    async def stop(self) -> None:
        """For good. A stalled disk delays it only so long: nothing promised is unwritten."""
        if self._starting:
            self._starting.cancel()
        self.wanted = False
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_WAIT_S), self._lock:
                await self._leave("the node is shutting down")
        self._cluster.stop()

    async def _leave(self, reason: str) -> None:
        # Clients go first, so that their deliveries are handed back while the links are up.
        self._node.sessions.close_all(reason, only_with_channels=True)
        await asyncio.sleep(REPLY_S)
        await self._cluster.hand_over_all()
        await self._cluster.leave_service()

    async def _serve(self, wanted: bool) -> None:
        if self._starting is None or not self._starting.done():
            raise Unavailable("that node is still starting")
        self._spawn_vital(self._switch(wanted), "enter service" if wanted else "leave service")

    async def _switch(self, wanted: bool) -> None:
        async with self._lock:
            if wanted == self.wanted:
                return
            logger.warning("entering service" if wanted else "leaving service")
            self.wanted = wanted
            if wanted:
                await asyncio.sleep(REPLY_S)
                await self._cluster.enter_service()
            else:
                await self._leave("the node was taken out of service")

    async def _expect_reset(self, wanted: bool) -> None:
        self._resets_when_removed = wanted

    def on_expelled(self) -> None:
        if self._expelled:
            return
        self._expelled = True
        if self._resets_when_removed:
            self._spawn_vital(self._reset(), "reset the node")
        else:
            cause = (
                "this node was removed from its cluster: erase its data directory to use it again"
            )
            asyncio.get_running_loop().call_later(4 * REPLY_S, self._node.on_fatal, cause)

    async def _reset(self) -> None:
        """Come back as a cluster of one, with nothing in it."""
        node = self._node
        logger.warning("resetting: erasing all data")
        await asyncio.sleep(4 * REPLY_S)
        await self.stop()
        node.sessions.close_all("the node was reset")
        await self._cluster.identity_file.close()
        node.assemble(await node.erase(node.name, was_reset=True))
        node.service.start()
