"""The disk's free space, counted as it is promised, so that no writer can outrun a look at it.

Below the alarm's limit publishers are held, and what they had already sent is still stored. The
last of the space never goes to message bodies: it is for the acks and checkpoints that free the
rest.
"""

from collections.abc import Callable

from broker.storage.disk import Disk

RESERVE_BYTES_MAX = 64 << 20
_SHARED_BYTES_MAX = 1 << 33


class Room:
    def __init__(self, disk: Disk, alarm_bytes: int) -> None:
        self._disk = disk
        self._alarm_bytes = alarm_bytes
        self._reserve_bytes = min(alarm_bytes // 4, RESERVE_BYTES_MAX)
        self.on_change: Callable[[], None] = lambda: None  # Of `is_low` or `shared_bytes`.
        self.is_low = False
        # What peers are told that bodies may take: a power of two, so that it seldom changes.
        self.shared_bytes = 0
        self._unwritten_bytes = 0
        self.writing_bytes = 0  # The part of those that is in running jobs.
        # Less what is promised. Between looks it only falls, since deletions are not counted.
        self._free_bytes = 0
        self.look()

    def look(self) -> None:
        least = self._disk.free_bytes() - self._unwritten_bytes
        # The disk may already show what running jobs have written, which must not count twice.
        self._free_bytes = min(max(self._free_bytes, least), least + self.writing_bytes)
        for_bodies = min(max(self._free_bytes - self._reserve_bytes, 0), _SHARED_BYTES_MAX)
        figures = self._free_bytes < self._alarm_bytes, 1 << for_bodies.bit_length() >> 1
        if figures != (self.is_low, self.shared_bytes):
            self.is_low, self.shared_bytes = figures
            self.on_change()

    def fits(self, body_bytes: int) -> bool:
        if self._free_bytes - body_bytes < self._reserve_bytes:
            self.look()
        return self._free_bytes - body_bytes >= self._reserve_bytes

    def promise(self, size: int) -> None:
        """Call `release` once these bytes are written, or never will be."""
        self._unwritten_bytes += size
        self._free_bytes -= size
        turns_low = not self.is_low and self._free_bytes < self._alarm_bytes
        if turns_low or 0 < self.shared_bytes > self._free_bytes - self._reserve_bytes:
            self.look()

    def release(self, size: int) -> None:
        self._unwritten_bytes -= size
