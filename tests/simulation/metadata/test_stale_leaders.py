"""An idle leader of membership learns that it is deposed, since it could tell of no removal."""

import asyncio

from broker.peers import wire
from tests.simulation.metadata.test_stale_routes import check_that_a_confirm_is_true
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


def leader_of(cluster, group):
    return next(n for n in cluster.names if cluster[n].node.directory.leads(group))


def sever(cluster, these, those):
    cluster.cut(these, those, drop=True)
    for one in these:
        for other in those:
            cluster.network.break_links(one, other)


def mend(cluster, one, other):
    for route in cluster.network.route(one, other), cluster.network.route(other, one):
        route.cut = route.refuses = False


async def depose_while_idle(cluster, a, b, c, d, e):
    """The old leader `a` never has fewer than two followers linked, and sends them nothing."""
    new, witness = (cluster[it].replicas[wire.MEMBERSHIP] for it in (b, e))
    sever(cluster, d, b + c)
    sever(cluster, a, b)
    cluster.network.refuse(a, e)  # So that a redial fails at once, and the next comes soon.
    cluster.network.refuse(e, a)
    cluster.network.slow(b, c, delay_s=0.6)
    await asyncio.sleep(5)
    while True:  # Until a fresh round has the pre-vote of e.
        before = new.election._pre_votes
        await until_at_once(lambda it=before: new.election._pre_votes is not it)
        await asyncio.sleep(0.01)
        if len(new.election._pre_votes or ()) == 2:
            break
    asked_at = cluster.loop.now
    cluster.network.slow(b, c)
    mend(cluster, a, e)
    await until_at_once(lambda: witness.leader_node)
    await asyncio.sleep(asked_at + 0.55 - cluster.loop.now)
    sever(cluster, a, c)  # Just before the request for its pre-vote arrives.
    await asyncio.sleep(3)
    assert new.leader


@story(nodes=5, seeds=4)
async def test_a_deposed_leader_takes_no_leaving_nodes_for_a_majority(cluster):
    while leader_of(cluster, wire.CATALOG) == leader_of(cluster, wire.MEMBERSHIP):
        cluster.isolate(leader_of(cluster, wire.CATALOG))
        await asyncio.sleep(3)
        cluster.heal()
        await asyncio.sleep(5)
    a, b = leader_of(cluster, wire.MEMBERSHIP), leader_of(cluster, wire.CATALOG)
    c, d, e = cluster.others(a + b)
    client = await cluster.client(b)
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node=b)
    backlog = await cluster.declare("backlog", node=e, durable=False)  # It takes a moment to move.
    await backlog.confirm(200, size=10_000)
    news = (await cluster.client(a)).exchange("news")
    await news.publish(b"before the binding")
    await depose_while_idle(cluster, a, b, c, d, e)

    def voters(group):
        return len(cluster[b].replicas[group].roster.voters)

    first = asyncio.ensure_future(cluster.call("node.remove", via=e, name=d))
    await until_at_once(lambda: voters(wire.MEMBERSHIP) == voters(wire.CATALOG) == 4)
    second = asyncio.ensure_future(cluster.call("node.remove", via=b, name=e))
    groups = {wire.MEMBERSHIP, wire.CATALOG}
    await until_at_once(lambda: groups.isdisjoint(cluster[e].replicas), 0.001)
    sever(cluster, e, b + c)
    await asyncio.sleep(3)
    for name in d, e:  # The operator asks again.
        assert await cluster.call("node.remove", via=b, name=name) == {"warnings": []}
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)
    await asyncio.gather(first, second, return_exceptions=True)
