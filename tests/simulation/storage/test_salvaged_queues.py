"""What `queue repair --accept-loss` saves from the damaged files of a queue's only replica."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from broker.client import BrokerError
from tests.simulation.steps.damage import damage_the_checkpoint
from tests.simulation.steps.disks import SMALL_FILES, newest_segment
from tests.simulator.cluster import story


async def stopped_with_a_hundred_messages(cluster):
    orders = await cluster.declare("orders")
    for _ in range(10):
        await orders.confirm(10, size=1000)
    await cluster.stop("a")
    return orders


async def with_ten_messages_after_a_bad_checkpoint(cluster):
    orders = await cluster.declare("orders")
    for _ in range(20):
        await orders.confirm(10, size=300)
    await cluster.until(lambda: cluster.replica("a", "orders").log.first_index > 1)
    await asyncio.sleep(3)  # An idle replica checkpoints.
    for _ in range(5):
        await orders.confirm(2)
    await cluster.stop("a")
    damage_the_checkpoint(cluster["a"].disk, cluster.queue_files("a"))
    await restart_fenced(cluster)
    return orders


async def restart_fenced(cluster):
    await cluster.restart("a")
    return await cluster.until_shown("orders", lambda shown: "fenced" in str(shown["reason"]))


def contents(cluster, kind):
    disk = cluster["a"].disk
    return [
        disk.read(path, 0, disk.size(path)) for path in cluster.queue_files("a") if kind in path
    ]


@story(nodes=1)
async def test_a_damaged_only_copy_waits_for_a_repair_that_accepts_the_loss(cluster):
    orders = await stopped_with_a_hundred_messages(cluster)
    disk = cluster["a"].disk
    (segment,) = [path for path in cluster.queue_files("a") if path.endswith(".segment")]
    disk.flip_bit(segment, disk.size(segment) // 2)
    shown = await restart_fenced(cluster)
    assert segment in shown["reason"]
    with pytest.raises(BrokerError, match="--accept-loss"):
        await cluster.call("queue.repair", name="orders")
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 90, "messages_lost": 10}
    await orders.confirm(5)
    assert len(await orders.consume()) == 95


@story(nodes=1, **SMALL_FILES)
async def test_the_entries_after_a_lost_checkpoint_are_kept(cluster):
    await with_ten_messages_after_a_bad_checkpoint(cluster)
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired["messages"] == 10


@story(nodes=1, **SMALL_FILES)
async def test_the_bodies_below_a_lost_checkpoint_are_copied_aside(cluster):
    orders = await with_ten_messages_after_a_bad_checkpoint(cluster)
    *archives, _tail = contents(cluster, ".segment")
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    await orders.confirm(20, size=300)
    await asyncio.sleep(5)
    assert len(archives) > 1
    assert contents(cluster, ".segment.damaged") == archives


@story(nodes=1)
async def test_an_unreadable_sector_costs_only_the_records_in_it(cluster):
    await stopped_with_a_hundred_messages(cluster)
    disk, bad = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    sector, read = disk.size(bad) // 2 // 512 * 512, disk.read

    def read_with_a_bad_sector(path, offset, size):
        if path == bad and offset < sector + 512 and sector < offset + size:
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    with patch.object(disk, "read", read_with_a_bad_sector):
        await restart_fenced(cluster)
        repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired["messages"] >= 80
    assert repaired["messages"] + repaired["messages_lost"] == 100
