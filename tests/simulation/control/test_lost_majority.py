"""A forced catalog or membership keeps every change that its survivor had stored."""

import asyncio

import pytest

from tests.simulator.cluster import story


async def remove_by_force(cluster, names):
    await cluster.until(lambda: cluster["a"].node.links.in_service)
    for name in names:
        await cluster.call("node.remove", name=name, force=True, via="a")


@pytest.mark.parametrize("busy_s", [0, 10])
@story()
async def test_a_restarted_survivor_keeps_a_queue_declared_since_its_checkpoint(cluster, busy_s):
    """A catalog that keeps changing is never idle, so its checkpoint may be old."""
    await asyncio.sleep(3)
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="a")
    for number in range(busy_s):
        await cluster.call("queue.declare", name=f"other-{number}", node="a")
        await asyncio.sleep(1)
    cluster.power_cut("abc")
    await cluster.start("a")
    await remove_by_force(cluster, "bc")
    assert len(await orders.drain(via="a")) == 10


@story()
async def test_restarted_survivors_keep_a_node_that_joined_since_their_checkpoints(cluster):
    await asyncio.sleep(3)
    await cluster.join("d")
    orders = await cluster.declare("orders", node="d")
    await orders.confirm(10, via="d")
    cluster.power_cut("abcd")
    await cluster.start("ad")
    await remove_by_force(cluster, "bc")
    await cluster.ready("ad")
    assert len(await orders.drain(via="d")) == 10


@story(nodes=5)
async def test_the_last_of_five_nodes_removes_the_others_one_by_one(cluster):
    await cluster.declare("lone", node="b")
    everywhere = {"x-quorum-initial-group-size": 5}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=everywhere)
    await orders.confirm(5)
    cluster.kill("bcde")
    removal = await cluster.call("node.remove", via="a", name="b", force=True)
    assert any("deleted queue 'lone'" in warning for warning in removal["warnings"])
    for name in "cde":
        await cluster.call("node.remove", via="a", name=name, force=True)
    assert len(await orders.drain(via="a")) == 5
