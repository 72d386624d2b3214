"""A deleted queue's mirror record is dropped, which gives its old master no second chance."""

import asyncio
from unittest.mock import patch

from broker.control.reaper import SWEEP_S
from broker.metadata.membership import DropRecords
from broker.peers.wire import MEMBERSHIP
from tests.simulation.steps.changes import hold_changes
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


def hold_swaps(machine):
    return hold_changes("swap_record", machine.node.metadata.membership_state)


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


async def declare_with_a_record(cluster, node):
    """A queue called "brief". Returns the records that this node knows."""
    await cluster.declare("brief", node=node)
    await cluster.call("policy.set", name="brief", pattern="brief", definition={"ha-mode": "all"})
    await cluster.until_shown("brief", synchronised=list(cluster.names))
    return cluster[node].node.metadata.membership.mirrors


@story()
async def test_a_forced_removal_repairs_its_queue_though_a_drop_overtakes_it(cluster):
    arguments = {"x-quorum-initial-group-size": 2}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await orders.confirm(5)
    survivor = next(it for it in (await cluster.show("orders"))["members"] if it != "a")
    queue_id, records = cluster.queue_id("orders"), await declare_with_a_record(cluster, survivor)
    cluster.kill("a")
    await cluster.until_shown("brief", via="b", synchronised=list("bc"))
    held, release = hold_swaps(cluster[survivor])
    removing = cluster.background(cluster.call("node.remove", via="b", name="a", force=True))
    await cluster.until(lambda: any(command.queue_id == queue_id for command in held))
    await cluster.call("queue.delete", via="b", name="brief")
    await cluster.until(lambda: not records)
    release.set()
    await removing
    assert len(await orders.drain(via="b")) == 5


@story(nodes=5, seeds=3)
async def test_a_mirror_takes_over_though_the_last_change_of_the_catalog_is_lost(cluster):
    for name in "bcde":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    await cluster.call("policy.set", name="all", pattern="orders", definition={"ha-mode": "all"})
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5)
    await declare_with_a_record(cluster, "a")
    await cluster["a"].node.reconcilers.of(cluster["a"].replicas[MEMBERSHIP].host).hand_over()
    await asyncio.sleep(4 * SWEEP_S)
    leader = next(it for it in "bcde" if cluster[it].replicas[MEMBERSHIP].leader)
    rest, records = cluster.others("a" + leader), cluster[leader].node.metadata.membership.mirrors
    await cluster.call("queue.delete", via="a", name="brief")
    metadata = cluster[leader].node.metadata
    drops, release = hold_changes("drop_records", metadata.membership_state)
    release.set()
    await asyncio.sleep(SWEEP_S - 0.04)
    deleted_at = metadata.catalog_state.index
    cluster.cut("a", rest)  # So just before the drop, one more change reaches the leader alone.
    adding = cluster.background(cluster.call("vhost.add", via="a", name="other"))
    await until_at_once(lambda: not records, every_s=0.001)
    assert drops[0].catalog_index > deleted_at, "the story missed its moment"
    adding.cancel()
    cluster.kill("a" + leader)
    assert len(await orders.drain(via=rest[0])) == 5
