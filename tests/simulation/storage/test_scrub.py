"""Damage to files that nobody is reading is found, and mended while that is still possible."""

import asyncio

import pytest

from tests.simulation.steps import damage
from tests.simulation.steps.disks import IN_SEGMENTS, REPLICATED, SMALL_FILES, newest_segment
from tests.simulator.cluster import story


def damage_the_manifest(disk, files):
    disk.flip_bit(damage.middle(files, "manifest"), 40)


async def backlog(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    for _ in range(20):
        await orders.confirm(10, size=1000)
    await asyncio.sleep(3)
    return orders


async def until_mended(cluster, names):
    await cluster.until(lambda: all(cluster.logged("mended", on=it) for it in names), within_s=200)
    assert not cluster.logged("fenced")


async def restart_and_drain(cluster, orders, name):
    """After a restart, that node must be able to read every body by itself."""
    cluster.power_cut(name)
    await cluster.restart(name)
    await cluster.call("queue.declare", name="orders", passive=True)  # It may be dormant.
    await cluster.settled("orders", dormant=False)
    await cluster.until(lambda: cluster.queue_id("orders") in cluster[name].replicas)
    replica, records = cluster.replica(name, "orders"), []
    await cluster.until(lambda: len(replica.machine.live) == orders.confirmed)
    replica.log.read_bodies(replica.machine.live, 1 << 30, records.extend)
    await cluster.until(lambda: records)
    assert sum(record.size for record in records) == orders.confirmed
    await orders.drain()
    assert not cluster.logged("fenced")


@pytest.mark.parametrize(
    "harm", [damage.flip_a_bit, damage.cut_a_segment_short, damage.remove_a_segment]
)
@pytest.mark.parametrize("victim", "ab")
@REPLICATED
@story(**SMALL_FILES)
async def test_a_damaged_archive_is_mended_from_the_others(cluster, kind, victim, harm):
    orders = await backlog(cluster, kind)
    harm(cluster[victim].disk, cluster.queue_files(victim))
    await until_mended(cluster, victim)
    await restart_and_drain(cluster, orders, victim)


@story(seeds=3, **SMALL_FILES)
async def test_replicas_that_are_all_damaged_mend_each_other_under_traffic(cluster):
    orders = await backlog(cluster, "quorum")
    for position, name in enumerate("abc"):
        segments = [path for path in cluster.queue_files(name) if path.endswith(".segment")]
        cluster[name].disk.flip_bit(segments[2 * position + 1], 5000)
    async with orders.publishing(every_s=0.5, batch=1):
        await until_mended(cluster, "abc")
    await restart_and_drain(cluster, orders, "b")


@IN_SEGMENTS
@story()
async def test_damage_in_the_tail_of_the_log_is_mended(cluster):
    orders = await backlog(cluster, "quorum")
    cluster["b"].disk.flip_bit(newest_segment(cluster, "b", "orders"), 5000)
    await until_mended(cluster, "b")
    await restart_and_drain(cluster, orders, "b")


@pytest.mark.parametrize("harm", [damage.damage_the_checkpoint, damage_the_manifest])
@story(nodes=1, **SMALL_FILES)
async def test_even_an_only_replica_mends_its_documents(cluster, harm):
    orders = await backlog(cluster, "classic")
    harm(cluster["a"].disk, cluster.queue_files("a"))
    await until_mended(cluster, "a")
    await restart_and_drain(cluster, orders, "a")


@story(nodes=1, **SMALL_FILES)
async def test_damage_that_nobody_can_mend_is_reported_and_the_queue_goes_on(cluster):
    orders = await backlog(cluster, "classic")
    disk, path = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    disk.flip_bit(path, disk.size(path) - 2000)
    await cluster.until(lambda: cluster.logged("has 10 of its messages"), within_s=200)
    assert cluster.logged(path) and path in disk.paths()
    await orders.confirm(5)
    assert not cluster.logged("fenced")


@story()
async def test_a_large_body_is_mended_over_a_slow_link(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1, size=2 << 20)
    await asyncio.sleep(3)
    cluster["b"].disk.flip_bit(newest_segment(cluster, "b", "orders"), 1 << 20)
    for name in "ac":
        cluster.network.slow(name, "b", bytes_per_s=100_000)
    await until_mended(cluster, "b")
    await restart_and_drain(cluster, orders, "b")
