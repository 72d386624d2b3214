"""The changes to a log that its own files may not hold yet.

A log's changes are counted, and the count is its position. The manifest has the position that the
files have reached, so it is always clear which changes are still to be made.

A replica that wakes from a row keeps its path and its id. So a new log counts from above all that
the journal has of earlier ones, and damage cannot make those pass for it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from broker.storage.entry import Checkpoint, Entry
from broker.storage.memory_store import MemoryStore


class Vote(NamedTuple):
    term: int
    vote: str | None


# A number truncates the log from that index. A checkpoint is a snapshot, and is never journalled.
Change = Entry | Vote | int | Checkpoint


@dataclass(slots=True, eq=False)
class Pending:
    """It outlasts a log that closes or fails, so opening again loses nothing that was reported."""

    path: str
    replica_id: int
    start: int = 0  # The store has synced all before this position, or it is damaged.
    changes: list[Change] = field(default_factory=list)
    synced: int = 0  # All before this position is in the journal or the store.
    memory: MemoryStore | None = None  # Stands in for the directory until there is one.
    is_founded_in_journal: bool = False  # Whether the journal alone might seem to hold it whole.
    # From a replay: earlier runs of changes, each with its start. Only a salvage needs them.
    stranded: list[tuple[int, list[Change]]] = field(default_factory=list)
    is_in_doubt: bool = False  # Damage in the journal may have cost it changes.

    @classmethod
    def founded(cls, memory: MemoryStore) -> "Pending":
        own = memory.manifest
        return cls(own.path, own.replica_id, own.position, [], own.position, memory, own.durable)

    @property
    def end(self) -> int:
        return self.start + len(self.changes)

    @property
    def is_in_memory_alone(self) -> bool:
        return self.memory is not None and not self.memory.may_have_spilled

    def replay(self, end: int, changes: list[Change]) -> None:
        start = end - len(changes)
        if not self.start <= start <= self.end:
            if self.changes:
                self.stranded.append((self.start, self.changes))
            self.start = start
            self.changes = []
        self.changes[start - self.start :] = changes
        self.synced = end

    def drop_before(self, position: int) -> None:
        if position > self.start:
            del self.changes[: position - self.start]
            self.start = position

    def runs(self) -> list[tuple[int, list[Change]]]:
        return [*self.stranded, (self.start, self.changes)]

    def for_salvage(self) -> tuple[list[Entry], list[Vote]]:
        """The entries that no later one replaced, ascending, and the votes."""
        entries: list[Entry] = []
        changes = [change for _, run in self.runs() for change in run]
        for change in changes:
            if isinstance(change, Entry):
                while entries and entries[-1].index >= change.index:
                    entries.pop()
                entries.append(change)
        return entries, [change for change in changes if isinstance(change, Vote)]
