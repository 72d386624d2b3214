"""A consumer, on the node that its client is connected to."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from broker.catalog import commands
from broker.node.channels.ack_timeout import AckTimeout
from broker.node.forwarding.forwarder import Forwarder, Settle
from broker.protocol.errors import BrokerError, Unavailable, error_from
from broker.protocol.message import Delivery, Settlement
from broker.queues import wire
from broker.queues.leader.consumers import WINDOW_BYTES
from broker.queues.wire import Terms
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.channels.channel import Channel


class ConsumerEvents(Protocol):
    def on_delivery(self, subscription: "Subscription", delivery: Delivery) -> None: ...

    def on_cancelled(self, subscription: "Subscription", error: BrokerError) -> None:
        """The broker ended it: its queue is gone or down, failed over, or it held one too long."""


class Subscription(Protocol):
    queue_id: int
    tag: str

    def start(self) -> None:
        """Deliveries flow only after this, so that the listener's reply can go first."""

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        """Works after `cancel` too. For an auto-ack consumer it only returns credit.
        `delay_ms` is for a requeue, in place of the queue's back-off."""

    def set_prefetch(self, count: int) -> None: ...

    async def cancel(self) -> None:
        """Deliveries may arrive until it returns. Unacked ones stay held."""


class Fetched(NamedTuple):
    subscription: Subscription
    delivery: Delivery
    remaining: int


