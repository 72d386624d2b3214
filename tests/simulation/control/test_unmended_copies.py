"""A node that has the only readable copy of a message, and another replica knows of its damage."""

import asyncio

import pytest

from broker.client import PreconditionFailed
from broker.hosting import scrubber
from broker.peers import wire
from tests.simulation.steps.damage import flip_a_bit
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.removals import barred, fence, quorum_queue_on, try_to_remove
from tests.simulator.cluster import story
from tests.simulator.upheavals import SHORT_LOG


async def fill(traffic):
    for _ in range(30):
        await traffic.confirm(2, via="a", size=500)
    await asyncio.sleep(5)
    return traffic


async def mirrored(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    return await fill(await cluster.declare("orders", node="a"))


async def quorum(cluster):
    return await fill(await quorum_queue_on(cluster, "a", "b"))


def damage(cluster, queue):
    prefix = cluster.directory(queue) + "/"
    flip_a_bit(cluster["a"].disk, [it for it in cluster.queue_files("a") if it.startswith(prefix)])


async def report_damage(cluster):
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.


async def assert_nothing_is_lost(cluster, orders):
    if "b" not in barred(cluster, "a") and not cluster["b"].is_up:
        await cluster.restart("b")
    await cluster.until(
        lambda: cluster.logged("mended this node's replica of queue 'orders'"), within_s=200
    )
    assert len(await orders.drain(via="a")) == 60


@pytest.mark.parametrize(
    ("kind", "order"),
    [(mirrored, "node.remove"), (mirrored, "node.reset"), (quorum, "node.remove")],
)
@story(nodes=2, **SHORT_LOG)
async def test_a_running_node_leaves_only_after_the_mending(cluster, kind, order):
    orders = await kind(cluster)
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.settled("orders")
    await cluster.call(order, via="a", name="b")
    await cluster.until(lambda: barred(cluster, "a") == ["b"], within_s=200)
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_mirror_stays_while_its_master_cannot_be_mended_without_it(cluster):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="c", name="b")
    await cluster.restart("b")
    await cluster.until(lambda: cluster.logged("mended this"), within_s=200)
    cluster.kill("b")
    await cluster.call("node.remove", via="c", name="b")
    assert len(await orders.drain(via="c")) == 60


@story(nodes=3, **SHORT_LOG)
async def test_damage_counts_from_when_it_is_found(cluster, monkeypatch):
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    orders = await mirrored(cluster)
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("checking queue", on="a"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.
    await try_to_remove(cluster, "b", "c")
    monkeypatch.undo()
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_long_list_of_unmended_replicas_hides_none(cluster, monkeypatch):
    monkeypatch.setattr(wire, "FENCED_REPORTED_MAX", 1)  # That limit must not cut this list.
    await fill(await cluster.declare("other", node="a"))
    policy = {"ha-mode": "nodes", "ha-params": ["a", "b"]}
    await cluster.call("policy.set", name="ha", pattern="^orders$", definition=policy)
    orders = await fill(await cluster.declare("orders", node="a"))
    cluster.kill("b")
    damage(cluster, "other")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend queue 'orders'"), within_s=200)
    await asyncio.sleep(2)
    await try_to_remove(cluster, "b", "c")
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_an_unmended_queue_ties_down_no_stranger(cluster):
    await fill(await quorum_queue_on(cluster, "a", ""))
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await asyncio.sleep(2)
    cluster.kill("b")
    await cluster.call("node.remove", via="c", name="b")
    assert barred(cluster, "c") == ["b"]


@story(nodes=3, **SHORT_LOG)
async def test_a_running_node_stays_though_the_damaged_one_restarts(cluster):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.settled("orders")
    await cluster.restart("a")
    await cluster.ready()
    await try_to_remove(cluster, "b", "c")
    await assert_nothing_is_lost(cluster, orders)


@pytest.mark.parametrize("how", ["remove", "replace"])
@story(nodes=3, **SHORT_LOG)
async def test_an_absent_node_stays_though_the_damaged_one_restarts(cluster, how):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    await cluster.restart("a")
    await cluster.until_shown("orders", via="c", leader="a")
    if how == "remove":
        await try_to_remove(cluster, "b", "c")
        await assert_nothing_is_lost(cluster, orders)
    else:
        cluster.wipe("b")
        cluster.background(cluster.start("b"))
        await asyncio.sleep(100)
        assert not barred(cluster, "c")


@story(nodes=2, dormant_after_s=5, **SHORT_LOG)
async def test_a_pass_that_a_waking_cuts_short_clears_no_damage(cluster, monkeypatch):
    orders = await quorum(cluster)
    await report_damage(cluster)
    await cluster.restart("b")
    node, queue_id = cluster["a"].node, cluster.queue_id("orders")
    await cluster.until(lambda: queue_id in node.dormant.rows)
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    begun, scrub_closed = [], node.stores.scrub_closed
    monkeypatch.setattr(node.stores, "scrub_closed", lambda p: begun.append(p) or scrub_closed(p))
    await cluster.until(lambda: begun or cluster.logged("mended this"), within_s=200)
    await try_to_remove(cluster, "b", "a")  # This wakes the queue.
    monkeypatch.undo()
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_fenced_replica_stays_while_another_awaits_mending(cluster):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.settled("orders")
    answer = await cluster.call("node.reset", via="c", name="b")
    assert "until the scrub has mended another replica of queue 'orders'" in answer["warnings"][-1]
    await fence(cluster, "b")
    await asyncio.sleep(150)
    assert cluster.logged("mended this", on="a") or not barred(cluster, "c")
    await fence(cluster, "a")  # As reading the damaged message would.
    await asyncio.sleep(5)
    await cluster.call("queue.repair", via="c", name="orders", accept_loss=True)
    assert len(await orders.drain(via="c")) == 60


@story(nodes=4, **SHORT_LOG)
async def test_a_fenced_replica_that_was_replaced_ties_down_nobody(cluster):
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await fill(await cluster.declare("orders", node="a"))
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.until_shown("orders", synchronised=["a", "b"])
    await fence(cluster, "a")  # As reading the damaged message would.
    await mirror(cluster, "nodes", ["b", "c"], sync_mode="automatic")
    await cluster.until_shown("orders", lambda it: sorted(it["synchronised"]) == ["b", "c"])
    await cluster.call("node.remove", via="c", name="b")
    await cluster.until(lambda: barred(cluster, "c") == ["b"], within_s=300)
    assert len(await orders.drain(via="c")) == 60
