"""One replica's directory. Everything here blocks, and one job at a time may use a store.

Appends and votes become durable at `sync`. Every other change is durable when its method returns.
After any exception the store must be dropped: only `Store.open` then knows what is on disk.
"""

import errno
from collections.abc import Callable, Sequence
from posixpath import dirname

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import Bodies, Checkpoint, Entry
from broker.storage.errors import Damaged
from broker.storage.files import UNFINISHED, name_for_damaged, write_document
from broker.storage.manifest import MANIFEST, Manifest
from broker.storage.reclaim import Rewrite, retire_segments
from broker.storage.records import Record, record_bytes
from broker.storage.recovery import Recovered, recover
from broker.storage.salvage import Journalled, Restate, rebuild
from broker.storage.scrub import Place, Step, check, mend
from broker.storage.segment import Segment

_REMOVED = ".removed"


class Store:
    """A replica's directory: its manifest, checkpoint and segments."""

    def __init__(self, manifest: Manifest, recovered: Recovered, segment_bytes_max: int) -> None:
        self.manifest = manifest
        self._recovered = [recovered]  # Until the Log takes it.
        self.segment_bytes_max = segment_bytes_max
        self._has_grown = False  # Whether the tail is longer than the saved manifest says.
        self._has_unsaved_vote = False
        self._filling: Segment | None = None  # The archive that last took fetched bodies.
        self._rewrite: Rewrite | None = None

    @classmethod
    def create(
        cls,
        disk: Disk,
        path: str,
        *,
        replica_id: int,
        term: int,
        vote: str | None,
        config: bytes,
        durable: bool,
        segment_bytes_max: int,
        start: Checkpoint | None = None,
        position: int = 0,
    ) -> "Store":
        """The directory appears whole or not at all. Raises FileExistsError if it is there.

        Its log begins after `start`, or else at the very beginning, with the roster `config`.
        """
        if disk.exists(path):
            raise FileExistsError(errno.EEXIST, "the replica exists already", path)
        _make_directories(disk, dirname(path), durable)
        draft = path + UNFINISHED
        disk.remove(draft)
        disk.make_directory(draft)
        manifest = Manifest(disk, draft, durable, replica_id, term, vote, position=position)
        checkpoint = start or Checkpoint(0, 0, config, b"")
        manifest.base_index = checkpoint.index
        manifest.base_term = checkpoint.term
        manifest.write_checkpoint(checkpoint)
        manifest.log = [tail := manifest.new_segment()]
        manifest.tail_is_open = True
        tail.last_index = checkpoint.index
        manifest.sync(tail)
        write_document(disk, f"{draft}/{MANIFEST}", manifest.dump(), durable=durable)
        if durable:
            disk.sync_directory(draft)
        disk.rename(draft, path)
        if durable:
            disk.sync_directory(dirname(path))
        manifest.moved_to(path)
        return cls(manifest, Recovered(checkpoint), segment_bytes_max)

    @classmethod
    def open(
        cls,
        disk: Disk,
        path: str,
        *,
        segment_bytes_max: int,
        verify: Callable[[Manifest], None] = lambda _: None,
    ) -> "Store":
        """Needs no free space. Raises Damaged or NewerFormat, having changed no file.

        `verify` comes before the tail is trimmed, since what looks torn may be known as damage.
        """
        try:
            manifest = Manifest.load(disk, path)
            tail = manifest.tail
            saved_size = tail.synced if tail else 0
            store = cls(manifest, recover(manifest, verify), segment_bytes_max)
        finally:
            disk.release(path)
        store._has_grown = tail is not None and tail.size > saved_size
        return store

    @classmethod
    def salvage(
        cls,
        disk: Disk,
        path: str,
        *,
        segment_bytes_max: int,
        restate: Restate,
        journalled: Journalled,
    ) -> "Store":
        """Open with whatever is readable, keeping a copy of each damaged file.

        A lost checkpoint becomes one with the state that `restate` gives and an empty config, and a
        lost entry becomes an empty one.
        """
        _make_directories(disk, path, durable=True)
        rebuild(disk, path, segment_bytes_max, restate, journalled)
        return cls.open(disk, path, segment_bytes_max=segment_bytes_max)

    def take_recovered(self) -> Recovered:
        return self._recovered.pop()

    def terms(self) -> list[tuple[int, int]]:
        """(index, term) of the log's entries, at least where each term starts."""
        return [pair for segment in self.manifest.log for pair in segment.terms]

    def numbers_held(self) -> Ranges:
        return self.manifest.numbers_held()

    @property
    def first_index(self) -> int:
        return self.manifest.base_index + 1

    @property
    def last_index(self) -> int:
        log = self.manifest.log
        return log[-1].last_index if log else self.manifest.base_index

    @property
    def is_at_rest(self) -> bool:
        return not (self._has_grown and self.manifest.durable)

    @property
    def is_reclaiming(self) -> bool:
        return self._rewrite is not None and bool(self._rewrite.waiting)

    def _commit(self) -> None:
        self.manifest.commit()
        self._has_grown = self._has_unsaved_vote = False

    def append(self, records: Sequence[Record]) -> None:
        size_max = self.segment_bytes_max
        if self._has_unsaved_vote:  # A restart finds the position by counting the tail's entries.
            self._commit()
        while records:
            tail = self.manifest.tail
            # An older broker would misread new records in a file that has its format number.
            if tail is None or tail.size >= size_max or tail.is_old_format:
                tail = self._open_tail()
            self._has_grown = True
            count = tail.append(records, size_max)
            self.manifest.position += count
            records = records[count:]

    def _open_tail(self) -> Segment:
        """The commit syncs the old tail, and names the new one so that its loss would show."""
        tail = self.manifest.new_segment()
        tail.last_index = self.last_index
        self.manifest.log.append(tail)
        self.manifest.tail_is_open = True
        self._commit()
        return tail

    def sync(self) -> None:
        if self._has_unsaved_vote:
            self._commit()
        elif tail := self.manifest.tail:
            self.manifest.sync(tail)

    def rest(self) -> None:
        """Save the synced offset, so that not even the last write can be mistaken for torn."""
        if not self.is_at_rest:
            self._commit()

    def set_vote(self, term: int, vote: str | None) -> None:
        self.manifest.term = term
        self.manifest.vote = vote
        self.manifest.position += 1
        self._has_unsaved_vote = True

    def truncate(self, from_index: int) -> None:
        """Seals the log where it is cut, so that old entries can never show through new ones."""
        manifest = self.manifest
        self.sync()
        manifest.position += 1
        manifest.discard(
            [each for each in manifest.log if not each.terms or each.terms[0][0] >= from_index]
        )
        manifest.tail_is_open = False
        if self.last_index >= from_index:
            manifest.log[-1].cut(from_index)
        self._commit()
        if manifest.log:
            manifest.disk.truncate(manifest.log[-1].path, manifest.log[-1].size)

    def skip(self, index: int, term: int, count: int, bodies: Sequence[Bodies]) -> None:
        """Restart the log after `index`, in place of `count` changes that need never be written,
        but for these bodies. A checkpoint of that index must follow, and makes this durable."""
        manifest = self.manifest
        manifest.archives += manifest.log
        manifest.log = []
        manifest.tail_is_open = False
        manifest.base_index = index
        manifest.base_term = term
        manifest.position += count
        manifest.archive(bodies, self.segment_bytes_max)

    def checkpoint(
        self,
        checkpoint: Checkpoint,
        live: Ranges,
        weigh: Callable[[Ranges], int],
        keep_from: int,
        seal: bool,
    ) -> int:
        """Save it, delete what is dead, and plan the rewrites that `reclaim` will carry out.

        Returns the bytes that it left for a later checkpoint to judge.
        """
        manifest = self.manifest
        if seal:
            manifest.tail_is_open = False
        retire_segments(manifest, checkpoint.index, keep_from, live)
        manifest.note_live(live)
        manifest.write_checkpoint(checkpoint)
        self._commit()
        self._filling = None
        # Under traffic the newest archive is being consumed, and will soon be dead by itself.
        archives = manifest.archives if seal else manifest.archives[:-1]
        self._rewrite = Rewrite(manifest, archives, live, weigh, self.segment_bytes_max)
        self._end_finished_rewrite()
        return sum(each.size for each in manifest.log + manifest.archives[len(archives) :])

    def reclaim(self) -> None:
        """One bounded step, while `is_reclaiming`."""
        if self._rewrite:
            self._rewrite.step()
            self._end_finished_rewrite()

    def _end_finished_rewrite(self) -> None:
        if not self.is_reclaiming:
            self._rewrite = None

    def install(self, checkpoint: Checkpoint) -> Ranges:
        """Restart the log after a snapshot, keeping every body. Returns the numbers held."""
        manifest = self.manifest
        self.skip(checkpoint.index, checkpoint.term, 1, [])
        manifest.live = None
        manifest.write_checkpoint(checkpoint)
        self._commit()
        self._rewrite = None  # What it took for dead may be live in the snapshot.
        return manifest.numbers_held()

    def add_bodies(self, bodies: Sequence[Bodies]) -> None:
        self._filling = self.manifest.archive(bodies, self.segment_bytes_max, self._filling)
        self._commit()

    def read_entries(self, start: int, stop: int, bytes_max: int) -> list[Entry]:
        """Entries from `start`, until `stop` or until they reach `bytes_max`."""
        entries: list[Entry] = []
        if not self.first_index <= start < stop:
            return entries
        for segment in self.manifest.log:
            if segment.last_index < start:
                continue
            for entry in segment.entries(start):
                entries.append(entry)
                bytes_max -= record_bytes(entry)
                if bytes_max <= 0 or entry.index + 1 >= stop:
                    return entries
        return entries

    def read_bodies(self, wanted: Ranges, bytes_max: int) -> list[Bodies]:
        """The records with the lowest wanted numbers, ascending, until they reach `bytes_max`."""
        found: list[Bodies] = []
        for bodies in self.manifest.bodies(wanted):
            found.append(bodies)
            bytes_max -= len(bodies.payload)
            if bytes_max <= 0:
                break
        return found

    def read_intact_bodies(self, wanted: Ranges, bytes_max: int) -> list[Bodies] | None:
        """For another replica's mending, which must not cost this one its place."""
        try:
            return self.read_bodies(wanted, bytes_max)
        except Damaged:
            return None

    def scrub(self, place: Place) -> Step:
        return check(self.manifest, place) if self.manifest.durable else Step(None, 0)

    def mend(self, live: Ranges, fetched: Sequence[Bodies]) -> Ranges | None:
        self._filling = None
        return mend(self.manifest, live, fetched, self.segment_bytes_max)

    def close(self) -> None:
        """Release open files. Writes nothing, so it is safe after a failure."""
        self.manifest.disk.release(self.manifest.path)


