"""The messages waiting for a consumer, in the order that they will go out."""

from collections.abc import Iterable

from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges


class Ready:
    """A lane for each priority. Within one the oldest goes first, so a returned message goes
    back to its place."""

    def __init__(self, state: QueueState, default_priority: int) -> None:
        self._state = state
        self._default = default_priority
        self._lanes: dict[int, Ranges] = {}  # Highest priority first; none is empty.
        self.count = 0

    @property
    def lanes(self) -> Iterable[Ranges]:
        return self._lanes.values()

    @property
    def front(self) -> Ranges:
        """The lane that is served next."""
        return next(iter(self._lanes.values()))

    def lowest_with(self, others: Ranges) -> int | None:
        """The lowest number here or among the others."""
        return min((group.first for group in (*self.lanes, others) if group), default=None)

    def add(self, numbers: Ranges) -> None:
        for priority, marked in self._state.priorities.items():
            if found := numbers & marked:
                self._add_to_lane(priority, found)
                numbers = numbers - found
        if numbers.bounds:
            self._add_to_lane(self._default, numbers)

    def _add_to_lane(self, priority: int, numbers: Ranges) -> None:
        if (lane := self._lanes.get(priority)) is not None:
            self.count -= len(lane)
            lane |= numbers
        else:
            lane = self._lanes[priority] = numbers.copy()
            if len(self._lanes) > 1:
                self._lanes = dict(sorted(self._lanes.items(), reverse=True))
        self.count += len(lane)

    def remove(self, numbers: Ranges) -> None:
        self.count = 0
        for priority, lane in list(self._lanes.items()):
            lane -= numbers
            if lane.bounds:
                self.count += len(lane)
            else:
                del self._lanes[priority]

    def head(self, count: int) -> Ranges:
        """The next `count` to go out."""
        head = Ranges()
        for lane in self._lanes.values():
            head |= lane.head(count - len(head))
        return head

    def among(self, numbers: Ranges) -> Ranges:
        found = Ranges()
        for lane in self._lanes.values():
            found |= lane & numbers
        return found
