"""A disk in memory that keeps no promise beyond those of POSIX, and breaks on request.

Every file and directory has what reads see, what is durable, and the changes between the two.
A sync makes those changes durable; a power cut applies any part of them.
"""

import asyncio
import contextvars
import errno
import os
import re
from functools import lru_cache
from posixpath import split

SECTOR_BYTES = 512
BYSTANDERS = "node.new", "journal/index.new"


class PowerCut(BaseException):
    """Ends a job between two file calls. No handler in the code under test may see it."""


def _error(code, path):
    return OSError(code, os.strerror(code), path)


@lru_cache(maxsize=4096)
def _names(path):
    return tuple(filter(None, path.split("/")))


def _put(content, offset, data):
    """Write `data` at `offset`, or with None make that the length."""
    if offset > len(content):
        content.extend(bytes(offset - len(content)))
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


class _File:
    def __init__(self):
        self.content = bytearray()
        self.durable = bytearray()
        self.changes = []

    def change(self, offset, data):
        _put(self.content, offset, data)
        self.changes.append((offset, data))

    def sync(self):
        for offset, data in self.changes:
            _put(self.durable, offset, data)
        self.changes = []

    def forget(self):
        self.content, self.changes = self.durable.copy(), []

    def copy(self):
        copy = _File()
        copy.content = self.content.copy()
        copy.durable = self.content.copy()
        return copy

    def lose_power(self, random):
        if not self.changes:
            return
        fate = random.choice(("lost", "kept", "mixed", "mixed"))
        if fate == "lost":
            self.changes = []
        elif fate == "mixed":
            self.changes = [
                part for change in self.changes for part in _surviving_parts(random, *change)
            ]
        self.sync()
        self.forget()


