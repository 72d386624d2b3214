"""Ways in which other Raft implementations have lost data or stopped serving."""

import asyncio

import pytest

from broker.client import BrokerError
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story

SMALL_FILES = {"segment_bytes_max": 20_000, "checkpoint_bytes": 50_000}
REPLICATED = pytest.mark.parametrize("kind", ["quorum", "mirrored"])


async def remove_member(cluster, node):
    """Ask a. Returns whether it said yes."""
    try:
        await cluster.call("queue.remove_member", via="a", name="orders", node=node)
    except BrokerError:
        return False
    return True


@pytest.mark.parametrize("at_once", [False, True])
@story(seeds=2)
async def test_an_isolated_leader_cannot_shrink_the_group_to_itself(cluster, at_once):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    cluster.isolate("a")
    if at_once:
        removed = await asyncio.gather(remove_member(cluster, "b"), remove_member(cluster, "c"))
    else:
        removed = [await remove_member(cluster, "b"), await remove_member(cluster, "c")]
    assert removed == [False, False]
    assert (await orders.publish(10, via="a")).confirmed == 0
    await orders.confirm(10, via="b")
    cluster.heal()
    await orders.drain()


@story(nodes=5, seeds=2)
async def test_two_removals_at_once_take_effect_one_at_a_time(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    async with orders.publishing():
        removed = await asyncio.gather(remove_member(cluster, "b"), remove_member(cluster, "c"))
    assert any(removed)
    gone = {name for name, done in zip("bc", removed, strict=True) if done}
    assert not gone & set((await cluster.settled("orders"))["members"])
    await orders.drain()


@pytest.mark.parametrize("drop", [False, True])
@REPLICATED
@story(seeds=3)
async def test_a_deposed_leader_confirms_only_what_was_committed(cluster, kind, drop):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(1, via="a")
    cluster.isolate("a", drop=drop)
    doubtful = cluster.background(orders.publish(100, via="a"))
    await orders.confirm(200, via="b")
    assert not doubtful.done()
    cluster.heal()
    tally = await doubtful
    assert 201 + tally.confirmed <= len(await orders.drain()) <= 301 - tally.refused


@story()
async def test_a_publish_that_an_isolated_leader_logged_ends_as_unknown(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1, via="a")
    cluster.isolate("a")
    assert (await orders.publish(100, via="a")).unknown == 100


@story(seeds=2)
async def test_a_wiped_node_does_not_vote(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.pause("c")
    await orders.confirm(1000, via="a")
    cluster.kill("ab")
    cluster.wipe("b")
    await cluster.start("b")
    cluster.resume("c")
    assert (await orders.publish(1, via="c")).confirmed == 0
    await asyncio.sleep(15)
    assert (await cluster.show("orders", via="c"))["leader"] is None
    await cluster.start("a")
    await cluster.until_shown("orders", members=["a", "b", "c"], synchronised=["a", "b", "c"])
    cluster.kill("a")
    assert len(await orders.drain(via="b")) >= 1000


@REPLICATED
@story(seeds=2, **SMALL_FILES)
async def test_a_follower_far_behind_catches_up_in_a_few_snapshots(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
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
        await cluster.until_shown("orders", via="b", synchronised=["a", "b", "c"])
        cluster.kill("c")
        await orders.confirm(10, via="b")
    assert 1 <= cluster.history("orders").snapshots_installed <= 3
    await doubtful
    await orders.drain(via="b")


@REPLICATED
@story(seeds=2)
async def test_a_returning_node_does_not_unseat_a_healthy_leader(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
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
    async with asyncio.timeout(3 if kind == "quorum" else 5):
        await orders.confirm(1, via="b")
    await orders.drain(via="c")


@story(seeds=2)
async def test_a_node_that_returns_during_its_removal_does_not_take_the_majority_along(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    client = await cluster.client("a")
    cluster.kill("bc")
    await asyncio.sleep(0.5)
    removal = cluster.background(client.call("node.remove", name="c"))
    await asyncio.sleep(0.5)
    await cluster.start("c")
    await removal
    await asyncio.sleep(3)
    await orders.confirm(1, via="a")
    await cluster.start("b")
    await cluster.until(lambda: cluster["c"].exit_reason)
    await orders.drain(via="b")


@story(nodes=4)
async def test_a_replica_removed_in_its_absence_is_retired_by_a_leader_it_never_knew(cluster):
    cluster.kill("d")
    await cluster.ready()
    arguments = {"x-quorum-initial-group-size": 3}
    await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await cluster.restart("d")
    cluster.kill("c")
    await cluster.call("queue.add_member", name="orders", node="d")
    for name in "cab":
        await cluster.call("queue.remove_member", name="orders", node=name)
    await cluster.restart("c")
    await cluster.until(lambda: not cluster.queue_files("c"))


@story(nodes=4, seeds=2)
async def test_a_member_is_retired_though_the_leader_that_removed_it_stepped_down(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    replica = cluster.replica("a", "orders")
    for name in "bc":
        cluster.network.slow(name, "a", delay_s=0.2)
    removal = cluster.background(cluster.call("queue.remove_member", name="orders", node="d"))
    await until_at_once(lambda: len(replica.roster.members) != 4, every_s=0.01)
    cluster.network.break_links("a", "b")
    cluster.network.break_links("a", "c")
    cluster.heal()
    await removal
    await cluster.until(lambda: not cluster.queue_files("d"))
