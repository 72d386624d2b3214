"""Holds messages back until their time: after `x-delay`, or before a retry."""

from collections.abc import Callable

from broker.queues.host import QueueHost
from broker.queues.state import QueueState
from broker.queues.table import page_span, split_by_page
from broker.queues.timetable import Timetable
from broker.ranges import Ranges

# A page whose messages fall due one by one is read again for each. Resting in proportion keeps
# that to a share of the core: among a million scattered times, a message is under a second late.
REST_PER_PAGE_S = 0.0003


class Delays:
    def __init__(
        self, host: QueueHost, state: QueueState, on_due: Callable[[Ranges], None]
    ) -> None:
        self._host, self._state, self._on_due = host, state, on_due
        self._timetable = Timetable(host, state.table, self._release)
        self.pending = Ranges()

    def hold(self, numbers: Ranges) -> Ranges:
        """Keep those whose time may not have come, and return them."""
        held, now_ms = Ranges(), self._host.wall_ms()
        for key, start, stop in split_by_page(numbers & self._state.delayed):
            page = self._state.table.pages[key]
            dues = page.dues[start - page.start : stop - page.start]
            if max(dues) > now_ms:
                held.add(start, stop)
                self._timetable.schedule(key, min(dues))
        self.pending |= held
        self._timetable.arm()
        return held

    def _release(self) -> None:
        due, now_ms, unfinished = list[int](), self._host.wall_ms(), 0
        for key in self._timetable.take_due(now_ms):
            if pending := self.pending & page_span(key):
                page = self._state.table.pages[key]
                dues, base = page.dues, page.start
                due += [number for number in pending if dues[number - base] <= now_ms]
                if later := [ms for number in pending if (ms := dues[number - base]) > now_ms]:
                    self._timetable.schedule(key, min(later))
                    unfinished += 1
        self._timetable.arm(unfinished * REST_PER_PAGE_S)
        released = Ranges.of(sorted(due))
        self.pending -= released
        self._on_due(released)
