"""One write-ahead journal for all of a node's logs: one write and one sync for all their changes.

One frame is in flight at a time, and the next takes whatever was asked for meanwhile. When a file
is full a new one is started, each log that the old one mentions is settled in its own files, and
only then is the old one deleted. A log that is not running cannot be settled, so what the journal
has of it is carried over to the new file.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from broker.storage import journal_files as files
from broker.storage.disk import Disk
from broker.storage.errors import is_shortage
from broker.storage.journal_files import CHANGED, JournalFile, JournalRecord, Row
from broker.storage.memory_store import AnyStore, MemoryStore
from broker.storage.pending import Pending
from broker.storage.replay import TRANSIENT, Replay
from broker.storage.room import Room

HELD_BYTES_MAX = 12 << 20  # Of changes in memory alone. Beyond it the largest holders spill.
AHEAD_BYTES_MAX = 256 << 10
SHORT_OF_ROOM_BYTES = 16 << 10  # Under a disk alarm, a file of this much is worth giving back.
# A file that grows by less than this share of its limit in a tick is given back early: once it has
# that share, and enough besides to be worth the syncs of each log in it.
QUIET_SHARE = 32
QUIET_LOG_BYTES = 32 << 10
SETTLING_MAX = 3  # Logs at a time, which leaves the disk's other threads free.
FULL_ROLL_BYTES = 400  # Of frames for each log in the file, between rolls that name them all.

Defer = Callable[[Callable[[], None]], object]
Outcome = Callable[[BaseException | None], None]


class Member(Protocol):
    """A running log. See log_end.py."""

    @property
    def held_bytes(self) -> int: ...

    def take_off(self) -> JournalRecord | None: ...

    def land(self) -> None: ...

    def crash_land(self, error: BaseException) -> None: ...

    def spill(self) -> None: ...

    def settle(self, done: Callable[[], None]) -> None: ...


class Journal:
    """`step` and `write` defer a callback, as those of `Turn` do."""

    def __init__(
        self, disk: Disk, replay: Replay, room: Room, file_bytes_max: int, step: Defer, write: Defer
    ) -> None:
        self._disk = disk
        self.room = room
        self.step = step
        self._write = write
        self.on_written: Callable[[], None] = lambda: None
        self.on_failure: Callable[[BaseException], None] = lambda _: None  # The node must stop.
        self.pending = replay.pending
        self._unused_position = replay.unused_position
        self._logs: dict[str, Member] = {}
        *self._old_files, self._file = replay.files
        self._next_file: JournalFile | None = None
        self._file_bytes_max = file_bytes_max
        self._carried_bytes = 0
        self._ahead_bytes = min(file_bytes_max // 32, AHEAD_BYTES_MAX)
        self._held_bytes = self.backlog_bytes = 0  # The sums of those of every `Writer`.
        self._is_relieving = False

        self._due: list[Member] = []
        # Records of no running log. Each waits for a frame, and one with no callback for ever.
        self._notes: list[tuple[JournalRecord, Outcome | None]] = [
            ((files.DOUBTED, path), None) for path, it in self.pending.items() if it.is_in_doubt
        ]
        self._is_busy = self._is_indexing = False  # With a frame or a new file; with the index.
        self._error: BaseException | None = None
        self._closers: list[Callable[[], None]] = []

        # The roll of this file, and that of the last frame with its offset.
        self._roll = {row.path: row for row in replay.roll}
        self._old_roll: dict[str, Row] = {}  # Of the old file, until all in it are dealt with.
        self._last_roll: list[Row] = []
        self._last_offset = self._full_roll_offset = self._file.size
        self._indexed_size = replay.indexed_size
        self._ticked_size = self._file.size

        # Those that the old files hold changes of: waiting, being settled, and to be carried over.
        self._unsettled: list[str] = list(self.pending) if self._old_files else []
        self._settling: set[str] = set()
        self._to_carry: list[str] = []
        # Until the next tick: after a shortage, and at a start, while the logs are being opened.
        self._is_paused = bool(self._old_files)
        self._is_quiet = False

    # Replicas.

    def found(self, memory: MemoryStore, done: Outcome) -> None:
        """Make a replica that has no directory. One that is not durable is done at once."""
        own = memory.manifest
        own.position = self._unused_position

        def founded(error: BaseException | None) -> None:
            if error is None:
                self.pending[own.path] = Pending.founded(memory)
            done(error)

        if own.durable:
            self._notes.append((_founding(memory), founded))
            self._wake()
        else:
            founded(None)

    def forget(self, path: str) -> None:
        """The replica's directory is gone, or has been salvaged. Its log must have closed."""
        if (pending := self.pending.pop(path, None)) and not path.startswith(TRANSIENT):
            self._unused_position = max(self._unused_position, pending.end + 1)
            self._notes.append(((files.FORGOTTEN, path), None))
            self._wake()

    def attach(self, log: Member, store: AnyStore) -> Pending:
        """The changes that the store lacks."""
        own = store.manifest
        pending = self.pending.setdefault(own.path, Pending(own.path, own.replica_id))
        pending.drop_before(own.position)
        pending.synced = max(pending.synced, own.position)
        pending.stranded = []
        pending.memory = store if isinstance(store, MemoryStore) else None
        self._logs[own.path] = log
        return pending

    def detach(self, log: Member, pending: Pending) -> bool:
        """Returns whether it was attached."""
        if self._logs.get(pending.path) is not log:
            return False
        del self._logs[pending.path]
        if pending.path in self._settling:
            self._settling.remove(pending.path)
            self._to_carry.append(pending.path)
            self.step(self._tend)
        return True

    # Memory.

    @property
    def is_behind(self) -> bool:
        return self.backlog_bytes > HELD_BYTES_MAX // 2

    def hold(self, size: int) -> None:
        self._held_bytes += size
        if self._held_bytes > HELD_BYTES_MAX and not self._is_relieving:
            self._is_relieving = True
            self.step(self._relieve)

    def _relieve(self) -> None:
        for log in sorted(self._logs.values(), key=lambda log: -log.held_bytes):
            if self._held_bytes <= HELD_BYTES_MAX // 2 or not log.held_bytes:
                break
            log.spill()
        self._is_relieving = False

    # Frames. The durability order: write, sync once, and only then tell anybody.

    def enlist(self, log: Member) -> None:
        """Ask it for its record when the next frame is made."""
        self._due.append(log)
        if not self._is_busy:
            self._wake()

    def _wake(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self._write(self._start)

    @property
    def _has_unwritten_doubts(self) -> bool:
        """Until they are written, a new index would vouch for the damage that they tell of."""
        return bool(self._notes) and self._notes[0][0][0] == files.DOUBTED  # They come first.

    def _start(self) -> None:
        if self._error is None and not self._is_paused and not self._has_unwritten_doubts:
            if self._to_carry:
                self._carry_over()
                return
            if self._wants_new_file and not self._is_indexing:
                self._roll_over()
                return
        due = self._due
        notes = self._notes
        self._due = []
        self._notes = []
        records = [record for record, _ in notes]
        logs = []
        for log in due:
            if record := log.take_off():
                records.append(record)
                logs.append(log)
        if not records:
            self._go_on()
            return

        def done(error: BaseException | None) -> None:
            if error is None:
                self.on_written()
            else:
                self._notes[:0] = [note for note in notes if note[1] is None]
            for _, tell in notes:
                if tell:
                    tell(error)
            for log in logs:
                if error is None:
                    log.land()
                else:
                    log.crash_land(error)

        self._write_frame(records, done)

    def _write_frame(self, records: list[JournalRecord], done: Outcome) -> None:
        file = self._file
        since = self._last_offset
        roll = self._last_roll
        if self._error:
            done(self._error)
            self._go_on()
            return
        row_count = len(self._roll) + len(self._old_roll)
        if file.size - self._full_roll_offset > FULL_ROLL_BYTES * row_count:
            since = 0
            roll = self._full_roll()
            self._full_roll_offset = file.size
        frame = files.encode_frame(file, since, roll, records)
        size = len(frame[0]) + len(frame[1])
        self.room.promise(size)

        def written(length: int | None, error: BaseException | None) -> None:
            self.room.release(size)
            if length is not None:
                self._last_offset = file.size
                file.size = file.size + size
                file.length = length
                self._note_rows(records)
            elif error:
                self._note_failure(error)
            try:
                done(error)
            finally:
                self._go_on()

        ahead_bytes = 0 if self.room.is_low else self._ahead_bytes
        self._disk.run_first(
            partial(files.write_frame, self._disk, file, frame, ahead_bytes), written
        )

    def _full_roll(self) -> list[Row]:
        """After damage, a replay voids every record of a replica that this omits."""
        return list((self._old_roll | self._roll).values())

    def _note_rows(self, records: list[JournalRecord]) -> None:
        rows: dict[str, Row] = {}
        for record in records:
            kind, path = record[:2]
            if kind in (CHANGED, files.FOUNDED):
                rows[path] = Row(*record[1:4])
            elif kind == files.FORGOTTEN:
                self._roll.pop(path, None)
                self._old_roll.pop(path, None)
                rows.pop(path, None)
            else:
                rows[path] = (rows.get(path) or self._roll[path])._replace(is_in_doubt=True)
        self._roll |= rows
        self._last_roll = list(rows.values())

    def _go_on(self) -> None:
        self._is_busy = False
        has_notes = any(tell or not self._is_paused for _, tell in self._notes)
        if self._due or has_notes:
            self._wake()
        elif self._closers:
            self._finish_closing()
        if self._old_files or self._file.size > self._file_bytes_max:
            self._tend()

    def _note_failure(self, error: BaseException) -> None:
        """A shortage passes. After anything else, nobody can say what the files hold."""
        self._is_paused = True
        if not is_shortage(error) and self._error is None:
            self._error = error
            self.on_failure(error)

    # Rolling over.

    def tick(self) -> None:
        """Call about once a second. Once idle, the index records how much is synced."""
        if self._error or self._closers:
            return
        size = self._file.size
        was_idle = self._file.size == self._ticked_size
        self._is_quiet = 0 <= size - self._ticked_size < self._file_bytes_max // QUIET_SHARE
        self._is_paused = False
        self._ticked_size = size
        if self._notes:
            self._wake()
        elif was_idle and size != self._indexed_size and not self._is_busy:
            self._save_index(self._old_files)
        self._tend()

    @property
    def _wants_new_file(self) -> bool:
        file, size_max = self._file, self._file_bytes_max
        if self.room.is_low:
            size_max = min(size_max, SHORT_OF_ROOM_BYTES)
        elif self._is_quiet:
            size_max = min(size_max, size_max // QUIET_SHARE + QUIET_LOG_BYTES * len(self._roll))
        is_full = file.size - self._carried_bytes > size_max
        return (is_full or file.is_damaged) and not self._old_files

    def _tend(self) -> None:
        """Take the next step that a rollover is ready for."""
        if self._is_paused:
            return
        while self._unsettled and len(self._settling) < SETTLING_MAX:
            if log := self._logs.get(path := self._unsettled.pop()):
                self._settling.add(path)
                log.settle(partial(self._settled, path))
            else:
                self._to_carry.append(path)
        if self._to_carry or (self._wants_new_file and not self._is_indexing):
            self._wake()
        elif self._old_files and not self._unsettled and not self._settling:
            self._delete_old_files()

    def _settled(self, path: str) -> None:
        self._settling.discard(path)
        self._tend()

    def _roll_over(self) -> None:
        old, disk = self._file, self._disk
        old.roll = self._full_roll()
        self._is_indexing = True

        def job() -> JournalFile:
            # A try that failed late may have left it in the index, so it is never made twice.
            new = self._next_file = self._next_file or files.new_file(disk, old.serial + 1, [])
            # The index vouches for no frame of it yet, so its empty roll is never called.
            files.save_index(disk, [old.row(), JournalFile(new.serial, new.marker).row()])
            return new

        def done(new: JournalFile | None, error: BaseException | None) -> None:
            self._is_indexing = False
            if new:
                self._old_files = [old]
                self._file = new
                self._carried_bytes = new.size
                self._next_file = None
                self._is_quiet = False
                self._unsettled = list(self._roll)
                self._old_roll = self._roll
                self._roll = {}
                self._last_roll = []
                self._last_offset = self._full_roll_offset = self._indexed_size = files.FRAMES_START
            elif error:
                self._note_failure(error)
            self._go_on()

        disk.run_first(job, done)

    def _carry_over(self) -> None:
        """In a frame of its own, so that no running log fails if there is no room for it."""
        paths = self._to_carry
        self._to_carry = []
        size = self._file.size
        self._unsettled += [path for path in paths if path in self._logs]
        paths = [path for path in paths if path in self.pending and path not in self._logs]
        if not paths:
            self._go_on()
            return
        self._settling.add(files.JOURNAL)

        def done(error: BaseException | None) -> None:
            self._settling.remove(files.JOURNAL)
            self._carried_bytes += self._file.size - size
            if error:
                self._to_carry += paths

        self._write_frame([it for path in paths for it in _restated(self.pending[path])], done)

    def _delete_old_files(self) -> None:
        self._old_roll = {}
        self._save_index([], self._old_files)

    def _save_index(self, kept: list[JournalFile], gone: list[JournalFile] | None = None) -> None:
        """The index stops naming a file before it is deleted."""
        if self._is_indexing or self._has_unwritten_doubts:
            return
        disk = self._disk
        size = self._file.size
        self._is_indexing = True
        self._file.roll = self._full_roll()
        rows = [file.row() for file in (*kept, self._file)]

        def job() -> None:
            files.save_index(disk, rows)
            for file in gone or ():
                files.remove_file(disk, file)

        def done(_: Any, error: BaseException | None) -> None:
            self._is_indexing = False
            if error is None or self._closers:  # The next tick tries again, but a stop cannot wait.
                self._indexed_size = size
            if error:
                self._note_failure(error)
            else:
                self._old_files = kept
            if self._closers:
                self._finish_closing()
            self._tend()

        disk.run(job, done)

    def scrub(self, done: Callable[[str | None], None]) -> None:
        """Read the file back, and give its path if it is damaged. Memory has all that it holds,
        so a rollover mends it."""
        file = self._file

        def checked(is_intact: bool | None, error: BaseException | None) -> None:
            is_damaged = is_intact is False and file is self._file
            file.is_damaged |= is_damaged
            done(file.path if is_damaged else None)

        self._disk.run(partial(files.is_intact, self._disk, file, file.size), checked)

    def close(self, done: Callable[[], None]) -> None:
        """For when every log has closed."""
        self._closers.append(done)
        self._is_paused = True
        if self._notes:
            self._wake()
        self._finish_closing()

    def _finish_closing(self) -> None:
        if self._is_busy or self._is_indexing:
            return
        if self._file.size != self._indexed_size and not self._error and not self._notes:
            self._save_index(self._old_files)
            return
        self._error = self._error or RuntimeError("the journal is closed")
        closers = self._closers
        self._closers = []
        for done in closers:
            done()


def _founding(memory: MemoryStore) -> JournalRecord:
    own = memory.manifest
    return files.FOUNDED, own.path, own.replica_id, own.position, own.term, own.vote, *memory.saved


def _restated(pending: Pending) -> list[JournalRecord]:
    path = pending.path
    records = [_founding(pending.memory) if pending.memory else (files.FORGOTTEN, path)]
    for start, changes in pending.runs():
        records.append((CHANGED, path, pending.replica_id, start + len(changes), changes))
    return [*records, (files.DOUBTED, path)] if pending.is_in_doubt else records
