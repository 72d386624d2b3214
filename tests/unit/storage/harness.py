"""A log whose jobs run when the test says so, on the simulated disk or the real one."""

from collections import deque
from unittest.mock import patch

from broker.protocol.message import pack_messages, unpack_messages
from broker.ranges import Ranges
from broker.storage import log_end
from broker.storage.cache import CacheBudget
from broker.storage.entry import COMMAND, Bodies, Checkpoint, Entry
from broker.storage.journal import Journal
from broker.storage.log import Log
from broker.storage.manifest import Manifest
from broker.storage.memory_store import MemoryStore
from broker.storage.opening import open_store, salvage_store
from broker.storage.replay import Replay
from broker.storage.room import Room

PATH = "replicas/7"
SEGMENT_BYTES = 4096
EVERYTHING = 1 << 30


def message(number):
    return b"\0\0", b"\0\0", (b"<%d>" % number).ljust(100, b".")


def bodies(first, size):
    return Bodies(first, size, pack_messages([message(first + at) for at in range(size)]))


def entry(index, term=1, size=2):
    """Its messages are numbered so that term and index can be read off them."""
    first = term * 1_000_000 + index * 10 if size else 0
    payload = bodies(first, size).payload if size else b""
    return Entry(index, term, COMMAND, first, size, b"command %d" % index, payload)


def numbers_of(entries):
    return Ranges.of(each.first + at for each in entries for at in range(each.size))


def content(disk, path):
    return disk.read(path, 0, disk.size(path))


def overwrite(disk, path, offset, data):
    disk.write(path, offset, [data])
    disk.sync(path)


def flip(disk, path, offset):
    overwrite(disk, path, offset, bytes([disk.read(path, offset, 1)[0] ^ 0x10]))


def directly():
    return patch.object(log_end, "DIRECT_BYTES", 0)


class Node:
    """A journal, and a stand-in for the loop and the writer threads."""

    def __init__(self, disk, segment_bytes_max=SEGMENT_BYTES, journal_bytes_max=EVERYTHING):
        self.disk = disk
        self.segment_bytes_max, self.journal_bytes_max = segment_bytes_max, journal_bytes_max
        self.budget = CacheBudget(EVERYTHING)

    def __getattr__(self, name):
        return getattr(self.disk, name)

    def start(self):
        """As a new process would."""
        self.turns, self.fatal, self.jobs = deque(), [], 0
        self.replay = replay = Replay(self, self.segment_bytes_max)
        replay.adopt()
        room, defer = Room(self.disk, 0), self.turns.append
        self.journal = Journal(self, replay, room, self.journal_bytes_max, defer, defer)
        self.journal.on_failure = self.fatal.append
        return self

    def run(self, job, done):
        """Disk.run, in two turns: the job, and then its report."""

        def perform():
            try:
                outcome = job(), None
            except Exception as error:
                outcome = None, error
            self.turns.append(lambda: done(*outcome))

        self.jobs += 1
        self.turns.append(perform)

    def run_first(self, job, done):
        self.run(job, done)

    def turn(self, count=1):
        for _ in range(count):
            self.turns.popleft()()

    def settle(self):
        while self.turns:
            self.turn()

    def idle(self):
        for _ in range(2):
            self.journal.tick()
            self.settle()


class Replica:
    """A log that records what it reports. Given a disk, it has a node to itself."""

    def __init__(self, host, segment_bytes_max=SEGMENT_BYTES, path=PATH):
        self._is_alone = not isinstance(host, Node)
        self.node = Node(host, segment_bytes_max) if self._is_alone else host
        self.disk, self.budget, self.path = self.node.disk, self.node.budget, path
        self.turn, self.settle = self.node.turn, self.node.settle

    @property
    def _found(self):
        node = self.node.start() if self._is_alone else self.node
        return node, self.path, node.journal.pending.get(self.path), node.segment_bytes_max

    def create(self):
        """With its directory."""
        self.found().ask(self.log.settle)
        return self

    def found(self, durable=True):
        node, path, _, size_max = self._found
        store = MemoryStore(
            Manifest(node, path, durable, 42, 1, "a"), Checkpoint(0, 0, b"founders", b""), size_max
        )
        errors = []
        node.journal.found(store, errors.append)
        self.settle()
        if errors[0]:
            raise errors[0]
        return self._attach(store)

    def open(self):
        return self._attach(open_store(*self._found))

    def salvage(self):
        def restate(found, lost_count, _):
            self.restated = numbers_of(found), lost_count
            return b"restated"

        store = salvage_store(*self._found, restate)
        self.node.journal.forget(self.path)
        self.settle()
        return self._attach(store)

    def _attach(self, store):
        self.failures = []
        self.log = Log(self.node.journal, store, self.budget)
        self.log.on_failure = self.failures.append
        self.recovered, self.configs, self.held = self.log.take_recovered()
        return self

    def ask(self, method, *arguments):
        """What the method gives to its callback. Raises the log's failure instead, if any."""
        answers = []
        method(*arguments, lambda answer=None: answers.append(answer))
        self.settle()
        if self.failures:
            raise self.failures[0]
        (answer,) = answers
        return answer

    def append(self, count, term=1, size=2, sync=True):
        """Append entries, each in a turn of its own."""
        written = []
        for _ in range(count):
            written.append(entry(self.log.last_index + 1, term, size))
            self.log.append(written[-1:], sync)
            self.settle()
        return written

    def write(self, count, term=1, size=2):
        """Append entries, each in a write of its own to the segment, as large ones would be."""
        with directly():
            return self.append(count, term, size)

    def checkpoint(self, live, *, index=None, keep_from=None, seal=True):
        index = self.log.last_index if index is None else index
        self.ask(
            self.log.checkpoint,
            index,
            b"config",
            lambda: b"state %d" % index,
            live,
            lambda numbers: 100 * len(numbers),
            index + 1 if keep_from is None else keep_from,
            seal,
        )

    def close(self):
        self.ask(self.log.close)

    def entries(self):
        log = self.log
        return self.ask(log.read_entries, log.first_index, log.last_index + 1, EVERYTHING)

    def readable(self, wanted):
        """The wanted numbers that can be read, having checked each one's content."""
        found = Ranges()
        for first, size, payload in self.ask(self.log.read_bodies, wanted, EVERYTHING):
            assert unpack_messages(payload) == tuple(map(message, range(first, first + size)))
            found.add(first, first + size)
        return found & wanted

    def files(self, suffix=""):
        names = self.disk.list_directory(self.path)
        return [f"{self.path}/{name}" for name in names if name.endswith(suffix)]

    def contents(self):
        return {path: content(self.disk, path) for path in self.files()}

    def used_bytes(self):
        return sum(map(self.disk.size, self.files()))
