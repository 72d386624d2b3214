"""Queues and exchanges: light handles that hold a name and no state of their own."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, Literal, Unpack

from broker.client import tracing
from broker.client.browsing import Filter, Redrive, Redriven, peek
from broker.client.connection import Connection
from broker.client.consumer import Consumer, get
from broker.client.context import Context
from broker.client.link import Timeout
from broker.client.message import (
    JSON_TYPE,
    Body,
    Item,
    Message,
    PeekedMessage,
    Properties,
    as_json,
    body_of,
    encode_properties,
    with_headers,
)
from broker.client.stream import WINDOW, Stream
from broker.client.worker import Flag, Worker, check_handler
from broker.protocol.message import encode_route
from broker.protocol.native import PREFETCH_MAX

Arguments = Mapping[str, Any] | None
Bodies = Iterable[Item] | AsyncIterable[Item]
Values = Iterable[Any] | AsyncIterable[Any]
QueueType = Literal["classic", "mirrored", "quorum"]
PREFETCH = 100
_CONVERSION_POLL_S = 0.1


class _Target:
    """What can be published to, and bound."""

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
        self,
        source: "Exchange | str",
        *,
        routing_key: str = "",
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> None:
        """Receive the messages of the exchange `source` that match."""
        await self._change_binding("binding.add", source, routing_key, arguments, timeout)

    async def unbind(
        self,
        source: "Exchange | str",
        *,
        routing_key: str = "",
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> None:
        await self._change_binding("binding.remove", source, routing_key, arguments, timeout)

    async def _change_binding(
        self,
        operation: str,
        source: "Exchange | str",
        routing_key: str,
        arguments: Arguments,
        timeout: Timeout,
    ) -> None:
        await self._context.call(
            operation,
            timeout=timeout,
            source=source if isinstance(source, str) else source.name,
            destination=self._name,
            destination_type=self._destination_type,
            routing_key=routing_key,
            arguments=dict(arguments or {}),
        )

    async def _publish(
        self, route: bytes, body: bytes, properties: Properties, mandatory: bool, timeout: Timeout
    ) -> None:
        timeout_s = self._context.link.seconds(timeout)
        with tracing.sending(route, properties) as trace:
            message = (route, encode_properties(with_headers(properties, trace)), body)
            await self._context.publisher.publish(message, mandatory, timeout_s)

    async def _publish_many(
        self,
        route: bytes,
        bodies: Bodies,
        properties: Properties,
        mandatory: bool,
        window: int,
        timeout: Timeout,
    ) -> int:
        publisher, timeout_s = self._context.publisher, self._context.link.seconds(timeout)
        with tracing.sending(route, properties) as trace:
            stream = Stream(publisher, route, properties, mandatory, window, timeout_s, trace)
            return await stream.run(bodies)

    async def _request(
        self, route: bytes, body: bytes, properties: Properties, timeout: Timeout
    ) -> Message:
        timeout_s = self._context.link.seconds(timeout)
        with tracing.sending(route, properties) as trace:
            properties = with_headers(properties, trace)
            return await self._context.requests.request(route, body, properties, timeout_s)


class Queue(_Target):
    """From `Client.declare_queue` or `Client.queue`."""

    _destination_type = "queue"

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._route = encode_route("", name)

    async def publish(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> None:
        """Returns once confirmed. Raises PublishRefused or PublishUnknown."""
        await self._publish(self._route, body_of(body, json, properties), properties, True, timeout)

    async def publish_many(
        self,
        bodies: Bodies | EllipsisType = ...,
        *,
        json: Values | EllipsisType = ...,
        window: int = WINDOW,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> int:
        """Publish in order, with at most `window` unconfirmed. Returns how many, once confirmed.

        In place of a body, `(body, {"message_id": ...})` gives one message properties of its own.
        At the first failure it stops reading, and raises PublishRefused or PublishUnknown.
        """
        bodies = bodies_of(bodies, json, properties)
        return await self._publish_many(self._route, bodies, properties, True, window, timeout)

    async def request(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> Message:
        """Returns the reply. Raises NoReply at the deadline, or HandlerFailed."""
        return await self._request(
            self._route, body_of(body, json, properties), properties, timeout
        )

    async def serve(
        self, handler: Callable[[Message], Any], *, concurrency: int = 1, stop: Flag | None = None
    ) -> None:
        """Handle messages until `stop` is set or this is cancelled, then finish those begun.

        A return acks, and is the reply if one is asked for. An exception is retried after a pause.
        """
        check_handler(handler, concurrency)
        await Worker(self._context, self._name, handler, concurrency, stop).run()

    def consume(
        self,
        *,
        prefetch: int = PREFETCH,
        auto_ack: bool = False,
        exclusive: bool = False,
        priority: int | None = None,
        idle: float | None = None,
        arguments: Arguments = None,
        timeout: Timeout = ...,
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
        return Consumer(
            self._context, self._name, options, idle, self._context.link.seconds(timeout)
        )

    async def get(self, *, timeout: Timeout = ...) -> Message | None:
        """The next message, to be acked or nacked, or None if none is ready."""
        return await get(self._context, self._name, self._context.link.seconds(timeout))

    async def peek(
        self, count: int = 1, *, position: int = 0, timeout: Timeout = ..., **wanted: Unpack[Filter]
    ) -> list[PeekedMessage]:
        """Up to `count` of the messages that no consumer holds, after the first `position`.

        Their order, flags and delivery counts stay as they are.
        """
        return await peek(self._context, self._name, count, position, timeout, wanted)

    async def redrive(
        self,
        count: int | None = None,
        *,
        progress: Callable[[Redriven], object] | None = None,
        timeout: Timeout = ...,
        **wanted: Unpack[Filter],
    ) -> Redriven:
        """Send all of its dead letters, or `count`, back to the queues that they died in.

        `progress` is given the totals after each step. An interruption loses and doubles nothing.
        """
        redrive = Redrive(self._context, self._name, count, timeout, wanted)
        while not redrive.done:
            await redrive.step()
            if progress is not None:
                progress(redrive.so_far)
        return redrive.so_far

    async def discard(self, *, timeout: Timeout = ..., **wanted: Unpack[Filter]) -> int:
        """Remove the messages that match, even delayed or unacked ones, and return how many."""
        return int(
            await self._context.call("queue.discard", timeout=timeout, name=self._name, **wanted)
        )

    async def convert(self, type: QueueType, *, timeout: Timeout = ...) -> None:
        """Change its type in place, and wait until that is complete. It goes on if cancelled."""
        queue = {"name": self._name}

        # All on one connection, since another node may not have heard that it has begun.
        async def attempt(connection: Connection) -> None:
            await connection.request("call", "queue.convert", queue | {"type": type})
            while (await connection.request("call", "queue.show", queue))["converting"]:
                await asyncio.sleep(_CONVERSION_POLL_S)

        link = self._context.link
        timeout_s = link.seconds(timeout)
        async with link.within(None if timeout is ... else timeout_s):
            await link.repeat(attempt, timeout_s)

    async def show(self, *, timeout: Timeout = ...) -> dict[str, Any]:
        """The queue's settings, replicas and counts, as `broker queue show --json` prints them."""
        return dict(await self._context.call("queue.show", timeout=timeout, name=self._name))

    async def purge(self, *, timeout: Timeout = ...) -> int:
        """Drop every ready or delayed message, and return how many."""
        return int(await self._context.call("queue.purge", timeout=timeout, name=self._name))

    async def delete(
        self, *, if_unused: bool = False, if_empty: bool = False, timeout: Timeout = ...
    ) -> int:
        """Returns how many ready and delayed messages went with it."""
        count = await self._context.call(
            "queue.delete", timeout=timeout, name=self._name, if_unused=if_unused, if_empty=if_empty
        )
        return int(count)


