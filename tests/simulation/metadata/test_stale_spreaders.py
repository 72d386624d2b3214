"""A majority counts only by the rosters that its nodes know of, and if they remember a binding."""

import asyncio

from broker.peers import wire
from tests.simulation.metadata.test_missed_joins import let_lead_membership
from tests.simulation.metadata.test_stale_peers import with_one_disc_node
from tests.simulation.metadata.test_stale_routes import check_that_nothing_is_dropped
from tests.simulation.steps.leases import (
    declare_inbox,
    is_bound,
    leave_one_disc_node,
    names_by_id,
    pair_two_of_five_in_a_zone,
    part_the_leaders,
    publisher_on,
)
from tests.simulation.steps.links import mend, sever
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


@story(nodes=5, seeds=2)
async def test_a_leader_counts_by_the_later_roster_of_a_restarted_witness(cluster):
    disc, d, e, b, c = await pair_two_of_five_in_a_zone(cluster)
    await let_lead_membership(cluster, d)
    inbox, news = await declare_inbox(cluster, disc), await publisher_on(cluster, e)
    await cluster.stop(c)
    sever(cluster, disc + b, d + e + c)
    await cluster.start(c, zone="x")
    replica = cluster[d].replicas[wire.MEMBERSHIP]
    await until_at_once(lambda: len(replica.roster.voters) == 4, 0.0002)
    await until_at_once(lambda: len(replica.roster.voters) == 3, 0.00002)
    cluster.kill(c)  # Before its checkpoint.
    sever(cluster, c, d + e)
    for name in disc, b:
        mend(cluster, c, name)
    await cluster.start(c)
    await asyncio.sleep(5)
    if await is_bound(inbox):
        await check_that_nothing_is_dropped(news, inbox)


@story(seeds=2)
async def test_a_leader_that_has_missed_a_new_voter_knows_when_it_misses_half(cluster):
    """No node fails: the links do, while one node changes its zone."""
    disc, leader, mover = names_by_id(cluster)
    await cluster.restart(disc, zone="x")
    await leave_one_disc_node(cluster, disc)
    await let_lead_membership(cluster, leader)
    inbox, news = await declare_inbox(cluster, disc), await publisher_on(cluster, leader)
    sever(cluster, disc, leader + "d")
    await cluster.join("d", via=mover, node_type="ram")
    await cluster.until(lambda: len(cluster[leader].replicas[wire.MEMBERSHIP].roster.voters) == 4)
    await cluster.stop(mover)
    for name in leader, "d":
        cluster.network.slow(mover, name, delay_s=0.05)
    await cluster.start(mover, zone="x")
    replica = cluster[leader].replicas[wire.MEMBERSHIP]
    before = replica.last_command_index
    await until_at_once(lambda: replica.last_command_index > before)
    await asyncio.sleep(0.01)
    cluster.cut(leader + "d", disc + mover, one_way=True)
    await asyncio.sleep(0.2)
    cluster.cut(leader + "d", disc + mover)
    await asyncio.sleep(5)
    if await is_bound(inbox):
        await check_that_nothing_is_dropped(news, inbox)


@story(seeds=2)
async def test_a_voter_remembers_a_binding_while_new_nodes_have_no_vote_on_the_catalog(cluster):
    b, a = await part_the_leaders(cluster)
    c, inbox = cluster.others(a + b), await declare_inbox(cluster, a)
    sever(cluster, a, "de")
    for name in "de":
        await cluster.join(name, via=b)
    await cluster.until(lambda: len(cluster[b].replicas[wire.MEMBERSHIP].roster.voters) == 5)
    news = await publisher_on(cluster, "d")
    await asyncio.sleep(5)
    sever(cluster, "de", b + c)
    cluster[c].disk.stall()
    if await is_bound(inbox):
        cluster.power_cut(c)
        cluster[c].disk.resume()
        sever(cluster, c, a + b)
        for name in "de":
            mend(cluster, c, name)
        await cluster.start(c)
        await asyncio.sleep(5)
        await check_that_nothing_is_dropped(news, inbox)


@story(seeds=2)
async def test_a_node_that_borrows_a_roster_while_it_fetches_upholds_no_removed_node(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await let_lead_membership(cluster, "a")
    cluster.isolate("c", drop=True)
    await asyncio.sleep(3)
    assert await cluster.call("node.remove", via="a", name="c") == {"warnings": []}
    cluster.kill("b")
    await inbox.bind("news")
    cluster["b"].disk.fail_next("read", path="membership")
    cluster.network.refuse("a", "b")  # So that a redial fails at once, and the next comes soon.
    cluster.network.refuse("b", "a")
    mend(cluster, "b", "c")
    cluster.network.slow("c", "b", delay_s=0.4)
    await cluster.start("b")
    metadata = cluster["b"].node.metadata
    await until_at_once(lambda: metadata.reports.of_peers)  # It begins to fetch both copies from c.
    mend(cluster, "a", "b")
    await until_at_once(lambda: metadata.known_voters(), 0.0002)
    sever(cluster, "a", "b")
    await asyncio.sleep(3)
    await check_that_nothing_is_dropped(news, inbox)


@story(nodes=5, seeds=2)
async def test_a_stalled_disk_beside_a_lost_node_delays_no_change(cluster):
    a = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    lost, stalled, *_ = cluster.others(a)
    client = await cluster.client(a)
    cluster.kill(lost)
    await asyncio.sleep(5)
    cluster[stalled].disk.stall()
    began = cluster.loop.now
    await client.declare_exchange("news", type="fanout")
    assert cluster.loop.now - began < 1
