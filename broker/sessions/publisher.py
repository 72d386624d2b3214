"""A channel's publishing side. Every message ends as confirmed, refused, unknown or invalid."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

from broker.forwarding.chain import Source
from broker.forwarding.sender import Sender, weight_of
from broker.protocol.errors import BrokerError, PreconditionFailed
from broker.protocol.message import Message, Outcome
from broker.ranges import Ranges
from broker.sessions.messaging import Messaging
from broker.sessions.router import Plan, Router
from broker.sessions.session import Session
from broker.sessions.traffic import CONFIRM, PUBLISH, ChannelTraffic
from broker.tasks import call_until_done

HOLD_POLL_S = 0.05
# A listener writes this many confirms out at once, so that the publisher can refill its window
# while the same messages are encoded for a consumer.
URGENT_CONFIRMS = 32
_envelope = itemgetter(0, 1)
_body = itemgetter(2)


class ChannelEvents(Protocol):
    def on_resolved(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        """Once for each number, in any order, except those given to `on_invalid`."""

    def on_returned(self, number: int, message: Message) -> None:
        """It was mandatory and had no route. Its confirm follows."""

    def on_invalid(self, numbers: Ranges, error: BrokerError) -> None:
        """Not published. Closing the channel from here drops the messages after them too."""


class Held(NamedTuple):
    first: int
    messages: list[Message]
    mandatory: bool
    since: float


class Publisher:
    """Routes a channel's messages in order, or holds them while the node takes no publishes."""

    def __init__(
        self,
        messaging: Messaging,
        session: Session,
        events: ChannelEvents,
        traffic: ChannelTraffic,
        on_progress: Callable[[], None],
        producer: bytes | None,
        epoch: int,
        resent_below: int,
    ) -> None:
        self._session = session
        self._config = messaging.config
        self._lease = messaging.metadata.lease
        self._gate = messaging.gate
        self._replies = messaging.replies
        self._on_progress = on_progress
        self._events: ChannelEvents | None = events
        self._counters = messaging.counters
        self._traffic = traffic
        self.router = Router(session)
        # Only for a client that sends again by itself, through whichever node it finds.
        self.source = (
            Source(session.user.encode() + b" " + producer, epoch, resent_below)
            if producer is not None
            else None
        )
        self._resent_below = resent_below
        self.sender = Sender(messaging.forwarders, self._resolve, self.source)
        self.unresolved = Ranges()
        self.held_bytes = 0
        self._held: deque[Held] = deque()
        self._loop = asyncio.get_running_loop()
        self._retires = self._discards = self._reporting_invalid = False

    def publish(self, first: int, messages: list[Message], mandatory: bool) -> None:
        if not messages or self._events is None:
            return
        self.unresolved.add(first, first + len(messages))
        self._counters.publish += len(messages)
        self._traffic.add(PUBLISH, len(messages))
        if self._held or not self._gate.takes_publishes:
            if not self._held:
                call_until_done(HOLD_POLL_S, self._release)
            self._held.append(Held(first, messages, mandatory, self._loop.time()))
            self.held_bytes += weight_of(messages)
        else:
            self._route(first, messages, mandatory)

    def _release(self) -> None:
        """Publishes wait out an alarm for as long as it takes, but an unready node only so long."""
        now = self._loop.time()
        while self._held:
            first, messages, mandatory, since = self._held[0]
            late = now - since > self._config.publish_timeout_s
            resent = first < self._resent_below
            hindrance = self._lease.lasting_doubt() or (
                self._gate.blocked_reason if resent else None
            )
            if not self._gate.takes_publishes and not (late and hindrance):
                call_until_done(HOLD_POLL_S, self._release)
                return
            self._held.popleft()
            self.held_bytes -= weight_of(messages)
            if self._gate.takes_publishes:
                self._route(first, messages, mandatory)
            else:
                self._fail(Ranges.span(first, first + len(messages)), str(hindrance))

    def _fail(self, numbers: Ranges, reason: str) -> None:
        """These were not sent from here, but a resend may have been sent from elsewhere."""
        doubtful = numbers.between(0, self._resent_below)
        for part, outcome in (doubtful, Outcome.UNKNOWN), (numbers - doubtful, Outcome.REFUSED):
            if part:
                self._resolve(part, outcome, reason)

    def _route(self, first: int, messages: list[Message], mandatory: bool) -> None:
        runs = [(self._plan(messages[0]), messages)] if len(messages) == 1 else self._runs(messages)
        for plan, run in runs:
            if self._discards:
                self._resolve(Ranges.span(first, first + len(run)), Outcome.REFUSED, "")
            elif isinstance(plan, BrokerError):
                self._reject(Ranges.span(first, first + len(run)), plan)
            else:
                self._send(first, run, plan, mandatory)
            first += len(run)

    def _runs(self, messages: list[Message]) -> Iterator[tuple[Plan | BrokerError, list[Message]]]:
        """Consecutive messages with one plan. Equal envelopes are planned once, in C's time."""
        limit = self._config.message_bytes_max
        any_too_large = max(map(len, map(_body, messages))) > limit
        plan: Plan | BrokerError | None = None
        run: list[Message] = []
        for _, group in groupby(messages, (lambda _: object()) if any_too_large else _envelope):
            alike = list(group)
            own = self._plan(alike[0])
            if plan is not None and own != plan:
                yield plan, run
                run = []
            plan = own
            run += alike
        if plan is not None:
            yield plan, run

    def _plan(self, message: Message) -> Plan | BrokerError:
        size = len(message[2])
        limit = self._config.message_bytes_max
        if size > limit:
            return PreconditionFailed(
                f"message size {size} is larger than configured max size {limit}"
            )
        try:
            return self.router.plan(message[0], message[1])
        except BrokerError as error:
            return error

    def _send(self, first: int, run: list[Message], plan: Plan, mandatory: bool) -> None:
        if plan.properties is not None:
            run = [(plan.route or route, plan.properties, body) for route, _, body in run]
        if plan.queue_ids:
            self._counters.routed += len(run) * len(plan.queue_ids)
            self.sender.send(first, run, plan.queue_ids, plan.mark, mandatory)
            return
        if plan.reply_key is not None:
            self._replies.send(self._session.vhost, plan.reply_key, run)
        elif not mandatory:
            self._counters.drop_unroutable += len(run)
        else:
            self._counters.return_unroutable += len(run)
            for number, message in enumerate(run, first):
                if self._events:
                    self._events.on_returned(number, message)
        self._resolve(Ranges.span(first, first + len(run)), Outcome.CONFIRMED, "")

    def _reject(self, numbers: Ranges, error: BrokerError) -> None:
        if resent := numbers.between(0, self._resent_below):
            self._fail(resent, str(error))
        self.unresolved -= numbers
        if self._events and (numbers := numbers - resent):
            self._reporting_invalid = True
            self._events.on_invalid(numbers, error)
            self._reporting_invalid = False
        self._note_progress()

    def _resolve(self, numbers: Ranges, outcome: Outcome, reason: str) -> None:
        self.unresolved -= numbers
        if outcome is Outcome.CONFIRMED:
            self._counters.confirm += (count := len(numbers))
            self._traffic.add(CONFIRM, count)
        else:
            self._counters.refuse += len(numbers)
        if self._events:
            self._events.on_resolved(numbers, outcome, reason)
        self._note_progress()

    def _note_progress(self) -> None:
        self._on_progress()
        if self._retires and not self.unresolved:
            self.sender.retire()

    def close(self, clean: bool) -> None:
        self._events = None
        self._discards = self._reporting_invalid
        if self.source and not clean:
            self._held.clear()  # Its client sends them again, through whichever node it finds.
            self.held_bytes = 0
            self.sender.abandon()
            return
        # After a reconnect, the node that the client left may still be sending old copies.
        self._retires = self.source is not None and self.source.epoch == 0
        self._note_progress()
