"""One of two disc nodes routes alone, since the catalog needs it. Not if it may lack a change."""

import asyncio
import errno
from contextlib import suppress

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


async def prepare(cluster):
    """The catalog's leader, its follower, an unbound queue, and the follower's exchange."""
    leader = next(n for n in "ab" if cluster[n].node.directory.leads(wire.CATALOG))
    late = cluster.others(leader)
    client = await cluster.client(leader)
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node=leader)
    news = (await cluster.client(late)).exchange("news")
    await news.publish(b"before the binding")
    return leader, late, inbox, news


async def check_that_a_confirm_is_true(cluster, publishing, inbox):
    await asyncio.sleep(2)
    cluster.heal()
    await publishing
    await cluster.until_shown(inbox.name, within_s=5, messages=1)


@pytest.mark.parametrize("restarts", [False, True], ids=["healed", "leader restarts"])
@story(nodes=2, seeds=2)
async def test_a_node_does_not_route_without_a_binding_that_it_has_only_logged(cluster, restarts):
    leader, late, inbox, news = await prepare(cluster)
    log = cluster[late].replicas[wire.CATALOG].log
    before = log.last_index
    cluster.network.slow(late, leader, delay_s=0.05)
    binding = cluster.background(inbox.bind("news"))
    await until_at_once(lambda: log.last_index > before)
    cluster.cut(leader, late, one_way=True)
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    if restarts:
        cluster.kill(leader)
        cluster.heal()
        await cluster.start(leader)
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@pytest.mark.parametrize("cause", ["out of service", "fenced"])
@story(nodes=2)
async def test_a_replica_that_is_reopened_still_owes_the_binding_that_it_logged(cluster, cause):
    leader, late, inbox, _ = await prepare(cluster)
    hosted = cluster[late].node.replicas.hosted[wire.CATALOG]
    before = hosted.replica.log.last_index
    cluster.network.slow(late, leader, delay_s=0.05)
    binding = cluster.background(inbox.bind("news"))
    await until_at_once(lambda: hosted.replica.log.last_index > before)
    cluster.cut(leader, late, one_way=True)
    await binding
    news = (await cluster.client(late)).exchange("news")
    if cause == "fenced":
        cluster[late].host.call(hosted.contain, OSError(errno.ENOSPC, "No space left on device"))
        await cluster.until(lambda: wire.CATALOG in cluster[late].replicas and hosted.closed)
    else:
        await cluster.call("node.stop", via=late, name=late)
        await cluster.call("node.start", via=late, name=late)
    assert cluster[late].node.backend.unready_reason()
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(nodes=2, seeds=2)
async def test_a_node_does_not_route_alone_once_a_third_may_have_got_a_vote(cluster):
    leader, late, inbox, news = await prepare(cluster)
    replica = cluster[leader].replicas[wire.CATALOG]
    cluster.network.slow(leader, late, delay_s=0.05)
    cluster.background(cluster.join("c", via=leader))
    await until_at_once(lambda: len(replica.roster.voters) == 3)
    cluster.isolate(late)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(nodes=2, seeds=2)
async def test_a_node_does_not_route_alone_once_it_may_have_lost_its_vote(cluster):
    leads = cluster["a"].node.directory.leads
    while leads(wire.CATALOG) != leads(wire.MEMBERSHIP):
        await cluster.restart("b")
        await asyncio.sleep(2)
    leader, late, inbox, news = await prepare(cluster)
    log = cluster[late].replicas[wire.MEMBERSHIP].log
    before = log.last_index
    cluster.network.slow(late, leader, delay_s=0.05)
    cluster.background(cluster.call("node.set_type", via=leader, name=late, type="ram"))
    await until_at_once(lambda: log.last_index > before)
    cluster.cut(leader, late, one_way=True)
    await asyncio.sleep(3)

    async def bind_and_publish():
        await inbox.bind("news")
        await news.publish(b"headline")

    await check_that_a_confirm_is_true(cluster, cluster.background(bind_and_publish()), inbox)


@story(nodes=2, seeds=2)
async def test_a_node_does_not_route_alone_once_a_full_disk_may_have_cost_its_vote(cluster):
    leader, late, inbox, news = await prepare(cluster)
    replica = cluster[leader].replicas[wire.CATALOG]
    hosted = cluster[late].node.replicas.hosted[wire.CATALOG]
    cluster.network.slow(leader, late, delay_s=0.05)
    cluster[late].host.call(hosted.contain, OSError(errno.ENOSPC, "No space left on device"))
    await until_at_once(lambda: len(replica.roster.voters) == 1)
    cluster.isolate(late)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(nodes=4, seeds=2)
async def test_a_node_that_is_made_a_disc_node_again_does_not_count_on_its_old_vote(cluster):
    for name in "cd":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    leader = next(n for n in "ab" if cluster[n].node.directory.leads(wire.CATALOG))
    late = cluster.others(leader + "cd")
    client, there = await cluster.client(leader), await cluster.client(late)
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node=leader)
    await there.exchange("news").publish(b"before the binding")
    replica = cluster[leader].replicas[wire.CATALOG]
    cluster.network.slow(leader, late, delay_s=0.05)

    async def set_type(type):
        with suppress(Unavailable):  # The cut may hide the outcome.
            await cluster.call("node.set_type", via="d", name=late, type=type)

    cluster.background(set_type("ram"))
    await until_at_once(lambda: len(replica.roster.voters) == 1)
    cluster.cut(leader, late, drop=True)
    await asyncio.sleep(3)
    cluster.background(set_type("disc"))
    await cluster.until(lambda: len(cluster[late].node.metadata.membership.staying("disc")) == 2)
    cluster.isolate(late)
    await inbox.bind("news")
    publishing = cluster.background(there.exchange("news").publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@pytest.mark.parametrize("lost", ["leader", "follower"])
@story(nodes=2)
async def test_a_node_that_has_every_change_routes_alone(cluster, lost):
    leader, late, _, _ = await prepare(cluster)
    survivor = late if lost == "leader" else leader
    client = await cluster.client(survivor)
    own = await client.declare_queue("own", node=survivor)
    cluster.kill(cluster.others(survivor))
    with pytest.raises(Unavailable):
        await client.call("exchange.declare", name="late", timeout=15)
    await own.publish(b"headline")
    assert (await own.show())["messages"] == 1
