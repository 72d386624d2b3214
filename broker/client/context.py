"""The parts that a client's queues, exchanges and consumers share."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from broker.client.errors import ConnectionLost
from broker.client.link import Link
from broker.client.publisher import Publisher
from broker.client.settler import Settler
from broker.client.topology import Topology
from broker.protocol.errors import BrokerError, Unavailable

# Operations that only read, or whose second run changes nothing and gives the same answer.
_REPEATABLE = frozenset(
    {
        "status",
        "queue.declare",
        "queue.peek",
        "queue.choose_redrive",
        "queue.redrive_chosen",
        "queue.convert",
        "queue.sync",
        "queue.cancel_sync",
        "exchange.declare",
        "binding.add",
        "binding.remove",
        "policy.set",
        "permission.set",
        "user.set_password",
        "user.set_tags",
        "node.stop",
        "node.start",
        "node.set_type",
    }
)
_INTERRUPTED_GRACE_S = 2.0


class Context:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.topology = Topology()
        self.settler = Settler(link)
        self.publisher = Publisher(link)
        # Each running consumer, and the way to stop it.
        self.consumers: dict[object, Callable[[], Awaitable[None]]] = {}
        self._closed = False
        link.parties += (self.topology, self.settler, self.publisher)

    async def call(self, operation: str, /, **arguments: Any) -> Any:
        arguments = copy.deepcopy(arguments)  # They may be sent again much later.
        if operation.startswith("queue."):
            await self.settler.catch_up()
        if operation == "queue.delete":
            self.topology.on_deleting(str(arguments.get("name")))
        if _is_repeatable(operation, arguments):
            result = await self.link.repeat(lambda c: c.request("call", operation, arguments))
        else:
            connection = await self.link.connected()
            try:
                result = await connection.request("call", operation, arguments)
            except ConnectionLost as error:
                raise Unavailable(f"{operation} may or may not have happened: {error}") from None
        self.topology.record(operation, arguments, result)
        return _with_lists(result)

    async def close(self) -> None:
        try:
            await asyncio.gather(*(stop() for stop in list(self.consumers.values())))
            if not self._closed:
                # Each publish that is still unresolved after this raises to its own caller.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.link.timeout_s):
                        await self.publisher.idle.wait()
                await self.settler.commit_all()
        finally:
            self._closed = True
            await self.link.close()


async def leave(cleanup: Awaitable[None], error: BaseException | None) -> None:
    """Clean up after a block, without hiding the error that ended it or holding up a Ctrl-C."""
    if error is None:
        await cleanup
        return
    with suppress(BrokerError, TimeoutError):
        async with asyncio.timeout(None if isinstance(error, Exception) else _INTERRUPTED_GRACE_S):
            await cleanup


def _is_repeatable(operation: str, arguments: dict[str, Any]) -> bool:
    if operation == "queue.declare" and not (arguments.get("name") or arguments.get("exclusive")):
        return False  # It would leave a second server-named queue behind.
    if operation == "queue.redrive":
        return arguments.get("count") is None  # Or a second run would move that many more.
    return operation in _REPEATABLE or operation.endswith((".list", ".show"))


def _with_lists(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_with_lists(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value
