"""A silent node may only be paused, so nothing that cannot be undone is done until it is gone."""

import asyncio

import pytest
from pamqp.commands import Basic, Queue

from broker.client import QueueDown, ResourceLocked, Unavailable
from broker.peers import wire
from broker.peers.absences import GONE_AFTER_S
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story
from tests.simulator.upheavals import TO_DEAD

PAUSES = pytest.mark.parametrize("pause_s", [2, 7, 50])
TEMPORARY = pytest.mark.parametrize("lifetime", [{"durable": False}, {"exclusive": True}])


def exists(cluster, name, on):
    return cluster[on].node.metadata.catalog.find_queue("/", name) is not None


def judge_of(cluster):
    return next(name for name in "abc" if cluster[name].node.directory.leads(wire.CATALOG))


async def pause_for(cluster, names, seconds):
    cluster.pause(names)
    await asyncio.sleep(seconds)
    cluster.resume(names)
    await asyncio.sleep(5)


async def holding_a_message(cluster, home, **lifetime):
    client = await cluster.amqp(home)
    await client.call(Queue.Declare(queue="scratch", **lifetime))
    assert await client.publish(b"kept", routing_key="scratch") == "ack"
    return client


@PAUSES
@pytest.mark.parametrize("paused", ["a", "b", "ab"])
@story()
async def test_a_consumer_and_its_auto_delete_queue_outlast_a_pause(cluster, paused, pause_s):
    await cluster.declare("chat", node="a", auto_delete=True)
    client = await cluster.amqp("b")
    await client.call(Basic.Consume(queue="chat"))
    await pause_for(cluster, paused, pause_s)
    assert await client.publish(b"after", routing_key="chat") == "ack"
    assert (await client.receive()).body == b"after"
    assert not client.cancelled


@story()
async def test_a_publish_waits_out_a_pause_of_its_queues_node(cluster):
    orders = await cluster.declare("orders", node="a")
    pausing = cluster.background(pause_for(cluster, "a", 7))
    await asyncio.sleep(3)
    await orders.confirm(5, via="b")
    await pausing
    assert len(await orders.drain()) == 5


@story()
async def test_consumers_are_cancelled_after_a_minute_of_silence(cluster):
    await cluster.declare("orders", node="a")
    client = await cluster.amqp("b")
    await client.call(Basic.Consume(queue="orders"))
    cluster.power_cut("a")
    await cluster.until(lambda: client.cancelled, within_s=GONE_AFTER_S + 3)


@PAUSES
@TEMPORARY
@pytest.mark.parametrize("paused", ["home", "judge", "others"])
@story()
async def test_a_temporary_queue_outlasts_a_pause(cluster, paused, lifetime, pause_s):
    judge = judge_of(cluster)
    home = cluster.others(judge)[0]
    client = await holding_a_message(cluster, home, **lifetime)
    names = {"home": home, "judge": judge, "others": cluster.others(home)}[paused]
    await pause_for(cluster, names, pause_s)
    assert (await client.call(Basic.Get(queue="scratch"))).body == b"kept"


@TEMPORARY
@story()
async def test_a_node_that_wakes_holds_its_long_pause_against_nobody(cluster, lifetime):
    judge = judge_of(cluster)
    client = await holding_a_message(cluster, cluster.others(judge)[0], **lifetime)
    await pause_for(cluster, judge, 2 * GONE_AFTER_S)
    assert (await client.call(Basic.Get(queue="scratch"))).body == b"kept"


@TEMPORARY
@story()
async def test_a_declare_does_not_replace_a_queue_whose_node_is_paused(cluster, lifetime):
    client = await holding_a_message(cluster, "a", **lifetime)
    cluster.pause("a")
    await asyncio.sleep(3)
    with pytest.raises((ResourceLocked, Unavailable)) as refusal:
        await cluster.call("queue.declare", via="b", name="scratch", **lifetime)
    assert not isinstance(refusal.value, QueueDown)
    cluster.resume("a")
    await asyncio.sleep(5)
    assert (await client.call(Basic.Get(queue="scratch"))).body == b"kept"


@TEMPORARY
@story()
async def test_a_temporary_queue_goes_after_a_minute_of_silence(cluster, lifetime):
    await holding_a_message(cluster, "a", **lifetime)
    cluster.power_cut("a")
    await cluster.until(lambda: not exists(cluster, "scratch", "b"), within_s=GONE_AFTER_S + 4)


@TEMPORARY
@story()
async def test_a_long_cut_from_the_judge_and_a_short_pause_make_no_death(cluster, lifetime):
    judge = judge_of(cluster)
    home = cluster.others(judge)[0]
    client = await holding_a_message(cluster, home, **lifetime)
    cluster.cut(judge, home)
    await asyncio.sleep(GONE_AFTER_S + 5)
    await pause_for(cluster, home, 7)
    cluster.heal()
    await asyncio.sleep(5)
    assert (await client.call(Basic.Get(queue="scratch"))).body == b"kept"


@story(nodes=5)
async def test_an_exclusive_queue_whose_owners_node_died_waits_for_its_dead_letters(cluster):
    await cluster.declare("dead", node="c")
    await cluster.stop("b")
    owner = await cluster.client("ab")
    arguments = {f"x-{key.replace('_', '-')}": value for key, value in TO_DEAD.items()}
    work = await owner.declare_queue("work", exclusive=True, arguments=arguments)
    await cluster.restart("b")
    cluster.cut("a", ["client"])  # The owner moves to b, and its queue stays on a.
    await work.publish(b"1")
    cluster.kill("c")
    await (await work.get()).nack(requeue=False)
    assert (await work.show())["node"] == "a"
    cluster.kill("b")
    await asyncio.sleep(10)
    assert exists(cluster, "work", "d")
    await cluster.start("c")
    await cluster.until(lambda: not exists(cluster, "work", "d"))
    await cluster.until_shown("dead", via="d", messages=1)


@story()
async def test_a_non_durable_queue_that_no_mirror_may_lead_goes_with_its_master(cluster):
    await holding_a_message(cluster, "a", durable=False)
    await mirror(cluster, "all", sync_mode="manual")
    await cluster.until_shown("scratch", members=list("abc"), synchronised=["a"])
    cluster.kill("a")
    await cluster.until(lambda: not exists(cluster, "scratch", "b"), within_s=3)
