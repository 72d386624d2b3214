"""The step that ends a turn of the event loop.

Reading a socket only records what arrived. Once the loop has read all that was ready, each part
that was given work does it once, and then each socket, link and disk is written to once. Under
load a turn holds more, so batches grow by themselves, and nothing waits on a timer to fill one.
"""

import asyncio
from collections import deque
from collections.abc import Callable

# One step leads to another when a message stays on this node. After this many rounds of that,
# the rest waits for the next turn, so that the loop keeps reading.
ROUNDS_MAX = 12
LONG_S = 0.02


class Turn:
    """The steps and writes that are due at the end of this turn."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock  # The loop's own may stand still during a turn.
        self._watched_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._steps = deque[Callable[[], object]]()
        self._writes = deque[Callable[[], object]]()
        self._is_ending = False

    def step(self, callback: Callable[[], object]) -> None:
        """Call back once this turn's input has been read. Steps run in the order given."""
        self._steps.append(callback)
        if not self._is_ending:
            self._is_ending = True
            self._loop.call_soon(self._end)

    def write(self, callback: Callable[[], object]) -> None:
        """Call back after this turn's steps."""
        self._writes.append(callback)
        if not self._is_ending:
            self._is_ending = True
            self._loop.call_soon(self._end)

    def next(self, callback: Callable[[], object]) -> None:
        """Call back in the next turn, after the loop has read again."""
        self._loop.call_soon(callback)

    def watch(self) -> None:
        """Time this turn from now, unless that has been asked for already."""
        if self._watched_since is None:
            self._watched_since = self._clock()
            self.next(self._stop_watching)

    def is_long(self) -> bool:
        return self._watched_since is not None and self._clock() - self._watched_since > LONG_S

    def _stop_watching(self) -> None:
        self._watched_since = None

    def _end(self) -> None:
        steps, writes = self._steps, self._writes
        try:
            for _ in range(ROUNDS_MAX):
                if not steps:
                    break
                for _ in range(len(steps)):
                    steps.popleft()()
            while writes:
                writes.popleft()()
        finally:
            # One that raises is the loop's to report, and must not cost the others their turn.
            self._is_ending = bool(steps or writes)
            if self._is_ending:
                self._loop.call_soon(self._end)
