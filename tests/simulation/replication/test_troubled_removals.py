"""Whatever fails during a forced removal, it gives up no more than the operator did."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from broker.client import Unavailable
from broker.hosting.stores import Stores
from broker.peers import wire
from tests.simulation.replication.test_choice_of_heir import (
    FIVE,
    WIDE,
    one_lags,
    opening_slowly,
)
from tests.simulation.steps.repairs import (
    lose,
    repair,
    spoil,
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


@pytest.mark.parametrize("group", ["catalog", "membership"])
@story()
async def test_a_cluster_replica_that_fails_to_open_is_not_passed_over(cluster, group):
    await asyncio.sleep(3)  # So that b can check a login by itself.
    await cluster.stop("b")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="a")
    await cluster.stop("a")
    cluster.kill("c")
    disk = cluster["a"].disk
    spoil(disk, f"replicas/{group}")
    await cluster.start("ab")
    await cluster.until(lambda: cluster["b"].node.links.reachable(cluster["a"].node.id))
    with pytest.raises(Unavailable, match=f"node 'a' may have .* cannot open replicas/{group}"):
        await cluster.call("node.remove", via="b", name="c", force=True)
    del disk.read
    await cluster.call("node.remove", via="b", name="c", force=True)
    assert len(await orders.drain()) == 10


@pytest.mark.parametrize("fails", ["while it runs", "at a start"])
@story()
async def test_the_only_catalog_is_set_aside_only_if_it_is_in_memory(cluster, fails):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="a")
    cluster.kill("bc")
    node, error = cluster["a"].node, OSError(errno.EIO, "Input/output error")
    node.replicas.fence(node.replicas.hosted[wire.CATALOG], error)
    with patch.object(Stores, "revive", side_effect=error):
        if fails == "at a start":
            node.metadata.catalog_state.replica = None  # Its copy would have come from a peer.
            with pytest.raises(Unavailable, match="cannot open replicas/catalog"):
                await cluster.call("node.remove", via="a", name="b", force=True)
        else:
            await cluster.call("node.remove", via="a", name="b", force=True)
    for name in "bc" if fails == "at a start" else "c":
        await cluster.call("node.remove", via="a", name=name, force=True)
    await cluster.restart("a")
    assert len(await orders.drain()) == 10


@story()
async def test_a_forced_removal_does_not_salvage_a_replica_that_it_cannot_read_yet(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    await asyncio.sleep(90)
    directory, disk = cluster.directory("orders"), cluster["a"].disk
    await cluster.stop("a")
    cluster.kill("bc")
    spoil(disk, directory)
    await cluster.start("a")
    await asyncio.sleep(5)
    for name in "bc":
        removed = await cluster.call("node.remove", via="a", name=name, force=True)
        assert "stays down until" in removed["warnings"][-1]
    del disk.read
    await repair(cluster)
    assert len(await orders.drain()) == 10
