"""Stands in for `storage.Log`. Its disk does nothing until the test calls `sync`."""

from broker.ranges import Ranges
from broker.storage.entry import Bodies


class MemoryLog:
    bytes_spared = jobs_done = 0
    is_short_of_room = False

    def __init__(self, replica_id, start, entries):
        self.replica_id, self._start, self.entries = replica_id, start, list(entries)
        self.term = self.durable_term = self.last_term
        self.vote = None
        self.durable_index, self.checkpoint_index = self.last_index, start.index
        self.bytes_appended = self.bytes_since_checkpoint = 0
        self.bodies = []
        self.is_cached = True
        self.last_append_syncs = None
        self._waiters = []

    def sync(self):
        """Everything that has been asked of the disk is done."""
        self.durable_index, self.durable_term = self.last_index, self.term
        self.jobs_done += 1
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter()
        self.on_durable()

    def take_recovered(self):
        return self._start, [], Ranges()

    @property
    def first_index(self):
        return self._start.index + 1

    @property
    def last_index(self):
        return self._start.index + len(self.entries)

    @property
    def last_term(self):
        return self.term_at(self.last_index)

    @property
    def terms(self):
        return [entry.term for entry in self.entries]

    @property
    def busy(self):
        return bool(self._waiters) or self.durable_index < self.last_index

    def term_at(self, index):
        return {each.index: each.term for each in (self._start, *self.entries)}.get(index)

    def term_start(self, index):
        known = self._start, *self.entries
        return next(each.index for each in known if each.term == self.term_at(index))

    def set_vote(self, term, vote):
        self.term, self.vote = term, vote

    def when_durable(self, callback):
        self._waiters.append(callback)

    def append(self, entries, sync=True):
        assert entries[0].index == self.last_index + 1
        self.entries += entries
        self.last_append_syncs = sync
        size = sum(len(entry.command) + len(entry.payload) for entry in entries)
        self.bytes_appended += size
        self.bytes_since_checkpoint += size

    def truncate(self, from_index):
        del self.entries[from_index - self.first_index :]
        self.durable_index = min(self.durable_index, self.last_index)

    def install(self, checkpoint, done):
        self.durable_index = min(self.durable_index, self.checkpoint_index)
        self._start, self.entries, self.checkpoint_index = checkpoint, [], checkpoint.index
        self.when_durable(lambda: done(Ranges()))

    def checkpoint(self, index, config, encode_state, live, weigh, keep_from, seal, done):
        self.checkpoint_index, self.bytes_since_checkpoint = index, 0
        self.kept_from = keep_from
        self.when_durable(done)

    def _between(self, start, stop):
        return [entry for entry in self.entries if start <= entry.index < stop]

    def cached(self, start, stop, bytes_max):
        if not self.is_cached or start < self.first_index:
            return None
        entries = self._between(start, stop)
        return entries[:1] if len(entries[0].payload) >= bytes_max else entries

    def read_entries(self, start, stop, bytes_max, done):
        self.when_durable(lambda: done(self._between(start, stop)))

    def add_bodies(self, bodies: list[Bodies], done):
        self.bodies += bodies
        self.when_durable(done)

    def read_bodies(self, wanted, bytes_max, done):
        self.when_durable(lambda: done([each for each in self.bodies if each.first in wanted]))

    def has_enough_to_forget(self, live_count, idle):
        return False

    def release(self, index, needed_index, needed_number):
        """There is no cache to trim."""

    def rest(self):
        """There is no file to close."""
