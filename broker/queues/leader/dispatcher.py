"""Hands ready messages to consumers, a run at a time."""

from array import array
from collections.abc import Callable, Sequence
from operator import itemgetter

from broker.protocol.errors import BrokerError, PropertiesTooLarge
from broker.protocol.message import Delivery, Message
from broker.queues import wire
from broker.queues.envelopes import fitted, with_delivery_count, without_bcc
from broker.queues.leader.consumers import Consumer, Consumers
from broker.queues.leader.host import QueueHost
from broker.queues.leader.read_barrier import ReadBarrier
from broker.queues.leader.reader import BodyReader
from broker.queues.leader.waiting import Waiting
from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges

HORIZON_MIN = 16
RUNS_PER_SLICE = 1024
_properties = itemgetter(1)


class Shipment:
    """What one pass has for one consumer."""

    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []
        self.numbers = Ranges()
        self.size_bytes = 0
        self.error: BrokerError | None = None  # What ends the consumer, after these.


class Pull:
    """A get that has yet to be answered."""

    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.awaited: Ranges | None = None  # The removals that come first, once they are known.


class Dispatcher:
    """A message goes to an acking consumer only once the log says that it may have been seen, so
    that the next leader knows to flag it. That horizon is kept a little ahead of dispatch."""

    def __init__(
        self,
        host: QueueHost,
        state: QueueState,
        waiting: Waiting,
        leaving: Ranges,
        consumers: Consumers,
        wake: Callable[[], None],
    ) -> None:
        self._host = host
        self._state = state
        self._consumers = consumers
        self._wake = wake
        self._waiting = waiting
        self._leaving = leaving
        self._ready = waiting.ready
        self._reader = BodyReader(host, state.live, wake)
        self.barrier = ReadBarrier(host, wake)
        self.redelivered = state.seen.copy()
        self.pulling: list[Pull] = []
        self.settling = Ranges()  # Taken for auto-ack consumers, and waiting for the commit.
        self.delivered_count = 0
        self._horizon_pending = False
        self._is_withdrawing = False

    @property
    def horizon(self) -> int:
        """How many of the next messages to mark as seen."""
        if self._consumers.subscribed:
            return 2 * self._consumers.appetite + HORIZON_MIN
        return HORIZON_MIN if self.pulling else 0

    def dispatch(self) -> bool:
        """Returns False if a consumer has room, and is waiting for the disk or the horizon."""
        finished = (not self.pulling or self._serve_pulls()) and self._serve_subscribers()
        if self._ready.count:
            self._extend_horizon()
        wanted = self._waiting.lowest_due if self._consumers.by_key else None
        if wanted is None:
            self._reader.release()
        self._host.keep_cached_from(wanted)
        return finished

    def forget_pulls(self, is_theirs: Callable[[Consumer], bool]) -> None:
        self.pulling = [pull for pull in self.pulling if not is_theirs(pull.consumer)]

    def _serve_pulls(self) -> bool:
        at = 0
        while at < len(self.pulling):
            if self._awaits_removals(self.pulling[at]):
                at += 1
                continue
            consumer = self.pulling[at].consumer
            shipment = Shipment()
            if self._consumers.by_key.get(consumer.key) is consumer:
                if self._ready.count and not self._take(consumer, 1, shipment):
                    return False
                self._ship(consumer, shipment)
            del self.pulling[at]
        return True

    def _awaits_removals(self, pull: Pull) -> bool:
        """Its client may just have settled the first message of a key, and must find the second.
        Removals that begin later do not count, or busy consumers could hold it up for ever."""
        if pull.awaited is None:
            has_successors = self._waiting.keys.behind
            pull.awaited = self._leaving & self._state.keyed if has_successors else Ranges()
        return bool(pull.awaited & self._state.queued)

    def _serve_subscribers(self) -> bool:
        shipments: dict[Consumer, Shipment] = {}
        finished, runs = True, 0
        while finished and self._ready.count and (able := self._consumers.with_room()):
            # Shares shrink with the backlog, down to one each, so a short queue is dealt evenly.
            waiting = self._ready.count
            share = waiting if len(able) == 1 else max(1, waiting // (4 * len(able)))
            for consumer in able:
                if not self._ready.count:
                    break
                shipment = shipments.get(consumer) or Shipment()
                if not self._take(consumer, min(share, consumer.room), shipment):
                    finished = False
                    break
                shipments[consumer] = shipment
                self._consumers.note_served(consumer)
            runs += len(able)
            if finished and runs > RUNS_PER_SLICE:  # Otherwise what it waits for will wake it.
                finished = False
                self._host.later(0, self._wake)
        for consumer, shipment in shipments.items():
            self._ship(consumer, shipment)
        return finished

    def _take(self, consumer: Consumer, count: int, shipment: Shipment) -> bool:
        """Move one run of like messages from the front to the consumer, if it is at hand."""
        state = self._state
        lane = self._ready.front
        settings = self._host.settings
        first = lane.bounds[0]
        stop = min(lane.bounds[1], first + count)
        redelivered = False
        if self.redelivered.bounds:
            stop = self.redelivered.next_bound(first, stop)
            redelivered = first in self.redelivered
        if not consumer.options.auto_ack:
            is_logged = first in state.seen and consumer.node in state.audience.nodes
            if not is_logged or self._is_withdrawing or not self.barrier.confirm():
                return False
            stop = state.seen.next_bound(first, stop)
        if state.blind.bounds:
            stop = state.blind.next_bound(first, stop)
        attempts = 0
        for used, group in state.attempts.items():
            stop = group.next_bound(first, stop)
            if first in group:
                attempts = used
        if attempts and attempts == settings.delivery_limit:
            stop = first + 1
            consumer.suspect = first
        messages = self._reader.take(lane, stop - first)
        if not messages:
            return False
        messages = messages[: max(1, consumer.window_bytes // self._reader.bytes_each)]
        if redelivered and settings.shows_delivery_count:
            messages = with_delivery_count(messages, attempts)
        if state.blind.bounds and first in state.blind:
            messages = without_bcc(messages)
        try:
            messages = _fitting(messages, consumer.options.properties_bytes_max)
        except PropertiesTooLarge as error:
            consumer.is_halted = True
            shipment.error = error
            return True
        run = Ranges((first, first + len(messages)))
        self._ready.remove(run)
        if consumer.options.auto_ack:
            consumer.unreleased += len(messages) if consumer.prefetch else 0
            shipment.numbers |= run
        else:
            consumer.held |= run
        size_bytes = len(messages) * self._reader.bytes_each
        consumer.window_bytes -= size_bytes
        shipment.size_bytes += size_bytes
        shipment.deliveries.append(Delivery(first, messages, redelivered))
        self.delivered_count += len(messages)
        return True

    def _ship(self, consumer: Consumer, shipment: Shipment) -> None:
        def send() -> None:
            fields = shipment.size_bytes, self._waiting.due_count, shipment.deliveries
            self._host.send(consumer.node, wire.Deliver(consumer.options.id, *fields))

        def on_settled(_: object) -> None:
            self.redelivered -= shipment.numbers
            self.settling -= shipment.numbers
            send()
            if keys:
                self._waiting.keys.on_gone(keys)
                self._wake()

        if shipment.numbers.bounds:  # Auto-ack: gone for good before it leaves, so at most once.
            keys = self.prepare_successors(shipment.numbers)
            self.settling |= shipment.numbers
            sync = self._state.outlives_restart(shipment.numbers)
            self._host.propose(commands.Remove(shipment.numbers.bounds), on_settled, sync=sync)
        elif shipment.deliveries or not shipment.error:
            send()
        if error := shipment.error:
            ended = wire.Attached(consumer.options.id, (error.code, str(error)), ())
            self._host.propose(commands.NO_OP, lambda _: self._host.send(consumer.node, ended))

    def prepare_successors(self, leaving: Ranges) -> "array[int] | None":
        """Returns the keys of messages whose removal is about to be logged. The horizon takes in
        what follows them now, so that a key moves on with each commit and not with every other.
        With plenty ready there is no hurry, and a failover would flag them all."""
        if not self._state.keyed.bounds:
            return None
        keys = self._waiting.keys.of(leaving)
        room = max(0, self.horizon - self._ready.count)
        if unseen := self._waiting.keys.seconds(keys[:room]) - self._state.seen:
            self._host.propose(commands.Seen(unseen.bounds))
        return keys

    def withdraw_horizon(self) -> bool:
        """For a queue with no consumer. Returns whether only what was delivered counts as seen."""
        if self._is_withdrawing or not (undelivered := self._state.seen - self.redelivered):
            return not self._is_withdrawing

        def done(_: object) -> None:
            self._is_withdrawing = False
            self._wake()

        self._is_withdrawing = True
        self._host.propose(commands.Unseen(undelivered.bounds), done)
        return False

    def _extend_horizon(self) -> None:
        if self._horizon_pending:
            return
        horizon, seen = self.horizon, self._state.seen
        if not horizon or not self._ready.head(horizon // 2) - seen:
            return

        def done(_: object) -> None:
            self._horizon_pending = False
            self._wake()

        self._horizon_pending = True
        unseen = self._ready.head(horizon) - seen
        sync = self._state.outlives_restart(unseen)
        self._host.propose(commands.Seen(unseen.bounds), done, sync=sync)


def _fitting(messages: Sequence[Message], properties_bytes_max: int) -> Sequence[Message]:
    """The first of these, or more, as a consumer with that limit can take them."""
    sizes = map(len, map(_properties, messages))
    if not properties_bytes_max or max(sizes) <= properties_bytes_max:
        return messages
    return [fitted(messages[0], properties_bytes_max)]
