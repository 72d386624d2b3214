"""Notices when this node runs low on memory or disk."""

from broker.config import Config
from broker.node.monitoring.memory import MemoryAlarm, memory_bytes_max
from broker.storage.room import Room


class Alarms:
    def __init__(self, config: Config) -> None:
        self._memory = MemoryAlarm(memory_bytes_max(config))

    def raised(self, room: Room) -> tuple[str, ...]:
        room.look()
        low = {"memory": self._memory.is_raised(), "disk": room.is_low}
        return tuple(kind for kind, is_low in low.items() if is_low)
