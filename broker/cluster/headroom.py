"""Lets this node's leaders log a batch only if every replica's disk has room for it.

An alarm holds publishers, but any amount may be on its way by then. A batch that a majority cannot
store would never commit, and neither would the acks behind it, which are the only way out.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence

from broker.cluster.wire import Report
from broker.storage.room import Room

# A peer's report is taken to cover what was logged here this long before.
REPORT_LAG_S = 0.5


class Headroom:
    def __init__(self, room: Room, reports: Mapping[str, Report]) -> None:
        self._room, self._reports = room, reports
        self._loop = asyncio.get_running_loop()
        # The bytes logged for each peer in this period of REPORT_LAG_S, and in the one before.
        self._period = 0
        self._sent: Counter[str] = Counter()
        self._sent_before: Counter[str] = Counter()

    def take(self, peers: Sequence[str], body_bytes: int) -> bool:
        """Whether there is room here and on those peers. If so, the caller must log the batch."""
        if not self._room.fits(body_bytes):
            return False
        if (period := int(self._loop.time() / REPORT_LAG_S)) != self._period:
            self._sent_before = self._sent if period == self._period + 1 else Counter()
            self._period, self._sent = period, Counter()
        for peer in peers:
            if report := self._reports.get(peer):
                sent = self._sent[peer] + self._sent_before[peer]
                # Every node may be filling that disk. A single batch may still take more than a
                # share, or a large one would never pass.
                sharers = len(self._reports) + 1 if sent else 1
                if (sent + body_bytes) * sharers > report.room_bytes:
                    return False
        for peer in peers:
            self._sent[peer] += body_bytes
        return True
