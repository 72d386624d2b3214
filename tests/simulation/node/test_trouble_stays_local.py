"""One queue's trouble, or a race with its deletion, harms nothing else."""

import asyncio

import pytest

from broker.client import PreconditionFailed, PublishRefused, Unavailable
from tests.simulation.steps.disks import no_room_for_queues
from tests.simulator.cluster import story


@story()
async def test_an_ack_to_a_queue_that_is_down_holds_up_no_other(cluster):
    for name, node in ("down", "a"), ("fine", "b"):
        await (await cluster.declare(name, node=node)).confirm(2)
    client = await cluster.client("c")
    with pytest.raises(Unavailable, match="home node 'a'"):
        async with client.queue("down").consume(prefetch=1) as messages:
            message = await anext(messages)
            cluster.kill("a")
            await message.ack()
    began = cluster.loop.time()
    async with client.queue("fine").consume(prefetch=1) as messages:
        await (await anext(messages)).ack()
    assert (await client.queue("fine").show())["messages"] == 1
    assert cluster.loop.time() - began < 1
    await cluster.start("a")
    await cluster.until_shown("down", messages=1)


@story(seeds=8)
async def test_a_delete_if_empty_never_takes_a_confirmed_message(cluster):
    await cluster.declare("orders", type="quorum")
    deleter, publisher = await cluster.client("a"), await cluster.client("b")

    async def publish():
        await asyncio.sleep(cluster.random.uniform(0, 0.02))
        await publisher.queue("orders").publish(b"just in time")

    deletion = deleter.queue("orders").delete(if_empty=True)
    outcomes = await asyncio.gather(deletion, publish(), return_exceptions=True)
    assert tuple(map(type, outcomes)) in ((int, PublishRefused), (PreconditionFailed, type(None)))


@story(nodes=1)
async def test_a_queue_that_the_disk_refused_to_make_starts_once_it_can(cluster):
    with no_room_for_queues(cluster["a"].disk), pytest.raises(Unavailable, match="No space"):
        await cluster.call("queue.declare", name="orders")
    await cluster.until_shown("orders", state="running")


@story(nodes=1)
async def test_properties_that_no_amqp_consumer_could_take_are_refused(cluster):
    queue = await (await cluster.client()).declare_queue("orders")
    await queue.publish(b"fits", headers={"note": "x" * 131_000})
    with pytest.raises(PublishRefused, match="131052"):
        await queue.publish(b"does not", headers={"note": "x" * 131_072})


@story()
async def test_a_listing_survives_a_queue_that_is_deleted_while_it_waits(cluster):
    await cluster.declare("brief", type="mirrored", node="a")
    await cluster.declare("orders", type="classic", node="c")
    lister = await cluster.client("b")
    cluster.network.slow("b", "a", delay_s=0.3)
    listing = cluster.background(lister.call("queue.list"))
    await cluster.call("queue.delete", via="c", name="brief")
    assert {it["name"]: it["state"] for it in await listing}["orders"] == "running"
