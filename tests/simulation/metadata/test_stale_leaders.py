"""A leader of membership that is deposed, or behind a slow link, keeps up no node's lease."""

import asyncio

from broker.peers import wire
from tests.simulation.metadata.test_stale_routes import (
    check_that_a_confirm_is_true,
    check_that_nothing_is_dropped,
)
from tests.simulation.steps.leases import (
    declare_inbox,
    part_the_leaders,
    publisher_on,
)
from tests.simulation.steps.links import mend, sever, slow_down
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story

GROUPS = wire.MEMBERSHIP, wire.CATALOG


async def prepare(cluster):
    """Returns the leader of membership, that of the catalog, the others and an unbound queue."""
    a, b = await part_the_leaders(cluster)
    return a, b, cluster.others(a + b), await declare_inbox(cluster, b)


async def depose_while_idle(cluster, a, b, c, d, e):
    """The old leader `a` never has fewer than two followers linked, and sends them nothing."""
    new, witness = (cluster[it].replicas[wire.MEMBERSHIP] for it in (b, e))
    sever(cluster, d, b + c)
    sever(cluster, a, b)
    cluster.network.refuse(a, e)  # So that a redial fails at once, and the next comes soon.
    cluster.network.refuse(e, a)
    cluster.network.slow(b, c, delay_s=0.6)
    await asyncio.sleep(5)
    while True:  # Until a fresh round has the pre-vote of e, which is not about to stand itself.
        before = new.election._pre_votes
        await until_at_once(lambda it=before: new.election._pre_votes is not it)
        await asyncio.sleep(0.01)
        quiet_s = witness.election._timer.when() - cluster.loop.time()
        if len(new.election._pre_votes or ()) == 2 and quiet_s > 0.5:
            break
    asked_at = cluster.loop.now
    cluster.network.slow(b, c)
    mend(cluster, a, e)
    await until_at_once(lambda: witness.leader_node)
    await asyncio.sleep(asked_at + 0.55 - cluster.loop.now)
    sever(cluster, a, c)  # Just before the request for its pre-vote arrives.
    await asyncio.sleep(3)
    assert new.leader


@story(nodes=5, seeds=2)
async def test_a_deposed_leader_takes_no_leaving_nodes_for_a_majority(cluster):
    a, b, (c, d, e), inbox = await prepare(cluster)
    backlog = await cluster.declare("backlog", node=e, durable=False)  # It takes a moment to move.
    await backlog.confirm(200, size=10_000)
    news = await publisher_on(cluster, a)
    await depose_while_idle(cluster, a, b, c, d, e)

    def voters(group):
        return len(cluster[b].replicas[group].roster.voters)

    first = asyncio.ensure_future(cluster.call("node.remove", via=e, name=d))
    await until_at_once(lambda: voters(wire.MEMBERSHIP) == voters(wire.CATALOG) == 4)
    second = asyncio.ensure_future(cluster.call("node.remove", via=b, name=e))
    await until_at_once(lambda: cluster[e].replicas.keys().isdisjoint(GROUPS), 0.001)
    sever(cluster, e, b + c)
    await asyncio.sleep(3)
    for name in d, e:  # The operator asks again.
        assert await cluster.call("node.remove", via=b, name=name) == {"warnings": []}
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)
    await asyncio.gather(first, second, return_exceptions=True)


async def remove_unawares(cluster, leaving, rest, via):
    """They are cut off from the rest once they have lost their votes."""
    calls = []
    for name in leaving:
        calls.append(asyncio.ensure_future(cluster.call("node.remove", via=via, name=name)))
        await asyncio.sleep(0.05)
    replicas = cluster[via].replicas
    await until_at_once(lambda: all(len(replicas[it].roster.voters) == 3 for it in GROUPS), 0.001)
    sever(cluster, leaving, rest)
    await asyncio.sleep(0.1)
    for name in leaving:  # The operator asks again.
        calls.append(asyncio.ensure_future(cluster.call("node.remove", via=via, name=name)))
    await until_at_once(lambda: len(cluster[via].node.metadata.membership.nodes) == 3)
    return asyncio.gather(*calls, return_exceptions=True)


@story(nodes=5, seeds=2)
async def test_a_leader_whose_words_are_long_on_their_way_vouches_for_no_roster(cluster):
    a, b, (x, d, e), inbox = await prepare(cluster)
    news = await publisher_on(cluster, x)
    await slow_down(cluster, a, x, delay_s=4)
    sever(cluster, x, b)
    cluster.cut(x, a, one_way=True)
    await asyncio.sleep(1.3)
    calls = await remove_unawares(cluster, d + e, a + b, via=b)
    await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)
    await calls


@story(nodes=5, seeds=2)
async def test_a_leader_that_has_yet_to_hear_of_its_fall_vouches_for_no_roster(cluster):
    a, b, (x, c, e), inbox = await prepare(cluster)
    news = await publisher_on(cluster, x)
    await slow_down(cluster, e, a, delay_s=4)
    sever(cluster, a + x, b + c)
    cluster.cut(a, e, one_way=True)
    await until_at_once(lambda: cluster[b].node.directory.lead(wire.MEMBERSHIP) is None)
    await until_at_once(lambda: cluster[b].node.directory.lead(wire.MEMBERSHIP))
    calls = await remove_unawares(cluster, e + x, b + c, via=b)
    await inbox.bind("news")
    await check_that_nothing_is_dropped(news, inbox)
    await calls
