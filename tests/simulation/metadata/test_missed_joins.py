"""A node that has missed a join must not hold the lease by a majority of the former nodes."""

import asyncio

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.metadata.test_stale_pairs import until_at_once
from tests.simulation.metadata.test_stale_peers import with_one_disc_node
from tests.simulation.metadata.test_stale_routes import check_that_a_confirm_is_true
from tests.simulator.cluster import story


@story(seeds=3)
async def test_a_node_that_has_missed_two_joins_takes_no_pair_for_a_majority(cluster):
    client = await cluster.client("a")
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node="a")
    news = (await cluster.client("c")).exchange("news")
    await news.publish(b"before the binding")
    # Each join begins with an empty change of the catalog, and c hears of those alone.
    for name in "ab":
        cluster.network.slow("c", name, delay_s=0.1)
    catalog = cluster["c"].node.metadata.catalog_state
    before = catalog.index
    joining = asyncio.gather(cluster.join("d"), cluster.join("e"))
    await until_at_once(lambda: catalog.index >= before + 2)
    cluster.cut("c", "abde")
    await joining
    await asyncio.sleep(5)
    cluster.cut("b", "ade")
    await asyncio.sleep(3)
    await inbox.bind("news")
    assert len(cluster["c"].node.metadata.membership.nodes) == 3
    publishing = cluster.background(news.publish(b"headline"))
    cluster.heal()
    cluster.cut("bc", "ade")
    cluster.network.slow("b", "c", delay_s=0.06)
    await asyncio.sleep(3)
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=4)
async def test_a_binding_waits_for_a_former_majority_that_has_only_logged_a_join(cluster):
    inbox, news = await with_one_disc_node(cluster)
    while (leader := membership_leader(cluster)) != "a":
        cluster.isolate(leader)
        await asyncio.sleep(3)
        cluster.heal()
        await asyncio.sleep(5)
    for name, other in "bc", "cb":
        cluster.network.slow("a", name, delay_s=0.05)
        cluster.network.slow(name, other, delay_s=0.3)  # So their election takes long.
    joining = cluster.background(cluster.join("d"))
    await until_at_once(lambda: len(cluster["a"].node.metadata.membership.nodes) == 4)
    cluster.cut("ad", "bc")
    for name in "bc":
        cluster.network.break_links("a", name)
    try:
        await cluster.call("binding.add", via="a", source="news", destination="inbox")
    except Unavailable:
        cluster.heal()
        await cluster.until(lambda: len(cluster["a"].node.links.peers) == 3)
        await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)
    await joining


def membership_leader(cluster):
    return next(n for n in cluster.names if cluster[n].node.directory.leads(wire.MEMBERSHIP))
