"""Numbers publishes, sends them in batches within the node's credit, and resends after a loss.

A message keeps its number for good. That is how a queue recognises a resend, so a message is
never enqueued twice, and how it keeps order, so batches always go out lowest first.

A batch that runs out of time is withdrawn if it was never sent, and is otherwise unknown.
"""

import asyncio
import time
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from operator import attrgetter
from typing import Protocol

from broker.client.connection import Connection, Limits
from broker.client.errors import PublishError, PublishRefused, PublishUnknown
from broker.client.link import Link, Party, logger
from broker.protocol.errors import BrokerError
from broker.protocol.message import (
    CLIENT_RESEND_S_MAX,
    PROPERTIES_BYTES_MAX,
    Message,
    Outcome,
    decode_route,
)
from broker.protocol.native import UNROUTABLE
from broker.ranges import Ranges

# With their routes and framing, this many messages and bytes fit any node's smallest frame.
_BATCH_MESSAGES = 1024
_BATCH_BYTES = 256 * 1024
_LATE_S = 0.005  # A batch that leaves this long after its turn has waited for something.


class Owner(Protocol):
    """Hears the outcomes of a run of messages that it has placed at consecutive positions."""

    def on_outcome(self, start: int, stop: int, outcome: int, reason: str) -> None: ...

    def after_waiting(self, messages: list[Message], waited_s: float) -> list[Message]:
        """What to send in place of messages that leave late."""
        return messages


class _Nobody(Owner):
    """Owns what has timed out while a node had it, and so still takes up that node's credit."""

    def on_outcome(self, start: int, stop: int, outcome: int, reason: str) -> None:
        """Its first owner has been told already."""


_NOBODY = _Nobody()


class Batch:
    """Consecutive messages of one owner, which are sent together and have one deadline."""

    __slots__ = (
        "added_at",
        "first",
        "has_large",
        "mandatory",
        "messages",
        "owner",
        "position",
        "sent_at",
        "sent_wall_s",
        "size",
        "timeout_s",
        "timer",
    )

    def __init__(
        self, first: int, owner: Owner, position: int, mandatory: bool, timeout_s: float | None
    ) -> None:
        self.first = first
        self.timeout_s = timeout_s
        self.timer: asyncio.TimerHandle | None = None
        self.added_at = 0.0
        self.owner = owner
        self.position = position
        self.mandatory = mandatory
        self.messages: list[Message] = []
        self.size = 0
        self.has_large = False  # Whether any message is larger than properties may be.
        self.sent_at: float | None = None  # When it was first sent.
        self.sent_wall_s = 0.0

    @property
    def stop(self) -> int:
        return self.first + len(self.messages)

    def is_too_old(self, now: float) -> bool:
        """Only the wall clock shows the time for which a machine was suspended."""
        if self.sent_at is None:
            return False
        return max(now - self.sent_at, time.time() - self.sent_wall_s) > CLIENT_RESEND_S_MAX


class _Singles(Owner):
    """Owns the messages of `publish` calls, each with a future."""

    def __init__(self) -> None:
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.taken = 0

    def on_outcome(self, start: int, stop: int, outcome: int, reason: str) -> None:
        for position in range(start, stop):
            future = self.futures.pop(position)
            if future.done():
                continue
            if outcome == Outcome.CONFIRMED:
                future.set_result(None)
            else:
                future.set_exception(error_for(outcome, reason))


