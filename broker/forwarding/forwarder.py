"""This node's way to one queue's leader, wherever that is now.

Publishes, consumers and settles all pass through here, and are held here until answered. So a
change of leader is only a pause: the new one is told everything again.
"""

import asyncio
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple, Protocol, cast

from broker.catalog.definitions import QueueDefinition
from broker.forwarding.batch import Batch, Packed, Run, Verdict
from broker.forwarding.chain import Chain, Source
from broker.metadata.metadata import Metadata
from broker.peers import wire as link
from broker.peers.directory import Directory, Lead
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, NotFound, QueueDown
from broker.protocol.message import Message, Settlement
from broker.queues import wire
from broker.queues.marks import Mark
from broker.queues.replicated.producers import Epoch, node_as_producer
from broker.ranges import Ranges
from broker.records import flatten
from broker.replication.reign import incarnation_of
from broker.tasks import Signal, call_until_done
from broker.turn import Turn

# Sent and not yet answered, over all producers on this node.
WINDOW_BYTES = 8 << 20
WATCH_S = 0.25


class Nack(NamedTuple):
    consumer_id: int
    how: Settlement
    numbers: Ranges
    delay_ms: int | None = None  # For a requeue, in place of the queue's back-off.


class LateAck(NamedTuple):
    """For deliveries whose consumer has ended, and so may have missed a repair."""

    incarnation: int
    numbers: Ranges


Acks = dict[int, Ranges]  # By consumer id.
Settle = Nack | Acks | LateAck


class Subscriber(Protocol):
    """A consumer on this node, as its queue's forwarder sees it."""

    @property
    def options(self) -> wire.ConsumerOptions: ...

    @property
    def held(self) -> Ranges: ...

    @property
    def attached(self) -> bool: ...

    def receive(self, message: wire.FromLeader) -> None: ...

    def before_claim(self, failed_over: bool) -> None: ...

    def after_claim(self) -> None: ...

    def on_repaired(self) -> None: ...

    def end(self, error: BrokerError) -> None: ...


def ask_to_wake(links: Links, metadata: Metadata, queue: QueueDefinition) -> None:
    """For a queue with no leader. Its replicas may be dormant, or waiting their turn to elect."""
    for node in metadata.diagnosis.holders(queue):
        links.send(node, link.WAKE(queue.id))


