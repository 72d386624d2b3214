"""Notices when this node runs low on memory or disk."""

from broker.config import Config
from broker.node.monitoring.memory import MemoryAlarm, memory_bytes_max
from broker.storage.disk import Disk


class Alarms:
    def __init__(self, config: Config, disk: Disk) -> None:
        self._config, self._disk = config, disk
        self._memory = MemoryAlarm(memory_bytes_max(config))

    def raised(self) -> tuple[str, ...]:
        low = {
            "memory": self._memory.is_raised(),
            "disk": self._disk.free_bytes() < self._config.disk_free_bytes_min,
        }
        return tuple(kind for kind, is_low in low.items() if is_low)
