"""A queue as its leader serves it for one term: what other nodes ask of it, and who is attached."""

from collections.abc import Callable
from functools import partial

from broker.protocol.errors import BrokerError, NotFound, Unavailable
from broker.protocol.message import Settlement
from broker.queues import wire
from broker.queues.leader.attendance import Attendance
from broker.queues.leader.backlog import Backlog
from broker.queues.leader.consumers import Consumer, Consumers
from broker.queues.leader.dispatcher import Pull
from broker.queues.leader.host import QueueHost
from broker.queues.leader.intake import Intake
from broker.queues.leader.lifetime import Lifetime
from broker.queues.replicated import commands
from broker.queues.replicated.state import Audience, QueueState
from broker.queues.wire import ConsumerOptions
from broker.ranges import Ranges


class QueueLeader:
    """Takes each node's requests, and hands them to the part of the queue that they concern."""

    def __init__(self, host: QueueHost, state: QueueState, label: str, auto_delete: bool) -> None:
        self._host = host
        self._state = state
        self._label = label
        self._auto_delete = auto_delete
        settings = host.settings
        self.consumers = Consumers(label, settings.single_active_consumer, state.audience.active)
        self.backlog = Backlog(host, state, self.consumers)
        self.intake = Intake(host, state, self.backlog)
        self.lifetime = Lifetime(
            host, state, self.backlog, self.intake, label, self._on_consumers_changed
        )
        self.acked_count = 0
        self._step_is_due = False
        self._review_is_due = False
        self._logged = state.audience
        self._had_consumers = state.audience.has_subscribed
        self.attendance = Attendance(
            host, state.audience, self._forget_node, self._on_consumers_changed
        )
        # What has to wait for claims. `_thaw` takes these in this order.
        self._early_rejects: list[tuple[str, wire.Nack]] = []
        self._repeated_requeues: list[tuple[str, wire.Postpone]] = []
        self._deferred: dict[str, list[wire.ToLeader]] = {}  # Each node's, from an attach on.

    def start(self) -> None:
        if not all(map(self._host.reachable, self._state.audience.nodes)):
            self.backlog.dispatcher.barrier.doubt()
        self.attendance.start()
        if self._state.has_tombstone:
            self._host.on_tombstone()
        self._on_consumers_changed()

    def on_settings_changed(self) -> None:
        self.backlog.expiry.rescan()
        self.lifetime.note_use()
        self.backlog.advance()

    def receive(self, node: str, message: wire.ToLeader) -> None:
        """Publishes, acks and credit are only recorded here. `_step` acts on a turn's worth."""
        if not self._step_is_due:
            self._step_is_due = True
            self._host.at_end_of_turn(self._step)
        match message:
            case wire.Publish():
                # After a tombstone its sender waits, and sees the queue go.
                if not self._state.has_tombstone:
                    self.intake.offer(node, message)
            case wire.Ack() if node not in self._deferred:
                self._ack(node, message)
            case wire.Forget(producer):
                self.intake.forget(producer)
            case wire.Claim() if self._was_evicted(node, message):
                self._deferred[node] = [message]  # It may have only what no rightful holder claims.
            case wire.Claim():
                self._claim(node, message)
            case _ if self._must_wait(node, message):
                self._deferred.setdefault(node, []).append(message)
            case wire.Attach(options):
                self._attach(node, ConsumerOptions(*options), Ranges())
                self._on_one_consumer_changed()
            case wire.Nack(how=Settlement.REJECT) if self.attendance.is_recovering:
                # It may be an evicted holder's, ahead of the claim of the consumer that has it now.
                self._early_rejects.append((node, message))
            case wire.Nack():
                self._settle(node, message)
            case wire.Postpone():
                self._repeated_requeues.append((node, message))
            case wire.Credit() | wire.Get() | wire.Close() | wire.Detach():
                if consumer := self.consumers.by_key.get((node, message.consumer_id)):
                    self._on_consumer_message(consumer, message)
                elif isinstance(message, wire.Detach):
                    self._answer_detach(node, message.consumer_id, auto_ack=False)

    def _must_wait(self, node: str, message: wire.ToLeader) -> bool:
        """A new consumer waits for those with a prior claim, and for a decision on the tombstone.
        What its node sends afterwards waits behind it, to stay in order."""
        if node in self._deferred:
            return True
        is_undecided = self.attendance.is_recovering or self.lifetime.is_deciding
        return is_undecided and isinstance(message, wire.Attach)

    def _step(self) -> None:
        self._step_is_due = False
        if self._review_is_due:
            self._on_consumers_changed()
        self.intake.log()
        if self.backlog.waiting.has_any or self.backlog.dispatcher.pulling:
            self.backlog.advance()

    def _on_consumer_message(self, consumer: Consumer, message: wire.ToLeader) -> None:
        match message:
            case wire.Credit():
                self.consumers.set_prefetch(consumer, message.prefetch)
                consumer.window_bytes += message.written_bytes
                consumer.unreleased = max(0, consumer.unreleased - message.released_count)
            case wire.Get():
                self.backlog.dispatcher.pulling.append(Pull(consumer))
                self.lifetime.note_use()
            case wire.Close():
                self._drop(consumer)
                self._on_one_consumer_changed()
            case wire.Detach():
                self.consumers.unsubscribe(consumer)
                self.backlog.dispatcher.forget_pulls(lambda puller: puller is consumer)
                self._on_one_consumer_changed()
                self._answer_detach(consumer.node, consumer.options.id, consumer.options.auto_ack)

    def _answer_detach(self, node: str, consumer_id: int, auto_ack: bool) -> None:
        """Waits for its last auto-acked deliveries, and to know whether the queue went with it."""

        def reply() -> None:
            self._host.send(node, wire.Detached(consumer_id, self._state.has_tombstone))

        if auto_ack:
            self.backlog.remove(Ranges(), done=lambda: self.lifetime.when_settled(reply))
        else:
            self.lifetime.when_settled(reply)

    def _ack(self, node: str, ack: wire.Ack) -> None:
        """An ack stands whoever holds the message by now, since the work was done."""
        acked = Ranges()
        unheld = Ranges()
        for consumer_id, bounds in ack.acks:
            numbers = Ranges(bounds)
            consumer = self.consumers.by_key.get((node, consumer_id))
            held_count = len(consumer.held) if consumer else 0
            if consumer:
                consumer.held -= numbers
            self.acked_count += len(numbers)
            if consumer is None or held_count - len(consumer.held) < len(numbers):
                numbers &= self._state.seen
                unheld |= numbers
            acked |= numbers
        self.backlog.ack(acked, unheld, partial(self._host.send, node, wire.Settled(ack.serial)))

    def _settle(self, node: str, settle: wire.Nack) -> None:
        def done() -> None:
            self._host.send(node, wire.Settled(settle.serial))

        numbers = Ranges(settle.bounds)
        own = Ranges()
        if consumer := self.consumers.by_key.get((node, settle.consumer_id)):
            own = numbers & consumer.held
            consumer.held -= own
        # A reject stands unless another consumer has the message. The rest need the holder.
        if settle.how == Settlement.REJECT:
            rejected = numbers & self._state.seen
            for other in self.consumers.by_key.values() if own != numbers else ():
                rejected -= other.held
            self.backlog.remove(rejected, "rejected", done)
        elif settle.how == Settlement.REQUEUE:
            self.backlog.requeue(own, settle.delay_ms, done)
        else:
            self.backlog.release(own)
            done()
        self.backlog.advance()

    # Consumers coming and going.

    def _attach(self, node: str, options: ConsumerOptions, claimed: Ranges) -> None:
        try:
            if self._state.has_tombstone:
                raise NotFound(f"no {self._label}")
            consumer = self.consumers.add(node, options)
        except BrokerError as error:
            self._host.send(
                node, wire.Attached(options.id, (error.code, str(error)), claimed.bounds)
            )
            return
        self._had_consumers |= options.subscribed
        consumer.held = self.backlog.waiting.among(claimed)
        self.backlog.waiting.remove(consumer.held)
        self._host.send(node, wire.Attached(options.id, None, (claimed - consumer.held).bounds))

    def _drop(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)
        self.backlog.release(consumer.held)

    def _forget_node(self, node: str) -> None:
        for consumer in [c for c in self.consumers.by_key.values() if c.node == node]:
            self._drop(consumer)
        self._deferred.pop(node, None)

    def _was_evicted(self, node: str, claim: wire.Claim) -> bool:
        """While claims are awaited: whether it has consumers that the last leader gave up on."""
        is_stranger = node not in self._state.audience.nodes
        return self.attendance.is_recovering and bool(claim.consumers) and is_stranger

    def _claim(self, node: str, claim: wire.Claim) -> None:
        self._forget_node(node)
        self.attendance.on_claim(node)
        for options, held in claim.consumers:
            self._attach(node, ConsumerOptions(*options), Ranges(held))
        self._on_consumers_changed()

    def on_peer(self, node: str, up: bool) -> None:
        # A node asks again, over its next link, for whatever was unanswered.
        self._deferred.pop(node, None)
        self.backlog.dispatcher.forget_pulls(lambda consumer: consumer.node == node)
        if up:
            self.lifetime.note_use()  # Its clients may have been waiting to use the queue.
        else:
            self.backlog.dispatcher.barrier.doubt()
            # Whatever is sent to it now is lost, so send nothing until it claims again.
            for consumer in self.consumers.by_key.values():
                if consumer.node == node:
                    consumer.window_bytes = 0
        self.attendance.on_peer(node, up, has_consumers=node in self.consumers.nodes)

    def _thaw(self) -> None:
        """Every claim is in, so it is known which messages consumers hold."""
        while self._early_rejects:  # While still frozen, so that none of them is handed out.
            self._settle(*self._early_rejects.pop(0))
        self.backlog.frozen = False
        while self._repeated_requeues:  # Only now is it known that no consumer has them again.
            node, requeue = self._repeated_requeues.pop()
            done = partial(self._host.send, node, wire.Settled(requeue.serial))
            self.backlog.postpone(Ranges(requeue.bounds), requeue.delay_ms, done)
        if self.lifetime.is_deciding:
            return
        deferred = self._deferred
        self._deferred = {}
        for node, messages in deferred.items():
            for message in messages:
                self.receive(node, message)

    def _on_one_consumer_changed(self) -> None:
        """Only the first and the last to subscribe decide whether the queue is in use. The others
        are reviewed together at the end of the turn, since a review visits every consumer."""
        if len(self.consumers.subscribed) > 1:
            self._review_is_due = True
        else:
            self._on_consumers_changed()

    def _on_consumers_changed(self) -> None:
        self._review_is_due = False
        if self.attendance.is_recovering:
            return
        self._thaw()
        self.consumers.with_room()  # Settles who is active.
        away = self.attendance.review_evicted()
        audience = Audience(self.consumers.nodes, self.consumers.active, self._had_consumers, away)
        if audience != self._logged:
            self._logged = audience
            self._host.propose(commands.SetAudience(*audience), lambda _: self.backlog.advance())
        in_use = bool(self.consumers.subscribed or away)
        self.lifetime.on_consumers(in_use, self._auto_delete and self._had_consumers and not in_use)
        self.backlog.advance()

    # Dormancy.

    @property
    def may_sleep(self) -> bool:
        """Whether it has nothing to do until a request comes, or until `due_ms`."""
        state = self._state
        has_work = self.consumers.by_key or self.intake.uncommitted_count or self._deferred
        return (
            not (has_work or state.outbox or state.transient or state.audience.nodes)
            and self.lifetime.is_quiet
            and len(self.backlog.waiting) == len(state.queued)
        )

    @property
    def due_ms(self) -> int | None:
        timetables = self.backlog.expiry.timetable, self.backlog.waiting.delays.timetable
        return min((it.next_ms for it in timetables if it.next_ms is not None), default=None)

    # What operations ask.

    def redeclare(self) -> bool:
        """An auto-delete queue that has outlived its consumers starts afresh, as a new one would.
        Returns whether that was so, in which case it holds once it has committed."""
        if not self._auto_delete or not self._had_consumers or self.consumers.subscribed:
            return False
        self._require_claims()
        self._had_consumers = False
        self._on_consumers_changed()
        return True

    def delete(
        self, if_unused: bool, if_empty: bool, done: Callable[[BrokerError | None], None]
    ) -> None:
        self._require_claims()
        self.lifetime.delete(if_unused, if_empty, done)

    def _require_claims(self) -> None:
        if self.attendance.is_recovering:
            raise Unavailable(f"{self._label} is waiting for its consumers")
