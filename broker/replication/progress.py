"""The leader's stream of entries to one follower."""

from collections import deque
from enum import Enum, auto
from typing import TYPE_CHECKING

from broker.replication import messages
from broker.replication.roster import FOUNDER, Rule
from broker.storage.entry import Checkpoint, Entry

if TYPE_CHECKING:
    from broker.replication.leader import Leader

APPEND_BYTES_MAX = 1 << 20
# All that a frozen follower can cost: nothing more is sent until it answers.
WINDOW_BYTES = 8 << 20
SNAPSHOT_PIECE_BYTES = 1 << 20
_ENTRY_OVERHEAD_BYTES = 256


class State(Enum):
    STREAMING = auto()
    PROBING = auto()  # One append is out, to find where the logs agree.
    READING = auto()  # Waiting for the leader's own disk.
    SNAPSHOT = auto()
    OFFLINE = auto()  # No link.
    ABSENT = auto()  # Its node is up, and lacks this replica.


_NOT_ONLINE = State.OFFLINE, State.ABSENT


class Progress:
    """How far one follower has come, and what is on its way to it."""

    def __init__(self, leader: "Leader", node: str, replica_id: int) -> None:
        self._leader = leader
        self._replica = leader.replica
        self._log = leader.replica.log
        self.node = node
        self.replica_id = replica_id
        self.state = State.OFFLINE
        self.match_index = 0  # Durable there, and equal to ours.
        self.next_index = self._log.last_index + 1
        self.missing: int | None = None  # Live bodies that it lacks; None until it has said.
        self.syncing = False  # Under the mirror rule, whether it may fetch the backlog.
        self._owed_since: float | None = None
        self._commit_sent = 0
        self._in_flight: deque[tuple[int, int]] = deque()
        self._in_flight_bytes = 0
        self._snapshot: Checkpoint | None = None
        self._attempt = 0  # Rises whenever a read or a snapshot in progress becomes useless.

    @property
    def online(self) -> bool:
        return self.state not in _NOT_ONLINE

    @property
    def is_current(self) -> bool:
        """Whether it has answered, and lags by no more than what is on its way."""
        return (
            self.state is State.STREAMING
            and self.missing is not None
            and self.match_index > 0
            and self.next_index > self._replica.commit_index
        )

    @property
    def may_fetch(self) -> bool:
        return self.syncing or self._replica.roster.rule is Rule.MAJORITY

    def silent_s(self) -> float:
        """How long it has owed an acknowledgement without making progress."""
        return 0 if self._owed_since is None else self._replica.host.now() - self._owed_since

    def suspend(self, state: State) -> None:
        self.state = state
        self._snapshot = None
        self._owed_since = None
        self._attempt += 1
        self._in_flight.clear()
        self._in_flight_bytes = 0

    def probe(self, previous: int) -> None:
        self.suspend(State.PROBING)
        self._owed_since = self._replica.host.now()
        self.next_index = previous + 1
        if self.needs_snapshot(previous):
            self._start_snapshot()
        else:
            self._send([])

    def needs_snapshot(self, previous: int) -> bool:
        if self._log.term_at(previous) is None:
            return True
        # A new mirror starts from the queue's state, without the backlog. So does a new replica of
        # a repaired group, which must never hold a roster of an earlier incarnation.
        is_new_mirror = self._replica.roster.rule is Rule.MIRROR and self.replica_id != FOUNDER
        return previous == 0 and (is_new_mirror or self._replica.incarnation > 0)

    def repeat_probe(self) -> None:
        self._send([])

    def pump(self) -> None:
        if self.next_index > self._log.last_index:
            return
        log = self._log
        stop = self._leader.sendable_index + 1
        while (
            self.state is State.STREAMING
            and self.next_index < stop
            and self._in_flight_bytes < WINDOW_BYTES
        ):
            entries = log.cached(self.next_index, stop, APPEND_BYTES_MAX)
            if entries is None:
                self._read()
            else:
                self._send(entries)

    def _stream(self) -> None:
        """After a pause. Even with no entry to send, it must hear whether it may fetch."""
        self.state = State.STREAMING
        self._snapshot = None
        unsent = self.next_index
        self.pump()
        self.share_commit(force=self.next_index == unsent)

    def share_commit(self, force: bool = False) -> None:
        behind = self._commit_sent < min(self._replica.commit_index, self.next_index - 1)
        if self.state is State.STREAMING and (behind or force):
            self._send([])

    def _read(self) -> None:
        self.state = State.READING
        attempt = self._attempt
        start = self.next_index

        def send(entries: list[Entry]) -> None:
            if attempt != self._attempt or not self._leader.leads:
                return
            self.state = State.STREAMING
            if self.next_index != start:  # It has acknowledged some of these meanwhile.
                self._stream()
            elif entries:
                self._send(entries)
                self.pump()
            else:
                self._start_snapshot()

        if self.next_index < self._log.first_index:
            send([])
        else:
            stop = self._leader.sendable_index + 1
            self._log.read_entries(
                self.next_index, stop, APPEND_BYTES_MAX, self._replica.host.guard(send)
            )

    def _send(self, entries: list[Entry]) -> None:
        previous = self.next_index - 1
        commit_index = self._replica.commit_index
        previous_term = self._log.term_at(previous)
        if previous_term is None:
            self._start_snapshot()
            return
        fetch = self.may_fetch
        self._replica.send(
            self.node, messages.Append(previous, previous_term, commit_index, fetch, entries)
        )
        self.next_index += len(entries)
        self._commit_sent = min(commit_index, self.next_index - 1)
        if entries:
            size = 0
            for entry in entries:
                size += len(entry.payload) + len(entry.command) + _ENTRY_OVERHEAD_BYTES
            self._in_flight.append((self.next_index - 1, size))
            self._in_flight_bytes += size
            if self._owed_since is None:
                self._owed_since = self._replica.host.now()

    def on_accepted(self, index: int, missing: int) -> None:
        if self.state is State.SNAPSHOT and (not self._snapshot or index < self._snapshot.index):
            return
        if not self.online:
            return
        progressed = index > self.match_index
        self.match_index = max(self.match_index, index)
        self.missing = missing
        self.next_index = max(self.next_index, self.match_index + 1)
        while self._in_flight and self._in_flight[0][0] <= index:
            self._in_flight_bytes -= self._in_flight.popleft()[1]
        if self.match_index >= self.next_index - 1:
            self._owed_since = None
        elif progressed:
            self._owed_since = self._replica.host.now()
        if self.state in (State.PROBING, State.SNAPSHOT):
            self._stream()
        else:
            self.pump()

    def on_rejected(self, previous: int, retry: int) -> None:
        answers_probe = self.state is State.PROBING and previous == self.next_index - 1
        if answers_probe or self.state in (State.STREAMING, State.READING):
            self.probe(max(retry, self.match_index))

    def _start_snapshot(self) -> None:
        self.suspend(State.SNAPSHOT)
        replica, attempt = self._replica, self._attempt
        self._owed_since = replica.host.now()
        self.missing = None
        index = replica.applied_index
        roster = replica.rosters[0][1].encode()
        term = self._log.term_at(index) or 0
        self.next_index = index + 1

        def send(state: bytes) -> None:
            if attempt == self._attempt and self._leader.leads:
                self._snapshot = Checkpoint(index, term, roster, state)
                self.on_snapshot_more(index, 0)

        replica.host.offload(replica.machine.freeze()[0], send)

    def on_snapshot_more(self, index: int, offset: int) -> None:
        if self._snapshot and self._snapshot.index == index:
            _, term, roster, state = self._snapshot
            piece = state[offset : offset + SNAPSHOT_PIECE_BYTES]
            self._owed_since = self._replica.host.now()
            self._replica.send(
                self.node, messages.Snapshot(index, term, roster, len(state), offset, piece)
            )
