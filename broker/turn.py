"""The step that ends a turn of the event loop.

Reading a socket only records what arrived. Once the loop has read all that was ready, each part
that was given work does it once, and then each socket, link and disk is written to once. Under
load a turn holds more, so batches grow by themselves, and nothing waits on a timer to fill one.
"""

import asyncio
from collections.abc import Callable

# One step leads to another when a message stays on this node. After this many rounds of that,
# the rest waits for the next turn, so that the loop keeps reading.
ROUNDS_MAX = 12


class Turn:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps: list[Callable[[], object]] = []
        self._writes: list[Callable[[], object]] = []
        self._is_ending = False

    def step(self, callback: Callable[[], object]) -> None:
        """Call back once this turn's input has been read. Steps run in the order given."""
        self._steps.append(callback)
        if not self._is_ending:
            self._schedule()

    def write(self, callback: Callable[[], object]) -> None:
        """Call back after this turn's steps."""
        self._writes.append(callback)
        if not self._is_ending:
            self._schedule()

    def _schedule(self) -> None:
        self._is_ending = True
        self._loop.call_soon(self._end)

    def _end(self) -> None:
        rounds = 0
        while self._steps and rounds < ROUNDS_MAX:
            steps, self._steps = self._steps, []
            self._run(steps)
            rounds += 1
        writes, self._writes = self._writes, []
        self._run(writes)
        self._is_ending = False
        if self._steps or self._writes:
            self._schedule()

    def _run(self, callbacks: list[Callable[[], object]]) -> None:
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                self._loop.call_exception_handler(
                    {"message": f"{callback!r} failed", "exception": error}
                )
