"""Random work on a log, against a model, with power cuts and kills between any two file calls.

A restart must find a log that the model has been through, no older than the last one that was
reported durable, and likewise a checkpoint. It must never call what it finds damage. The journal
is small, so it rolls over, and it has a neighbour's changes to carry.
"""

import errno
from dataclasses import dataclass, field, replace
from random import Random

import pytest

from broker.ranges import Ranges
from broker.storage import journal, log_end
from broker.storage.entry import CONFIG, Checkpoint, Entry
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import EVERYTHING, Node, Replica, bodies

SEEDS_PER_TEST = 25
STEPS = 300


@dataclass(frozen=True)
class State:
    term: int = 1
    vote: str | None = "a"
    checkpoint: Checkpoint = field(default=Checkpoint(0, 0, b"founders", b""))
    entries: tuple[Entry, ...] = ()  # After the checkpoint.
    logged: tuple[Entry, ...] = ()  # Whether checkpointed or not.
    live: Ranges = field(default_factory=Ranges)  # Bodies that must be held besides theirs.

    @property
    def last_index(self):
        return self.checkpoint.index + len(self.entries)

    @property
    def held(self):
        held = self.live.copy()
        for entry in self.entries:
            held.add(entry.first, entry.first + entry.size)
        return held


class Run:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.disk = SimulatedDisk(random)
        self.node = Node(self.disk, *random.choices((300, 2000, 20_000), k=2)).start()
        self.replica, self.neighbour = (
            Replica(self.node).found(),
            Replica(self.node, path="replicas/8"),
        )
        self.neighbours_entries = self.neighbour.found().append(3)
        self.next_number = 1000
        self.restarts = 0
        self._start_from(State())

    def _start_from(self, state):
        self.history = [state]
        self.oldest_allowed = self.oldest_saved = 0
        self.synced_appends = []  # Positions in the history.
        self.log = self.replica.log
        self.log.on_durable = self._on_durable

    @property
    def state(self):
        return self.history[-1]

    def _change(self, **changes):
        self.history.append(replace(self.state, **changes))

    def _promise(self, mark="oldest_saved"):
        """A callback that means: the present checkpoint and bodies, or the log, are durable."""
        position = len(self.history) - 1
        return lambda _=None: setattr(self, mark, max(getattr(self, mark), position))

    def _on_durable(self):
        for position in self.synced_appends:
            entry = self.history[position].entries[-1]
            if entry.index <= self.log.durable_index and entry in self.state.entries:
                self.oldest_allowed = max(self.oldest_allowed, position)
        terms = [state.term for state in self.history]
        self.oldest_allowed = max(self.oldest_allowed, terms.index(self.log.durable_term))

    def append(self):
        random, sync = self.random, self.random.random() < 0.7
        for _ in range(random.randint(1, 4)):
            first, size, payload = bodies(self.next_number, random.choice((0, 1, 3, 8)))
            self.next_number += size + 1
            held = (first, size, payload) if size else (0, 0, b"")
            kind, command = random.random() < 0.1, b"%d" % self.next_number
            index, term = self.state.last_index + 1, self.state.term
            entry = Entry(index, term, int(kind), *held[:2], command, held[2])
            self._change(entries=(*self.state.entries, entry), logged=(*self.state.logged, entry))
            self.log.append([entry], sync)
            if sync:
                self.synced_appends.append(len(self.history) - 1)

    def vote(self):
        term, vote = self.state.term + self.random.randint(0, 1), self.random.choice(("b", None))
        self._change(term=term, vote=vote)
        self.log.set_vote(term, vote)

    def truncate(self):
        kept = self.random.randint(0, len(self.state.entries))
        gone, logged = self.state.entries[kept:], self.state.logged
        self._change(entries=self.state.entries[:kept], logged=logged[: len(logged) - len(gone)])
        self.log.truncate(self.state.last_index + 1)
        self._change(term=self.state.term + 1, vote=None)  # As in Raft: a newer leader's doing.
        self.log.set_vote(self.state.term, None)

    def checkpoint(self):
        random, state = self.random, self.state
        applied = random.randint(0, len(state.entries))
        index = state.checkpoint.index + applied
        term = state.entries[applied - 1].term if applied else state.checkpoint.term
        share = random.choice((0, 0.2, 0.9, 1))
        candidates = replace(state, entries=state.entries[:applied]).held
        live = Ranges.of(number for number in candidates if random.random() < share)
        checkpoint = Checkpoint(index, term, b"config", random.randbytes(8))
        self._change(checkpoint=checkpoint, entries=state.entries[applied:], live=live)
        self.log.checkpoint(
            index,
            checkpoint.config,
            lambda: checkpoint.state,
            live,
            lambda numbers: 100 * len(numbers),
            random.choice((index + 1, random.randint(0, index))),
            random.random() < 0.5,
            self._promise(),
        )

    def install(self):
        index = self.state.checkpoint.index + self.random.randint(1, 30)
        checkpoint = Checkpoint(index, self.state.term, b"config", self.random.randbytes(8))
        live = self.state.held
        self._change(checkpoint=checkpoint, entries=(), logged=(), live=live)
        kept = self._promise()

        def done(held):
            assert not live - held
            kept()

        self.log.install(checkpoint, done)

    def add_bodies(self):
        random = self.random
        fetched = [bodies(random.randint(1, 200), random.randint(1, 6)) for _ in range(3)]
        added = Ranges.of(first + at for first, size, _ in fetched for at in range(size))
        self._change(live=self.state.live | added)
        self.log.add_bodies(fetched, self._promise())

    def wait(self):
        self.log.when_durable(self._promise("oldest_allowed"))

    def rest(self):
        self.log.rest()
        self.node.journal.tick()

    def read(self):
        state, log = self.state, self.log
        start = self.random.randint(state.checkpoint.index + 1, state.last_index + 1)
        expected = list(state.entries[start - state.checkpoint.index - 1 :])
        log.release(self.random.randint(0, state.last_index), start, self.next_number)
        assert log.cached(start, state.last_index + 1, EVERYTHING) in (None, expected)
        assert [log.term_at(entry.index) for entry in expected] == [each.term for each in expected]
        if wanted := state.held.between(self.random.randint(0, self.next_number), 1 << 60):

            def done(found):
                assert found[0] == bodies(*found[0][:2])
                assert found[0].first <= wanted.first < found[0].first + found[0].size

            log.read_bodies(wanted, 1, done)

    def work(self):
        for _ in range(self.random.randint(1, 5)):
            if self.node.turns:
                self.node.turn()
        for failure in self.replica.failures + self.node.fatal:
            if not isinstance(failure, OSError):
                raise failure
        if self.node.fatal:
            self.restart()
        elif self.replica.failures:
            self.reopen()

    def arm(self):
        fault = self.random.random()
        if fault < 0.15:
            self.disk.fail_next_sync()
        elif fault < 0.4:
            self.disk.fail_next(self.random.choice(("write", "create", "rename")), errno.ENOSPC)
        elif fault < 0.5:
            self.disk.capacity = self.disk.used_bytes() + self.random.randrange(2000)
        else:
            self.disk.interrupt_after(self.random.randrange(40))

    def _mend(self):
        self.disk.mend()
        self.disk.capacity = 1 << 40
        self.disk.interrupt_after(None)

    def reopen(self):
        """Within the same process, where not even a volatile entry may be lost once reported."""
        reported = [it for it in self.state.entries if it.index <= self.log.durable_index]
        closed = []
        self.log.close(lambda: closed.append(True))
        while not closed:
            self.node.turn()
        self._mend()
        self.node.settle()
        if self.node.fatal:
            self.restart()
            return
        self.replica.open()
        self._start_from(self._check_recovered())
        assert all(self.log.last_index >= it.index for it in reported)
        self.replica.ask(self.log.when_durable)

    def restart(self):
        while True:
            self.random.choice((self.disk.power_cut, self.disk.process_died))()
            if self.random.random() < 0.3:
                self.disk.interrupt_after(self.random.randrange(30))
            try:
                self.node.start()
                self.replica.open()
                break
            except PowerCut:
                continue
            except OSError as error:
                assert error.errno == errno.EIO
        self._mend()
        if self.random.random() < 0.3:
            assert self.neighbour.open().entries() == self.neighbours_entries
        self.restarts += 1
        self._start_from(self._check_recovered())

    def _check_recovered(self):
        replica, log = self.replica, self.replica.log
        checkpoint = replica.recovered
        entries = tuple(entry for entry in replica.entries() if entry.index > checkpoint.index)
        saved = [it for it in self.history[self.oldest_saved :] if it.checkpoint == checkpoint]
        assert saved, "the recovered checkpoint is none that was allowed"
        assert any(
            (it.term, it.vote, it.last_index) == (log.term, log.vote, log.last_index)
            and tuple(each for each in it.logged if each.index > checkpoint.index) == entries
            for it in self.history[self.oldest_allowed :]
        ), "the recovered log is none that was allowed"
        state = State(log.term, log.vote, checkpoint, entries, entries, saved[0].live)
        assert replica.readable(state.held) == state.held
        assert not state.held - replica.held
        assert replica.configs == [(e.index, e.command) for e in entries if e.kind == CONFIG]
        assert log.durable_index == log.last_index == state.last_index
        assert log.term_at(checkpoint.index) == checkpoint.term
        assert len(replica.files(".checkpoint")) == 1
        return state

    def play(self):
        weights = {
            self.append: 25,
            self.work: 40,
            self.wait: 4,
            self.vote: 3,
            self.truncate: 3,
            self.checkpoint: 5,
            self.install: 1,
            self.add_bodies: 2,
            self.rest: 2,
            self.read: 4,
            self.arm: 6,
            self.restart: 2,
        }
        for action in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            try:
                action()
            except PowerCut:
                self.restart()
        self.restart()
        assert self.neighbour.open().entries() == self.neighbours_entries


@pytest.mark.parametrize("first_seed", range(0, 8 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_what_was_reported_durable_outlives_any_crash(first_seed, monkeypatch):
    monkeypatch.setattr(log_end, "DIRECT_BYTES", 2500)
    monkeypatch.setattr(journal, "HELD_BYTES_MAX", 20_000 if first_seed % 2 else 1 << 20)
    restarts = 0
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        run = Run(seed)
        try:
            run.play()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        restarts += run.restarts
    assert restarts > 5 * SEEDS_PER_TEST
