"""What a replica needs from outside: a state machine, and a host for time and transport."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from broker.ranges import Ranges
from broker.storage.entry import Entry

P = ParamSpec("P")
T = TypeVar("T")


class Timer(Protocol):
    def cancel(self) -> None: ...


class Machine(Protocol):
    """Deterministic: equal entries give equal state on every replica."""

    @property
    def live(self) -> Ranges:
        """The messages whose bodies must be kept."""

    @property
    def freed_bytes(self) -> int:
        """A running total of the body bytes that stopped being live."""

    def apply(self, entry: Entry) -> Any: ...

    def freeze(self) -> tuple[Callable[[], bytes], Callable[[Ranges], int]]:
        """Functions that encode today's state and weigh its messages, later, in any thread."""

    def load(self, state: bytes) -> None: ...


class Tuning(NamedTuple):
    checkpoint_bytes: int
    # For the cluster's own small groups: followers hear of a term's first commit at once, and
    # apply all that they hear of. Every change is checkpointed when idle, so that a node restarted
    # alone knows its users and its peers.
    eager: bool


class Host(Protocol):
    """No callback given to a host runs once the replica is closed, and one that raises either
    ends its leadership or fences it."""

    @property
    def node_id(self) -> str: ...

    @property
    def now(self) -> Callable[[], float]: ...

    def between(self, low: float, high: float) -> float:
        """A random number."""

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None: ...

    def guard(self, callback: Callable[P, object]) -> Callable[P, None]: ...

    def soon(self, callback: Callable[[], object]) -> None: ...

    def at_end_of_turn(self, callback: Callable[[], object]) -> None:
        """As `soon`, but before this turn's writes, and so without letting the loop read."""

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer: ...

    def offload(self, job: Callable[[], T], done: Callable[[T], None]) -> None: ...

    def reachable(self, node: str) -> bool: ...

    def announced_leader(self) -> str | None:
        """The node that says it leads this group, whether or not this replica's roster has it."""

    def is_damaged_elsewhere(self) -> bool:
        """Whether another replica awaits mending, perhaps with bodies that only this one has."""

    def send(self, node: str, message: tuple[Any, ...]) -> None: ...

    def on_established(self) -> None:
        """This replica leads, and has applied everything committed before its term."""

    def on_deposed(self) -> None: ...

    def on_change(self) -> None:
        """The leader's view of its members changed in a way that may call for a new roster."""

    def on_masterless(self) -> None:
        """Under the mirror rule, this replica has gone a timeout without a master."""

    def on_bodies(self) -> None:
        """Missing bodies arrived."""

    def on_retired(self) -> None: ...

    def on_sleep(self, note: Sequence[Any]) -> bool:
        """The group is falling asleep, with its leader's note. Returns whether this one stops."""
