"""Directories that hold the last copy of a message, though no record or count says so."""

import asyncio

import pytest

from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.removals import barred, fence, quorum_queue_on, try_to_remove
from tests.simulator.cluster import address_of, story
from tests.simulator.upheavals import SHORT_LOG


async def led_by_c_without_bodies(cluster, withheld):
    orders = await quorum_queue_on(cluster, "a", "bc")
    cluster.kill("c")
    for _ in range(10):
        await orders.confirm(2, via="a", size=500)
    await asyncio.sleep(3)
    withheld.update("ab")
    await cluster.restart("c")
    await cluster.until(lambda: cluster.queue_id("orders") in cluster["c"].replicas)
    await cluster.until(lambda: cluster.replica("c", "orders").backfill.missing)
    cluster.kill("b")
    await orders.confirm(1, via="a")
    cluster.kill("a")
    await cluster.start("b")
    await cluster.until_shown("orders", leader="c", via="c")
    await cluster.restart("a")
    await asyncio.sleep(2)
    return orders


@pytest.mark.parametrize("removed", ["ab", "a"])
@story(nodes=7, **SHORT_LOG)
async def test_a_voter_that_only_the_asked_node_misses_stays(cluster, withholding, removed):
    orders = await led_by_c_without_bodies(cluster, withholding)
    if removed == "a":
        cluster["b"].host.spawn(fence(cluster, "b"))
    cluster.cut("g", removed)
    await asyncio.sleep(5)
    await asyncio.gather(*(try_to_remove(cluster, name, "g") for name in removed))
    lacking = len(cluster.replica("c", "orders").backfill.missing)
    assert lacking == 20
    assert not barred(cluster, "g")
    withholding.clear()
    cluster.heal()
    await cluster.until(lambda: barred(cluster, "g") == list(removed))
    assert len(await orders.drain(via="c")) == 21


@pytest.mark.parametrize("way", ["remove", "namesake"])
@pytest.mark.parametrize("master", ["damaged", "lost"])
@story(nodes=5)
async def test_a_dropped_mirror_stays_while_its_queue_has_no_master(cluster, master, way):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="c")
    cluster.kill("b")
    record = cluster["c"].node.metadata.membership.mirrors
    await cluster.until(lambda: (it := record.get(cluster.queue_id("orders"))) and it.lapsed)
    if master == "damaged":
        cluster["a"].host.spawn(fence(cluster, "a"))
    else:
        cluster.kill("a")
        cluster.wipe("a")
    await cluster.until_shown("orders", leader=None, via="c")
    if way == "remove":
        await try_to_remove(cluster, "b", "c")
    else:
        real = cluster.copy_directory("b")
        cluster.wipe("b")
        await cluster.start("b", peers=(), join=address_of("c"))
        await asyncio.sleep(10)
        cluster.kill("b")
        cluster.restore_directory("b", real)
    assert not barred(cluster, "c")
    await cluster.restart("b")
    await cluster.call("queue.repair", via="c", name="orders", accept_loss=True)
    assert len(await orders.drain(via="c")) == 10
