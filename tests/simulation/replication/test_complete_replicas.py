"""While a complete copy of a queue exists, no failover or move may give up its messages."""

import asyncio
from itertools import product

import pytest

from broker.storage.errors import NewerFormat
from tests.simulation.steps.mirrors import mirror, with_unsynchronised_mirrors
from tests.simulator.cluster import story


@pytest.mark.parametrize("outage_s", [2, 8])
@story(seeds=4)
async def test_a_blackout_of_the_network_promotes_no_unsynchronised_mirror(cluster, outage_s):
    orders = await with_unsynchronised_mirrors(cluster, promote_on_failure="always")
    cluster.isolate("a")
    cluster.isolate("b")
    await asyncio.sleep(outage_s)
    cluster.heal()
    await asyncio.sleep(5)
    assert len(await orders.drain()) == 110


@story(nodes=5)
async def test_an_unsynchronised_mirror_gives_the_masters_link_time_to_return(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(100)
    await mirror(cluster, "all", sync_mode="manual", promote_on_failure="always")
    await cluster.until_shown("orders", members=list("abcde"), synchronised=["a"])
    for name in "abcd":
        cluster.isolate(name, drop=True)
    await asyncio.sleep(4)
    cluster.heal()
    cluster.isolate("a", drop=True)
    await cluster.ready("bcde")
    await asyncio.sleep(0.3)
    cluster.heal()
    assert len(await orders.drain()) == 100


@story(nodes=4)
async def test_a_move_keeps_the_old_mirror_until_a_new_one_is_complete(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(50, size=20_000)
    for source, target in product("ab", "cd"):
        cluster.network.slow(source, target, bytes_per_s=1_000_000)
    await mirror(cluster, "nodes", ["c", "d"], sync_mode="automatic")
    await asyncio.sleep(0.5)
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 50


@story()
async def test_a_leaving_mirror_is_copied_before_it_goes(cluster):
    await mirror(cluster, "exactly", 2, sync_mode="manual")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(50)
    (leaving,) = (await cluster.show("orders"))["slave_nodes"]
    await cluster.call("node.remove", via="a", name=leaving)
    await cluster.until_shown("orders", via="a", synchronised=list(cluster.others(leaving)))


@story()
async def test_a_leaving_node_that_restarts_is_not_removed_with_the_only_copy(cluster):
    await mirror(cluster, "exactly", 1)
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(50)
    node, queue_id = cluster["c"].node.id, cluster.queue_id("orders")
    # The others refuse a replica, so c leaves the cluster's own groups but keeps the queue.
    for name in "ab":
        cluster[name].node.replicas.fenced[queue_id] = NewerFormat("manifest", 2, 1)
    await cluster.call("node.remove", via="a", name="c")
    assert list(cluster["c"].replicas) == [queue_id]
    cluster.kill("c")
    cluster["c"].disk.latency_s = 1, 1
    await cluster.start("c")
    await asyncio.sleep(15)
    assert node in cluster["a"].node.metadata.membership.nodes
    cluster["c"].disk.latency_s = cluster["a"].disk.latency_s
    await cluster.restart("a")
    await cluster.until(lambda: not cluster["c"].is_up)
    assert len(await orders.drain(via="a")) == 50
