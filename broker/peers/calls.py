"""Requests with answers, to any node including this one.

Each kind of request is a `Call`, declared beside the code that answers it. Its type gives the
arguments and the result, so mypy checks the caller and the handler against each other.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from broker.peers import wire
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, Unavailable, error_from
from broker.tasks import Tasks

P = ParamSpec("P")
R = TypeVar("R")
logger = logging.getLogger("broker.peers")

# For questions to every node. A frozen one delays the answer by no more than this.
ASK_TIMEOUT_S = 1.0
# For questions whose answers must show who is there now, before the voters of a group change.
ROLL_CALL_S = 1.0


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Call(Generic[P, R]):
    """A kind of request. Its name and its arguments are part of the peer protocol.

    Arrays arrive as tuples, so a result that is a record needs `decode`.
    """

    name: str
    encode: Callable[[R], Any] = _unchanged
    decode: Callable[[Any], R] = _unchanged

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> "Request[R]":
        assert not named, "arguments travel by position"
        return Request(self.name, arguments, self.decode)


class Request(NamedTuple, Generic[R]):
    """A call together with its arguments, ready to be sent to any node."""

    name: str
    arguments: tuple[Any, ...]
    decode: Callable[[Any], R]


class Calls:
    """Sends this node's requests, and answers those of its peers."""

    def __init__(self, links: Links, tasks: Tasks, timeout_s: float) -> None:
        self._id = links.node_id
        self._links = links
        self._tasks = tasks
        self._timeout_s = timeout_s
        self._served: dict[str, tuple[Callable[..., Awaitable[Any]], Callable[[Any], Any]]] = {}
        self._waiting: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._serial = 0
        links.handlers |= wire.CALL.handled_by(self._on_call)
        links.handlers |= wire.REPLY.handled_by(self._on_reply)

    def serve(self, call: Call[P, R], handler: Callable[P, Awaitable[R]]) -> None:
        self._served[call.name] = handler, call.encode

    async def call(self, node: str, request: Request[R], *, timeout_s: float = 0) -> R:
        """Raises what the handler raised, or Unavailable if the link or the time runs out."""
        if node != self._id and node not in self._links.peers:
            raise Unavailable("that node is out of reach")
        self._serial = serial = self._serial + 1
        future = asyncio.get_running_loop().create_future()
        self._waiting[serial] = node, future
        self._links.send(node, wire.CALL(serial, request.name, request.arguments))
        try:
            async with asyncio.timeout(timeout_s or self._timeout_s):
                return request.decode(await future)
        except TimeoutError:
            raise Unavailable("no answer came in time") from None
        finally:
            del self._waiting[serial]

    async def call_each(
        self, nodes: Sequence[str], request: Request[R], *, timeout_s: float = 0
    ) -> dict[str, R]:
        """The results from those nodes that gave one."""
        results: dict[str, R] = {}

        async def ask(node: str) -> None:
            try:
                results[node] = await self.call(node, request, timeout_s=timeout_s)
            except BrokerError as error:
                logger.debug("%s failed on %s: %s", request.name, node, error)

        await asyncio.gather(*map(ask, nodes))
        return results

    async def call_all(self, request: Request[R], timeout_s: float = ASK_TIMEOUT_S) -> dict[str, R]:
        """The results from the nodes in reach, this one included."""
        nodes = [self._id, *self._links.peers]
        return await self.call_each(nodes, request, timeout_s=timeout_s)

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
                self._links.send(node, wire.REPLY(serial, failure, result))

        try:
            if name not in self._served:
                raise BrokerError(f"this node's version has no call {name!r}")
            handler, encode = self._served[name]
            reply(None, encode(await handler(*arguments)))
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
