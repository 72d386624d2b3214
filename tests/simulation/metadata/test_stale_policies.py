"""A node that has missed a change of policy promotes, deletes and deduplicates nothing by it."""

import asyncio

import pytest
from pamqp.commands import Basic, Queue

from broker.catalog import catalog
from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.upheavals import bodies, declare


async def allow_promotion(cluster, when, via=""):
    keys = {"sync_mode": "manual", "promote_on_failure": when}
    await mirror(cluster, "nodes", ["a", "c"], via=via, **keys)


async def lose_the_master_unseen_by_its_mirror(cluster, then_promote):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5, via="b")
    await allow_promotion(cluster, "always")
    await cluster.until_shown("orders", members=["a", "c"], synchronised=["a"])
    await asyncio.sleep(1)
    cluster.pause("a")
    cluster.cut("c", "bde")
    await asyncio.sleep(3)
    await allow_promotion(cluster, then_promote, via="b")
    cluster.kill("a")
    await asyncio.sleep(3)
    cluster.heal()
    # Its first link is to the node that can record a promotion.
    cluster.cut("c", [n for n in "bde" if not cluster[n].node.directory.leads(wire.MEMBERSHIP)])
    await asyncio.sleep(4)
    cluster.heal()
    return orders


@story(nodes=5)
async def test_a_promotion_that_was_forbidden_meanwhile_costs_no_backlog(cluster):
    orders = await lose_the_master_unseen_by_its_mirror(cluster, "when-synced")
    await asyncio.sleep(4)
    await cluster.start("a")
    await cluster.ready()
    assert len(await orders.drain(via="b")) == 5


@story(nodes=5)
async def test_a_promotion_that_is_still_allowed_follows_once_the_mirror_is_back(cluster):
    await lose_the_master_unseen_by_its_mirror(cluster, "always")
    await cluster.until_shown("orders", via="b", within_s=10, leader="c", messages_lost=5)


@story(nodes=5)
async def test_a_dedup_window_that_was_lifted_drops_no_publish(cluster):
    await cluster.declare("orders", node="c")
    window = {"dedup-window": 600_000}
    await cluster.call("policy.set", name="p", pattern="orders", definition=window)
    orders = (await cluster.client("b")).queue("orders")
    await orders.publish(b"first", message_id="1")
    cluster.isolate("bc")
    await asyncio.sleep(3)
    await cluster.call("policy.delete", via="a", name="p")
    publish = cluster.background(orders.publish(b"second", message_id="1"))
    cluster.heal()
    cluster.cut("c", "ade")  # Its link to b is not new, so it learns late that b is ahead.
    await asyncio.sleep(3)
    cluster.heal()
    await publish
    await cluster.until_shown("orders", via="a", within_s=5, messages=2)


@story()
async def test_an_exclusive_queue_passes_on_what_expired_while_its_node_was_cut_off(cluster):
    await cluster.declare("dead", node="a")
    client = await cluster.client("c")
    target = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    arguments = {"x-message-ttl": 3000} | target
    private = await client.declare_queue("private", exclusive=True, arguments=arguments)
    await private.publish(b"late")
    cluster.isolate("c")
    await asyncio.sleep(5)
    await client.close()
    await asyncio.sleep(2)
    cluster.heal()
    await cluster.until_shown("dead", via="a", within_s=15, messages=1)
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "private"))


@story()
async def test_an_exclusive_queue_out_of_reach_stays_for_a_target_that_a_policy_has_added(cluster):
    dead = await declare(cluster, "classic", "dead", max_length=1, overflow="reject-publish")
    await dead.publish(b"in the way")
    owner = await cluster.client("ac")
    private = await owner.declare_queue("private", exclusive=True)
    cluster.cut(["client"], "a")
    await cluster.until(lambda: owner.node == "c")  # It takes the queue along, which stays on a.
    await private.publish(b"late", expiration=4000)
    cluster.heal()
    cluster.isolate("c")
    target = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    await cluster.call("policy.set", via="a", name="p", pattern="private", definition=target)
    await cluster.until_shown("private", via="a", messages_dead_lettering=1)
    cluster.background(owner.close())
    await asyncio.sleep(1)
    cluster.heal()
    await asyncio.sleep(5)
    await (await dead.get()).ack()
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "private"))
    assert await bodies(dead) == b"late"


@pytest.mark.parametrize("ending", ["auto_delete", "exclusive"])
@pytest.mark.parametrize("limit", ["x-max-length", "x-delivery-limit"])
@story()
async def test_a_temporary_queue_passes_on_what_went_over_a_limit_while_its_node_was_cut_off(
    cluster, ending, limit
):
    await cluster.declare("dead", node="a")
    client = await cluster.client("c")
    arguments = {limit: 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    work = await client.declare_queue("work", node="c", arguments=arguments, **{ending: True})
    async with work.consume() as messages:
        await work.publish(b"bad")
        held = await anext(messages)
        cluster.isolate("c")
        await asyncio.sleep(3)
        await held.nack(delay=60_000)
        await asyncio.sleep(1)
    await client.close()
    await asyncio.sleep(2)
    cluster.heal()
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "work"))
    assert (await cluster.show("dead", via="a"))["messages"] == 1


