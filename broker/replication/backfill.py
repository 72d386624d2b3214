"""Fetching the bodies that a snapshot leaves out, beside live traffic.

A number names the same body for ever, so any member that has it may serve it. That is also why
a voter with bodies missing may be elected: they were committed on a majority, and one of that
majority is in every other.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from broker.ranges import Ranges
from broker.replication import messages
from broker.replication.host import Timer
from broker.storage.entry import Bodies

if TYPE_CHECKING:
    from broker.replication.replica import Replica

FETCH_BYTES_MAX = 2 << 20
FETCH_MESSAGES_MAX = 50_000
ANSWER_TIMEOUT_S = 3.0
ANSWER_TIMEOUT_MAX_S = 60.0
RETRY_S = 0.2


class Backfill:
    def __init__(self, replica: "Replica", missing: Ranges) -> None:
        self._replica, self._host = replica, replica.host
        self._missing = missing
        self._allowed = False
        self._source: str | None = None
        self._failures = 0
        self._timeout_s = ANSWER_TIMEOUT_S
        self._busy = False
        self._timer: Timer | None = None

    @property
    def missing(self) -> Ranges:
        """The live messages whose bodies this replica lacks."""
        if self._missing.bounds:
            self._missing &= self._replica.machine.live
        return self._missing

    @property
    def missing_count(self) -> int:
        return len(self.missing) if self._missing.bounds else 0

    def expect(self, live: Ranges) -> Callable[[Ranges], None]:
        """A snapshot made `live` the state. Returns what to call with the numbers found on disk."""
        self._missing = live.copy()
        return self._found

    def _found(self, held: Ranges) -> None:
        self._missing -= held
        self._replica.follower.acknowledge()
        self._host.on_bodies()
        self.resume()

    def allow(self, allowed: bool) -> None:
        self._allowed = allowed
        if self._missing.bounds:
            self.resume()

    def resume(self) -> None:
        replica = self._replica
        if self._busy or not self._missing or not (self._allowed or replica.leader):
            return
        sources = [node for node in replica.peers if self._host.reachable(node)]
        if sources and self.missing:
            sources.sort(key=lambda node: node != replica.leader_node)
            self._busy, self._source = True, sources[self._failures % len(sources)]
            replica.send(self._source, messages.FETCH, self.missing.head(FETCH_MESSAGES_MAX).bounds)
            self._give_up_in(self._timeout_s)

    def _give_up_in(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._host.later(delay_s, self._try_another)

    def _try_another(self) -> None:
        self._busy, self._source = False, None
        self._failures += 1
        self.resume()

    def on_peer(self, node: str) -> None:
        if node == self._source:
            self._give_up_in(0)
        else:
            self.resume()

    def on_fetch(self, node: str, wanted: Ranges) -> None:
        def reply(records: list[Bodies]) -> None:
            self._replica.send(node, messages.BODIES, records)

        self._replica.log.read_bodies(wanted, FETCH_BYTES_MAX, self._host.guard(reply))

    def on_bodies(self, node: str, sent: Sequence[Sequence[Any]]) -> None:
        if node != self._source or self._timer is None:
            # Too late. On a slow link every answer would be, unless the wait grows.
            self._timeout_s = min(2 * self._timeout_s, ANSWER_TIMEOUT_MAX_S)
            return
        if not sent:
            self._give_up_in(RETRY_S)
            return
        self._timer.cancel()
        self._source = None
        records, arrived = [Bodies(*record) for record in sent], Ranges()
        for record in records:
            arrived.add(record.first, record.first + record.size)

        def stored() -> None:
            self._busy = False
            self._found(arrived)

        self._replica.log.add_bodies(records, self._host.guard(stored))
