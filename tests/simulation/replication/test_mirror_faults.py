"""Faults that strike a mirrored queue in the middle of a sync, a move or a failover."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from broker.client import Unavailable
from broker.hosting.led_queues import DELETE
from tests.simulation.steps.damage import (
    cut_a_segment_short,
    damage_the_checkpoint,
    flip_a_bit,
    remove_a_segment,
)
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story

CAREFUL = {"promote_on_failure": "when-synced", "sync_mode": "automatic"}


async def halfway_through_a_sync(cluster, nodes):
    """Master a holds a backlog, part of which has reached another node named, and none has all."""
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(300, size=50_000)
    newcomers = [name for name in nodes if name != "a"]
    for name in newcomers:
        cluster.network.slow("a", name, bytes_per_s=4_000_000)
    await mirror(cluster, "nodes", list(nodes), **CAREFUL)

    def is_halfway(shown):
        lacking = shown["syncing"].values()
        return len(lacking) == len(newcomers) and min(lacking) < 250

    await cluster.until_shown("orders", is_halfway)
    return orders


@pytest.mark.parametrize("nodes", ["ab", "bc"])
@story()
async def test_if_the_master_dies_during_a_sync_the_queue_waits_and_says_why(cluster, nodes):
    orders = await halfway_through_a_sync(cluster, nodes)
    cluster.power_cut("a")
    await asyncio.sleep(20)
    shown = await cluster.show("orders", via="b")
    assert shown["state"] == "down" and "no unsynchronised mirror" in shown["reason"]
    await cluster.start("a")
    await cluster.until_shown("orders", members=list(nodes), synchronised=list(nodes))
    assert len(await orders.drain()) == 300


@story()
async def test_a_mirror_that_dies_during_a_sync_completes_it_on_its_return(cluster):
    orders = await halfway_through_a_sync(cluster, "ab")
    async with orders.publishing(via="a", every_s=0.5):
        cluster.power_cut("b")
        await asyncio.sleep(5)
        await cluster.start("b")
        await cluster.until_shown("orders", via="a", synchronised=["a", "b"])
    cluster.power_cut("a")
    assert len(await orders.drain(via="b")) == orders.confirmed > 300


@story(seeds=3)
async def test_a_master_frozen_past_its_failover_confirms_nothing_by_itself(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    async with orders.publishing(via="a"), orders.publishing(via="b"):
        await asyncio.sleep(0.5)
        cluster.pause("a")
        heir = await cluster.leader_of("orders", via="b", other_than="a")
        await asyncio.sleep(1)
        cluster.resume("a")
        await cluster.until_shown("orders", via="a", leader=heir, synchronised=list("abc"))
    await orders.drain()


@pytest.mark.parametrize(
    "damage", [flip_a_bit, cut_a_segment_short, remove_a_segment, damage_the_checkpoint]
)
@story(segment_bytes_max=20_000)
async def test_a_damaged_mirror_is_not_promoted_and_is_rebuilt_from_its_master(cluster, damage):
    await mirror(cluster, "nodes", ["a", "b"], **CAREFUL)
    orders = await cluster.declare("orders", node="a")
    for _ in range(20):
        await orders.confirm(100, via="a", size=100)
    cluster.kill("ab")
    damage(cluster["b"].disk, cluster.queue_files("b"))
    await cluster.start("b")
    assert (await orders.publish(1, via="c")).confirmed == 0
    assert cluster.logged(cluster.directory("orders"), on="b")
    await cluster.start("a")
    await cluster.until(lambda: any("damaged" in path for path in cluster.queue_files("b")))
    await cluster.until_shown("orders", synchronised=["a", "b"])
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 2000


@story(seeds=3)
async def test_a_mirror_has_synced_what_it_acknowledged(cluster):
    await mirror(cluster, "nodes", ["a", "b"], **CAREFUL)
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(100, via="a")
    cluster.power_cut("ab")
    await cluster.start("b")
    assert len(await orders.drain(via="c")) == 100


@story(seeds=2)
@pytest.mark.parametrize("lifetime", [{"auto_delete": True}, {"arguments": {"x-expires": 3000}}])
async def test_a_master_that_was_cut_off_does_not_delete_a_queue_that_is_in_use(cluster, lifetime):
    client = await cluster.client("b")
    orders = await client.declare_queue("orders", type="mirrored", node="a", **lifetime)
    async with orders.consume():
        await cluster.settled("orders", via="b")
        cluster.isolate("a")
        await cluster.leader_of("orders", via="b", other_than="a")
        await orders.publish(b"1")
        await asyncio.sleep(20)
        cluster.heal()
        await asyncio.sleep(20)
        assert (await orders.show())["messages"] == 1


@story(seeds=2)
@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
async def test_a_declare_at_a_leader_that_stood_still_does_not_replace_a_queue_in_use(
    cluster, kind
):
    options = {"type": kind, "arguments": {"x-expires": 3000}}
    on_a, on_b = await cluster.client("a"), await cluster.client("b")
    orders = await on_b.declare_queue("orders", node="a", **options)
    await cluster.settled("orders", via="b")
    cluster.pause("a")
    cluster.isolate("a", drop=True)
    await cluster.leader_of("orders", via="b", other_than="a")
    async with orders.consume():
        await orders.publish(b"1")
        await asyncio.sleep(2)
        declaring = cluster.background(on_a.declare_queue("orders", **options))
        await asyncio.sleep(0.01)
        cluster.resume("a")
        await asyncio.sleep(0.1)
        cluster.heal()
        await declaring
        assert (await orders.show())["messages"] == 1


@story(seeds=2)
async def test_a_cancel_at_a_master_that_was_cut_off_does_not_delete_a_queue_in_use(cluster):
    client = await cluster.client("b")
    orders = await client.declare_queue("orders", type="mirrored", node="a", auto_delete=True)
    async with orders.consume(), AsyncExitStack() as on_a:
        await on_a.enter_async_context((await cluster.client("a")).queue("orders").consume())
        await cluster.settled("orders", via="b")
        cluster.cut("a", "bc")
        await cluster.leader_of("orders", via="b", other_than="a")
        await orders.publish(b"1")
        await asyncio.sleep(5)
        leaving = cluster.background(on_a.aclose())
        await asyncio.sleep(0.1)
        cluster.heal()
        await leaving
        await asyncio.sleep(20)
        assert (await orders.show())["messages"] == 1


@story(seeds=2)
async def test_a_master_that_was_cut_off_does_not_vouch_that_its_queue_is_empty(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    cluster.isolate("a")
    await orders.confirm(1, via="b")
    forwarders, if_unused, if_empty = cluster["a"].node.forwarders, False, True
    with pytest.raises(Unavailable):
        await forwarders.call_leader(DELETE(cluster.queue_id("orders"), if_unused, if_empty))
    cluster.heal()
    assert len(await orders.drain()) == 1


@story(seeds=3)
async def test_a_new_master_does_not_auto_delete_before_consumers_have_claimed(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a", auto_delete=True)
    async with (await cluster.client("c")).queue("orders").consume() as messages:
        cluster.network.slow("c", "b", delay_s=0.3)
        cluster.kill("a")
        await orders.confirm(1, via="b")
        assert orders.ledger.reader().receive(await anext(messages))
    await cluster.until(lambda: not cluster.queue_files("b"))
