"""Keeps Python's garbage collector from holding up the loop.

A full collection visits every object, and cannot be sliced. So whatever survives a slow one
is frozen, and later ones pass it by. Most frozen objects still go when their last reference does.
But a closed replica or connection is a cycle, so now and then everything is thawed and collected.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable

# Messages die young and in no cycle, yet by default each batch would start a collection.
YOUNG_OBJECTS_MAX = 20_000
SLOW_S = 0.025
# Beyond those that only replace the garbage that a collection freed, and will soon be garbage too.
# With fewer, a freeze would only strand them.
SURVIVORS_MIN = 100_000
LOOK_S = 10.0
# A running replica or connection excuses this many blocks of memory, three times what it takes. So
# a node with thousands of them, whose pause would be longest, is the last to thaw.
BLOCKS_PER_OPEN = 1000


class Collector:
    """`count_open` gives the number of running replicas and connections."""

    def __init__(self, count_open: Callable[[], int]) -> None:
        self._count_open = count_open
        self._began_s = 0.0
        self._blocks_when_thawed = sys.getallocatedblocks()
        self._has_frozen = False

    def install(self) -> None:
        """With the default of 10 for the older generations, 100 MiB of deleted queues would wait
        for a full collection."""
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS_MAX, 1, 1)
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._began_s = time.thread_time()
            return
        is_full = details["generation"] == 2  # After any other, garbage is left in the oldest.
        is_slow = time.thread_time() - self._began_s > SLOW_S
        if is_full and is_slow and len(gc.get_objects()) - details["collected"] > SURVIVORS_MIN:
            gc.freeze()
            self._has_frozen = True

    async def keep(self) -> None:
        """It thaws only at a second look, so that a large request has ended or a crowd has left."""
        was_due = False
        while True:
            await asyncio.sleep(LOOK_S)
            is_due = self._has_frozen and self._may_hold_garbage()
            if is_due and was_due:
                self._thaw()
            was_due = is_due and not was_due

    def _may_hold_garbage(self) -> bool:
        excused = BLOCKS_PER_OPEN * self._count_open()
        return sys.getallocatedblocks() > 2 * self._blocks_when_thawed + excused

    def _thaw(self) -> None:
        self._has_frozen = False
        gc.unfreeze()
        gc.collect()
        self._blocks_when_thawed = sys.getallocatedblocks()
