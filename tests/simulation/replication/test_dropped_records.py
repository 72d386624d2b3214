"""A deleted queue's mirror record is dropped, which gives its old master no second chance."""

import asyncio
from unittest.mock import patch

from broker.metadata.membership import DropRecords
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


def hold_swaps(machine):
    """As a slow link would. Returns the list of those held, and the event that lets them go."""
    state, held, release = machine.node.metadata.membership_state, [], asyncio.Event()

    async def change(command, *arguments, change=state.change, **options):
        if command.kind == "swap_record":
            held.append(command)
            await release.wait()
        return await change(command, *arguments, **options)

    state.change = change
    return held, release


@story(seeds=3)
async def test_a_replaced_master_confirms_nothing_once_the_queue_was_deleted_as_empty(cluster):
    await mirror(cluster, "all")
    await cluster.declare("orders", node="a")
    amqp, old = await cluster.amqp("a"), cluster["a"].node.metadata
    held, release = hold_swaps(cluster["a"])
    cluster.isolate("a")
    answer = amqp.publish(b"late", routing_key="orders", mandatory=True)
    await cluster.until(lambda: held)
    records = cluster["b"].node.metadata.membership.mirrors
    await cluster.until(lambda: records)
    await cluster.until(
        lambda: is_done(cluster.call("queue.delete", via="b", name="orders", if_empty=True))
    )
    await cluster.until(lambda: not records)
    # It hears of the membership before it hears of the deletion.
    with patch.object(old.catalog_state, "_apply"), patch.object(old.catalog_state, "load"):
        cluster.heal()
        index = cluster["b"].node.metadata.membership_state.index
        await cluster.until(lambda: old.membership_state.index >= index)
        release.set()
        await asyncio.wait([answer], timeout=1)
    assert await answer == "nack"


async def is_done(call):
    await call
    return True


@story(seeds=3)
async def test_a_first_change_that_a_drop_overtakes_is_made_again(cluster):
    await mirror(cluster, "all")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5)
    held, release = hold_swaps(cluster["b"])
    cluster.kill("a")
    await cluster.until(lambda: held)
    await cluster.until(lambda: is_done(cluster.call("vhost.add", via="c", name="other")))
    metadata = cluster["c"].node.metadata
    await metadata.membership_state.change(DropRecords([], metadata.catalog_state.index))
    release.set()
    await cluster.until_shown("orders", via="b", leader="b")
    assert len(held) > 1
    assert len(await orders.drain(via="b")) == 5
