"""`connect`, and the client that it gives."""

import os
from collections.abc import Coroutine, Generator, Sequence
from types import TracebackType
from typing import Any, Literal, Self

from broker.client.context import Context
from broker.client.link import Link, Timeout, checked_timeout
from broker.client.stream import WINDOW, Stream
from broker.client.targets import Arguments, Exchange, Queue, QueueType
from broker.client.url import DEFAULT_URL, Destination, parse_url
from broker.protocol.message import Message as Encoded

ExchangeType = Literal[
    "direct", "fanout", "topic", "headers", "x-consistent-hash", "x-delayed-message"
]
TIMEOUT_S = 30.0


class Client:
    """From `connect`. Any number of tasks on its event loop may share it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def connected(self) -> bool:
        """Whether it has a node now. While it has none, it is looking for one."""
        return self._context.link.connection is not None

    @property
    def node(self) -> str | None:
        """The name of the node in use, or None while there is no connection."""
        connection = self._context.link.connection
        return None if connection is None else connection.node

    @property
    def blocked(self) -> str | None:
        """Why the broker is holding publishes, or None if it is not."""
        connection = self._context.link.connection
        return None if connection is None else connection.blocked

    async def declare_queue(
        self,
        name: str = "",
        *,
        type: QueueType | None = None,
        durable: bool = True,
        exclusive: bool = False,
        auto_delete: bool = False,
        node: str | None = None,
        dedup_window: int | None = None,
        retry_backoff: list[int] | tuple[int, ...] | None = None,
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> Queue:
        """Create the queue, or check that the existing one matches. The broker names a "" one.

        `dedup_window` and the steps of `retry_backoff` are milliseconds.
        """
        keywords = {"x-dedup-window": dedup_window, "x-retry-backoff": retry_backoff}
        given = {key: value for key, value in keywords.items() if value is not None}
        declared = await self._context.call(
            "queue.declare",
            timeout=timeout,
            name=name,
            type=type,
            durable=durable,
            exclusive=exclusive,
            auto_delete=auto_delete,
            node=node,
            arguments={**(arguments or {}), **given},
        )
        return self.queue(declared["name"])

    def queue(self, name: str) -> Queue:
        """A queue that exists already. Nothing is checked until it is used."""
        return Queue(self._context, name)

    async def declare_exchange(
        self,
        name: str,
        *,
        type: ExchangeType = "direct",
        durable: bool = True,
        auto_delete: bool = False,
        internal: bool = False,
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> Exchange:
        """Create the exchange, or check that the existing one matches."""
        await self._context.call(
            "exchange.declare",
            timeout=timeout,
            name=name,
            type=type,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=dict(arguments or {}),
        )
        return self.exchange(name)

    def exchange(self, name: str) -> Exchange:
        """An exchange that exists already. Nothing is checked until it is used."""
        return Exchange(self._context, name)

    async def call(self, operation: str, /, *, timeout: Timeout = ..., **arguments: Any) -> Any:
        """Perform any of the broker's operations, such as "queue.list" or "policy.set"."""
        return await self._context.call(operation, timeout=timeout, **arguments)

    async def _publish_encoded(self, messages: Sequence[Encoded]) -> None:
        """For the `broker` command, which moves messages without decoding them. It outwaits an
        alarm or an outage, since a message that timed out might be stored twice."""
        stream = Stream(self._context.publisher, b"", {}, True, WINDOW, None, {})
        await stream.run_encoded(messages)

    async def close(self) -> None:
        """Stop consumers, wait for publishes and acks, and hang up. Raises if acks are in doubt."""
        await self._context.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._context.close(error)


class _Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that also works in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._client.__aexit__(kind, error, traceback)


def connect(
    url: str = DEFAULT_URL,
    *,
    timeout: float | None = TIMEOUT_S,
    ca_file: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> _Connecting:
    """Connect to one of the URL's addresses. Use it with `async with`, or `await` it.

    Each address is tried once, and ConnectionFailed says why none would do. A connection that is
    lost later is replaced, for as long as the client is open. `timeout` bounds each call.
    A brokers:// URL uses TLS, trusting `ca_file` or else the system's authorities.
    `name` names the connection in listings.
    """
    return _Connecting(_open(parse_url(url, ca_file), checked_timeout(timeout), name))


async def _open(destination: Destination, timeout_s: float | None, name: str | None) -> Client:
    context = Context(Link(destination, timeout_s, name))
    await context.link.open()
    return Client(context)
