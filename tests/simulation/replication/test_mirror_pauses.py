"""A node that is only silent may come back, so nothing that it holds is given up meanwhile."""

import asyncio

import pytest

from broker.peers.absences import GONE_AFTER_S
from tests.simulation.steps.mirrors import mirror, with_unsynchronised_mirrors
from tests.simulator.cluster import story

SMALL = {"segment_bytes_max": 64 << 10, "checkpoint_bytes": 128 << 10}


async def pause_for(cluster, names, seconds):
    cluster.pause(names)
    await asyncio.sleep(seconds)
    cluster.resume(names)


@pytest.mark.parametrize("after_s", [0, 0.02, 1])
@story()
async def test_by_default_a_pause_of_the_master_costs_no_backlog(cluster, after_s):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1000)
    await mirror(cluster, "all")
    await asyncio.sleep(after_s)
    await pause_for(cluster, "a", 2)
    await cluster.until_shown("orders", synchronised=list("abc"), messages=1000, messages_lost=0)


@pytest.mark.parametrize("pause_s", [2, 30])
@story()
async def test_always_waits_for_a_master_that_is_only_silent(cluster, pause_s):
    orders = await with_unsynchronised_mirrors(cluster, promote_on_failure="always")
    cluster.pause("a")
    await asyncio.sleep(pause_s)
    reason = (await cluster.show("orders", via="b"))["reason"]
    cluster.resume("a")
    await cluster.until_shown("orders", leader="a", members=list("abc"), messages_lost=0)
    assert len(await orders.drain()) == 110
    assert "node 'a' is silent" in reason


@story()
async def test_always_promotes_the_oldest_mirror_after_a_minute_of_silence(cluster):
    await with_unsynchronised_mirrors(cluster, promote_on_failure="always")
    oldest, _ = (await cluster.show("orders"))["slave_nodes"]
    cluster.power_cut("a")
    await cluster.until_shown("orders", leader=oldest, messages_lost=100, within_s=GONE_AFTER_S + 9)


@story(nodes=5)
async def test_always_waits_for_a_synchronised_mirror_that_is_only_silent(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20)
    await mirror(cluster, "nodes", list("abc"), sync_mode="manual", promote_on_failure="always")
    await cluster.until_shown("orders", members=list("abc"), synchronised=["a", "b"])
    cluster.kill("a")
    await pause_for(cluster, "b", 10)
    await cluster.until_shown("orders", leader="b", messages=20, messages_lost=0)


@pytest.mark.parametrize(
    ("mode", "params", "absentee"),
    [
        ("all", None, "mirror"),
        ("all", None, "master"),
        ("exactly", 3, "mirror"),
        ("exactly", 2, "mirror"),
        ("exactly", 2, "master"),
    ],
)
@story(**SMALL)
async def test_under_manual_sync_a_replica_that_was_synchronised_closes_its_own_gap(
    cluster, mode, params, absentee
):
    await mirror(cluster, mode, params, sync_mode="manual")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20)
    members = (await cluster.show("orders"))["members"]
    away = members[absentee == "mirror"]
    cluster.pause(away)
    for _ in range(10):  # Enough that the log no longer reaches back to where it left.
        await orders.confirm(10, via=cluster.others(away), size=10_000)
    await asyncio.sleep(3)
    cluster.resume(away)
    shown = await cluster.until_shown("orders", members=members, synchronised=members)
    cluster.kill(shown["leader"])
    assert len(await orders.drain(via=away)) == 120


@story(**SMALL)
async def test_a_mirror_that_never_was_synchronised_fetches_nothing_on_its_return(cluster):
    orders = await with_unsynchronised_mirrors(cluster)
    cluster.pause("b")
    await orders.confirm(100, via="a", size=10_000)
    cluster.resume("b")
    await asyncio.sleep(10)
    await cluster.until_shown("orders", members=list("abc"), synchronised=["a"], syncing={})


@story()
async def test_a_mirror_that_was_replaced_in_full_is_deleted_on_its_return(cluster):
    await mirror(cluster, "exactly", 2)
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20)
    (away,) = (await cluster.show("orders"))["slave_nodes"]
    cluster.pause(away)
    await cluster.until_shown("orders", via="a", synchronised=list(cluster.others(away)))
    cluster.resume(away)
    await cluster.until(lambda: not cluster.queue_files(away))
    await cluster.until_shown("orders", synchronised=list(cluster.others(away)))


@pytest.mark.parametrize("nodes", [["a", "c"], ["c"]])
@story()
async def test_a_move_keeps_the_old_mirror_while_the_new_one_is_silent(cluster, nodes):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(50, size=20_000)
    for source in "ab":
        cluster.network.slow(source, "c", bytes_per_s=1_000_000)
    await mirror(cluster, "nodes", nodes)
    await asyncio.sleep(0.3)
    await pause_for(cluster, "c", 3)
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 50


@pytest.mark.parametrize(
    ("names", "members", "degraded"),
    [(["rabbit@x", "rabbit@y"], "a", 1), (["a", "rabbit@y"], "a", 1), (["a", "b"], "ab", 0)],
)
@story()
async def test_a_name_that_no_node_has_is_a_missing_mirror(cluster, names, members, degraded):
    await cluster.declare("orders", node="a")
    await mirror(cluster, "nodes", names)
    await cluster.until_shown("orders", synchronised=list(members))
    await asyncio.sleep(1)
    queues = cluster["a"].node.led_queues
    assert sum(map(queues.figures.is_degraded, queues.led.values())) == degraded
