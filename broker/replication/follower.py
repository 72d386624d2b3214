"""Taking entries and snapshots from the leader."""

from typing import TYPE_CHECKING

from broker.replication import messages
from broker.storage.entry import Checkpoint, Entry

if TYPE_CHECKING:
    from broker.replication.replica import Replica


class Follower:
    """A replica's role while it takes entries from a leader."""

    def __init__(self, replica: "Replica") -> None:
        self._replica = replica
        self._log = replica.log
        # The last command in the log when it last took entries. Their leader may commit it unheard.
        self.command_index = 0
        self.reset()

    def reset(self) -> None:
        """Forget what was agreed with the last leader."""
        self._matched_index: int | None = None
        self._reported: tuple[int, int] | None = None
        self._snapshot = bytearray()

    def on_append(self, append: messages.Append) -> None:
        replica, log = self._replica, self._log
        previous = append.previous_index
        # What lies below the start of this log is committed, so it matches every leader's.
        if previous >= log.first_index - 1 and log.term_at(previous) != append.previous_term:
            retry = log.last_index if previous > log.last_index else log.term_start(previous) - 1
            retry = max(retry, replica.commit_index)
            if retry >= previous:
                replica.truncate(previous)  # Raises, since that entry is committed.
            self._reply(messages.Rejected(previous, retry))
            return
        new = [*map(Entry._make, append.entries)]
        known = 0
        if previous < log.last_index:
            while known < len(new) and self._holds(new[known].index, new[known].term):
                known += 1
        if known < len(new):
            if new[known].index <= log.last_index:
                replica.truncate(new[known].index)
            replica.append(new[known:])
            self.command_index = replica.last_command_index
        else:
            self._reported = None  # Nothing to write, so answer now.
        matched = previous + len(new)
        self._matched_index = max(self._matched_index or 0, matched)
        replica.commit(min(append.commit_index, matched))
        replica.backfill.allow(append.fetch_bodies)
        self.acknowledge()

    def _holds(self, index: int, term: int) -> bool:
        return index < self._log.first_index or self._log.term_at(index) == term

    def on_snapshot(self, snapshot: messages.Snapshot) -> None:
        index, term = snapshot.index, snapshot.term
        if not self._holds(index, term):
            if snapshot.offset == 0:
                self._snapshot.clear()
            if snapshot.offset == len(self._snapshot):
                self._snapshot += snapshot.piece
            if len(self._snapshot) < snapshot.total_bytes:
                self._reply(messages.SnapshotMore(index, len(self._snapshot)))
                return
            self._replica.install(Checkpoint(index, term, snapshot.roster, bytes(self._snapshot)))
        self.reset()
        self._matched_index = index
        self._replica.commit(index)
        self.acknowledge()

    def acknowledge(self) -> None:
        """Tell the leader how much is on disk. This is the promise that confirms rest on."""
        log = self._log
        if self._matched_index is None or log.durable_term != log.term:
            return
        report = min(self._matched_index, log.durable_index), self._replica.backfill.missing_count
        if report != self._reported:
            self._reported = report
            self._reply(messages.Accepted(*report))

    def _reply(self, message: messages.Message) -> None:
        if self._replica.leader_node is not None:
            self._replica.send(self._replica.leader_node, message)
