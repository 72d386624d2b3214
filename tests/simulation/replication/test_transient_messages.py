"""Transient messages outlast a restart in a mirrored or quorum queue, and in one becoming so."""

import asyncio

import pytest
from pamqp.commands import Basic

from broker.replication.roster import Rule
from tests.simulation.steps.conversion import convert, whole_again
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


@pytest.mark.parametrize("new", [None, "quorum"])
@story(seeds=2)
async def test_a_master_that_restarts_alone_keeps_them(cluster, new):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1)
    await mirror(cluster, "all", sync_mode="manual")  # So that no mirror can take over.
    await cluster.until_shown("orders", members=list("abc"), synchronised=["a"])
    await orders.confirm(10, persistent=False)
    await cluster.stop("a")
    if new:
        await convert(cluster, new)
    await cluster.start("a")
    await cluster.until_shown("orders", state="running", converting=False, leader="a")
    assert len(await orders.drain()) == 11


@story(seeds=3)
async def test_a_master_that_is_back_before_it_is_missed_keeps_them(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10, persistent=False)
    cluster.power_cut("a")
    await cluster.start("a")
    await whole_again(cluster, "mirrored")
    assert await cluster.leader_of("orders") == "a"
    assert len(await orders.drain()) == 10


@story(seeds=2)
async def test_a_master_that_restarts_while_its_mirror_is_silent_keeps_them(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror(cluster, "nodes", list("ac"))
    await cluster.until_shown("orders", synchronised=list("ac"))
    await orders.confirm(10, persistent=False)
    cluster.pause("c")
    cluster.kill("a")
    await cluster.start("a")
    await cluster.until_shown("orders", via="a", state="running", leader="a")
    cluster.resume("c")
    assert len(await orders.drain()) == 10


@story(seeds=2)
async def test_a_quorum_queue_that_is_becoming_mirrored_keeps_them(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1)
    for name in "bc":
        cluster[name].disk.latency_s = (0.05, 0.05)
    led = cluster["a"].node.led_queues.led[cluster.queue_id("orders")]
    replica = cluster.replica("a", "orders")
    converting = cluster.background(convert(cluster, "mirrored", via="b"))
    await until_at_once(lambda: not led.settings.keeps_deliveries, every_s=0.0005)
    await orders.confirm(10, persistent=False)
    await until_at_once(lambda: len(replica.roster.voters) == 1, every_s=0.0005)
    await until_at_once(lambda: replica.log.durable_index >= replica.rosters[-1][0], every_s=0.0005)
    assert replica.roster.rule is Rule.MAJORITY
    cluster.kill("a")
    await cluster.start("a")
    await converting
    await whole_again(cluster, "mirrored")
    assert len(await orders.drain()) == 11


@story(seeds=2)
async def test_a_mirrored_queue_that_comes_back_as_a_quorum_queue_keeps_them(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10, persistent=False)
    cluster["a"].disk.stall()
    cluster.background(convert(cluster, "quorum", via="b"))
    catalog = cluster["b"].node.metadata.catalog
    await cluster.until(lambda: catalog.find_queue("/", "orders").conversion)
    cluster.power_cut("abc")
    cluster["a"].disk.resume()
    await cluster.start("abc")
    await whole_again(cluster, "quorum")
    assert len(await orders.drain()) == 10


@story(seeds=2)
async def test_a_repair_from_a_mirror_that_has_restarted_keeps_them(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1)
    await mirror(cluster, "nodes", list("ab"), sync_mode="manual")
    await cluster.until_shown("orders", members=list("ab"), synchronised=["a"])
    await cluster.until(lambda: cluster.replica("a", "orders").leader.awaited)
    await orders.confirm(10, persistent=False)
    cluster.kill("ab")
    await cluster.start("b")
    await cluster.until(
        lambda: cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    )
    shown = await cluster.until_shown("orders", via="b", state="running")
    assert (shown["messages"], shown["messages_lost"]) == (10, 1)


@story(seeds=2)
async def test_a_queue_keeps_them_from_the_moment_that_a_policy_mirrors_it(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1)
    cluster.kill("a")  # In a later term, it must ask the other nodes before it takes a mirror.
    await cluster.restart("a")
    await orders.confirm(5, persistent=False)
    for name in "bc":
        cluster[name].disk.latency_s = (0.2, 0.2)
    await mirror(cluster, "all", via="a")
    await orders.confirm(10, persistent=False)
    assert cluster.replica("a", "orders").roster.is_sole
    cluster.kill("a")
    await cluster.start("a")
    await whole_again(cluster, "mirrored")
    assert len(await orders.drain()) == 16


@pytest.mark.parametrize("wait_s", [0.003, 0.008, 0.015])
@story(seeds=2)
async def test_one_that_is_consumed_as_it_becomes_persistent_never_returns(cluster, wait_s):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(6, persistent=False)
    amqp = await cluster.amqp("a")
    await amqp.call(Basic.Get(queue="orders", no_ack=True))  # The first one costs a sync anyway.
    cluster["a"].disk.latency_s = (0.01, 0.01)
    for name in "bc":  # They slow the change of roster, which would sync the log.
        cluster[name].disk.latency_s = (0.2, 0.2)
    led = cluster["a"].node.led_queues.led[cluster.queue_id("orders")]
    converting = cluster.background(convert(cluster, "quorum", via="b"))
    await until_at_once(lambda: led.settings.persists_all, every_s=0.0005)
    await asyncio.sleep(wait_s)
    await amqp.call(Basic.Get(queue="orders", no_ack=True))
    cluster.kill("a")
    await cluster.start("a")
    await converting
    await whole_again(cluster, "quorum")
    assert (await cluster.show("orders"))["messages"] == 4
