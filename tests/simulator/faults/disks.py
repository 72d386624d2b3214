"""Disks that are slow, full, failing, damaged or lost."""

import asyncio
import errno
from posixpath import dirname

from broker.storage.journal_files import frames

FAILED_CALLS = (
    ("read", errno.EIO),
    ("read", errno.EIO),
    ("read", errno.EMFILE),
    ("rename", errno.EIO),
    ("rename", errno.ENOSPC),
    ("create", errno.EMFILE),
    ("write", errno.EDQUOT),
    ("write", errno.EIO),
    ("sync_directory", errno.EIO),
)


def _exposed_bytes(disk, path):
    """All of it, but for the last frame of a journal."""
    if not path.endswith(".journal"):
        return disk.size(path)
    data = disk.read(path, 0, disk.size(path))
    return max((start for start, _, _ in frames(data[16:24], data)), default=0)


class DiskFaults:
    def __init__(self, cluster, warden):
        self._cluster, self._random, self._warden = cluster, cluster.random, warden
        self._flipped = False

    def _any_disk(self, fault):
        name = self._warden.victim() or "a"
        self._cluster.note(f"{fault} the disk of {name}")
        return self._cluster[name].disk

    async def stall(self):
        disk = self._any_disk("stall")
        disk.stall()
        await self._warden.a_while()
        disk.resume()

    async def slow(self):
        disk = self._any_disk("slow")
        disk.latency_s = (0.001, self._random.choice((0.03, 0.3)))
        await self._warden.a_while()
        disk.latency_s = (0.0001, 0.002)

    async def fail_sync(self):
        disk = self._any_disk("fail a sync on")
        disk.fail_next_sync(identity_too=True)
        await asyncio.sleep(2)
        disk.mend()

    async def fail_call(self):
        call, code = self._random.choice(FAILED_CALLS)
        disk = self._any_disk(f"fail a {call} with {errno.errorcode[code]} on")
        disk.fail_next(call, code)
        await asyncio.sleep(self._random.choice((2, 8)))
        disk.mend()

    async def fill(self):
        disk = self._any_disk("fill")
        disk.capacity = disk.used_bytes() + self._random.choice((0, 300, 5000))
        await self._warden.a_while()
        disk.capacity = 1 << 40

    async def wipe(self):
        cluster, warden = self._cluster, self._warden
        if warden.is_fully_replicated():
            await warden.at_once(lambda it: (cluster.kill(it), warden.erase(it)), warden.victim())

    async def flip_bit(self):
        """Once, since damage can lie unread, and would add up."""
        cluster, random = self._cluster, self._random

        def damage(name):
            cluster.kill(name)
            disk, paths = cluster[name].disk, cluster[name].disk.paths()
            # Damage to the last write cannot be told from a torn one, so spare newest segments.
            newest = {dirname(path): path for path in paths if path.endswith(".segment")}
            exposed = [it for it in paths if dirname(it) and it != newest.get(dirname(it))]
            sizes = {it: size for it in exposed if (size := _exposed_bytes(disk, it))}
            path = random.choice(list(sizes))
            cluster.note(f"flip a bit of {path}")
            disk.flip_bit(path, random.randrange(sizes[path]))

        if not self._flipped and self._warden.is_fully_replicated():
            self._flipped = True
            await self._warden.at_once(damage, self._warden.victim())
