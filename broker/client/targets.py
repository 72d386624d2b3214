"""Queues and exchanges: light handles that hold a name and no state of their own."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any, Literal, Unpack

from broker.client.browsing import Redrive, Redriven, peek
from broker.client.connection import Connection
from broker.client.consumer import Consumer, get
from broker.client.context import Context
from broker.client.message import (
    Body,
    Item,
    Message,
    PeekedMessage,
    Properties,
    as_bytes,
    encode_properties,
)
from broker.client.stream import WINDOW, Stream
from broker.protocol.message import encode_route
from broker.protocol.native import PREFETCH_MAX

Arguments = Mapping[str, Any] | None
Bodies = Iterable[Item] | AsyncIterable[Item]
QueueType = Literal["classic", "mirrored", "quorum"]
PREFETCH = 100
_CONVERSION_POLL_S = 0.1


class _Target:
    _destination_type: str

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}>"

    async def bind(
        self, source: "Exchange | str", *, routing_key: str = "", arguments: Arguments = None
    ) -> None:
        """Receive the messages of the exchange `source` that match."""
        await self._change_binding("binding.add", source, routing_key, arguments)

    async def unbind(
        self, source: "Exchange | str", *, routing_key: str = "", arguments: Arguments = None
    ) -> None:
        await self._change_binding("binding.remove", source, routing_key, arguments)

    async def _change_binding(
        self, operation: str, source: "Exchange | str", routing_key: str, arguments: Arguments
    ) -> None:
        await self._context.call(
            operation,
            source=source if isinstance(source, str) else source.name,
            destination=self._name,
            destination_type=self._destination_type,
            routing_key=routing_key,
            arguments=dict(arguments or {}),
        )


class Queue(_Target):
    """From `Client.declare_queue` or `Client.queue`."""

    _destination_type = "queue"

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._route = encode_route("", name)

    async def publish(self, body: Body, **properties: Unpack[Properties]) -> None:
        """Returns once confirmed. Raises PublishRefused or PublishUnknown."""
        message = (self._route, encode_properties(properties), as_bytes(body))
        await self._context.publisher.publish(message, True)

    async def publish_many(
        self, bodies: Bodies, *, window: int = WINDOW, **properties: Unpack[Properties]
    ) -> int:
        """Publish in order, with at most `window` unconfirmed. Returns how many, once confirmed.

        In place of a body, `(body, {"message_id": ...})` gives one message properties of its own.
        At the first failure it stops reading, and raises PublishRefused or PublishUnknown.
        """
        stream = Stream(self._context.publisher, self._route, properties, True, window)
        return await stream.run(bodies)

    def consume(
        self,
        *,
        prefetch: int = PREFETCH,
        auto_ack: bool = False,
        exclusive: bool = False,
        priority: int | None = None,
        idle: float | None = None,
        arguments: Arguments = None,
    ) -> Consumer:
        """Use with `async with`. Iteration ends if no message comes for `idle` seconds."""
        if not 0 <= prefetch <= PREFETCH_MAX:
            raise ValueError(f"prefetch must be from 1 to {PREFETCH_MAX}, or 0 for no limit")
        arguments = dict(arguments or {})
        if priority is not None:
            arguments["x-priority"] = priority
        options = {
            "prefetch": int(prefetch),
            "auto_ack": bool(auto_ack),
            "exclusive": bool(exclusive),
            "arguments": arguments,
        }
        return Consumer(self._context, self._name, options, idle)

    async def get(self) -> Message | None:
        """The next message, to be acked or nacked, or None if none is ready."""
        return await get(self._context, self._name)

    async def peek(self, count: int = 1, *, position: int = 0) -> list[PeekedMessage]:
        """Up to `count` of the messages that no consumer holds, after the first `position`.

        Their order, flags and delivery counts stay as they are.
        """
        return await peek(self._context, self._name, count, position)

    async def redrive(
        self, count: int | None = None, *, progress: Callable[[Redriven], object] | None = None
    ) -> Redriven:
        """Send all of its dead letters, or `count`, back to the queues that they died in.

        `progress` is given the totals after each step. An interruption loses and doubles nothing.
        """
        redrive = Redrive(self._context, self._name, count)
        while not redrive.done:
            await redrive.step()
            if progress is not None:
                progress(redrive.so_far)
        return redrive.so_far

    async def convert(self, type: QueueType) -> None:
        """Change its type in place, and wait until that is complete. It goes on if cancelled."""
        queue = {"name": self._name}

        # All on one connection, since another node may not have heard that it has begun.
        async def attempt(connection: Connection) -> None:
            await connection.request("call", "queue.convert", queue | {"type": type})
            while (await connection.request("call", "queue.show", queue))["converting"]:
                await asyncio.sleep(_CONVERSION_POLL_S)

        await self._context.link.repeat(attempt)

    async def show(self) -> dict[str, Any]:
        """The queue's settings, replicas and counts, as `broker queue show --json` prints them."""
        return dict(await self._context.call("queue.show", name=self._name))

    async def purge(self) -> int:
        """Drop every ready or delayed message, and return how many."""
        return int(await self._context.call("queue.purge", name=self._name))

    async def delete(self, *, if_unused: bool = False, if_empty: bool = False) -> int:
        """Returns how many ready and delayed messages went with it."""
        count = await self._context.call(
            "queue.delete", name=self._name, if_unused=if_unused, if_empty=if_empty
        )
        return int(count)


class Exchange(_Target):
    """From `Client.declare_exchange` or `Client.exchange`."""

    _destination_type = "exchange"

    async def publish(
        self,
        body: Body,
        *,
        routing_key: str = "",
        mandatory: bool = False,
        **properties: Unpack[Properties],
    ) -> None:
        """As `Queue.publish`. A message with no route is dropped, or refused if `mandatory`."""
        route = encode_route(self._name, routing_key)
        message = (route, encode_properties(properties), as_bytes(body))
        await self._context.publisher.publish(message, bool(mandatory))

    async def publish_many(
        self,
        bodies: Bodies,
        *,
        routing_key: str = "",
        mandatory: bool = False,
        window: int = WINDOW,
        **properties: Unpack[Properties],
    ) -> int:
        """As `Queue.publish_many`."""
        route = encode_route(self._name, routing_key)
        stream = Stream(self._context.publisher, route, properties, bool(mandatory), window)
        return await stream.run(bodies)

    async def delete(self, *, if_unused: bool = False) -> None:
        await self._context.call("exchange.delete", name=self._name, if_unused=if_unused)
