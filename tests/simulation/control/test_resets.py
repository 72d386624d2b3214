"""A reset costs no message, and keeps the reset node apart from its former cluster."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import pytest

from broker.client import BrokerError, PreconditionFailed
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story


async def reset(cluster, name, *, via):
    await cluster.call("node.reset", name=name, via=via)
    await cluster.until(lambda: cluster.logged("erasing all data", on=name))
    await cluster.ready(name)


@story(nodes=1)
async def test_a_node_that_is_still_reading_its_definitions_refuses(cluster):
    client = await cluster.client()
    for number in range(1500):  # More than a start replays at once.
        await client.call(
            "policy.set", name="p", pattern=f"{number:200}", definition={"expires": 1}
        )
    orders = await cluster.declare("orders")
    await orders.confirm(5)
    cluster.kill("a")
    cluster["a"].disk.latency_s = (0.1, 0.1)
    await cluster.start("a")
    metadata = cluster["a"].node.metadata
    await until_at_once(lambda: metadata.catalog.users)
    assert not metadata.catalog.queues
    with pytest.raises(PreconditionFailed, match="every queue would be lost"):
        await cluster.call("node.reset", name="a")
    assert len(await orders.drain()) == 5


@story(nodes=1)
async def test_nothing_is_confirmed_between_the_answer_and_the_erasure(cluster):
    client = await cluster.client(timeout=0.1)
    await cluster.call("node.reset", name="a")
    with pytest.raises(BrokerError):
        await (await client.declare_queue("orders")).publish(b"doomed")
    await cluster.until(lambda: cluster.logged("erasing all data"))


@story(nodes=1)
async def test_an_order_to_start_does_not_bring_the_doomed_node_back(cluster):
    client, doomed = await cluster.client(), cluster["a"].node
    await client.call("node.stop", name="a")
    await client.call("node.reset", name="a")
    with suppress(BrokerError):
        await client.call("node.start", name="a")
    await (await client.declare_queue("orders")).publish(b"kept")
    await cluster.until(lambda: cluster["a"].node is not doomed)
    assert (await cluster.show("orders"))["messages"] == 1


@pytest.mark.parametrize("is_deleted", [False, True])
@story(dormant_after_s=0.1)
async def test_it_joins_a_cluster_only_once_its_dormant_queue_is_deleted(cluster, is_deleted):
    await reset(cluster, "c", via="a")
    await cluster.declare("orders", via="c")
    await cluster.until_shown("orders", via="c", dormant=True)
    await cluster.restart("c", peers=())
    if is_deleted:
        await cluster.call("queue.delete", via="c", name="orders")
        await cluster.until(lambda: not cluster["c"].node.replicas.queue_count)
    await cluster.restart("c", join=address_of("a"))
    assert len(cluster["c"].node.metadata.membership.nodes) == (3 if is_deleted else 1)


@pytest.mark.parametrize("fault", ["kill", "power_cut"])
@pytest.mark.parametrize("after_s", [0, 0.003])
@story()
async def test_an_erasure_that_is_cut_short_brings_nothing_into_the_cluster(
    cluster, fault, after_s
):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    await reset(cluster, "c", via="a")
    client = await cluster.client("c")
    for number in range(1500):  # Its catalog has a checkpoint, far ahead of the cluster's.
        await client.call(
            "policy.set", name="p", pattern=f"{number:1000}", definition={"expires": 1}
        )
    disk, old_id = cluster["c"].disk, cluster["c"].node.id.encode()
    await cluster.stop("c")
    starting = cluster.background(cluster.start("c", peers=(), join=address_of("a")))
    await until_at_once(lambda: old_id not in disk.read("node", 0, 1 << 20), every_s=0.0001)
    await asyncio.sleep(after_s)
    getattr(cluster, fault)("c")
    await starting
    await cluster.restart("c")
    await cluster.until_shown("orders", synchronised=list("abc"))
    for via in "abc":
        assert not await cluster.call("policy.list", via=via)
    assert len(await orders.drain()) == 5


@story(nodes=1)
async def test_a_node_that_is_out_of_service_needs_no_force(cluster):
    await cluster.call("node.stop", name="a")
    assert await cluster.call("node.reset", name="a") == {"warnings": []}
    await cluster.until(lambda: cluster.logged("erasing all data"))
    await cluster.ready()


@story(nodes=2)
async def test_a_node_starts_though_its_flags_name_one_that_was_reset(cluster):
    await reset(cluster, "b", via="a")
    await cluster.restart("a")
    await asyncio.sleep(10)
    assert cluster["a"].is_up


@story(nodes=4)
async def test_a_wiped_node_waits_for_its_cluster_and_not_that_of_a_reset_peer(cluster):
    await reset(cluster, "a", via="b")
    await cluster.stop("bcd")
    cluster.wipe("d")
    await cluster.start("d")
    await cluster.until(lambda: "b:7670" in cluster["d"].node.backend.unready_reason())
    await cluster.restart("bc")
    await cluster.ready("d")
    assert len(cluster["a"].node.metadata.membership.nodes) == 1
    assert len(cluster["d"].node.metadata.membership.nodes) == 3


@story(nodes=1, seeds=2)
async def test_a_node_that_asks_to_join_during_a_reset_joins_the_new_cluster(cluster):
    await cluster.call("node.reset", name="a")
    await cluster.join("x")
    assert cluster["x"].node.id in cluster["a"].node.metadata.membership.nodes
    assert cluster["a"].node.metadata.identity.was_reset


@story(nodes=5)
async def test_a_wiped_node_waits_while_its_peers_are_in_two_clusters(cluster):
    for name in "ab":
        await reset(cluster, name, via="c")
    await cluster.restart("a", peers=(), join=address_of("b"))
    await cluster.stop("e")
    cluster.wipe("e")
    await cluster.start("e")
    await cluster.until(lambda: cluster.logged("are not all in one cluster", on="e"))
    assert len(cluster["a"].node.metadata.membership.nodes) == 2


@story()
async def test_one_reset_node_waits_for_two_others_until_it_is_told_which_to_join(cluster):
    for name in "bca":
        await reset(cluster, name, via="a")
    await cluster.stop("b")
    await cluster.start("b")
    await cluster.until(lambda: cluster.logged("are not all in one cluster", on="b"))
    await cluster.restart("b", peers=(), join=address_of("a"))
    assert cluster["b"].node.id in cluster["a"].node.metadata.membership.nodes


@story(nodes=2)
async def test_a_node_that_knows_only_of_another_does_not_take_itself_for_the_last(cluster):
    client, node = await cluster.client("b"), cluster["b"].node
    with patch.dict(node.metadata.membership.nodes) as nodes:
        del nodes[node.id]  # As while it catches up, with the changes from before it joined.
        with pytest.raises(PreconditionFailed, match="disc node"):
            await client.call("node.reset", name="a", force=True)
    await asyncio.sleep(5)
    assert not cluster.logged("erasing all data")