def remove_replica(disk: Disk, path: str) -> None:
    """The directory disappears as one durable step. It may be missing already."""
    if disk.exists(path):
        disk.remove(path + _REMOVED)
        disk.rename(path, path + _REMOVED)
    if disk.exists(dirname(path)):  # Even if it was missing: an earlier try may have failed here.
        disk.sync_directory(dirname(path))
    disk.remove(path + _REMOVED)


def set_aside(disk: Disk, path: str) -> str:
    """Durably move a damaged replica out of the way. Returns where it is kept."""
    kept = name_for_damaged(disk, path)
    disk.rename(path, kept)
    disk.sync_directory(dirname(path))
    return kept


def list_replicas(disk: Disk, parent: str) -> list[str]:
    """The names of the replicas in `parent`, sorted.

    Deletes those left half made or half removed, so no create may be under way there.
    """
    if not disk.exists(parent):
        return []
    disk.sync_directory(parent)  # A killed process may have left a rename unsynced.
    names = disk.list_directory(parent)
    for name in names:
        if name.endswith((UNFINISHED, _REMOVED)):
            disk.remove(f"{parent}/{name}")
    return [name for name in names if "." not in name]


def _make_directories(disk: Disk, path: str, durable: bool) -> None:
    if path:
        _make_directories(disk, dirname(path), durable)
        disk.make_directory(path)
        if durable:
            disk.sync_directory(dirname(path))
