"""Whatever fails during a forced removal, it gives up no more than the operator did."""

import asyncio

import pytest

from broker.client import Unavailable
from tests.simulation.replication.test_choice_of_heir import (
    FIVE,
    WIDE,
    lose,
    one_lags,
    opening_slowly,
    repair,
)
from tests.simulator.cluster import story


def hold_repairs(machine):
    """Returns the event that the first sets on this node, and the one that lets them go on."""
    metadata, reached, release = machine.node.metadata, asyncio.Event(), asyncio.Event()

    async def swap_late(*arguments, swap=metadata.swap_record, **options):
        reached.set()
        await release.wait()
        return await swap(*arguments, **options)

    metadata.swap_record = swap_late
    return reached, release


def fail_next_change(state):
    async def fail(*_, **__):
        del state.change
        raise Unavailable("no answer came in time")

    state.change = fail


@pytest.mark.parametrize("trouble", ["deleted meanwhile", "stays down"])
@story(nodes=5)
async def test_a_forced_removal_goes_on_to_the_next_queue_when_one_repair_fails(cluster, trouble):
    arguments, queues = {"x-quorum-initial-group-size": 2}, {}
    for name in "first", "second":
        queues[name] = await cluster.declare(name, type="quorum", node="a", arguments=arguments)
        await queues[name].confirm(5)
    survivor = next(it for it in (await cluster.show("first"))["members"] if it != "a")
    via = cluster.others("a" + survivor)[0]
    cluster.kill("a")
    reached, release = hold_repairs(cluster[survivor])
    removing = cluster.background(cluster.call("node.remove", via=via, name="a", force=True))
    await reached.wait()
    if trouble == "stays down":
        fail_next_change(cluster[survivor].node.metadata.membership_state)
    else:
        await cluster.call("queue.delete", via=via, name="first")
    release.set()
    first, second = (await removing)["warnings"]
    assert trouble in first and "goes on from its replica" in second
    assert len(await queues["second"].drain(via=via)) == 5


@pytest.mark.parametrize("trouble", ["crash", "partition", "out of service"])
@story(**WIDE)
async def test_a_forced_removal_gives_up_no_replica_that_was_in_reach_as_it_began(cluster, trouble):
    await cluster.stop("fg")  # So that both queues get the same nodes.
    earlier = await cluster.declare("earlier", type="quorum", node="a", arguments=FIVE)
    await cluster.until_shown("earlier", synchronised=list("abcde"))
    orders, best, lagging, rest = await one_lags(cluster)
    await earlier.confirm(10, via=best)
    await cluster.restart("fg")
    await lose(cluster, rest, returning=lagging)
    reached, release = hold_repairs(cluster[best])
    removing = cluster.background(
        cluster.call("node.remove", via=lagging, name=rest[0], force=True)
    )
    await reached.wait()
    if trouble == "crash":
        cluster.kill(best)
    elif trouble == "partition":
        cluster.isolate(lagging)
    else:
        await cluster.call("node.stop", via=best, name=best)
    release.set()
    assert "stays down until `queue repair" in (await removing)["warnings"][-1]
    cluster.heal()
    await cluster.restart(best)
    await cluster.ready()
    await cluster.until(lambda: repair(cluster))
    assert len(await orders.drain()) == 10


@story()
async def test_force_for_a_running_node_does_not_give_up_its_queues_if_it_then_dies(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10)
    with opening_slowly():
        await cluster.restart("a")
        await cluster.until(lambda: cluster["b"].node.links.reachable(cluster["a"].node.id))
        removing = asyncio.create_task(cluster.call("node.remove", via="b", name="a", force=True))
        await asyncio.sleep(1)
        cluster.kill("a")
        with pytest.raises(Unavailable, match="has gone down meanwhile"):
            await removing
    await cluster.restart("a")
    assert len(await orders.drain()) == 10
