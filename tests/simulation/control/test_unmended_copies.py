"""A node that has the only readable copy of a message, and another replica knows of its damage."""

import asyncio

import pytest

from broker.client import PreconditionFailed
from broker.hosting import scrubber
from broker.peers import wire
from tests.simulation.steps.damage import flip_a_bit
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.removals import barred, quorum_queue_on, try_to_remove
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
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await cluster.restart("b")
    await cluster.settled("orders")
    await cluster.call(order, via="a", name="b")
    await cluster.until(lambda: barred(cluster, "a") == ["b"], within_s=200)
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_mirror_stays_while_its_master_cannot_be_mended_without_it(cluster):
    orders = await mirrored(cluster)
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.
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
