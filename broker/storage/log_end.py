"""The end of a log: appends, votes and truncations, and the order in which they become durable.

Each change is kept in memory until the store has synced it. It becomes durable sooner by a flight:
a record in the journal's next frame or, for a large batch, a job of the log's own. A log has one
flight at a time, which takes every change so far, so the journal never runs ahead of a gap.

A volatile entry, one that need not be durable, starts no flight. It is reported as soon as all
before it is, and stays in the cache.
"""

import errno
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from broker.ranges import Ranges
from broker.storage.cache import CacheBudget, TailCache
from broker.storage.entry import CONFIG, Checkpoint, Entry
from broker.storage.journal import Journal
from broker.storage.journal_files import CHANGED, JournalRecord
from broker.storage.memory_store import AnyStore
from broker.storage.pending import Change, Vote
from broker.storage.records import HEADER_BYTES
from broker.storage.writer import Step, Writer

T = TypeVar("T")
logger = logging.getLogger("broker.storage")

DIRECT_BYTES = 64 << 10  # A flight of this much skips the journal, to be written only once.
WRITE_BEHIND_BYTES = 1 << 20


class LogEnd:
    """The writing end of a replica's log."""

    def __init__(self, journal: Journal, store: AnyStore, budget: CacheBudget) -> None:
        manifest = store.manifest
        recovered = store.take_recovered()
        self._journal = journal
        self._room = journal.room
        self._pending = pending = journal.attach(self, store)
        self._writer = Writer(journal, store, pending, self._fail)
        self.on_durable: Callable[[], None] = lambda: None  # durable_index or durable_term rose.
        self.on_failure: Callable[[BaseException], None] = _raise

        self.replica_id = manifest.replica_id
        self._is_durable = manifest.durable
        self.term = manifest.term
        self.vote = manifest.vote
        self.first_index = store.first_index
        self.last_index = store.last_index
        self.checkpoint_index = recovered.checkpoint.index  # As last asked for.
        self.bytes_since_checkpoint = recovered.bytes_since_checkpoint
        # What the last checkpoint left in place, dead or not, for a later one to judge.
        self.bytes_spared = max(
            sum(it.size for it in manifest.log) - self.bytes_since_checkpoint, 0
        )
        self.bytes_appended = self._messages_since_checkpoint = 0
        # Where each term starts, from the entry before first_index on.
        self._term_starts = [manifest.base_index]
        self._terms = [manifest.base_term]
        for index, term in store.terms():
            self._note_term(index, term)
        self._cache = TailCache(budget, self.last_index + 1)
        self._released_index = self._installs = 0
        self._write_behind_bytes = min(WRITE_BEHIND_BYTES, store.segment_bytes_max)

        # Positions: where the changes end, where the volatile entries start, how far they have
        # been reported, and how far a flight is needed.
        self._end = self._firm = self._reported = pending.end
        self._needed = pending.synced
        self._waiters: list[tuple[int, Callable[[], None]]] = []
        # What the flight will have made durable, and the size of the next.
        self._flight_end = self._flight_index = self._flight_term = self._unflown_bytes = 0
        self._flights_done = 0
        self._is_due = False  # Whether it has a flight, or is listed for one.
        self._is_direct = self._is_announcing = self._is_reporting = False
        # A manifest of format 1 would not miss a lost journal, so the first flight replaces it.
        self._goes_direct = manifest.predates_journal
        self._is_broken = False  # Nothing more may be written or reported.
        self._is_stopped = False  # Failed or closing: no new work, and no more callbacks.
        self._closers: list[Callable[[], None]] = []

        self._recovered = [(recovered.checkpoint, recovered.configs, store.numbers_held())]
        self._replay(pending.changes, *self._recovered[0][1:])
        self.durable_index = self.last_index
        self.durable_term = self.term

    def _replay(
        self, changes: list[Change], configs: list[tuple[int, bytes]], held: Ranges
    ) -> None:
        for change in changes:
            if isinstance(change, Entry):
                self._note_entries([change])
                held.add(change.first, change.first + change.size)
                if change.kind == CONFIG:
                    configs.append((change.index, change.command))
            elif isinstance(change, Vote):
                self.term, self.vote = change
            elif isinstance(change, int):
                self._cut(change)
                configs[:] = [each for each in configs if each[0] < change]

    def take_recovered(self) -> tuple[Checkpoint, list[tuple[int, bytes]], Ranges]:
        """Once: the checkpoint, (index, command) of later CONFIG entries, and the numbers held."""
        return self._recovered.pop()

    @property
    def last_term(self) -> int:
        return self._terms[-1]

    @property
    def busy(self) -> bool:
        return self._is_due or self._writer.busy

    @property
    def held_bytes(self) -> int:
        return self._writer.held_bytes

    @property
    def is_short_of_room(self) -> bool:
        return self._room.is_low

    @property
    def jobs_done(self) -> int:
        return self._writer.jobs_done + self._flights_done

    @property
    def _volatile_from(self) -> int:
        """The index from which entries are only in the cache."""
        return self.last_index + 1 - self._end + max(self._firm, self._writer.handed)

    def term_at(self, index: int) -> int | None:
        if not self.first_index - 1 <= index <= self.last_index:
            return None
        return self._terms[bisect_right(self._term_starts, index) - 1]

    def term_start(self, index: int) -> int:
        """The first known index with the same term. It may be first_index - 1."""
        return self._term_starts[max(bisect_right(self._term_starts, index) - 1, 0)]

    def _note_term(self, index: int, term: int) -> None:
        if term != self._terms[-1]:
            self._term_starts.append(index)
            self._terms.append(term)

    # Changes.

    def append(self, entries: Sequence[Entry], sync: bool = True) -> None:
        """With `sync` false they are volatile, as all are in a log that is not durable."""
        if not entries or self._is_stopped:
            return
        size = self._note_entries(entries, is_new=True)
        self._pending.changes += entries
        self._end += len(entries)
        self.bytes_appended += size
        self._unflown_bytes += size
        if self._journal.is_behind and self.held_bytes + self._writer.backlog_bytes > DIRECT_BYTES:
            # Its publishers wait for its own files, or memory would have no bound.
            self._goes_direct = True
            self._writer.spill()
            self._fly()
        elif sync and self._is_durable:
            self._fly()
        else:
            self._report_soon()

    def _note_entries(self, entries: Sequence[Entry], is_new: bool = False) -> int:
        """Returns their size as records."""
        size = body_bytes = 0
        for entry in entries:
            index, term, _, _, count, command, payload = entry
            if index != self.last_index + 1:
                raise ValueError(f"entry {index} cannot follow {self.last_index}")
            self.last_index = index
            if term != self._terms[-1]:
                self._note_term(index, term)
            self._cache.append(entry)
            self._messages_since_checkpoint += count
            size += HEADER_BYTES + len(command)
            body_bytes += len(payload)
        size += body_bytes
        self.bytes_since_checkpoint += size
        if body_bytes and is_new:
            self._check_room(body_bytes)
        self._writer.hold(size, len(entries))
        return size

    def set_vote(self, term: int, vote: str | None) -> None:
        if (term, vote) != (self.term, self.vote):
            self.term = term
            self.vote = vote
            self._add(Vote(term, vote))

    def truncate(self, from_index: int) -> None:
        if from_index > self.last_index:
            return
        if from_index <= self.checkpoint_index:
            raise ValueError(f"entry {from_index} is checkpointed and cannot be truncated")
        self._cut(from_index)
        self._distrust_after(self.last_index)
        self._add(from_index)

    def _cut(self, from_index: int) -> None:
        self.last_index = from_index - 1
        kept = bisect_left(self._term_starts, from_index)
        del self._term_starts[kept:], self._terms[kept:]
        self._cache.truncate(from_index)

    def _distrust_after(self, index: int) -> None:
        """Later entries are being replaced, so what the disk holds for them no longer counts."""
        self.durable_index = min(self.durable_index, index)
        self._flight_index = min(self._flight_index, index)
        self._released_index = min(self._released_index, index)

    def _add(self, change: Change) -> None:
        if self._is_stopped:
            return
        self._pending.changes.append(change)
        self._firm = self._end = self._end + 1
        if self._is_durable or self._goes_direct:
            self._fly()
        else:
            self._report_soon()

    def _add_snapshot(self, checkpoint: Checkpoint, done: Callable[[Ranges], None]) -> None:
        self._writer.hand_over(self._end)
        self._goes_direct = True
        self._add(checkpoint)
        self._writer.handed = self._end
        self._writer.add(lambda store: store.install(checkpoint), self._told(done))

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back once every change so far is durable, in a durable log the volatile ones too."""
        if self._is_stopped:
            return
        self._waiters.append((self._end, callback))
        if self._is_durable and self._pending.synced < self._end:
            self._fly()
        else:
            self._report_soon()

    # Flights. The journal calls the public methods here.

    def _fly(self) -> None:
        self._firm = self._needed = self._end
        if not self._is_due:
            self._is_due = True
            self._journal.enlist(self)

    def take_off(self) -> JournalRecord | None:
        """The record for the frame that is about to be written, if the flight goes that way."""
        pending = self._pending
        if self._is_broken:
            self._end_flight()
            return None
        if self._is_announcing:
            return CHANGED, pending.path, self.replica_id, self._flight_end, ()
        self._firm = self._flight_end = self._end  # Volatile entries that came since go too.
        self._flight_index = self.last_index
        self._flight_term = self.term
        size = self._unflown_bytes
        self._unflown_bytes = 0
        if size < DIRECT_BYTES and self._is_durable and not self._goes_direct:
            changes = pending.changes[max(pending.synced - pending.start, 0) :]
            return CHANGED, pending.path, self.replica_id, self._end, changes
        self._is_direct = True
        self._goes_direct = False
        self._writer.hand_over(self._end)
        self._writer.add(lambda _: None, self._written_directly)
        return None

    def _written_directly(self, _: None) -> None:
        if not self._is_direct:  # The log broke meanwhile.
            return
        self._is_direct = False
        if self._pending.is_founded_in_journal:
            # Were the directory lost, the journal's part of the log must not pass for all of it.
            self._is_announcing = True
            self._journal.enlist(self)
            return
        if self._is_durable:
            self._journal.on_written()
        self.land()

    def land(self) -> None:
        if self._is_announcing:
            self._is_announcing = self._pending.is_founded_in_journal = False
        self._pending.synced = self._flight_end
        self._flights_done += 1
        if self._writer.held_bytes > self._write_behind_bytes:
            self._writer.hand_over(self._firm)
        self._report()
        self._end_flight()

    def crash_land(self, error: BaseException) -> None:
        """The journal does not hold the flight, and never will."""
        self._fail(error)
        self._end_flight()

    def _end_flight(self) -> None:
        if self._needed > self._pending.synced and not self._is_broken:
            self._journal.enlist(self)
            return
        self._is_due = False
        if self._closers:
            self._writer.close(self._closed)

    def _report_soon(self) -> None:
        if not self._is_reporting:
            self._is_reporting = True
            self._journal.step(self._report)

    def _report(self) -> None:
        self._is_reporting = False
        synced = self._pending.synced
        if synced >= self._needed and not self._is_broken:
            self._reported = self._end
            durable = (self.last_index, self.term)
        elif synced > self._reported:
            self._reported = synced
            durable = (self._flight_index, self._flight_term)
        else:
            durable = self.durable_index, self.durable_term
        if self._is_stopped:
            return
        try:
            if durable != (self.durable_index, self.durable_term):
                self.durable_index, self.durable_term = durable
                self.on_durable()
            reached = synced if self._is_durable else self._reported
            while self._waiters and self._waiters[0][0] <= reached and not self._is_stopped:
                self._waiters.pop(0)[1]()
        except Exception as error:  # The owner is in an unknown state, and must be fenced.
            self._fail(error)

    # The store.

    def _ask(self, step: Step, done: Callable[[Any], None]) -> None:
        """For work that must see every change but the volatile entries."""
        self._writer.hand_over(self._firm)
        self._writer.add(step, self._told(done))

    def _told(self, done: Callable[[T], None]) -> Callable[[T], None]:
        return lambda result: None if self._is_stopped else done(result)

    def _answer(self, done: Callable[[T], None], result: T) -> None:
        """For what needs no store. It still waits its turn behind earlier work."""

        def answer() -> None:
            try:
                self._told(done)(result)
            except Exception as error:
                self._fail(error)

        if self._writer.busy:
            self._writer.add(lambda _: result, self._told(done))
        else:
            self._journal.step(answer)

    def spill(self) -> None:
        """Write all that it holds, since memory is short."""
        self._writer.spill()

    def settle(self, done: Callable[[], None]) -> None:
        """Make the replica's own files hold all that the journal has of it."""
        self._writer.hand_over(self._firm)
        self._writer.add(lambda store: store.rest(), lambda _: done())

    def _check_room(self, body_bytes: int) -> None:
        """To bodies, a disk that is down to its reserve is full, and their write fails."""
        if not self._room.fits(body_bytes) and not self._writer.stays_in_memory:
            error = OSError(errno.ENOSPC, "No space left on device, but for what is kept for acks")
            self._break()
            self._journal.step(partial(self._fail, error))

    # Failing and closing.

    def _break(self) -> None:
        self._is_broken = True
        self._writer.abandon()
        if self._is_direct:  # Its job may never run.
            self._is_direct = False
            self._end_flight()

    def _fail(self, error: BaseException) -> None:
        was_broken = self._is_broken
        was_stopped = self._is_stopped
        self._is_stopped = True
        self._break()
        if not was_stopped:
            self.on_failure(error)
        elif not was_broken:
            logger.error("could not close %s cleanly: %s", self._pending.path, error)

    def close(self, done: Callable[[], None]) -> None:
        """Finish what was asked for, and release memory and files. Works after a failure too."""
        self._is_stopped = True
        self._cache.restart(self.last_index + 1)
        self._closers.append(done)
        if not self._is_due:
            self._writer.close(self._closed)

    def _closed(self) -> None:
        pending = self._pending
        if self._journal.detach(self, pending):
            # What was never reported is dropped, as a failed write would be.
            del pending.changes[max(self._reported - pending.start, 0) :]
        closers = self._closers
        self._closers = []
        for done in closers:
            done()


def _raise(error: BaseException) -> None:
    raise error
