"""A node that has missed a join must not hold the lease by a majority of the former nodes."""

import asyncio
import errno
from itertools import product

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.metadata.test_stale_peers import with_one_disc_node
from tests.simulation.metadata.test_stale_routes import check_that_a_confirm_is_true
from tests.simulation.steps.leases import (
    is_bound,
)
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story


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


async def bind_as_a_join_is_cut_off(cluster, election_delay_s, is_fenced):
    inbox, news = await with_one_disc_node(cluster)
    await let_lead_membership(cluster, "a")
    for name, other in "bc", "cb":
        cluster.network.slow("a", name, delay_s=0.05)
        cluster.network.slow(name, other, delay_s=election_delay_s)  # So their election takes long.
    joining = cluster.background(cluster.join("d"))
    await until_at_once(lambda: len(cluster["a"].node.metadata.membership.nodes) == 4)
    cluster.cut("ad", "bc")
    for name in "bc":
        cluster.network.break_links("a", name)
    if is_fenced:
        await until_at_once(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.voters) == 2)
        fence_membership(cluster, "a")
    try:
        await cluster.call("binding.add", via="a", source="news", destination="inbox")
    except Unavailable:
        cluster.heal()
        await cluster.until(lambda: len(cluster["a"].node.links.peers) == 3)
        await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)
    await joining


@story(seeds=4)
async def test_a_binding_waits_for_a_former_majority_that_has_only_logged_a_join(cluster):
    await bind_as_a_join_is_cut_off(cluster, election_delay_s=0.3, is_fenced=False)


@story(seeds=3)
async def test_a_binding_waits_for_that_majority_though_the_leaders_roster_is_fenced(cluster):
    await bind_as_a_join_is_cut_off(cluster, election_delay_s=0.4, is_fenced=True)


def membership_leader(cluster):
    return next(n for n in cluster.names if cluster[n].node.directory.leads(wire.MEMBERSHIP))


def fence_membership(cluster, name):
    replicas = cluster[name].node.replicas
    replicas.fence(replicas.hosted[wire.MEMBERSHIP], OSError(errno.EIO, "a bad disk"))


async def let_lead_membership(cluster, name):
    while (leader := membership_leader(cluster)) != name:
        cluster.isolate(leader)
        await asyncio.sleep(3)
        cluster.heal()
        await asyncio.sleep(5)


async def bind_once_possible(cluster, inbox):
    if not await is_bound(inbox):
        cluster.heal()
        await cluster.ready()
        await inbox.bind("news")


@pytest.mark.parametrize("removed", ["", "de"], ids=["at once", "after their removal"])
@story(seeds=3)
async def test_two_new_nodes_without_a_vote_make_no_majority(cluster, removed):
    inbox, news = await with_one_disc_node(cluster)
    await let_lead_membership(cluster, "c")
    for name in "ab":
        cluster.network.slow(name, "c", delay_s=0.1)
    replicas = [cluster[name].replicas[wire.MEMBERSHIP] for name in "ab"]
    last_join = replicas[0].log.last_index + 4  # Each follows an empty change.
    for name in "de":
        cluster.add_machine(name, join=address_of("c"), node_type="ram")
        cluster.background(cluster.start(name))
    await until_at_once(lambda: all(it.log.last_index >= last_join for it in replicas))
    cluster.cut("cde", "ab", one_way=True)
    await until_at_once(lambda: len(cluster["c"].node.metadata.membership.nodes) == 5)
    cluster.cut("ab", "cde")
    assert len(cluster["a"].node.metadata.membership.nodes) == 3
    for name in removed:
        await asyncio.sleep(5)
        await cluster.call("node.remove", via="a", name=name)
    await bind_once_possible(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


async def change_a_zone_unknown_to_e_and_f(cluster):
    """Of a to d, one votes. Once another has a zone of its own, three do. Returns an unbound queue
    on e, its exchange, membership's leader, and the node that the exchange is used through."""
    for name, zone in zip("abcdef", "xxxxyz", strict=True):
        await cluster.start(name, zone=zone)
    await cluster.ready()
    membership = cluster["e"].node.metadata.membership
    for name in "abcdf":
        await cluster.call("node.set_type", via="e", name=name, type="ram")
    first, second, _, mover = sorted("abcd", key=membership.find)
    await asyncio.sleep(3)
    await let_lead_membership(cluster, first)
    client = await cluster.client("e")
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node="e")
    news = (await cluster.client(second)).exchange("news")
    await news.publish(b"before the binding")
    await cluster.stop(mover)
    for name, other in "ef", "fe":
        cluster.network.slow(name, first, delay_s=0.1)
        cluster.network.slow(name, other, delay_s=0.3)  # So their election takes long.
    cluster.cut(mover, "ef")
    replica = cluster["e"].replicas[wire.MEMBERSHIP]
    before = replica.last_command_index
    cluster.background(cluster.start(mover, zone="w"))
    await until_at_once(lambda: replica.last_command_index > before)
    cluster.cut("abcd", "ef", one_way=True)
    await asyncio.sleep(0.2)
    return inbox, news, first, second


@story(nodes=6, started=False, seeds=3)
async def test_a_change_of_zone_makes_no_majority_until_the_votes_have_moved(cluster):
    inbox, news, _, _ = await change_a_zone_unknown_to_e_and_f(cluster)
    cluster.cut("ef", "abcd")
    for name, other in product("abcd", "ef"):
        cluster.network.break_links(name, other)
    await bind_once_possible(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(nodes=6, started=False, seeds=3)
async def test_a_node_without_a_replica_takes_no_word_from_a_leader_that_has_resigned(cluster):
    inbox, news, leader, fenced = await change_a_zone_unknown_to_e_and_f(cluster)
    fence_membership(cluster, fenced)
    cluster.network.slow(leader, fenced, delay_s=0.7)
    cluster.network.slow("e", "f", delay_s=0.45)
    cluster.network.slow("f", "e", delay_s=0)
    for name, other in product("ef", "abcd"):
        cluster.network.refuse(name, other)  # So the leader is the last to notice.
    await bind_once_possible(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(seeds=2)
async def test_a_new_node_serves_though_it_cannot_reach_the_leader(cluster):
    leader = membership_leader(cluster)
    cluster.cut("d", leader)
    await cluster.join("d", via=cluster.others(leader)[0])
    assert wire.MEMBERSHIP not in cluster["d"].replicas


@story(seeds=2)
async def test_a_node_that_cannot_reach_the_leader_serves_after_others_come_and_go(cluster):
    await let_lead_membership(cluster, "a")
    cluster.cut("a", "c")
    for name in "de":
        await cluster.join(name, via="b")
    await cluster.call("node.remove", via="d", name="b")
    await cluster.until(lambda: not cluster["b"].is_up)
    await cluster.ready("c")
