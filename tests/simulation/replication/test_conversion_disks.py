"""Between mirrored and quorum, a confirm rests on as many disks as the lesser type promises."""

import asyncio
from unittest.mock import patch

import pytest

from broker.replication.replica import Replica
from tests.simulation.steps.conversion import convert, converted, whole_again
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story

BOTH_WAYS = pytest.mark.parametrize(
    ("old", "new"), [("mirrored", "quorum"), ("quorum", "mirrored")]
)


async def at_the_change_of_rule(cluster, new, fault):
    """Convert, and call `fault` as the leader, which is then alone by both rules, changes rule."""
    leader, struck = cluster.replica("a", "orders").leader, asyncio.Event()
    change_roster = leader.change_roster

    def strike(roster):
        if roster.rule is not leader.replica.roster.rule:
            fault()
            struck.set()
        change_roster(roster)

    with patch.object(leader, "change_roster", strike):
        await convert(cluster, new, via="a")
        await struck.wait()


@BOTH_WAYS
@pytest.mark.parametrize(("joiners", "promised"), [("", 2), ("de", 3)])
@story()
async def test_no_commit_rests_on_fewer_disks(cluster, old, new, joiners, promised):
    for name in joiners:
        await cluster.join(name)
    orders = await cluster.declare("orders", type=old, node="a")
    replicas = [cluster.replica(name, "orders") for name in cluster.names]
    for position, name in enumerate(cluster.others("a"), 1):
        cluster[name].disk.latency_s = (0.01 * position, 0.01 * position)
    commit, disks = Replica.commit, []

    def count_disks(replica, index):
        if replica is replicas[0]:
            disks.append(sum(each.log.durable_index >= index for each in replicas))
        commit(replica, index)

    with patch.object(Replica, "commit", count_disks):
        async with orders.publishing(via="a", batch=1, every_s=0.02):
            await convert(cluster, new)
            await converted(cluster, new, len(replicas))
    assert min(disks) >= promised
    await orders.drain()


@BOTH_WAYS
@pytest.mark.parametrize("restarts", [False, True])
@story()
async def test_a_leader_whose_followers_cannot_write_confirms_nothing(cluster, old, new, restarts):
    orders = await cluster.declare("orders", type=old, node="a")
    await orders.confirm(10)
    disks = [cluster[name].disk for name in "bc"]
    await at_the_change_of_rule(cluster, new, lambda: [disk.stall() for disk in disks])
    if restarts:
        cluster.kill("a")
        await cluster.start("a")
    assert (await orders.publish(5, via="a")).confirmed == 0
    for disk in disks:
        disk.resume()
    await whole_again(cluster, new)
    assert len(await orders.drain()) >= 10


@story()
async def test_it_goes_on_without_a_mirror_that_is_gone(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10)
    await at_the_change_of_rule(
        cluster, "quorum", lambda: cluster.loop.call_soon(cluster.kill, "b")
    )
    await orders.confirm(10, via="a")
    await cluster.start("b")
    await whole_again(cluster, "quorum")
    assert len(await orders.drain()) == 20
