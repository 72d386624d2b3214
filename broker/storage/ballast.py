"""Space that the node holds in case something else fills the disk, so that acks still have room."""

import os
import tempfile
import threading
from contextlib import suppress

from broker.storage import system

BALLAST_BYTES = 8 << 20
_DROP_BELOW_BYTES = 1 << 20
_TAKE_ABOVE_BYTES = 8 * BALLAST_BYTES


class Ballast:
    """A file with no name, which leaves nothing behind and is in no backup."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._file: int | None = None
        self._guard = threading.Lock()

    def adjust(self, free_bytes: int) -> bool:
        """Returns whether it was taken or dropped. Any thread may call it."""
        with self._guard:
            was_held = self._file is not None
            if free_bytes < _DROP_BELOW_BYTES:
                self.drop()
            elif free_bytes > _TAKE_ABOVE_BYTES and not was_held:
                with suppress(OSError):  # The next look at the free space tries again.
                    self._take()
            return was_held != (self._file is not None)

    def _take(self) -> None:
        with tempfile.TemporaryFile(dir=self._directory, buffering=0) as file:
            system.allocate(file.fileno(), BALLAST_BYTES)
            self._file = os.dup(file.fileno())

    def drop(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
