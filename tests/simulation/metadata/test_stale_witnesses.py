"""Every majority has a node that passes a binding on, and that knows of it after a restart."""

import asyncio

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.metadata.test_stale_pairs import check_that_a_confirm_is_true
from tests.simulation.metadata.test_stale_peers import cut_off_c, with_one_disc_node
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story


async def publish_while_only_these_run(cluster, names, news):
    """They restart beside c, which lacks the binding. The others start later."""
    publishing = cluster.background(news.publish(b"headline"))
    cluster.power_cut(cluster.others("c"))
    cluster.heal()
    await cluster.start(names)
    await asyncio.sleep(4)
    await cluster.start(cluster.others(names + "c"))
    await publishing
    await cluster.until_shown("inbox", via="a", within_s=5, messages=1)


@story(seeds=2)
async def test_a_ram_node_remembers_a_repeated_binding_that_it_has_reported(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await cut_off_c(cluster)
    cluster.isolate("b")
    with pytest.raises(Unavailable):
        await inbox.bind("news", timeout=15)
    cluster.heal()
    cluster.isolate("c")
    await cluster.ready("b")
    await cluster.call("binding.add", via="b", source="news", destination="inbox")
    await publish_while_only_these_run(cluster, "b", news)


@story(seeds=2)
async def test_a_ram_node_remembers_a_binding_from_before_it_joined(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await cut_off_c(cluster)
    await inbox.bind("news")
    cluster.cut("c", "d")
    await cluster.join("d", node_type="ram")
    await cluster.call("node.remove", via="a", name="b")
    await asyncio.sleep(3)
    cluster.kill("b")
    del cluster.machines["b"]
    await publish_while_only_these_run(cluster, "d", news)


@story(seeds=3)
async def test_a_binding_waits_for_a_node_whose_relay_is_cut_off_from_the_leader(cluster):
    inbox, news = await with_one_disc_node(cluster)
    cluster.cut("a", "c")
    await asyncio.sleep(3)
    cluster.network.slow("a", "b", delay_s=0.05)
    relay = cluster["b"].node.metadata.catalog_state
    before = relay.index
    binding = asyncio.ensure_future(inbox.bind("news", timeout=15))
    await until_at_once(lambda: relay.index > before)
    cluster.cut("c", "b", one_way=True)
    await asyncio.sleep(0.03)
    cluster.network.break_links("a", "b")
    await asyncio.sleep(0.8)
    cluster.cut("b", "c", one_way=True)  # So c does not hear that b gives up their link.
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=2)
async def test_a_binding_waits_for_a_node_whose_join_the_leader_has_yet_to_hear_of(cluster):
    inbox, _ = await with_one_disc_node(cluster)
    while not cluster["b"].node.directory.leads(wire.MEMBERSHIP):
        await cluster.restart([n for n in "ac" if cluster[n].node.directory.leads(wire.MEMBERSHIP)])
        await asyncio.sleep(2)
    cluster.cut("a", "bd")
    await asyncio.sleep(3)
    cluster.network.slow("c", "a", delay_s=0.3)
    cluster.network.refuse("d", "a")
    cluster.add_machine("d", join=address_of("c"), node_type="ram")
    await cluster.start("d")
    await until_at_once(lambda: not cluster["d"].node.metadata.lease.doubt())
    assert len(cluster["a"].node.metadata.membership.nodes) == 3
    binding = cluster.background(inbox.bind("news"))
    cluster.isolate("d")
    news = (await cluster.client("d")).exchange("news")
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=3)
async def test_a_relay_that_only_looks_gone_vouches_for_nobody(cluster):
    """A firewall refuses its port, while its slow link keeps up the lease of the node behind it."""
    inbox, news = await with_one_disc_node(cluster)
    cluster.cut("a", "c")
    for tenths in range(1, 60):  # By degrees, so that the link never falls silent.
        cluster.network.slow("b", "c", delay_s=tenths / 10)
        await asyncio.sleep(0.3)
    relay = cluster["b"].node.metadata.catalog_state
    before = relay.index
    binding = asyncio.ensure_future(inbox.bind("news", timeout=15))
    await until_at_once(lambda: relay.index > before)
    await asyncio.sleep(0.2)
    cluster.network.refuse("a", "b")
    cluster.network.break_links("a", "b")
    try:
        await binding
    except Unavailable:
        return
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)
