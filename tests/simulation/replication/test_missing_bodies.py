"""A voter that has the queue's state from a snapshot, and not yet its bodies."""

import asyncio

from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulator.cluster import story
from tests.simulator.upheavals import SHORT_LOG


async def with_bodies_missing_on_c(cluster, withholding):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("c")
    for _ in range(10):
        await orders.confirm(2, via="a", size=500)
    await asyncio.sleep(3)  # An idle replica checkpoints.
    withholding.update("ab")
    await cluster.restart("c")
    await cluster.until(lambda: cluster.history("orders").snapshots_installed)
    assert cluster.replica("c", "orders").backfill.missing
    return orders


async def led_by_c_without_bodies(cluster, withholding):
    orders = await with_bodies_missing_on_c(cluster, withholding)
    cluster.kill("b")
    await orders.confirm(1, via="a")  # Now b is behind, and cannot be elected.
    cluster.kill("a")
    await cluster.start("b")
    replica = cluster.replica("c", "orders")
    await cluster.until(lambda: replica.leader and replica.leader.established)
    return orders, replica


@story(**SHORT_LOG)
async def test_it_may_lead_and_fetches_them_from_a_follower(cluster, withholding):
    orders, replica = await led_by_c_without_bodies(cluster, withholding)
    assert replica.backfill.missing
    withholding.clear()
    assert len(await orders.drain(via="c")) == 21


@story(**SHORT_LOG)
async def test_it_turns_to_another_follower_when_the_leader_sends_none(cluster, withholding):
    await with_bodies_missing_on_c(cluster, withholding)
    withholding.remove("b")
    await cluster.until_shown("orders", leader="a", synchronised=list("abc"))
    assert not cluster.replica("c", "orders").backfill.missing


@IN_SEGMENTS
@story(**SHORT_LOG)
async def test_once_it_has_them_it_replaces_a_voter_that_was_fenced(cluster, withholding):
    orders, replica = await led_by_c_without_bodies(cluster, withholding)
    await cluster.start("a")
    await cluster.until(lambda: len(replica.leader.successors()) == 2)
    cluster["a"].disk.fail_next_sync()
    await orders.confirm(1, via="c")
    await cluster.until(lambda: cluster.logged("fenced", on="a"))
    await asyncio.sleep(5)
    assert replica.backfill.missing
    withholding.clear()
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 22
