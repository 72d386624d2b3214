"""Publishers that are far quicker than any look at the disk, and the consumers that free it."""

import asyncio

import pytest

from tests.simulation.steps.disks import EVERY_TYPE
from tests.simulator.cluster import story

LIMITS = {"disk_free_bytes_min": 400_000, "segment_bytes_max": 100_000, "checkpoint_bytes": 400_000}
RESERVE_BYTES = 100_000


def leave(cluster, names, free_bytes):
    for name in names:
        cluster[name].disk.capacity = cluster[name].disk.used_bytes() + free_bytes


@pytest.mark.parametrize("small", ["abc", "a", "bc"])
@EVERY_TYPE
@story(**LIMITS)
async def test_a_flood_stops_short_of_the_room_for_acks_and_waits(cluster, kind, small):
    orders = await cluster.declare("orders", type=kind, node="a")
    leave(cluster, small if kind != "classic" else "a", 2_000_000)
    clients = [await cluster.client(name) for name in "abc" * 4]
    await asyncio.sleep(1)
    flood = [cluster.background(orders.confirm(5, client=it, size=20_000)) for it in clients * 4]
    await cluster.until(lambda: all("disk" in (client.blocked or "") for client in clients))
    await asyncio.sleep(20)  # Longer than publish_timeout_s.
    assert 0 < orders.confirmed < 240
    assert min(cluster[name].disk.free_bytes() for name in "abc") > 0.9 * RESERVE_BYTES
    await orders.consume(240, via="b", idle=30)
    await asyncio.gather(*flood)
    await orders.drain()
    assert not cluster.logged("fenced")


@story(seeds=3, **LIMITS)
async def test_one_publish_to_many_queues_cannot_fill_the_disk(cluster):
    client = await cluster.client("a")
    exchange = await client.declare_exchange("everyone", type="fanout")
    queues = [await client.declare_queue(f"q{number}", type="quorum") for number in range(20)]
    for queue in queues:
        await queue.bind("everyone")
    leave(cluster, "abc", 1_500_000)
    await asyncio.sleep(1)
    publish = cluster.background(exchange.publish(bytes(100_000)))
    await cluster.until(lambda: client.blocked)

    async def take_one(queue):
        await (await cluster.until(queue.get)).ack()

    await asyncio.gather(publish, *map(take_one, queues))
    assert not cluster.logged("fenced")


@story(**LIMITS)
async def test_a_new_replica_leaves_the_other_queues_their_room_for_acks(cluster):
    large = await cluster.declare("large", node="a")
    await large.confirm(100, size=20_000)
    small = await cluster.declare("small", node="b")
    await small.confirm(50)
    leave(cluster, "b", 1_000_000)
    await asyncio.sleep(1)
    await cluster.call("policy.set", name="ha", pattern="^large", definition={"ha-mode": "all"})
    await cluster.until(lambda: cluster.logged("kept for acks", on="b"))
    assert cluster["b"].disk.free_bytes() > 0.9 * RESERVE_BYTES
    await small.drain()
    assert not cluster.logged("replica of queue 'small'")


@story(nodes=1, disk_free_bytes_min=400_000)
async def test_the_leftovers_of_many_idle_queues_do_not_keep_the_alarm_on(cluster):
    for number in range(10):
        queue = await cluster.declare(f"q{number}")
        await queue.confirm(5, size=10_000)
        await queue.drain()
    await asyncio.sleep(5)
    leave(cluster, "a", 300_000)
    await cluster.until(lambda: cluster.logged("resource alarms: disk"))
    await queue.confirm(1)
