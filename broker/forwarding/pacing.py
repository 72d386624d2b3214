"""Lets the copies of large fan-outs go to their queues a few at a time.

They share their memory, but each queue writes its own. All at once they would fill every disk's
line for seconds, so that other queues waited, and leaders took their disks for stalled.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from broker.forwarding.batch import Batch

# A fan-out is paced if its copies add up to more than this.
UNPACED_BYTES_MAX = 8 << 20
WINDOW_BYTES = 24 << 20
# A queue that takes longer to answer stops counting, so that it cannot hold up the rest.
PATIENCE_S = 1.0


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._line: deque[tuple[Batch, Callable[[], bool]]] = deque()
        self._out: dict[Batch, asyncio.TimerHandle] = {}
        self._out_bytes = 0
        self._is_due = False

    def hold(self, batch: Batch, resume: Callable[[], bool]) -> None:
        """It keeps its place in its chain. `resume` sends it on, and says if it has a leader."""
        batch.is_held = True
        batch.on_finished = partial(self._forget, batch)
        self._line.append((batch, resume))
        self._wake()

    def _forget(self, batch: Batch) -> None:
        batch.is_held = False
        batch.on_finished = None
        if timer := self._out.pop(batch, None):
            self._out_bytes -= len(batch.payload)
            timer.cancel()
            self._wake()

    def _wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._release)

    def _release(self) -> None:
        self._is_due = False
        while self._line and self._out_bytes < WINDOW_BYTES:
            batch, resume = self._line.popleft()
            if not batch.is_held:  # Its chain has given up.
                continue
            batch.is_held = False
            batch.released_at = self._loop.time()
            if resume():
                self._out[batch] = self._loop.call_later(PATIENCE_S, self._forget, batch)
                self._out_bytes += len(batch.payload)
