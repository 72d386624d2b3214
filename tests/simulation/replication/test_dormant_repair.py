"""Replicas that slept through a repair do not answer for their queue."""

import asyncio

from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of


@story(nodes=5, seeds=2, **SLEEPY)
async def test_a_backup_does_not_take_their_counts_while_the_heir_is_down(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    group = group_of(cluster.replica("a", "orders"))
    heir, *given_up = (await asleep(cluster))["members"]
    client = await cluster.client(cluster.others([heir, *given_up])[0])
    cluster.kill(given_up)
    await cluster.until_shown("orders", leader=None)
    await client.call("queue.repair", name="orders", accept_loss=True)
    cluster.invariants.forgive(group)
    await orders.confirm(5, client=client)
    cluster.kill(heir)
    await cluster.start(given_up)
    while not all(cluster.logged("repaired without", on=name) for name in given_up):
        assert [name for *_, name in await client.call("backup.list")] == ["orders"]
        assert (await client.call("queue.show", name="orders"))["leader"] is None
        await asyncio.sleep(0.1)
    await cluster.start(heir)
    assert len(await orders.drain(via=heir)) == 5
