"""The journal's files: frames, each written and synced alone, and the index that names the files.

A frame is written only once the one before it is synced. So a bad stretch is a torn write if it is
the last thing in its file and lies beyond the size in the index, and otherwise it is damage.

A damaged frame cannot say whose changes it held. For that, frames and the index carry a roll: the
position that each log had reached. A log that the intact frames leave short of it has lost some.
Everything here but `encode_frame` blocks.
"""

import errno
import re
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple
from zlib import crc32

import msgpack
import msgspec

from broker.storage.disk import Disk
from broker.storage.errors import Damaged, is_bad_block, is_shortage
from broker.storage.files import (
    PREAMBLE,
    check_preamble,
    load_document,
    name_for_damaged,
    preamble,
    save_document,
)
from broker.storage.records import MARKER_BYTES
from broker.storage.remains import PastBadBlocks, past_bad_blocks

JOURNAL = "journal"
INDEX = f"{JOURNAL}/index"
JOURNAL_MAGIC = b"MBROKJNL"
FRAMES_START = PREAMBLE.size + MARKER_BYTES
_HEADER = struct.Struct("<8sQII")  # The marker, the frame's offset, its content's length and a CRC.
_NAME = re.compile(r"([0-9]{10})\.journal")

# The kinds of record. Each is followed by a replica's path.
CHANGED, FOUNDED, FORGOTTEN, DOUBTED = range(4)
JournalRecord = tuple[Any, ...]
Marker = Annotated[bytes, msgspec.Meta(min_length=MARKER_BYTES, max_length=MARKER_BYTES)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class Row(NamedTuple):
    """A replica in a roll."""

    path: str
    replica_id: int
    position: Count
    is_in_doubt: bool = False  # No position shows this, and its record may be damaged in turn.


_IndexRow = tuple[Count, Marker, Count, list[Row]]


@dataclass(slots=True)
class JournalFile:
    serial: int
    marker: bytes
    size: int = FRAMES_START  # It is synced up to here,
    roll: list[Row] = field(default_factory=list)  # and in the index, this is the roll as of then.
    length: int = FRAMES_START  # With the zeros that are written ahead.
    is_damaged: bool = False

    @property
    def path(self) -> str:
        return f"{JOURNAL}/{self.serial:010}.journal"

    def row(self) -> tuple[Any, ...]:
        return self.serial, self.marker, self.size, self.roll


def encode_frame(
    file: JournalFile, since: int, roll: Sequence[Row], records: Sequence[JournalRecord]
) -> list[bytes]:
    """The file's next frame. Its roll covers the frames from the offset `since` up to this one."""
    return frame_of(file, msgpack.packb((since, roll, records)))


def frame_of(file: JournalFile, content: bytes) -> list[bytes]:
    checksum = _checksum(file.marker, content)
    return [_HEADER.pack(file.marker, file.size, len(content), checksum), content]


def _checksum(marker: bytes, content: bytes | memoryview) -> int:
    """It covers the marker, or a frame would be intact by a damaged one, and hide all the rest."""
    return crc32(content, crc32(marker))


def frames(marker: bytes, data: bytes) -> Iterator[tuple[int, int, memoryview]]:
    """The start, end and content of each intact frame, whatever lies between them."""
    offset = FRAMES_START
    view = memoryview(data)
    while 0 <= (offset := data.find(marker, offset)) <= len(data) - _HEADER.size:
        _, place, size, checksum = _HEADER.unpack_from(data, offset)
        end = offset + _HEADER.size + size
        content = view[offset + _HEADER.size : end]
        if place == offset and 0 < size == len(content) and _checksum(marker, content) == checksum:
            yield offset, end, content
            offset = end
        else:
            offset += 1


def find_marker(data: bytes, *known: bytes) -> bytes:
    """The one by which frames are intact, or else the file's, which the first frame's follows.

    Empty if there are two. Part of another file has then been written here, and nothing says which
    of them is the newer.
    """
    own = (data[at : at + MARKER_BYTES] for at in (PREAMBLE.size, FRAMES_START))
    markers = [it for it in dict.fromkeys((*own, *known)) if len(it) == MARKER_BYTES]
    proven = [it for it in markers if any(frames(it, data))]
    return b"" if len(proven) > 1 else next(iter(proven or markers), b"")


def write_frame(disk: Disk, file: JournalFile, frame: list[bytes], ahead_bytes: int) -> int:
    """Make it durable, and return the file's length. After a shortage it is durably absent.

    A sync that changes the length must also write the inode, so zeros are written ahead.
    """
    end = file.size + sum(map(len, frame))
    zeros = [bytes(ahead_bytes)] if ahead_bytes and end > file.length else []
    try:
        if not file.length:  # It was lost, and what is written next must show that.
            disk.create(file.path)
            disk.sync_directory(JOURNAL)
        disk.write(file.path, file.size, frame + zeros)
        disk.sync(file.path)
    except OSError as error:
        if not is_shortage(error):
            raise
        _take_back(disk, file)
        if not zeros:
            raise
        return write_frame(disk, file, frame, 0)
    return end + ahead_bytes if zeros else max(end, file.length)


def _take_back(disk: Disk, file: JournalFile) -> None:
    try:
        if disk.exists(file.path):
            file.length = min(file.length, file.size)
            disk.truncate(file.path, file.length)
            disk.sync(file.path)
    except OSError as error:
        raise OSError(errno.EIO, f"cannot take back a failed write: {error}") from error


def new_file(disk: Disk, serial: int, records: Sequence[JournalRecord] | None) -> JournalFile:
    """With `records`, even none, it has a first frame, and so can be found without the index."""
    file = JournalFile(serial, secrets.token_urlsafe(6).encode())
    frame = [] if records is None else encode_frame(file, file.size, [], records)
    disk.create(file.path)
    disk.write(file.path, 0, [preamble(JOURNAL_MAGIC), file.marker, *frame])
    disk.sync(file.path)
    disk.sync_directory(JOURNAL)
    file.size = file.length = file.size + sum(map(len, frame))
    return file


def remove_file(disk: Disk, file: JournalFile) -> None:
    if file.is_damaged and disk.exists(file.path):
        disk.rename(file.path, name_for_damaged(disk, file.path))
    disk.remove(file.path)


def read_content(disk: Disk, path: str) -> tuple[bytes, int]:
    """Empty if it is missing. Also gives where the last block that cannot be read ends, or 0."""
    if not disk.exists(path):
        return b"", 0
    lenient = PastBadBlocks(disk)
    try:
        data = disk.read(path, 0, disk.size(path))
    except OSError as error:  # One that passes must not cost a block.
        if not is_bad_block(error):
            raise
        data = lenient.read(path, 0, disk.size(path))
    with suppress(Damaged):  # The index has the marker too, and frames are checked one by one.
        check_preamble(path, data, JOURNAL_MAGIC)
    return data, lenient.unread_until


def save_index(disk: Disk, rows: list[tuple[Any, ...]]) -> None:
    save_document(disk, INDEX, {"files": rows})


def load_index(disk: Disk) -> list[JournalFile]:
    """The files, oldest first, or none if the index is missing or bad."""
    for _ in range(2):  # A read error that passes must not cost the synced sizes.
        with suppress(Damaged, msgspec.ValidationError):
            if saved := load_document(past_bad_blocks(disk), INDEX, ("files",)):
                rows = msgspec.convert(saved["files"], list[_IndexRow], builtin_types=[bytes])
                return [JournalFile(*row) for row in rows]
    return []


def find_by_name(disk: Disk) -> list[JournalFile]:
    """The files up to the last that is found to have a frame, oldest first. An earlier one that
    seems to have none is marked as damaged."""
    found = []
    for serial in serials(disk):
        data, unread_until = read_content(disk, path := JournalFile(serial, b"").path)
        if (marker := find_marker(data)) and any(frames(marker, data)):
            found.append(JournalFile(serial, marker))
        elif unread_until:  # It would be deleted as an empty one, though the trouble may pass.
            raise OSError(errno.EIO, f"cannot read {path}, and {INDEX} is missing or bad")
        else:
            size = max(len(data), FRAMES_START)
            found.append(JournalFile(serial, marker.ljust(MARKER_BYTES), size, is_damaged=True))
    while found and found[-1].is_damaged:
        found.pop()
    return found


def serials(disk: Disk) -> list[int]:
    names = disk.list_directory(JOURNAL) if disk.exists(JOURNAL) else []
    return [int(match[1]) for name in names if (match := _NAME.fullmatch(name))]


def is_intact(disk: Disk, file: JournalFile, size: int) -> bool:
    """Whether the frames up to `size` can be read back from the medium."""
    if disk.exists(file.path):
        disk.evict(file.path)
    reached = FRAMES_START
    for start, end, _ in frames(file.marker, read_content(disk, file.path)[0]):
        reached = end if start == reached else reached
    return reached >= size
