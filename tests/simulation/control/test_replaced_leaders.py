"""A leader that has yet to learn of its successor is no reason to give up the successor's node."""

import asyncio
from typing import NamedTuple

import pytest

from broker.client import BrokerError
from broker.peers import wire
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import address_of, story


class Roles(NamedTuple):
    old: str  # It leads the queue, and is then paused.
    heir: str  # It has the only replica by the end.
    asked: str


def cast_roles(cluster):
    """None of them leads the catalog or membership, so nothing sets the old leader right."""

    def leads(name):
        return any(map(cluster[name].node.directory.leads, (wire.CATALOG, wire.MEMBERSHIP)))

    return Roles(*[name for name in cluster.names if not leads(name)][:3])


async def move_a_mirrored_queue(cluster, roles):
    old, heir, asked = roles
    between = cluster.others(roles)[0]
    await mirror(cluster, "nodes", [old, between], sync_mode="automatic")
    orders = await cluster.declare("orders", node=old)
    await cluster.until_shown("orders", leader=old, synchronised=[old, between])
    cluster.pause(old)
    await cluster.until_shown("orders", leader=between, via=asked)
    await mirror(cluster, "nodes", [heir], sync_mode="automatic", via=asked)
    return orders


async def move_a_quorum_queue(cluster, roles):
    old, heir, asked = roles
    size = {"x-quorum-initial-group-size": 1}
    orders = await cluster.declare("orders", type="quorum", node=old, arguments=size)
    between = cluster.others(roles)
    for name in between:
        await cluster.call("queue.add_member", name="orders", node=name)
    await cluster.until_shown("orders", leader=old, synchronised=[old, *between])
    cluster.cut(old, between)  # Or it would find their links closed, and step down at once.
    cluster.pause(old)
    await cluster.leader_of("orders", other_than=old, via=asked)
    await cluster.call("queue.add_member", via=asked, name="orders", node=heir)
    for name in old + between:
        await cluster.call("queue.remove_member", via=asked, name="orders", node=name)
    return orders


async def lose_the_heir(cluster, roles, move):
    orders = await move(cluster, roles)
    await cluster.until_shown("orders", leader=roles.heir, members=[roles.heir], via=roles.asked)
    await orders.confirm(10, via=roles.asked)
    cluster.kill(roles.heir)
    await asyncio.sleep(5)
    return orders


async def wake_the_old_leader(cluster, roles):
    cluster.cut(roles.old, cluster.others(roles))
    cluster.resume(roles.old)
    directory, queue_id = cluster[roles.asked].node.directory, cluster.queue_id("orders")
    await cluster.until(lambda: directory.lead(queue_id), "the old leader to announce itself")


async def assert_the_heir_returns_whole(cluster, roles, orders):
    cluster.heal()
    await cluster.restart(roles.heir)
    assert len(await orders.drain(via=roles.asked)) == 10


MOVES = pytest.mark.parametrize("move", [move_a_mirrored_queue, move_a_quorum_queue])


@MOVES
@story(nodes=5, seeds=2)
async def test_an_empty_namesake_of_the_heir_waits(cluster, move):
    roles = cast_roles(cluster)
    orders = await lose_the_heir(cluster, roles, move)
    real = cluster.copy_directory(roles.heir)
    cluster.wipe(roles.heir)
    await cluster.start(roles.heir, peers=(), join=address_of(roles.asked))
    await cluster.until(lambda: cluster.logged("queue 'orders'", on=roles.heir))
    await wake_the_old_leader(cluster, roles)
    await asyncio.sleep(10)
    assert not cluster.logged("is being replaced")
    cluster.kill(roles.heir)
    cluster.restore_directory(roles.heir, real)
    await assert_the_heir_returns_whole(cluster, roles, orders)


@MOVES
@story(nodes=5, seeds=2)
async def test_the_heir_is_not_removed_without_force(cluster, move):
    roles = cast_roles(cluster)
    orders = await lose_the_heir(cluster, roles, move)
    await wake_the_old_leader(cluster, roles)
    with pytest.raises(BrokerError, match="holds the last replica"):
        await cluster.call("node.remove", via=roles.asked, name=roles.heir)
    await assert_the_heir_returns_whole(cluster, roles, orders)
