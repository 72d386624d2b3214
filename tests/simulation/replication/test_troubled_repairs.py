"""A repair that is slow, or that fails, costs nothing that the operator has not given up."""

import asyncio

import pytest

from broker.client import Unavailable
from tests.simulation.replication.test_troubled_removals import fail_next_change, hold_repairs
from tests.simulation.steps.disks import IN_SEGMENTS, newest_segment
from tests.simulation.steps.repairs import (
    repair,
)
from tests.simulator.cluster import story


def hold_heir(machine):
    """As `hold_repairs`, but where a slow disk would: before a new or salvaged replica runs."""
    reached, release = asyncio.Event(), asyncio.Event()
    replicas = machine.node.replicas

    async def create_late(*arguments, create=replicas.create, **options):
        reached.set()
        await release.wait()
        return await create(*arguments, **options)

    replicas.create = create_late
    return reached, release


async def lose_the_only_replica(cluster):
    orders = await cluster.declare("orders", node="a")
    await cluster.stop("a")
    await cluster.until_shown("orders", leader=None)
    return orders


@story(nodes=5)
async def test_a_repair_is_refused_while_another_is_under_way(cluster):
    orders = await lose_the_only_replica(cluster)
    reached, release = hold_repairs(cluster["b"])
    slow = cluster.background(repair(cluster, via="b"))
    await reached.wait()
    with pytest.raises(Unavailable, match="another repair is under way"):
        await repair(cluster, via="c")
    release.set()
    await slow
    await orders.confirm(10, via="c")
    assert len(await orders.drain()) == 10


@pytest.mark.parametrize("first_stays_up", [True, False])
@story(nodes=5)
async def test_a_slow_repair_gives_way_to_one_that_came_first(cluster, first_stays_up):
    orders = await lose_the_only_replica(cluster)
    reached, release = hold_heir(cluster["b"])
    slow = asyncio.create_task(repair(cluster, via="b"))
    await reached.wait()
    cluster.isolate("b")
    await cluster.until(lambda: not cluster["c"].node.links.reachable(cluster["b"].node.id))
    await repair(cluster, via="c")
    await orders.confirm(10, via="c")
    if not first_stays_up:
        await cluster.stop("c")
    cluster.heal()
    await cluster.until(lambda: cluster["b"].node.metadata.membership.mirrors)
    await asyncio.sleep(3)
    release.set()
    await asyncio.gather(slow, return_exceptions=True)
    await asyncio.sleep(3)
    await cluster.restart("c")
    assert len(await orders.drain()) == 10
    assert cluster.queue_id("orders") not in cluster["b"].node.replicas.hosted


@story()
async def test_a_slow_repair_gives_way_to_a_leader_that_has_returned(cluster):
    orders = await lose_the_only_replica(cluster)
    reached, release = hold_heir(cluster["b"])
    slow = cluster.background(repair(cluster, via="b"))
    await reached.wait()
    await cluster.restart("a")
    await cluster.until_shown("orders", via="b", leader="a")
    await orders.confirm(10, via="b")
    release.set()
    await slow
    assert len(await orders.drain()) == 10


@IN_SEGMENTS
@pytest.mark.parametrize("restarts", [False, True])
@story(nodes=5)
async def test_a_replica_salvaged_by_a_failed_repair_does_not_vote(cluster, restarts):
    three = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=three)
    for _ in range(10):
        await orders.confirm(10, size=10_000)
    await asyncio.sleep(5)
    others = "".join((await cluster.show("orders"))["members"][1:])
    cluster.kill(others)
    await cluster.stop("a")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    disk.flip_bit(segment, disk.size(segment) // 3)
    await cluster.start("a")
    await asyncio.sleep(8)
    fail_next_change(cluster["a"].node.metadata.membership_state)
    with pytest.raises(Unavailable):
        await repair(cluster, via="a")
    if restarts:
        await cluster.restart("a")
    await cluster.start(others)
    await asyncio.sleep(10)
    assert len(await orders.drain()) == 100
