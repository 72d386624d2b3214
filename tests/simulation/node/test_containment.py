"""A fault or a leak in one queue stays there."""

import asyncio
import gc

import pytest

from broker.cluster.hosted import HostedReplica
from broker.node.channels.subscription import QueueSubscription
from broker.node.forwarding.forwarder import Forwarder
from broker.node.leading.led_queue import LedQueue
from tests.simulator.cluster import story


def explode(*_):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@pytest.mark.parametrize("where", ["applying", "dispatching"])
@story()
async def test_an_unexpected_exception_fences_one_replica(cluster, kind, where):
    cluster.expect_traceback("ZeroDivisionError")
    orders = await cluster.declare("orders", type=kind, node="a")
    other = await cluster.declare("other", type=kind, node="a")
    if where == "applying":
        cluster.replica("a", "orders").machine.apply = explode
    else:
        led = cluster["a"].node.leaders.led[cluster.queue_id("orders")]
        led.queue.backlog.dispatcher.dispatch = explode
    await orders.confirm(10, via="a")
    await other.confirm(10, via="a")
    assert cluster.logged("fenced this node's replica of queue 'orders'", on="a")
    assert await cluster.leader_of("other") == "a" != await cluster.leader_of("orders")
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 10


@story()
async def test_queue_churn_leaves_nothing_behind(cluster):
    def footprint():
        gc.collect()
        kinds = HostedReplica, LedQueue, Forwarder, QueueSubscription
        nodes = [cluster[name].node for name in "abc"]
        return {
            "objects": sum(type(each) in kinds for each in gc.get_objects()),
            "files": [cluster.queue_files(name) for name in "abc"],
            "records": [len(node.cluster.membership.mirrors) for node in nodes],
            "leaders": [len(node.cluster.directory._claims) for node in nodes],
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
