"""Reading the journal at a start. Blocking.

Its changes go back into memory, where they were before the stop, and reach the replicas' own files
in the usual way. So a replay can be interrupted anywhere, and needs no free space unless the
newest file is lost or cut short.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from broker.storage import journal_files as files
from broker.storage.disk import Disk
from broker.storage.entry import Checkpoint, Entry
from broker.storage.errors import StorageError
from broker.storage.files import read_document
from broker.storage.journal_files import JOURNAL, Count, JournalFile, Row
from broker.storage.manifest import MANIFEST, Manifest
from broker.storage.memory_store import MemoryStore
from broker.storage.pending import Change, Pending, Vote
from broker.storage.store import list_replicas

DURABLE, TRANSIENT = "replicas", "transient"

_Frame = tuple[int, list[Row], list[tuple[Any, ...]]]
_decode_frame = msgspec.msgpack.Decoder(_Frame).decode
_FIELDS: dict[int, Any] = {
    files.CHANGED: tuple[int, str, int, Count, list[Any]],
    files.FOUNDED: tuple[int, str, int, Count, int, str | None, int, int, bytes, bytes],
    files.FORGOTTEN: tuple[int, str],
    files.DOUBTED: tuple[int, str],
}


class Replay:
    """Reads, and changes no file of the journal until `adopt`. Raises NewerFormat."""

    def __init__(self, disk: Disk, segment_bytes_max: int) -> None:
        self._disk = disk
        self._segment_bytes_max = segment_bytes_max
        self.directories = [f"{DURABLE}/{name}" for name in list_replicas(disk, DURABLE)]
        indexed = files.load_index(disk)
        self._has_index = bool(indexed)
        self.files = indexed or files.find_by_name(disk)
        self.indexed_size = self.files[-1].size if self.files else files.FRAMES_START
        self.pending: dict[str, Pending] = {}
        self.unused_position = 0  # Above every one in the files.
        # Since the last damage that no roll accounts for, if any: who has started afresh.
        self._cleared: set[str] | None = None
        for file in self.files:
            self._read(file)
        if not self.files:
            self._doubt([path for path in self.directories if self._had_a_journal(path)])
        elif self._cleared is not None:
            self._doubt(sorted({*self.directories, *self.pending} - self._cleared))
        self._match_directories()

    @property
    def paths(self) -> list[str]:
        return sorted({*self.directories, *self.pending})

    @property
    def roll(self) -> list[Row]:
        return [Row(it.path, it.replica_id, it.end, it.is_in_doubt) for it in self.pending.values()]

    def _read(self, file: JournalFile) -> None:
        if file.is_damaged:  # Nothing says whose changes it held.
            self._cleared = set()
        data, unread_until = files.read_content(self._disk, file.path)
        reached = files.FRAMES_START
        lost_from: int | None = None  # Where damage starts that no roll has accounted for.
        cleared: set[str] = set()
        is_indexed = True  # Whether the index's roll is still to come.
        for start, end, (since, roll, records) in _readable_frames(file.marker, data):
            if start > reached:
                file.is_damaged = True
                lost_from = lost_from or reached
                cleared = set()
            if is_indexed and start >= file.size:
                is_indexed = False
                if lost_from and lost_from < file.size:
                    self._call_roll(file.roll, is_full=True)
                    lost_from = file.size if start > file.size else None
            if lost_from and since <= lost_from:
                self._call_roll(roll, is_full=not since)
                lost_from = None
            for record in records:
                self._apply(*record)
                if record[0] in (files.FOUNDED, files.FORGOTTEN):
                    cleared.add(record[1])
                    if self._cleared is not None:
                        self._cleared.add(record[1])
            reached = end
        if lost_from and not (is_indexed and lost_from < file.size):
            self._cleared = cleared
        if is_indexed and (lost_from or reached < file.size):
            file.is_damaged = True
            self._call_roll(file.roll, is_full=True)
        # Any file may have gone on beyond what the index says: an older one if the index is bad,
        # or if its rollover failed late. What is gone or unreadable there must not pass for torn.
        if len(data) < file.size or unread_until > max(reached, file.size):
            file.is_damaged = True
            self._cleared = set()
            reached = max(len(data), file.size) + 1  # Later frames leave the evidence in place.
        file.size = max(reached, file.size)
        file.length = len(data)
        file.roll = self.roll

    def _call_roll(self, roll: Sequence[Row], is_full: bool) -> None:
        if is_full:  # One that it omits has been forgotten, or settled in its own files.
            for path in self.pending.keys() - {row.path for row in roll}:
                del self.pending[path]
        for path, replica_id, position, is_in_doubt in roll:
            pending = self._find(path, replica_id)
            pending.is_in_doubt |= is_in_doubt
            if position > pending.end:
                pending.replay(position, [])

    def _find(self, path: str, replica_id: int) -> Pending:
        pending = self.pending.get(path)
        if pending is None or pending.replica_id != replica_id:
            is_in_doubt = pending is not None and pending.is_in_doubt
            pending = self.pending[path] = Pending(path, replica_id, is_in_doubt=is_in_doubt)
        return pending

    def _apply(self, kind: int, path: str, *fields: Any) -> None:
        if kind == files.CHANGED:
            replica_id, end, changes = fields
            self._find(path, replica_id).replay(end, changes)
            self.unused_position = max(self.unused_position, end + 1)
        elif kind == files.FOUNDED:
            replica_id, position, term, vote, *start = fields
            manifest = Manifest(self._disk, path, True, replica_id, term, vote, position=position)
            memory = MemoryStore(manifest, Checkpoint(*start), self._segment_bytes_max)
            self.pending[path] = Pending.founded(memory)
            self.unused_position = max(self.unused_position, position + 1)
        elif kind == files.FORGOTTEN:
            self.pending.pop(path, None)
        else:
            self._doubt([path])

    def _doubt(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.pending.setdefault(path, Pending(path, 0)).is_in_doubt = True

    def _had_a_journal(self, path: str) -> bool:
        with suppress(StorageError):  # Opening it will say so.
            return "position" in read_document(self._disk, f"{path}/{MANIFEST}", ("term",))
        return False

    def _match_directories(self) -> None:
        """A replica with no directory is whole in the journal, damaged, or deleted."""
        directories = set(self.directories)
        is_damaged = any(it.is_damaged for it in self.files)
        for path, pending in list(self.pending.items()):
            if path in directories:
                pending.memory = None
            elif pending.memory is None or pending.start != pending.memory.manifest.position:
                pending.is_in_doubt |= is_damaged
                if not pending.is_in_doubt:
                    del self.pending[path]

    def adopt(self) -> None:
        """Make what was read durable, since after kill -9 it may have come from the page cache."""
        disk = self._disk
        if not self._has_index:  # A later start might read it, and delete a file that it omits.
            disk.remove(files.INDEX)
        if not self.files:
            disk.make_directory(JOURNAL)
            disk.sync_directory("")
            doubts = [(files.DOUBTED, path) for path in self.pending]
            serial = max(files.serials(disk), default=0) + 1
            self._remove_strays()  # Or without an index they would pass for damaged older files.
            disk.sync_directory(JOURNAL)
            file = files.new_file(disk, serial, doubts if self.directories else None)
            file.roll = self.roll
            files.save_index(disk, [file.row()])
            self.files = [file]
        for file in self.files:
            if file.length > file.size:
                disk.truncate(file.path, file.size)
                file.length = file.size
            if file.length:
                disk.sync(file.path)
        disk.sync_directory(JOURNAL)  # One that was found without the index may be newly made.
        if (last := self.files[-1]).length < last.size:
            # Its length shows that it was cut, but only until the next write, even a torn one.
            last.roll = self.roll
            files.save_index(disk, [file.row() for file in self.files])
        self._remove_strays()

    def _remove_strays(self) -> None:
        for serial in set(files.serials(self._disk)) - {file.serial for file in self.files}:
            self._disk.remove(JournalFile(serial, b"").path)


def _readable_frames(marker: bytes, data: bytes) -> Iterator[tuple[int, int, _Frame]]:
    """A frame that makes no sense is a bad stretch like any other, whatever its checksum."""
    for start, end, content in files.frames(marker, data):
        try:
            since, roll, records = _decode_frame(content)
            frame = since, roll, list(map(_checked, records))
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.DecodeError):
            continue
        yield start, end, frame


def _checked(record: tuple[Any, ...]) -> tuple[Any, ...]:
    record = msgspec.convert(record, _FIELDS[record[0]], builtin_types=[bytes])
    return (*record[:-1], list(map(_decode, record[-1]))) if record[0] == files.CHANGED else record


def _decode(change: Any) -> Change:
    if isinstance(change, int):
        return change
    if len(change) == len(Vote._fields):
        return msgspec.convert(change, Vote)
    return msgspec.convert(change, Entry, builtin_types=[bytes])
