"""A queue whose node has missed a change of policy gives up no message by a lifted limit."""

import asyncio

import pytest

from tests.simulator.cluster import story


async def limited(cluster, definition, **options):
    orders = await cluster.declare("orders", node="c", **options)
    await cluster.call("policy.set", name="short", pattern="orders", definition=definition)
    return orders


@pytest.mark.parametrize("fault", ["isolate", "pause"])
@story(seeds=2)
async def test_a_ttl_that_was_lifted_expires_nothing(cluster, fault):
    orders = await limited(cluster, {"message-ttl": 10_000})
    await orders.confirm(5, via="a")
    getattr(cluster, fault)("c")
    await cluster.call("policy.delete", via="a", name="short")
    await asyncio.sleep(12)
    cluster.heal() if fault == "isolate" else cluster.resume("c")
    await cluster.ready()
    assert len(await orders.drain(via="a")) == 5


@story()
async def test_a_ttl_that_still_holds_takes_effect_once_the_node_is_back(cluster):
    orders = await limited(cluster, {"message-ttl": 3000})
    await orders.confirm(5, via="a")
    cluster.isolate("c")
    await asyncio.sleep(5)
    cluster.heal()
    await cluster.until_shown("orders", via="a", within_s=5, state="running", messages=0)


@story()
async def test_what_is_rejected_meanwhile_reaches_a_target_that_a_policy_has_added(cluster):
    orders = await cluster.declare("orders", node="c")
    await cluster.declare("dead", node="a")
    await orders.confirm(1, via="a")
    message = await (await cluster.client("c")).queue("orders").get()
    cluster.isolate("c")
    target = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    await cluster.call("policy.set", via="a", name="p", pattern="orders", definition=target)
    await message.nack(requeue=False)
    await cluster.until(lambda: not cluster.replica("c", "orders").machine.queued)
    cluster.heal()
    await cluster.until_shown("dead", via="a", messages=1)


@pytest.mark.parametrize("fault", ["isolate", "pause"])
@story()
async def test_what_expires_meanwhile_reaches_a_target_that_a_policy_has_added(cluster, fault):
    orders = await cluster.declare("orders", node="c", arguments={"x-message-ttl": 6000})
    await cluster.declare("dead", node="a")
    await orders.confirm(5, via="a")
    getattr(cluster, fault)("c")
    target = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    await cluster.call("policy.set", via="a", name="p", pattern="orders", definition=target)
    await asyncio.sleep(8)
    cluster.heal() if fault == "isolate" else cluster.resume("c")
    await cluster.until_shown("dead", via="a", messages=5)


@story(seeds=2)
async def test_a_length_limit_that_was_lifted_drops_nothing_that_a_consumer_hands_back(cluster):
    orders = await limited(cluster, {"max-length": 5})
    here = (await cluster.client("c")).queue("orders")
    held = []
    for _ in range(10):
        await orders.confirm(1, via="a")
        held.append(await here.get())
    cluster.isolate("c")
    await cluster.call("policy.delete", via="a", name="short")
    for message in held:
        await message.nack()
    await asyncio.sleep(1)
    cluster.heal()
    await cluster.ready()
    assert len(await orders.drain(via="a")) == 10


@story(nodes=5)
async def test_an_expiry_that_was_lifted_deletes_no_queue(cluster):
    orders = await limited(cluster, {"expires": 70_000})  # By then the others count as gone.
    await orders.confirm(5, via="a")
    cluster.isolate("cd")
    await cluster.call("policy.delete", via="a", name="short")
    await asyncio.sleep(75)
    cluster.heal()
    await cluster.ready()
    assert len(await orders.drain(via="a")) == 5


