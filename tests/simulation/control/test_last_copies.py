"""Directories that hold the last copy of a message, though no record or count says so."""

import asyncio

import pytest

from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.removals import (
    barred,
    bystanders,
    fence,
    quorum_queue_on,
    try_to_remove,
)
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


@story(nodes=5, **SHORT_LOG)
async def test_a_mirror_that_only_the_asked_node_misses_may_take_over(cluster, withholding):
    master, heir, asked, *_ = bystanders(cluster)
    await mirror(cluster, "nodes", [master, heir])
    orders = await cluster.declare("orders", node=master)
    await mirror(cluster, "exactly", 2)
    withholding.update(master + heir)  # So the mirror's replacement cannot fetch the backlog.
    for _ in range(10):
        await orders.confirm(2, via=master, size=500)
    await asyncio.sleep(3)
    cluster.cut(asked, heir)
    await asyncio.sleep(5)
    await try_to_remove(cluster, heir, asked)
    assert not barred(cluster, asked)
    cluster.kill(master)
    cluster.heal()
    await cluster.until_shown("orders", leader=heir, via=asked)
    withholding.clear()
    await cluster.until(lambda: barred(cluster, asked) == [heir])
    assert len(await orders.drain(via=asked)) == 20


async def drop_b(cluster):
    cluster.kill("b")
    records, queue_id = cluster["c"].node.metadata.membership.mirrors, cluster.queue_id("orders")
    await cluster.until(lambda: (record := records.get(queue_id)) and not record.mirrors)


async def lose_a(cluster):
    cluster.kill("a")
    cluster.wipe("a")
    await cluster.until_shown("orders", leader=None, via="c")


async def with_b_dropped(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    await (await cluster.declare("orders", node="a")).confirm(10, via="c")
    await drop_b(cluster)


async def the_master_is_lost(cluster):
    await with_b_dropped(cluster)
    await lose_a(cluster)


async def the_master_is_damaged(cluster):
    await with_b_dropped(cluster)
    cluster["a"].host.spawn(fence(cluster, "a"))
    await cluster.until_shown("orders", leader=None, via="c")


async def the_policy_goes_after_the_master(cluster):
    await the_master_is_lost(cluster)
    await cluster.call("policy.delete", via="c", name="ha")


async def the_mirror_was_unsynchronised(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1, via="c")
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="manual")
    await cluster.until_shown("orders", members=["a", "b"], synchronised=["a"])
    await orders.confirm(10, via="c")
    await drop_b(cluster)
    await lose_a(cluster)


async def by_removal(cluster):
    await try_to_remove(cluster, "b", "c")


async def by_a_namesake(cluster):
    real = cluster.copy_directory("b")
    cluster.wipe("b")
    await cluster.start("b", peers=(), join=address_of("c"))
    await asyncio.sleep(10)
    cluster.kill("b")
    cluster.restore_directory("b", real)


@pytest.mark.parametrize("try_to_bar", [by_removal, by_a_namesake])
@pytest.mark.parametrize(
    "plight",
    [
        the_master_is_lost,
        the_master_is_damaged,
        the_policy_goes_after_the_master,
        the_mirror_was_unsynchronised,
    ],
)
@story(nodes=5)
async def test_a_dropped_mirror_stays_while_its_queue_has_no_master(cluster, plight, try_to_bar):
    await plight(cluster)
    await try_to_bar(cluster)
    assert not barred(cluster, "c")
    await cluster.restart("b")
    repaired = await cluster.call("queue.repair", via="c", name="orders", accept_loss=True)
    assert repaired["messages"] == 10


@story(nodes=5)
async def test_a_former_mirror_goes_once_its_queue_has_run_as_a_classic_one(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    await cluster.declare("orders", node="a")
    await cluster.call("policy.delete", name="ha")
    await cluster.until_shown("orders", members=["a"])
    await asyncio.sleep(2)
    cluster.kill("ab")
    await cluster.until_shown("orders", leader=None, via="c")
    await cluster.call("node.remove", via="c", name="b")
    assert barred(cluster, "c") == ["b"]