def _surviving_parts(random, offset, data):
    fate = random.choice(("lost", "kept", "torn", "zeros", "sectors"))
    if fate == "lost":
        return []
    if fate == "kept" or not data:
        return [(offset, data)]
    tear = random.randrange(len(data))
    if fate == "torn":
        return [(offset, data[:tear])]
    if fate == "zeros":
        return [(offset, data[:tear].ljust(len(data), b"\0"))]
    step = max(random.choice((64, SECTOR_BYTES)), len(data) // 32)
    starts = [start for start in range(0, len(data), step) if random.random() < 0.7]
    return [(offset + start, data[start : start + step]) for start in starts]


def _link(names, change):
    for name, node in change.items():
        if node is None:
            names.pop(name, None)
        else:
            names[name] = node


class _Directory:
    def __init__(self):
        self.content = {}
        self.durable = {}
        self.changes = []

    def change(self, change):
        """Point names at nodes, or at None, as one atomic step."""
        _link(self.content, change)
        self.changes.append(change)

    def sync(self):
        self.durable, self.changes = dict(self.content), []

    def copy(self):
        copy = _Directory()
        copy.content = {name: node.copy() for name, node in self.content.items()}
        copy.sync()
        return copy

    def lose_power(self, random):
        share_kept = random.choice((0, 0.5, 0.5, 1)) if self.changes else 0
        for change in self.changes:
            if random.random() < share_kept:
                _link(self.durable, change)
        self.content, self.changes = dict(self.durable), []
        for name in sorted(self.content):
            self.content[name].lose_power(random)

    def files(self, prefix=""):
        for name, node in sorted(self.content.items()):
            if isinstance(node, _File):
                yield prefix + name, node
            else:
                yield from node.files(f"{prefix}{name}/")


class SimulatedDisk:
    """Implements Disk. It outlives its node: a restarted node is given the same object."""

    def __init__(self, random, capacity=1 << 40):
        self.random = random
        self.capacity = capacity
        self.latency_s = (0.0001, 0.002)
        self.calls = 0
        self.syncs = 0
        self.bytes_read = 0
        self._root = _Directory()
        self._life = 0  # Jobs from an earlier life of the process are dropped.
        self._stalled = None
        self._fail_next_sync = False
        self._failures = {}  # By the name of a file call: (errno, pattern of paths).
        self._calls_until_cut = None
        self._cut_next_job = None

    # Faults

    def process_died(self):
        """kill -9: jobs in flight are dropped, and unsynced data stays visible but not durable."""
        self._life += 1
        self._calls_until_cut = self._cut_next_job = None

    def power_cut(self):
        self.process_died()
        self._root.lose_power(self.random)

    def cut_during_next_job(self, on_cut, *, power=True):
        """Stop the next job between two file calls, or just after its last, and call `on_cut`.

        With `power` false it is the process alone that dies.
        """
        self._cut_next_job = on_cut, power

    def interrupt_after(self, calls):
        """For blocking code: let this many file calls pass, then raise PowerCut from the next."""
        self._calls_until_cut = calls

    def fail_next_sync(self, *, identity_too=False):
        """The next sync of a file fails with EIO and discards the bytes that it was to save.

        The node's identity and the journal's index are saved beside every spell of writing, so they
        would often come first.
        """
        self._fail_next_sync, self._spared = True, () if identity_too else BYSTANDERS

    def fail_next(self, call, code=errno.EIO, *, path=""):
        """The next such call on a path that matches fails, and changes nothing.

        `call` is "create", "write", "read", "exists", "rename" or "sync_directory".
        """
        self._failures[call] = code, path

    def mend(self):
        """Call off the failures that have not happened yet."""
        self._fail_next_sync = False
        self._failures.clear()

    @property
    def is_failing(self):
        return self._fail_next_sync or bool(self._failures) or self.capacity < 1 << 40

    def stall(self):
        if self._stalled is None:
            self._stalled = []

    def resume(self):
        stalled, self._stalled = self._stalled or [], None
        for schedule in stalled:
            schedule()

    def flip_bit(self, path, offset):
        file, bit = self._find(path), 1 << self.random.randrange(8)
        file.content[offset] ^= bit
        if offset < len(file.durable):
            file.durable[offset] ^= bit

    def cut_short(self, path, size):
        file = self._find(path)
        file.change(size, None)
        file.sync()

    def delete(self, path):
        parent, name = self._parent(path)
        parent.change({name: None})
        parent.sync()

    def wipe(self):
        self.process_died()
        self._root = _Directory()

    def copy(self):
        """An image of every file as reads see it at this instant, for `restore` on any disk."""
        return self._root.copy()

    def restore(self, image):
        """Replace every file with those of an image, which can be used again."""
        self.process_died()
        self._root = image.copy()

    def paths(self):
        """Every file, sorted."""
        return sorted(path for path, _ in self._root.files())

    def used_bytes(self):
        return sum(len(file.content) for _, file in self._root.files())

    # Jobs

    def run(self, job, done):
        # No closures that name each other: the collector is off, so they would keep every job.
        place = asyncio.get_running_loop(), self._life, contextvars.copy_context()
        self._later(place, self._perform, place, job, done)

    def _later(self, place, callback, *arguments):
        loop, life, context = place
        delay = self.random.uniform(*self.latency_s)
        loop.call_later(delay, self._if_alive, life, callback, arguments, context=context)

    def _if_alive(self, life, callback, arguments):
        if life == self._life:
            callback(*arguments)

    def _perform(self, place, job, done):
        if self._stalled is not None:
            self._stalled.append(lambda: self._later(place, self._perform, place, job, done))
            return
        cut, self._cut_next_job = self._cut_next_job, None
        if cut:
            self._calls_until_cut = self.random.randrange(self.random.choice((3, 10, 30)))
        try:
            outcome = job(), None
        except PowerCut:
            if not cut:
                raise
        except Exception as error:
            outcome = None, error
        if not cut:
            self._later(place, done, *outcome)
            return
        on_cut, power = cut
        if power:
            self.power_cut()
        else:
            self.process_died()
        on_cut()

    def run_first(self, job, done):
        self.run(job, done)

    def free_bytes(self):
        return max(self.capacity - self.used_bytes(), 0)

    def close(self):
        self.process_died()

    # File calls

    def _call(self):
        if self._calls_until_cut is not None:
            if self._calls_until_cut == 0:
                raise PowerCut
            self._calls_until_cut -= 1
        self.calls += 1

    def _fail_if_due(self, call, path):
        if call in self._failures and re.search(self._failures[call][1], path):
            raise _error(self._failures.pop(call)[0], path)

    def _find(self, path):
        node = self._root
        for name in _names(path):
            node = node.content.get(name) if isinstance(node, _Directory) else None
            if node is None:
                raise _error(errno.ENOENT, path)
        return node

    def _parent(self, path):
        parent, name = split(path)
        return self._find(parent), name

    def _has(self, path):
        try:
            self._find(path)
        except FileNotFoundError:
            return False
        return True

    def create(self, path):
        self._call()
        self._fail_if_due("create", path)
        parent, name = self._parent(path)
        if name in parent.content:
            parent.content[name].change(0, None)
        else:
            parent.change({name: _File()})

    def write(self, path, offset, buffers):
        self._call()
        self._fail_if_due("write", path)
        file, data = self._find(path), b"".join(buffers)
        if self.capacity < 1 << 40:  # Adding up every file is too slow to do without need.
            room = max(len(file.content) + self.free_bytes() - offset, 0)
            if room < len(data):
                file.change(offset, data[:room])
                raise _error(errno.ENOSPC, path)
        file.change(offset, data)

    def read(self, path, offset, size):
        self._call()
        self._fail_if_due("read", path)
        data = bytes(self._find(path).content[offset : offset + size])
        self.bytes_read += len(data)
        return data

    def evict(self, path):
        self._find(path)

    def size(self, path):
        self._call()
        return len(self._find(path).content)

    def truncate(self, path, size):
        self._call()
        self._find(path).change(size, None)

    def sync(self, path):
        self._call()
        self.syncs += 1
        file = self._find(path)
        if self._fail_next_sync and path not in self._spared:
            self._fail_next_sync = False
            file.forget()
            raise _error(errno.EIO, path)
        file.sync()

    def exists(self, path):
        self._call()
        self._fail_if_due("exists", path)
        return self._has(path)

    def rename(self, path, new_path):
        self._call()
        self._fail_if_due("rename", path)
        node, (parent, name), (new_parent, new_name) = (
            self._find(path),
            self._parent(path),
            self._parent(new_path),
        )
        if new_parent is not parent:
            raise _error(errno.EXDEV, new_path)
        replaced = parent.content.get(new_name)
        if isinstance(replaced, _Directory) and replaced.content:
            raise _error(errno.ENOTEMPTY, new_path)
        parent.change({name: None, new_name: node})

    def remove(self, path):
        self._call()
        if not self._has(path):
            return
        node = self._find(path)
        if isinstance(node, _Directory):
            for name in sorted(node.content):
                self.remove(f"{path}/{name}")
        parent, name = self._parent(path)
        parent.change({name: None})

    def make_directory(self, path):
        self._call()
        parent, name = self._parent(path)
        if name not in parent.content:
            parent.change({name: _Directory()})

    def list_directory(self, path):
        self._call()
        return sorted(self._find(path).content)

    def sync_directory(self, path):
        self._call()
        self._fail_if_due("sync_directory", path)
        self.syncs += 1
        self._find(path).sync()

    def release(self, path):
        """No file is ever held open here."""