class Exchange(_Target):
    """From `Client.declare_exchange` or `Client.exchange`."""

    _destination_type = "exchange"

    async def publish(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        routing_key: str = "",
        mandatory: bool = False,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> None:
        """As `Queue.publish`. A message with no route is dropped, or refused if `mandatory`."""
        route, body = encode_route(self._name, routing_key), body_of(body, json, properties)
        await self._publish(route, body, properties, bool(mandatory), timeout)

    async def publish_many(
        self,
        bodies: Bodies | EllipsisType = ...,
        *,
        json: Values | EllipsisType = ...,
        routing_key: str = "",
        mandatory: bool = False,
        window: int = WINDOW,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> int:
        """As `Queue.publish_many`."""
        route, bodies = encode_route(self._name, routing_key), bodies_of(bodies, json, properties)
        return await self._publish_many(route, bodies, properties, bool(mandatory), window, timeout)

    async def request(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        routing_key: str = "",
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> Message:
        """As `Queue.request`. If several queues get it, the first reply counts."""
        route, body = encode_route(self._name, routing_key), body_of(body, json, properties)
        return await self._request(route, body, properties, timeout)

    async def delete(self, *, if_unused: bool = False, timeout: Timeout = ...) -> None:
        await self._context.call(
            "exchange.delete", timeout=timeout, name=self._name, if_unused=if_unused
        )


def bodies_of(
    bodies: Bodies | EllipsisType, json: Values | EllipsisType, properties: Properties
) -> Bodies:
    """Whichever of the two was given. JSON sets the content type, unless there is one."""
    if json is ... and bodies is not ...:
        return bodies
    if json is ... or bodies is not ...:
        raise TypeError("give either bodies or json=")
    if isinstance(json, Mapping | str | bytes):
        raise TypeError("json= takes the values of many messages here, such as a list of them")
    properties.setdefault("content_type", JSON_TYPE)
    if isinstance(json, AsyncIterable):
        return (as_json(value) async for value in json)
    # An error accounts for the whole of a list, so that must stay one.
    return list(map(as_json, json)) if isinstance(json, list | tuple) else map(as_json, json)
