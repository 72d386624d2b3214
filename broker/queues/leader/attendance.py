"""Which nodes a queue's leader is waiting to hear from about their consumers.

Who holds a message is not in the log. The log names only the nodes that have consumers, and each of
those claims what its consumers hold, from every new leader and over every new link.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from broker.queues import wire
from broker.queues.leader.host import QueueHost, Timer
from broker.queues.replicated.state import Audience

# How long a node may be out of reach before what its consumers hold goes to others. It hears
# nothing from this leader meanwhile, so its consumers are suspended well before that.
EVICTION_S = 2.0
AWAY_POLL_S = 0.5
NOTICE_POLL_S = 0.05


class Absence(Enum):
    AWAITED = auto()  # It had consumers under the last leader, and has not claimed them yet.
    EVICTED = auto()  # What it held has gone to others, but it may return and claim its consumers.


class Attendance:
    """A new leader is *recovering* until each awaited node has claimed or has been evicted."""

    def __init__(
        self,
        host: QueueHost,
        audience: Audience,
        drop_consumers: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self._host = host
        self._drop_consumers = drop_consumers
        self._on_change = on_change
        self._absent = dict.fromkeys(audience.away, Absence.EVICTED)
        self._absent |= dict.fromkeys(audience.nodes, Absence.AWAITED)
        self._evictions: dict[str, Timer] = {}
        self._review_timer: Timer | None = None

    @property
    def is_recovering(self) -> bool:
        return Absence.AWAITED in self._absent.values()

    def start(self) -> None:
        host = self._host
        for node, absence in list(self._absent.items()):
            if host.reachable(node):
                host.send(node, wire.Recall())
            if absence is Absence.EVICTED:
                continue
            if host.reachable(node) or host.settings.keeps_deliveries:
                self._evict_after(EVICTION_S, node)
            elif host.may_be_unaware(node):
                self._evict_after(0, node)
            else:
                self._absent[node] = Absence.EVICTED

    def on_peer(self, node: str, up: bool, has_consumers: bool) -> None:
        """Whichever way its link has changed, a node with consumers must claim them again."""
        if up and (has_consumers or node in self._absent):
            self._host.send(node, wire.Recall())
        may_hold = has_consumers or self._absent.get(node) is Absence.AWAITED
        if may_hold and node not in self._evictions:
            self._evict_after(EVICTION_S, node)

    def on_claim(self, node: str) -> None:
        self._absent.pop(node, None)
        if timer := self._evictions.pop(node, None):
            timer.cancel()

    def review_evicted(self) -> tuple[str, ...]:
        """The evicted nodes that may yet return. While there are any, the queue is in use."""
        evicted = sorted(node for node, why in self._absent.items() if why is Absence.EVICTED)
        for node in filter(self._host.is_gone, evicted):
            del self._absent[node]
        if self._absent and self._review_timer is None:
            self._review_timer = self._host.later(AWAY_POLL_S, self._review_again)
        return tuple(node for node in evicted if node in self._absent)

    def _review_again(self) -> None:
        self._review_timer = None
        self._on_change()

    def _evict_after(self, delay_s: float, node: str) -> None:
        self._evictions[node] = self._host.later(delay_s, partial(self._evict, node))

    def _evict(self, node: str) -> None:
        """Give its deliveries to others. That loses nothing if it was only standing still."""
        if self._host.may_be_unaware(node):  # It may be the last leader, and delivering still.
            self._evict_after(NOTICE_POLL_S, node)
            return
        del self._evictions[node]
        self._absent[node] = Absence.EVICTED
        self._drop_consumers(node)
        self._on_change()
