"""What the jobs of a queue's leader need from the node that it runs on."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Final, NamedTuple, Protocol

from broker.protocol.errors import NotFound, PreconditionFailed, Unavailable
from broker.protocol.message import Message
from broker.queues.leader.backlog import Backlog
from broker.queues.leader.host import QueueHost
from broker.queues.leader.leader import QueueLeader
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges

# In place of a queue id, for a letter that must wait until the definitions change.
NOWHERE: Final = -1


class Letter(NamedTuple):
    """A message in a queue's outbox, with its number there and why it left the queue."""

    number: int
    message: Message
    reason: str
    time_ms: int

    def envelope(self) -> tuple[object, ...]:
        """Letters that agree in this are routed and rewritten alike."""
        return self.message[0], self.message[1], self.reason, self.time_ms // 1000


class Consignment(Protocol):
    """Some letters on their way to one target."""

    count: int  # It may be fewer than it was given.
    confirmed: Ranges
    was_refused: bool

    async def answered(self, timeout_s: float) -> bool: ...

    def abandon(self) -> None: ...


class Routes(Protocol):
    """Where a queue's letters go, by today's definitions, and the way there."""

    @property
    def version(self) -> int:
        """It rises whenever the definitions change."""

    def are_current(self) -> bool:
        """A letter that is routed by old bindings could be dropped as unroutable."""

    def has_leader(self, target: int) -> bool: ...

    def has_limit(self, target: int) -> bool: ...

    def why_no_origin(self, message: Message) -> str: ...

    def origin_of(self, message: Message) -> int | None: ...

    def sort(self, letters: Sequence[Letter]) -> dict[int, Ranges]: ...

    def send(self, letters: Sequence[Letter], target: int) -> Consignment: ...


class JobHost(QueueHost, Protocol):
    """Every wait raises Unavailable if the term ends first. The caller asks the next leader."""

    @property
    def id(self) -> int: ...

    @property
    def label(self) -> str: ...

    @property
    def incarnation(self) -> int: ...

    @property
    def reign(self) -> int: ...

    @property
    def state(self) -> QueueState: ...

    @property
    def queue(self) -> QueueLeader | None:
        """None until it has taken in what earlier leaders left."""

    @property
    def routes(self) -> Routes: ...

    def run(self, callback: Callable[[], object]) -> None:
        """Call into the leader, and contain any fault in it."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None: ...

    async def barrier(self) -> None:
        """Wait until all that was proposed before has committed, which proves that it leads."""

    async def read(self, wanted: Ranges) -> dict[int, Message]: ...

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """The condition is tested again at each `notify`."""

    def notify(self) -> None: ...


def serving(host: JobHost) -> QueueLeader:
    """Raises Unavailable if the caller should try again, and NotFound if the queue has ended."""
    if host.queue is None:
        raise Unavailable(f"{host.label} is starting")
    if host.state.has_tombstone:
        raise NotFound(f"no {host.label}")
    if host.queue.lifetime.is_deciding:
        raise Unavailable(f"{host.label} is being deleted")
    return host.queue


def require_incarnation(host: JobHost, incarnation: int) -> None:
    """For a step that is given numbers by an earlier one. A repaired queue may use them again."""
    if incarnation != host.incarnation:
        raise PreconditionFailed(f"{host.label} was repaired meanwhile: run this again")


def claimed_backlog(host: JobHost) -> Backlog:
    """As `serving`, for a job that must know which messages consumers hold."""
    if (backlog := serving(host).backlog).frozen:
        raise Unavailable(f"{host.label} is waiting for its consumers")
    return backlog
