"""Clusters, queues, replicas and messages are known by ids that are never used twice."""

import asyncio
from unittest.mock import patch

import pytest

from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic

EVERY_TYPE = pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])


@story()
async def test_wiped_nodes_found_no_cluster_while_a_peer_is_silent(cluster):
    cluster_id = cluster["a"].node.metadata.identity.cluster_id
    await asyncio.sleep(3)
    cluster.power_cut("abc")
    cluster.wipe("bc")
    await cluster.start("bc")
    await asyncio.sleep(60)
    for name in "bc":
        assert "waiting for a:" in cluster[name].node.backend.unready_reason()
        assert not cluster[name].node.metadata.identity.cluster_id
    await cluster.start("a")
    await cluster.call("node.remove", via="a", name="b", force=True)
    await cluster.ready()
    assert {cluster[name].node.metadata.identity.cluster_id for name in "abc"} == {cluster_id}


@story()
async def test_a_name_that_hangs_in_the_resolver_delays_no_other_link(cluster):
    orders = await cluster.declare("orders", type="quorum")
    cluster.kill("abc")
    dial = cluster.network.dial

    async def dial_or_hang(factory, name, port):
        await asyncio.sleep(30 * (name == "a"))
        return await dial(factory, name, port)

    with patch.object(cluster.network, "dial", dial_or_hang):
        async with asyncio.timeout(3):
            await cluster.restart("bc")
            await orders.confirm(1, via="b")


@story(nodes=1)
async def test_a_node_without_a_catalog_keeps_its_queues_files(cluster):
    await cluster.join("b", node_type="ram")
    orders = await cluster.declare("orders", type="classic", node="b")
    await orders.confirm(10)
    await cluster.declare("deleted", type="classic", node="b")
    directory = cluster.directory("deleted")
    cluster.kill("b")
    files = cluster.queue_files("b")
    await cluster.call("queue.delete", name="deleted")
    cluster.kill("a")
    await cluster.start("b")
    await asyncio.sleep(30)
    assert cluster.queue_files("b") == files
    await cluster.restart("a")
    await cluster.until(lambda: not any(directory in it for it in cluster.queue_files("b")))
    await cluster.settled("orders")
    assert len(await orders.drain()) == 10


@EVERY_TYPE
@story(seeds=2)
async def test_a_late_ack_does_not_settle_a_message_published_after_a_restart(cluster, kind):
    await cluster.declare("orders", type=kind, node="a")
    queue = (await cluster.client("b")).queue("orders")
    await queue.publish(b"before", persistent=False)
    before, term = await queue.get(), (await queue.show())["term"]
    cluster.power_cut("a")
    await cluster.restart("a")
    assert (await cluster.settled("orders"))["term"] > term
    await queue.publish(b"after")
    await (await cluster.until(queue.get)).nack()
    await before.ack()
    assert (await cluster.until(queue.get)).body == b"after"


@EVERY_TYPE
@story()
async def test_a_late_ack_does_not_settle_a_message_of_a_namesake_queue(cluster, kind):
    await cluster.declare("orders", type=kind, node="a")
    queue = (await cluster.client("b")).queue("orders")
    await queue.publish(b"old")
    old = await queue.get()
    await cluster.call("queue.delete", name="orders")
    await cluster.declare("orders", type=kind, node="a")
    await queue.publish(b"new")
    await (await queue.get()).nack()
    await old.ack()
    assert (await cluster.until(queue.get)).body == b"new"


@story()
async def test_a_wiped_mirror_does_not_pass_for_the_copy_that_it_was(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(100)
    cluster.kill("ab")
    cluster.wipe("b")
    await cluster.start("b")
    await asyncio.sleep(10)
    assert (await orders.publish(1, via="c")).confirmed == 0
    await cluster.start("a")
    await cluster.until_shown("orders", via="c", synchronised=list("abc"), messages_lost=0)
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 100


@story()
async def test_a_given_up_sole_voter_does_not_serve_while_its_successor_is_down(cluster):
    arguments = {"x-quorum-initial-group-size": 1}
    given_up = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await given_up.confirm(10)
    cluster.kill("a")
    await cluster.until(lambda: cluster.logged("lost the link", on="b"))
    await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    orders = Traffic(cluster, "orders")
    await orders.confirm(5, via="b")
    cluster.kill("b")
    cluster.invariants.histories.clear()  # For a moment the old copy replays a past of its own.
    await cluster.start("a")
    assert (await orders.publish(1, via="a")).confirmed == 0
    old = cluster.replica("a", "orders")
    assert old.is_given_up
    cluster.invariants.histories.clear()
    await cluster.restart("b")
    await cluster.until(lambda: old.host.closed and not cluster.queue_files("a"))
    assert len(await orders.drain(via="a")) == 5
