"""Without --force, a reset of the only node erases no confirmed message."""

import pytest

from broker.client import BrokerError, PreconditionFailed
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


@story(nodes=1)
async def test_a_node_that_is_still_reading_its_definitions_refuses(cluster):
    client = await cluster.client()
    for number in range(1500):  # More than a start replays at once.
        await client.call(
            "policy.set", name="p", pattern=f"{number:200}", definition={"expires": 1}
        )
    orders = await cluster.declare("orders")
    await orders.confirm(5)
    cluster.kill("a")
    cluster["a"].disk.latency_s = (0.1, 0.1)
    await cluster.start("a")
    metadata = cluster["a"].node.metadata
    await until_at_once(lambda: metadata.catalog.users)
    assert not metadata.catalog.queues
    with pytest.raises(PreconditionFailed, match="every queue would be lost"):
        await cluster.call("node.reset", name="a")
    assert len(await orders.drain()) == 5


@story(nodes=1)
async def test_nothing_is_confirmed_between_the_answer_and_the_erasure(cluster):
    client = await cluster.client(timeout=0.1)
    await cluster.call("node.reset", name="a")
    with pytest.raises(BrokerError):
        await (await client.declare_queue("orders")).publish(b"doomed")
    await cluster.until(lambda: cluster.logged("erasing all data"))


@story(nodes=1)
async def test_a_node_that_is_out_of_service_needs_no_force(cluster):
    await cluster.call("node.stop", name="a")
    assert await cluster.call("node.reset", name="a") == {"warnings": []}
    await cluster.until(lambda: cluster.logged("erasing all data"))
    await cluster.ready()
