"""The client without `await`. Each name does what its twin in `broker.client` does.

A background thread keeps heartbeats, acks and reconnection going while the caller is busy.
Threads may share a client, and a forked child gets a connection of its own.
"""

import os
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import EllipsisType, TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from broker import client as aio
from broker.client.browsing import Filter, Redrive
from broker.client.client import TIMEOUT_S, ExchangeType
from broker.client.context import Context
from broker.client.link import Timeout, checked_timeout
from broker.client.message import (
    Body,
    Disposition,
    Item,
    Properties,
    Settleable,
    disposition_of_nack,
)
from broker.client.stream import WINDOW
from broker.client.targets import PREFETCH, Arguments, QueueType, bodies_of
from broker.client.threads import serve_on_threads
from broker.client.twin import INHERITED, Running, Twin
from broker.client.url import DEFAULT_URL, parse_url
from broker.client.worker import Flag, check_handler
from broker.protocol.errors import BrokerError
from broker.protocol.message import Settlement

__all__ = ["Client", "Consumer", "Exchange", "Message", "Queue", "connect"]

T = TypeVar("T")
Handle = TypeVar("Handle")
Target = TypeVar("Target", bound=aio.Queue | aio.Exchange)


class _Relay:
    """Carries a message's settle to the loop's thread."""

    __slots__ = ("_bridge", "_link", "_message", "queue")

    def __init__(self, running: Running, message: aio.Message) -> None:
        self._bridge = running.bridge
        self._link = running.context.link
        self._message = message
        self.queue = message._origin.queue if message._origin else ""

    def settle(self, number: int, how: Disposition) -> None:
        self._link.check()
        self._bridge.settle(self._message, how)


class Message(Settleable):
    """A delivery. Only its first `ack` or `nack` counts."""

    __slots__ = ()

    def ack(self) -> None:
        self._settle(Settlement.ACK)

    def nack(self, *, requeue: bool = True, delay: int | None = None) -> None:
        self._settle(disposition_of_nack(requeue, delay))

    @contextmanager
    def process(self, *, requeue: bool = True) -> Iterator[Self]:
        try:
            with self._handling():
                yield self
        except BaseException as error:
            with suppress(BrokerError):
                self.nack(requeue=requeue or not isinstance(error, Exception))
            raise
        self.ack()


def _carry_over(message: aio.Message, running: Running) -> Message:
    relay = _Relay(running, message)
    return Message._delivered(relay, message._number, message._encoded, message.redelivered)


