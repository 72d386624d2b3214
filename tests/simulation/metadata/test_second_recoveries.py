"""A forced recovery takes the place of an earlier one that its survivor never heard of."""

import asyncio

import pytest

from broker.peers import wire
from tests.simulator.cluster import story


async def recover_without(cluster, lost, *, via):
    cluster.power_cut(lost[-1])
    await asyncio.sleep(3)
    for name in lost:
        await cluster.call("node.remove", via=via, name=name, force=True)


@pytest.mark.parametrize("restarts", [True, False])
@story(nodes=4, seeds=2)
async def test_a_node_that_followed_the_first_recovery_follows_the_second(cluster, restarts):
    for name in "bcd":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    await cluster.until(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.members) == 1)
    await cluster.call("exchange.declare", via="a", name="news", type="fanout")
    await cluster.call("queue.declare", via="c", name="inbox", node="c")
    cluster.isolate("c")
    await recover_without(cluster, "a", via="b")
    first = next(name for name in "bd" if cluster[name].node.directory.leads(wire.CATALOG))
    follower = cluster.others("ac" + first)
    for number in range(20):
        await cluster.call("exchange.declare", via=first, name=f"lost-{number}", type="fanout")
    if restarts:
        cluster.power_cut(follower)
    await recover_without(cluster, "a" + first, via="c")
    cluster.heal()
    if restarts:
        await cluster.start(follower)
    await asyncio.sleep(10)
    await cluster.ready()
    await cluster.call("binding.add", via="c", source="news", destination="inbox")
    await (await cluster.client(follower)).exchange("news").publish(b"headline")
    await cluster.until_shown("inbox", via="c", within_s=5, messages=1)


@pytest.mark.parametrize("error_s", [-3600, 7_000_000_000])
@story(nodes=2)
async def test_a_recovery_goes_on_above_an_earlier_one_though_the_clock_is_wrong(cluster, error_s):
    await recover_without(cluster, "b", via="a")
    await cluster.join("c")
    await cluster.declare("before", via="a", node="a")
    await asyncio.sleep(3)
    cluster.jump_clock("a", error_s)
    await recover_without(cluster, "c", via="a")
    orders = await cluster.declare("after", via="a")
    assert cluster.queue_id("before") + (1 << 19) < cluster.queue_id("after") < 1 << 53
    await orders.confirm(5, via="a")
    cluster.power_cut("a")
    await cluster.restart("a")
    assert len(await orders.drain(via="a")) == 5
