"""Decides when a queue ends by itself, or by a conditional delete.

The decision is a tombstone in the queue's own log. It takes effect only on an empty outbox, and no
leader takes a publish after it. So whichever leader applies it can delete the queue from the
catalog at leisure, and nothing goes with the queue that the decision did not know of.
"""

from collections.abc import Callable
from dataclasses import dataclass

from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.queues.leader.backlog import Backlog, Done
from broker.queues.leader.host import QueueHost, Timer
from broker.queues.leader.intake import Intake
from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState

# How long a client that is waiting for a queue to go gives its dead letters to leave.
LETTERS_GRACE_S = 1.0
REVIEW_S = 0.005
REVIEW_S_MAX = 0.5
# A timer that is later than this has slept through whatever clients sent meanwhile.
OVERSLEPT_S = 1.0
WOKEN_GRACE_S = 0.5


@dataclass(eq=False, slots=True)
class ConditionalDelete:
    if_unused: bool
    if_empty: bool
    done: Callable[[BrokerError | None], None]
    deadline: float


class Lifetime:
    """Decides when a queue ends: by `x-expires`, by auto-delete or on request."""

    def __init__(
        self,
        host: QueueHost,
        state: QueueState,
        backlog: Backlog,
        intake: Intake,
        label: str,
        on_decided: Done,
    ) -> None:
        self._host = host
        self._state = state
        self._backlog = backlog
        self._intake = intake
        self._label = label
        self._on_decided = on_decided
        self.is_deciding = False  # Whether a tombstone awaits its commit.
        self._in_use = True
        self._is_abandoned = self._has_expired = False
        self._deletes: list[ConditionalDelete] = []
        self._watchers: list[Done] = []
        self._unused_timer: Timer | None = None
        self._used_at = host.now()
        self._review_timer: Timer | None = None

    def on_consumers(self, in_use: bool, is_abandoned: bool) -> None:
        """An auto-delete queue `is_abandoned` once its consumers have come and gone."""
        self._is_abandoned = is_abandoned
        if in_use != self._in_use:
            self._in_use = in_use
            self.note_use()
        else:
            self._review()

    @property
    def is_quiet(self) -> bool:
        """Whether only the `x-expires` clock could end the queue."""
        is_ending = self.is_deciding or self._is_abandoned or self._has_expired
        return not (is_ending or self._deletes or self._in_use or self._state.has_tombstone)

    @property
    def unused_s(self) -> float:
        return self._host.now() - self._used_at

    def note_use(self, ago_s: float = 0.0) -> None:
        """Restart the `x-expires` clock, which runs while nobody is subscribed."""
        self._used_at = self._host.now() - ago_s
        self._has_expired = False
        if self._unused_timer:
            self._unused_timer.cancel()
        expires_ms = self._host.settings.expires_ms
        if expires_ms is not None and not self._in_use:
            # The request that woke a dormant queue must have the time to arrive.
            delay_s = max(expires_ms / 1000 - ago_s, WOKEN_GRACE_S if ago_s else 0)
            due_at = self._host.now() + delay_s
            self._unused_timer = self._host.later(delay_s, lambda: self._expire(due_at))
        self._review()

    def _expire(self, due_at: float) -> None:
        host = self._host
        # A client may have been using the queue all along, through a node that stands still.
        if host.now() - due_at > OVERSLEPT_S or not host.hears_everyone():
            self.note_use()
        else:
            self._has_expired = True
            self._review()

    def delete(
        self, if_unused: bool, if_empty: bool, done: Callable[[BrokerError | None], None]
    ) -> None:
        """`done` gets None once the tombstone stands, or else the reason for refusing."""
        if self._state.has_tombstone:
            done(None)
        else:
            deadline = self._host.now() + LETTERS_GRACE_S
            self._deletes.append(ConditionalDelete(if_unused, if_empty, done, deadline))
            self._review()

    def when_settled(self, done: Done) -> None:
        """Call back once an abandoned queue has its tombstone, if that takes only a moment."""
        if self._is_abandoned and not self._state.has_tombstone:
            self._watchers.append(done)
            self._host.later(LETTERS_GRACE_S, self._tell_watchers)
        else:
            done()

    def _tell_watchers(self) -> None:
        while self._watchers:
            self._watchers.pop(0)()

    def _review(self, pause_s: float = REVIEW_S) -> None:
        if self.is_deciding or self._state.has_tombstone:
            return
        if self._has_expired and self._host.may_lack_a_policy():
            self.note_use()  # It may have been lifted, also while dead letters held the end up.
            return
        if self._review_timer:
            self._review_timer.cancel()
        for delete in list(self._deletes):
            if objection := self._objection_to(delete):
                self._deletes.remove(delete)
                delete.done(PreconditionFailed(f"{self._label} {objection}"))
            elif self._host.now() >= delete.deadline:
                self._deletes.remove(delete)  # Its caller asks again, if its client still waits.
                delete.done(Unavailable(f"{self._label} has yet to apply its limits"))
        is_due = bool(self._deletes) or self._is_abandoned or self._has_expired
        # While letters are stuck the end is far off, so the queue goes on as usual.
        self._backlog.set_closing(
            is_due and not self._host.letters_are_stuck and not self._delays()
        )
        if self._backlog.is_closing and not self._state.outbox:
            self.is_deciding = True
            self._host.propose(commands.Tombstone(), self._on_applied)
        elif is_due:
            next_s = min(2 * pause_s, REVIEW_S_MAX)
            self._review_timer = self._host.later(pause_s, lambda: self._review(next_s))

    def _objection_to(self, delete: ConditionalDelete) -> str | None:
        if delete.if_unused and self._in_use:
            return "in use"
        if delete.if_empty and (self._backlog.has_waiting or self._intake.uncommitted_count):
            return "not empty"
        if self._host.now() >= delete.deadline and self._state.outbox:
            return f"not empty: {len(self._state.outbox)} dead letters are on their way"
        return None

    def _delays(self) -> bool:
        """Whether only `x-expires` would end it, while it holds messages that are about to be
        dead-lettered. Such a queue is a timer, and its expiry is meant to clear up after them."""
        settings, backlog = self._host.settings, self._backlog
        if self._deletes or self._is_abandoned:
            return False
        if settings.dead_letter_exchange is None and not self._host.may_lack_a_policy():
            return False
        period_ms = settings.expires_ms or 0
        if self._intake.awaits_any_with_ttl(period_ms):
            return True  # It would be confirmed just ahead of the tombstone.
        if backlog.expects_any:
            return True  # Their TTLs are watched only once they wait.
        soon_ms = self._host.wall_ms() + period_ms
        return bool(backlog.waiting) and backlog.expiry.may_find_any_by(soon_ms)

    def _on_applied(self, _: object) -> None:
        self.is_deciding = False
        if self._state.has_tombstone:
            self._host.on_tombstone()
            while self._deletes:
                self._deletes.pop().done(None)
            self._tell_watchers()
        self._on_decided()
