"""How much memory this process uses and may use, and the alarm that compares the two.

Control groups and glibc's `malloc_trim` are used where the system has them.
"""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from broker.config import Config
from broker.protocol.sharing import sweep_shared

MEMORY_SHARE = 0.6
# Giving memory back stops the loop, so it may take at most this share of the time.
_RECLAIM_TIME_SHARE = 0.05
_resident_bytes = 0


class MemoryAlarm:
    """Counts only memory that can go while the alarm is on, so that it always ends with its cause.

    Input that waits to be stored is left out, since the alarm itself keeps it waiting; it has a
    bound of its own. So is memory that is free but not yet back with the system.
    """

    def __init__(self, bytes_max: int, input_bytes: Callable[[], int] = lambda: 0) -> None:
        self._bytes_max = bytes_max
        self._input_bytes = input_bytes
        self._next_reclaim_at = 0.0

    def is_raised(self) -> bool:
        sweep_shared()
        if self._is_over() and (began := time.monotonic()) >= self._next_reclaim_at:
            reclaim()
            self._next_reclaim_at = began + (time.monotonic() - began) / _RECLAIM_TIME_SHARE
        return self._is_over()

    def _is_over(self) -> bool:
        return resident_bytes() - self._input_bytes() > self._bytes_max


def reclaim() -> None:
    """A node that an alarm has made idle allocates nothing, so neither step would run by itself."""
    gc.unfreeze()
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def resident_bytes() -> int:
    global _resident_bytes
    with suppress(OSError):  # With no descriptor left to ask with, the last figure stands.
        _resident_bytes = _process().memory_info().rss
    return _resident_bytes


_process = cache(psutil.Process)


def memory_bytes_max(config: Config) -> int:
    return config.memory_bytes_max or int(MEMORY_SHARE * _available_bytes())


@cache
def _available_bytes() -> int:
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/proc/self"))])


def cgroup_limits(process: Path) -> Iterator[int]:
    """The memory limits of a process's control groups and of all their parents that it can see."""
    for mount, group, names in _memory_cgroups(process):
        for directory in (group, *group.parents):
            for name in names:
                # A group without a limit has no such file, or the word "max" in it.
                with suppress(OSError, ValueError):
                    yield int((mount / directory / name).read_text())


def _memory_cgroups(process: Path) -> Iterator[tuple[Path, PurePosixPath, tuple[str, ...]]]:
    """For each hierarchy: where it is mounted, the group below that, and its files of limits."""
    try:
        memberships = (process / "cgroup").read_text(errors="replace").splitlines()
        mounts = (process / "mountinfo").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return
    # By controller. Version 2 has one group for them all, and names none.
    groups: dict[str, PurePosixPath] = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in mounts:
        place, _, filesystem = line.partition(" - ")
        root, mount = place.split(" ")[3:5]
        kind, *_, options = filesystem.split(" ")
        names: tuple[str, ...]
        if kind == "cgroup2":
            group = groups.get("")
            names = ("memory.max", "memory.high")
        elif kind == "cgroup" and "memory" in options.split(","):
            group = groups.get("memory")
            names = ("memory.limit_in_bytes",)
        else:
            continue
        # A container is often given only its own part of the tree.
        below = group.relative_to(root) if group and group.is_relative_to(root) else PurePosixPath()
        yield Path(mount), below, names
