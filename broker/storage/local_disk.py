"""The real disk: a locked directory, a pool of writer threads and a cache of open files."""

import asyncio
import errno
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from broker.storage import lane, system
from broker.storage.ballast import Ballast
from broker.storage.errors import DataDirectoryLocked

T = TypeVar("T")
_Work = tuple[asyncio.AbstractEventLoop, Callable[[], Any], Callable[..., None]]

WRITER_THREADS = 8
OPEN_FILES_MAX = 128
# The most that a disk ever has open: its lock, its ballast, its lane, the idle files, and four
# for each thread, which is what deleting a tree of replicas takes. Sockets must leave these unused.
DESCRIPTORS_MAX = 2 + lane.DESCRIPTORS + OPEN_FILES_MAX + 4 * (WRITER_THREADS + 1)
DESCRIPTOR_WAIT_S = 0.02
BUFFERS_PER_WRITE_MAX = 1024  # IOV_MAX


class LocalDisk:
    """Implements Disk. Raises DataDirectoryLocked if another node has the directory."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        root = Path(path).absolute()
        self._root = f"{root}/"  # Joining with pathlib would cost more than most of the calls.
        missing = [each for each in (root, *root.parents) if not each.exists()]
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for made in missing:
            system.sync_directory(made.parent)
        self._lock = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise DataDirectoryLocked(str(root)) from None
        self._ballast = Ballast(self._root)
        self.on_sync: Callable[[float], None] = lambda _: None
        # Least recently used first. A descriptor in use is taken out, so no other thread closes it.
        self._idle_files: dict[str, int] = {}
        self._idle_files_guard = threading.Lock()
        self._closing = threading.Event()
        self._work: SimpleQueue[_Work | None] = SimpleQueue()
        self._lane = lane.Lane()
        self._threads = [
            threading.Thread(target=self._serve, name="disk", daemon=True)
            for _ in range(WRITER_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self, job: Callable[[], T], done: Callable[[T | None, BaseException | None], None]
    ) -> None:
        self._work.put((asyncio.get_running_loop(), job, done))

    def run_first(
        self, job: Callable[[], T], done: Callable[[T | None, BaseException | None], None]
    ) -> None:
        self._lane.run(job, done)

    def _serve(self) -> None:
        while work := self._work.get():
            _perform(*work)
            del work  # An idle thread must not keep its last job's messages in memory.

    def free_bytes(self) -> int:
        """Each look also drops the ballast if the disk is full, or takes it if there is room."""
        usage = os.fstatvfs(self._lock)
        if self._ballast.adjust(usage.f_bavail * usage.f_frsize):
            usage = os.fstatvfs(self._lock)
        return usage.f_bavail * usage.f_frsize

    def close(self) -> None:
        threads = self._threads
        self._threads = []
        if not threads:
            return
        self._closing.set()
        self._lane.close()
        for _ in threads:
            self._work.put(None)
        for thread in threads:
            thread.join()
        while self._idle_files:
            os.close(self._idle_files.popitem()[1])
        self._ballast.drop()
        os.close(self._lock)

    def _with_descriptor(self, call: Callable[[], T]) -> T:
        """Make a call that opens files. While the process may open no more, give up idle ones and
        then wait, so that to the caller the disk is only slow."""
        while True:
            try:
                return call()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                if not self._close_an_idle_file() and self._closing.wait(DESCRIPTOR_WAIT_S):
                    raise

    def _close_an_idle_file(self) -> bool:
        with self._idle_files_guard:
            if not self._idle_files:
                return False
            file = self._idle_files.pop(next(iter(self._idle_files)))
        os.close(file)
        return True

    def _open(self, path: str, flags: int) -> int:
        return self._with_descriptor(partial(os.open, self._root + path, flags, 0o600))

    def _borrow(self, path: str) -> int:
        with self._idle_files_guard:
            file = self._idle_files.pop(path, None)
        return self._open(path, os.O_RDWR) if file is None else file

    def _give_back(self, path: str, file: int) -> None:
        idle = self._idle_files
        with self._idle_files_guard:
            spare = idle.pop(path, None)
            idle[path] = file
            if len(idle) > OPEN_FILES_MAX:
                spare = idle.pop(next(iter(idle)))
        if spare is not None:
            os.close(spare)

    def release(self, path: str) -> None:
        idle = self._idle_files
        prefix = path + "/"
        with self._idle_files_guard:
            under = [path] if path in idle else [key for key in idle if key.startswith(prefix)]
            files = [idle.pop(key) for key in under]
        for file in files:
            os.close(file)

    def create(self, path: str) -> None:
        self._give_back(path, self._open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC))

    def write(self, path: str, offset: int, buffers: Sequence[bytes]) -> None:
        file = self._borrow(path)
        try:
            for start in range(0, len(buffers), BUFFERS_PER_WRITE_MAX):
                some = buffers[start : start + BUFFERS_PER_WRITE_MAX]
                size = sum(map(len, some))
                written = os.pwritev(file, some, offset)
                while written < size:  # The disk is filling up, and the next call will say so.
                    written += os.pwrite(file, b"".join(some)[written:], offset + written)
                offset += size
        finally:
            self._give_back(path, file)

    def read(self, path: str, offset: int, size: int) -> bytes:
        file = self._borrow(path)
        try:
            data = os.pread(file, size, offset)
            # A short read may hide an I/O error, which must not pass for the end of the file.
            while len(data) < size and (
                more := os.pread(file, size - len(data), offset + len(data))
            ):
                data += more
            return data
        finally:
            self._give_back(path, file)

    def evict(self, path: str) -> None:
        file = self._borrow(path)
        try:
            system.evict(file)
        finally:
            self._give_back(path, file)

    def size(self, path: str) -> int:
        return os.stat(self._root + path).st_size

    def truncate(self, path: str, size: int) -> None:
        os.truncate(self._root + path, size)

    def sync(self, path: str) -> None:
        file = self._borrow(path)
        try:
            started = time.monotonic()
            system.sync_data(file)
            self.on_sync(time.monotonic() - started)
        except OSError:
            # Linux now calls the unwritten pages clean. Evict them, or the next recovery would
            # read them from the cache and take them for durable.
            system.evict(file)
            raise
        finally:
            self._give_back(path, file)

    def exists(self, path: str) -> bool:
        try:
            os.stat(self._root + path)  # From Python 3.14, pathlib takes any error for absence.
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def rename(self, path: str, new_path: str) -> None:
        self.release(path)
        self.release(new_path)
        os.rename(self._root + path, self._root + new_path)

    def remove(self, path: str) -> None:
        self.release(path)
        target = Path(self._root + path)
        if target.is_dir():
            self._with_descriptor(partial(shutil.rmtree, target))
        else:
            target.unlink(missing_ok=True)

    def make_directory(self, path: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._root + path, 0o700)

    def list_directory(self, path: str) -> list[str]:
        return sorted(self._with_descriptor(partial(os.listdir, self._root + path)))

    def sync_directory(self, path: str) -> None:
        self._with_descriptor(partial(system.sync_directory, self._root + path))


def _perform(
    loop: asyncio.AbstractEventLoop, job: Callable[[], Any], done: Callable[..., None]
) -> None:
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = job(), None
    except BaseException as error:
        outcome = None, error
    with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(done, *outcome)
