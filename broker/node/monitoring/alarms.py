"""Notices when this node runs low on memory or disk."""

import os
from pathlib import Path

from broker.config import Config
from broker.storage.disk import Disk

MEMORY_SHARE = 0.6
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Alarms:
    def __init__(self, config: Config, disk: Disk) -> None:
        self._config, self._disk = config, disk
        self._memory_bytes_max = memory_bytes_max(config)

    def raised(self) -> tuple[str, ...]:
        low = {
            "memory": resident_bytes() > self._memory_bytes_max,
            "disk": self._disk.free_bytes() < self._config.disk_free_bytes_min,
        }
        return tuple(kind for kind, is_low in low.items() if is_low)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * _PAGE_BYTES


def memory_bytes_max(config: Config) -> int:
    return config.memory_bytes_max or int(MEMORY_SHARE * _memory_bytes())


def _memory_bytes() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    machine = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    return min([machine, *(int(limit) for limit in limits if limit.isdecimal())])
