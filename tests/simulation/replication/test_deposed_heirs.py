"""A deposed leader's unconfirmed messages do not win a repair over a damaged successor."""

import asyncio

import pytest

from tests.simulation.steps.disks import IN_SEGMENTS, newest_segment
from tests.simulation.steps.repairs import entries_in, mirror_on, on_three, repair, saved_by_repair
from tests.simulator.cluster import story

pytestmark = IN_SEGMENTS


async def lose_with_one_unconfirmed_batch(cluster, orders, old):
    """It has confirmed five messages before that."""
    for _ in range(4):
        await orders.confirm(1, via=old)
    client = await cluster.client(old)
    await orders.confirm(1, client=client)
    cluster.isolate(old, drop=True)
    sending = asyncio.ensure_future(client.queue("orders").publish_many([b"unconfirmed"] * 100))
    await asyncio.sleep(0.4)
    cluster.kill(old)
    sending.cancel()  # The publisher gives up, so it does not send them again.
    await asyncio.gather(sending, asyncio.wait_for(client.close(), 0.5), return_exceptions=True)
    cluster.heal()


async def confirm_forty(orders, via):
    for _ in range(40):
        await orders.confirm(1, via=via)
    await asyncio.sleep(1)


def damage_between_terms(cluster, name, where):
    """Returns how many messages the damaged entry had."""
    disk, path = cluster[name].disk, newest_segment(cluster, name, "orders")
    entries = entries_in(disk, path)
    last_term = max(it.term for it in entries.values())
    new = [at for at, it in entries.items() if it.term == last_term]
    at = {
        "old term's end": max(entries.keys() - new),
        "new term's start": new[0],
        "its first message": next(at for at in new if entries[at].size),
    }[where]
    disk.flip_bit(path, at + 20)
    return entries[at].size


async def check_that_the_successor_wins(cluster, orders, *, old, newest, lost, where):
    await cluster.leader_of("orders", via=newest, other_than=old)
    await confirm_forty(orders, newest)
    cluster.kill("".join(lost))
    await cluster.stop(newest)
    damaged = damage_between_terms(cluster, newest, where)
    saved = await saved_by_repair(cluster, newest + old)
    assert (await cluster.leader_of("orders", via=newest), saved) == (newest, 45 - damaged)


@pytest.mark.parametrize("where", ["old term's end", "new term's start", "its first message"])
@story(nodes=5)
async def test_a_gap_hides_nothing_of_a_deposed_leader(cluster, where):
    orders, *members = await on_three(cluster)
    old = await cluster.leader_of("orders")
    newest, *lost = (it for it in members if it != old)
    for _ in range(5):
        await orders.confirm(1, via=old)
    amqp = await cluster.amqp(old)  # A native client would send them again.
    cluster.isolate(old, drop=True)
    for _ in range(20):  # More entries than one gap can stand for.
        for _ in range(5):
            amqp.publish(b"unconfirmed", routing_key="orders").cancel()
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.1)
    cluster.kill(old)
    cluster.heal()
    await check_that_the_successor_wins(
        cluster, orders, old=old, newest=newest, lost=lost, where=where
    )


@pytest.mark.parametrize("where", ["old term's end", "new term's start"])
@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(nodes=5)
async def test_one_large_unconfirmed_batch_does_not_win(cluster, kind, where):
    if kind == "quorum":
        orders, *members = await on_three(cluster)
    else:
        orders, members = await cluster.declare("orders", node="a"), "ab"
        await mirror_on(cluster, members)
    old = await cluster.leader_of("orders")
    newest, *lost = (it for it in members if it != old)
    await lose_with_one_unconfirmed_batch(cluster, orders, old)
    await check_that_the_successor_wins(
        cluster, orders, old=old, newest=newest, lost=lost, where=where
    )


@story(nodes=5)
async def test_nor_does_that_batch_win_over_the_heir_of_an_earlier_repair(cluster):
    two = {"x-quorum-initial-group-size": 2}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=two)
    old = await cluster.leader_of("orders")
    (heir,) = set((await cluster.show("orders"))["members"]) - {old}
    await lose_with_one_unconfirmed_batch(cluster, orders, old)
    await asyncio.sleep(8)
    assert (await repair(cluster, via=heir))["messages"] == 5
    await confirm_forty(orders, heir)
    members = (await cluster.show("orders", via=heir))["members"]
    cluster.kill("".join(it for it in members if it not in (heir, old)))
    await cluster.stop(heir)
    disk, path = cluster[heir].disk, newest_segment(cluster, heir, "orders")
    entries = entries_in(disk, path)
    old_term = min(it.term for it in entries.values() if it.size)
    disk.flip_bit(path, max(at for at, it in entries.items() if it.term == old_term) + 20)
    assert await saved_by_repair(cluster, heir + old) == 44
