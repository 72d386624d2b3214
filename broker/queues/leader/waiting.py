"""The queued messages that no consumer has: ready, or parked behind their key or a delay."""

from collections.abc import Callable, Iterator

from broker.queues.leader.delays import Delays
from broker.queues.leader.host import QueueHost
from broker.queues.leader.keys import Keys
from broker.queues.leader.ready import Ready
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges


class Waiting:
    """The messages that no consumer holds: ready, delayed, or behind their key."""

    def __init__(
        self,
        host: QueueHost,
        state: QueueState,
        wake: Callable[[], None],
        on_due: Callable[[Ranges], None],
    ) -> None:
        self._host = host
        self._state = state
        self._wake = wake
        self._on_due = on_due
        self.ready = Ready(state, host.settings.priority_default)
        self.keys, self.delays = Keys(state), Delays(host, state, self._end_delay)
        self._parked = Ranges()  # Held by `keys`, by `delays` or by both.
        self._sorting_resumes = False

    def __len__(self) -> int:
        return self.ready.count + len(self._parked)

    @property
    def has_any(self) -> bool:
        return bool(self.ready.count or self._parked.bounds)

    @property
    def due_count(self) -> int:
        """What listings call ready. A message behind its key waits only for consumers."""
        return len(self) - len(self.delays.pending) if self._parked.bounds else self.ready.count

    @property
    def lowest_due(self) -> int | None:
        """The first whose body may soon be wanted."""
        return self.ready.lowest_with(self.keys.behind) if self.has_any else None

    def inherit(self, numbers: Ranges) -> None:
        """As `add`, for a new leader: those that are first of their key are known at once."""
        self.add(numbers)
        while self.keys.is_busy:
            self._unpark(self.keys.work() - self.delays.pending)

    def add(self, numbers: Ranges, *, returning: bool = False) -> None:
        """One that is `returning` from a consumer is still the first of its key."""
        if self._state.keyed.bounds and not returning:
            self._parked |= self.keys.hold(numbers)
        if self._state.delayed.bounds:
            self._parked |= self.delays.hold(numbers)
        self.ready.add(numbers - self._parked if self._parked.bounds else numbers)

    def remove(self, numbers: Ranges) -> None:
        self.ready.remove(numbers)
        if self._parked:
            self._parked -= numbers
            self.keys.behind -= numbers
            self.delays.pending -= numbers

    def among(self, numbers: Ranges) -> Ranges:
        found = self.ready.among(numbers)
        return found | (numbers & self._parked) if self._parked else found

    def ageing(self, numbers: Ranges) -> Ranges:
        """As `among`, less those still in their `x-delay`, whose TTL has not begun."""
        found = self.among(numbers)
        if self.delays.pending:
            found -= (found & self.delays.pending) - self._state.seen
        return found

    def between(self, start: int, stop: int, count: int) -> tuple[Ranges, int]:
        """The lowest `count` with numbers in this span, and how many there are in it."""
        groups = [group.between(start, stop) for group in (*self.ready.lanes, self._parked)]
        lowest = Ranges()
        for group in groups:
            lowest = (lowest | group.head(count)).head(count)
        return lowest, sum(map(len, groups))

    def head(self, count: int) -> Ranges:
        """The `count` that a limit drops first."""
        head = self.ready.head(count)
        return (head | self._parked.head(count)).head(count) if self._parked else head

    def in_order(self) -> Iterator[tuple[str, Ranges]]:
        """Every message with its state, those that would go out soonest first."""
        yield from (("ready", lane) for lane in self.ready.lanes)
        yield "behind", self.keys.behind - self.delays.pending
        yield "delayed", self.delays.pending

    def sort_by_key(self) -> bool:
        """Free what has become the first of its key. If there is more to do, `wake` follows."""
        if not self.keys.is_busy:
            return True
        if not self._sorting_resumes:
            self._unpark(self.keys.work() - self.delays.pending)
            if self.keys.is_busy:
                self._sorting_resumes = True
                self._host.later(0, self._resume_sorting)
        return not self.keys.is_busy

    def _resume_sorting(self) -> None:
        self._sorting_resumes = False
        self._wake()

    def _end_delay(self, numbers: Ranges) -> None:
        self._unpark(numbers - self.keys.behind)
        self._on_due(numbers)

    def _unpark(self, numbers: Ranges) -> None:
        self._parked -= numbers
        self.ready.add(numbers)
