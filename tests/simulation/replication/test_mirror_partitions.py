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
