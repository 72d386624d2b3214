"""A leader that may have been replaced delivers nothing, since its successor may have done so."""

import asyncio
from contextlib import suppress

import pytest

from broker.client import BrokerError
from tests.simulator.cluster import story


async def ready_to_deliver_on_a(cluster, kind):
    """Returns a's handle, through which the next messages need no commit to go out."""
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(5, via="a")
    on_a = (await cluster.client("a")).queue("orders")
    await (await on_a.get()).ack()
    assert (await on_a.show())["messages"] == 4  # It waits for the ack to commit.
    return on_a


async def drain_through_the_successor(cluster):
    await cluster.leader_of("orders", via="b", other_than="a")
    async with (await cluster.client("b")).queue("orders").consume(idle=3) as messages:
        assert len([await message.ack() async for message in messages]) == 4


async def get_or_fail(queue):
    with suppress(BrokerError):
        return await queue.get()
    return None


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(seeds=3)
async def test_a_leader_that_was_frozen_does_not_deliver_what_has_been_acked(cluster, kind):
    on_a = await ready_to_deliver_on_a(cluster, kind)
    cluster.pause("a")
    cluster.isolate("a", drop=True)
    await drain_through_the_successor(cluster)
    getting = cluster.background(get_or_fail(on_a))
    await asyncio.sleep(0.01)
    cluster.resume("a")
    assert await getting is None


@story(seeds=3)
async def test_a_master_that_is_cut_off_but_ready_does_not_deliver_what_has_been_acked(cluster):
    for name in "bc":  # The only disc node is ready without the others.
        await cluster.call("node.set_type", name=name, type="ram")
    on_a = await ready_to_deliver_on_a(cluster, "mirrored")
    cluster.isolate("a", drop=True)
    await drain_through_the_successor(cluster)
    assert await get_or_fail(on_a) is None


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@pytest.mark.parametrize("silence_s", [1, 5])
@story(seeds=2, started=False)
async def test_a_successor_waits_until_the_last_leader_must_have_stopped(cluster, kind, silence_s):
    await cluster.start("abc", peer_silence_s=silence_s)
    await cluster.ready()
    on_a = await ready_to_deliver_on_a(cluster, kind)
    on_c = (await cluster.client("c")).queue("orders")
    cluster.cut("a", "bc", one_way=True, drop=True)
    await asyncio.sleep(0.8 * silence_s)
    cluster.cut("bc", "a", one_way=True, drop=True)  # Just before they would have told it.
    await cluster.leader_of("orders", via="c", other_than="a")
    assert (await on_c.get()).redelivered
    assert await get_or_fail(on_a) is None
