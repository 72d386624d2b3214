"""The client without `await`. Each name does what its twin in `broker.client` does.

A background thread keeps heartbeats, acks and reconnection going while the caller is busy.
Threads may share a client.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self, Unpack

from broker import client as aio
from broker.client.bridge import Bridge
from broker.client.browsing import Redrive
from broker.client.client import TIMEOUT_S, ExchangeType
from broker.client.link import Link
from broker.client.message import (
    Body,
    Disposition,
    Item,
    Properties,
    Received,
    SettleTarget,
    disposition_of_nack,
)
from broker.client.stream import WINDOW
from broker.client.targets import PREFETCH, Arguments, QueueType
from broker.client.url import DEFAULT_URL
from broker.protocol.errors import BrokerError
from broker.protocol.message import Settlement

__all__ = ["Client", "Consumer", "Exchange", "Message", "Queue", "connect"]


class _Relay:
    """Carries a message's settle to the loop's thread."""

    __slots__ = ("_bridge", "_link", "_origin")

    def __init__(self, bridge: Bridge, link: Link, origin: SettleTarget) -> None:
        self._bridge = bridge
        self._link = link
        self._origin = origin

    def settle(self, number: int, how: Disposition) -> None:
        self._link.check()
        self._bridge.settle(self._origin, number, how)


class Message(Received):
    __slots__ = ()

    def ack(self) -> None:
        self._settle(Settlement.ACK)

    def nack(self, *, requeue: bool = True, delay: int | None = None) -> None:
        self._settle(disposition_of_nack(requeue, delay))

    @contextmanager
    def process(self, *, requeue: bool = True) -> Iterator[Self]:
        try:
            yield self
        except BaseException as error:
            with suppress(BrokerError):
                self.nack(requeue=requeue or not isinstance(error, Exception))
            raise
        self.ack()


def _carry_over(message: aio.Message, bridge: Bridge, link: Link) -> Message:
    assert message._origin is not None
    relay = _Relay(bridge, link, message._origin)
    return Message(relay, message._number, message._encoded, message.redelivered)


class Consumer:
    def __init__(self, bridge: Bridge, twin: aio.Consumer) -> None:
        self._bridge = bridge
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
        twin = self._twin
        while True:
            # A deque may be popped from any thread, so only an empty buffer costs a round trip.
            try:
                message = _carry_over(twin._buffer.popleft(), self._bridge, twin._context.link)
                break
            except IndexError:
                pass
            if not self._wait():
                raise StopIteration
        if twin._auto_ack:
            with suppress(BrokerError):
                message.ack()
            message._origin = None
        return message

    def _wait(self) -> bool:
        try:
            return self._bridge.run(self._twin._wait())
        except aio.ConnectionFailed:
            if self._bridge.closed:
                return False
            raise


class _Target:
    _bridge: Bridge
    _twin: aio.Queue | aio.Exchange

    @property
    def name(self) -> str:
        return self._twin.name

    def __repr__(self) -> str:
        return repr(self._twin)

    def bind(
        self, source: "Exchange | str", *, routing_key: str = "", arguments: Arguments = None
    ) -> None:
        name = source if isinstance(source, str) else source.name
        self._bridge.run(self._twin.bind(name, routing_key=routing_key, arguments=arguments))

    def unbind(
        self, source: "Exchange | str", *, routing_key: str = "", arguments: Arguments = None
    ) -> None:
        name = source if isinstance(source, str) else source.name
        self._bridge.run(self._twin.unbind(name, routing_key=routing_key, arguments=arguments))


class Queue(_Target):
    _twin: aio.Queue

    def __init__(self, bridge: Bridge, twin: aio.Queue) -> None:
        self._bridge = bridge
        self._twin = twin

    def publish(self, body: Body, **properties: Unpack[Properties]) -> None:
        self._bridge.run(self._twin.publish(body, **properties))

    def publish_many(
        self, bodies: Iterable[Item], *, window: int = WINDOW, **properties: Unpack[Properties]
    ) -> int:
        return self._bridge.stream(
            bodies, lambda source: self._twin.publish_many(source, window=window, **properties)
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
    ) -> Consumer:
        twin = self._twin.consume(
            prefetch=prefetch,
            auto_ack=auto_ack,
            exclusive=exclusive,
            priority=priority,
            idle=idle,
            arguments=arguments,
        )
        return Consumer(self._bridge, twin)

    def get(self) -> Message | None:
        message = self._bridge.run(self._twin.get())
        if message is None:
            return None
        return _carry_over(message, self._bridge, self._twin._context.link)

    def peek(self, count: int = 1, *, position: int = 0) -> list[aio.PeekedMessage]:
        return self._bridge.run(self._twin.peek(count, position=position))

    def redrive(
        self, count: int | None = None, *, progress: Callable[[aio.Redriven], object] | None = None
    ) -> aio.Redriven:
        redrive = Redrive(self._twin._context, self.name, count)
        while not redrive.done:
            self._bridge.run(redrive.step())
            if progress is not None:
                progress(redrive.so_far)
        return redrive.so_far

    def convert(self, type: QueueType) -> None:
        self._bridge.run(self._twin.convert(type))

    def show(self) -> dict[str, Any]:
        return self._bridge.run(self._twin.show())

    def purge(self) -> int:
        return self._bridge.run(self._twin.purge())

    def delete(self, *, if_unused: bool = False, if_empty: bool = False) -> int:
        return self._bridge.run(self._twin.delete(if_unused=if_unused, if_empty=if_empty))


class Exchange(_Target):
    _twin: aio.Exchange

    def __init__(self, bridge: Bridge, twin: aio.Exchange) -> None:
        self._bridge = bridge
        self._twin = twin

    def publish(
        self,
        body: Body,
        *,
        routing_key: str = "",
        mandatory: bool = False,
        **properties: Unpack[Properties],
    ) -> None:
        self._bridge.run(
            self._twin.publish(body, routing_key=routing_key, mandatory=mandatory, **properties)
        )

    def publish_many(
        self,
        bodies: Iterable[Item],
        *,
        routing_key: str = "",
        mandatory: bool = False,
        window: int = WINDOW,
        **properties: Unpack[Properties],
    ) -> int:
        return self._bridge.stream(
            bodies,
            lambda source: self._twin.publish_many(
                source, routing_key=routing_key, mandatory=mandatory, window=window, **properties
            ),
        )

    def delete(self, *, if_unused: bool = False) -> None:
        self._bridge.run(self._twin.delete(if_unused=if_unused))


class Client:
    def __init__(self, bridge: Bridge, twin: aio.Client) -> None:
        self._bridge = bridge
        self._twin = twin

    @property
    def node(self) -> str | None:
        return self._twin.node

    @property
    def blocked(self) -> str | None:
        return self._twin.blocked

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
    ) -> Queue:
        declaring = self._twin.declare_queue(
            name,
            type=type,
            durable=durable,
            exclusive=exclusive,
            auto_delete=auto_delete,
            node=node,
            dedup_window=dedup_window,
            retry_backoff=retry_backoff,
            arguments=arguments,
        )
        return Queue(self._bridge, self._bridge.run(declaring))

    def queue(self, name: str) -> Queue:
        return Queue(self._bridge, self._twin.queue(name))

    def declare_exchange(
        self,
        name: str,
        *,
        type: ExchangeType = "direct",
        durable: bool = True,
        auto_delete: bool = False,
        internal: bool = False,
        arguments: Arguments = None,
    ) -> Exchange:
        declaring = self._twin.declare_exchange(
            name,
            type=type,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=arguments,
        )
        return Exchange(self._bridge, self._bridge.run(declaring))

    def exchange(self, name: str) -> Exchange:
        return Exchange(self._bridge, self._twin.exchange(name))

    def call(self, operation: str, /, **arguments: Any) -> Any:
        return self._bridge.run(self._twin.call(operation, **arguments))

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
        try:
            if not self._bridge.closed:
                self._bridge.run(self._twin.__aexit__(kind, error, traceback))
        finally:
            self._bridge.close()


def connect(
    url: str = DEFAULT_URL,
    *,
    timeout: float | None = TIMEOUT_S,
    ca_file: str | os.PathLike[str] | None = None,
) -> Client:
    """Use the client in a `with` block, or `close` it."""
    connecting = aio.connect(url, timeout=timeout, ca_file=ca_file)
    bridge = Bridge()
    try:
        return Client(bridge, bridge.run(connecting))
    except BaseException:
        bridge.close()
        raise
