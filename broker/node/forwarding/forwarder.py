"""This node's way to one queue's leader, wherever that is now.

Publishes, consumers and settles all pass through here, and are held here until answered. So a
change of leader is only a pause: the new one is told everything again.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from broker.cluster import wire as link
from broker.cluster.directory import Lead
from broker.cluster.tasks import call_until_done
from broker.node.forwarding.chain import Chain
from broker.protocol.errors import BrokerError, NotFound, QueueDown
from broker.protocol.message import Settlement
from broker.queues import wire
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.channels.subscription import QueueSubscription
    from broker.node.node import Node

# Sent and not yet answered, over all producers on this node.
WINDOW_BYTES = 8 << 20
WATCH_S = 0.25


class Settle(NamedTuple):
    consumer_id: int
    how: Settlement
    numbers: Ranges
    done: Callable[[], None]
    delay_ms: int | None = None  # For a requeue, in place of the queue's back-off.


class Forwarder:
    def __init__(self, node: "Node", queue_id: int) -> None:
        self._node, self._cluster, self.queue_id = node, node.cluster, queue_id
        self.label, self.next_serial = self._cluster.label(queue_id), node.next_serial
        self.lead: Lead | None = self._cluster.directory.lead(queue_id)
        self.in_flight_bytes = 0
        self.subscriptions: dict[int, QueueSubscription] = {}
        self._chains: dict[tuple[bytes, int], Chain] = {}  # Those with batches.
        self._waiting: dict[Chain, None] = {}  # Those with batches to send, in turn.
        self._settles: dict[int, Settle] = {}
        self._claimed = self._watching = self._deleted = False
        self._claimed_term = 0
        self._loop = asyncio.get_running_loop()
        self._answered_at = self._loop.time()

    def send(self, *message: object) -> None:
        if lead := self.lead:
            self._cluster.links.send(lead.node, (link.TO_LEADER, self.queue_id, lead.term, message))

    def retarget(self) -> None:
        lead = self._cluster.directory.lead(self.queue_id)
        if lead == self.lead:
            return
        self.lead, self._claimed = lead, False
        for serial, settle in list(self._settles.items()):
            if self._needs_no_repeat(settle):
                self._settles.pop(serial).done()
        if lead and (self.subscriptions or self._settles):
            self.claim()
        for chain in self._chains.values():
            chain.restart()
            self._waiting[chain] = None
        self._pump()
        self._watch()

    def _needs_no_repeat(self, settle: Settle) -> bool:
        """A message that nobody claims returns anyway, though without waiting first."""
        if settle.how is not Settlement.REQUEUE:
            return settle.how is Settlement.RELEASE
        catalog = self._cluster.catalog
        backs_off = self.queue_id in catalog.queues and catalog.settings(self.queue_id).backoff_ms
        return not (settle.delay_ms or backs_off)

    def receive(self, message: Sequence[Any]) -> None:
        kind, *fields = message
        if kind in (wire.PUBLISHED, wire.RESEND):
            self._on_answer(kind, *fields)
        elif kind == wire.SETTLED:
            if settle := self._settles.pop(fields[0], None):
                settle.done()
        elif kind == wire.RECALL:
            self.claim()
        elif subscription := self.subscriptions.get(fields[0]):
            subscription.receive(kind, fields[1:])

    # Consuming.

    def claim(self) -> None:
        """Tell the leader of every consumer here, once for each connection to it."""
        if self._claimed or self.lead is None:
            return
        failed_over = self._claimed_term not in (0, self.lead.term)
        self._claimed_term = self.lead.term
        for subscription in list(self.subscriptions.values()):
            subscription.before_claim(failed_over)
        self._claimed = True
        subscriptions = list(self.subscriptions.values())
        # Settles go first, so that what they settle is not handed out again meanwhile.
        for serial, settle in self._settles.items():
            if settle.how is Settlement.REQUEUE:
                self.send(wire.POSTPONE, serial, settle.numbers.bounds, settle.delay_ms)
            else:
                self._send_settle(serial, settle)
        claims = [(each.terms, each.held.bounds[:]) for each in subscriptions if each.attached]
        self.send(wire.CLAIM, claims)
        for subscription in subscriptions:
            if not subscription.attached:  # A newcomer has no prior claim.
                self.send(wire.ATTACH, subscription.terms)
            subscription.after_claim()

    def attach(self, subscription: "QueueSubscription") -> None:
        self.claim()
        self.subscriptions[subscription.terms.id] = subscription
        self.send(wire.ATTACH, subscription.terms)
        self._watch()

    def settle(self, settle: Settle) -> None:
        if self._deleted or (self.lead is None and self._needs_no_repeat(settle)):
            settle.done()
            return
        self._settles[serial := self.next_serial()] = settle
        self._send_settle(serial, settle)

    def _send_settle(self, serial: int, settle: Settle) -> None:
        consumer_id, how, numbers, _, delay_ms = settle
        self.send(wire.SETTLE, serial, consumer_id, how, numbers.bounds, delay_ms)

    # Publishing.

    def on_batch(self, chain: Chain) -> None:
        key = chain.producer, chain.epoch[0]
        if (
            twin := self._chains.get(key, chain)
        ) is not chain:  # Or its bytes would fill the window.
            self.drop(twin, "another connection is publishing under the same client id")
        self._chains[key] = chain
        self._waiting[chain] = None
        if self._deleted:
            self.on_deleted()
        else:
            self._pump()
            self._watch()

    def _pump(self) -> None:
        while self._waiting and self.lead and self.in_flight_bytes < WINDOW_BYTES:
            chain = next(iter(self._waiting))
            del self._waiting[chain]
            if chain.has_unsent:
                chain.send_next()
            if chain.has_unsent:
                self._waiting[chain] = None

    def _on_answer(self, kind: int, producer: bytes, epoch: Sequence[int], *answer: Any) -> None:
        chain = self._chains.get((producer, epoch[0]))
        if chain is None or chain.epoch != tuple(epoch):
            return
        if kind == wire.RESEND:
            chain.restart()  # The watch sends it again, after a pause.
            self._waiting.pop(chain, None)
            if self._node.blocked_reason:  # Like those not yet sent, it waits out the alarm.
                self._answered_at = self._loop.time()
            return
        self._answered_at = self._loop.time()
        chain.on_published(answer[0], Ranges(answer[1]))
        if not chain:
            self._chains.pop((producer, epoch[0]), None)
        self._pump()

    def drop(self, chain: Chain, reason: str, queue_is_gone: bool = False) -> None:
        self._waiting.pop(chain, None)
        if self._chains.get((chain.producer, chain.epoch[0])) is chain:
            del self._chains[chain.producer, chain.epoch[0]]
        chain.give_up(reason, queue_is_gone)

    # Giving up.

    def _watch(self) -> None:
        if not self._watching and (self._chains or (self.subscriptions and not self.lead)):
            self._watching = True
            call_until_done(WATCH_S if self.lead else 0.01, self._check)

    def _check(self) -> None:
        queue = self._cluster.catalog.queues.get(self.queue_id)
        trouble = self._cluster.health.why_leaderless(queue) if queue and not self.lead else None
        if isinstance(trouble, QueueDown):
            self._end_all(trouble)
        timeout_s, now = self._node.config.publish_timeout_s, self._loop.time()
        for chain in list(self._chains.values()):
            if chain and chain.is_overdue(now, self._answered_at, timeout_s):
                silence = f"{self.label} confirmed nothing for {timeout_s:g} s"
                self.drop(chain, str(trouble or silence))
            elif chain.has_unsent:
                self._waiting[chain] = None
        self._pump()
        self._watching = bool(self._chains or (self.subscriptions and not self.lead))
        if self._watching:
            call_until_done(WATCH_S, self._check)

    def _end_all(self, error: BrokerError) -> None:
        for chain in list(self._chains.values()):
            self.drop(chain, str(error), self._deleted)
        for subscription in list(self.subscriptions.values()):
            subscription.end(error)

    def on_deleted(self) -> None:
        self._deleted, self.lead = True, None
        self._end_all(NotFound(f"no {self.label}: it was deleted"))
        while self._settles:
            self._settles.popitem()[1].done()
