"""The leader's decisions about which messages stay: settling, requeueing, expiry and limits.

Only the leader knows which messages consumers hold, so it decides, and logs explicit ranges.
"""

from bisect import bisect_left
from collections.abc import Callable

from broker.queues import commands
from broker.queues.consumers import Consumers
from broker.queues.dispatcher import Dispatcher
from broker.queues.expiry import Expiry
from broker.queues.host import QueueHost, Timer
from broker.queues.ready import Ready
from broker.queues.state import Limit, QueueState
from broker.ranges import Ranges

Done = Callable[[], object]

ACK_WAIT_S = 0.005


class Backlog:
    """A queued message is ready, held by a consumer, returning, or leaving."""

    def __init__(self, host: QueueHost, state: QueueState, consumers: Consumers) -> None:
        self._host, self._state, self._consumers = host, state, consumers
        self.ready = Ready(state, host.settings.priority_default)
        self.ready.add(state.queued)
        self.dispatcher = Dispatcher(host, state, self.ready, consumers, self.advance)
        self.expiry = Expiry(host, state, self.ready, self.advance)
        self.expiry.rescan()
        # While consumers have yet to claim what they hold, "ready" overstates: decide nothing.
        self.frozen = True
        self._returning, self._leaving = Ranges(), Ranges()
        self._acked = Ranges()  # Leaving, and not yet logged.
        self._on_acked: list[Done] = []
        self._ack_timer: Timer | None = None

    def advance(self) -> None:
        """Do whatever has become possible."""
        if self._expire():
            self._dispatch()

    def add(self, numbers: Ranges) -> None:
        # Dispatch comes before their expiry: a TTL of 0 means "now or never".
        may_dispatch = self._expire()
        self.ready.add(numbers)
        if may_dispatch:
            self._dispatch()
        if self.ready:
            self.expiry.watch(self.ready.among(numbers))

    def _expire(self) -> bool:
        """Returns whether it is safe to dispatch."""
        if self.frozen:
            return False
        if self.expiry.is_due:
            self.remove(self.expiry.take_expired(), "expired")
            if self.expiry.is_due:
                return False
        return not self._returning  # They go out ahead of newer messages.

    def _dispatch(self) -> None:
        if self.dispatcher.dispatch() and self._host.settings.overflow == "drop-head":
            self._drop_excess()

    def remove(self, numbers: Ranges, reason: str | None = None, done: Done | None = None) -> None:
        """Settle these messages. With a reason, dead-letter them if the queue does that."""
        if not numbers and not done:
            return

        def finish(_: object) -> None:
            self._leaving -= numbers
            self.dispatcher.redelivered -= numbers
            if self._state.outbox.parcels:
                self._host.on_dead_letters()
            if done:
                done()

        self.ready.remove(numbers)
        self._leaving |= numbers
        if reason and self._host.settings.dead_letter_exchange is not None:
            command = commands.DEAD_LETTER, numbers.bounds, reason, self._host.wall_ms()
            self._host.propose(command, finish)
        else:
            self._host.propose((commands.SETTLE, numbers.bounds), finish)

    def ack(self, numbers: Ranges, done: Done) -> None:
        """Nobody's next step waits for an ack's commit, so it shares the next publish's fsync."""
        self.ready.remove(numbers)
        self._leaving |= numbers
        self._acked |= numbers
        self._on_acked.append(done)
        self._ack_timer = self._ack_timer or self._host.later(ACK_WAIT_S, self.log_acks)

    def log_acks(self) -> None:
        if self._ack_timer is None:
            return
        self._ack_timer.cancel()
        acked, waiting = self._acked, self._on_acked
        self._acked, self._on_acked, self._ack_timer = Ranges(), [], None
        self.remove(acked, done=lambda: [done() for done in waiting])

    def release(self, numbers: Ranges) -> None:
        """Make delivered messages ready again, at no cost in attempts."""
        numbers = (numbers & self._state.queued) - self._leaving
        self.dispatcher.redelivered |= numbers
        self.ready.add(numbers)
        self.expiry.watch(numbers)

    def requeue(self, numbers: Ranges, done: Done) -> None:
        limit, spent = self._host.settings.delivery_limit, Ranges()
        if limit is not None:
            spent = numbers.copy() if limit == 0 else spent
            for used, group in self._state.attempts.items():
                if used >= limit:
                    spent |= numbers & group
        self.remove(spent, "delivery_limit")
        numbers = numbers - spent

        def finish(_: object) -> None:
            self._returning -= numbers
            self.release(numbers)
            self.advance()
            done()

        self._returning |= numbers
        self._host.propose((commands.RETURN, numbers.bounds), finish)

    @property
    def limit(self) -> Limit | None:
        """For a queue that refuses publishes when full. Limits count ready messages only."""
        settings = self._host.settings
        count, size = settings.length_max, settings.bytes_max
        if settings.overflow == "drop-head" or (count is None and size is None):
            return None
        out = (self._out() & self._state.queued) - self._leaving
        return Limit(
            None if count is None else count + len(out),
            None if size is None else size + self._state.table.weigh(out),
            settings.dead_letters_overflow,
        )

    def _out(self) -> Ranges:
        """What consumers hold or are returning."""
        out = self._returning.copy()
        for consumer in self._consumers.by_key.values():
            out |= consumer.held
        return out

    def _drop_excess(self) -> None:
        settings, state, ready = self._host.settings, self._state, self.ready
        if settings.length_max is not None and len(ready) > settings.length_max:
            self.remove(ready.head(len(ready) - settings.length_max), "maxlen")
        if settings.bytes_max is None or state.queued_bytes <= settings.bytes_max:
            return
        not_ready = (self._out() | self._leaving | self.dispatcher.settling) & state.queued
        excess = state.queued_bytes - state.table.weigh(not_ready) - settings.bytes_max
        if excess > 0:
            self.remove(self._head_weighing(excess), "maxlen")

    def _head_weighing(self, body_bytes: int) -> Ranges:
        """The fewest messages from the front that have this many bytes, by doubling and halving."""

        def is_enough(count: int) -> bool:
            return self._state.table.weigh(self.ready.head(count)) >= body_bytes

        high = 1
        while high < len(self.ready) and not is_enough(high):
            high *= 2
        return self.ready.head(bisect_left(range(high), True, high // 2, key=is_enough))
