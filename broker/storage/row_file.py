"""The file of rows, one for each dormant replica. Everything here blocks.

It is a series of frames, as in the journal. Each frame lists (queue id, row), and a row of None
cancels the one before it. When most of the file is out of date, it is written anew.

One frame may hold all there is of a thousand queues, so each is numbered and written twice. The
seal is a second file. It says how much had been written a moment ago, which tells damage from a
torn write.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from broker.storage import journal_files as files
from broker.storage.disk import Disk
from broker.storage.errors import Damaged, is_shortage
from broker.storage.files import (
    UNFINISHED,
    load_document,
    name_for_damaged,
    preamble,
    save_document,
)
from broker.storage.journal_files import FRAMES_START, JOURNAL, JournalFile
from broker.storage.remains import past_bad_blocks

PATH = f"{JOURNAL}/dormant"
SEAL = f"{JOURNAL}/dormant-seal"
_NUMBER_BYTES = 8
_ROWS_PER_FRAME = 1000

Change = tuple[int, Any]


@dataclass(slots=True)
class _File(JournalFile):
    frame_count: int = 0

    @property
    def path(self) -> str:
        return PATH

    def next_frame(self, changes: list[Change]) -> list[bytes]:
        """Both copies."""
        content = (self.frame_count + 1).to_bytes(_NUMBER_BYTES) + msgspec.msgpack.encode(changes)
        first = files.frame_of(self, content)
        after_first = replace(self, size=self.size + sum(map(len, first)))
        return first + files.frame_of(after_first, content)


class _Seal(NamedTuple):
    marker: files.Marker = b""
    size: int = 0
    frame_count: int = 0


class _Copy(NamedTuple):
    start: int
    size: int
    content: memoryview


class Frame(NamedTuple):
    changes: list[Change]
    follows_damage: bool  # What was lost before it may have cancelled any earlier row.


class RowFile:
    """One job at a time may use it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file: _File | None = None  # None while the next write must make the file anew.
        self._seal = _Seal()
        self.change_count = 0
        self.was_damaged = False

    @property
    def takes_appends(self) -> bool:
        return self._file is not None

    def read(self, decode: Callable[[memoryview], list[Change]]) -> Iterator[Frame]:
        """Needs no free space. Raises NewerFormat."""
        data, unread_until = files.read_content(self._disk, PATH)
        self._seal = self._read_seal()
        if not data and not self._seal.marker:
            return
        marker = files.find_marker(data, self._seal.marker)
        seal = self._seal if self._seal.marker == marker else _Seal()
        is_own = data.startswith(preamble(files.JOURNAL_MAGIC) + marker)
        reached, is_whole, count = FRAMES_START, is_own and len(data) >= FRAMES_START, 0
        file = _File(0, marker)  # As far as it has both copies of every frame.
        lone: _Copy | None = None  # Of the frame after that.
        for start, end, content in files.frames(marker, data) if marker else ():
            if (number := int.from_bytes(content[:_NUMBER_BYTES])) > count:
                try:
                    frame = Frame(decode(content[_NUMBER_BYTES:]), number > count + 1)
                except (ValueError, RecursionError, msgspec.DecodeError):
                    frame, is_whole = Frame([], True), False
                yield frame
                count = number
            reached = end
            size = end - start
            if number != file.frame_count + 1 or start not in (file.size, file.size + size):
                is_whole = False
            elif lone:
                file.size, file.frame_count, lone = end, number, None
            else:
                lone = _Copy(start, size, content)
        if unread_until > reached or count < seal.frame_count:
            yield Frame([], True)
        # A file with another marker than the seal's is new, and has a frame unless it is empty.
        elif (
            is_whole
            and file.size >= seal.size
            and (count or seal.marker or reached == len(data))
            and self._adopt(file, lone)
        ):
            return
        self.was_damaged = True
        self._keep_a_copy(data)

    def _adopt(self, file: _File, lone: _Copy | None) -> bool:
        """After kill -9 the page cache shows what was never synced, and perhaps a torn write. If
        that has left one copy, the other is written. Returns False if there is no room for it."""
        if lone:
            offset = file.size + lone.size if lone.start == file.size else file.size
            twin = files.frame_of(replace(file, size=offset), bytes(lone.content))
            try:
                self._disk.write(PATH, offset, twin)
                self._disk.sync(PATH)
            except OSError as error:
                if not is_shortage(error):
                    raise
                return False
            file.size += 2 * lone.size
            file.frame_count += 1
        self._disk.truncate(PATH, file.size)
        self._disk.sync(PATH)
        self._disk.sync_directory(JOURNAL)
        file.length = file.size
        self._file = file
        return True

    def _read_seal(self) -> _Seal:
        with suppress(Damaged, msgspec.ValidationError):
            if saved := load_document(past_bad_blocks(self._disk), SEAL, _Seal._fields):
                fields = [saved[name] for name in _Seal._fields]
                return msgspec.convert(fields, _Seal, builtin_types=[bytes])
        return _Seal()

    @property
    def is_sealed(self) -> bool:
        file = self._file
        return file is None or self._seal == (file.marker, file.size, file.frame_count)

    def seal(self) -> None:
        if file := self._file:
            seal = _Seal(file.marker, file.size, file.frame_count)
            save_document(self._disk, SEAL, seal._asdict())
            self._seal = seal

    def _keep_a_copy(self, data: bytes) -> None:
        try:
            self._disk.create(path := name_for_damaged(self._disk, PATH))
            self._disk.write(path, 0, [data])
        except OSError:
            return  # The copy is only for people to look into.

    def append(self, changes: list[Change]) -> None:
        file, self._file = self._file, None  # After a failure, nobody can say how the file ends.
        assert file is not None
        frame = file.next_frame(changes)
        try:
            file.size = file.length = files.write_frame(self._disk, file, frame, 0)
        except OSError as error:
            if is_shortage(error):  # The frame is durably absent.
                self._file = file
            raise
        file.frame_count += 1
        self._file = file
        self.change_count += len(changes)

    def rewrite(self, rows: Iterable[Change]) -> None:
        disk, draft = self._disk, PATH + UNFINISHED
        file = _File(0, secrets.token_urlsafe(6).encode())
        left, count = iter(rows), 0
        disk.create(draft)
        disk.write(draft, 0, [preamble(files.JOURNAL_MAGIC), file.marker])
        while changes := list(islice(left, _ROWS_PER_FRAME)):
            frame = file.next_frame(changes)
            file.frame_count += 1
            disk.write(draft, file.size, frame)
            file.size = file.length = file.size + sum(map(len, frame))
            count += len(changes)
        disk.sync(draft)
        disk.release(draft)
        self._file = None
        disk.release(PATH)
        disk.rename(draft, PATH)
        disk.sync_directory(JOURNAL)
        self._file = file
        self.change_count = count

    def check(self) -> bool:
        """Whether it can be read back from the medium. If not, the next write makes it anew."""
        if self._file and not files.is_intact(self._disk, self._file, self._file.size):
            self._file = None
            return False
        return True
