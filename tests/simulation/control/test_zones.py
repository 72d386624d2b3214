"""Replicas, leaders and votes are placed so that a whole zone can be lost."""

import asyncio
from collections import Counter

import pytest

from broker.peers import wire
from broker.protocol.errors import PreconditionFailed
from tests.simulator.cluster import story

LAYOUTS = pytest.mark.parametrize("zones", ["112233", "111123"])


async def start_in(cluster, zones):
    for name, zone in zip(cluster.names, zones, strict=True):
        await cluster.start(name, zone=zone)
    await cluster.ready()
    return dict(zip(cluster.names, zones, strict=True))


def voters(cluster, group):
    leader = next((it for n in cluster.running if (it := cluster[n].replicas[group]).leader), None)
    if leader is None or not leader.leader.roster_is_committed:
        return []
    return [cluster["a"].node.metadata.membership.name_of(node) for node in leader.roster.voters]


@pytest.mark.parametrize("lost", "123")
@LAYOUTS
@story(nodes=6, started=False)
async def test_the_loss_of_a_zone_stops_nothing_and_loses_nothing(cluster, zones, lost):
    zone_of = await start_in(cluster, zones)
    pair = {"ha-mode": "exactly", "ha-params": 2}
    await cluster.call("policy.set", name="pair", pattern="^mirrored", definition=pair)
    queues = []
    for number in range(3):
        three = {"x-quorum-initial-group-size": 3}
        queues.append(await cluster.declare(f"quorum{number}", type="quorum", arguments=three))
        queues.append(await cluster.declare(f"mirrored{number}"))
    leaders = Counter()
    for queue in queues:
        await queue.confirm(5)
        shown = await cluster.settled(queue.name, can_lose_a_zone=True)
        assert len({zone_of[name] for name in shown["members"]}) == len(shown["members"])
        leaders[zone_of[shown["leader"]]] += 1
    assert leaders == {"1": 2, "2": 2, "3": 2}
    for group in wire.CATALOG, wire.MEMBERSHIP:
        wanted = 6 if zones == "112233" else 3
        await cluster.until(lambda group=group, count=wanted: len(voters(cluster, group)) == count)
    cluster.power_cut("".join(name for name in zone_of if zone_of[name] == lost))
    for queue in queues:
        await queue.confirm(5, via=cluster.running)
        assert len(await queue.drain(via=cluster.running)) == 10
    await cluster.call(
        "queue.declare", name="new", type="quorum", via=cluster.running, arguments=three
    )
    assert not (await cluster.show("quorum0", via=cluster.running))["can_lose_a_zone"]


@story(nodes=6, started=False, seeds=4)
async def test_a_cluster_can_lose_its_largest_zone_as_soon_as_it_is_ready(cluster):
    await start_in(cluster, "111123")
    cluster.power_cut("abcd")
    orders = await cluster.declare("orders", via="e")
    await orders.confirm(1, via="f")


@story(nodes=4, dormant_after_s=1.0)
async def test_naming_zones_later_moves_the_replicas_that_share_one(cluster):
    three = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=three)
    await orders.confirm(10)
    shown = await cluster.until_shown("orders", dormant=True, can_lose_a_zone=None)
    (spare,) = cluster.others(shown["members"])
    for name in shown["members"][:2]:
        await cluster.restart(name, zone="rack")
        await cluster.ready()
    # With only the first zone known, the queue could lose it as it is.
    copies = [cluster[name].node.metadata.membership for name in cluster.names]
    await cluster.until(
        lambda: all(sum(bool(node.zone) for node in it.nodes.values()) == 2 for it in copies)
    )
    moved = await cluster.settled("orders", can_lose_a_zone=True)
    assert spare in moved["members"]
    await asyncio.sleep(10)
    assert len((await cluster.settled("orders", dormant=True))["members"]) == 3
    assert len(await orders.drain()) == 10


@story(nodes=5, started=False)
async def test_a_node_without_a_vote_restarts_and_serves(cluster):
    await start_in(cluster, "11123")
    await cluster.until(lambda: len(voters(cluster, wire.MEMBERSHIP)) == 3)
    idle = cluster.others(voters(cluster, wire.MEMBERSHIP))
    shown = (await cluster.call("status"))["nodes"]
    assert [node["name"] for node in shown if not node["votes"]] == list(idle)
    await cluster.restart(idle)
    orders = await cluster.declare("orders", via=idle[0])
    await orders.confirm(1, via=idle[1])


@story(nodes=6, started=False)
async def test_a_queue_of_the_default_size_gives_no_zone_half_of_its_votes(cluster):
    await start_in(cluster, "111123")
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    await cluster.settled("orders", members=list("aef"), can_lose_a_zone=True)
    with pytest.raises(PreconditionFailed, match="half of the votes"):
        await cluster.call("queue.add_member", name="orders", node="b")
    cluster.power_cut("abcd")
    assert len(await orders.drain(via="e")) == 5
