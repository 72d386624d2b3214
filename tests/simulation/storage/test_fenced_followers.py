"""Replacing a follower whose disk failed it, on a disk that is still in trouble."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from tests.simulation.steps.disks import IN_SEGMENTS, REPLICATED, SMALL_FILES
from tests.simulator.cluster import story


@REPLICATED
@story(disk_free_bytes_min=1_000_000, **SMALL_FILES)
async def test_one_that_met_a_full_disk_gives_its_space_back(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    for _ in range(20):
        await orders.confirm(10, via="a", size=10_000)
    await asyncio.sleep(3)
    disk = cluster["b"].disk
    disk.capacity = disk.used_bytes() + 100
    await orders.publish(5, via="a", size=1000)
    await asyncio.sleep(5)
    disk.capacity += 500_000  # Too little to end the alarm, until the backlog of 2 MB goes too.
    await orders.drain(via="a")
    client = await orders.client("a")
    await cluster.until(lambda: not client.blocked)
    await orders.confirm(5, via="a")
    assert [path for path in disk.paths() if "damaged" in path] == []


@IN_SEGMENTS
@pytest.mark.parametrize("call", ["rename", "sync_directory"])
@story()
async def test_a_directory_left_by_a_failed_call_does_not_bar_the_new_replica(cluster, call):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    disk, directory = cluster["b"].disk, cluster.directory("orders")
    real, failed = getattr(disk, call), []

    def fail_once(path, *rest):
        sets_old_one_aside = call == "rename" and path == directory
        syncs_new_name = path == "replicas" and disk.exists(directory)
        if (sets_old_one_aside or syncs_new_name) and not failed:
            failed.append(path)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *rest)

    await asyncio.sleep(3)
    with patch.object(disk, call, fail_once):
        disk.fail_next_sync()
        await orders.confirm(10, via="a")
        await cluster.until(lambda: failed)
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 20
