"""Power cuts, damaged files, and disks that fail, fill up or stall."""

import asyncio

import pytest

from broker.client import Unavailable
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
from tests.simulator.traffic import Traffic


@EVERY_TYPE
@story(seeds=2)
async def test_a_power_cut_everywhere_under_load_loses_nothing(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    async with orders.publishing(every_s=0.002):
        await asyncio.sleep(cluster.random.uniform(0.05, 0.2))
        cluster.power_cut("abc")
        await cluster.start("abc")
        await cluster.settled("orders")
    for name in "abc":
        await orders.consume(10, via=name)
    await orders.drain()


@EVERY_TYPE
@story(seeds=2)
async def test_a_declared_queue_outlives_a_power_cut_at_once(cluster, kind):
    await (await cluster.client()).declare_queue("orders", type=kind)
    cluster.power_cut("abc")
    await cluster.restart("abc")
    orders = Traffic(cluster, "orders")
    for name in "abc":
        await cluster.until_shown("orders", via=name, state="running")
        await orders.confirm(1, via=name)
    await orders.drain()


@story(seeds=3)
async def test_a_follower_has_synced_what_it_acknowledged(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.cut("a", "c", drop=True)
    cluster.pause("c")
    await orders.confirm(100, via="a")
    cluster.power_cut("b")
    cluster.pause("a")
    await cluster.start("b")
    cluster.resume("c")
    assert len(await orders.drain(via="c")) == 100


@pytest.mark.parametrize(
    "damage", [flip_a_bit, cut_a_segment_short, remove_a_segment, damage_the_checkpoint]
)
@story(segment_bytes_max=20_000)
async def test_damage_on_a_minority_does_not_destroy_the_good_copy(cluster, damage):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("c")
    for _ in range(20):
        await orders.confirm(100, via="a", size=100)
    directory = cluster.directory("orders")
    cluster.kill("ab")
    damage(cluster["b"].disk, cluster.queue_files("b"))
    kept = len(cluster.queue_files("b"))
    await cluster.start("bc")
    assert (await orders.publish(1, via="c")).confirmed == 0
    assert (await cluster.show("orders", via="c"))["leader"] is None
    assert cluster.logged(directory, on="b")
    await cluster.start("a")
    await cluster.until_shown("orders", members=["a", "b", "c"], synchronised=["a", "b", "c"])
    assert len([path for path in cluster.queue_files("b") if "damaged" in path]) == kept
    cluster.kill("a")
    assert len(await orders.drain(via="b")) >= 2000


@IN_SEGMENTS
@pytest.mark.parametrize("leave", [leave_an_empty_segment, leave_half_a_record, leave_zeros])
@EVERY_TYPE
@story(nodes=1)
async def test_an_unsynced_tail_is_trimmed(cluster, leave, kind):
    queues = await two_queues(cluster, kind)
    cluster.kill("a")
    leave(cluster["a"].disk, newest_segment(cluster, "a", "orders"))
    await cluster.restart("a")
    for queue in queues:
        await queue.confirm(5)
    await cluster.restart("a")
    assert [len(await queue.drain()) for queue in queues] == [25, 25]


@IN_SEGMENTS
@EVERY_TYPE
@story(nodes=1)
async def test_a_junk_header_fences_its_queue_alone(cluster, kind):
    orders, bills = await two_queues(cluster, kind)
    cluster.kill("a")
    path = newest_segment(cluster, "a", "orders")
    cluster["a"].disk.write(path, 0, [b"junk" * 4])
    await cluster.restart("a")
    assert len(await bills.drain()) == 20
    assert (await orders.publish(1)).refused == 1
    name = path.rpartition("/")[2]
    assert name in (await cluster.show("orders"))["reason"]
    assert any(
        file.endswith(name) and file.startswith(path[:8]) for file in cluster.queue_files("a")
    )


@IN_SEGMENTS
@REPLICATED
@story()
async def test_a_replica_with_a_junk_header_is_rebuilt_from_its_peers(cluster, kind):
    queues = await two_queues(cluster, kind)
    cluster.kill("b")
    path = newest_segment(cluster, "b", "orders")
    cluster["b"].disk.write(path, 0, [b"junk" * 4])
    await cluster.restart("b")
    assert cluster.logged(path, on="b")
    await cluster.until_shown("orders", synchronised=["a", "b", "c"])
    cluster.kill("a")
    assert [len(await queue.drain(via="b")) for queue in queues] == [20, 20]


@EVERY_TYPE
@story(seeds=2)
async def test_a_failed_sync_is_never_counted_as_durable(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="b")
    await asyncio.sleep(3)
    doomed = cluster.replica("a", "orders")
    durable_index = doomed.log.durable_index
    cluster["a"].disk.fail_next_sync()
    async with orders.publishing(via="b"):
        await asyncio.sleep(2)
        assert doomed.log.durable_index == durable_index
        if kind != "classic":
            assert await cluster.leader_of("orders", via="b") != "a"
        cluster.power_cut("a")
        await cluster.restart("a")
    await orders.confirm(10, via="b")
    await orders.drain()


@EVERY_TYPE
@story(disk_free_bytes_min=1_000_000, **SMALL_FILES)
async def test_a_full_disk_blocks_publishers_and_clears_by_itself(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await cluster.declare("junk", type=kind)
    client = await cluster.client("a")
    await client.queue("junk").publish_many([b"x"] * 50)
    async with orders.publishing(via="a", every_s=0.5) as publisher:
        await orders.confirm(100, via="a", size=1000)
        for name in "abc":
            fill(cluster[name].disk)
        assert "disk" in await cluster.until(lambda: publisher.blocked)
        await cluster.restart("bc")
        confirmed = orders.confirmed
        with pytest.raises(Unavailable, match="low on disk"):
            await client.declare_queue("more", type=kind)
        await orders.consume(50, via="b")
        assert await client.queue("junk").purge() == 50
        await asyncio.sleep(3)
        assert orders.confirmed == confirmed
        for name in "abc":
            cluster[name].disk.capacity = 1 << 40
        await cluster.until(lambda: orders.confirmed > confirmed and not publisher.blocked)
    await orders.drain()


@pytest.mark.parametrize("full", ["a", "abc"])
@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_disk_with_no_byte_left_does_no_lasting_damage(cluster, kind, full):
    orders = await cluster.declare("orders", type=kind, node="a")
    async with orders.publishing(via="b", size=500, every_s=0.2):
        await asyncio.sleep(1)
        for name in full:
            cluster[name].disk.capacity = cluster[name].disk.used_bytes() + 100
        await orders.publish(5, via="a", size=500)
        await asyncio.sleep(5)
        free(cluster)
        await cluster.settled("orders")
    await orders.confirm(5, via="a")
    await orders.drain()


@REPLICATED
@story()
async def test_a_leader_whose_disk_stalls_hands_over(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="b")
    cluster["a"].disk.stall()
    async with asyncio.timeout(10):
        await orders.confirm(10, via="b")
        await cluster.leader_of("orders", via="b", other_than="a")
    cluster["a"].disk.resume()
    await orders.drain()


@pytest.mark.parametrize("via", ["a", "b"])
@pytest.mark.parametrize("ending", ["recovery", "power cut"])
@story()
async def test_a_classic_queue_confirms_nothing_while_its_disk_stalls(cluster, ending, via):
    orders = await cluster.declare("orders", type="classic", node="a")
    await orders.confirm(10, via=via)
    cluster["a"].disk.stall()
    async with asyncio.timeout(20):
        assert (await orders.publish(10, via=via)).confirmed == 0
    waiting = cluster.background(orders.publish(10, via=via))
    await asyncio.sleep(5)
    assert not waiting.done()
    if ending == "power cut":
        cluster.power_cut("a")
    cluster["a"].disk.resume()
    if ending == "power cut":
        await cluster.restart("a")
    async with asyncio.timeout(5):
        assert (await waiting).confirmed == 10
    await orders.drain()


@REPLICATED
@story()
async def test_a_frozen_follower_costs_bounded_buffers(cluster, kind):
    await cluster.declare("orders", type=kind, node="a")
    queue = (await cluster.client("a")).queue("orders")
    cluster.pause("c")
    for _ in range(30):
        async with asyncio.timeout(5):
            await queue.publish_many([bytes(100_000)] * 10)
        await queue.purge()
        buffered = sum(end.get_write_buffer_size() for end in cluster.network.sockets)
        assert buffered < 12_000_000
    await asyncio.sleep(60)
    cluster.resume("c")
    await cluster.until_shown("orders", synchronised=["a", "b", "c"])


@IN_SEGMENTS
@story()
async def test_a_node_does_not_leave_with_a_fenced_copy_that_will_come_back(cluster):
    arguments = {"x-quorum-initial-group-size": 1}
    orders = await cluster.declare("orders", type="quorum", node="c", arguments=arguments)
    await orders.confirm(10, via="a")
    await asyncio.sleep(3)
    cluster["c"].disk.fail_next_sync()
    await orders.publish(1, via="a")
    await cluster.call("node.remove", name="c", via="a")
    await cluster.until(lambda: cluster["c"].exit_reason)
    assert len(await orders.drain(via="a")) >= 10


@story(nodes=1)
async def test_files_that_could_not_be_deleted_go_without_a_restart(cluster):
    orders = await cluster.declare("orders")
    await orders.confirm(3, size=1 << 20)
    await cluster.until(lambda: cluster.queue_files("a"))
    cluster["a"].disk.fail_next("rename", path=r"replicas/\d+$")
    await cluster.call("queue.delete", name="orders")
    await cluster.until(lambda: cluster.logged("cannot delete"))
    await cluster.until(lambda: not cluster.queue_files("a"), "the files to go")
