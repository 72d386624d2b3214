"""Notices when this node runs low on memory or disk."""

from collections.abc import Callable

from broker.config import Config
from broker.node.monitoring.memory import MemoryAlarm, memory_bytes_max
from broker.storage.room import Room


class Alarms:
    def __init__(self, config: Config, input_bytes: Callable[[], int]) -> None:
        self._memory = MemoryAlarm(memory_bytes_max(config), input_bytes)

    def raised(self, room: Room) -> tuple[str, ...]:
        room.look()
        low = {"memory": self._memory.is_raised(), "disk": room.is_low}
        return tuple(kind for kind, is_low in low.items() if is_low)
