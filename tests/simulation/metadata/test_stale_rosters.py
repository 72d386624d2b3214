"""A roster that has moved on unknown to a node gives it no lease, and reports no binding."""

import asyncio
from unittest.mock import patch

from broker.peers import wire
from broker.peers.links import Links
from tests.simulation.metadata.test_missed_joins import let_lead_membership
from tests.simulation.metadata.test_stale_peers import with_one_disc_node
from tests.simulation.metadata.test_stale_routes import (
    check_that_a_confirm_is_true,
    check_that_nothing_is_dropped,
)
from tests.simulation.steps.leases import (
    declare_inbox,
    is_bound,
    leave_one_disc_node,
    names_by_id,
    publisher_on,
)
from tests.simulation.steps.links import mend, sever, slow_down
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


@story(seeds=2)
async def test_a_node_that_restarts_with_a_removal_only_in_its_log_is_no_witness(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await let_lead_membership(cluster, "a")
    cluster.isolate("c")
    await asyncio.sleep(3)
    assert await cluster.call("node.remove", via="a", name="c") == {"warnings": []}
    cluster.kill("b")  # Before its checkpoint.
    await inbox.bind("news")
    sever(cluster, "a", "b")
    mend(cluster, "b", "c")
    await cluster.start("b")
    await asyncio.sleep(5)
    await check_that_nothing_is_dropped(news, inbox)


@story(nodes=4, started=False, seeds=2)
async def test_half_of_the_voters_report_no_binding_while_a_change_of_zone_is_open(cluster):
    for name in "abcd":
        await cluster.start(name, zone=name)
    await cluster.ready()
    disc, b, c, mover = names_by_id(cluster)
    await leave_one_disc_node(cluster, disc)
    await let_lead_membership(cluster, b)
    inbox = await declare_inbox(cluster, disc)
    news = await publisher_on(cluster, c)
    await cluster.stop(mover)
    for name in disc, mover:
        cluster.network.slow(name, b, delay_s=0.05)
    replicas = [cluster[it].replicas[wire.MEMBERSHIP] for it in (disc, c)]
    before = replicas[0].last_command_index
    cluster.background(cluster.start(mover, zone=disc))
    await until_at_once(lambda: all(it.last_command_index > before for it in replicas))
    cluster.cut(b + c, disc + mover, one_way=True)
    await asyncio.sleep(0.2)
    cluster.cut(b + c, disc + mover)
    await asyncio.sleep(5)
    if await is_bound(inbox):
        await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(seeds=2)
async def test_a_roster_is_not_lent_on_the_word_of_a_leader_behind_a_slow_link(cluster):
    await let_lead_membership(cluster, "a")
    inbox = await declare_inbox(cluster, "a")
    news = await publisher_on(cluster, "c")
    await slow_down(cluster, "a", "c", delay_s=12)
    sever(cluster, "c", "bde")
    cluster.cut("c", "a", one_way=True)
    await asyncio.sleep(1.5)
    for name in "de":
        await cluster.join(name)
    await cluster.until(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.voters) == 5)
    await cluster.stop("b")
    cluster["b"].disk.fail_next("read", path="membership")
    sever(cluster, "b", "ade")
    mend(cluster, "b", "c")
    await cluster.start("b")
    await asyncio.sleep(5)
    await inbox.bind("news")
    await check_that_nothing_is_dropped(news, inbox)


async def with_five_nodes(cluster):
    """Returns the names by their ids, an unbound queue on the disc node, which is the last and
    leads both groups, and its exchange through the second."""
    *_, disc = names = names_by_id(cluster)
    await leave_one_disc_node(cluster, disc)
    await let_lead_membership(cluster, disc)
    inbox = await declare_inbox(cluster, disc)
    news = await publisher_on(cluster, names[1])
    return names, inbox, news


def begin_to_remove(cluster, name, via):
    return asyncio.ensure_future(cluster.call("node.remove", via=via, name=name))


@story(nodes=5, seeds=2)
async def test_a_node_that_is_still_fetching_two_removals_makes_no_majority(cluster):
    (d, e, c, b, a), inbox, news = await with_five_nodes(cluster)
    sever(cluster, d + e, a + b)
    for delay_s in 0.3, 0.6, 0.9, 1.1:
        for name in d, e:
            cluster.network.slow(c, name, delay_s=delay_s)
        await asyncio.sleep(0.5)
    await asyncio.sleep(3)
    await asyncio.sleep(cluster.random.random())
    calls = [begin_to_remove(cluster, name, via=a) for name in (d, e)]
    replica = cluster[a].replicas[wire.MEMBERSHIP]
    await until_at_once(lambda: len(replica.roster.voters) == 3, 0.0002)
    sever(cluster, c, a + b)
    await until_at_once(lambda: len(cluster[a].node.metadata.membership.nodes) == 3)
    await inbox.bind("news")
    await check_that_nothing_is_dropped(news, inbox)
    await asyncio.gather(*calls, return_exceptions=True)


@story(nodes=5, started=False, seeds=2)
async def test_no_answer_to_a_ping_overtakes_the_news_of_a_roster(cluster):
    at_ping, pairs = {}, []

    def metadata_of(links):
        nodes = (cluster[name].node for name in cluster.running)
        return next(node.metadata for node in nodes if node.links is links)

    def on_ping(links, node, standstill, sent_at, answer=Links._on_ping):
        if is_watching:
            own = metadata_of(links).reports.of(links.node_id)
            at_ping[links.node_id, node, sent_at] = set(own.voters)
        answer(links, node, standstill, sent_at)

    def on_pong(links, node, standstill, sent_at, take=Links._on_pong):
        if is_watching and (voters := at_ping.get((node, links.node_id, sent_at))):
            pairs.append((voters, set(metadata_of(links).reports.of(node).voters)))
        take(links, node, standstill, sent_at)

    is_watching = False
    with patch.multiple(Links, _on_ping=on_ping, _on_pong=on_pong):
        await cluster.start("abcde")
        await cluster.ready()
        await let_lead_membership(cluster, "a")
        cluster.kill("e")
        for name in "bcd":  # So that the roster changes a while before the node goes.
            cluster.network.slow(name, "a", delay_s=0.15)
        is_watching = True
        await cluster.call("node.remove", via="a", name="e")
    assert {len(logged) for logged, _ in pairs} == {4, 5}
    assert all(logged == reported for logged, reported in pairs)