class Forwarder:
    """Holds what this node has sent to one queue until the queue's leader has answered it."""

    def __init__(
        self,
        queue_id: int,
        *,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        turn: Turn,
        random: Random,
        next_serial: Callable[[], int],
        wall_ms: Callable[[], int],
        timeout_s: float,
        patience: Callable[[int], int],
    ) -> None:
        self.queue_id = queue_id
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._turn = turn
        self._random = random
        self._next_serial = next_serial
        self._wall_ms = wall_ms
        self._timeout_s = timeout_s
        self._catalog = metadata.catalog
        self.label = metadata.label(queue_id)
        self.lead: Lead | None = directory.lead(queue_id)
        self.subscriptions: dict[int, Subscriber] = {}
        self.is_deleted = False
        self.is_dropped = False  # Its queue fell asleep. The next use makes another forwarder.
        self._patience = patience
        self.settled = Signal()  # Notified as settles commit.
        self._in_flight_bytes = 0
        self._shared_chain: Chain | None = None
        self._chains: dict[tuple[bytes, int], Chain] = {}  # Those with batches.
        self._waiting: dict[Chain, None] = {}  # Those with batches to send, in turn.
        self._settles: dict[int, Settle] = {}  # Unanswered, by serial.
        self._open_acks = 0  # The serial of this turn's acks, until they are sent.
        self._claimed = self._watching = self._step_is_due = False
        self._claimed_reign = 0
        self._checks_unled = 0
        self._loop = asyncio.get_running_loop()
        self._answered_at = self._loop.time()

    def send(self, message: wire.ToLeader) -> None:
        if self._open_acks:  # They came first.
            self._send_acks()
        if lead := self.lead:
            self._links.send(lead.node, link.TO_LEADER(self.queue_id, lead.reign, flatten(message)))

    def _step_at_end_of_turn(self) -> None:
        self._step_is_due = True
        self._turn.step(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if self._open_acks:
            self._send_acks()
        if self.is_deleted:
            self.on_deleted()
        elif self._waiting:
            self._pump()
            self._watch()

    def retarget(self) -> None:
        lead = self._directory.lead(self.queue_id)
        if lead == self.lead:
            return
        self.lead = lead
        self._claimed = False
        self._open_acks = 0
        for serial, settle in list(self._settles.items()):
            if isinstance(settle, Nack) and self._needs_no_repeat(settle):
                del self._settles[serial]
        if lead and self._is_of_another_incarnation(lead):
            self._void_deliveries()
        self.settled.notify()
        if lead and (self.subscriptions or self._settles):
            self.claim()
        for chain in self._chains.values():
            self._restart(chain)
            self._waiting[chain] = None
        self._pump()
        self._watch()

    def drop_if_idle(self) -> bool:
        if not (self._chains or self.subscriptions or self._settles):
            self.is_dropped = True
            self.lead = None
        return self.is_dropped

    @property
    def incarnation(self) -> int:
        """That of the leader from which deliveries come."""
        return incarnation_of(self._claimed_reign)

    def _is_of_another_incarnation(self, lead: Lead) -> bool:
        return self._claimed_reign > 0 and self.incarnation != incarnation_of(lead.reign)

    def _void_deliveries(self) -> None:
        """After a repair, the number of an earlier delivery may come to mean another message."""
        self._settles = {
            serial: settle
            for serial, settle in self._settles.items()
            if isinstance(settle, LateAck)
        }
        for subscription in list(self.subscriptions.values()):
            subscription.on_repaired()

    def _needs_no_repeat(self, settle: Nack) -> bool:
        """A message that nobody claims returns anyway, though without waiting first."""
        if settle.how is not Settlement.REQUEUE:
            return settle.how is Settlement.RELEASE
        catalog = self._catalog
        backs_off = self.queue_id in catalog.queues and catalog.settings(self.queue_id).backoff_ms
        return not (settle.delay_ms or backs_off)

    def receive(self, message: wire.FromLeader) -> None:
        match message:
            case wire.Deliver() | wire.Attached() | wire.Detached():
                if subscription := self.subscriptions.get(message.consumer_id):
                    subscription.receive(message)
            case wire.Published(producer, epoch, last_number, refused, unknown):
                self._on_published(producer, epoch, last_number, refused, unknown)
            case wire.Settled(serial):
                self._settles.pop(serial, None)
                self.settled.notify()
            case wire.Resend(producer, epoch):
                self._on_resend(producer, epoch)
            case wire.Recall():
                self.claim()

    # Consuming.

    def claim(self) -> None:
        """Tell the leader of every consumer here, once for each connection to it."""
        if self._claimed or self.lead is None:
            return
        failed_over = self._claimed_reign not in (0, self.lead.reign)
        self._claimed_reign = self.lead.reign
        for subscription in list(self.subscriptions.values()):
            subscription.before_claim(failed_over)
        self._claimed = True
        self._open_acks = 0
        subscriptions = list(self.subscriptions.values())
        # Settles go first, so that what they settle is not handed out again meanwhile.
        for serial, settle in self._settles.items():
            if isinstance(settle, Nack) and settle.how is Settlement.REQUEUE:
                self.send(wire.Postpone(serial, settle.numbers.bounds, settle.delay_ms))
            else:
                self._send_settle(serial, settle)
        claims = [(each.options, each.held.bounds[:]) for each in subscriptions if each.attached]
        self.send(wire.Claim(claims))
        for subscription in subscriptions:
            if not subscription.attached:  # A newcomer has no prior claim.
                self.send(wire.Attach(subscription.options))
            subscription.after_claim()

    def attach(self, subscription: Subscriber) -> None:
        self.claim()
        self.subscriptions[subscription.options.id] = subscription
        self.send(wire.Attach(subscription.options))
        self._watch()

    def settle(self, settle: Nack) -> int:
        """Returns a serial for `has_settled`."""
        if self.is_deleted or (self.lead is None and self._needs_no_repeat(settle)):
            return 0
        self._settles[serial := self._next_serial()] = settle
        self._send_settle(serial, settle)
        return serial

    def ack(self, consumer_id: int, numbers: Ranges) -> int:
        """As `settle`. The acks of one turn travel, and are answered, as one."""
        if self.is_deleted:
            return 0
        if not self._open_acks:
            self._open_acks = self._next_serial()
            self._settles[self._open_acks] = {}
            if not self._step_is_due:
                self._step_at_end_of_turn()
        acks = cast(Acks, self._settles[self._open_acks])
        if consumer_id in acks:
            acks[consumer_id] |= numbers
        else:
            acks[consumer_id] = numbers.copy()
        return self._open_acks

    def ack_late(self, incarnation: int, numbers: Ranges) -> int:
        """As `settle`. It removes nothing unless the queue is still in that incarnation."""
        if self.is_deleted:
            return 0
        self._settles[serial := self._next_serial()] = settle = LateAck(incarnation, numbers.copy())
        self._send_settle(serial, settle)
        return serial

    def has_settled(self, serial: int) -> bool:
        """Whether that settle has committed, and all before it."""
        return next(iter(self._settles), serial + 1) > serial

    def _send_acks(self) -> None:
        serial = self._open_acks
        self._open_acks = 0
        self._send_settle(serial, self._settles[serial])

    def _send_settle(self, serial: int, settle: Settle) -> None:
        if isinstance(settle, dict):
            self.send(wire.Ack(serial, [(owner, own.bounds) for owner, own in settle.items()]))
        elif isinstance(settle, LateAck):
            stands = self.lead and incarnation_of(self.lead.reign) == settle.incarnation
            self.send(wire.Ack(serial, [(0, settle.numbers.bounds)] if stands else []))
        else:
            consumer_id, how, numbers, delay_ms = settle
            self.send(wire.Nack(serial, consumer_id, how, numbers.bounds, delay_ms))

    # Publishing.

    def new_chain(self, source: Source) -> Chain:
        return Chain(source, self._next_serial())

    def publish(
        self,
        chain: Chain | None,
        run: Run,
        messages: Sequence[Message],
        mark: Mark,
        packed: Packed | None = None,
    ) -> tuple[Chain, Batch]:
        """With no chain of their own, they go by the one that this node's publishers share."""
        now = self._loop.time()
        if chain is None:
            if self._shared_chain is None:
                source = Source(node_as_producer(self._random.randbytes(12)))
                self._shared_chain = Chain(source, self._next_serial(), shared=True)
            chain = self._shared_chain
        if (twin := self._chains.get(chain.key)) is not chain:
            if twin is not None:  # The old connection's unanswered bytes would fill the window.
                self.drop(twin, "another connection is publishing under the same client id")
            if chain.may_be_forgotten(now):
                self._restart(chain)
            self._chains[chain.key] = chain
        self.resume(chain)
        batch = chain.add(run, messages, mark, packed, now)
        batch.queued_wall_ms = batch.queued_wall_ms or self._wall_ms()
        return chain, batch

    def resume(self, chain: Chain) -> bool:
        """Have it send what it can at the end of the turn. Returns whether there is a leader."""
        self._waiting[chain] = None
        if not self._step_is_due:
            self._step_at_end_of_turn()
        return self.lead is not None

    def _restart(self, chain: Chain) -> None:
        self._in_flight_bytes -= chain.in_flight_bytes
        chain.restart(self._next_serial())

    def _pump(self) -> None:
        while self._waiting and self.lead and self._in_flight_bytes < WINDOW_BYTES:
            chain = next(iter(self._waiting))
            del self._waiting[chain]
            if chain.has_unsent and (outdated := chain.count_outdated(self._wall_ms())):
                self.drop(chain, "this node was suspended, or its clock has jumped", outdated)
            if chain.has_unsent:
                before = chain.in_flight_bytes
                self.send(chain.take_next(self._loop.time()))
                self._in_flight_bytes += chain.in_flight_bytes - before
                if chain.has_unsent:
                    self._waiting[chain] = None

    def _on_published(
        self,
        producer: bytes,
        epoch: Epoch,
        last_number: int,
        refused: Sequence[int],
        unknown: Sequence[int],
    ) -> None:
        chain = self._chains.get((producer, epoch[0]))
        if chain is None or chain.epoch != epoch or not (batch := chain.take_answered(last_number)):
            return
        self._answered_at = self._loop.time()
        self._in_flight_bytes -= len(batch.payload)
        if not chain:
            del self._chains[chain.key]
        if unknown:
            reason = f"{self.label} restarted, and may have delivered this transient message"
            batch.finish(Verdict(Ranges(refused), Ranges(unknown), reason))
        elif refused:
            batch.finish(Verdict(Ranges(refused), Ranges(), f"{self.label} refused it: it is full"))
        else:
            batch.finish()
        if self._waiting and not self._step_is_due:
            self._step_at_end_of_turn()

    def _on_resend(self, producer: bytes, epoch: Epoch) -> None:
        chain = self._chains.get((producer, epoch[0]))
        if chain is not None and chain.epoch == epoch:
            self._restart(chain)  # The watch sends it again, after a pause.
            self._waiting.pop(chain, None)
            # Like those not yet sent, it waits out the alarm.
            if self._metadata.reports.blocked_reason():
                self._answered_at = self._loop.time()

    def drop(self, chain: Chain, reason: str, count: int | None = None) -> None:
        """Give up a chain's oldest batches, or all of them."""
        self._restart(chain)
        chain.give_up(count, reason, self.is_deleted)
        if not chain and self._chains.get(chain.key) is chain:
            self._waiting.pop(chain, None)
            del self._chains[chain.key]

    # Giving up.

    def _watch(self) -> None:
        if not self._watching and (self._chains or (self.subscriptions and not self.lead)):
            self._watching = True
            call_until_done(WATCH_S if self.lead else 0.01, self._check)

    def _check(self) -> None:
        queue = self._catalog.queues.get(self.queue_id)
        trouble = (
            self._metadata.diagnosis.why_leaderless(queue) if queue and not self.lead else None
        )
        if isinstance(trouble, QueueDown):
            self._end_all(trouble)
        elif queue and trouble and (self._chains or self._has_waited_enough()):
            ask_to_wake(self._links, self._metadata, queue)
        self._checks_unled = self._checks_unled + 1 if trouble else 0
        timeout_s = self._timeout_s
        now = self._loop.time()
        for chain in list(self._chains.values()):
            if overdue := chain.count_overdue(now, self._answered_at, timeout_s):
                silence = f"{self.label} confirmed nothing for {timeout_s:g} s"
                self.drop(chain, str(trouble or silence), overdue)
            if chain.has_unsent:
                self._waiting[chain] = None
        self._pump()
        self._watching = bool(self._chains or (self.subscriptions and not self.lead))
        if self._watching:
            call_until_done(WATCH_S, self._check)

    def _has_waited_enough(self) -> bool:
        return self._checks_unled >= self._patience(self.queue_id)

    def _end_all(self, error: BrokerError) -> None:
        for chain in list(self._chains.values()):
            self.drop(chain, str(error))
        for subscription in list(self.subscriptions.values()):
            subscription.end(error)

    def on_deleted(self) -> None:
        self.is_deleted = True
        self.lead = None
        self._open_acks = 0
        self._end_all(NotFound(f"no {self.label}: it was deleted"))
        self._settles.clear()
        self.settled.notify()
