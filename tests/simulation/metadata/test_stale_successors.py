"""A binding that is done outlasts later rosters, and restarts while it was being spread."""

import asyncio
from contextlib import suppress

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.metadata.test_missed_joins import let_lead_membership
from tests.simulation.metadata.test_stale_routes import check_that_nothing_is_dropped
from tests.simulation.steps.leases import (
    declare_inbox,
    is_bound,
    leave_one_disc_node,
    names_by_id,
    pair_two_of_five_in_a_zone,
    publisher_on,
)
from tests.simulation.steps.links import mend, sever, slow_down
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


def voters_on(cluster, name):
    return len(cluster[name].replicas[wire.MEMBERSHIP].roster.voters)


async def lead(cluster, group, name):
    """By a hand-over, as a leader makes when it stops or its disk stalls."""
    node = cluster[name].node
    while not node.directory.leads(group):
        for other in cluster.running:
            leader = cluster[other].replicas[group].leader
            if leader and node.id in leader.successors():
                leader.hand_over(node.id)
        await asyncio.sleep(1)


@story(nodes=5, seeds=2)
async def test_the_voters_that_remain_know_of_a_binding_that_they_are_still_fetching(cluster):
    disc, d, e, b, c = await pair_two_of_five_in_a_zone(cluster)
    await let_lead_membership(cluster, disc)
    inbox, news = await declare_inbox(cluster, disc), await publisher_on(cluster, e)
    sever(cluster, d + e, disc + b + c)
    await inbox.bind("news")
    await cluster.restart(c, zone="x")
    await asyncio.sleep(3)
    slow = c if cluster[b].node.directory.leads(wire.MEMBERSHIP) else b
    for name in d, e:
        for other in disc, b, c:  # So that a redial fails at once, and the next comes soon.
            cluster.network.refuse(name, other)
            cluster.network.refuse(other, name)
        cluster.network.slow(slow, name, delay_s=0.01)
    await asyncio.sleep(6)

    async def begin_to_fetch(name):
        mend(cluster, slow, name)
        await until_at_once(lambda: cluster[name].node.metadata.lease.is_behind, 0.0002)
        cluster.network.slow(slow, name, delay_s=0.75)

    await asyncio.gather(*map(begin_to_fetch, d + e))
    for name in d, e:
        for other in disc, b, c:
            mend(cluster, other, name)
    await until_at_once(lambda: voters_on(cluster, d) == voters_on(cluster, e) == 3)
    await asyncio.sleep(0.02)
    sever(cluster, d + e, disc + b + c)
    await asyncio.sleep(5)
    await check_that_nothing_is_dropped(news, inbox)


@story(seeds=2)
async def test_a_node_that_restarts_while_a_binding_is_spread_is_told_again(cluster):
    a = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    b, c = cluster.others(a)
    inbox = await declare_inbox(cluster, a)
    await slow_down(cluster, a, b, delay_s=3)
    cluster.network.slow(a, b, delay_s=2.8)
    await asyncio.sleep(2)
    cluster[c].disk.stall()
    copy = cluster[c].node.metadata.catalog_state
    before = copy.index
    binding = cluster.background(is_bound(inbox))
    await until_at_once(lambda: copy.index > before)
    await asyncio.sleep(0.01)
    cluster.kill(c)
    cluster[c].disk.resume()
    sever(cluster, a, c)
    await cluster.start(c)
    news = (await cluster.client(c)).exchange("news")
    await until_at_once(lambda: cluster[b].node.metadata.catalog_state.index > before, 0.0002)
    cluster.cut(b, c, one_way=True)
    if await binding:
        await check_that_nothing_is_dropped(news, inbox)


@story(nodes=4, seeds=2)
async def test_half_of_the_voters_report_no_binding_while_one_of_each_half_is_leaving(cluster):
    """The other half takes the vote of b, and can then commit a change of zone."""
    d, a, c, b = names_by_id(cluster)
    await cluster.restart(b, zone="x")
    await leave_one_disc_node(cluster, a)
    await lead(cluster, wire.MEMBERSHIP, c)
    inbox, news = await declare_inbox(cluster, a), await publisher_on(cluster, c)
    cluster.network.slow(d, c, delay_s=0.3)
    await asyncio.sleep(1)

    async def remove(name):
        with suppress(Unavailable):
            await cluster.call("node.remove", via=a, name=name)

    calls = []
    for name in b, c:
        calls.append(asyncio.ensure_future(remove(name)))
        await asyncio.sleep(0.05)
    copies = [cluster[it].node.metadata.membership for it in (a, b)]
    await until_at_once(lambda: all(len(it.staying()) == 2 for it in copies))
    cluster.cut(a + b, c + d)
    await asyncio.sleep(3)
    cluster.network.slow(d, c)
    if await is_bound(inbox):
        cluster.kill(d)
        await cluster.start(d, zone="x")
        await asyncio.sleep(10)
        await check_that_nothing_is_dropped(news, inbox)
    await asyncio.gather(*calls)
