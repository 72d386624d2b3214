"""Fetching the bodies that a snapshot leaves out, beside live traffic.

A number names the same body for ever, so any member that has it may serve it. That is also why
a voter with bodies missing may be elected: they were committed on a majority, and one of that
majority is in every other.

A node is asked for one piece at a time. Its silence may mean a slow link, or that it had no replica
running and dropped the request, so it is then asked for nothing, under the same serial. Answers
come in order, so that one arrives first only if the piece never will.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from broker.ranges import Ranges
from broker.replication import messages
from broker.replication.host import Timer
from broker.storage.entry import Bodies

if TYPE_CHECKING:
    from broker.replication.replica import Replica

FETCH_BYTES_MIN = 64 << 10
FETCH_BYTES_MAX = 2 << 20
FETCH_MESSAGES_MAX = 50_000
# All else on the link waits behind a piece, so one is sized to take about this long.
PIECE_S = 1.0
ANSWER_TIMEOUT_S = 3.0
RETRY_S = 0.2


class _Request(NamedTuple):
    serial: int
    sent_at: float


class Backfill:
    """Fetches the message bodies that a snapshot left out."""

    def __init__(self, replica: "Replica", missing: Ranges) -> None:
        self._replica = replica
        self._host = replica.host
        self._missing = missing
        self._allowed = False
        self._source: str | None = None
        self._owed: dict[str, _Request] = {}
        self._serial = self._failures = 0
        self._piece_bytes = FETCH_BYTES_MIN
        self._timeout_s = ANSWER_TIMEOUT_S
        self._storing = False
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
        is_busy = self._storing or self._timer is not None
        if is_busy or not self._missing or not (self._allowed or replica.leader):
            return
        sources = [node for node in replica.peers if self._host.reachable(node)]
        if not sources or not self.missing:
            return
        for node, request in self._owed.items():
            replica.send(node, messages.Fetch(request.serial, 0, ()))
        if free := [node for node in sources if node not in self._owed]:
            free.sort(key=lambda node: node != replica.leader_node)
            self._ask(free[self._failures % len(free)])
        self._give_up_in(self._timeout_s)

    def _ask(self, node: str) -> None:
        self._serial += 1
        self._source, self._owed[node] = node, _Request(self._serial, self._host.now())
        wanted = self._missing.head(FETCH_MESSAGES_MAX)
        self._replica.send(node, messages.Fetch(self._serial, self._piece_bytes, wanted.bounds))

    def _give_up_in(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._host.later(delay_s, self._try_another)

    def _try_another(self) -> None:
        self._timer = self._source = None
        self._failures += 1
        self.resume()

    def on_peer(self, node: str) -> None:
        self._owed.pop(node, None)
        if node == self._source or (self._timer and not self._source):
            self._give_up_in(0)
        else:
            self.resume()

    def on_fetch(self, node: str, serial: int, bytes_max: int, bounds: Sequence[int]) -> None:
        def reply(records: list[Bodies]) -> None:
            self._replica.send(node, messages.Fetched(serial, records))

        bytes_max = min(bytes_max, FETCH_BYTES_MAX)
        self._replica.log.read_bodies(Ranges(bounds), bytes_max, self._host.guard(reply))

    def on_bodies(self, node: str, serial: int, sent: Sequence[Sequence[Any]]) -> None:
        if node not in self._owed or self._owed[node].serial != serial:
            return
        took_s = self._host.now() - self._owed.pop(node).sent_at
        records = [Bodies(*record) for record in sent]
        arrived = Ranges()
        if records:
            self._pace(sum(len(record.payload) for record in records), took_s)
        records = [it for it in records if self._missing.between(it.first, it.first + it.size)]
        if self._storing:
            return
        if not records:  # It lacks them, or another source was quicker.
            if self._source in (node, None):
                self._give_up_in(RETRY_S)
            return
        if self._timer:
            self._timer.cancel()
        self._storing = True
        self._timer = None
        self._source = None
        for record in records:
            arrived.add(record.first, record.first + record.size)

        def stored() -> None:
            self._storing = False
            self._found(arrived)

        self._replica.log.add_bodies(records, self._host.guard(stored))

    def _pace(self, size_bytes: int, took_s: float) -> None:
        fitting = int(size_bytes * PIECE_S / max(took_s, 0.001))
        self._piece_bytes = max(FETCH_BYTES_MIN, min(fitting, FETCH_BYTES_MAX))
        self._timeout_s = max(ANSWER_TIMEOUT_S, 2 * took_s)  # One record may be a larger piece.
