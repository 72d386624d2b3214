"""Starting in any order, and finding another node at the address of a peer."""

import asyncio
import re
from itertools import permutations

import pytest

from tests.simulator.cluster import story

EVERY_ORDER = pytest.mark.parametrize("order", ["".join(it) for it in permutations("abc")])


@EVERY_ORDER
@story(started=False)
async def test_founders_start_in_any_order(cluster, order):
    for name in order:
        await cluster.start(name)
        await asyncio.sleep(cluster.random.uniform(0, 3))
    await cluster.ready()
    statuses = [await cluster.call("status", via=name) for name in "abc"]
    assert len({status["cluster_id"] for status in statuses}) == 1
    assert [len(status["nodes"]) for status in statuses] == [3, 3, 3]


@EVERY_ORDER
@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_any_two_nodes_restore_service_after_a_full_stop(cluster, order, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(100)
    cluster.kill("abc")
    first, second, third = order
    await cluster.start(first)
    await asyncio.sleep(300 if order == "cab" else 3)
    assert cluster[first].is_up
    assert re.search(
        f"majority.*{min(second, third)}, {max(second, third)}",
        cluster[first].node.backend.unready_reason(),
    )
    await cluster.restart(second)
    await orders.confirm(1, via=first)
    await orders.consume(50, via=second)
    await cluster.restart(third)
    assert len(await orders.drain(via=third)) == 51


@story(seeds=2)
async def test_a_stale_name_that_leads_to_another_node_is_not_mistaken_for_it(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("c")
    cluster.network.names["c"] = cluster.network.addresses["b"]
    await orders.confirm(10, via="a")
    await asyncio.sleep(10)
    assert sorted((await cluster.show("orders", via="a"))["online"]) == ["a", "b"]
    await orders.drain(via="b")


@story()
async def test_a_node_of_another_cluster_at_a_peers_address_is_turned_away(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("bc")
    cluster.add_machine("x")
    await cluster.start("x", name="b", advertise="b:7670")
    cluster.network.names["b"] = cluster.network.addresses["x"]
    assert (await orders.publish(1, via="a")).confirmed == 0
    assert len((await cluster.call("status", via="x"))["nodes"]) == 1
    cluster.network.names["b"] = cluster.network.addresses["b"]
    await cluster.restart("b")
    await orders.confirm(1, via="a")
