"""A leader that has yet to learn of its successors is no reason to give up their nodes."""

import asyncio
from typing import NamedTuple

import pytest

from broker.peers import wire
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.moments import until_at_once
from tests.simulation.steps.removals import (
    barred,
    bystanders,
    fence,
    quorum_queue_on,
    try_to_remove,
)
from tests.simulator.cluster import address_of, story
from tests.simulator.traffic import Traffic


class Moved(NamedTuple):
    """A queue that has left its paused leader behind."""

    orders: Traffic
    old: str
    heirs: str  # Only they will have its messages.
    asked: str


async def move_a_mirrored_queue(cluster):
    old, between, heir, asked, *_ = bystanders(cluster)
    await mirror(cluster, "nodes", [old, between], sync_mode="automatic")
    orders = await cluster.declare("orders", node=old)
    await cluster.until_shown("orders", leader=old, synchronised=[old, between])
    cluster.pause(old)
    await cluster.until_shown("orders", leader=between, via=asked)
    await mirror(cluster, "nodes", [heir], sync_mode="automatic", via=asked)
    await cluster.until_shown("orders", leader=heir, members=[heir], via=asked)
    cluster.cut(old, cluster.others(old + heir + asked))
    return Moved(orders, old, heir, asked)


async def move_a_quorum_queue(cluster):
    """The old leader is still a member, and knows neither of the other two."""
    old, asked, *rest = bystanders(cluster)
    heirs = "".join(rest[:2])
    between = cluster.others(old + asked + heirs)[:2]
    orders = await quorum_queue_on(cluster, old, between)
    cluster.cut(old, between)  # Or it would find their links closed, and step down at once.
    cluster.pause(old)
    await cluster.leader_of("orders", other_than=old, via=asked)
    for heir, gone in zip(heirs, between, strict=True):
        await cluster.call("queue.add_member", via=asked, name="orders", node=heir)
        await cluster.call("queue.remove_member", via=asked, name="orders", node=gone)
    await cluster.until_shown("orders", members=[old, *heirs], via=asked)
    return Moved(orders, old, heirs, asked)


async def make_it_classic_on_its_founder(cluster):
    """A queue's record names its founder from the start, so here only the term is news."""
    old, founder, asked, *_ = bystanders(cluster)
    third = cluster.others(old + founder + asked)[0]
    orders = await quorum_queue_on(cluster, founder, old + third)

    async def pass_the_lead(source, target):
        leader, node = cluster.replica(source, "orders").leader, cluster[target].node.id
        await cluster.until(lambda: node in leader.successors())
        leader.hand_over(node)
        await cluster.until_shown("orders", leader=target, state="running", via=asked)

    await pass_the_lead(founder, old)
    cluster.cut(old, third)
    cluster.pause(old)
    cluster.kill(founder)  # So their link brings the old leader no later term.
    await cluster.restart(founder)
    if await cluster.leader_of("orders", other_than=old, via=asked) == third:
        await pass_the_lead(third, founder)
    await cluster.call("queue.convert", via=asked, name="orders", type="classic")
    await cluster.until_shown("orders", members=[founder], converting=False, via=asked)
    for name in cluster.others(old + asked):  # So it is heard before any of them sets it right.
        cluster.network.slow(name, old, delay_s=0.03)
    return Moved(orders, old, founder, asked)


async def lose_the_heirs(cluster, moved):
    await moved.orders.confirm(10, via=moved.asked)
    cluster.kill(moved.heirs)
    await cluster.until_shown("orders", leader=None, via=moved.asked)


async def wake_the_old_leader(cluster, moved):
    directory, queue_id = cluster[moved.asked].node.directory, cluster.queue_id("orders")
    cluster.resume(moved.old)
    await until_at_once(lambda: directory.lead(queue_id), 0.0002)


async def assert_the_heirs_return_whole(cluster, moved):
    assert not barred(cluster, moved.asked)
    cluster.heal()
    await cluster.restart(moved.heirs)
    assert len(await moved.orders.drain(via=moved.asked)) == 10


