"""A replica's log as the loop sees it: changed at once in memory, and made durable behind."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TypeVar, cast

from broker.ranges import Ranges
from broker.storage.cache import ENTRY_OVERHEAD_BYTES
from broker.storage.entry import Bodies, Checkpoint, Entry
from broker.storage.log_end import LogEnd
from broker.storage.memory_store import AnyStore, MemoryStore
from broker.storage.records import record_bytes
from broker.storage.scrub import Place, Step
from broker.storage.store import Store

T = TypeVar("T")

# How much of what need not be durable is worth a checkpoint that forgets it, on disk and in memory.
FORGET_BYTES = 4 << 20
FORGET_IN_MEMORY_BYTES = 64 << 10


class Log(LogEnd):
    """No method blocks, and no callback is made from inside one. Work is done in the order asked.

    After a failure, or once `close` is called, no callback fires but that of `close`. An
    exception out of a callback counts as a failure. A read returns at least one record, and
    stops with the one that reaches `bytes_max`.
    """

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

        newest = self._cache.entries(max(start, self._volatile_from), stop, bytes_max) or []

        def read(store: AnyStore) -> list[Entry]:
            found = store.read_entries(start, stop, bytes_max)
            if found and newest and newest[0].index == found[-1].index + 1:
                found += _within(newest, bytes_max - sum(map(record_bytes, found)), record_bytes)
            return found

        if start >= self._volatile_from:
            self._answer(check, newest)
        else:
            self._ask(read, check)

    def cached_bodies(self, number: int) -> Bodies | None:
        return self._cache.bodies(number)

    def read_bodies(
        self, wanted: Ranges, bytes_max: int, done: Callable[[list[Bodies]], None]
    ) -> None:
        """Whole records that hold the lowest of the wanted numbers stored here, ascending."""
        wanted, newest = wanted.copy(), self._cache.find(wanted, self._volatile_from, bytes_max)

        def read(store: AnyStore) -> list[Bodies]:
            found = store.read_bodies(wanted, bytes_max)
            if not found:
                return newest
            later = [each for each in newest if each.first > found[-1].first]
            return found + _within(later, bytes_max - sum(map(_body_bytes, found)), _body_bytes)

        if newest and newest[0].first <= wanted.first:
            self._answer(done, newest)
        else:
            self._ask(read, done)

    def add_bodies(self, bodies: list[Bodies], done: Callable[[], None]) -> None:
        """Store bodies fetched from a peer. They are durable when `done` is called."""
        if not self._is_stopped:
            bodies, size = list(bodies), sum(len(each.payload) for each in bodies)
            self._check_room(size)
            self._writer.promise(size)
            self._ask(lambda store: store.add_bodies(bodies), lambda _: done())

    def read_intact_bodies(
        self, wanted: Ranges, bytes_max: int, done: Callable[[list[Bodies] | None], None]
    ) -> None:
        """As `read_bodies`, but damage is no failure: it gives None."""
        wanted = wanted.copy()
        self._ask(lambda store: store.read_intact_bodies(wanted, bytes_max), done)

    def scrub(self, place: Place, done: Callable[[Step], None]) -> None:
        """One step of reading every file back."""
        if isinstance(self._writer.store, MemoryStore):
            self._answer(done, Step(None, 0))
        else:
            self._writer.add(lambda store: cast(Store, store).scrub(place), self._told(done))

    def mend(
        self, live: Ranges, fetched: list[Bodies], done: Callable[[Ranges | None], None]
    ) -> None:
        """Try to replace an archive that `scrub` found damaged. See scrub.py for the outcome."""
        live = live.copy()
        fetched = list(fetched)
        self._ask(lambda store: cast(Store, store).mend(live, fetched), done)

    def release(self, index: int, needed_index: int, needed_number: int) -> None:
        """Let durable entries up to `index` leave memory.

        Those from `needed_index` on, or with a message from `needed_number` on, stay while the
        budget allows.
        """
        self._released_index = min(index, self.durable_index, self._volatile_from - 1)
        self._cache.evict(self._released_index, needed_index, needed_number)

    def has_enough_to_forget(self, live_count: int, idle: bool) -> bool:
        """Whether a checkpoint would free memory that could otherwise only be spilled."""
        if 2 * live_count > self._messages_since_checkpoint:
            return False
        if not self._writer.stays_in_memory:
            return self.held_bytes >= FORGET_BYTES
        overhead = ENTRY_OVERHEAD_BYTES * (self.last_index - self.checkpoint_index)
        return idle or self.bytes_since_checkpoint + overhead >= FORGET_IN_MEMORY_BYTES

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
        if self._is_stopped:
            return
        term = self.term_at(index)
        installs = self._installs
        live = live.copy()
        if term is None or index < self.checkpoint_index:
            raise ValueError(f"entry {index} is not between the checkpoint and the log's end")
        self.checkpoint_index = index
        self.bytes_since_checkpoint = 0
        self._messages_since_checkpoint = 0
        # Entries that it covers need not be written first, unless the log is wanted for longer.
        is_frugal = index >= self._volatile_from or (seal and self._room.is_low)
        position = self._end - (self.last_index - index)
        skipped = self._writer.skip_before(position) if is_frugal and keep_from > index else []
        if not skipped:
            self._writer.hand_over(max(position, self._firm))
        kept = [
            Bodies(each.first, each.size, each.payload)
            for each in skipped
            if each.size and live.between(each.first, each.first + each.size)
        ]

        def save(store: AnyStore) -> tuple[int, int]:
            if skipped:
                store.skip(index, term, len(skipped), kept)
            checkpoint = Checkpoint(index, term, config, encode_state())
            bytes_spared = store.checkpoint(checkpoint, live, weigh, keep_from, seal)
            return store.first_index, bytes_spared

        def saved(outcome: tuple[int, int]) -> None:
            first_index, self.bytes_spared = outcome
            if installs == self._installs:
                self._forget_before(first_index)
            done()

        self._writer.add(save, self._told(saved))

    def _forget_before(self, first_index: int) -> None:
        self.first_index = first_index
        older = bisect_right(self._term_starts, first_index - 1) - 1
        del self._term_starts[:older], self._terms[:older]
        self._term_starts[0] = first_index - 1

    def install(self, checkpoint: Checkpoint, done: Callable[[Ranges], None]) -> None:
        """Restart the log after a snapshot. Bodies are kept, and `done` gets their numbers."""
        if self._is_stopped:
            return
        self._distrust_after(min(self.checkpoint_index, checkpoint.index))
        self._installs += 1
        self.last_index = self.checkpoint_index = checkpoint.index
        self.first_index = checkpoint.index + 1
        self.bytes_since_checkpoint = 0
        self._term_starts = [checkpoint.index]
        self._terms = [checkpoint.term]
        self._cache.restart(self.first_index)
        self._add_snapshot(checkpoint, done)

    def rest(self) -> None:
        """For when the replica goes idle. The journal rests once for all the logs, so only one that
        has written to its own segment has a synced offset to save."""
        self._cache.make_room(self._released_index)
        if not self._writer.store.is_at_rest:
            self._writer.add(lambda store: store.rest())


def _within(records: list[T], bytes_max: int, size_of: Callable[[T], int]) -> list[T]:
    """Up to the one that reaches `bytes_max`."""
    for count, record in enumerate(records):
        if bytes_max <= 0:
            return records[:count]
        bytes_max -= size_of(record)
    return records


def _body_bytes(bodies: Bodies) -> int:
    return len(bodies.payload)
