"""Consumers whose queue restarts, changes its leader or is replaced, on every type."""

import pytest
from pamqp.commands import Basic, Channel

from broker.client import NotFound
from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulation.steps.messages import counts, drain, numbered, take
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story

EVERY_TYPE = pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])


@story(seeds=2)
async def test_a_lost_link_to_a_classic_queue_leaves_no_delivery_without_an_owner(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20, via="a")
    client, reader = await cluster.client("b"), orders.ledger.reader()
    async with client.queue("orders").consume(prefetch=40, idle=8) as messages:
        held = await take(messages, 20)
        cluster.cut("a", "b", one_way=True, drop=True)
        await orders.confirm(80, via="c")
        await cluster.until(lambda: cluster.logged("lost the link", on="b"))
        cluster.heal()
        held += [message async for message in messages]
        assert len({message.body for message in held}) == 40
        await cluster.until_shown("orders", messages_unacknowledged=40)
        for message in held:
            reader.receive(message).settled = True
            await message.ack()
    await orders.drain()


@story()
async def test_restarts_of_a_classic_queue_cost_no_delivery_attempts(cluster):
    orders = await cluster.declare("orders", node="a", arguments={"x-delivery-limit": 1})
    await orders.confirm(100)
    async with (await cluster.client("b")).queue("orders").consume(prefetch=100):
        for _ in range(25):
            await cluster.until_shown("orders", messages_unacknowledged=100)
            cluster.kill("a")
            await cluster.restart("a")
    assert len(await orders.drain()) == 100


@pytest.mark.parametrize("fault", ["reconnect", "new leader"])
@EVERY_TYPE
@story()
async def test_a_stale_ack_settles_its_own_message_and_no_other(cluster, kind, fault):
    await cluster.declare("q", type=kind, node="a")
    queue = (await cluster.client("b")).queue("q")
    await queue.publish_many(numbered(30))
    async with queue.consume(prefetch=20, idle=5) as messages:
        old = await take(messages, 10)
        if fault == "reconnect":
            cluster.network.break_links("client", "b")
        else:
            cluster.kill("a")
            await cluster.restart("a")
        new = [message async for message in messages]
        assert {message.body for message in new} >= set(numbered(20)[10:])
        for message in old:
            await message.ack()
        assert (await queue.show())["messages"] == 20
        for message in new:
            await message.ack()
        async for message in messages:
            new.append(message)
            await message.ack()
    assert {message.body for message in new} >= set(numbered(30)[10:])
    assert await counts(queue) == (0, 0)


async def replace_the_queue(cluster, kind):
    await cluster.call("queue.delete", via="b", name="q")
    await cluster.call("queue.declare", via="b", name="q", type=kind, node="b")
    await (await cluster.client("b")).queue("q").publish(b"new")


@pytest.mark.parametrize("cut_off", [False, True])
@EVERY_TYPE
@story()
async def test_a_consumer_whose_queue_is_replaced_under_it_raises_or_resumes(
    cluster, kind, cut_off
):
    queue = await (await cluster.client("a")).declare_queue("q", type=kind, node="b")
    try:
        async with queue.consume() as messages:
            if cut_off:
                cluster.isolate("a", drop=True)
            await replace_the_queue(cluster, kind)
            cluster.heal()
            assert (await take(messages, 1))[0].body == b"new"
            assert (await queue.show())["consumers"] == 1
    except NotFound:
        await cluster.until_shown("q", consumers=0, messages_ready=1)


@EVERY_TYPE
@story()
async def test_a_consumer_whose_queue_was_replaced_in_its_absence_takes_the_new_one(cluster, kind):
    queue = await (await cluster.client("a")).declare_queue("q", type=kind, node="b")
    await queue.publish(b"old")
    async with queue.consume() as messages:
        (old,) = await take(messages, 1)
        cluster.kill("a")
        await replace_the_queue(cluster, kind)
        await cluster.start("a")
        assert (await take(messages, 1))[0].body == b"new"
        await old.ack()
        assert await counts(queue) == (0, 1)
        assert (await queue.show())["consumers"] == 1


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_a_purge_that_is_repeated_spares_what_was_confirmed_since(cluster, kind):
    await cluster.declare("q", type=kind, node="a")
    queue, bystander = [(await cluster.client(name)).queue("q") for name in "bc"]
    await queue.publish(b"old")
    led = cluster["a"].node.led_queues.led[cluster.queue_id("q")]
    purging = cluster.background(queue.purge())
    await until_at_once(lambda: not led.queue.backlog.waiting, every_s=0.00005)
    cluster.cut("a", "b", one_way=True, drop=True)  # The answer is lost.
    await cluster.until(lambda: not cluster.replica("c", "q").machine.queued)
    await bystander.publish(b"new")
    await cluster.until(lambda: cluster.logged("lost the link", on="b"))
    cluster.heal()
    await purging
    assert await drain(bystander) == [b"new"]


@story(**SLEEPY)
async def test_a_clean_close_commits_an_ack_that_came_after_its_queue_fell_asleep(cluster):
    await cluster.declare("orders", node="a", arguments={"x-consumer-timeout": 500})
    amqp = await cluster.amqp("b")
    await amqp.publish(b"slow", routing_key="orders")
    await amqp.call(Basic.Consume(queue="orders"))
    held = await amqp.receive()
    await asleep(cluster, messages=1)
    await cluster.until(
        lambda: not cluster["b"].node.directory.has_leader(cluster.queue_id("orders"))
    )
    amqp.ack(held)
    await amqp.call(Channel.Close(200, "", 0, 0))
    cluster.power_cut("ab")
    await cluster.restart("ab")
    assert (await cluster.settled("orders"))["messages"] == 0
