"""The nodes that were to stay fail while another leaves. It waits for them, or for a new node."""

import pytest

from broker.client import PreconditionFailed
from broker.peers.wire import MEMBERSHIP
from tests.simulation.control.test_interrupted_joins import STAGES
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story


async def begin_removing(cluster, name):
    answer = await cluster.call("node.remove", via=name, name=name)
    assert answer["leaving"]


async def leave_to_a_half_joined_node(cluster):
    """Node z is on record, but loses power before it is told so. Then a begins to leave."""
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    cluster.add_machine("z", join=address_of("a"))
    starting, joiner = cluster.background(cluster.start("z")), cluster["z"]
    await until_at_once(
        lambda: joiner.has_node and STAGES["recorded"](cluster["a"], joiner), every_s=0.0001
    )
    cluster.power_cut("z")
    await starting
    await begin_removing(cluster, "a")
    return orders


async def check_that_it_takes_over(cluster, heir, orders, leavers):
    await cluster.ready(heir)
    await cluster.until(lambda: not any(cluster[name].is_up for name in leavers))
    await cluster.call("vhost.add", via=heir, name="later")
    assert len(await orders.drain(via=heir)) == 5


@pytest.mark.parametrize("is_wiped", [False, True])
@story(nodes=1, seeds=2)
async def test_a_half_joined_node_finishes_joining(cluster, is_wiped):
    orders = await leave_to_a_half_joined_node(cluster)
    if is_wiped:
        cluster.wipe("z")
    await cluster.start("z")
    await check_that_it_takes_over(cluster, "z", orders, leavers="a")


@story(nodes=1, seeds=2)
async def test_another_node_takes_the_place_of_a_half_joined_one(cluster):
    orders = await leave_to_a_half_joined_node(cluster)
    await cluster.join("y")
    await cluster.until(lambda: cluster.call("node.remove", via="y", name="z"))
    await check_that_it_takes_over(cluster, "y", orders, leavers="a")


@story(seeds=2)
async def test_another_node_takes_the_place_of_a_founder_that_is_lost(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    cluster.kill("c")
    for name in "ab":
        cluster.background(cluster.call("node.remove", via=name, name=name))
    membership = cluster["a"].node.metadata.membership
    await cluster.until(lambda: len(membership.staying()) == 1)
    await cluster.join("y")
    await cluster.until(lambda: cluster.call("node.remove", via="y", name="c"))
    await check_that_it_takes_over(cluster, "y", orders, leavers="ab")


@story(nodes=2, seeds=2)
async def test_another_node_takes_the_place_of_one_that_is_lost_with_the_only_vote(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5)
    cluster["b"].disk.latency_s = (0.1, 0.1)
    removing = cluster.background(begin_removing(cluster, "a"))
    replica, queue_id = cluster["b"].replicas[MEMBERSHIP], cluster.queue_id("orders")
    await until_at_once(
        lambda: len(replica.roster.voters) == 1 and queue_id in cluster["b"].replicas
    )
    cluster.kill("b")
    await removing
    with pytest.raises(PreconditionFailed, match="make another one first"):
        await cluster.call("node.remove", via="a", name="b", force=True)
    await cluster.join("y")
    await cluster.until(lambda: cluster.call("node.remove", via="y", name="b", force=True))
    await check_that_it_takes_over(cluster, "y", orders, leavers="a")


@story(seeds=2)
async def test_a_node_that_is_cut_off_while_it_leaves_does_not_say_that_it_has_left(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5)
    for name in "bc":
        cluster[name].disk.latency_s = (0.1, 0.1)
    removing = cluster.background(begin_removing(cluster, "a"))
    queue_id = cluster.queue_id("orders")
    await cluster.until(lambda: any(queue_id in cluster[name].replicas for name in "bc"))
    cluster.isolate("a")
    await removing
    cluster.heal()
    await check_that_it_takes_over(cluster, "b", orders, leavers="a")
