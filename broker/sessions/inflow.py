"""Bounds what a node has read from all its clients and not yet stored.

Input is unfinished (part of a message, or an open transaction), which only more reading can end, or
pending, which the node ends by itself. While the sum is over the budget, a connection that holds
more than a little is not read. That alone could leave the budget full of half-read messages for
ever, so one connection at a time has the turn, and is read until it has finished something.

A sender that is slow in its turn passes it on. What it holds then stays, so once such input
reaches twice the budget, the slow sender that holds the most is closed.
"""

import asyncio
from collections.abc import Callable

from broker.turn import Turn

# Any connection may hold this much, so that small messages and acks pass whatever others do. It is
# no less than one read of a socket.
FREE_BYTES = 256 << 10
BUDGET_BYTES_MIN = 16 << 20
BUDGET_BYTES_MAX = 256 << 20
# What a message or a waiting method is taken to cost in memory beside its own bytes.
ITEM_BYTES = 200
# A sender is slow if it adds less than FREE_BYTES in this time.
TURN_S = 0.5
SLOW_GRACE_S = 5.0
BUSY_READ_BYTES = 16 << 10
TOO_SLOW = "the node is short of memory, and this connection's unfinished input came too slowly"


def input_bytes_max(memory_bytes_max: int) -> int:
    return min(max(memory_bytes_max // 8, BUDGET_BYTES_MIN), BUDGET_BYTES_MAX)


class Inlet:
    """One connection's account. Its owner reads only while it `is_open`."""

    def __init__(
        self, inflow: "Inflow", on_change: Callable[[], None], on_evicted: Callable[[], None]
    ) -> None:
        self._inflow = inflow
        self.on_change = on_change
        self.on_evicted = on_evicted
        self.unfinished_bytes = self.pending_bytes = 0
        self.has_room = True
        self._is_resting = False
        self.is_hindered = False  # The node has another reason not to read it.

    @property
    def is_open(self) -> bool:
        return self.has_room and not self._is_resting

    def read(self, data: bytes, act: Callable[[bytes], None], turn: Turn) -> None:
        """The loop may read megabytes from one socket in a turn, and small requests make that a lot
        of work. So a busy socket rests for the remainder of a turn that has grown long."""
        if len(data) < BUSY_READ_BYTES:
            act(data)
            return
        turn.watch()
        act(data)
        if turn.is_long():
            self._set_resting(True)
            turn.next(lambda: self._set_resting(False))

    def _set_resting(self, is_resting: bool) -> None:
        self._is_resting = is_resting
        self.on_change()

    def update(self, unfinished_bytes: int, pending_bytes: int) -> None:
        if unfinished_bytes != self.unfinished_bytes or pending_bytes != self.pending_bytes:
            self._inflow.update(self, unfinished_bytes, pending_bytes)


class Inflow:
    """The node's budget for input, which its connections share."""

    def __init__(self, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._unfinished_bytes = self._pending_bytes = 0
        # Pending input beyond what its connection could have with the budget full and no turn.
        self._excess_bytes = 0
        self._waiting: dict[Inlet, None] = {}  # The longest first.
        self._slow_since: dict[Inlet, float] = {}
        self._turn: Inlet | None = None
        self._turn_began_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._orphans: list[Callable[[], int]] = []
        self._orphaned_bytes = 0  # As last weighed.

    def held_bytes(self) -> int:
        self._orphans = [weigh for weigh in self._orphans if weigh()]
        self._orphaned_bytes = sum(weigh() for weigh in self._orphans)
        return self._unfinished_bytes + self._pending_bytes + self._orphaned_bytes

    @property
    def can_adopt(self) -> bool:
        return self._orphaned_bytes <= self._bytes_max

    def adopt(self, weigh: Callable[[], int]) -> None:
        """Go on counting the publishes of a channel that has closed, until there are none."""
        if size_bytes := weigh():
            self._orphans.append(weigh)
            self._orphaned_bytes += size_bytes

    def update(self, inlet: Inlet, unfinished_bytes: int, pending_bytes: int) -> None:
        own_bytes = unfinished_bytes + pending_bytes
        has_grown = own_bytes > inlet.unfinished_bytes + inlet.pending_bytes
        self._unfinished_bytes += unfinished_bytes - inlet.unfinished_bytes
        self._pending_bytes += pending_bytes - inlet.pending_bytes
        self._excess_bytes += _excess(pending_bytes) - _excess(inlet.pending_bytes)
        inlet.unfinished_bytes = unfinished_bytes
        inlet.pending_bytes = pending_bytes
        if unfinished_bytes <= FREE_BYTES:
            self._slow_since.pop(inlet, None)
        if inlet is self._turn and unfinished_bytes < self._turn_began_bytes:
            self._end_turn()
        if own_bytes <= FREE_BYTES:
            self._open(inlet)
        elif has_grown and inlet.has_room and inlet is not self._turn and self._is_full:
            inlet.has_room = False
            self._waiting[inlet] = None
            inlet.on_change()
        if self._waiting:
            self._serve()

    @property
    def _is_full(self) -> bool:
        return self._unfinished_bytes + self._pending_bytes > self._bytes_max

    def _open(self, inlet: Inlet) -> None:
        if not inlet.has_room:
            inlet.has_room = True
            del self._waiting[inlet]
            inlet.on_change()

    def _serve(self) -> None:
        if not self._is_full:
            for inlet in list(self._waiting):
                self._open(inlet)
        elif self._turn is None and self._excess_bytes <= self._bytes_max:
            for inlet in self._waiting:
                if inlet.unfinished_bytes > FREE_BYTES:
                    self._turn = inlet
                    self._turn_began_bytes = inlet.unfinished_bytes
                    self._watch(inlet)
                    self._open(inlet)
                    return

    def _end_turn(self) -> None:
        self._turn = None
        if self._timer:
            self._timer.cancel()

    def _watch(self, inlet: Inlet) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(TURN_S, self._judge, inlet, inlet.unfinished_bytes)

    def _judge(self, inlet: Inlet, earlier_bytes: int) -> None:
        if not self._waiting or inlet.unfinished_bytes - earlier_bytes >= FREE_BYTES:
            self._watch(inlet)
            return
        now = asyncio.get_running_loop().time()
        if not inlet.is_hindered:
            self._slow_since.setdefault(inlet, now)
        if inlet.is_hindered or self._unfinished_bytes <= 2 * self._bytes_max:
            self._end_turn()
            self._serve()
            return
        self._watch(inlet)
        slow = [each for each, since in self._slow_since.items() if now - since >= SLOW_GRACE_S]
        if slow:
            largest = max(slow, key=lambda each: each.unfinished_bytes)
            del self._slow_since[largest]
            largest.on_evicted()


def _excess(pending_bytes: int) -> int:
    return max(0, pending_bytes - 2 * FREE_BYTES)
