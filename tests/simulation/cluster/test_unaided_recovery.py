"""States in which a node or a group could stay for ever, alive and of no use."""

import asyncio

import pytest

from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


@pytest.mark.parametrize("after_s", [0.4, 0.5, 0.6])
@story()
async def test_a_node_that_enters_service_during_a_handshake_is_seen_to_serve(cluster, after_s):
    for name in "bc":
        cluster.network.slow(name, "a", delay_s=0.15)
    client = await cluster.client("a")
    await client.call("node.stop", name="a")
    await asyncio.sleep(after_s)
    await client.call("node.start", name="a")
    await asyncio.sleep(5)
    for name in "bc":
        assert all(node["in_service"] for node in (await cluster.call("status", via=name))["nodes"])


@IN_SEGMENTS
@story()
async def test_a_leader_whose_followers_are_fenced_makes_way_for_a_repair(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10)
    await asyncio.sleep(3)
    for name in "bc":
        cluster[name].disk.fail_next_sync()
    await orders.publish(1, via="a")
    await cluster.call("queue.repair", name="orders")
    await orders.confirm(1, via="a")
    await orders.drain()


@story(nodes=4, seeds=2)
async def test_a_member_is_retired_though_the_leader_that_removed_it_stepped_down(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    replica = cluster.replica("a", "orders")
    for name in "bc":
        cluster.network.slow(name, "a", delay_s=0.2)
    removal = cluster.background(cluster.call("queue.remove_member", name="orders", node="d"))
    while len(replica.roster.members) == 4:
        await asyncio.sleep(0.01)
    cluster.network.break_links("a", "b")
    cluster.network.break_links("a", "c")
    cluster.heal()
    await removal
    await cluster.until(lambda: not cluster.queue_files("d"))


@story()
async def test_a_sync_ends_even_if_each_piece_takes_seconds_to_arrive(cluster):
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20, via="a", size=100_000)
    for name in "ab":
        cluster.network.slow(name, "c", bytes_per_s=500_000)
    await mirror(cluster, "all", sync_mode="automatic")
    await cluster.until_shown("orders", via="a", synchronised=list("abc"))
