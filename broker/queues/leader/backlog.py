"""The leader's decisions about which messages stay: settling, requeueing, expiry and limits.

Only the leader knows which messages consumers hold, so it decides, and logs explicit ranges.
"""

from collections.abc import Callable, Iterator

from broker.protocol.message import ANY_BACKOFF, DEFAULT_BACKOFF_MS
from broker.queues.leader.consumers import Consumers
from broker.queues.leader.dispatcher import Dispatcher
from broker.queues.leader.expiry import Expiry
from broker.queues.leader.host import QueueHost, Timer
from broker.queues.leader.overflow import excess_of
from broker.queues.leader.waiting import Waiting
from broker.queues.replicated import commands
from broker.queues.replicated.admission import Limit
from broker.queues.replicated.outbox import REDRIVE
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import MESSAGES_PER_SLICE
from broker.ranges import Ranges

Done = Callable[[], object]

ACK_WAIT_S = 0.005
DOUBT_S = 0.2  # Between looks at a limit that may have been lifted.


class Backlog:
    """A queued message is waiting, held by a consumer, returning, or leaving."""

    def __init__(self, host: QueueHost, state: QueueState, consumers: Consumers) -> None:
        self._host = host
        self._state = state
        self._consumers = consumers
        self.waiting = Waiting(host, state, self.advance, self._on_due)
        self._leaving = Ranges()
        self.dispatcher = Dispatcher(
            host, state, self.waiting, self._leaving, consumers, self.advance
        )
        self.expiry = Expiry(host, state, self.waiting, self.advance)
        self._uninherited = state.table.slices()
        # While consumers have yet to claim what they hold, `waiting` overstates: decide nothing.
        self.frozen = True
        # While the queue is about to end, no message expires or overflows, so the outbox empties.
        self.is_closing = False
        self.deaths_uncommitted = self.restores_uncommitted = 0
        self.dropped: dict[str, int] = {}  # Messages that went nowhere, by cause.
        self._returning = Ranges()
        self._postponing = Ranges()
        self._dropping = False  # Whether a full slice of overflow awaits its commit.
        self._acked = Ranges()  # Leaving, and not yet logged.
        self._on_acked: list[Done] = []
        self._ack_timer: Timer | None = None
        self._doubt_timer: Timer | None = None

    def inherit(self) -> bool:
        """Take in a slice of what earlier leaders left. Use nothing else until it returns True."""
        if self._uninherited:
            span = self._uninherited.pop(0)
            self.waiting.inherit(self._state.queued & span)
            # No earlier leader can have delivered what is still behind its key.
            self.dispatcher.redelivered -= self.waiting.keys.behind & span
        if not self._uninherited:
            self.expiry.rescan()
        return not self._uninherited

    def advance(self) -> None:
        """Do whatever has become possible."""
        if self._prepare():
            self._dispatch()

    def set_closing(self, wanted: bool) -> None:
        """It closes only once all that its limits have taken so far has been dealt with."""
        if wanted and not self.is_closing:
            self.apply_limits()
            is_behind = self.frozen or self.expiry.timetable.is_due or self.owes_letters
            self.is_closing = not is_behind
        elif self.is_closing and not wanted:
            self.is_closing = False
            self.advance()

    def apply_limits(self, last_sweep: int | None = None) -> None:
        """For a queue that is to end or be purged, where nothing later can make up for a limit put
        off. So its overflow does not wait for requeues, or for what consumers have room for.
        Nor does it wait for expiry beyond `last_sweep`, of which there may always be more."""
        self.is_closing = False  # That end may be called off. If not, it closes again.
        self.advance()
        host = self._host
        has_target = host.settings.dead_letter_exchange is not None
        if has_target and not self.frozen and not host.may_lack_a_policy():
            self.remove(self._spared(), "delivery_limit")
            if self.waiting.has_any and not self._awaits_expiry(last_sweep):
                self._drop_excess()

    def _awaits_expiry(self, last_sweep: int | None) -> bool:
        timetable = self.expiry.timetable
        return timetable.is_due and (last_sweep is None or not timetable.has_finished(last_sweep))

    @property
    def owes_letters(self) -> bool:
        """Whether some queued messages may have yet to become dead letters."""
        if self._host.may_lack_a_policy():
            # It may have missed any limit, and it hears no reject while its node catches up.
            return bool(self._state.queued)
        if self._host.settings.dead_letter_exchange is None:
            return False
        return self.expects_any or self.is_past_a_limit()

    def is_past_a_limit(self, last_sweep: int | None = None) -> bool:
        """Whether a limit may have yet to take some of the waiting messages."""
        return bool(
            self.waiting
            and (
                self._awaits_expiry(last_sweep)
                or self._spared()
                or (self._host.settings.drops_head and self._excess())
            )
        )

    @property
    def expects_any(self) -> bool:
        """Whether a requeue or a restore has yet to commit. Its messages may be past any limit
        already, and no limit looks at them until they wait."""
        return bool(self.returning_count or self.restores_uncommitted)

    def _on_last_attempt(self, numbers: Ranges) -> Ranges:
        """Those of these that a requeue takes past the delivery limit."""
        limit = self._host.settings.delivery_limit
        last = numbers.copy() if limit == 0 else Ranges()
        for used, group in self._state.attempts.items():
            if limit is not None and used >= limit:
                last |= numbers & group
        return last

    def _spared(self) -> Ranges:
        """The waiting messages that were requeued past the delivery limit."""
        limit = self._host.settings.delivery_limit
        spared = Ranges()
        for used, group in self._state.attempts.items():
            if limit is not None and used > limit:
                spared |= self.waiting.among(group)
        return spared

    def _excess(self) -> Ranges:
        return excess_of(self.waiting, self._state, self._host.settings, self._elsewhere)

    def add(self, numbers: Ranges) -> None:
        # Dispatch comes before their expiry: a TTL of 0 means "now or never".
        may_dispatch = self._prepare()
        self.waiting.add(numbers)
        if may_dispatch and self.waiting.sort_by_key():
            self._dispatch()
        if self.waiting.has_any:
            self.expiry.watch(numbers)

    def add_restored(self, numbers: Ranges) -> None:
        """Their TTLs began long ago, so unlike new messages they expire before any dispatch."""
        self.dispatcher.redelivered |= numbers & self._state.seen
        self.waiting.add(numbers)
        self.expiry.watch(numbers)
        self.advance()

    def _on_due(self, numbers: Ranges) -> None:
        self.expiry.watch(numbers)
        self.advance()

    def _prepare(self) -> bool:
        """Returns whether it is safe to dispatch."""
        if self.frozen:
            return False
        if self.expiry.timetable.is_due:
            if not self.is_closing and self._may_apply_limits():
                self.remove(self.expiry.take_expired(), "expired")
            if self.expiry.timetable.is_due:
                return False
        # Returning messages go out ahead of newer ones.
        return self.waiting.sort_by_key() and not self._returning.bounds

    def _dispatch(self) -> None:
        finished = self.dispatcher.dispatch()
        self.waiting.delays.consumer_waits = not finished
        if finished and self.waiting.has_any:
            self._drop_excess()

    def _drop_excess(self) -> None:
        if self._host.settings.drops_head and not self._dropping and not self.is_closing:
            excess = self._excess()
            if excess and self._may_apply_limits():
                self._dropping = len(excess) == MESSAGES_PER_SLICE
                self.remove(excess, "maxlen", self._drop_more if self._dropping else None)

    def _may_apply_limits(self) -> bool:
        """If not, `advance` follows."""
        if not self._host.may_lack_a_policy():
            return True
        if self._doubt_timer:
            self._doubt_timer.cancel()
        self._doubt_timer = self._host.later(DOUBT_S, self.advance)
        return False

    def _drop_more(self) -> None:
        self._dropping = False
        self.advance()

    def remove(self, numbers: Ranges, reason: str | None = None, done: Done | None = None) -> None:
        """Settle these messages. With a reason, dead-letter them if the queue does that."""
        if reason == REDRIVE or (reason and self._may_dead_letter(numbers)):
            if numbers or done:
                command = commands.DeadLetter(numbers.bounds, reason, self._host.wall_ms())
                self._log_removal(numbers, command, done)
        elif numbers or done:
            if reason:
                self.count_dropped(reason, len(numbers))
            self._log_removal(numbers, commands.Remove(numbers.bounds), done)

    def _may_dead_letter(self, numbers: Ranges) -> bool:
        """In doubt they wait in the outbox, until the node knows whether they have a target."""
        has_target = self._host.settings.dead_letter_exchange is not None
        return has_target or (bool(numbers) and self._host.may_lack_a_policy())

    def count_dropped(self, cause: str, count: int) -> None:
        if count:
            self.dropped[cause] = self.dropped.get(cause, 0) + count

    def purge(self, token: int, span: Ranges, letters: Ranges) -> None:
        """Drop these dead letters, and the waiting messages in this span."""
        numbers = self.waiting.among(span) | ((self._returning | self._postponing) & span)
        self._log_removal(numbers, commands.Purge(token, numbers.bounds, letters.bounds), None)

    def discard(self, token: int, numbers: Ranges) -> None:
        """Drop these messages, whatever their state."""
        numbers = numbers & self._state.queued
        if numbers:
            self._log_removal(numbers, commands.Discard(token, numbers.bounds), None)

    def _log_removal(self, numbers: Ranges, command: commands.Command, done: Done | None) -> None:
        def finish(_: object) -> None:
            if is_death:
                self.deaths_uncommitted -= 1
                self._host.on_dead_letters()
            on_removed()

        is_death = isinstance(command, commands.DeadLetter)
        self.deaths_uncommitted += is_death
        self.waiting.remove(numbers)
        self._leaving |= numbers
        on_removed = self._before_removal(numbers, [done] if done else [])
        self._host.propose(command, finish, sync=is_death or self._state.outlives_restart(numbers))

    def _before_removal(self, numbers: Ranges, waiters: list[Done]) -> Done:
        """For messages that are leaving. Returns what to call once their removal is applied."""

        def on_removed() -> None:
            self._leaving -= numbers
            if self.dispatcher.redelivered.bounds:
                self.dispatcher.redelivered -= numbers
            if keys:
                self.waiting.keys.on_gone(keys)
                self.advance()
            for done in waiters:
                done()

        keys = self.dispatcher.prepare_successors(numbers)
        return on_removed

    def ack(self, numbers: Ranges, unheld: Ranges, done: Done) -> None:
        """They share the next publish's entry, if one comes soon and no key is waiting for them.
        Those that are `unheld` by their consumer may have gone back to wait."""
        if unheld.bounds:
            self.waiting.remove(unheld)
        self._leaving |= numbers
        self._acked |= numbers
        self._on_acked.append(done)
        if self._ack_timer is None:
            wait_s = 0 if self.waiting.keys.behind else ACK_WAIT_S
            self._ack_timer = self._host.later(wait_s, self._log_acks)

    def take_acks(self) -> tuple[Ranges, Done] | None:
        """For the caller to log, and then to call back."""
        if self._ack_timer is None:
            return None
        self._ack_timer.cancel()
        acked, waiters = self._acked, self._on_acked
        self._acked = Ranges()
        self._on_acked = []
        self._ack_timer = None
        return acked, self._before_removal(acked, waiters)

    def _log_acks(self) -> None:
        if acks := self.take_acks():
            acked, on_removed = acks
            sync = self._state.outlives_restart(acked)
            self._host.propose(commands.Remove(acked.bounds), lambda _: on_removed(), sync=sync)

    def release(self, numbers: Ranges) -> None:
        """Have delivered messages wait again, at no cost in attempts."""
        numbers = (numbers & self._state.queued) - self._leaving
        self.dispatcher.redelivered |= numbers
        self.waiting.add(numbers, returning=True)
        self.expiry.watch(numbers)

    def requeue(self, numbers: Ranges, delay_ms: int | None, done: Done) -> None:
        """They use an attempt, then wait for `delay_ms`, or else as the queue's back-off says."""
        has_limit = self._host.settings.delivery_limit is not None
        applies = has_limit and not self._host.may_lack_a_policy()
        spent = self._on_last_attempt(numbers) if applies else Ranges()
        self.remove(spent, "delivery_limit")
        self._take_back(numbers - spent, delay_ms, done, counts=True)

    def postpone(self, numbers: Ranges, delay_ms: int | None, done: Done) -> None:
        """For a requeue that an earlier leader may have logged: the wait, without the attempt."""
        numbers = self.waiting.ready.among(numbers)
        self.waiting.remove(numbers)
        self._take_back(numbers, delay_ms, done, counts=False)

    def _take_back(self, numbers: Ranges, delay_ms: int | None, done: Done, counts: bool) -> None:
        def finish(_: object) -> None:
            self._returning -= numbers
            self._postponing -= numbers
            self.release(numbers)
            self.advance()
            done()

        now_ms = self._host.wall_ms() + 1  # It is rounded down, and a retry is never early.
        for group, wait_ms in self._waits(numbers, delay_ms):
            if group and wait_ms:
                self._postponing |= group
                self._host.propose(commands.Postpone(group.bounds, now_ms + wait_ms))
        self._returning |= numbers - self._postponing
        self._host.propose(commands.Return(numbers.bounds if counts else ()), finish)

    def _waits(self, numbers: Ranges, delay_ms: int | None) -> Iterator[tuple[Ranges, int]]:
        steps_ms = self._host.settings.backoff_ms
        if delay_ms == ANY_BACKOFF:
            steps_ms = steps_ms or DEFAULT_BACKOFF_MS
        elif delay_ms is not None:
            steps_ms = (delay_ms,)
        if steps_ms:
            for used, group in self._state.attempts.items():
                yield numbers & group, steps_ms[min(used, len(steps_ms) - 1)]
                numbers = numbers - group
            yield numbers, steps_ms[0]

    def limit(self, for_letters: bool) -> Limit | None:
        """For a queue that refuses publishes when full. It counts waiting messages, not unacked.

        While dead letters are stuck they count too, and the queue refuses whatever its `overflow`,
        since making room would only add to them.
        """
        settings, state = self._host.settings, self._state
        count, size = settings.length_max, settings.bytes_max
        if count is None and size is None:
            return None
        is_stuck = self._host.letters_are_stuck
        if settings.overflow == "drop-head" and not is_stuck:
            return None
        out = (self._out() & state.queued) - self._leaving
        extra_count = len(out)
        extra_bytes = 0 if size is None else state.table.weigh(out)
        # Two full queues that dead-letter into each other must move again once one is consumed.
        if is_stuck and (self.waiting or not for_letters):
            extra_count -= len(state.outbox)
            extra_bytes -= state.outbox_bytes
        dead_letters = settings.dead_letters_overflow and not is_stuck and not self.is_closing
        if dead_letters and for_letters and self._host.may_lack_a_policy():
            dead_letters = False  # Their source gives them up if they are passed on.
        return Limit(
            None if count is None else count + extra_count,
            None if size is None else size + extra_bytes,
            dead_letters,
            keeps_order=for_letters and not dead_letters,  # A refused letter comes again.
        )

    @property
    def has_waiting(self) -> bool:
        """Counting those on their way back from a consumer."""
        return bool(self.waiting or self._returning or self._postponing)

    @property
    def returning_count(self) -> int:
        """Of those whose requeue has yet to commit."""
        return len((self._returning | self._postponing) & self._state.queued)

    @property
    def oldest(self) -> int | None:
        """Of the messages that are ready or unacked."""
        return self.waiting.ready.lowest_with(self._out() & self._state.queued)

    def _out(self) -> Ranges:
        """What consumers hold or are returning."""
        out = self._returning | self._postponing
        for consumer in self._consumers.by_key.values():
            out |= consumer.held
        return out

    def _elsewhere(self) -> Ranges:
        return (self._out() | self._leaving | self.dispatcher.settling) & self._state.queued
