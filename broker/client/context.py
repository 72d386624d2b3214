"""The parts that a client's queues, exchanges and consumers share."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from broker.client.connection import Connection
from broker.client.errors import ConnectionLost
from broker.client.link import Link, Timeout
from broker.client.publisher import Publisher
from broker.client.requests import Requests
from broker.client.settler import Settler
from broker.client.topology import Topology
from broker.protocol.errors import BrokerError, Unavailable

# Operations that only read, or whose second run changes nothing and gives the same answer.
_REPEATABLE = frozenset(
    {
        "status",
        "queue.declare",
        "queue.peek",
        "queue.browse",
        "backup.read",
        "restore.check",
        "restore.begin",
        "restore.load",
        "queue.check_intake",
        "queue.drop_rules",
        "queue.next_waiting",
        "queue.list_delayed",
        "queue.read_waiting",
        "queue.remove_waiting",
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
        *("vhost.set_limit", "vhost.clear_limit", "vhost.list_limits"),
        *("user.set_limit", "user.clear_limit", "user.list_limits"),
        "node.stop",
        "node.start",
        "node.set_type",
    }
)
# Operations that take as long as their data needs. Unless a call gives a timeout of its own, the
# client's bounds only their wait for a node.
_OPEN_ENDED = frozenset(
    {
        "backup.list",
        "definitions.export",
        "definitions.import",
        "node.remove",
        "node.reset",
        "node.start",
        "node.stop",
        "queue.add_member",
        "queue.discard",
        "queue.rebalance",
        "queue.remove_member",
        "queue.repair",
        "queue.sync",
        "vhost.delete",
    }
)
_INTERRUPTED_GRACE_S = 2.0


class Context:
    """One client's link, and the parties that keep their state across its connections."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.topology = Topology()
        self.settler = Settler(link)
        self.publisher = Publisher(link)
        self.requests = Requests(link, self.publisher)
        # Each running consumer, and the way to stop it.
        self.consumers: dict[object, Callable[[], Awaitable[None]]] = {}
        self.workers: dict[object, Callable[[], Awaitable[None]]] = {}  # And each running `serve`.
        self._closed = False
        link.parties += (self.topology, self.settler, self.requests, self.publisher)

    async def call(self, operation: str, /, *, timeout: Timeout = ..., **arguments: Any) -> Any:
        link = self.link
        arguments = copy.deepcopy(arguments)  # They may be sent again much later.
        timeout_s = link.seconds(timeout)
        is_sent = False

        def attempt(connection: Connection) -> Awaitable[Any]:
            nonlocal is_sent
            is_sent = True
            return connection.request("call", operation, arguments)

        try:
            async with asyncio.timeout(
                None if timeout is ... and operation in _OPEN_ENDED else timeout_s
            ):
                if operation.startswith("queue."):
                    async with link.within(timeout_s):
                        await self.settler.catch_up()
                if operation == "queue.delete":
                    self.topology.on_deleting(str(arguments.get("name")))
                if _is_repeatable(operation, arguments):
                    result = await link.repeat(attempt, timeout_s)
                else:
                    result = await attempt(await link.connected(timeout_s))
        except (ConnectionLost, TimeoutError) as error:
            cause = error if isinstance(error, ConnectionLost) else link.overdue(timeout_s)
            if is_sent:
                raise Unavailable(f"{operation} may or may not have happened: {cause}") from None
            raise cause from None
        self.topology.record(operation, arguments, result)
        return _with_lists(result)

    async def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the client's block. Even a Ctrl-C lets handlers finish."""
        try:
            await asyncio.gather(*(stop() for stop in list(self.workers.values())))
        except BaseException as interruption:
            await leave(self._close(), interruption)
            raise
        await leave(self._close(), error)

    async def _close(self) -> None:
        try:
            await asyncio.gather(*(stop() for stop in list(self.consumers.values())))
            if not self._closed:
                # Each publish that is still unresolved after this raises to its own caller.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.link.farewell_s()):
                        await self.publisher.idle.wait()
                async with self.link.within(self.link.farewell_s()):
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
