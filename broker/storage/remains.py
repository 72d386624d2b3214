"""What can still be read of damaged files, and what it tells of a manifest that is lost."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, cast

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import Bodies, Entry
from broker.storage.errors import Damaged, is_bad_block
from broker.storage.files import PREAMBLE, read_file
from broker.storage.manifest import NUMBERED_FILE, Manifest
from broker.storage.records import BODIES, MARKER_BYTES, decode_entry, find_headers
from broker.storage.segment import RECORDS_START, Segment

_BLOCK_BYTES = 4096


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
            if not is_bad_block(error):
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


def intact_entries(disk: Disk, segment: Segment) -> Iterator[Entry]:
    """Every intact record, whatever lies between them."""
    if not disk.exists(segment.path):
        return
    data = disk.read(segment.path, 0, segment.synced)
    for offset, header in find_headers(segment.marker, data, 0):
        if entry := decode_entry(header, data, offset):
            yield entry


def intact_bodies(disk: Disk, segment: Segment) -> list[Bodies]:
    entries = intact_entries(past_bad_blocks(disk), segment)
    return [Bodies(each.first, each.size, each.payload) for each in entries if each.size]


def start_of(disk: Disk, segment: Segment) -> tuple[int, int]:
    """The index and term of its first readable entry, or zeros."""
    return next(((entry.index, entry.term) for entry in intact_entries(disk, segment)), (0, 0))


def guess_manifest(disk: Disk, path: str, journalled: Sequence[Entry]) -> Manifest:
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
    starts = [start for segment in manifest.log if (start := start_of(disk, segment)[0])]
    manifest.base_index = min([*starts, *(it.index for it in journalled[:1])], default=1) - 1
    if not readable_checkpoint:
        _start_after_archives(manifest, journalled)
    return manifest


def _start_after_archives(guessed: Manifest, journalled: Sequence[Entry]) -> None:
    """A rewritten archive has bodies but no entries, and may be newer than one that was kept whole.

    Its messages can come back only through a rebuilt checkpoint, so that has to cover them.
    """
    archived, logged, places = Ranges(), Ranges(), []
    for entry in chain(*(intact_entries(guessed.disk, it) for it in guessed.log), journalled):
        if entry.kind == BODIES:
            archived.add(entry.first, entry.first + entry.size)
        elif entry.size:
            logged.add(entry.first, entry.first + entry.size)
            places.append((entry.first, entry.index, entry.term))
    alone = archived - logged
    if alone and (earlier := [place for place in places if place[0] < alone.last]):
        _, index, guessed.base_term = max(earlier)
        guessed.base_index = index + 1  # A rebuilt checkpoint is one entry before the base.


def _guess_marker(disk: Disk, path: str) -> bytes:
    """The header has it and so has the first record. Believe the one that finds a record."""
    data = read_file(disk, path)
    in_header = data[PREAMBLE.size : RECORDS_START].ljust(MARKER_BYTES)
    if any(find_headers(in_header, data, RECORDS_START)) or len(data) <= RECORDS_START:
        return in_header
    return data[RECORDS_START : RECORDS_START + MARKER_BYTES].ljust(MARKER_BYTES)