class Consumer:
    """The messages of one queue. Enter it with `with`, then iterate over it."""

    def __init__(self, running: Running, twin: aio.Consumer) -> None:
        self._running = running
        self._bridge = running.bridge
        self._twin = twin

    def __enter__(self) -> Self:
        self._bridge.run(self._twin.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._bridge.closed:
            self._bridge.run(self._twin.__aexit__(kind, error, traceback))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        if self._bridge.is_inherited:
            raise aio.ConnectionFailed(f"cannot use this consumer: {INHERITED}")
        # Only an empty buffer costs a round trip to the loop.
        while (taken := self._twin._take()) is None:
            if not self._wait():
                raise StopIteration
        message = _carry_over(taken, self._running)
        if self._twin._auto_ack:
            message._how = Settlement.ACK
            self._bridge.settle(taken, Settlement.ACK)  # Only returns credit.
        return message

    def stop(self) -> None:
        """End the iteration, from any thread or a signal handler. It does not wait."""
        self._twin._is_stopping = True
        with suppress(aio.ConnectionFailed):
            self._bridge.start(self._twin.stop())

    def _wait(self) -> bool:
        try:
            return self._bridge.run(self._twin._wait())
        except aio.ConnectionFailed:
            if self._bridge.closed:
                return False
            raise


class _Proxy(Generic[Handle]):
    """Stands for an asyncio handle, which it makes anew for whichever process uses it."""

    def __init__(self, twin: Twin, make: Callable[[Context], Handle]) -> None:
        self._twin = twin
        self._make = make

    def _handle(self) -> Handle:
        return self._make(self._twin.running().context)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._twin.running().bridge.run(work)


class _Target(_Proxy[Target]):
    """What can be published to, and bound."""

    def __init__(self, twin: Twin, kind: Callable[..., Target], name: str) -> None:
        super().__init__(twin, partial(kind, name=name))
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}>"

    def bind(
        self,
        source: "Exchange | str",
        *,
        routing_key: str = "",
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> None:
        name = source if isinstance(source, str) else source.name
        self._run(
            self._handle().bind(name, routing_key=routing_key, arguments=arguments, timeout=timeout)
        )

    def unbind(
        self,
        source: "Exchange | str",
        *,
        routing_key: str = "",
        arguments: Arguments = None,
        timeout: Timeout = ...,
    ) -> None:
        name = source if isinstance(source, str) else source.name
        self._run(
            self._handle().unbind(
                name, routing_key=routing_key, arguments=arguments, timeout=timeout
            )
        )

    def _stream(
        self,
        bodies: Iterable[Item] | EllipsisType,
        json: Iterable[Any] | EllipsisType,
        properties: Properties,
        **options: Any,
    ) -> int:
        source = cast(Iterable[Item], bodies_of(bodies, json, properties))
        publish_many = partial(self._handle().publish_many, **options, **properties)
        return self._twin.running().bridge.stream(source, publish_many)

    def _request(self, asking: Coroutine[Any, Any, aio.Message]) -> Message:
        return Message._delivered(None, 0, self._run(asking)._encoded, False)


class Queue(_Target[aio.Queue]):
    """From `Client.declare_queue` or `Client.queue`."""

    def publish(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> None:
        self._run(self._handle().publish(body, json=json, timeout=timeout, **properties))

    def publish_many(
        self,
        bodies: Iterable[Item] | EllipsisType = ...,
        *,
        json: Iterable[Any] | EllipsisType = ...,
        window: int = WINDOW,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> int:
        return self._stream(bodies, json, properties, window=window, timeout=timeout)

    def request(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> Message:
        return self._request(self._handle().request(body, json=json, timeout=timeout, **properties))

    def serve(
        self, handler: Callable[[Message], Any], *, concurrency: int = 1, stop: Flag | None = None
    ) -> None:
        """Each handler runs on a thread of a pool. Ctrl-C lets those that have begun finish."""
        check_handler(handler, concurrency)
        running, queue = self._twin.running(), self._handle()
        serve_on_threads(
            running.bridge, queue, handler, partial(_carry_over, running=running), concurrency, stop
        )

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
        twin = self._handle().consume(
            prefetch=prefetch,
            auto_ack=auto_ack,
            exclusive=exclusive,
            priority=priority,
            idle=idle,
            arguments=arguments,
            timeout=timeout,
        )
        return Consumer(self._twin.running(), twin)

    def get(self, *, timeout: Timeout = ...) -> Message | None:
        message = self._run(self._handle().get(timeout=timeout))
        return None if message is None else _carry_over(message, self._twin.running())

    def peek(
        self, count: int = 1, *, position: int = 0, timeout: Timeout = ..., **wanted: Unpack[Filter]
    ) -> list[aio.PeekedMessage]:
        return self._run(self._handle().peek(count, position=position, timeout=timeout, **wanted))

    def redrive(
        self,
        count: int | None = None,
        *,
        progress: Callable[[aio.Redriven], object] | None = None,
        timeout: Timeout = ...,
        **wanted: Unpack[Filter],
    ) -> aio.Redriven:
        redrive = Redrive(self._twin.running().context, self.name, count, timeout, wanted)
        while not redrive.done:
            self._run(redrive.step())
            if progress is not None:
                progress(redrive.so_far)
        return redrive.so_far

    def discard(self, *, timeout: Timeout = ..., **wanted: Unpack[Filter]) -> int:
        return self._run(self._handle().discard(timeout=timeout, **wanted))

    def convert(self, type: QueueType, *, timeout: Timeout = ...) -> None:
        self._run(self._handle().convert(type, timeout=timeout))

    def show(self, *, timeout: Timeout = ...) -> dict[str, Any]:
        return self._run(self._handle().show(timeout=timeout))

    def purge(self, *, timeout: Timeout = ...) -> int:
        return self._run(self._handle().purge(timeout=timeout))

    def delete(
        self, *, if_unused: bool = False, if_empty: bool = False, timeout: Timeout = ...
    ) -> int:
        return self._run(
            self._handle().delete(if_unused=if_unused, if_empty=if_empty, timeout=timeout)
        )


class Exchange(_Target[aio.Exchange]):
    """From `Client.declare_exchange` or `Client.exchange`."""

    def publish(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        routing_key: str = "",
        mandatory: bool = False,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> None:
        publishing = self._handle().publish(
            body,
            json=json,
            routing_key=routing_key,
            mandatory=mandatory,
            timeout=timeout,
            **properties,
        )
        self._run(publishing)

    def publish_many(
        self,
        bodies: Iterable[Item] | EllipsisType = ...,
        *,
        json: Iterable[Any] | EllipsisType = ...,
        routing_key: str = "",
        mandatory: bool = False,
        window: int = WINDOW,
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> int:
        return self._stream(
            bodies,
            json,
            properties,
            routing_key=routing_key,
            mandatory=mandatory,
            window=window,
            timeout=timeout,
        )

    def request(
        self,
        body: Body | EllipsisType = ...,
        *,
        json: Any = ...,
        routing_key: str = "",
        timeout: Timeout = ...,
        **properties: Unpack[Properties],
    ) -> Message:
        return self._request(
            self._handle().request(
                body, json=json, routing_key=routing_key, timeout=timeout, **properties
            )
        )

    def delete(self, *, if_unused: bool = False, timeout: Timeout = ...) -> None:
        self._run(self._handle().delete(if_unused=if_unused, timeout=timeout))


class Client(_Proxy[aio.Client]):
    """From `connect`. Any number of threads may share it."""

    @property
    def connected(self) -> bool:
        return self.node is not None

    @property
    def node(self) -> str | None:
        return None if self._twin.is_closed else self._handle().node

    @property
    def blocked(self) -> str | None:
        return None if self._twin.is_closed else self._handle().blocked

    def declare_queue(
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
        declaring = self._handle().declare_queue(
            name,
            type=type,
            durable=durable,
            exclusive=exclusive,
            auto_delete=auto_delete,
            node=node,
            dedup_window=dedup_window,
            retry_backoff=retry_backoff,
            arguments=arguments,
            timeout=timeout,
        )
        return self.queue(self._run(declaring).name)

    def queue(self, name: str) -> Queue:
        return Queue(self._twin, aio.Queue, name)

    def declare_exchange(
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
        declaring = self._handle().declare_exchange(
            name,
            type=type,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=arguments,
            timeout=timeout,
        )
        return self.exchange(self._run(declaring).name)

    def exchange(self, name: str) -> Exchange:
        return Exchange(self._twin, aio.Exchange, name)

    def call(self, operation: str, /, *, timeout: Timeout = ..., **arguments: Any) -> Any:
        return self._run(self._handle().call(operation, timeout=timeout, **arguments))

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if running := self._twin.mark_closed():
            bridge, context = running
            try:
                if not bridge.closed:
                    bridge.run(aio.Client(context).__aexit__(kind, error, traceback))
            finally:
                bridge.close()


def connect(
    url: str = DEFAULT_URL,
    *,
    timeout: float | None = TIMEOUT_S,
    ca_file: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Client:
    """Use the client in a `with` block, or `close` it."""
    return Client(Twin(parse_url(url, ca_file), checked_timeout(timeout), name), aio.Client)
