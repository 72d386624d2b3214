"""Starting again on a disk that is still full, or that holds what a crash left behind."""

import asyncio

import pytest

from broker.client import BrokerError
from tests.simulation.steps.damage import (
    cut_a_segment_short,
    damage_the_checkpoint,
    flip_a_bit,
    remove_a_segment,
)
from tests.simulation.steps.disks import (
    EVERY_TYPE,
    IN_SEGMENTS,
    REPLICATED,
    SMALL_FILES,
    fill,
    free,
    leave_an_empty_segment,
    leave_half_a_record,
    leave_zeros,
    newest_segment,
    two_queues,
)
from tests.simulator.cluster import story


@pytest.mark.parametrize("full", ["a", "abc"])
@EVERY_TYPE
@story(disk_free_bytes_min=1_000_000, **SMALL_FILES)
async def test_a_leader_restarted_on_a_low_disk_takes_acks_and_a_purge(cluster, kind, full):
    orders = await cluster.declare("orders", type=kind, node="a")
    junk = await cluster.declare("junk", type=kind, node="a")
    await junk.confirm(50)
    await orders.confirm(100, size=1000)
    for name in full:
        fill(cluster[name].disk)
    cluster.kill(full)
    await cluster.restart(full)
    client = await cluster.client("b")
    assert "disk" in await cluster.until(lambda: client.blocked)
    async with orders.publishing(via="b", every_s=0.5):
        confirmed = orders.confirmed
        with pytest.raises(BrokerError, match="low on disk"):
            await client.declare_queue("more", type=kind, node="a")
        await orders.consume(50, via="b")
        assert await client.queue("junk").purge() == 50
        assert orders.confirmed == confirmed
        free(cluster)
        await cluster.until(lambda: orders.confirmed > confirmed)
    await cluster.declare("more", type=kind)
    await orders.drain()


@pytest.mark.parametrize("full", ["a", "abc"])
@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_declare_that_meets_no_byte_left_leaves_no_half_made_queue(cluster, kind, full):
    await asyncio.sleep(3)
    for name in full:
        cluster[name].disk.capacity = cluster[name].disk.used_bytes()
    declare = cluster.call("queue.declare", via="a", name="orders", type=kind, node="a")
    await asyncio.gather(declare, return_exceptions=True)  # Either answer is right.
    await asyncio.sleep(5)
    free(cluster)
    orders = await cluster.until(lambda: cluster.declare("orders", type=kind))
    await orders.confirm(5)
    assert len(await orders.drain()) == 5


@IN_SEGMENTS
@pytest.mark.parametrize("leave", [leave_an_empty_segment, leave_half_a_record, leave_zeros])
@REPLICATED
@story()
async def test_a_followers_unsynced_tail_is_trimmed_and_not_taken_for_damage(cluster, leave, kind):
    queues = await two_queues(cluster, kind)
    cluster.kill("b")
    leave(cluster["b"].disk, newest_segment(cluster, "b", "orders"))
    await cluster.restart("b")
    for queue in queues:
        await queue.confirm(5)
        await cluster.until_shown(queue.name, synchronised=list("abc"))
    assert not any("damaged" in path for path in cluster.queue_files("b"))
    cluster.kill("a")
    assert [len(await queue.drain(via="b")) for queue in queues] == [25, 25]


@pytest.mark.parametrize(
    "damage", [flip_a_bit, cut_a_segment_short, remove_a_segment, damage_the_checkpoint]
)
@story(segment_bytes_max=20_000)
async def test_a_damaged_mirror_and_a_stale_one_wait_for_their_master(cluster, damage):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    cluster.pause("c")
    for _ in range(20):
        await orders.confirm(30, via="a", size=300)
    cluster.kill("ab")
    damage(cluster["b"].disk, cluster.queue_files("b"))
    kept = len(cluster.queue_files("b"))
    await cluster.start("b")
    cluster.resume("c")
    assert (await orders.publish(1, via="c")).confirmed == 0
    assert cluster.logged(cluster.directory("orders"), on="b")
    await cluster.start("a")
    await cluster.until_shown("orders", synchronised=list("abc"), messages_lost=0)
    assert len([path for path in cluster.queue_files("b") if "damaged" in path]) == kept
    cluster.kill("a")
    assert len(await orders.drain(via="b")) >= 600


@pytest.mark.parametrize("full", ["a", "abc"])
@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_restart_with_no_byte_left_does_no_lasting_damage(cluster, kind, full):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(50, size=500)
    for name in full:
        cluster[name].disk.capacity = cluster[name].disk.used_bytes()
    doubtful = cluster.background(orders.publish(5, via="a", size=500))
    await asyncio.sleep(2)
    cluster.kill(full)
    await cluster.start(full)
    await asyncio.sleep(10)
    assert cluster.running == "abc"
    assert cluster.logged("No space left on device", on="a")
    free(cluster)
    await cluster.ready()
    await cluster.settled("orders")
    await doubtful
    await orders.confirm(5, via="a")
    await (await cluster.declare("more", type=kind)).confirm(5)
    await orders.drain()
