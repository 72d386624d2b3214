"""A replica's log as the loop sees it: changed at once in memory, and made durable behind."""

import errno
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial

from broker.ranges import Ranges
from broker.storage.cache import CacheBudget, TailCache
from broker.storage.disk import Disk
from broker.storage.entry import Bodies, Checkpoint, Entry
from broker.storage.records import Record, record_bytes, record_of
from broker.storage.room import Room
from broker.storage.scrub import Place, Step
from broker.storage.store import Store
from broker.storage.writer import Writer

__all__ = ["CacheBudget", "Log"]


class Log:
    """No method blocks, and no callback is made from inside one. Work is done in the order asked.

    After a failure, or once `close` is called, no callback fires but that of `close`. An
    exception out of a callback counts as a failure. A read returns at least one record, and
    stops with the one that reaches `bytes_max`.
    """

    def __init__(
        self,
        disk: Disk,
        store: Store,
        budget: CacheBudget,
        room: Room,
        *,
        defer: Callable[[Callable[[], None]], object],
    ) -> None:
        manifest, recovered = store.manifest, store.recovered
        assert recovered is not None, "a store serves one log"
        store.recovered = None
        self._recovered = [(recovered.checkpoint, recovered.configs, manifest.numbers_held())]
        self._store, self._room = store, room
        self._writer = Writer(
            disk,
            store,
            defer,
            on_start=self._job_started,
            on_done=self._job_done,
            on_failure=lambda error: self.on_failure(error),
        )
        self.on_durable: Callable[[], None] = lambda: None  # durable_index or durable_term rose.
        self.on_failure: Callable[[BaseException], None] = _raise

        self.replica_id = manifest.replica_id
        self.term = self.durable_term = manifest.term
        self.vote = manifest.vote
        self.first_index = store.first_index
        self.last_index = self.durable_index = store.last_index
        self.checkpoint_index = recovered.checkpoint.index  # As last asked for.
        self.bytes_since_checkpoint = recovered.bytes_since_checkpoint
        # What the last checkpoint left in place, dead or not, for a later one to judge.
        self.bytes_spared = sum(each.size for each in manifest.log) - self.bytes_since_checkpoint
        self.bytes_appended = 0

        # Where each term starts, from the entry before first_index on.
        self._term_starts, self._terms = [manifest.base_index], [manifest.base_term]
        for segment in manifest.log:
            for index, term in segment.terms:
                self._note_term(index, term)
        self._cache = TailCache(budget, self.last_index + 1)
        self._released_index = 0
        self._installs = 0
        # The queued step that further appends can join, and its records.
        self._append_step: object = None
        self._batch: list[Record] = []
        # What the job in flight will have made durable.
        self._job_index = self._job_term = 0
        # What the room has promised to the queued job, and to the one in flight.
        self._queued_bytes = self._job_bytes = 0

    def take_recovered(self) -> tuple[Checkpoint, list[tuple[int, bytes]], Ranges]:
        """Once: the checkpoint, (index, command) of later CONFIG entries, and the numbers held."""
        return self._recovered.pop()

    @property
    def last_term(self) -> int:
        return self._terms[-1]

    @property
    def busy(self) -> bool:
        return self._writer.busy

    @property
    def is_short_of_room(self) -> bool:
        return self._room.is_low

    @property
    def jobs_done(self) -> int:
        return self._writer.jobs_done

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

    def _job_started(self) -> None:
        self._job_index, self._job_term = self.last_index, self.term
        self._append_step, self._batch = None, []
        self._queued_bytes, self._job_bytes = 0, self._queued_bytes

    def _job_done(self) -> None:
        self._room.release(self._job_bytes)
        self._job_bytes = 0
        if self._store.is_reclaiming:
            self._writer.add(self._store.reclaim)
        if (self.durable_index, self.durable_term) != (self._job_index, self._job_term):
            self.durable_index, self.durable_term = self._job_index, self._job_term
            self.on_durable()

    def _take_room(self, size: int, body_bytes: int) -> None:
        """To bodies, a disk that is down to its reserve is full, and their write fails."""
        if body_bytes and not self._room.fits(body_bytes):
            self._writer.next_job().steps.insert(0, (_refuse_bodies, None))
        self._queued_bytes += size
        self._room.promise(size)

    def _distrust_after(self, index: int) -> None:
        """Later entries are being replaced, so what the disk holds for them no longer counts."""
        self.durable_index = min(self.durable_index, index)
        self._job_index = min(self._job_index, index)
        self._released_index = min(self._released_index, index)

    def set_vote(self, term: int, vote: str | None) -> None:
        if (term, vote) != (self.term, self.vote):
            self.term, self.vote = term, vote
            self._writer.add(partial(self._store.set_vote, term, vote))

    def append(self, entries: Sequence[Entry], sync: bool = True) -> None:
        """With `sync` false they count as durable once written."""
        if not entries or self._writer.stopped:
            return
        job = self._writer.next_job()
        job.sync |= sync
        if not job.steps or job.steps[-1] is not self._append_step:
            self._batch = []
            self._append_step = step = (partial(self._store.append, self._batch), None)
            job.steps.append(step)
        size = body_bytes = 0
        for entry in entries:
            if entry.index != self.last_index + 1:
                raise ValueError(f"entry {entry.index} cannot follow {self.last_index}")
            self.last_index = entry.index
            self._note_term(entry.index, entry.term)
            self._cache.append(entry)
            # The CRC is taken here. In the writer thread each one would give up the GIL, and
            # then wait for a busy loop to hand it back.
            self._batch.append(record_of(entry))
            size += record_bytes(entry)
            body_bytes += len(entry.payload)
        self.bytes_appended += size
        self.bytes_since_checkpoint += size
        self._take_room(size, body_bytes)

    def truncate(self, from_index: int) -> None:
        if from_index > self.last_index:
            return
        if from_index <= self.checkpoint_index:
            raise ValueError(f"entry {from_index} is checkpointed and cannot be truncated")
        self.last_index = from_index - 1
        self._distrust_after(self.last_index)
        kept = bisect_left(self._term_starts, from_index)
        del self._term_starts[kept:], self._terms[kept:]
        self._cache.truncate(from_index)
        self._writer.add(partial(self._store.truncate, from_index))

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back once all that was asked so far is done and synced, unsynced appends too."""
        job = self._writer.next_job()
        job.sync = True
        job.waiters.append(callback)

    def cached(self, start: int, stop: int, bytes_max: int) -> list[Entry] | None:
        """Entries in [start, stop) from memory, or None if `start` has to be read from disk."""
        return self._cache.entries(start, stop, bytes_max)

    def read_entries(
        self, start: int, stop: int, bytes_max: int, done: Callable[[list[Entry]], None]
    ) -> None:
        """Entries in [start, stop), without any that have left the log in the meantime."""

        def check(entries: list[Entry]) -> None:
            current = [entry for entry in entries if self.term_at(entry.index) == entry.term]
            done(current if start >= self.first_index else [])

        self._writer.add(partial(self._store.read_entries, start, stop, bytes_max), check)

    def cached_bodies(self, number: int) -> Bodies | None:
        return self._cache.bodies(number)

    def read_bodies(
        self, wanted: Ranges, bytes_max: int, done: Callable[[list[Bodies]], None]
    ) -> None:
        """Whole records that hold the lowest of the wanted numbers stored here, ascending."""
        self._writer.add(partial(self._store.read_bodies, wanted.copy(), bytes_max), done)

    def add_bodies(self, bodies: list[Bodies], done: Callable[[], None]) -> None:
        """Store bodies fetched from a peer. They are durable when `done` is called."""
        if not self._writer.stopped:
            self._writer.add(partial(self._store.add_bodies, list(bodies)), lambda _: done())
            size = sum(len(each.payload) for each in bodies)
            self._take_room(size, size)

    def read_intact_bodies(
        self, wanted: Ranges, bytes_max: int, done: Callable[[list[Bodies]], None]
    ) -> None:
        """As `read_bodies`, but damage is no failure: it gives none."""
        self._writer.add(partial(self._store.read_intact_bodies, wanted.copy(), bytes_max), done)

    def scrub(self, place: Place, done: Callable[[Step], None]) -> None:
        """One step of reading every file back."""
        self._writer.add(partial(self._store.scrub, place), done)

    def mend(
        self, live: Ranges, fetched: list[Bodies], done: Callable[[Ranges | None], None]
    ) -> None:
        """Try to replace an archive that `scrub` found damaged. See scrub.py for the outcome."""
        self._writer.add(partial(self._store.mend, live.copy(), list(fetched)), done)

    def release(self, index: int, needed_index: int, needed_number: int) -> None:
        """Let durable entries up to `index` leave memory.

        Those from `needed_index` on, or with a message from `needed_number` on, stay while the
        budget allows.
        """
        self._released_index = min(index, self.durable_index)
        self._cache.evict(self._released_index, needed_index, needed_number)

    def checkpoint(
        self,
        index: int,
        config: bytes,
        encode_state: Callable[[], bytes],
        live: Ranges,
        weigh: Callable[[Ranges], int],
        keep_from: int,
        seal: bool,
        done: Callable[[], None],
    ) -> None:
        """Save the state as of `index`, call `done`, and go on to reclaim space.

        `live` are the messages in that state, and `weigh` gives the body bytes of some of them.
        It and `encode_state` are called off the loop. Entries from `keep_from` on stay readable,
        within a limit. `seal` lets the newest segment go too.
        """
        if self._writer.stopped:
            return
        term, installs, live = self.term_at(index), self._installs, live.copy()
        if term is None or index < self.checkpoint_index:
            raise ValueError(f"entry {index} is not between the checkpoint and the log's end")
        self.checkpoint_index, self.bytes_since_checkpoint = index, 0

        def save() -> tuple[int, int]:
            checkpoint = Checkpoint(index, term, config, encode_state())
            bytes_spared = self._store.checkpoint(checkpoint, live, weigh, keep_from, seal)
            return self._store.first_index, bytes_spared

        def saved(outcome: tuple[int, int]) -> None:
            first_index, self.bytes_spared = outcome
            if installs == self._installs:
                self._forget_before(first_index)
            done()

        self._writer.add(save, saved)

    def _forget_before(self, first_index: int) -> None:
        self.first_index = first_index
        older = bisect_right(self._term_starts, first_index - 1) - 1
        del self._term_starts[:older], self._terms[:older]
        self._term_starts[0] = first_index - 1

    def install(self, checkpoint: Checkpoint, done: Callable[[Ranges], None]) -> None:
        """Restart the log after a snapshot. Bodies are kept, and `done` gets their numbers."""
        self._distrust_after(min(self.checkpoint_index, checkpoint.index))
        self._installs += 1
        self.last_index = self.checkpoint_index = checkpoint.index
        self.first_index, self.bytes_since_checkpoint = checkpoint.index + 1, 0
        self._term_starts, self._terms = [checkpoint.index], [checkpoint.term]
        self._cache.restart(self.first_index)
        self._writer.add(partial(self._store.install, checkpoint), done)

    def rest(self) -> None:
        """For when the replica goes idle: sync, and save the synced offset outside the segment."""
        self._cache.make_room(self._released_index)
        if self.busy or not self._store.is_at_rest:
            self._writer.add(self._store.rest)

    def close(self, done: Callable[[], None]) -> None:
        """Finish queued writes, rest, and release memory and files. Works after a failure too."""
        self.rest()
        self._cache.restart(self.last_index + 1)
        self._writer.close(done)
        self._room.release(self._queued_bytes + self._job_bytes)
        self._queued_bytes = self._job_bytes = 0


def _refuse_bodies() -> None:
    raise OSError(errno.ENOSPC, "No space left on device, but for what is kept for acks")


def _raise(error: BaseException) -> None:
    raise error
