"""Filling a new replica: what it may cost, how it stops, and what it may do meanwhile."""

import asyncio
from unittest.mock import patch

import pytest

from broker.replication.progress import APPEND_BYTES_MAX, WINDOW_BYTES
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story

MIB = 1 << 20
COUNT, SIZE = 600, 50_000
PIECE_BYTES_MAX = 3 * MIB  # A tenth of the backlog.


async def with_an_empty_mirror(cluster):
    """Master a holds a backlog, which its mirror b, on a slow disk, lacks."""
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(COUNT, size=SIZE)
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="manual")
    await cluster.until_shown("orders", members=["a", "b"], synchronised=["a"])
    cluster["b"].disk.latency_s = (0.1, 0.1)
    return orders


def lacking(cluster, name):
    return len(cluster.replica(name, "orders").backfill.missing)


@pytest.mark.parametrize("bottleneck", ["disk", "link"])
@story()
async def test_a_sync_sends_only_a_piece_ahead_of_what_the_mirror_has_stored(cluster, bottleneck):
    network, disk = cluster.network, cluster["b"].disk

    def sent_and_not_stored():
        buffered = sum(end.get_write_buffer_size() for end in network.sockets)
        return network.bytes_sent + buffered - disk.used_bytes()

    orders = await with_an_empty_mirror(cluster)
    if bottleneck == "link":
        disk.latency_s = (0.001, 0.001)
        network.slow("a", "b", bytes_per_s=8 * MIB)
    before, in_flight = sent_and_not_stored(), []
    await cluster.call("queue.sync", name="orders")
    async with orders.publishing(via="a", every_s=0.2), asyncio.timeout(60):
        while lacking(cluster, "b"):
            in_flight.append(sent_and_not_stored() - before)
            await asyncio.sleep(0.01)
    assert disk.used_bytes() > 9 * PIECE_BYTES_MAX
    assert SIZE < max(in_flight) < PIECE_BYTES_MAX
    await cluster.settled("orders")


@story()
async def test_a_cancelled_sync_ends_with_the_piece_that_is_on_its_way(cluster):
    await with_an_empty_mirror(cluster)
    await cluster.call("queue.sync", name="orders")
    await cluster.until(lambda: lacking(cluster, "b") < COUNT * 2 // 3)
    async with asyncio.timeout(1):
        await cluster.call("queue.cancel_sync", name="orders")
        at_cancel = lacking(cluster, "b")
        await cluster.until_shown("orders", syncing={})
    await asyncio.sleep(1)
    at_rest = lacking(cluster, "b")
    assert (at_cancel - at_rest) * SIZE < PIECE_BYTES_MAX
    await asyncio.sleep(20)
    assert lacking(cluster, "b") == at_rest > 0


@pytest.mark.parametrize("fault", ["kill", "power_cut"])
@story()
async def test_exactly_two_waits_for_a_master_that_died_while_filling_its_mirror(cluster, fault):
    """The spare node must not become a way to start again from nothing."""
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(300, size=SIZE)
    for name in "bc":
        cluster[name].disk.latency_s = (0.1, 0.1)
    await mirror(cluster, "exactly", 2, promote_on_failure="when-synced", sync_mode="automatic")
    await cluster.until_shown("orders", lambda q: any(0 < n < 250 for n in q["syncing"].values()))
    getattr(cluster, fault)("a")
    await asyncio.sleep(20)
    assert (await orders.publish(1, via="b")).refused == 1
    for name in "bc":
        shown = await cluster.show("orders", via=name)
        assert shown["state"] == "down" and "no unsynchronised mirror" in shown["reason"]
    await cluster.start("a")
    await cluster.until_shown("orders", lambda q: len(q["synchronised"]) == 2, leader="a")
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 300


@story(seeds=2)
async def test_a_wiped_node_refills_as_a_learner_until_the_last_window_is_on_its_way(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(COUNT, size=SIZE)
    cluster.kill("b")
    cluster.wipe("b")
    cluster.network.slow("a", "b", bytes_per_s=8 * MIB)
    await cluster.start("b")
    leader, disk = cluster.replica("a", "orders"), cluster["b"].disk
    backlog_bytes = sum(map(len, orders.ledger.lines))
    stored_as_learner = []
    async with asyncio.timeout(60):
        while (newcomer := cluster["b"].node.id) not in leader.roster.voters:
            if newcomer in leader.roster.members:
                stored_as_learner.append(disk.used_bytes())
            await asyncio.sleep(0.01)
    assert min(stored_as_learner) < MIB
    assert max(stored_as_learner) > backlog_bytes - WINDOW_BYTES - 2 * APPEND_BYTES_MAX > 15 * MIB
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == COUNT


@pytest.mark.parametrize("size", [1000, MIB])
@story()
async def test_a_queue_moves_over_a_slow_link_and_sends_each_body_once(cluster, size):
    orders, count = await cluster.declare("orders", type="classic", node="c"), 6 * MIB // size
    await orders.confirm(count, size=size)
    for name in "ab":
        cluster.network.slow("c", name, bytes_per_s=100_000)
    before = cluster.network.bytes_sent
    await mirror(cluster, "nodes", ["a"])
    await cluster.until(
        lambda: cluster.queue_id("orders") not in cluster["c"].replicas, within_s=90
    )
    assert cluster.network.bytes_sent - before < 7 * MIB
    assert len(await orders.drain(via="a")) == count


@story()
async def test_a_fetch_that_its_source_never_saw_is_made_again(cluster):
    await with_an_empty_mirror(cluster)
    with patch.object(cluster.replica("a", "orders").backfill, "on_fetch") as ignored:
        await cluster.call("queue.sync", name="orders")
        await cluster.until(lambda: ignored.call_count > 1)
    await cluster.settled("orders")


@story()
async def test_a_sync_ends_even_if_each_piece_takes_seconds_to_arrive(cluster):
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20, via="a", size=100_000)
    for name in "ab":
        cluster.network.slow(name, "c", bytes_per_s=500_000)
    await mirror(cluster, "all", sync_mode="automatic")
    await cluster.until_shown("orders", via="a", synchronised=list("abc"))
