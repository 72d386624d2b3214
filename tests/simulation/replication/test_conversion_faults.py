"""Faults that strike a queue in the middle of a conversion."""

import asyncio
from itertools import combinations
from unittest.mock import patch

import pytest

from broker.replication.roster import Rule
from tests.simulation.steps.conversion import (
    DIRECTIONS,
    TYPES,
    convert,
    leaders,
    under_traffic,
    whole_again,
)
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of, reconciler_of
from tests.simulator.traffic import Traffic


def begin_converting(cluster, type):
    """Asks again, as an operator would, if a fault takes the answer."""

    async def ask():
        await convert(cluster, type, via=cluster.names)
        return True

    return cluster.background(cluster.until(ask))


async def steps_taken(cluster, count):
    """Return just after the queue's rosters, record or definition have changed so many times."""

    def shape():
        up = [cluster[name] for name in cluster.running]
        return [
            [(it.replica.roster, it.roster_is_committed) for it in leaders(cluster).values()],
            max(it.node.metadata.membership_state.index for it in up),
            max(it.node.metadata.catalog_state.index for it in up),
        ]

    for _ in range(count):
        before, deadline = shape(), cluster.loop.now + 0.3
        while shape() == before:
            if cluster.loop.now > deadline:
                return
            await asyncio.sleep(0.0005)


def leader_now(cluster):
    return next(iter(leaders(cluster)), "a")


async def cut_the_power(cluster, names):
    cluster.power_cut(names)
    for name in cluster.random.sample(names, len(names)):
        await asyncio.sleep(cluster.random.choice((0, 0.5, 4)))
        await cluster.start(name)


async def isolate(cluster, names):
    cluster.isolate(names)
    await asyncio.sleep(cluster.random.choice((0.5, 4)))
    cluster.heal()


def a_follower(cluster):
    return cluster.random.choice(cluster.others(leader_now(cluster)))


FAULTS = {
    "leader": lambda cluster: cut_the_power(cluster, leader_now(cluster)),
    "follower": lambda cluster: cut_the_power(cluster, a_follower(cluster)),
    "all": lambda cluster: cut_the_power(cluster, cluster.names),
    "partition": lambda cluster: isolate(cluster, leader_now(cluster)),
}
STEPS_MAX = 12


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("types", list(combinations(TYPES, 2)), ids="-".join)
@story()
async def test_it_resumes_after_a_fault_at_any_step_there_and_back(cluster, types, fault):
    types = cluster.random.sample(types, 2)
    orders = await cluster.declare("orders", type=types[0], node="a")
    async with under_traffic(orders):
        for steps in range(cluster.random.randint(1, 3), STEPS_MAX, 3):
            for type in reversed(types):
                asking = begin_converting(cluster, type)
                await steps_taken(cluster, steps)
                await asyncio.sleep(cluster.random.uniform(0, 0.002))
                await FAULTS[fault](cluster)
                await asking
                await whole_again(cluster, type)
    await orders.drain()


@pytest.mark.parametrize("joiners", ["", "de"], ids=["three", "five"])
@story()
async def test_it_can_be_turned_round_half_way_again_and_again(cluster, joiners):
    for name in joiners:
        await cluster.join(name)
    random = cluster.random
    orders = await cluster.declare("orders", type=random.choice(TYPES))
    async with under_traffic(orders):
        asked = []
        for _ in range(16):
            asked.append(begin_converting(cluster, random.choice(TYPES)))
            await steps_taken(cluster, random.randint(1, STEPS_MAX))
            if random.random() < 0.25:
                await random.choice(list(FAULTS.values()))(cluster)
        await asyncio.gather(*asked)
        await convert(cluster, "quorum")
        await whole_again(cluster, "quorum")
    await orders.drain()


