"""The file operations that Linux and macOS spell differently."""

import fcntl
import os
from pathlib import Path

# On macOS, fsync only hands the data to the drive, whose cache forgets it in a power cut.
_FULL_SYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)


def sync_data(file: int) -> None:
    if _FULL_SYNC is None:
        os.fdatasync(file)
    else:
        fcntl.fcntl(file, _FULL_SYNC)


def sync_directory(path: Path | str) -> None:
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _FULL_SYNC is None:
            os.fsync(directory)
        else:
            fcntl.fcntl(directory, _FULL_SYNC)
    finally:
        os.close(directory)


def evict(file: int) -> None:
    """Drop the file from the page cache, so that the next read tests the disk. macOS cannot."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def allocate(file: int, size: int) -> None:
    """Give an empty file this much of the disk."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file, 0, size)
    else:
        os.pwrite(file, bytes(size), 0)
