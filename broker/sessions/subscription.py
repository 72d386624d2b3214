"""A consumer, on the node that its client is connected to."""

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from broker.catalog import commands
from broker.forwarding.forwarder import Forwarder, Nack
from broker.protocol.errors import BrokerError, Unavailable, error_from
from broker.protocol.message import Delivery, Settlement
from broker.queues import wire
from broker.queues.leader.consumers import WINDOW_BYTES
from broker.queues.wire import ConsumerOptions
from broker.ranges import Ranges
from broker.sessions.ack_timeout import AckTimeout
from broker.sessions.traffic import ACK, DELIVER_GET, REDELIVER

if TYPE_CHECKING:
    from broker.sessions.channel import Channel


class ConsumerEvents(Protocol):
    def on_delivery(self, subscription: "Subscription", delivery: Delivery) -> None: ...

    def on_cancelled(self, subscription: "Subscription", error: BrokerError) -> None:
        """The broker ended it: its queue is gone or down, failed over, or it held one too long."""


class Subscription(Protocol):
    queue_id: int
    incarnation: int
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


class Attachment(Enum):
    """How far a consumer has come with its queue's leader."""

    ATTACHING = auto()
    ATTACHED = auto()
    DETACHING = auto()  # It was cancelled, and deliveries may still be on their way.
    DETACHED = auto()  # It gets no more, and lasts until it has settled what it holds.


