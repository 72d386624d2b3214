"""The partitions that have broken Raft implementations, tried on mirrored queues."""

import asyncio

import pytest

from broker.client import BrokerError
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_an_isolated_leader_removes_no_node(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="a")
    cluster.isolate("a")
    removals = (cluster.call("node.remove", via="a", name=name) for name in "bc")
    outcomes = await asyncio.gather(*removals, return_exceptions=True)
    assert all(isinstance(outcome, BrokerError) for outcome in outcomes), outcomes
    assert (await orders.publish(10, via="a")).confirmed == 0
    await orders.confirm(10, via="b")
    cluster.heal()
    await cluster.until_shown("orders", via="a", synchronised=list("abc"))
    await orders.drain()


@story()
async def test_an_isolated_master_cannot_shed_its_mirrors_by_a_policy(cluster):
    await mirror(cluster, "all")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="a")
    cluster.isolate("a")
    with pytest.raises(BrokerError):
        await mirror(cluster, "nodes", ["a"], via="a")
    assert (await orders.publish(10, via="a")).confirmed == 0
    await orders.confirm(10, via="b")
    cluster.heal()
    await cluster.until_shown("orders", via="a", synchronised=list("abc"))
    await orders.drain()


@story(seeds=2)
async def test_a_deposed_master_confirms_only_what_its_successor_holds(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(1, via="a")
    cluster.isolate("a", drop=True)
    doubtful = cluster.background(orders.publish(100, via="a"))
    await orders.confirm(200, via="b")
    assert not doubtful.done()
    cluster.heal()
    tally = await doubtful
    assert 201 + tally.confirmed <= len(await orders.drain()) <= 301 - tally.refused


@story(segment_bytes_max=20_000, checkpoint_bytes=50_000)
async def test_a_deposed_master_far_behind_catches_up_in_a_few_snapshots(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(1, via="a")
    cluster.isolate("a")
    doubtful = cluster.background(orders.publish(20, via="a"))
    for _ in range(6):
        await orders.confirm(60, via="b", size=1000)
        await orders.consume(50, via="b")
    cluster.heal()
    for name in "bc":
        cluster.network.slow(name, "a", delay_s=0.05, bytes_per_s=200_000)
    async with orders.publishing(via="b", size=1000, every_s=0.1):
        await cluster.until_shown("orders", via="b", synchronised=list("abc"))
        cluster.kill("c")
        await orders.confirm(10, via="b")
    assert 1 <= cluster.history("orders").snapshots_installed <= 3
    await doubtful
    await orders.drain(via="b")


@story(seeds=2)
async def test_a_returning_mirror_does_not_unseat_a_healthy_master(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    term = (await cluster.show("orders"))["term"]
    async with orders.publishing(via="b", every_s=1):
        cluster.isolate("c")
        await asyncio.sleep(6)
        cluster.heal()
        await asyncio.sleep(5)
        cluster.cut("a", "c")
        await asyncio.sleep(60)
    shown = await cluster.show("orders", via="b")
    assert (shown["leader"], shown["term"]) == ("a", term)
    cluster.kill("ca")
    await cluster.start("c")
    async with asyncio.timeout(5):
        await orders.confirm(1, via="b")
    await orders.drain(via="c")


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_one_node_isolated_twenty_times_in_quick_succession(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    async with orders.publishing(via="a", every_s=0.4), orders.publishing(via="b", every_s=0.4):
        for _ in range(20):
            cluster.isolate("a", drop=cluster.random.random() < 0.5)
            await asyncio.sleep(cluster.random.uniform(0.5, 2.5))
            cluster.heal()
            await asyncio.sleep(cluster.random.random())
    await cluster.until_shown("orders", synchronised=list("abc"), messages_lost=0)
    assert len(await orders.drain()) >= orders.confirmed > 0


@story()
async def test_a_master_that_is_stopped_leaves_everything_to_its_one_mirror(cluster):
    await mirror(cluster, "exactly", 2, promote_on_failure="when-synced")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1000)
    (heir,) = (await cluster.show("orders"))["slave_nodes"]
    await cluster.stop("a")
    await cluster.until_shown("orders", leader=heir, members=["b", "c"], messages=1000)
    assert len(await orders.drain()) == 1000
