"""A queue forgets a silent producer, so every resend must end before it does."""

import asyncio

from broker.forwarding import chain
from broker.forwarding.forwarder import WATCH_S
from broker.protocol.message import CLIENT_RESEND_S_MAX, NODE_RESEND_S_MAX, PRODUCER_IDLE_S
from broker.queues.leader import intake
from tests.simulator.cluster import story

IDLE_S = 10


def test_the_last_resend_comes_before_its_producer_is_forgotten():
    assert CLIENT_RESEND_S_MAX + NODE_RESEND_S_MAX + WATCH_S < PRODUCER_IDLE_S


@story(nodes=1)
async def test_the_sweep_forgets_an_idle_producer_and_spares_an_active_one(cluster, monkeypatch):
    monkeypatch.setattr(intake, "PRODUCER_IDLE_S", IDLE_S)
    orders = await cluster.declare("orders", type="quorum")
    producers = cluster.replica("a", "orders").machine.producers

    async def keep_active(seconds):
        for _ in range(seconds):
            await asyncio.sleep(1)
            await orders.confirm(1)

    await orders.confirm(1)
    ((active, record),) = producers.by_id.items()
    await keep_active(IDLE_S - 2)  # The idle one's last word comes just before a sweep.
    idle = await cluster.client()
    await orders.confirm(1, client=idle)
    await keep_active(IDLE_S - 1)
    assert len(producers.by_id) == 2
    await keep_active(IDLE_S + 2)
    assert list(producers.by_id) == [active]
    assert producers.by_id[active] is record
    await orders.confirm(1, client=idle)
    await orders.drain()


@story(publish_timeout_s=60)
async def test_a_node_stops_resending_an_old_batch_and_calls_it_unknown(cluster, monkeypatch):
    monkeypatch.setattr(chain, "NODE_RESEND_S_MAX", 5)
    orders = await cluster.declare("orders", type="classic", node="a")
    await orders.confirm(1, via="b")
    log = cluster.replica("a", "orders").log
    cluster["a"].disk.stall()
    publishing, before = cluster.background(orders.publish(1, via="b")), log.last_index

    async def break_the_link_twice():
        for _ in range(2):
            await asyncio.sleep(1)
            cluster.network.break_links("a", "b")
        await asyncio.sleep(2)

    await break_the_link_twice()
    assert log.last_index >= before + 3  # Each copy is logged.
    assert not publishing.done()
    async with asyncio.timeout(2):
        assert (await publishing).unknown == 1
    given_up_at = log.last_index
    await break_the_link_twice()
    assert log.last_index == given_up_at
    cluster["a"].disk.resume()
    assert len(await orders.drain()) == 2


@story(seeds=2)
async def test_a_node_that_was_long_frozen_does_not_send_what_it_finds_unread(cluster, monkeypatch):
    monkeypatch.setattr(intake, "PRODUCER_IDLE_S", 3 * IDLE_S)
    orders = await cluster.declare("orders", type="quorum", node="b")
    client = await cluster.client()
    (frozen,) = (name for name in cluster.names if list(cluster[name].node.sessions))
    cluster.pause(frozen)
    publishing = cluster.background(orders.confirm(5, client=client))
    await asyncio.sleep(0.1)
    cluster.cut(["client"], frozen, drop=True)  # So it never hears that the client has left.
    await publishing
    producers = cluster.replica(cluster.others(frozen)[0], "orders").machine.producers
    await cluster.until(lambda: producers.by_id)
    await cluster.until(lambda: not producers.by_id, within_s=10 * IDLE_S)
    cluster.resume(frozen)
    await asyncio.sleep(5)
    assert len(await orders.drain(via=cluster.others(frozen))) == 5


@story()
async def test_a_node_that_was_suspended_does_not_send_an_old_batch_again(cluster):
    orders = await cluster.declare("orders", type="classic", node="a")
    await orders.confirm(1, via="b")
    log = cluster.replica("a", "orders").log
    cluster.cut("a", "b", one_way=True, drop=True)
    publishing = cluster.background(orders.publish(1, via="b"))
    await asyncio.sleep(3)
    cluster.jump_clock("b", PRODUCER_IDLE_S)  # All that a suspended process sees of it.
    before = log.last_index
    cluster.heal()
    assert (await publishing).unknown == 1
    assert log.last_index == before
    await orders.confirm(1, via="b")
    assert len(await orders.drain()) == 3
