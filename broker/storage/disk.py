"""The narrow interface between a node and its data directory, real or simulated."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Disk(Protocol):
    """Paths are relative to the data directory, which is "", and use "/".

    Only `run`, `run_first`, `free_bytes` and `close` are for the loop. The rest block, belong
    in a job, and raise OSError. A power cut may undo any change to a file until `sync`, and any
    change to a directory's names until `sync_directory`, in any order.
    """

    on_sync: Callable[[float], None]  # Told, inside a job, how many seconds each `sync` took.

    def run(
        self, job: Callable[[], T], done: Callable[[T | None, BaseException | None], None]
    ) -> None:
        """Run `job` off the loop, then `done(result, error)` on it. Jobs may overlap."""

    def run_first(
        self, job: Callable[[], T], done: Callable[[T | None, BaseException | None], None]
    ) -> None:
        """As `run`, but it waits for no job that was given to `run`. For the journal's frames."""

    def free_bytes(self) -> int: ...

    def close(self) -> None:
        """Finish the jobs already given and let go of the directory."""

    def create(self, path: str) -> None:
        """Make an empty file, in place of any that is there."""

    def write(self, path: str, offset: int, buffers: Sequence[bytes]) -> None: ...

    def read(self, path: str, offset: int, size: int) -> bytes:
        """Returns less than `size` only at the end of the file."""

    def evict(self, path: str) -> None:
        """Have the next reads of this file come from the medium, and not from a cache."""

    def size(self, path: str) -> int: ...

    def truncate(self, path: str, size: int) -> None: ...

    def sync(self, path: str) -> None:
        """If this fails, the unsynced bytes may be gone, even though a second try succeeds."""

    def exists(self, path: str) -> bool: ...

    def rename(self, path: str, new_path: str) -> None:
        """Atomic, within one directory. A file replaces a file."""

    def remove(self, path: str) -> None:
        """Delete a file, or a directory with all that it holds. It may be missing already."""

    def make_directory(self, path: str) -> None:
        """Its parent must exist. It may exist already."""

    def list_directory(self, path: str) -> list[str]:
        """The names in it, sorted."""

    def sync_directory(self, path: str) -> None: ...

    def release(self, path: str) -> None:
        """Close whatever is kept open at or under this path."""
