"""A client's ordered stream of publishes and its consumers, whatever the protocol."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import checked_table, describe, quoted
from broker.forwarding.forwarder import Forwarder
from broker.protocol.errors import BrokerError, PreconditionFailed, ResourceLocked, Unavailable
from broker.protocol.message import REPLY_TO, Message
from broker.queues.wire import ConsumerOptions
from broker.ranges import Ranges
from broker.sessions.messaging import Messaging
from broker.sessions.publisher import ChannelEvents, Publisher
from broker.sessions.replies import ReplySubscription
from broker.sessions.session import Session
from broker.sessions.subscription import (
    ConsumerEvents,
    Fetched,
    QueueSubscription,
    Subscription,
)
from broker.sessions.traffic import ChannelTraffic
from broker.tasks import Signal

_UNLIMITED = 1 << 30


class Channel:
    """What a listener publishes and consumes through. A session may have many."""

    def __init__(
        self,
        messaging: Messaging,
        session: Session,
        events: ChannelEvents,
        *,
        producer: bytes | None = None,
        epoch: int = 0,
        resent_below: int = 0,
    ) -> None:
        """A native client gives its own producer id, how often it has reconnected, and the number
        below which it may have sent messages before."""
        self.messaging = messaging
        self.session = session
        self._catalog = messaging.metadata.catalog
        self._lease = messaging.metadata.lease
        self._forwarders = messaging.forwarders
        if not self.messaging.gate.in_service:
            raise Unavailable("this node is out of service")
        self.progress = Signal()
        self.subscriptions: dict[QueueSubscription, None] = {}
        self.shared_prefetch = 0
        self.properties_bytes_max = 0  # For a protocol that limits a delivery's properties.
        self.traffic = ChannelTraffic(session.traffic, messaging.meters)
        self._publisher = Publisher(
            messaging,
            session,
            events,
            self.traffic,
            self.progress.notify,
            producer,
            epoch,
            resent_below,
        )
        self._epoch = epoch
        self._replies: ReplySubscription | None = None
        self._getters: dict[tuple[int, bool], QueueSubscription] = {}
        self._settles: dict[Forwarder, int] = {}  # The serial of its latest for each queue.
        self._settles_pruned_at = 0
        # For queues that the catalog may yet learn of, by incarnation.
        self._early_acks: dict[int, dict[int, Ranges]] = {}
        self._paused = self._closed = False
        # For listings. A protocol that numbers its channels puts its own number here.
        self.number = len(session.channels) + 1
        self.has_published = False
        session.channels[self] = None
        messaging.counters.channels_opened += 1

    # Publishing.

    def publish(
        self,
        first: int,
        messages: list[Message],
        *,
        mandatory: bool = False,
        lowest_unresolved: int | None = None,
    ) -> None:
        """Numbers rise from call to call. It never raises, and events may fire from inside it."""
        if lowest_unresolved is not None and self._publisher.source:
            self._publisher.source.lowest_unresolved = lowest_unresolved
        self.has_published = True
        self._publisher.publish(first, messages, mandatory)

    @property
    def unresolved_bytes(self) -> int:
        return self._publisher.sender.unresolved_bytes + self._publisher.held_bytes

    async def flush(self, queue_id: int | None = None) -> None:
        """Wait until earlier publishes are resolved, and earlier settles committed, in that queue
        or in all. Raises Unavailable if they cannot be."""
        if queue_id is not None and queue_id in self._early_acks:
            await self._lease.acquire()
            self._send_early_acks(queue_id)
        earlier = list(self._settles.items())
        await self._flush_publishes()
        for forwarder, serial in earlier:
            if queue_id in (None, forwarder.queue_id):
                committed = partial(forwarder.has_settled, serial)
                await self.wait(committed, forwarder.queue_id, forwarder.settled)

    async def catch_up(self) -> None:
        """Wait until running queues show what this channel did. One that is down is passed over."""
        await self._flush_publishes()
        self._prune_settles()
        for forwarder in list(self._settles):
            if forwarder.lead:
                with suppress(Unavailable):
                    await self.flush(forwarder.queue_id)

    async def _flush_publishes(self) -> None:
        unresolved = self._publisher.unresolved
        last = unresolved.last if unresolved else 0
        await self.progress.until(lambda: not unresolved or unresolved.first > last or self._closed)

    async def wait(
        self, condition: Callable[[], object], queue_id: int, signal: Signal | None = None
    ) -> None:
        """For an answer from that queue's leader. Raises Unavailable, with the likely cause."""
        timeout_s = self.messaging.config.operation_timeout_s
        if not await (signal or self.progress).until(condition, timeout_s):
            raise self._forwarders.why_unanswered(queue_id)

    # Consuming.

    async def _readable(self, name: str) -> QueueDefinition:
        await self._lease.acquire()
        self._require_open()
        self.session.require("read", "queue", name)
        queue = self.session.find_queue(name)
        self._send_early_acks(queue.id)  # Or their messages would be delivered here again.
        return queue

    def _require_open(self) -> None:
        """Nothing would end a consumer that began after the close."""
        if self._closed:
            raise Unavailable("the channel is closed")

    async def consume(
        self,
        queue: str,
        sink: ConsumerEvents,
        *,
        tag: str,
        prefetch: int = 0,
        auto_ack: bool = False,
        exclusive: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> Subscription:
        if queue == REPLY_TO:
            return self._consume_replies(sink, tag, auto_ack)
        arguments = _checked_arguments(arguments or {})
        forwarder = self._forwarders.to((await self._readable(queue)).id)
        priority = arguments.get("x-priority", 0)
        serial = self._forwarders.next_serial()
        bytes_max = self.properties_bytes_max
        options = ConsumerOptions(serial, True, prefetch, auto_ack, exclusive, priority, bytes_max)
        subscription = QueueSubscription(self, forwarder, sink, tag, options, arguments)
        await subscription.attach()
        return subscription

    async def get(self, queue: str, *, auto_ack: bool) -> Fetched | None:
        await self._flush_publishes()  # Its settles reach that queue ahead of it anyway.
        definition = await self._readable(queue)
        if self._catalog.settings(definition.id).refuses_get:
            label = describe("queue", definition.name, definition.vhost)
            raise ResourceLocked(f"cannot get from {label}: it has a single active consumer")
        self._getters = {
            key: getter
            for key, getter in self._getters.items()
            if getter in self.subscriptions and not getter.is_cancelled
        }
        if (getter := self._getters.get((definition.id, auto_ack))) is None:
            serial = self._forwarders.next_serial()
            bytes_max = self.properties_bytes_max
            options = ConsumerOptions(serial, False, 0, auto_ack, False, 0, bytes_max)
            getter = QueueSubscription(
                self, self._forwarders.to(definition.id), None, "", options, {}
            )
            await getter.attach()
            self._getters[definition.id, auto_ack] = getter
        return await getter.pull()

    def acknowledge(self, queue_id: int, incarnation: int, numbers: Ranges) -> None:
        """Acks for deliveries that came over an earlier connection."""
        queue = self._catalog.queues.get(queue_id)
        if queue is None and self._lease.unready_reason():
            early = self._early_acks.setdefault(queue_id, {}).setdefault(incarnation, Ranges())
            early |= numbers
        elif queue and queue.vhost == self.session.vhost:
            self.session.require("read", "queue", self.session.find_queue(queue.name).name)
            forwarder = self._forwarders.to(queue_id)
            self.note_settle(forwarder, forwarder.ack_late(incarnation, numbers))

    def _send_early_acks(self, queue_id: int) -> None:
        for incarnation, numbers in self._early_acks.pop(queue_id, {}).items():
            self.acknowledge(queue_id, incarnation, numbers)

    def note_settle(self, forwarder: Forwarder, serial: int) -> None:
        """Have `flush` wait for it."""
        if serial:
            self._settles[forwarder] = serial
            if len(self._settles) > 2 * self._settles_pruned_at + 64:
                self._prune_settles()

    def _prune_settles(self) -> None:
        self._settles = {f: last for f, last in self._settles.items() if not f.has_settled(last)}
        self._settles_pruned_at = len(self._settles)

    def _consume_replies(self, sink: ConsumerEvents, tag: str, auto_ack: bool) -> Subscription:
        self._require_open()
        if not auto_ack:
            raise PreconditionFailed("reply consumer cannot acknowledge")
        if self._replies:
            raise PreconditionFailed("reply consumer already set")
        subscription = self._replies = ReplySubscription(self, sink, tag, self._epoch)
        self._publisher.router.reply_address = subscription.address
        return subscription

    def stop_replies(self) -> None:
        if self._replies:
            self._replies.close()
        self._replies = self._publisher.router.reply_address = None

    # Flow of deliveries.

    def room(self, counted: bool) -> int:
        """How many more may go to the client now. `counted` ones share the channel's prefetch."""
        if self._paused:
            return 0
        if not counted or not self.shared_prefetch:
            return _UNLIMITED
        return self.shared_prefetch - sum(len(s.held) for s in self.subscriptions if s.pushes)

    def drain(self) -> None:
        if self._replies:
            self._replies.drain()
        for subscription in list(self.subscriptions):
            subscription.drain()

    def set_shared_prefetch(self, count: int) -> None:
        self.shared_prefetch = count
        for subscription in self.subscriptions:
            subscription.send_credit()
        self.drain()

    def pause_deliveries(self) -> None:
        self._paused = True

    def resume_deliveries(self) -> None:
        self._paused = False
        self.drain()

    async def finish(self) -> None:
        """Close, and wait until the client would find the effects: its publishes stored, what it
        held requeued, and the auto-delete queues that only it used gone. Never raises."""
        with suppress(BrokerError):
            await self.flush()
            for subscription in list(self.subscriptions):
                queue = self._catalog.queues.get(subscription.queue_id)
                if subscription.pushes and queue and queue.auto_delete:
                    await subscription.cancel()
            self.close()
            await self.flush()
        self.close()

    def close(self, *, clean: bool = True, counts: bool = True) -> None:
        """Requeues what is unacked, using a delivery attempt if it `counts`. Publishes already
        taken still go on, unless a native client left uncleanly: it sends them again itself."""
        if self._closed:
            return
        self._closed = True
        del self.session.channels[self]
        self.messaging.counters.channels_closed += 1
        self.stop_replies()
        for subscription in list(self.subscriptions):
            subscription.error = Unavailable("the channel is closed")
            subscription.close(counts=counts and self.messaging.gate.in_service)
        self._publisher.close(clean)


def _checked_arguments(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = checked_table(arguments)
    for key, lowest in ("x-priority", -(1 << 31)), ("x-consumer-timeout", 1):
        if key in arguments and not (
            type(arguments[key]) is int and lowest <= arguments[key] < 1 << 53
        ):
            raise PreconditionFailed(f"invalid arg '{key}' for consumer: {quoted(arguments[key])}")
    return arguments
