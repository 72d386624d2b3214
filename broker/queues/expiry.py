"""Finds ready messages whose time is up, wherever in the queue they are."""

import heapq
from collections.abc import Callable

from broker.queues.host import QueueHost, Timer
from broker.queues.ready import Ready
from broker.queues.state import QueueState
from broker.queues.table import PAGE_BITS, split_by_page
from broker.ranges import Ranges

PAGES_PER_SLICE = 32
# The timer is monotonic and deadlines are not, so look again now and then.
_WAIT_S_MAX = 60.0


class Expiry:
    """Keeps one deadline for each page of the table, the earliest in it, and none per message."""

    def __init__(
        self, host: QueueHost, state: QueueState, ready: Ready, on_due: Callable[[], None]
    ) -> None:
        self._host, self._state, self._ready, self._on_due = host, state, ready, on_due
        self._heap: list[tuple[int, int]] = []
        self._due_ms: dict[int, int] = {}
        self._timer: Timer | None = None
        self._timer_ms = 0

    def rescan(self) -> None:
        """Look at every page again, after the queue's TTL changed."""
        ttl_ms = self._host.settings.message_ttl_ms
        pages = self._state.table.pages
        self._due_ms = {key: 0 for key, page in pages.items() if ttl_ms is not None or page.ttls}
        self._heap = sorted((0, key) for key in self._due_ms)
        self._arm()

    def watch(self, numbers: Ranges) -> None:
        """These have become ready."""
        ttl_ms, pages = self._host.settings.message_ttl_ms, self._state.table.pages
        for run in numbers.runs():
            for key, start, stop in split_by_page(*run):
                if ttl_ms is not None or pages[key].ttls:
                    for _, _, deadline_ms in pages[key].deadlines(start, stop, ttl_ms):
                        self._schedule(key, deadline_ms)
        if self._heap:
            self._arm()

    def _schedule(self, key: int, deadline_ms: int) -> None:
        if deadline_ms < self._due_ms.get(key, deadline_ms + 1):
            self._due_ms[key] = deadline_ms
            heapq.heappush(self._heap, (deadline_ms, key))

    @property
    def is_due(self) -> bool:
        return bool(self._heap) and self._heap[0][0] <= self._host.wall_ms()

    def take_expired(self) -> Ranges:
        """One slice of what is due. If more is, `on_due` follows at once."""
        expired, now_ms = Ranges(), self._host.wall_ms()
        ttl_ms, pages = self._host.settings.message_ttl_ms, self._state.table.pages
        for _ in range(PAGES_PER_SLICE):
            if not self._heap or self._heap[0][0] > now_ms:
                break
            due_ms, key = heapq.heappop(self._heap)
            if self._due_ms.get(key) != due_ms:
                continue
            del self._due_ms[key]
            in_page = Ranges.span(key << PAGE_BITS, (key + 1) << PAGE_BITS)
            for run in self._ready.among(in_page).runs():
                for start, stop, deadline_ms in pages[key].deadlines(*run, ttl_ms):
                    if deadline_ms <= now_ms:
                        expired.add(start, stop)
                    else:
                        self._schedule(key, deadline_ms)
        self._arm()
        return expired

    def _arm(self) -> None:
        if len(self._heap) > 2 * len(self._state.table.pages) + 64:
            pages = self._state.table.pages
            self._due_ms = {key: due for key, due in self._due_ms.items() if key in pages}
            self._heap = sorted((due, key) for key, due in self._due_ms.items())
        if not self._heap or (self._timer and self._timer_ms <= self._heap[0][0]):
            return
        if self._timer:
            self._timer.cancel()
        self._timer_ms = self._heap[0][0]
        delay_s = (self._timer_ms - self._host.wall_ms()) / 1000
        self._timer = self._host.later(min(max(delay_s, 0.001), _WAIT_S_MAX), self._fire)

    def _fire(self) -> None:
        self._timer = None
        if self.is_due:
            self._on_due()
        else:
            self._arm()
