"""One deadline for each page of the table, the earliest in it, and one timer for them all."""

import heapq
from collections.abc import Callable, Iterable

from broker.queues.leader.host import QueueHost, Timer
from broker.queues.replicated.table import PAGES_PER_SLICE, Table

# The timer is monotonic and deadlines are not, so look again now and then.
_WAIT_S_MAX = 60.0


class Timetable:
    """A sweep takes the pages that were due when it began, in the queue's order."""

    def __init__(self, host: QueueHost, table: Table, on_due: Callable[[], None]) -> None:
        self._host = host
        self._table = table
        self._on_due = on_due
        self._heap: list[tuple[int, int]] = []
        self._due_ms: dict[int, int] = {}
        self._sweep: list[int] = []
        self.sweep_began_ms = 0
        self.next_sweep = 0  # Sweeps are numbered as they begin.
        self._timer: Timer | None = None
        self._timer_ms = 0

    @property
    def is_due(self) -> bool:
        return bool(self._sweep or (self._heap and self._heap[0][0] <= self._host.wall_ms()))

    @property
    def next_ms(self) -> int | None:
        """No page is due before this."""
        return 0 if self._sweep else self._heap[0][0] if self._heap else None

    def is_due_by(self, time_ms: int) -> bool:
        return bool(self._sweep or (self._heap and self._heap[0][0] <= time_ms))

    @property
    def is_sweeping(self) -> bool:
        return bool(self._sweep)

    def has_finished(self, sweep: int) -> bool:
        return sweep < self.next_sweep - self.is_sweeping

    def restart(self, pages: Iterable[int]) -> None:
        """Make exactly these pages due."""
        self._due_ms = dict.fromkeys(pages, 0)
        self._heap = sorted((0, key) for key in self._due_ms)
        self.arm()

    def schedule(self, key: int, deadline_ms: int) -> None:
        """It takes effect at the next `arm`."""
        if deadline_ms < self._due_ms.get(key, deadline_ms + 1):
            self._due_ms[key] = deadline_ms
            heapq.heappush(self._heap, (deadline_ms, key))

    def take_due(self) -> list[int]:
        """One slice of a sweep. Each page stays off the timetable until it is scheduled again."""
        if not self._sweep:
            self.next_sweep += 1
            self.sweep_began_ms = self._host.wall_ms()
            while self._heap and self._heap[0][0] <= self.sweep_began_ms:
                due_ms, key = heapq.heappop(self._heap)
                if self._due_ms.get(key) == due_ms:
                    del self._due_ms[key]
                    self._sweep.append(key)
            self._sweep.sort()
        keys = self._sweep[:PAGES_PER_SLICE]
        self._sweep = self._sweep[PAGES_PER_SLICE:]
        return keys

    def arm(self, pause_s: float = 0) -> None:
        pages = self._table.pages
        if len(self._heap) > 2 * len(pages) + 64:
            self._due_ms = {key: due for key, due in self._due_ms.items() if key in pages}
            self._heap = sorted((due, key) for key, due in self._due_ms.items())
        if not self._heap and not self._sweep:
            return
        next_ms = 0 if self._sweep else self._heap[0][0]
        if self._timer and self._timer_ms <= next_ms:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_ms = next_ms
        delay_s = max((next_ms - self._host.wall_ms()) / 1000, pause_s, 0.001)
        self._timer = self._host.later(min(delay_s, _WAIT_S_MAX), self._fire)

    def _fire(self) -> None:
        self._timer = None
        if self.is_due:
            self._on_due()
        else:
            self.arm()
