"""A thread for short jobs that somebody is waiting for, woken and answering through pipes.

A queue would wake the thread while the loop still holds the GIL, only for it to sleep again. A
write to a pipe gives the GIL up, which spares each job a switch, and a quarter of its delay.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

DESCRIPTORS = 4
_Done = Callable[[Any, BaseException | None], None]


class Lane:
    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], Any], _Done] | None] = deque()
        self._outcomes: deque[tuple[_Done, Any, BaseException | None]] = deque()
        # Each pipe holds a byte for each item that waits.
        self._has_job, self._add_job = os.pipe()
        self._has_outcome, self._add_outcome = os.pipe()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
        self._thread.start()
        self._is_closed = False

    def run(self, job: Callable[[], Any], done: _Done) -> None:
        if self._is_closed:
            return
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._has_outcome, self._report)
        self._jobs.append((job, done))
        os.write(self._add_job, b".")

    def _serve(self) -> None:
        while os.read(self._has_job, 1) and (work := self._jobs.popleft()):
            try:
                self._outcomes.append((work[1], work[0](), None))
            except BaseException as error:
                self._outcomes.append((work[1], None, error))
            del work  # An idle thread must not keep its last job's messages in memory.
            os.write(self._add_outcome, b".")

    def _report(self) -> None:
        os.read(self._has_outcome, 1)
        done, result, error = self._outcomes.popleft()
        done(result, error)

    def close(self) -> None:
        """Finishes the jobs already given, and reports no more."""
        self._is_closed = True
        self._jobs.append(None)
        os.write(self._add_job, b".")
        self._thread.join()
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._has_outcome)
        for end in (self._has_job, self._add_job, self._has_outcome, self._add_outcome):
            os.close(end)
