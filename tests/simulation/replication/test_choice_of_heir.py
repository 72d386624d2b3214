"""A forced repair goes on from the best replica in reach, even one that is not running."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from broker.client import Unavailable
from broker.hosting.queue_replicas import QueueReplicas
from broker.hosting.stores import Stores
from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulation.steps.disks import IN_SEGMENTS, newest_segment
from tests.simulation.steps.repairs import (
    lose,
    mirror_on,
    repair,
    repair_without,
    spoil,
)
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of

# Five replicas, so that two are a minority, on enough nodes for the cluster to outlast the rest.
WIDE = {"nodes": 7}
FIVE = {"x-quorum-initial-group-size": 5}


async def one_lags(cluster):
    """Returns the traffic, a node that has all of it, one that is down and lags, and the rest."""
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=FIVE)
    best, lagging, *rest = (await cluster.show("orders"))["members"]
    await cluster.stop(lagging)
    await orders.confirm(10, via=best)
    return orders, best, lagging, "".join(rest)


def opening_slowly():
    prepare = QueueReplicas._prepare

    async def prepare_slowly(queue_replicas, queue_id):
        await asyncio.sleep(5)
        return await prepare(queue_replicas, queue_id)

    return patch.object(QueueReplicas, "_prepare", prepare_slowly)


@story(**WIDE)
async def test_it_waits_for_a_node_that_is_still_opening_its_queues(cluster):
    orders, best, lagging, rest = await one_lags(cluster)
    await lose(cluster, rest, returning=lagging)
    with opening_slowly():
        await cluster.restart(best)
        await repair(cluster)
    assert len(await orders.drain()) == 10


@pytest.mark.parametrize("trouble", ["full", "stalled"])
@story(**WIDE, **SLEEPY)
async def test_it_is_refused_while_a_replica_cannot_wake(cluster, trouble):
    orders, best, lagging, rest = await one_lags(cluster)
    await asleep(cluster)
    await lose(cluster, rest, returning=lagging)
    disk = cluster[best].disk
    capacity = disk.capacity
    if trouble == "full":
        disk.capacity = disk.used_bytes() // 2
    else:
        disk.stall()
    with pytest.raises(Unavailable, match=f"node '{best}' may have the best replica"):
        await repair(cluster)
    if trouble == "full":
        removed = await cluster.call("node.remove", via=lagging, name=rest[0], force=True)
        assert "stays down until `queue repair" in removed["warnings"][0]
    disk.capacity = capacity
    disk.resume()
    await cluster.until(lambda: repair(cluster))
    assert len(await orders.drain()) == 10


@IN_SEGMENTS
@story(nodes=5, publish_timeout_s=1.0)
async def test_a_forced_removal_prefers_a_replica_that_only_failed_a_write(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    _, lagging, lost = (await cluster.show("orders"))["members"]
    cluster.kill(lagging)
    await orders.confirm(10, via="a")
    await asyncio.sleep(3)
    cluster["a"].disk.fail_next_sync()
    await orders.publish(1, via="a")
    await lose(cluster, lost, returning=lagging)
    await cluster.call("node.remove", name=lost, force=True)
    assert len(await orders.drain()) >= 10


@story()
async def test_an_empty_newcomer_does_not_outrank_a_mirror_that_lacks_the_backlog(cluster):
    orders = await cluster.declare("orders", node="a")
    group = group_of(cluster.replica("a", "orders"))
    await (await cluster.client()).queue("orders").publish(b"backlog")
    pair = {"ha-mode": "nodes", "ha-params": ["a", "b"], "ha-sync-mode": "manual"}
    pair |= {"ha-promote-on-failure": "when-synced"}
    await cluster.call("policy.set", name="ha", pattern="orders", definition=pair)
    await cluster.until_shown("orders", online=["a", "b"])
    await orders.confirm(10)
    await cluster["c"].host.spawn(cluster["c"].node.replicas.invite(group[1], 1, 0))
    cluster.kill("a")
    await cluster.until_shown("orders", leader=None)
    assert await repair(cluster) == {"messages": 10, "messages_lost": 1}


@pytest.mark.parametrize(("backlog", "later", "saved"), [(2, 20, 20), (20, 2, 20)])
@story()
async def test_of_an_old_whole_mirror_and_a_new_partial_one_the_fuller_goes_on(
    cluster, backlog, later, saved
):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await orders.confirm(backlog, via="a")
    await mirror_on(cluster, "abc")
    cluster.kill("b")
    await orders.confirm(later, via="a")
    await lose(cluster, "a", returning="b")
    assert (await repair(cluster))["messages"] == saved


@pytest.mark.parametrize("restarts", [False, True])
@story()
async def test_messages_that_were_acked_since_do_not_count_for_an_old_mirror(cluster, restarts):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await orders.confirm(30, via="a")
    await mirror_on(cluster, "abc")
    cluster.kill("b")
    await orders.confirm(20, via="a")
    await orders.consume(29, via="a", prefetch=1)
    await cluster.until(lambda: cluster.replica("c", "orders").backfill.missing_count == 1)
    await lose(cluster, "a", returning="b")
    if restarts:  # The acks are then in its log, but not applied.
        await cluster.restart("c")
        await cluster.ready()
    assert await repair(cluster) == {"messages": 20, "messages_lost": 1}


@story(nodes=5)
async def test_other_messages_under_the_same_numbers_do_not_count_for_an_abandoned_replica(cluster):
    orders = await cluster.declare("orders", node="a")
    await repair_without(cluster, "a", via="b")
    await cluster.restart("b")
    await orders.confirm(30, via="b")
    first = cluster.replica("b", "orders").machine.live.first
    await repair_without(cluster, "b", via="c")
    await orders.confirm(1, via="c")
    assert cluster.replica("c", "orders").machine.live.first == first
    await mirror_on(cluster, "cd")
    await orders.confirm(20, via="c")
    await lose(cluster, "c", returning="b")
    assert await repair(cluster, via="d") == {"messages": 20, "messages_lost": 1}


@story(nodes=5)
async def test_messages_that_a_repair_kept_count_for_an_abandoned_replica(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await orders.confirm(30, via="a")
    await cluster.stop("b")
    await cluster.until_shown("orders", online=["a"])
    await orders.confirm(1, via="a")
    await lose(cluster, "a", returning="b")
    await repair(cluster, via="b")
    await mirror_on(cluster, "bc")
    await orders.confirm(2, via="b")
    await lose(cluster, "b", returning="a")
    assert (await repair(cluster, via="c"))["messages"] == 31


@pytest.mark.parametrize("older", "bc")
@story()
async def test_of_two_partial_mirrors_the_fuller_goes_on(cluster, older):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1, via="a")
    await mirror_on(cluster, "a" + older)
    await orders.confirm(20, via="a")
    await mirror_on(cluster, "abc")
    await orders.confirm(2, via="a")
    cluster.kill("a")
    await cluster.until_shown("orders", leader=None)
    assert await repair(cluster) == {"messages": 22, "messages_lost": 1}


@pytest.mark.parametrize("becomes", ["quorum", "mirrored"])
@IN_SEGMENTS
@story()
async def test_unfinished_copies_do_not_outrank_their_damaged_source(cluster, becomes):
    orders = await cluster.declare("orders", node="c")
    for _ in range(10):
        await orders.confirm(10, size=10_000)
    await asyncio.sleep(5)
    await cluster.restart("c")
    await cluster.settled("orders")
    disk, segment = cluster["c"].disk, newest_segment(cluster, "c", "orders")
    disk.flip_bit(segment, disk.size(segment) // 3)
    if becomes == "quorum":
        await cluster.call("queue.convert", name="orders", type="quorum")
    else:
        everywhere = {"ha-mode": "all", "ha-sync-mode": "automatic"}
        await cluster.call("policy.set", name="ha", pattern="orders", definition=everywhere)
    await cluster.until_shown("orders", leader=None)
    assert await repair(cluster) == {"messages": 90, "messages_lost": 10}
    await cluster.until_shown("orders", messages=90, synchronised=list("abc"), converting=False)


@story(**WIDE)
async def test_a_replica_that_fails_to_open_is_not_passed_over(cluster):
    orders, best, lagging, rest = await one_lags(cluster)
    await lose(cluster, rest, returning=lagging)
    queue_id, revive = cluster.queue_id("orders"), Stores.revive

    async def fail_on_the_best(stores, group, path):
        if group == queue_id and stores is cluster[best].node.replicas._stores:
            raise OSError(errno.EIO, "Input/output error")
        return await revive(stores, group, path)

    with patch.object(Stores, "revive", fail_on_the_best):
        await cluster.restart(best)
        with pytest.raises(Unavailable, match=f"node '{best}' may have .* cannot open"):
            await repair(cluster)
    await repair(cluster)
    assert len(await orders.drain()) == 10


@IN_SEGMENTS
@story()
async def test_replicas_with_bad_blocks_are_passed_over_once_they_are_set_aside(cluster):
    orders = await cluster.declare("orders", type="quorum", node="c")
    await orders.confirm(10)
    directory = cluster.directory("orders")
    await cluster.stop("ab")
    for name in "ab":
        spoil(cluster[name].disk, directory)
    await cluster.restart("ab")
    with pytest.raises(Unavailable, match=f"cannot open {directory}"):
        await repair(cluster)
    for name in "ab":
        await cluster.stop(name)
        cluster[name].disk.rename(directory, f"{directory}.damaged-1")
        await cluster.restart(name)
    await repair(cluster)
    assert len(await orders.drain()) == 10
