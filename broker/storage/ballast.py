"""Space that the node holds in case something else fills the disk, so that acks still have room."""

import os
import threading
from contextlib import suppress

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
                with suppress(OSError):  # Not every file system has such files.
                    self._take()
            return was_held != (self._file is not None)

    def _take(self) -> None:
        file = os.open(self._directory, os.O_TMPFILE | os.O_WRONLY, 0o600)
        try:
            os.posix_fallocate(file, 0, BALLAST_BYTES)
        except OSError:
            os.close(file)
            raise
        self._file = file

    def drop(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