class Publisher(Party):
    """Keeps each message until it has an outcome."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.idle = asyncio.Event()
        self.idle.set()
        self._singles = _Singles()
        self._next_number = 1
        self._open: Batch | None = None  # The batch that is still growing.
        self._unresolved = Ranges()  # Leaves out the open batch.
        self._batches: list[Batch] = []  # All that hold an unresolved number, in order.
        self._waiting: deque[Batch] = deque()  # Those not yet sent on this connection.
        self._in_flight: dict[Batch, None] = {}
        self._bytes_in_flight = self._messages_in_flight = 0
        self._orphan_count = 0  # Of the batches that belong to nobody.
        self._scheduled = False

    def publish(
        self, message: Message, mandatory: bool, timeout_s: float | None
    ) -> asyncio.Future[None]:
        singles = self._singles
        future = singles.futures[singles.taken] = self.link.loop.create_future()
        self.add(message, singles, singles.taken, mandatory, timeout_s)
        singles.taken += 1
        return future

    def add(
        self,
        message: Message,
        owner: Owner,
        position: int,
        mandatory: bool,
        timeout_s: float | None = None,
    ) -> None:
        """Queue a message, to go out with all others of this loop turn."""
        size = len(message[1]) + len(message[2])
        batch = self._open
        if (
            batch is None
            or batch.owner is not owner
            or batch.mandatory is not mandatory
            or batch.timeout_s != timeout_s
            or batch.size + size > _BATCH_BYTES
            or len(batch.messages) == _BATCH_MESSAGES
        ):
            self._seal()
            batch = self._open = Batch(self._next_number, owner, position, mandatory, timeout_s)
            self.idle.clear()
            if not self._scheduled:
                self._scheduled = True
                self.link.loop.call_soon(self._end_turn)
        batch.messages.append(message)
        batch.size += size
        if size > PROPERTIES_BYTES_MAX:
            batch.has_large = True

    def time_out(self, owner: Owner, timeout_s: float | None) -> None:
        """End all of this owner's messages now."""
        self._seal()
        for batch in [batch for batch in self._batches if batch.owner is owner]:
            self._expire(batch, timeout_s)

    def needs_messaging(self) -> bool:
        return not self.idle.is_set()

    def on_connected(self, connection: Connection) -> None:
        connection.on_resolved = self._on_resolved
        connection.on_blocked = self._on_blocked
        if connection.blocked:
            _log_blocked(connection.blocked)
        for batch in [batch for batch in self._batches if batch.owner is _NOBODY]:
            self._abandon(batch.first, batch.stop, batch, "")
        self._in_flight.clear()
        self._bytes_in_flight = self._messages_in_flight = 0
        self._waiting = deque(self._batches)
        self._send()

    def on_failed(self, error: BrokerError) -> None:
        self._seal()
        self._waiting.clear()
        for batch in list(self._batches):
            self._abandon(batch.first, batch.stop, batch, str(error))

    def _on_blocked(self, reason: str) -> None:
        _log_blocked(reason)
        self._send()

    def _seal(self) -> None:
        if (batch := self._open) is not None:
            self._open = None
            self._next_number = batch.stop
            self._unresolved.add(batch.first, batch.stop)
            self._batches.append(batch)
            self._waiting.append(batch)
            loop = self.link.loop
            batch.added_at = loop.time()
            if (timeout_s := batch.timeout_s) is not None:
                batch.timer = loop.call_later(timeout_s + _LATE_S, self._expire, batch, timeout_s)

    def _expire(self, batch: Batch, timeout_s: float | None) -> None:
        connection = self.link.connection
        reason = str(self.link.overdue(timeout_s))
        if connection and connection.blocked:
            reason = f"the broker is holding publishes: {connection.blocked}"
        if connection and batch in self._in_flight:
            owner, batch.owner = batch.owner, _NOBODY
            self._orphan_count += 1
            shift = batch.position - batch.first
            for start, stop in self._unresolved.between(batch.first, batch.stop).runs():
                owner.on_outcome(start + shift, stop + shift, Outcome.UNKNOWN, reason)
            self._note_if_idle()
        else:
            with suppress(ValueError):
                self._waiting.remove(batch)
            self._abandon(batch.first, batch.stop, batch, reason)

    def _end_turn(self) -> None:
        self._scheduled = False
        self._seal()
        if self.link.failure is not None:
            self.on_failed(self.link.failure)
        self._send()

    def _send(self) -> None:
        while self._waiting and (connection := self.link.connection):
            batch = self._waiting[0]
            limits = connection.limits
            if (
                # What stays here during an alarm can still be withdrawn.
                (connection.blocked and batch.sent_at is None)
                or self._bytes_in_flight >= limits.credit_bytes
                or self._messages_in_flight + len(batch.messages) > limits.credit_messages
            ):
                return
            self._waiting.popleft()
            now = self.link.loop.time()
            if batch.is_too_old(now):
                self._abandon(batch.first, batch.stop, batch, "it is too old to resend safely")
            elif batch.has_large or batch.size > limits.message_bytes_max:
                self._drop_oversized(batch, limits)
            if numbers := self._unresolved.between(batch.first, batch.stop):
                self._transmit(connection, batch, numbers)
                if batch.sent_at is None:
                    batch.sent_at, batch.sent_wall_s = now, time.time()

    def _transmit(self, connection: Connection, batch: Batch, numbers: Ranges) -> None:
        self._in_flight[batch] = None
        self._bytes_in_flight += batch.size
        self._messages_in_flight += len(batch.messages)
        self.link.sent_below = max(self.link.sent_below, batch.stop)
        for start, stop in numbers.runs():
            messages = batch.messages[start - batch.first : stop - batch.first]
            if (waited_s := self.link.loop.time() - batch.added_at) > _LATE_S:
                messages = batch.owner.after_waiting(messages, waited_s)
            connection.send("publish", start, self._unresolved.first, batch.mandatory, messages)

    def _drop_oversized(self, batch: Batch, limits: Limits) -> None:
        """A frame over the node's limit would cost the connection, so these never leave."""
        for number, (_, properties, body) in enumerate(batch.messages, batch.first):
            for part, size, limit in (
                ("body", len(body), limits.message_bytes_max),
                ("properties", len(properties), PROPERTIES_BYTES_MAX),
            ):
                if size > limit:
                    reason = f"{size} bytes of {part} are over the limit of {limit}"
                    self._abandon(number, number + 1, batch, reason)

    def _abandon(self, start: int, stop: int, batch: Batch, reason: str) -> None:
        outcome = Outcome.REFUSED if batch.sent_at is None else Outcome.UNKNOWN
        self._resolve(Ranges.span(start, stop), outcome, reason)

    def _on_resolved(self, numbers: Ranges, outcome: int, reason: str) -> None:
        self._resolve(numbers, outcome, reason)
        self._send()

    def _resolve(self, numbers: Ranges, outcome: int, reason: str) -> None:
        for start, stop in (numbers & self._unresolved).runs():
            while start < stop:
                at = bisect_right(self._batches, start, key=attrgetter("first")) - 1
                batch = self._batches[at]
                end = min(stop, batch.stop)
                told = reason
                if reason == UNROUTABLE:
                    # Neighbours may have other routes, so each gets a reason of its own.
                    end = start + 1
                    told = _no_route(batch.messages[start - batch.first][0])
                self._unresolved.remove(start, end)
                if not self._unresolved.between(batch.first, batch.stop):
                    self._retire(at)
                shift = batch.position - batch.first
                batch.owner.on_outcome(start + shift, end + shift, outcome, told)
                start = end

    def _retire(self, at: int) -> None:
        batch = self._batches.pop(at)
        if batch in self._in_flight:
            del self._in_flight[batch]
            self._bytes_in_flight -= batch.size
            self._messages_in_flight -= len(batch.messages)
        if batch.timer is not None:
            batch.timer.cancel()
        self._orphan_count -= batch.owner is _NOBODY
        self._note_if_idle()

    def _note_if_idle(self) -> None:
        if len(self._batches) == self._orphan_count and self._open is None:
            self.idle.set()


def _log_blocked(reason: str) -> None:
    if reason:
        logger.warning("the broker is holding publishes: %s", reason)
    else:
        logger.info("the broker is taking publishes again")


def _no_route(route: bytes) -> str:
    exchange, key = decode_route(route)
    if exchange:
        return f"exchange {exchange!r} routes {key!r} to no queue"
    return f"no queue {key!r}"


def error_for(outcome: int, reason: str) -> PublishError:
    if outcome == Outcome.REFUSED:
        return PublishRefused(f"the message was refused: {reason}")
    return PublishUnknown(f"the message may or may not be enqueued: {reason}", unknown=[0])
