"""Rebuilding a damaged replica from whatever can still be read, for when no healthy one exists.

The old files are only read until one commit replaces the manifest, so a salvage that is
interrupted can be run again.
"""

import errno
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import GAP, Bodies, Checkpoint, Entry
from broker.storage.errors import Damaged
from broker.storage.files import PREAMBLE, name_for_damaged, read_file
from broker.storage.manifest import NUMBERED_FILE, Manifest
from broker.storage.reclaim import live_parts
from broker.storage.records import (
    BODIES,
    MARKER_BYTES,
    decode_entry,
    find_headers,
    record_of,
)
from broker.storage.segment import RECORDS_START, Segment

_BLOCK_BYTES = 4096
_NO_NUMBER = 1 << 63
_SALVAGED_IDS_START = 1 << 61  # Far from a founder's id.

# Makes a checkpoint's state from its messages, ascending, the count of those that are gone, and
# the numbers that those may have had.
Restate = Callable[[Iterator[Bodies], int, Ranges], bytes]


class Journalled(NamedTuple):
    """What can still be read of a replica in the journal."""

    position: int
    entries: Sequence[Entry]
    votes: Sequence[tuple[int, str | None]]


class PastBadBlocks:
    """A disk on which an unreadable block reads as filler, for the checksums to reject."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.unread_until = 0  # Where the furthest such block ends.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._disk, name)

    def read(self, path: str, offset: int, size: int) -> bytes:
        try:
            return self._disk.read(path, offset, size)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        stop = min(offset + size, self._disk.size(path))
        if size <= _BLOCK_BYTES:
            self.unread_until = max(self.unread_until, stop)
            # Plain zeros might be right, and the file would then be kept as healthy.
            return (b"UNREAD! " * size)[: max(stop - offset, 0)]
        starts = range(offset, stop, _BLOCK_BYTES)
        return b"".join(self.read(path, at, min(_BLOCK_BYTES, stop - at)) for at in starts)


def past_bad_blocks(disk: Disk) -> Disk:
    return cast(Disk, PastBadBlocks(disk))


def rebuild(
    disk: Disk, path: str, segment_bytes_max: int, restate: Restate, journalled: Journalled
) -> None:
    """Leave a replica that opens. Raises NewerFormat, having changed no file."""
    disk = past_bad_blocks(disk)
    damaged: list[str] = []
    try:
        old = Manifest.load(disk, path)
    except Damaged as error:
        damaged.append(error.path)
        old = _guess_manifest(disk, path)
    if tail := old.tail:
        tail.synced = max(tail.synced, disk.size(tail.path) if disk.exists(tail.path) else 0)
    state_is_lost = False
    try:
        checkpoint, _ = old.read_checkpoint()
    except Damaged as error:
        damaged.append(error.path)
        # One entry early, so that the log starts with a gap: its producers' chains are unknown.
        checkpoint = Checkpoint(max(old.base_index - 1, 0), old.base_term, b"", b"")
        state_is_lost = True
    healthy = [segment for segment in old.segments if _is_healthy(disk, segment)]
    broken = [segment for segment in old.segments if segment not in healthy]

    # It may lack entries that it has acknowledged, so no roster may know it and count its vote.
    replica_id = _SALVAGED_IDS_START + secrets.randbelow(_SALVAGED_IDS_START)
    new = Manifest(disk, path, old.durable, replica_id, old.term, old.vote, old.next_serial)
    new.base_index = checkpoint.index
    new.base_term = checkpoint.term
    new.archives = healthy
    new.live = old.live
    new.position = max(old.position, journalled.position)
    new.term, new.vote = max(
        [(old.term, old.vote), *journalled.votes], key=lambda it: (it[0], it[1] is not None)
    )
    for segment in healthy:
        disk.sync(segment.path)  # A killed process may have left it unsynced.
    for segment in broken:
        new.archive(intact_bodies(disk, segment), segment_bytes_max)
    last_term = checkpoint.term
    newest = [entry for entry in journalled.entries if entry.index > old.base_index]
    entries = _entries_after(disk, old.log, newest, checkpoint)
    lost_stop = 0 if old.next_number - 1 in new.numbers_held() else old.next_number
    for entry in _with_lost_end(entries, checkpoint, lost_stop):
        if not new.log or new.log[-1].size >= segment_bytes_max:
            new.log.append(new.new_segment())
        new.log[-1].append([record_of(entry)], segment_bytes_max)
        last_term = entry.term
    if last_term > new.term:
        new.term = last_term
        new.vote = None
    if state_is_lost:
        state = restate(*_messages_before_the_log(new, old.base_index + 1))
        checkpoint = checkpoint._replace(state=state)
    new.write_checkpoint(checkpoint)
    _keep_copies(disk, dict.fromkeys(damaged + [segment.path for segment in broken]))
    new.commit()


def _messages_before_the_log(
    manifest: Manifest, log_start: int
) -> tuple[Iterator[Bodies], int, Ranges]:
    """The intact ones that a lost checkpoint may have held, and which of its own are gone."""
    held = manifest.numbers_held()
    count, bounds = manifest.live or (0, held.bounds)
    intact = held & Ranges(bounds)
    replayed_from = min((it.numbers.first for it in manifest.log if it.numbers), default=_NO_NUMBER)
    wanted = intact.between(0, replayed_from)

    def read() -> Iterator[Bodies]:
        left = wanted.copy()
        for bodies in manifest.bodies(wanted):
            yield from live_parts(bodies, left)
            left.remove(0, bodies.first + bodies.size)

    lost_count = max(count - len(intact), 0)
    if manifest.live is None and log_start > 1:  # Any may have been before the log.
        return read(), 0, Ranges.span(0, replayed_from) - held
    return read(), lost_count, Ranges(bounds) - held if lost_count else Ranges()


def _guess_manifest(disk: Disk, path: str) -> Manifest:
    """Take every segment for part of the log, and the newest readable checkpoint."""
    manifest = Manifest(disk, path)
    readable_checkpoint = 0
    for name in disk.list_directory(path):
        if not (match := NUMBERED_FILE.fullmatch(name)):
            continue
        serial = int(match[1])
        file = f"{path}/{name}"
        manifest.next_serial = serial + 1
        if match[2] == "segment":
            manifest.log.append(
                manifest.segment(serial, _guess_marker(disk, file), disk.size(file))
            )
            continue
        manifest.checkpoint_serial = serial
        try:
            manifest.read_checkpoint()
        except Damaged:
            continue
        readable_checkpoint = serial
    manifest.checkpoint_serial = readable_checkpoint or manifest.checkpoint_serial
    starts = [start for segment in manifest.log if (start := _start(disk, segment)[0])]
    manifest.base_index = min(starts, default=1) - 1
    return manifest


def _guess_marker(disk: Disk, path: str) -> bytes:
    """The header has it and so has the first record. Believe the one that finds a record."""
    data = read_file(disk, path)
    in_header = data[PREAMBLE.size : RECORDS_START].ljust(MARKER_BYTES)
    if any(find_headers(in_header, data, RECORDS_START)) or len(data) <= RECORDS_START:
        return in_header
    return data[RECORDS_START : RECORDS_START + MARKER_BYTES].ljust(MARKER_BYTES)


def _is_healthy(disk: Disk, segment: Segment) -> bool:
    try:
        segment.check_file()
        for _ in segment.scan(disk.read(segment.path, 0, segment.synced)):
            pass
    except Damaged:
        return False
    return True


def _keep_copies(disk: Disk, paths: Iterable[str]) -> None:
    """All or none, or each try on a disk that is nearly full would leave less room for the next."""
    with ExitStack() as undo:
        for path in filter(disk.exists, paths):
            copy = name_for_damaged(disk, path)
            disk.create(copy)
            undo.callback(disk.remove, copy)
            disk.write(copy, 0, [read_file(disk, path)])
            disk.sync(copy)
        undo.pop_all()


def _readable(disk: Disk, segment: Segment) -> Iterator[Entry]:
    """Every intact record, whatever lies between them."""
    if not disk.exists(segment.path):
        return
    data = disk.read(segment.path, 0, segment.synced)
    for offset, header in find_headers(segment.marker, data, 0):
        if entry := decode_entry(header, data, offset):
            yield entry


def intact_bodies(disk: Disk, segment: Segment) -> list[Bodies]:
    entries = _readable(past_bad_blocks(disk), segment)
    return [Bodies(each.first, each.size, each.payload) for each in entries if each.size]


def _start(disk: Disk, segment: Segment) -> tuple[int, int]:
    """The index and term of its first readable entry, or zeros."""
    return next(((entry.index, entry.term) for entry in _readable(disk, segment)), (0, 0))


def _entries_after(
    disk: Disk, log: list[Segment], journalled: Sequence[Entry], checkpoint: Checkpoint
) -> Iterator[Entry]:
    """Consecutive entries, with an empty one in place of each that is unreadable."""
    index, term = checkpoint.index, checkpoint.term
    starts = [_start(disk, segment) for segment in log]
    term_starts = {entry.term: entry.index for entry in reversed(journalled)}
    starts += [(start, newer) for newer, start in term_starts.items()]
    sources: list[Iterable[Entry]] = [*(_readable(disk, segment) for segment in log), journalled]
    for position, source in enumerate(sources):
        later = starts[position + 1 :]
        for entry in source:
            # A newer term may have replaced it, in the journal or under a manifest that is lost.
            if any(start <= entry.index and newer > entry.term for start, newer in later):
                break
            if entry.kind == BODIES or entry.index <= index or entry.term < term:
                continue
            for lost in range(index + 1, entry.index):
                yield Entry(lost, term, GAP, 0, 0, b"", b"")
            index, term = entry.index, entry.term
            yield entry


def _with_lost_end(entries: Iterator[Entry], checkpoint: Checkpoint, stop: int) -> Iterator[Entry]:
    """If the log had later messages, end it with a gap that says where their numbers stopped."""
    index = checkpoint.index
    term = checkpoint.term
    next_number = 0
    for entry in entries:
        index, term = entry.index, entry.term
        next_number = max(next_number, entry.first + entry.size)
        yield entry
    if stop > next_number:
        yield Entry(index + 1, term, GAP, stop, 0, b"", b"")