MOVES = pytest.mark.parametrize(
    "move", [move_a_mirrored_queue, move_a_quorum_queue, make_it_classic_on_its_founder]
)


@MOVES
@story(nodes=7, seeds=2)
async def test_empty_namesakes_of_the_heirs_wait(cluster, move):
    moved = await move(cluster)
    await lose_the_heirs(cluster, moved)
    real = {name: cluster.copy_directory(name) for name in moved.heirs}
    cluster.wipe(moved.heirs)
    await cluster.start(moved.heirs, peers=(), join=address_of(moved.asked))
    await cluster.until(lambda: all(cluster.logged("queue 'orders'", on=it) for it in moved.heirs))
    await wake_the_old_leader(cluster, moved)
    await asyncio.sleep(10)
    cluster.kill(moved.heirs)
    for name, image in real.items():
        cluster.restore_directory(name, image)
    await assert_the_heirs_return_whole(cluster, moved)


@MOVES
@story(nodes=7)
async def test_the_heirs_are_not_removed_without_force(cluster, move):
    moved = await move(cluster)
    await lose_the_heirs(cluster, moved)
    await wake_the_old_leader(cluster, moved)
    await asyncio.gather(*(try_to_remove(cluster, it, moved.asked) for it in moved.heirs))
    await assert_the_heirs_return_whole(cluster, moved)


@pytest.mark.parametrize("reported_max", [0, wire.FENCED_REPORTED_MAX])
@story(nodes=7)
async def test_leaving_heirs_keep_their_damaged_replicas_for_a_repair(
    cluster, monkeypatch, reported_max
):
    monkeypatch.setattr(wire, "FENCED_REPORTED_MAX", reported_max)
    moved = await move_a_quorum_queue(cluster)
    await moved.orders.confirm(10, via=moved.asked)

    for name in moved.heirs:
        cluster[name].host.spawn(fence(cluster, name))
    await cluster.until_shown("orders", leader=None, via=moved.asked)
    for name in moved.heirs:
        assert (await cluster.call("node.remove", via=moved.asked, name=name))["leaving"]
    cluster.resume(moved.old)
    await asyncio.sleep(10)
    assert not barred(cluster, moved.asked)


@story(nodes=5, seeds=2)
async def test_a_long_list_of_damaged_replicas_ties_no_node_to_other_queues(cluster, monkeypatch):
    monkeypatch.setattr(wire, "FENCED_REPORTED_MAX", 1)
    leaving, down, asked, *_ = bystanders(cluster)
    await cluster.declare("unrelated", node=down)
    await quorum_queue_on(cluster, asked, leaving + cluster.others(leaving + down + asked)[0])
    cluster.kill(down)
    node = cluster[leaving].node

    async def fence_once_it_is_leaving():
        await node.metadata.changed.until(lambda: node.id not in node.metadata.membership.staying())
        await fence(cluster, leaving)

    cluster[leaving].host.spawn(fence_once_it_is_leaving())
    await cluster.call("node.remove", via=asked, name=leaving)
    await cluster.until(lambda: barred(cluster, asked) == [leaving], "the node to leave")


@story(nodes=5, seeds=2)
async def test_a_true_leader_counts_though_the_catalog_wants_its_queue_elsewhere(cluster):
    home = bystanders(cluster)[0]
    orders = await quorum_queue_on(cluster, home, "")
    await orders.confirm(10)
    metadata, queue_id = cluster[home].node.metadata, cluster.queue_id("orders")
    queues, own = metadata.catalog.queues, cluster[home].node.id
    cluster.background(cluster.call("node.remove", via=home, name=home))
    await until_at_once(lambda: own not in queues[queue_id].nodes, 0.0002)
    target = metadata.membership.name_of(queues[queue_id].nodes[0])
    cluster.kill(target)
    asked = cluster.others(home + target)[0]
    await orders.confirm(10, via=asked)
    await cluster.call("node.remove", via=asked, name=target)
    await cluster.until(lambda: barred(cluster, asked) == sorted(home + target))
    assert len(await orders.drain(via=asked)) == 20
