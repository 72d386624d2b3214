"""Background work that raises is started again, or the node stops with the cause."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import patch

from broker.control.reconciler import Reconciler
from broker.forwarding.chain import Chain
from broker.hosting.replicas import Replicas
from broker.metadata.lease import CatalogLease
from tests.simulation.steps.messages import ignore_the_alarm
from tests.simulator.cluster import story


@asynccontextmanager
async def a_bug_in(cluster, owner, name):
    """The bug lasts until something has run into it."""
    cluster.expect_traceback("ZeroDivisionError")
    with patch.object(owner, name, side_effect=ZeroDivisionError("a bug")) as faulty:
        yield
        await cluster.until(lambda: faulty.called)


@story(nodes=1)
async def test_the_alarms_are_watched_again(cluster):
    disk, client = cluster["a"].disk, await cluster.client()
    async with a_bug_in(cluster, disk, "free_bytes"):
        pass
    disk.capacity = disk.used_bytes() + 1_000_000
    assert "disk" in await cluster.until(lambda: client.blocked)


@story()
async def test_the_links_are_watched_again(cluster):
    async with a_bug_in(cluster, cluster["a"].node.links, "dial_missing"):
        pass
    await asyncio.sleep(10)
    cluster.pause("bc")
    await cluster.until(lambda: not cluster["a"].node.links.peers)


@story()
async def test_a_change_of_members_is_taken_up_again(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    async with a_bug_in(cluster, Reconciler, "_adjust_voters"):
        removal = cluster.background(cluster.call("queue.remove_member", name="orders", node="c"))
    await removal
    await cluster.until_shown("orders", members=["a", "b"])


@story(nodes=1)
async def test_a_publish_still_times_out(cluster):
    orders = await cluster.declare("orders")
    cluster["a"].disk.stall()
    async with a_bug_in(cluster, Chain, "count_overdue"):
        publishing = cluster.background(orders.publish(1))
    async with asyncio.timeout(30):
        assert (await publishing).confirmed == 0


@story(nodes=1)
async def test_held_publishes_are_still_released(cluster):
    orders, disk = await cluster.declare("orders"), cluster["a"].disk
    client = await orders.client("a")
    disk.capacity = disk.used_bytes() + 1_000_000
    await ignore_the_alarm(cluster, client)
    publishing = cluster.background(client.queue("orders").publish(b"held"))
    await asyncio.sleep(1)
    async with a_bug_in(cluster, CatalogLease, "unready_reason"):
        pass
    disk.capacity = 1 << 40
    async with asyncio.timeout(30):
        await publishing
    await cluster.until_shown("orders", messages=1)


@story(nodes=1)
async def test_a_node_that_cannot_start_stops_with_the_cause(cluster):
    await cluster.stop("a")
    async with a_bug_in(cluster, Replicas, "scan"):
        await cluster.start("a")
    assert "cannot start: ZeroDivisionError" in await cluster.until(
        lambda: cluster["a"].exit_reason
    )


@story(nodes=1)
async def test_a_node_that_cannot_open_its_queues_stops_with_the_cause(cluster):
    client = await cluster.client(timeout=5)
    async with a_bug_in(cluster, Replicas, "host"):
        declaring = asyncio.gather(client.declare_queue("orders"), return_exceptions=True)
    assert "cannot open the queues" in await cluster.until(lambda: cluster["a"].exit_reason)
    await declaring
