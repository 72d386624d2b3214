"""What can be wrong with a data directory. Failures of the disk itself stay OSError."""

import errno

_SHORTAGES = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM
# ext4 and XFS report a failed checksum or corrupt metadata as the last two. Only Linux has EUCLEAN.
_BAD_BLOCKS = errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO)


def is_shortage(error: BaseException | None) -> bool:
    """Whether the system lacked space, descriptors or memory. That passes, and damages nothing."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def is_bad_block(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _BAD_BLOCKS


class Unreadable(OSError):
    """A bad block lies among a segment's records. Unlike `Damaged`, that may pass."""


class StorageError(Exception):
    """The data directory, or a file in it, cannot be used."""


class Damaged(StorageError):
    """Something that was durable is now missing or changed. No power cut explains it."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path} is damaged: {reason}")
        self.path = path


class NewerFormat(StorageError):
    """A later version wrote this file, and it has been left untouched."""

    def __init__(self, path: str, version: int, version_max: int) -> None:
        super().__init__(
            f"{path} has format version {version}, but this broker reads up to {version_max}:"
            " run a newer broker"
        )
        self.path = path


class DataDirectoryLocked(StorageError):
    """Another process is using the data directory."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"the data directory {path} is locked by another running node:"
            " stop that node, or choose another --data-dir"
        )
        self.path = path
