"""A replica that has no directory yet.

A durable one stays empty, since the journal has its changes, and gets its directory before it is
first used. One that is not durable works here, on the loop, unless memory runs short.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from operator import attrgetter

from broker.ranges import Ranges
from broker.storage.cache import ENTRY_OVERHEAD_BYTES, weight_of
from broker.storage.entry import CONFIG, Bodies, Checkpoint, Entry
from broker.storage.manifest import Manifest
from broker.storage.reclaim import live_parts
from broker.storage.records import Record, record_bytes, record_of
from broker.storage.recovery import Recovered
from broker.storage.store import Store


class MemoryStore:
    """Its methods mean what those of `Store` do."""

    is_at_rest, is_reclaiming = True, False

    def __init__(self, manifest: Manifest, start: Checkpoint, segment_bytes_max: int) -> None:
        self.manifest = manifest
        self.segment_bytes_max = segment_bytes_max
        self.saved = start
        manifest.base_index = start.index
        manifest.base_term = start.term
        self.used_bytes = 0
        self.may_have_spilled = False
        self._entries: list[Entry] = []
        self._bodies: list[Bodies] = []  # Of the entries too. Ascending, and no two overlap.

    def spill(self) -> Store:
        """The same replica in a directory. This blocks, and leaves the memory as it is."""
        own = self.manifest
        self.may_have_spilled = True
        if not own.durable:
            own.disk.remove(own.path)  # Left by a spill that failed.
        store = Store.create(
            own.disk,
            own.path,
            replica_id=own.replica_id,
            term=own.term,
            vote=own.vote,
            config=self.saved.config,
            durable=own.durable,
            segment_bytes_max=self.segment_bytes_max,
            start=self.saved if own.durable else None,
            position=own.position,
        )
        if not own.durable:
            logged = {entry.first for entry in self._entries}
            store.skip(own.base_index, own.base_term, 0, [])
            store.add_bodies([each for each in self._bodies if each.first not in logged])
            store.append(list(map(record_of, self._entries)))
            store.manifest.position = own.position
            store.manifest.write_checkpoint(self.saved)
            store.manifest.commit()
        return store

    def take_recovered(self) -> Recovered:
        later = [entry for entry in self._entries if entry.index > self.saved.index]
        configs = [(entry.index, entry.command) for entry in later if entry.kind == CONFIG]
        return Recovered(self.saved, configs, sum(map(record_bytes, later)))

    @property
    def first_index(self) -> int:
        return self.manifest.base_index + 1

    @property
    def last_index(self) -> int:
        return self.manifest.base_index + len(self._entries)

    def terms(self) -> list[tuple[int, int]]:
        return [(entry.index, entry.term) for entry in self._entries]

    def numbers_held(self) -> Ranges:
        held = Ranges()
        for first, size, _ in self._bodies:
            held.add(first, first + size)
        return held

    def append(self, records: Sequence[Record]) -> None:
        self.manifest.position += len(records)
        for entry, _ in records:
            self._entries.append(entry)
            self.used_bytes += weight_of(entry)
            if entry.size:
                insort(self._bodies, Bodies(entry.first, entry.size, entry.payload))

    def sync(self) -> None:
        """Nothing here is durable."""

    rest = reclaim = close = sync

    def set_vote(self, term: int, vote: str | None) -> None:
        self.manifest.term = term
        self.manifest.vote = vote
        self.manifest.position += 1

    def truncate(self, from_index: int) -> None:
        kept = from_index - self.first_index
        gone = {entry.first for entry in self._entries[kept:]}
        self._keep(self._entries[:kept], [it for it in self._bodies if it.first not in gone])
        self.manifest.position += 1

    def _keep(self, entries: list[Entry], bodies: list[Bodies]) -> None:
        self._entries = entries
        self._bodies = bodies
        self.used_bytes = sum(ENTRY_OVERHEAD_BYTES + len(each.command) for each in entries)
        self.used_bytes += sum(ENTRY_OVERHEAD_BYTES // 2 + len(each.payload) for each in bodies)

    def skip(self, index: int, term: int, count: int, bodies: Sequence[Bodies]) -> None:
        self.manifest.base_index = index
        self.manifest.base_term = term
        self.manifest.position += count
        self._entries = []
        for each in bodies:
            insort(self._bodies, each)

    def checkpoint(
        self,
        checkpoint: Checkpoint,
        live: Ranges,
        weigh: Callable[[Ranges], int],
        keep_from: int,
        seal: bool,
    ) -> int:
        self.saved = checkpoint
        covered = max(min(checkpoint.index + 1, keep_from) - self.first_index, 0)
        if covered:
            self.manifest.base_index, self.manifest.base_term = self._entries[covered - 1][:2]
        entries = self._entries[covered:]
        logged = {entry.first for entry in entries}
        kept = [
            each
            for each in self._bodies
            if each.first in logged or live.between(each.first, each.first + each.size)
        ]
        self._keep(entries, kept)
        return 0

    def install(self, checkpoint: Checkpoint) -> Ranges:
        self.skip(checkpoint.index, checkpoint.term, 1, [])
        self.saved = checkpoint
        return self.numbers_held()

    def add_bodies(self, bodies: Sequence[Bodies]) -> None:
        held = self.numbers_held()
        for each in bodies:
            for part in live_parts(each, Ranges.span(each.first, each.first + each.size) - held):
                insort(self._bodies, part)
                self.used_bytes += ENTRY_OVERHEAD_BYTES // 2 + len(part.payload)
            held.add(each.first, each.first + each.size)

    def read_entries(self, start: int, stop: int, bytes_max: int) -> list[Entry]:
        found: list[Entry] = []
        for index in range(start, min(stop, self.last_index + 1)):
            if index < self.first_index or (found and bytes_max <= 0):
                break
            found.append(self._entries[index - self.first_index])
            bytes_max -= record_bytes(found[-1])
        return found

    def read_bodies(self, wanted: Ranges, bytes_max: int) -> list[Bodies]:
        found: list[Bodies] = []
        if not wanted:
            return found
        lowest = bisect_right(self._bodies, wanted.first, key=attrgetter("first")) - 1
        for at in range(max(lowest, 0), len(self._bodies)):
            each = self._bodies[at]
            if each.first > wanted.last or (found and bytes_max <= 0):
                break
            if wanted.between(each.first, each.first + each.size):
                found.append(each)
                bytes_max -= len(each.payload)
        return found

    read_intact_bodies = read_bodies


AnyStore = Store | MemoryStore
