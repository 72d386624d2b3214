"""Who may settle a message or take one, while leaders, links and disks fail."""

import asyncio

import pytest

from broker.client import AccessRefused
from tests.simulation.steps.messages import counts
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story
from tests.simulator.upheavals import declare, every_type, replicated


async def held_by_an_evicted_node_and_another(cluster):
    """Node b is cut off from leader a. Returns the message as b has it, and as c has."""
    work = await declare(cluster, "quorum")
    await work.publish(b"1")
    stale = await work.get()
    cluster.cut("a", "b")
    current = await cluster.until((await cluster.client("c")).queue("work").get)
    return stale, current


@pytest.mark.parametrize("requeue", [True, False])
@pytest.mark.parametrize("healed_first", [True, False])
@story()
async def test_a_nack_from_an_evicted_holder_is_ignored(cluster, requeue, healed_first):
    stale, current = await held_by_an_evicted_node_and_another(cluster)
    if healed_first:
        cluster.heal()
        await asyncio.sleep(3)
    await stale.nack(requeue=requeue)
    await asyncio.sleep(0.1)
    cluster.heal()
    await asyncio.sleep(3)
    work = (await cluster.client("a")).queue("work")
    assert await counts(work) == (0, 1)
    await current.nack(requeue=True)
    again = await cluster.until(work.get)
    assert again.headers["x-delivery-count"] == 1


@pytest.mark.parametrize("requeue", [True, False])
@pytest.mark.parametrize("claims_first", [True, False])
@story(nodes=5)
async def test_the_next_leader_ignores_an_evicted_holder_too(cluster, requeue, claims_first):
    stale, _ = await held_by_an_evicted_node_and_another(cluster)
    if not claims_first:
        await stale.nack(requeue=requeue)
    await asyncio.sleep(0.1)
    for name in "bde":  # What b says arrives ahead of the holder's claim.
        cluster.network.slow("c", name, delay_s=0.5)
    cluster.kill("a")
    await cluster.leader_of("work", via="c", other_than="a")
    await asyncio.sleep(3)
    if claims_first:
        await stale.nack(requeue=requeue)
        await asyncio.sleep(1)
    assert await counts((await cluster.client("c")).queue("work")) == (0, 1)


@replicated
@story(nodes=5)
async def test_an_exclusive_consumer_keeps_its_claim_against_a_newcomer(cluster, kind):
    await mirror(cluster, "nodes", ["a", "b", "c"])
    work = await declare(cluster, kind)
    async with (await cluster.client("e")).queue("work").consume(exclusive=True, idle=5) as owner:
        await asyncio.sleep(0.5)
        for name in "bcd":  # Its claim arrives well after the newcomer.
            cluster.network.slow("e", name, delay_s=0.5)
        cluster.kill("a")
        await asyncio.sleep(0.05)
        with pytest.raises(AccessRefused, match="exclusive use"):
            await work.consume().__aenter__()
        assert await cluster.leader_of("work", via="b") in "bcd"
        await work.publish(b"1")
        assert (await anext(owner)).body == b"1"


@every_type
@story()
async def test_an_auto_ack_delivery_waits_for_its_settle_to_commit(cluster, kind):
    work = await declare(cluster, kind)
    await work.publish(b"1")
    disks = [machine.disk for machine in cluster.machines.values()]
    for disk in disks:
        disk.latency_s = 0.2, 0.2  # Not stalled outright: the body must still be read.
    messages = await work.consume(auto_ack=True).__aenter__()
    assert (await anext(messages)).body == b"1"
    assert not cluster.replica("a", "work").machine.queued
    cluster.power_cut("abc")
    for disk in disks:
        disk.latency_s = 0.001, 0.001
    await cluster.restart("abc")
    assert (await cluster.settled("work"))["messages"] == 0
