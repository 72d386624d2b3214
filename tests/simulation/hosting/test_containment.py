"""A fault or a leak in one queue stays there."""

import asyncio
import gc

import pytest

from broker.client import BrokerError, Unavailable
from broker.forwarding.forwarder import Forwarder
from broker.hosting.hosted import HostedReplica
from broker.hosting.led_queue import LedQueue
from broker.peers import wire
from broker.queues.leader.dispatcher import Dispatcher
from broker.sessions.subscription import QueueSubscription
from tests.simulator.cluster import story
from tests.simulator.upheavals import every_type


def explode(*_):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_a_replica_that_cannot_apply_an_entry_is_fenced(cluster, kind):
    cluster.expect_traceback("ZeroDivisionError")
    orders = await cluster.declare("orders", type=kind, node="a")
    other = await cluster.declare("other", type=kind, node="a")
    cluster.replica("a", "orders").machine.apply = explode
    await orders.confirm(10, via="a")
    await other.confirm(10, via="a")
    assert cluster.logged("fenced this node's replica of queue 'orders'", on="a")
    assert await cluster.leader_of("other") == "a" != await cluster.leader_of("orders")
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 10


@every_type
@story()
async def test_a_fault_that_meets_every_leader_fences_nothing(cluster, kind, monkeypatch):
    cluster.expect_traceback("ZeroDivisionError")
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10)
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "dispatch", explode)
        confirming = cluster.background(orders.confirm(1))
        await asyncio.sleep(10)
    assert 3 <= len(cluster.logged("giving up the lead")) <= 30
    await confirming
    assert len(await orders.drain()) == 11
    assert not cluster.logged("fenced")


@story()
async def test_a_message_that_the_leader_cannot_parse_costs_only_its_term(cluster):
    cluster.expect_traceback("KeyError")
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    sender, queue_id = cluster["b"], cluster.queue_id("orders")
    lead, unknown_kind = sender.node.directory.lead(queue_id), 99
    message = wire.TO_LEADER(queue_id, lead.reign, (unknown_kind,))
    sender.host.call(sender.node.links.send, lead.node, message)
    await cluster.until(lambda: cluster.logged("giving up the lead", on="a"))
    await orders.confirm(5)
    assert len(await orders.drain()) == 10
    assert not cluster.logged("lost the link")


@pytest.mark.parametrize("via", ["a", "b"])
@story()
async def test_a_call_that_raises_is_answered_at_once(cluster, via, monkeypatch):
    cluster.expect_traceback("ZeroDivisionError")
    await cluster.declare("orders", node="a")
    monkeypatch.setattr("broker.queues.jobs.browsing.claimed_backlog", explode)
    began = cluster.loop.now
    with pytest.raises(BrokerError, match="peek failed with ZeroDivisionError"):
        await cluster.call("queue.peek", via=via, name="orders")
    assert cluster.loop.now - began < 1


@story()
async def test_queue_churn_leaves_nothing_behind(cluster):
    def footprint():
        gc.collect()
        kinds = HostedReplica, LedQueue, Forwarder, QueueSubscription
        nodes = [cluster[name].node for name in "abc"]
        return {
            "objects": sum(type(each) in kinds for each in gc.get_objects()),
            "files": [cluster.queue_files(name) for name in "abc"],
            "records": [len(node.metadata.membership.mirrors) for node in nodes],
            "leaders": [len(node.directory._announcements) for node in nodes],
            "tasks": [list(cluster.loop.tasks.values()).count(cluster[n].host) for n in "abc"],
        }

    async def churn(worker):
        async with await cluster.client("abc"[worker % 3]) as client:
            for number, kind in enumerate(["quorum", "classic", "mirrored"] * 2):
                queue = await client.declare_queue(f"churn-{worker}-{number}", type=kind)
                await queue.publish(b"brief")
                async with queue.consume() as messages:
                    await (await anext(messages)).ack()
                await queue.delete()

    await asyncio.sleep(5)
    before = footprint()
    cluster["c"].disk.latency_s = (0.01, 0.1)
    await asyncio.gather(*map(churn, range(10)))
    await asyncio.sleep(30)
    assert footprint() == before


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


@story()
async def test_a_listing_survives_a_queue_that_is_deleted_while_it_waits(cluster):
    await cluster.declare("brief", type="mirrored", node="a")
    await cluster.declare("orders", type="classic", node="c")
    lister = await cluster.client("b")
    cluster.network.slow("b", "a", delay_s=0.3)
    listing = cluster.background(lister.call("queue.list"))
    await cluster.call("queue.delete", via="c", name="brief")
    assert {it["name"]: it["state"] for it in await listing}["orders"] == "running"
