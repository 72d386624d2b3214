"""Requests with answers, to any node including this one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from broker.cluster import wire
from broker.cluster.links import Links
from broker.cluster.tasks import Tasks
from broker.protocol.errors import BrokerError, Unavailable, error_from

logger = logging.getLogger("broker.cluster")


class Calls:
    def __init__(self, node_id: str, links: Links, tasks: Tasks, timeout_s: float) -> None:
        self._id, self._links, self._tasks, self._timeout_s = node_id, links, tasks, timeout_s
        self.handlers: dict[str, Callable[..., Awaitable[Any]]] = {}
        self._waiting: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._serial = 0
        links.handlers |= {wire.CALL: self._on_call, wire.REPLY: self._on_reply}

    async def call(self, node: str, name: str, *arguments: object, timeout_s: float = 0) -> Any:
        """Raises what the handler raised, or Unavailable if the link or the time runs out."""
        if node != self._id and node not in self._links.peers:
            raise Unavailable("that node is out of reach")
        self._serial = serial = self._serial + 1
        future = asyncio.get_running_loop().create_future()
        self._waiting[serial] = node, future
        self._links.send(node, (wire.CALL, serial, name, arguments))
        try:
            async with asyncio.timeout(timeout_s or self._timeout_s):
                return await future
        except TimeoutError:
            raise Unavailable("no answer came in time") from None
        finally:
            del self._waiting[serial]

    async def call_each(
        self, nodes: Sequence[str], name: str, *arguments: object, timeout_s: float = 0
    ) -> dict[str, Any]:
        """The results from those nodes that gave one."""
        results: dict[str, Any] = {}

        async def ask(node: str) -> None:
            try:
                results[node] = await self.call(node, name, *arguments, timeout_s=timeout_s)
            except BrokerError as error:
                logger.debug("%s failed on %s: %s", name, node, error)

        await asyncio.gather(*map(ask, nodes))
        return results

    def on_link_down(self, node: str) -> None:
        for asked, future in self._waiting.values():
            if asked == node and not future.done():
                future.set_exception(Unavailable("the link to that node broke"))

    def _on_call(self, node: str, serial: int, name: str, arguments: Sequence[Any]) -> None:
        self._tasks.spawn(self._answer(node, serial, name, arguments))

    async def _answer(self, node: str, serial: int, name: str, arguments: Sequence[Any]) -> None:
        link = self._links.peers.get(node)

        def reply(failure: tuple[str, str] | None, result: object = None) -> None:
            # On a newer link the serial may belong to another call, made after a restart.
            if link is self._links.peers.get(node):
                self._links.send(node, (wire.REPLY, serial, failure, result))

        try:
            if name not in self.handlers:
                raise BrokerError(f"this node's version has no call {name!r}")
            reply(None, await self.handlers[name](*arguments))
        except BrokerError as error:
            reply((error.code, str(error).encode(errors="backslashreplace").decode()))
        except Exception as error:
            logger.exception("the call %s failed", name)
            reply((BrokerError.code, f"{name} failed with {type(error).__name__}: see the log"))

    def _on_reply(self, _: str, serial: int, failure: Sequence[str] | None, result: object) -> None:
        if serial in self._waiting and not (future := self._waiting[serial][1]).done():
            if failure:
                future.set_exception(error_from(*failure))
            else:
                future.set_result(result)