@story()
async def test_an_auto_delete_queue_passes_on_what_went_over_its_limit_as_its_node_woke(cluster):
    await cluster.declare("dead", node="a")
    client = await cluster.client("c")
    target = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    arguments = {"x-delivery-limit": 0} | target
    work = await client.declare_queue("work", node="c", arguments=arguments, auto_delete=True)
    async with work.consume() as messages:
        await work.publish(b"bad")
        held = await anext(messages)
        cluster["c"].disk.latency_s = (0.5, 0.6)  # The node has caught up before the nack commits.
        cluster.pause("c")
        cluster.loop.call_later(2, cluster.resume, "c")
        await held.nack()
        cluster.background(client.close())
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "work"))
    assert (await cluster.show("dead", via="a"))["messages"] == 1


@pytest.mark.parametrize("limit", ["message-ttl", "max-length"])
@story()
async def test_an_auto_delete_queue_passes_on_what_is_over_a_limit_that_a_policy_has_added(
    cluster, limit
):
    await cluster.declare("dead", node="a")
    client = await cluster.client("c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    work = await client.declare_queue("work", node="c", arguments=arguments, auto_delete=True)
    async with work.consume(prefetch=1) as messages:
        await work.publish_many([b"held", b"waiting"])
        await anext(messages)
        cluster.isolate("c")
        await cluster.call("policy.set", via="a", name="p", pattern="work", definition={limit: 0})
        await asyncio.sleep(3)
    await asyncio.sleep(2)
    cluster.heal()
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "work"))
    assert (await cluster.show("dead", via="a"))["messages"] >= 1


@story(seeds=4)
async def test_an_exclusive_queue_passes_on_what_was_rejected_while_its_node_caught_up(cluster):
    await cluster.declare("dead", node="a")
    amqp = await cluster.amqp("c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    await amqp.call(Queue.Declare(queue="private", exclusive=True, arguments=arguments))
    await amqp.call(Basic.Consume(queue="private"))
    await amqp.publish(b"bad", routing_key="private")
    held = await amqp.receive(10)
    cluster.isolate("c")
    await cluster.call("exchange.declare", via="a", name="news")
    cluster.heal()
    await until_at_once(lambda: cluster["c"].node.metadata.lease.is_behind, every_s=0.00002)
    cluster.pause("ab")
    cluster.loop.call_later(0.1, cluster.resume, "ab")
    amqp.nack(held, requeue=False)
    amqp.abort()
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "private"))
    assert (await cluster.show("dead", via="a"))["messages"] == 1


@story(nodes=5)
async def test_a_conditional_delete_that_timed_out_takes_nothing_that_is_published_later(cluster):
    orders = await declare(cluster, "classic", "orders", node="c")
    await orders.publish(b"stale", expiration=4000)
    cluster.cut("c", "ade")
    await asyncio.sleep(5)
    with pytest.raises(Unavailable):
        await orders.delete(if_unused=True)
    await orders.publish(b"later")
    await asyncio.sleep(60)
    cluster.heal()
    await asyncio.sleep(5)
    assert await bodies(orders) == b"later"


@story(seeds=4)
async def test_an_exclusive_queue_passes_on_a_reject_that_waits_for_a_policy_to_be_matched(
    cluster, monkeypatch
):
    monkeypatch.setattr(catalog, "_SLICE", 1)  # As with tens of thousands of queues.
    for number in range(20):
        await cluster.declare(f"other-{number}", node="a")
    await cluster.declare("dead", node="a")
    amqp, node = await cluster.amqp("c"), cluster["c"].node
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    await amqp.call(Queue.Declare(queue="private", exclusive=True, arguments=arguments))
    await amqp.call(Basic.Consume(queue="private"))
    await amqp.publish(b"bad", routing_key="private")
    held = await amqp.receive(10)
    cluster.isolate("c")
    await cluster.call("policy.set", via="a", name="p", pattern="x", definition={"max-length": 1})
    cluster.heal()
    await until_at_once(lambda: node.metadata.lease.is_behind, every_s=0.00002)
    cluster.pause("ab")
    cluster.loop.call_later(0.1, cluster.resume, "ab")
    amqp.nack(held, requeue=False)
    (session,) = [each for each in node.sessions if each.channels]
    cluster["a"].disk.latency_s = (0.5, 0.6)
    await node.metadata.changed.until(lambda: not node.metadata.lease.doubt(), 5)
    session.close()  # Its connection is lost just then.
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.find_queue("/", "private"))
    assert (await cluster.show("dead", via="a"))["messages"] == 1


@story(seeds=4)
async def test_a_queue_does_not_expire_while_its_node_holds_a_get_back(cluster, monkeypatch):
    monkeypatch.setattr(catalog, "_SLICE", 1)  # As with tens of thousands of queues.
    for number in range(40):
        await cluster.declare(f"other-{number}", node="a")
    node = cluster["c"].node
    await cluster.declare("work", node="c", arguments={"x-expires": 1500})
    work = (await cluster.client("c")).queue("work")
    await work.publish_many([b"1", b"2", b"3"])
    first = await work.get()
    cluster.isolate("c")
    await cluster.call("policy.set", via="a", name="p", pattern="x", definition={"max-length": 1})
    take = node.metadata.catalog.take_changed_queues

    def take_slowly():
        cluster.loop.now += 0.05 * node.metadata.catalog.has_work_left
        return take()

    monkeypatch.setattr(node.metadata.catalog, "take_changed_queues", take_slowly)
    cluster.heal()
    await until_at_once(lambda: node.metadata.lease.is_behind, every_s=0.00002)
    cluster.pause("ab")
    cluster.loop.call_later(0.1, cluster.resume, "ab")
    cluster.background(first.ack())
    await asyncio.sleep(0.01)
    assert (await work.get()).body == b"2"
    await asyncio.sleep(0.5)
    assert (await work.get()).body == b"3"
