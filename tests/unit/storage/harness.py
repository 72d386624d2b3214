"""A log whose jobs run when the test says so, on the simulated disk or the real one."""

from collections import deque

from broker.protocol.message import pack_messages, unpack_messages
from broker.ranges import Ranges
from broker.storage.entry import COMMAND, Bodies, Entry
from broker.storage.log import CacheBudget, Log
from broker.storage.room import Room
from broker.storage.store import Store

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


class Replica:
    """Stands in for the loop and the writer thread, and records what the log reports."""

    def __init__(self, disk, segment_bytes_max=SEGMENT_BYTES):
        self.disk = disk
        self.segment_bytes_max = segment_bytes_max
        self.budget = CacheBudget(EVERYTHING)

    def create(self, durable=True):
        return self._attach(
            Store.create(
                self.disk,
                PATH,
                replica_id=42,
                term=1,
                vote="a",
                config=b"founders",
                durable=durable,
                segment_bytes_max=self.segment_bytes_max,
            )
        )

    def open(self):
        return self._attach(Store.open(self.disk, PATH, segment_bytes_max=self.segment_bytes_max))

    def salvage(self):
        def restate(found, lost_count):
            self.restated = numbers_of(found), lost_count
            return b"restated"

        size_max = self.segment_bytes_max
        store = Store.salvage(self.disk, PATH, segment_bytes_max=size_max, restate=restate)
        return self._attach(store)

    def _attach(self, store):
        self.turns = deque()
        self.failures = []
        self.log = Log(self, store, self.budget, Room(self.disk, 0), defer=self.turns.append)
        self.log.on_failure = self.failures.append
        self.recovered, self.configs, self.held = self.log.take_recovered()
        return self

    def run(self, job, done):
        """Disk.run, in two turns: the job, and then its report."""

        def perform():
            try:
                outcome = job(), None
            except Exception as error:
                outcome = None, error
            self.turns.append(lambda: done(*outcome))

        self.turns.append(perform)

    def turn(self, count=1):
        for _ in range(count):
            self.turns.popleft()()

    def settle(self):
        while self.turns:
            self.turn()

    def ask(self, method, *arguments):
        """What the method gives to its callback. Raises the log's failure instead, if any."""
        answers = []
        method(*arguments, lambda answer=None: answers.append(answer))
        self.settle()
        if self.failures:
            raise self.failures[0]
        (answer,) = answers
        return answer

    def write(self, count, term=1, size=2, sync=True):
        """Append entries, each in a write of its own."""
        written = []
        for _ in range(count):
            written.append(entry(self.log.last_index + 1, term, size))
            self.log.append(written[-1:], sync)
            self.settle()
        return written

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
        names = self.disk.list_directory(PATH)
        return [f"{PATH}/{name}" for name in names if name.endswith(suffix)]

    def contents(self):
        return {path: content(self.disk, path) for path in self.files()}

    def used_bytes(self):
        return sum(map(self.disk.size, self.files()))
