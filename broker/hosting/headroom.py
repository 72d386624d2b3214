"""Lets this node's leaders log a batch only if every replica's disk has room for it.

An alarm holds publishers, but any amount may be on its way by then. A batch that a majority cannot
store would never commit, and neither would the acks behind it, which are the only way out.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping

from broker.peers.wire import Report
from broker.storage.room import Room

# A peer's report is taken to cover what was logged here this long before.
REPORT_LAG_S = 0.5
_HERE = ""


class Headroom:
    def __init__(self, room: Room, reports: Mapping[str, Report]) -> None:
        self._room = room
        self._reports = reports
        self._loop = asyncio.get_running_loop()
        # The bytes logged for each node in this period of REPORT_LAG_S, and in the one before.
        self._period = 0
        self._sent = defaultdict[str, int](int)
        self._sent_before = defaultdict[str, int](int)

    def take(self, peers: Collection[str], body_bytes: int) -> bool:
        """Whether there is room here and on those peers. If so, the caller must log the batch."""
        if not self._room.fits(body_bytes):
            return False
        if (period := int(self._loop.time() / REPORT_LAG_S)) != self._period:
            self._sent_before = self._sent if period == self._period + 1 else defaultdict(int)
            self._period = period
            self._sent = defaultdict(int)
        if not self._reports:
            return True
        if not self._is_within_share(_HERE, body_bytes, self._room.shared_bytes, self._room.is_low):
            return False
        for peer in peers:
            report = self._reports.get(peer)
            if report and not self._is_within_share(
                peer, body_bytes, report.room_bytes, "disk" in report.alarms
            ):
                return False
        for node in _HERE, *peers:
            self._sent[node] += body_bytes
        return True

    def _is_within_share(self, node: str, body_bytes: int, room_bytes: int, is_low: bool) -> bool:
        """Every node's leaders may be filling that disk at once, so each gets an equal share."""
        sent = self._sent[node] + self._sent_before[node]
        if not sent and not is_low:  # Or a large batch could wait for ever, with no alarm.
            return body_bytes <= room_bytes
        return (sent + body_bytes) * (len(self._reports) + 1) <= room_bytes