class QueueSubscription:
    """Passes a queue's deliveries to one consumer, and its settlements back."""

    def __init__(
        self,
        channel: "Channel",
        forwarder: Forwarder,
        sink: ConsumerEvents | None,
        tag: str,
        options: ConsumerOptions,
        arguments: Mapping[str, Any],
    ) -> None:
        self._channel = channel
        self._catalog = channel.session.catalog
        self._forwarder = forwarder
        self._sink = sink
        self.queue_id = forwarder.queue_id
        self.tag = tag
        self._own_options = options
        self.arguments = arguments
        self._counters = channel.messaging.counters
        settings = self._catalog.settings(self.queue_id)
        self._cancels_on_failover = arguments.get("x-cancel-on-ha-failover") is True
        timeout_ms = arguments.get("x-consumer-timeout", settings.consumer_timeout_ms)
        self._overdue = AckTimeout(timeout_ms, self.end) if timeout_ms and sink else None
        self.held = Ranges()  # Handed to the client, unsettled, and still its own.
        self._has_lost_any = False  # Whether the client was handed any that were taken back.
        self.incarnation = 0  # The queue's, at the last delivery.
        self._attachment = Attachment.ATTACHING
        self._is_flowing = False  # Whether the listener is ready for deliveries.
        self.error: BrokerError | None = None
        self._buffer: deque[Delivery] = deque()
        self._buffered_bytes = self._written_bytes = 0
        self._pulled: deque[Fetched | None] = deque()
        self._pulls = 0
        self._has_pulled = False  # Since the idle timer was last set.
        self._idle_timer: asyncio.TimerHandle | None = None
        self._ended_in: int | None = None  # The incarnation in which its going ended the queue.

    @property
    def options(self) -> ConsumerOptions:
        limits = (
            self._own_options.prefetch,
            0 if self._own_options.auto_ack else self._channel.shared_prefetch,
        )
        return self._own_options._replace(prefetch=min(filter(None, limits), default=0))

    @property
    def attached(self) -> bool:
        """Whether a leader has ever accepted it."""
        return self._attachment is not Attachment.ATTACHING

    @property
    def is_cancelled(self) -> bool:
        return self._attachment in (Attachment.DETACHING, Attachment.DETACHED)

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

    def receive(self, message: wire.FromLeader) -> None:
        match message:
            case wire.Deliver():
                deliveries = [Delivery(*each) for each in message.deliveries]
                self._on_deliveries(deliveries, message.size_bytes, message.ready_count)
                return
            case wire.Detached():
                self._attachment = Attachment.DETACHED
                self._ended_in = self._forwarder.incarnation if message.queue_has_ended else None
            case wire.Attached(failure=(code, text)):
                self.end(error_from(code, text))
            case wire.Attached():
                if self._attachment is Attachment.ATTACHING:
                    self._attachment = Attachment.ATTACHED
                self._lose(Ranges(message.lost))
                self._use_room()
        self._channel.progress.notify()

    def _on_deliveries(self, deliveries: list[Delivery], size_bytes: int, remaining: int) -> None:
        self.incarnation = self._forwarder.incarnation
        if self._sink is None and self.is_cancelled:  # Its get has timed out.
            self._buffer += deliveries
            self._release_buffer()
        elif self._sink is None:
            # A GET that was repeated over a new link may be answered twice.
            if deliveries or self._pulls:
                self._pulled.append(Fetched(self, deliveries[0], remaining) if deliveries else None)
            self._pulls = max(0, self._pulls - 1)
            for delivery in deliveries:
                self._hold(delivery)
            self._forwarder.send(wire.Credit(self._own_options.id, size_bytes, 0, 0))
            self._channel.progress.notify()
        else:
            self._buffer += deliveries
            self._buffered_bytes += size_bytes
            self.drain()

    def before_claim(self, failed_over: bool) -> None:
        """The leader is new, or the link to it is. It knows only what is claimed now."""
        self._buffered_bytes = self._written_bytes = 0
        if not self._own_options.auto_ack:
            self._buffer.clear()
        catalog, queue_id = self._catalog, self.queue_id
        keeps = queue_id in catalog.queues and catalog.settings(queue_id).keeps_deliveries
        if failed_over and self.attached and not keeps:
            self._lose(self.held.copy())
            if self._cancels_on_failover:
                self.end(Unavailable(f"{self._forwarder.label} failed over"))

    def after_claim(self) -> None:
        if self._attachment is Attachment.DETACHING:
            self._forwarder.send(wire.Detach(self._own_options.id))
        for _ in range(self._pulls):
            self._forwarder.send(wire.Get(self._own_options.id))
        self._use_room()

    def _use_room(self) -> None:
        """Under a shared prefetch, the room that it has made is for the whole channel."""
        (self._channel if self._channel.shared_prefetch else self).drain()

    def _lose(self, numbers: Ranges) -> None:
        self.held -= numbers
        self._has_lost_any |= bool(numbers)

    def on_repaired(self) -> None:
        """It goes on only if its client cannot settle a number from before the repair."""
        if self.held or self._has_lost_any:
            self.end(Unavailable(f"{self._forwarder.label} was repaired"))

    # To the client.

    def start(self) -> None:
        self._is_flowing = True
        if self.error and self._sink:
            self._sink.on_cancelled(self, self.error)
        self.drain()

    def drain(self, everything: bool = False) -> None:
        if self._forwarder.lead is None and not self._own_options.auto_ack:
            return  # The leader may be giving what is buffered here to others.
        while self._buffer and self._is_flowing and self._sink:
            room = self._channel.room(counted=True)
            if room <= 0 and not everything:
                return
            first, messages, redelivered = delivery = self._buffer.popleft()
            # As in RabbitMQ, auto-ack waits for room in a shared prefetch, but uses none up.
            if room < len(messages) and not self._own_options.auto_ack and not everything:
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
        counters, count = self._counters, len(delivery.messages)
        counters.deliver_get += count
        self._channel.traffic.add(DELIVER_GET, count)
        if delivery.redelivered:
            counters.redeliver += count
            self._channel.traffic.add(REDELIVER, count)
        if self._own_options.auto_ack:
            if self._sink is None:
                counters.get_no_ack += count
            else:
                counters.deliver_no_ack += count
            return
        if self._sink is None:
            counters.get += count
        else:
            counters.deliver += count
        start = delivery.first
        stop = start + count
        self.held.add(start, stop)
        if self._overdue:
            self._overdue.watch(start, stop)

    def send_credit(self, released: int = 0) -> None:
        options = self.options
        written_bytes = self._written_bytes
        self._written_bytes = 0
        self._forwarder.send(wire.Credit(options.id, written_bytes, released, options.prefetch))

    # From the client.

    async def pull(self) -> Fetched | None:
        self._has_pulled = True
        if self._idle_timer is None:
            self._close_when_idle()
        if not self._pulled:
            self._pulls += 1
            self._forwarder.send(wire.Get(self._own_options.id))
        try:
            await self._channel.wait(lambda: self._pulled or self.error, self.queue_id)
        except Unavailable:
            if not self._pulled:
                self._stop_pulling()
                raise
        if self._pulled:
            fetched = self._pulled.popleft()
            self._counters.get_empty += fetched is None
            return fetched
        raise self.error or BrokerError()

    def _close_when_idle(self) -> None:
        """It stays attached for the next get, but its queue cannot sleep until it goes."""
        if self._has_pulled or self.held or self._pulls or any(self._pulled):
            self._has_pulled = False
            wait_s = self._channel.messaging.config.dormant_after_s / 2
            self._idle_timer = asyncio.get_running_loop().call_later(wait_s, self._close_when_idle)
        else:
            self.close()

    def _stop_pulling(self) -> None:
        """Or the answer would come later, to nobody. What earlier gets took stays the client's."""
        self._pulls = 0
        self._attachment = Attachment.DETACHED
        if self.held:
            self._forwarder.send(wire.Detach(self._own_options.id))
        else:
            self.close()

    def settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        if self._own_options.auto_ack:
            self.send_credit(released=len(numbers))
            return
        if how is Settlement.ACK:
            self._counters.ack += (count := len(numbers))
            self._channel.traffic.add(ACK, count)
            self._ack(numbers)
        elif own := numbers & self.held:
            self._send_settle(own, how, delay_ms)
        self.held -= numbers
        if self._overdue:
            self._overdue.forget(numbers)
        if self._attachment is Attachment.DETACHED and not self.held:
            self.close()
        if self._channel.shared_prefetch:
            self._channel.drain()

    def _ack(self, numbers: Ranges) -> None:
        if self._own_options.id in self._forwarder.subscriptions:
            forwarder = self._forwarder
            serial = forwarder.ack(self._own_options.id, numbers)
        else:  # Its queue may have slept since it ended, and have another forwarder.
            forwarder = self._channel.messaging.forwarders.to(self.queue_id)
            serial = forwarder.ack_late(self.incarnation, numbers)
        self._channel.note_settle(forwarder, serial)

    def _send_settle(self, numbers: Ranges, how: Settlement, delay_ms: int | None = None) -> None:
        serial = self._forwarder.settle(Nack(self._own_options.id, how, numbers.copy(), delay_ms))
        self._channel.note_settle(self._forwarder, serial)

    def set_prefetch(self, count: int) -> None:
        self._own_options = self._own_options._replace(prefetch=count)
        self.send_credit()

    async def cancel(self) -> None:
        if self.is_cancelled or self.error:
            return
        self._attachment = Attachment.DETACHING
        self._own_options = self._own_options._replace(subscribed=False)
        self._forwarder.send(wire.Detach(self._own_options.id))
        # With no leader there is nobody to tell: the next one hears of it in the claim.
        timeout_s = (
            self._channel.messaging.config.operation_timeout_s if self._forwarder.lead else 0
        )
        await self._channel.progress.until(
            lambda: self._attachment is Attachment.DETACHED or self.error, timeout_s
        )
        self._attachment = Attachment.DETACHED
        if self._own_options.auto_ack:
            self.drain(everything=True)
        self._is_flowing = False
        self._release_buffer()
        if not self.held:
            self.close()
        if self._ended_in is not None:  # So that the client finds it gone.
            with suppress(Unavailable):  # Its leader goes on trying.
                delete = commands.DeleteQueue(self.queue_id, ended_in=self._ended_in)
                await self._channel.messaging.metadata.change_catalog(delete)

    def _release_buffer(self) -> None:
        unseen = Ranges()
        for first, messages, _ in self._buffer:
            unseen.add(first, first + len(messages))
        self._buffer.clear()
        if unseen:
            self._send_settle(unseen, Settlement.RELEASE)

    # Ending.

    def end(self, error: BrokerError) -> None:
        """The broker ends it."""
        notify = self._is_flowing and not self.is_cancelled and not self.error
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
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._forwarder.subscriptions.pop(self._own_options.id, None):
            held = self.held
            self.held = Ranges()
            if held and counts:
                self._send_settle(held, Settlement.REQUEUE)
            self._forwarder.send(wire.Close(self._own_options.id))
        self._channel.progress.notify()