@story()
async def test_a_delivery_limit_that_was_lifted_drops_nothing(cluster):
    orders = await limited(cluster, {"delivery-limit": 0})
    await orders.confirm(1, via="a")
    message = await (await cluster.client("c")).queue("orders").get()
    cluster.isolate("c")
    await cluster.call("policy.delete", via="a", name="short")
    await message.nack()
    await asyncio.sleep(1)
    cluster.heal()
    await cluster.ready()
    assert (await cluster.show("orders", via="a"))["messages"] == 1


@story()
async def test_a_queue_that_a_policy_has_told_to_refuse_drops_nothing_handed_back(cluster):
    orders = await cluster.declare("orders", node="c", arguments={"x-max-length": 5})
    here = (await cluster.client("c")).queue("orders")
    held = []
    for _ in range(10):
        await orders.confirm(1, via="a")
        held.append(await here.get())
    cluster.isolate("c")
    refuse = {"overflow": "reject-publish"}
    await cluster.call("policy.set", via="a", name="p", pattern="orders", definition=refuse)
    for message in held:
        await message.nack()
    await asyncio.sleep(1)
    cluster.heal()
    await cluster.ready()
    assert len(await orders.drain(via="a")) == 10


@story(nodes=5)
async def test_an_expiring_queue_stays_for_a_target_that_a_policy_has_added(cluster):
    arguments = {"x-expires": 70_000, "x-message-ttl": 80_000}
    orders = await cluster.declare("orders", node="c", arguments=arguments)
    await cluster.declare("dead", node="a")
    await orders.confirm(5, via="a")
    cluster.isolate("cd")
    target = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    await cluster.call("policy.set", via="a", name="p", pattern="orders", definition=target)
    await asyncio.sleep(75)
    cluster.heal()
    await cluster.until_shown("dead", via="a", within_s=15, messages=5)


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


async def full_queue(cluster, name):
    """Returns it, as a client of its own node sees it."""
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    await cluster.declare(name, node="c", arguments=arguments)
    queue = (await cluster.client("c")).queue(name)
    await queue.publish(b"held")
    return queue


async def reject_one(cluster, name):
    queue = (await cluster.client("c")).queue(name)
    await queue.publish(b"bad")
    await (await queue.get()).nack(requeue=False)


@story()
async def test_an_expiry_that_was_lifted_while_letters_held_it_up_deletes_no_queue(cluster):
    dead = await full_queue(cluster, "dead")
    async with dead.consume(prefetch=1) as messages:
        held = await anext(messages)
        await dead.publish(b"in the way")
        orders = await limited(cluster, {"expires": 2000}, arguments=dead_letters_to("dead"))
        await reject_one(cluster, "orders")
        await orders.confirm(5, via="a")
        await asyncio.sleep(3)
        cluster.isolate("c")
        await cluster.call("policy.delete", via="a", name="short")
        await held.ack()
        await cluster.until(lambda: not cluster.replica("c", "orders").machine.outbox)
        await asyncio.sleep(1)
        cluster.heal()
    await asyncio.sleep(3)
    assert len(await orders.drain(via="a")) == 5


@story()
async def test_a_length_limit_that_was_lifted_passes_on_no_dead_letter(cluster):
    last = await full_queue(cluster, "last")
    async with last.consume(prefetch=1) as messages:
        held = await anext(messages)
        await last.publish(b"in the way")
        target = {"dead-letter-exchange": "", "dead-letter-routing-key": "last"}
        await limited(cluster, {"max-length": 1, "overflow": "reject-publish-dlx"} | target)
        await reject_one(cluster, "orders")
        await cluster.declare("first", node="c", arguments=dead_letters_to("orders"))
        await asyncio.sleep(1)
        for _ in range(2):
            await reject_one(cluster, "first")
        await asyncio.sleep(1)
        cluster.isolate("c")
        await cluster.call("policy.delete", via="a", name="short")
        await held.ack()
        await asyncio.sleep(3)
        cluster.heal()
    await cluster.until_shown("first", via="a", state="running", messages=0)
    await cluster.until_shown("orders", via="a", within_s=5, messages_ready=2)
