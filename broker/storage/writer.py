"""The queue of work between a log on the loop and its store in a writer thread.

A change waits in memory until it is handed over, and stays there until its job has synced it.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any, cast

from broker.storage.cache import ENTRY_OVERHEAD_BYTES
from broker.storage.entry import Entry
from broker.storage.journal import Journal
from broker.storage.memory_store import AnyStore, MemoryStore
from broker.storage.pending import Change, Pending, Vote
from broker.storage.records import record_bytes, record_of

Step = Callable[[AnyStore], Any]
Job = list[tuple[Step, Callable[[Any], None] | None]]  # All that was asked during the last one.


class Writer:
    """Runs one job at a time. The store is the loop's to look at only between jobs."""

    def __init__(
        self,
        journal: Journal,
        store: AnyStore,
        pending: Pending,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._journal = journal
        self._room = journal.room
        self._disk = store.manifest.disk
        self.store = store
        self._pending = pending
        self._on_failure = on_failure
        self.stays_in_memory = isinstance(store, MemoryStore) and not store.manifest.durable
        self.busy = False
        self.jobs_done = 0
        self._is_stopped = False  # Failed or closing: no new work.
        self._next: Job | None = None
        self._closers: list[Callable[[], None]] = []
        # The positions up to which changes have been handed over, and are in the running job.
        self.handed = self._job_end = pending.start
        # The memory that only writing or a checkpoint can free, and the store's part of it.
        self.held_bytes = self._memory_bytes = 0
        # The memory of what has been handed over but not written, and the running job's part.
        self.backlog_bytes = self._job_backlog_bytes = 0
        # What the room has promised to waiting changes, to the queued job and to the running one.
        self._waiting_bytes = self._queued_bytes = self._job_bytes = 0
        self._count_memory()

    # Changes.

    def hold(self, size: int, count: int) -> None:
        """Account for entries that have begun to wait."""
        self._waiting_bytes += size
        self._room.promise(size)
        size += ENTRY_OVERHEAD_BYTES * count
        self.held_bytes += size
        self._journal.hold(size)

    def promise(self, size: int) -> None:
        """Account for other bytes that the next job is to write."""
        self._queued_bytes += size
        self._room.promise(size)

    def hand_over(self, position: int) -> None:
        """Make the changes before this position."""
        for kind, run in groupby(self._take_before(position), type):
            if kind is Entry:
                # The CRC is taken here. In the writer thread each one would give up the GIL, and
                # then wait for a busy loop to hand it back.
                self.add(methodcaller("append", [record_of(cast(Entry, each)) for each in run]))
            elif kind is Vote:
                for change in run:
                    self.add(methodcaller("set_vote", *cast(Vote, change)))
            else:
                for change in run:
                    self.add(methodcaller("truncate", change))

    def skip_before(self, position: int) -> list[Entry]:
        """Take the waiting run of entries that ends there, if nothing but entries follows it."""
        pending = self._pending
        first = pending.end
        while first > self.handed and type(pending.changes[first - 1 - pending.start]) is Entry:
            first -= 1
        if position <= first:
            return []
        self.hand_over(first)
        return cast(list[Entry], self._take_before(position))

    def _take_before(self, position: int) -> list[Change]:
        if position <= self.handed or self._is_stopped:
            return []
        start = self._pending.start
        changes = self._pending.changes[self.handed - start : position - start]
        sizes = [record_bytes(change) for change in changes if type(change) is Entry]
        self.handed = position
        size = sum(sizes)
        weight = size + ENTRY_OVERHEAD_BYTES * len(sizes)
        self._change_held(-weight)
        self._change_backlog(weight)
        self._waiting_bytes -= size
        self._queued_bytes += size
        return changes

    def spill(self) -> None:
        """Write all that is held, and give the replica a directory if it has none."""
        self.stays_in_memory = False
        self._change_backlog(self._memory_bytes)
        self.hand_over(self._pending.end)
        self.add(methodcaller("sync"))
        self._count_memory()

    def _count_memory(self) -> None:
        used_bytes = cast(MemoryStore, self.store).used_bytes if self.stays_in_memory else 0
        self._change_held(used_bytes - self._memory_bytes)
        self._memory_bytes = used_bytes

    def _change_held(self, size: int) -> None:
        self.held_bytes += size
        self._journal.hold(size)

    def _change_backlog(self, size: int) -> None:
        self.backlog_bytes += size
        self._journal.backlog_bytes += size

    # Jobs.

    def add(self, step: Step, done: Callable[[Any], None] | None = None) -> None:
        if self._is_stopped:
            return
        if self._next is None:
            self._next = []
            self._wake()
        self._next.append((step, done))

    def abandon(self) -> None:
        """Drop the queued work, and take no more."""
        self._is_stopped = True
        self._next = None

    def close(self, done: Callable[[], None]) -> None:
        """Finish the queued work, rest, release the files, and call `done`."""
        if not isinstance(self.store, MemoryStore) and (self.busy or not self.store.is_at_rest):
            self.add(methodcaller("rest"))
        self._is_stopped = True
        self._closers.append(done)
        self._wake()

    def _wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._journal.step(self._start)

    def _start(self) -> None:
        job = self._next
        self._next = None
        if job is None:
            if isinstance(self.store, MemoryStore):
                self._closed(None, None)
            else:
                self._disk.run(self.store.close, self._closed)
            return
        self._job_end = self.handed
        self._job_bytes = self._queued_bytes
        self._queued_bytes = 0
        self._room.writing_bytes += self._job_bytes
        self._job_backlog_bytes = self.backlog_bytes
        if not self.stays_in_memory:
            self._disk.run(partial(self._perform, job), partial(self._finish, job))
            return
        try:
            results = [step(self.store) for step, _ in job]
        except Exception as error:
            self._finish(job, None, error)
        else:
            self._finish(job, results, None)

    # The durability order: write, sync once, and only then tell anybody.

    def _perform(self, job: Job) -> list[Any]:
        if isinstance(self.store, MemoryStore):
            self.store = self.store.spill()
        results = [step(self.store) for step, _ in job]
        self.store.sync()
        return results

    def _finish(self, job: Job, results: list[Any] | None, error: BaseException | None) -> None:
        self.jobs_done += 1
        self._room.release(self._job_bytes)
        self._room.writing_bytes -= self._job_bytes
        self._change_backlog(-self._job_backlog_bytes)
        if error is None:
            try:
                self._announce(job, results or [])
            except Exception as raised:  # The owner is in an unknown state, and must be fenced.
                error = raised
        try:
            if error is not None:
                self._fail(error)
        finally:
            self.busy = False
            if self._next is not None or self._closers:
                self._wake()

    def _announce(self, job: Job, results: list[Any]) -> None:
        self._pending.drop_before(self._job_end)
        if not isinstance(self.store, MemoryStore):
            self._pending.memory = None
        self._count_memory()
        if self.store.is_reclaiming:
            self.add(methodcaller("reclaim"))
        for (_, done), result in zip(job, results, strict=True):
            if done is not None:
                done(result)

    def _fail(self, error: BaseException) -> None:
        """Nothing is retried: after a failed fsync, a second one succeeds without the data."""
        self.abandon()
        self._on_failure(error)

    def _closed(self, result: None, error: BaseException | None) -> None:
        if error is not None:
            self._fail(error)
        self._change_held(-self.held_bytes)
        self._change_backlog(-self.backlog_bytes)
        self._room.release(self._waiting_bytes + self._queued_bytes)
        self._waiting_bytes = self._queued_bytes = 0
        closers = self._closers
        self._closers = []
        self.busy = False
        for done in closers:
            done()
