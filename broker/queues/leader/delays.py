"""Holds messages back until their time: after `x-delay`, or before a retry."""

from collections.abc import Callable

from broker.queues.leader.host import QueueHost
from broker.queues.leader.timetable import Timetable
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import page_span, split_by_page
from broker.ranges import Ranges

# A page whose messages fall due one by one is read again for each. Resting in proportion keeps
# that to a share of the core: among a million scattered times, a message is under a second late.
REST_PER_PAGE_S = 0.0003
# What falls due may go to the front, where it needs a commit and a read of its own. A trickle of
# those would keep a consumer from the ones before, so a sweep waits up to this long for them.
PATIENCE_MS = 500
PATIENCE_POLL_S = 0.005


class Delays:
    """Of two messages that are due, the earlier in the queue is never released second. So equal
    delays keep their order."""

    def __init__(
        self, host: QueueHost, state: QueueState, on_due: Callable[[Ranges], None]
    ) -> None:
        self._host = host
        self._state = state
        self._on_due = on_due
        self.timetable = Timetable(host, state.table, self._release)
        self._released_ms = host.wall_ms()  # Nothing that is pending was due by then.
        self.pending = Ranges()
        self.consumer_waits = False  # For the commit or the read of a ready message.

    def hold(self, numbers: Ranges) -> Ranges:
        """Keep those whose time has not come, and return them."""
        held = Ranges()
        by_ms = min(self._released_ms, self._host.wall_ms())
        for key, start, stop in split_by_page(numbers & self._state.delayed):
            page = self._state.table.pages[key]
            dues = page.dues[start - page.start : stop - page.start]
            later = [ms for ms in dues if ms > by_ms]
            if len(later) == len(dues):
                held.add(start, stop)
            elif later:
                held |= Ranges.of(n for n, ms in enumerate(dues, start) if ms > by_ms)
            if later:
                self.timetable.schedule(key, min(later))
        self.pending |= held
        self.timetable.arm()
        return held

    def _release(self) -> None:
        timetable = self.timetable
        due = list[int]()
        unfinished = 0
        is_soon = 0 <= self._host.wall_ms() - timetable.sweep_began_ms < PATIENCE_MS
        if self.consumer_waits and is_soon and not timetable.is_sweeping:
            timetable.arm(PATIENCE_POLL_S)
            return
        keys = timetable.take_due()
        by_ms = timetable.sweep_began_ms
        for key in keys:
            if pending := list(self.pending & page_span(key)):
                page = self._state.table.pages[key]
                dues, base = page.dues, page.start
                due += [number for number in pending if dues[number - base] <= by_ms]
                if later := [ms for number in pending if (ms := dues[number - base]) > by_ms]:
                    timetable.schedule(key, min(later))
                    unfinished += 1
        if not timetable.is_sweeping:
            self._released_ms = by_ms
        timetable.arm(unfinished * REST_PER_PAGE_S)
        released = Ranges.of(due)
        self.pending -= released
        self._on_due(released)
