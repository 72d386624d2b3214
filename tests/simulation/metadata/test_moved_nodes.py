"""Queues of every type outlast a full stop, new addresses and a new hostname."""

import asyncio
from itertools import permutations

import pytest

from tests.simulator.cluster import story


async def one_of_each(cluster):
    kinds = "quorum", "mirrored", "classic"
    queues = [await cluster.declare(kind, type=kind, node="a") for kind in kinds]
    for queue in queues:
        await queue.confirm(10)
    return queues


@pytest.mark.parametrize("order", ["".join(it) for it in permutations("abc")])
@story()
async def test_a_classic_queue_serves_once_its_node_and_any_other_are_back(cluster, order):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10)
    cluster.kill("abc")
    for name in order:
        await cluster.start(name)
        await asyncio.sleep(10)
        if "a" in cluster.running and len(cluster.running) > 1:
            await orders.confirm(1, via=name)
    assert len(await orders.drain()) == orders.confirmed > 10


@story(seeds=2)
async def test_every_type_serves_again_at_other_addresses(cluster):
    queues = await one_of_each(cluster)
    cluster.power_cut("abc")
    network, before = cluster.network, dict(cluster.network.addresses)
    network.move("b", before["c"])
    network.move("c", before["b"])
    network.move("a", "10.0.1.1")
    del network.names["a"]
    await cluster.start("abc")
    await cluster.ready("bc")
    await queues[0].confirm(10, via="b")  # The quorum queue need not wait for the name to resolve.
    await asyncio.sleep(30)
    network.names["a"] = "10.0.1.1"
    await cluster.ready()
    for queue in queues:
        await cluster.settled(queue.name)
        await queue.confirm(10, via="b")
        assert len(await queue.drain(via="a")) == queue.confirmed >= 20


@pytest.mark.parametrize("nodes", ["a", "abc"])
@story(nodes=0, started=False)
async def test_every_type_keeps_its_messages_under_a_new_hostname(cluster, nodes):
    for name in nodes:
        cluster.add_machine(name, peers=tuple(f"{peer}:7670" for peer in nodes))
    await cluster.restart(nodes)
    queues = await one_of_each(cluster)
    identity, before = cluster["a"].node.id, await cluster.call("status", via="a")
    cluster.kill("a")
    cluster.network.names["5f3a9c01d2e4"] = cluster.network.addresses["a"]
    await cluster.restart("a", name="", advertise="5f3a9c01d2e4:7670")
    after = await cluster.call("status", via="a")
    assert cluster["a"].node.id == identity
    assert (after["node"], after["cluster_id"]) == (before["node"], before["cluster_id"])
    for queue in queues:
        assert "a" in (await cluster.settled(queue.name))["members"]
        assert len(await queue.drain(via=nodes[-1])) == 10