@DIRECTIONS
@story()
async def test_a_copy_that_missed_the_conversion_never_leads(cluster, old, new):
    orders = await cluster.declare("orders", type=old, node="a")
    cluster.power_cut("c")
    await convert(cluster, new)
    await orders.confirm(20, via="a")
    # It has yet to get the replicas that its type calls for, unless that is one.
    assert (await cluster.show("orders"))["converting"] == (new != "classic")
    cluster.power_cut("ab")
    await cluster.start("c")
    await asyncio.sleep(10)
    await cluster.start("b")
    await asyncio.sleep(10)
    await cluster.start("a")
    await whole_again(cluster, new)
    assert len(await orders.drain()) == 20


@story()
async def test_a_founder_that_was_down_from_the_start_founds_the_declared_type(cluster):
    cluster.kill("c")
    await cluster.call("queue.declare", name="orders", type="quorum", node="a")
    await convert(cluster, "mirrored")
    await (orders := Traffic(cluster, "orders")).confirm(10)
    await cluster.start("c")
    await whole_again(cluster, "mirrored")
    cluster.power_cut("a")
    assert len(await orders.drain(via="bc")) == 10


@pytest.mark.parametrize("new", TYPES[1:])
@story()
async def test_a_copy_that_lacks_the_backlog_does_not_take_over(cluster, new):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(200, size=50_000)
    for name in "bc":
        cluster.network.slow("a", name, bytes_per_s=3_000_000)
    asking = begin_converting(cluster, new)
    if new == "mirrored":
        await cluster.until_shown("orders", lambda shown: shown["syncing"], converting=True)
    else:
        await cluster.until_shown("orders", members=list("abc"), synchronised=["a"])
    cluster.power_cut("a")
    await asyncio.sleep(15)
    shown = await cluster.show("orders")
    assert shown["converting"] and "being converted" in shown["reason"]
    await cluster.start("a")
    await asking
    await whole_again(cluster, new)
    assert len(await orders.drain()) == 200


@story()
async def test_a_mirror_that_dies_at_the_last_step_holds_nothing_up(cluster):
    orders = await cluster.declare("orders", node="a")
    reconciler = reconciler_of(cluster.replica("a", "orders"))
    finish = reconciler.finish_conversion

    def finish_without_c(queue, leader):
        if queue.conversion and cluster["c"].is_up:
            cluster.power_cut("c")
        return finish(queue, leader)

    with patch.object(reconciler, "finish_conversion", finish_without_c):
        await convert(cluster, "mirrored", via="a")
        await cluster.until_shown("orders", via="a", converting=False, members=["a", "b"])
    await orders.confirm(5, via="a")


@story()
async def test_a_leader_that_loses_the_last_demotion_can_still_be_elected(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10)
    leader, stalled = leaders(cluster)["a"], asyncio.Event()
    change_roster = leader.change_roster

    def stall_at_the_last(roster):
        if len(roster.voters) == 1:
            cluster["a"].disk.stall()
            stalled.set()
        change_roster(roster)

    with patch.object(leader, "change_roster", stall_at_the_last):
        asking = begin_converting(cluster, "mirrored")
        await stalled.wait()
    await asyncio.sleep(0.5)
    cluster.power_cut("a")
    cluster["a"].disk.resume()
    await cluster.start("a")
    await asking
    await whole_again(cluster, "mirrored")
    assert len(await orders.drain()) == 10


@story()
async def test_a_sole_voter_that_was_given_up_does_not_overrule_its_successor(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10)
    replica, asking = cluster.replica("a", "orders"), begin_converting(cluster, "quorum")
    await until_at_once(
        lambda: replica.roster.rule is Rule.MAJORITY and replica.leader.roster_is_committed,
        every_s=0.00001,
    )
    cluster.power_cut("a")
    await asking
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    await orders.confirm(5, via="b")
    group = group_of(cluster.replica("b", "orders"))
    with patch.object(cluster.invariants, "_require"):  # The old copy has a past of its own.
        await cluster.start("a")
        await whole_again(cluster, "quorum")
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15
