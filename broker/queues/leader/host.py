"""What a queue's leader needs from the node that it runs on."""

from collections.abc import Callable
from typing import Any, Protocol

from broker.queues.settings import QueueSettings
from broker.ranges import Ranges
from broker.storage.entry import Bodies


class Timer(Protocol):
    def cancel(self) -> None: ...


class QueueHost(Protocol):
    """No callback given to a host runs after the term ends."""

    @property
    def settings(self) -> QueueSettings: ...

    @property
    def missing(self) -> Ranges:
        """Live messages whose bodies are still being fetched."""

    def wall_ms(self) -> int: ...

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer: ...

    def reachable(self, node: str) -> bool: ...

    def may_be_stale(self) -> bool:
        """Whether the node has stood still, and has yet to learn what became of its links."""

    def queue_exists(self, queue_id: int) -> bool: ...

    def send(self, node: str, *message: object) -> None: ...

    def propose(
        self,
        command: tuple[Any, ...],
        on_applied: Callable[[Any], None] | None = None,
        *,
        payload: bytes = b"",
        size: int = 0,
        sync: bool = True,
    ) -> None: ...

    def cached_bodies(self, number: int) -> Bodies | None: ...

    def read_bodies(self, wanted: Ranges, done: Callable[[list[Bodies]], None]) -> None: ...

    def keep_cached_from(self, number: int | None) -> None: ...

    def on_dead_letters(self) -> None:
        """The outbox has something in it."""

    def on_abandoned(self) -> None:
        """The queue is to be deleted: it is auto-delete and its consumers left, or it expired."""
