"""A join touches both of the cluster's groups, and finishes whichever side crashes half way."""

import asyncio
from unittest.mock import patch

import pytest

from broker.client import Unavailable
from broker.peers.wire import CATALOG, MEMBERSHIP
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story

GROUPS = CATALOG, MEMBERSHIP


def seats(machine, joiner):
    """The joiner's place in each roster that has one for it."""
    rosters = [machine.replicas[group].roster for group in GROUPS if group in machine.replicas]
    return [it.members[joiner.node.id] for it in rosters if joiner.node.id in it.members]


STAGES = {
    "recorded": lambda a, joiner: joiner.node.id in a.node.metadata.membership.nodes,
    "answered": lambda a, joiner: joiner.node.metadata.identity.cluster_id,
    "learning": seats,
    "voting": lambda a, joiner: any(seat.votes for seat in seats(a, joiner)),
}


async def join_through_a_power_cut(cluster, stage, victims):
    """Node z joins through a. Returns a queue that has messages from before."""
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    cluster.add_machine("z", join=address_of("a"))
    starting = cluster.background(cluster.start("z"))
    joiner = cluster["z"]
    # It looks more often than the disk or the network takes a step.
    await until_at_once(
        lambda: joiner.has_node and STAGES[stage](cluster["a"], joiner), every_s=0.0001
    )
    assert [seat.votes for seat in seats(cluster["a"], joiner)] != [True, True]
    node_id = joiner.node.id
    cluster.power_cut(victims)
    await starting
    await asyncio.sleep(2)
    await cluster.start(victims)
    await cluster.ready()

    def votes_in_both_groups(machine):
        return [seat.votes for seat in seats(machine, joiner)] == [True, True]

    await cluster.until(lambda: all(map(votes_in_both_groups, cluster.machines.values())))
    assert joiner.node.id == node_id
    for machine in cluster.machines.values():
        records = machine.node.metadata.membership.nodes.values()
        assert sorted(record.name for record in records) == list(cluster.names)
    await cluster.until_shown("orders", synchronised=list(cluster.names))
    return orders


@pytest.mark.parametrize("victims", ["a", "z", "az"])
@pytest.mark.parametrize("stage", STAGES)
@story(nodes=1)
async def test_a_lone_node_gains_a_second(cluster, stage, victims):
    orders = await join_through_a_power_cut(cluster, stage, victims)
    await cluster.call("vhost.add", via="z", name="later")
    assert len(await orders.drain(via="z")) == 5


@pytest.mark.parametrize("victims", ["a", "z"])
@pytest.mark.parametrize("stage", ["recorded", "learning"])
@story(nodes=2)
async def test_the_joiner_then_counts_towards_every_majority(cluster, stage, victims):
    orders = await join_through_a_power_cut(cluster, stage, victims)
    queue = cluster.replica("b", "orders")
    await cluster.until(lambda: len(queue.roster.voters) == 3)
    cluster.kill("a")
    await cluster.call("vhost.add", via="z", name="later")
    assert len(await orders.drain(via="z")) == 5


@story()
async def test_a_join_that_comes_late_evicts_no_running_namesake(cluster):
    state, held = cluster["a"].node.metadata.membership_state, []

    async def change(command, change=state.change, **options):
        if command.kind != "join":
            return await change(command, **options)
        held.append(command)
        raise Unavailable("held up")

    with patch.object(state, "change", change):
        cluster.add_machine("y", name="n", join=address_of("a"))
        await cluster.start("y")
        await cluster.until(lambda: held)
        cluster.kill("y")
    cluster.add_machine("z", name="n", join=address_of("b"))
    await cluster.start("z")
    await cluster.ready("z")
    orders = await cluster.declare("orders", via="b", node="n")
    await orders.confirm(5, via="b")
    with pytest.raises(Unavailable, match="another node has joined as 'n'"):
        await cluster["a"].host.spawn(state.change(held[0]))
    assert len(await orders.drain(via="z")) == 5


@story()
async def test_a_node_that_is_out_of_service_still_admits_a_new_one(cluster):
    await cluster.call("node.stop", via="b", name="a")
    await cluster.join("x", via="a")
    assert len(cluster["x"].node.metadata.membership.nodes) == 4


@story(nodes=5)
async def test_a_wiped_node_passes_over_a_peer_that_is_out_of_service(cluster):
    await cluster.call("node.stop", via="b", name="a")
    await cluster.stop("e")
    cluster.wipe("e")
    await cluster.restart("e")
    assert cluster["e"].node.id in cluster["b"].node.metadata.membership.nodes


@story()
async def test_a_join_whose_sponsor_leaves_before_it_answers_goes_on_through_another(cluster):
    state = cluster["a"].node.metadata.membership_state
    is_recorded = asyncio.Event()

    async def change(command, *arguments, change=state.change, **options):
        result = await change(command, *arguments, **options)
        if command.kind == "join":
            is_recorded.set()
            await asyncio.Event().wait()
        return result

    state.change = change
    cluster.add_machine("z", join=address_of("a"))
    await cluster.start("z")
    await is_recorded.wait()
    await cluster.call("node.remove", via="b", name="a")
    joiner_id = cluster["z"].node.id
    assert joiner_id in cluster["b"].node.metadata.membership.nodes
    assert not cluster["z"].node.metadata.identity.cluster_id
    await cluster.restart("z", join=address_of("b"))
    assert cluster["z"].node.id == joiner_id
    assert len(cluster["z"].node.metadata.membership.nodes) == 3