class QueueSubscription:
    def __init__(
        self,
        channel: "Channel",
        forwarder: Forwarder,
        sink: ConsumerEvents | None,
        tag: str,
        terms: Terms,
        arguments: Mapping[str, Any],
    ) -> None:
        self._channel, self._node, self._forwarder, self._sink = (
            channel,
            channel.node,
            forwarder,
            sink,
        )
        self.queue_id, self.tag, self._own_terms = forwarder.queue_id, tag, terms
        self.arguments, self._counters = arguments, self._node.monitor.counters
        settings = self._node.catalog.settings(self.queue_id)
        self._cancels_on_failover = arguments.get("x-cancel-on-ha-failover") is True
        timeout_ms = arguments.get("x-consumer-timeout", settings.consumer_timeout_ms)
        self._overdue = AckTimeout(timeout_ms, self.end) if timeout_ms and sink else None
        self.held = Ranges()  # Handed to the client, unsettled, and still its own.
        self.attached = self._started = self._detaching = self._detached = False
        self.error: BrokerError | None = None
        self._buffer: deque[Delivery] = deque()
        self._buffered_bytes = self._written_bytes = 0
        self._pulled: deque[Fetched | None] = deque()
        self._pulls = 0
        self._queue_has_ended = False

    @property
    def terms(self) -> Terms:
        limits = (
            self._own_terms.prefetch,
            0 if self._own_terms.auto_ack else self._channel.shared_prefetch,
        )
        return self._own_terms._replace(prefetch=min(filter(None, limits), default=0))

    @property
    def pushes(self) -> bool:
        """False for the one behind `get`."""
        return self._sink is not None

    async def attach(self) -> None:
        self._channel.subscriptions[self] = None
        self._forwarder.attach(self)
        try:
            await self._channel.wait(lambda: self.attached or self.error, self.queue_id)
        except BaseException:
            self.close()
            raise
        if self.error:
            raise self.error

    # From the leader.

    def receive(self, kind: int, fields: Sequence[Any]) -> None:
        if kind == wire.DELIVER:
            self._on_deliveries([Delivery(*each) for each in fields[2]], *fields[:2])
            return
        if kind == wire.DETACHED:
            self._detached, self._queue_has_ended = True, fields[0]
        elif fields[0]:
            self.end(error_from(*fields[0]))
        else:
            self.attached = True
            self.held -= Ranges(fields[1])
            self._channel.drain()
        self._channel.progress.notify()

    def _on_deliveries(self, deliveries: list[Delivery], size_bytes: int, remaining: int) -> None:
        if self._sink is None:
            # A GET that was repeated over a new link may be answered twice.
            if deliveries or self._pulls:
                self._pulled.append(Fetched(self, deliveries[0], remaining) if deliveries else None)
            self._pulls = max(0, self._pulls - 1)
            for delivery in deliveries:
                self._hold(delivery)
            self._forwarder.send(wire.CREDIT, self._own_terms.id, size_bytes, 0, 0)
            self._channel.progress.notify()
        else:
            self._buffer += deliveries
            self._buffered_bytes += size_bytes
            self.drain()

    def before_claim(self, failed_over: bool) -> None:
        """The leader is new, or the link to it is. It knows only what is claimed now."""
        self._buffered_bytes = self._written_bytes = 0
        if not self._own_terms.auto_ack:
            self._buffer.clear()
        catalog, queue_id = self._node.catalog, self.queue_id
        keeps = queue_id in catalog.queues and catalog.settings(queue_id).keeps_deliveries
        if failed_over and self.attached and not keeps:
            self.held = Ranges()
            if self._cancels_on_failover:
                self.end(Unavailable(f"{self._forwarder.label} failed over"))

    def after_claim(self) -> None:
        if self._detaching and not self._detached:
            self._forwarder.send(wire.DETACH, self._own_terms.id)
        for _ in range(self._pulls):
            self._forwarder.send(wire.GET, self._own_terms.id)
        self._channel.drain()

    # To the client.

    def start(self) -> None:
        self._started = True
        if self.error and self._sink:
            self._sink.on_cancelled(self, self.error)
        self.drain()

    def drain(self, everything: bool = False) -> None:
        if self._forwarder.lead is None and not self._own_terms.auto_ack:
            return  # The leader may be giving what is buffered here to others.
        while self._buffer and self._started and self._sink:
            room = self._channel.room(counted=True)
            if room <= 0 and not everything:
                return
            first, messages, redelivered = delivery = self._buffer.popleft()
            # As in RabbitMQ, auto-ack waits for room in a shared prefetch, but uses none up.
            if room < len(messages) and not self._own_terms.auto_ack and not everything:
                self._buffer.appendleft(Delivery(first + room, messages[room:], redelivered))
                delivery = Delivery(first, messages[:room], redelivered)
            self._hold(delivery)
            self._sink.on_delivery(self, delivery)
        if not self._buffer:
            self._written_bytes += self._buffered_bytes
            self._buffered_bytes = 0
            if self._written_bytes >= WINDOW_BYTES // 4:
                self.send_credit()

    def _hold(self, delivery: Delivery) -> None:
        self._counters.deliver_get += len(delivery.messages)
        if delivery.redelivered:
            self._counters.redeliver += len(delivery.messages)
        if self._own_terms.auto_ack:
            return
        start, stop = delivery.first, delivery.first + len(delivery.messages)
        self.held.add(start, stop)
        if self._overdue:
            self._overdue.watch(start, stop)

    def send_credit(self, released: int = 0) -> None:
        terms, written_bytes, self._written_bytes = self.terms, self._written_bytes, 0
        self._forwarder.send(wire.CREDIT, terms.id, written_bytes, released, terms.prefetch)

    # From the client.

    async def pull(self) -> Fetched | None:
        if not self._pulled:
            self._pulls += 1
            self._forwarder.send(wire.GET, self._own_terms.id)
        try:
            await self._channel.wait(lambda: self._pulled or self.error, self.queue_id)
        except Unavailable:
            self.close()  # Or the answer would come later, to nobody.
            raise
        if self._pulled:
            return self._pulled.popleft()
        raise self.error or BrokerError()

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        if self._own_terms.auto_ack:
            self.send_credit(released=len(numbers))
            return
        if how is Settlement.ACK:
            self._counters.ack += len(numbers)
            serial = self._forwarder.ack(self._own_terms.id, numbers)
            self._channel.note_settle(self._forwarder, serial)
        elif own := numbers & self.held:
            self._send_settle(own, how, delay_ms)
        self.held -= numbers
        if self._overdue:
            self._overdue.forget(numbers)
        if self._detached and not self.held:
            self.close()
        if self._channel.shared_prefetch:
            self._channel.drain()

    def _send_settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        serial = self._forwarder.settle(Settle(self._own_terms.id, how, numbers.copy(), delay_ms))
        self._channel.note_settle(self._forwarder, serial)

    def set_prefetch(self, count: int) -> None:
        self._own_terms = self._own_terms._replace(prefetch=count)
        self.send_credit()

    async def cancel(self) -> None:
        if self._detaching or self.error:
            return
        self._detaching, self._own_terms = True, self._own_terms._replace(subscribed=False)
        self._forwarder.send(wire.DETACH, self._own_terms.id)
        # With no leader there is nobody to tell: the next one hears of it in the claim.
        timeout_s = self._node.config.operation_timeout_s if self._forwarder.lead else 0
        await self._channel.progress.until(lambda: self._detached or self.error, timeout_s)
        self._detached = True
        if self._own_terms.auto_ack:
            self.drain(everything=True)
        unseen = Ranges()
        for first, messages, _ in self._buffer:
            unseen.add(first, first + len(messages))
        self._buffer.clear()
        self._started = False
        if unseen:
            self._send_settle(unseen, Settlement.RELEASE)
        if not self.held:
            self.close()
        if self._queue_has_ended:  # So that the client finds it gone.
            await self._node.insist(commands.delete_queue(self.queue_id), tries=1)

    # Ending.

    def end(self, error: BrokerError) -> None:
        """The broker ends it."""
        notify = self._started and not self._detaching and not self.error
        self.error = error
        self.close(counts=not isinstance(error, Unavailable))
        if notify and self._sink:
            self._sink.on_cancelled(self, error)
        # What it held leaves room for the others, once a claim under way has cleared their buffers.
        if self._channel.shared_prefetch:
            asyncio.get_running_loop().call_soon(self._channel.drain)

    def close(self, counts: bool = True) -> None:
        """`counts` is whether what it holds has used a delivery attempt."""
        self._channel.subscriptions.pop(self, None)
        self._buffer.clear()
        if self._overdue:
            self._overdue.stop()
        if self._forwarder.subscriptions.pop(self._own_terms.id, None):
            held, self.held = self.held, Ranges()
            if held and counts:
                self._send_settle(held, Settlement.REQUEUE)
            self._forwarder.send(wire.CLOSE, self._own_terms.id)
        self._channel.progress.notify()
