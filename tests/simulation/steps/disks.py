"""Disks that fill up, and what a crash leaves at the end of a log."""

import asyncio
import errno
import re
from unittest.mock import patch

import pytest

EVERY_TYPE = pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
REPLICATED = pytest.mark.parametrize("kind", ["quorum", "mirrored"])
IN_SEGMENTS = pytest.mark.usefixtures("in_segments")
SMALL_FILES = {"segment_bytes_max": 20_000, "checkpoint_bytes": 100_000}


def newest_segment(cluster, name, queue):
    prefix = cluster.directory(queue) + "/"
    files = cluster.queue_files(name)
    return [path for path in files if path.startswith(prefix) and path.endswith(".segment")][-1]


def leave_an_empty_segment(disk, path):
    directory, _, name = path.rpartition("/")
    disk.create(f"{directory}/{int(name.split('.')[0]) + 1:010}.segment")


def leave_half_a_record(disk, path):
    disk.write(path, disk.size(path), [disk.read(path, disk.size(path) - 200, 100)])


def leave_zeros(disk, path):
    disk.write(path, disk.size(path), [bytes(4096)])


async def two_queues(cluster, kind):
    queues = [await cluster.declare(name, type=kind) for name in ("orders", "bills")]
    for queue in queues:
        await queue.confirm(20, size=100)
    await asyncio.sleep(3)
    return queues


def no_room_for_queues(disk, pattern=r"replicas/\d"):
    """A context in which the journal refuses each frame that has a queue's replica in it."""
    write = disk.write

    def refuse(path, offset, buffers):
        if path.endswith(".journal") and re.search(pattern.encode(), b"".join(buffers)):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, offset, buffers)

    return patch.object(disk, "write", refuse)


def fill(disk):
    """Leave less than the node's minimum, and enough for acks."""
    disk.capacity = disk.used_bytes() + 500_000


def free(cluster):
    for name in cluster.names:
        cluster[name].disk.capacity = 1 << 40
