"""A node that restarts beside a peer that was cut off goes back on no change that it knew of."""

import asyncio

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.steps.leases import (
    declare_inbox,
    publisher_on,
)
from tests.simulator.cluster import story


async def cut_off_c(cluster):
    await asyncio.sleep(3)
    cluster.isolate("c")
    await asyncio.sleep(3)


async def leave_a_with_c(cluster):
    cluster.power_cut("ab")
    cluster.heal()
    await cluster.restart("a")


@story(seeds=2)
async def test_a_limit_that_was_lifted_drops_nothing(cluster):
    orders = await cluster.declare("orders", node="a")
    await cluster.call("policy.set", name="short", pattern="orders", definition={"max-length": 5})
    await cut_off_c(cluster)
    await cluster.call("policy.delete", via="a", name="short")
    await orders.confirm(20, via="a")
    await leave_a_with_c(cluster)
    assert len(await orders.drain(via="a")) == 20


@story(seeds=2)
async def test_a_leader_that_was_frozen_brings_back_no_limit_that_was_lifted(cluster):
    old = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    home, third = cluster.others(old)
    orders = await cluster.declare("orders", node=home)
    await cluster.call("policy.set", name="short", pattern="orders", definition={"max-length": 5})
    await asyncio.sleep(3)
    cluster.pause(old)
    cluster.cut(old, third)  # It wakes with that link still open, and so goes on leading.
    await asyncio.sleep(3)
    await cluster.call("policy.delete", via=home, name="short")
    await orders.confirm(20, via=home)
    cluster.power_cut(home + third)
    await cluster.start(home)
    await asyncio.sleep(3)
    cluster.resume(old)
    await cluster.ready(home)
    assert len(await orders.drain(via=home)) == 20


@story(seeds=2)
async def test_the_peer_routes_by_the_bindings_made_meanwhile(cluster):
    inbox = await declare_inbox(cluster, "a")
    news = await publisher_on(cluster, "c")
    await cut_off_c(cluster)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await leave_a_with_c(cluster)
    await publishing
    await cluster.until_shown("inbox", via="a", messages=1)


@story(seeds=2)
async def test_a_change_that_never_committed_keeps_no_node_waiting(cluster):
    leader = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    client = await cluster.client(leader)
    log = cluster[leader].replicas[wire.CATALOG].log
    before = log.last_index
    cluster.isolate(leader, drop=True)
    declaring = asyncio.ensure_future(client.declare_exchange("news", type="fanout"))
    await cluster.until(lambda: log.durable_index > before)
    declaring.cancel()
    await asyncio.gather(declaring, return_exceptions=True)
    cluster.kill(leader)
    cluster.heal()
    await asyncio.sleep(3)
    await cluster.restart(leader)
    shared = cluster[leader].node.metadata.catalog_state
    assert shared.trusted and shared.index < shared.logged_index


async def with_one_disc_node(cluster):
    """Returns an unbound queue on the disc node a, and its exchange through the RAM node c."""
    for name in "bc":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    await cluster.until(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.members) == 1)
    inbox = await declare_inbox(cluster, "a")
    news = await publisher_on(cluster, "c")
    return inbox, news


@story(seeds=2)
async def test_a_ram_node_that_restarts_takes_no_word_from_a_peer_that_was_cut_off(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await cut_off_c(cluster)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    cluster.power_cut("ab")
    cluster.heal()
    await cluster.start("b")
    await asyncio.sleep(4)
    await cluster.start("a")
    await publishing
    await cluster.until_shown("inbox", via="a", messages=1)


@pytest.mark.parametrize("after_s", [0, 3])
@story()
async def test_a_disc_node_that_is_cut_off_from_the_majority_reports_no_binding(cluster, after_s):
    """The RAM nodes hold the lease, and route by the bindings that they have."""
    inbox, _ = await with_one_disc_node(cluster)
    cluster.isolate("a")
    await asyncio.sleep(after_s)
    await cluster.ready("c")
    for _ in range(2):
        with pytest.raises(Unavailable):
            await inbox.bind("news", timeout=15)


@story(nodes=5)
async def test_a_ram_node_that_restarts_takes_no_word_from_a_leader_that_was_frozen(cluster):
    for name in "de":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    await cluster.until(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.members) == 3)
    old = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    discs = "abc".replace(old, "")
    orders = await cluster.declare("orders", node="d")
    await cluster.call("policy.set", name="short", pattern="orders", definition={"max-length": 5})
    await asyncio.sleep(3)
    cluster.pause(old)
    cluster.cut(old, discs)
    await asyncio.sleep(3)
    await cluster.call("policy.delete", via="d", name="short")
    await orders.confirm(20, via="d")
    cluster.power_cut(discs + "de")
    await cluster.start("d")
    await asyncio.sleep(3)
    cluster.resume(old)
    await asyncio.sleep(3)
    cluster.heal()
    await cluster.start(discs + "e")
    await cluster.ready()
    assert len(await orders.drain(via="d")) == 20


@story()
async def test_a_leader_that_has_become_a_ram_node_takes_no_word_from_a_stale_peer(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await cut_off_c(cluster)
    await inbox.bind("news")
    await cluster.call("node.set_type", via="a", name="b", type="disc")
    await cluster.call("node.set_type", via="a", name="a", type="ram")
    await asyncio.sleep(3)
    publishing = cluster.background(news.publish(b"headline"))
    cluster.power_cut("ab")
    cluster.heal()
    await cluster.start("a")
    await asyncio.sleep(4)
    await cluster.start("b")
    await publishing
    await cluster.until_shown("inbox", via="a", within_s=5, messages=1)
