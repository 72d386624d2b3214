"""A message's number holds its term, so a queue has only so many."""

import asyncio

import pytest

from broker.storage.entry import NUMBER_BITS
from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulator.cluster import story

TERM_COUNT = 1 << 64 - NUMBER_BITS


async def elect_after(cluster, term):
    """As if the queue had been through that many terms."""

    async def leap(replica):
        replica.host.run(replica._observe, term)
        replica.host.run(replica.step_down)

    leader = await cluster.leader_of("orders")
    await cluster[leader].host.spawn(leap(cluster.replica(leader, "orders")))


@pytest.mark.parametrize("kind", ["classic", "mirrored", "quorum"])
@story()
async def test_its_last_term_serves_and_then_it_stops_and_keeps_its_files(cluster, kind):
    cluster.expect_traceback("used up")
    if kind == "mirrored":
        await cluster.call("policy.set", name="ha", pattern=".*", definition={"ha-mode": "all"})
    orders = await cluster.declare("orders", type=kind.replace("mirrored", "classic"), node="a")
    holders = (await cluster.show("orders"))["members"]
    await orders.confirm(5)
    await elect_after(cluster, TERM_COUNT - 2)
    await cluster.settled("orders", term=TERM_COUNT - 1)
    await orders.confirm(5)
    assert len(await orders.drain()) == 10
    await orders.confirm(5)
    await elect_after(cluster, TERM_COUNT - 1)
    await asyncio.sleep(10)
    assert all(cluster.queue_files(name) for name in holders)
    await cluster.until_shown("orders", lambda it: "used up" in it["reason"], leader=None)


@story(**SLEEPY)
async def test_waking_leaves_half_of_them_for_failovers(cluster):
    orders = await cluster.declare("orders", node="a")
    await elect_after(cluster, TERM_COUNT // 2 - 2)
    await asleep(cluster, term=TERM_COUNT // 2 - 1)
    for _ in range(2):
        await orders.confirm(1)
        await asyncio.sleep(5)
    shown = await cluster.show("orders")
    assert (shown["term"], shown["dormant"]) == (TERM_COUNT // 2, False)
