"""Finds waiting messages whose time is up, wherever in the queue they are."""

from collections.abc import Callable

from broker.queues.leader.host import QueueHost
from broker.queues.leader.timetable import Timetable
from broker.queues.leader.waiting import Waiting
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import page_span, split_by_page
from broker.ranges import Ranges


class Expiry:
    def __init__(
        self, host: QueueHost, state: QueueState, waiting: Waiting, on_due: Callable[[], None]
    ) -> None:
        self._host = host
        self._pages = state.table.pages
        self._waiting = waiting
        self._table = state.table
        self.timetable = Timetable(host, state.table, on_due)

    def rescan(self) -> None:
        """Look at every page again, after the queue's TTL changed."""
        has_ttl = self._host.settings.message_ttl_ms is not None
        self.timetable.restart(key for key, page in self._pages.items() if has_ttl or page.ttls)

    def watch(self, numbers: Ranges) -> None:
        """Those of these that are waiting have just begun to, or their `x-delay` has ended."""
        ttl_ms, pages = self._host.settings.message_ttl_ms, self._pages
        if ttl_ms is None and not self._table.has_ttls(numbers):
            return
        for key, start, stop in split_by_page(self._waiting.ageing(numbers)):
            if ttl_ms is not None or pages[key].ttls:
                for _, _, deadline_ms in pages[key].deadlines(start, stop, ttl_ms):
                    self.timetable.schedule(key, deadline_ms)
        self.timetable.arm()

    def may_find_any_by(self, time_ms: int) -> bool:
        """Counting those that are still in their `x-delay`, and so not yet on the timetable."""
        delays, ttl_ms = self._waiting.delays, self._host.settings.message_ttl_ms
        return (
            self.timetable.is_due_by(time_ms)
            or (ttl_ms is not None and delays.timetable.is_due_by(time_ms - ttl_ms))
            or (delays.timetable.is_due_by(time_ms) and self._table.has_ttls(delays.pending))
        )

    def take_expired(self) -> Ranges:
        """One slice of what is due. If more is, `on_due` follows at once."""
        expired = Ranges()
        now_ms = self._host.wall_ms()
        ttl_ms = self._host.settings.message_ttl_ms
        for key in self.timetable.take_due():
            for run in self._waiting.ageing(page_span(key)).runs():
                for start, stop, deadline_ms in self._pages[key].deadlines(*run, ttl_ms):
                    if deadline_ms <= now_ms:
                        expired.add(start, stop)
                    else:
                        self.timetable.schedule(key, deadline_ms)
        self.timetable.arm()
        return expired
