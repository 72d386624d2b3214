"""What a queue's leader needs from the node that it runs on."""

from collections.abc import Callable
from typing import Any, Protocol

from broker.queues import wire
from broker.queues.replicated import commands
from broker.queues.settings import QueueSettings
from broker.ranges import Ranges
from broker.storage.entry import Bodies


class Timer(Protocol):
    def cancel(self) -> None: ...


class QueueHost(Protocol):
    """No callback given to a host runs after the term ends."""

    @property
    def settings(self) -> QueueSettings: ...

    def may_lack_a_policy(self) -> bool:
        """Whether a change of policy may have been reported as done without reaching this queue.
        If so, no limit may cost a message: a policy can lift it, or change where its victims go."""

    @property
    def missing(self) -> Ranges:
        """Live messages whose bodies are still being fetched."""

    @property
    def letters_are_stuck(self) -> bool:
        """Whether a dead letter has been refused, has nowhere to go, or has long had no answer."""

    @property
    def now(self) -> Callable[[], float]: ...

    def wall_ms(self) -> int: ...

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer: ...

    def at_end_of_turn(self, callback: Callable[[], object]) -> None: ...

    def may_have_forgotten(self) -> bool:
        """Whether this is a queue's only replica, and has restarted so recently that senders may
        still repeat transient messages that it never wrote down."""

    def reachable(self, node: str) -> bool: ...

    def is_gone(self, node: str) -> bool:
        """Whether it is known to be gone with all its clients, and is not merely silent."""

    def may_be_unaware(self, node: str) -> bool:
        """Whether a node that is out of reach may have yet to notice."""

    def hears_everyone(self) -> bool:
        """Whether every other node is either in reach or gone."""

    def may_be_stale(self) -> bool:
        """Whether the node has stood still, and has yet to learn what became of its links."""

    def take_room(self, body_bytes: int) -> bool:
        """Whether every replica's disk has room for a batch, which must then be proposed."""

    def queue_exists(self, queue_id: int) -> bool: ...

    def send(self, node: str, message: wire.FromLeader) -> None: ...

    def propose(
        self,
        command: commands.Command,
        on_applied: Callable[[Any], object] | None = None,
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

    def on_tombstone(self) -> None:
        """The queue has ended, and is to be deleted from the catalog."""
