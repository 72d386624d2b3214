"""A node that has the only readable copy of a message, and another replica knows of its damage."""

import asyncio
import errno
from contextlib import suppress

import pytest

from broker.client import BrokerError, PreconditionFailed
from broker.control.mirroring import MirrorKeeper
from broker.hosting import scrubber
from broker.peers import wire
from tests.simulation.steps.damage import flip_a_bit, middle
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.removals import barred, fence, quorum_queue_on, try_to_remove
from tests.simulator.cluster import story
from tests.simulator.upheavals import SHORT_LOG


async def fill(traffic):
    for _ in range(30):
        await traffic.confirm(2, via="a", size=500)
    await asyncio.sleep(5)
    return traffic


async def mirrored(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    return await fill(await cluster.declare("orders", node="a"))


async def quorum(cluster):
    return await fill(await quorum_queue_on(cluster, "a", "b"))


def damage(cluster, queue, on="a"):
    prefix = cluster.directory(queue) + "/"
    flip_a_bit(cluster[on].disk, [it for it in cluster.queue_files(on) if it.startswith(prefix)])


async def report_damage(cluster):
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.


async def report_damage_and_bring_b_back(cluster):
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.settled("orders")


async def assert_b_can_be_removed_once_down(cluster):
    cluster.kill("b")
    await cluster.call("node.remove", via="c", name="b")
    assert barred(cluster, "c") == ["b"]


def leave(cluster, name, *, via, order="node.remove"):
    """As if it had begun to leave before the damage was found."""
    return cluster.call(order, via=via, name=name, force=True)


async def assert_nothing_is_lost(cluster, orders):
    if "b" not in barred(cluster, "a") and not cluster["b"].is_up:
        await cluster.restart("b")
    await cluster.until(
        lambda: cluster.logged("mended this node's replica of queue 'orders'"), within_s=200
    )
    assert len(await orders.drain(via="a")) == 60


@pytest.mark.parametrize(
    ("kind", "order"),
    [(mirrored, "node.remove"), (mirrored, "node.reset"), (quorum, "node.remove")],
)
@story(nodes=2, **SHORT_LOG)
async def test_a_running_node_leaves_only_after_the_mending(cluster, kind, order):
    orders = await kind(cluster)
    await report_damage_and_bring_b_back(cluster)
    await leave(cluster, "b", via="a", order=order)
    await cluster.until(lambda: barred(cluster, "a") == ["b"], within_s=200)
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_mirror_stays_while_its_master_cannot_be_mended_without_it(cluster):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="c", name="b")
    await cluster.restart("b")
    await cluster.until(lambda: cluster.logged("mended this"), within_s=200)
    cluster.kill("b")
    await cluster.call("node.remove", via="c", name="b")
    assert len(await orders.drain(via="c")) == 60


@story(nodes=3, **SHORT_LOG)
async def test_damage_counts_from_when_it_is_found(cluster, monkeypatch):
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    orders = await mirrored(cluster)
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("checking queue", on="a"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.
    await try_to_remove(cluster, "b", "c")
    monkeypatch.undo()
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_long_list_of_unmended_replicas_hides_none(cluster, monkeypatch):
    monkeypatch.setattr(wire, "FENCED_REPORTED_MAX", 1)  # That limit must not cut this list.
    await fill(await cluster.declare("other", node="a"))
    policy = {"ha-mode": "nodes", "ha-params": ["a", "b"]}
    await cluster.call("policy.set", name="ha", pattern="^orders$", definition=policy)
    orders = await fill(await cluster.declare("orders", node="a"))
    cluster.kill("b")
    damage(cluster, "other")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend queue 'orders'"), within_s=200)
    await asyncio.sleep(2)
    await try_to_remove(cluster, "b", "c")
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_an_unmended_queue_ties_down_no_stranger(cluster):
    await fill(await quorum_queue_on(cluster, "a", ""))
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await asyncio.sleep(2)
    await assert_b_can_be_removed_once_down(cluster)


@story(nodes=3, **SHORT_LOG)
async def test_a_running_node_stays_though_the_damaged_one_restarts(cluster):
    orders = await mirrored(cluster)
    await report_damage_and_bring_b_back(cluster)
    await cluster.restart("a")
    await cluster.ready()
    await leave(cluster, "b", via="c")
    await assert_nothing_is_lost(cluster, orders)


@pytest.mark.parametrize("how", ["remove", "replace"])
@story(nodes=3, **SHORT_LOG)
async def test_an_absent_node_stays_though_the_damaged_one_restarts(cluster, how):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    await cluster.restart("a")
    await cluster.until_shown("orders", via="c", leader="a")
    if how == "remove":
        await try_to_remove(cluster, "b", "c")
        await assert_nothing_is_lost(cluster, orders)
    else:
        cluster.wipe("b")
        cluster.background(cluster.start("b"))
        await asyncio.sleep(100)
        assert not barred(cluster, "c")


@story(nodes=2, dormant_after_s=5, **SHORT_LOG)
async def test_a_pass_that_a_waking_cuts_short_clears_no_damage(cluster, monkeypatch):
    orders = await quorum(cluster)
    await report_damage(cluster)
    await cluster.restart("b")
    node, queue_id = cluster["a"].node, cluster.queue_id("orders")
    await cluster.until(lambda: queue_id in node.dormant.rows)
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    begun, scrub_closed = [], node.stores.scrub_closed
    monkeypatch.setattr(node.stores, "scrub_closed", lambda p: begun.append(p) or scrub_closed(p))
    await cluster.until(lambda: begun or cluster.logged("mended this"), within_s=200)
    await leave(cluster, "b", via="a")  # This wakes the queue.
    monkeypatch.undo()
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_a_fenced_replica_stays_while_another_awaits_mending(cluster):
    orders = await mirrored(cluster)
    await report_damage_and_bring_b_back(cluster)
    answer = await leave(cluster, "b", via="c", order="node.reset")
    assert "until the scrub has mended queue 'orders'" in answer["warnings"][-1]
    await fence(cluster, "b")
    await asyncio.sleep(150)
    assert cluster.logged("mended this", on="a") or not barred(cluster, "c")
    await fence(cluster, "a")  # As reading the damaged message would.
    await asyncio.sleep(5)
    await cluster.call("queue.repair", via="c", name="orders", accept_loss=True)
    assert len(await orders.drain(via="c")) == 60


@story(nodes=4, **SHORT_LOG)
async def test_a_fenced_replica_that_was_replaced_ties_down_nobody(cluster):
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await fill(await cluster.declare("orders", node="a"))
    await report_damage(cluster)
    await cluster.restart("b")
    await cluster.until_shown("orders", synchronised=["a", "b"])
    await fence(cluster, "a")  # As reading the damaged message would.
    await mirror(cluster, "nodes", ["b", "c"], sync_mode="automatic")
    await cluster.until_shown("orders", lambda it: sorted(it["synchronised"]) == ["b", "c"])
    await cluster.call("node.remove", via="c", name="b")
    await cluster.until(lambda: barred(cluster, "c") == ["b"], within_s=300)
    assert len(await orders.drain(via="c")) == 60


async def assert_mended_before_it_left(cluster, orders, name):
    await cluster.until(lambda: name in barred(cluster, "a"), within_s=400)
    await cluster.until(lambda: cluster.logged("mended this", on="a"))
    assert len(await orders.drain(via="a")) == 60


@story(nodes=2, **SHORT_LOG)
async def test_a_classic_queue_moves_onto_a_bad_disk(cluster, monkeypatch):
    orders = await fill(await cluster.declare("orders", node="b"))
    # A long move: b may hand over only once a's scrub has reported the new copy's damage.
    hand_over = MirrorKeeper.hand_over

    async def later(keeper, *arguments):
        await cluster.until(
            lambda: cluster["b"].node.is_damaged_elsewhere(keeper._hosted), within_s=300
        )
        return await hand_over(keeper, *arguments)

    monkeypatch.setattr(MirrorKeeper, "hand_over", later)
    await cluster.call("node.remove", via="a", name="b")
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    damage(cluster, "orders")
    await cluster.until_shown("orders", leader="a", within_s=300)
    await asyncio.sleep(5)
    monkeypatch.undo()
    await assert_mended_before_it_left(cluster, orders, "b")


@pytest.mark.parametrize("change", ["to_quorum", "no_policy"])
@story(nodes=2, **SHORT_LOG)
async def test_a_queue_changes_type_while_its_mender_waits(cluster, change):
    orders = await mirrored(cluster)
    await report_damage_and_bring_b_back(cluster)
    answer = await leave(cluster, "b", via="a")
    assert "until the scrub has mended" in answer["warnings"][-1]
    if change == "to_quorum":
        await cluster.call("queue.convert", via="a", name="orders", type="quorum")
    else:
        await cluster.call("policy.delete", via="a", name="ha")
    await assert_mended_before_it_left(cluster, orders, "b")


@story(nodes=3, **SHORT_LOG)
async def test_a_mender_that_joined_after_the_damage_was_found(cluster):
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await fill(await cluster.declare("orders", node="b"))
    await cluster.stop("c")
    cluster.kill("b")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await cluster.restart("b")
    await cluster.until_shown("orders", leader="b")
    await cluster.restart("c")
    await cluster.ready()
    await mirror(cluster, "nodes", ["a", "b", "c"], sync_mode="automatic")
    await cluster.until_shown("orders", synchronised=["a", "b", "c"])
    await mirror(cluster, "nodes", ["a", "c"], sync_mode="automatic")
    await cluster.until_shown("orders", members=["a", "c"], synchronised=["a", "c"])
    assert not cluster.logged("mended this")
    await leave(cluster, "c", via="a")
    await assert_mended_before_it_left(cluster, orders, "c")


@story(nodes=3, dormant_after_s=5, **SHORT_LOG)
async def test_an_emptied_queue_that_sleeps_ties_down_nobody(cluster):
    await fill(await quorum_queue_on(cluster, "a", "bc"))
    cluster.kill("bc")
    damage(cluster, "orders")
    await cluster.until(lambda: cluster.logged("cannot mend"), within_s=200)
    await cluster.restart("bc")
    await cluster.ready()
    await cluster.call("queue.purge", via="a", name="orders")
    rows, queue_id = cluster["a"].node.dormant.rows, cluster.queue_id("orders")
    await cluster.until(lambda: queue_id in rows and rows[queue_id].whole)
    await asyncio.sleep(300)  # Several passes.
    await assert_b_can_be_removed_once_down(cluster)


@story(nodes=3, **SHORT_LOG)
async def test_a_waiting_mender_of_a_classic_queue_goes_down(cluster):
    orders = await mirrored(cluster)
    await report_damage_and_bring_b_back(cluster)
    await leave(cluster, "b", via="a")
    cluster.kill("b")
    await cluster.call("policy.delete", via="a", name="ha")
    await asyncio.sleep(3)
    await try_to_remove(cluster, "b", "c")
    assert not barred(cluster, "c")
    await cluster.restart("b")
    await assert_mended_before_it_left(cluster, orders, "b")


@story(nodes=3, **SHORT_LOG)
async def test_a_mirror_that_its_policy_drops_mends_the_master_before_it_goes(cluster):
    orders = await mirrored(cluster)
    await report_damage(cluster)
    await mirror(cluster, "nodes", ["a"])
    await cluster.restart("b")
    await assert_nothing_is_lost(cluster, orders)
    await cluster.until(lambda: not cluster.queue_files("b"), "b to erase its replica")


@pytest.mark.parametrize("kind", [mirrored, quorum])
@story(nodes=3, **SHORT_LOG)
async def test_an_invitation_replaces_no_mender_that_a_passing_error_has_stopped(cluster, kind):
    orders = await kind(cluster)
    await report_damage_and_bring_b_back(cluster)
    await asyncio.sleep(2)  # For a heartbeat.
    replicas = cluster["b"].node.replicas
    replicas.fence(replicas.hosted[cluster.queue_id("orders")], OSError(errno.EIO, "once"))
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, dormant_after_s=5, **SHORT_LOG)
async def test_an_invitation_erases_no_dormant_mender(cluster):
    orders = await quorum_queue_on(cluster, "a", "bc")
    await fill(orders)
    group = cluster.queue_id("orders")
    await cluster.until(lambda: group in cluster["b"].node.dormant.rows)
    await asyncio.sleep(3)
    await cluster.stop("b")
    damage(cluster, "orders")
    damage(cluster, "orders", on="c")
    await cluster.until(lambda: cluster.logged("cannot mend", on="a"), within_s=200)
    await cluster.call("queue.remove_member", via="a", name="orders", node="b")
    await cluster.until_shown("orders", members=["a", "c"])
    await cluster.restart("b")
    with suppress(BrokerError):  # It waits for the mending.
        await cluster.call("queue.add_member", via="a", name="orders", node="b")
    await asyncio.sleep(5)
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=2, **SHORT_LOG)
async def test_a_running_mender_stays_a_mirror_and_so_can_take_over(cluster):
    orders = await mirrored(cluster)
    await report_damage_and_bring_b_back(cluster)
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="a", name="b")
    await orders.confirm(10, via="a", size=500)
    assert not cluster.logged("mended this")
    assert len(await orders.drain(via="a")) == 70


@story(nodes=4, **SHORT_LOG)
async def test_an_only_copy_beyond_mending_ties_down_no_stranger(cluster):
    await mirrored(cluster)
    await report_damage(cluster)
    await cluster.call("node.remove", via="c", name="b", force=True)
    await asyncio.sleep(300)
    cluster.kill("d")
    await cluster.call("node.remove", via="c", name="d")
    assert barred(cluster, "c") == ["b", "d"]


@pytest.mark.parametrize(("worse", "better"), ["ab", "ba"])
@story(nodes=3, segment_bytes_max=8000, checkpoint_bytes=2000)
async def test_of_two_damaged_replicas_the_better_stays(cluster, worse, better):
    await mirrored(cluster)
    await asyncio.sleep(20)
    await cluster.restart("b")  # So that its scrub comes later than a's.
    await cluster.settled("orders")
    oldest = {
        name: min(it for it in cluster.queue_files(name) if it.endswith(".segment"))
        for name in "ab"
    }
    cluster[worse].disk.delete(oldest[worse])
    cluster[better].disk.flip_bit(oldest[better], cluster[better].disk.size(oldest[better]) // 2)
    await cluster.until(lambda: cluster.logged("cannot mend", on="a"), within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="c", name=better)


async def let_a_reader_meet_the_damage(cluster):
    with suppress(BrokerError):
        await cluster.call("queue.peek", via="c", name="orders", count=60)
    await cluster.until(lambda: cluster.logged("fenced this", on="a"), within_s=5)


async def with_nothing_cached_and_b_down(cluster):
    orders = await mirrored(cluster)
    cluster.kill("b")
    await cluster.restart("a")
    await cluster.until_shown("orders", via="c", leader="a")
    return orders


async def assert_b_stays(cluster, orders):
    await asyncio.sleep(2)  # For a heartbeat.
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="c", name="b")
    await assert_nothing_is_lost(cluster, orders)


@story(nodes=3, **SHORT_LOG)
async def test_damage_that_a_reader_has_met_outlasts_a_restart(cluster):
    orders = await with_nothing_cached_and_b_down(cluster)
    damage(cluster, "orders")
    await let_a_reader_meet_the_damage(cluster)
    await cluster.restart("a")
    await cluster.until_shown("orders", via="c", leader="a")
    await assert_b_stays(cluster, orders)


@pytest.mark.parametrize("code", [errno.EIO, errno.EBADMSG])
@story(nodes=3, **SHORT_LOG)
async def test_a_bad_block_that_a_reader_has_met_outlasts_the_reopening(cluster, monkeypatch, code):
    orders = await with_nothing_cached_and_b_down(cluster)
    disk, bad = cluster["a"].disk, middle(cluster.queue_files("a"), ".segment")
    read, block = disk.read, disk.size(bad) // 2

    def read_but_for_the_block(path, offset, size):
        if path == bad and offset <= block < offset + size:
            raise OSError(code, "a bad block")
        return read(path, offset, size)

    monkeypatch.setattr(disk, "read", read_but_for_the_block)
    await let_a_reader_meet_the_damage(cluster)
    await cluster.until_shown("orders", via="c", leader="a")
    await assert_b_stays(cluster, orders)


@story(nodes=3, dormant_after_s=5, **SHORT_LOG)
async def test_damage_in_a_dormant_replica_counts_at_once(cluster, monkeypatch):
    await fill(await quorum_queue_on(cluster, "a", "bc"))
    node, group = cluster["a"].node, cluster.queue_id("orders")
    await cluster.until(lambda: node.dormant.is_asleep(group))
    damage(cluster, "orders")
    monkeypatch.setattr(scrubber, "BYTES_PER_S", 2000)  # As if the backlog were 150 MB.
    hosted = node.replicas.hosted
    await cluster.until(lambda: group in hosted and hosted[group].is_being_mended, within_s=200)
    await asyncio.sleep(2)  # For a heartbeat.
    with pytest.raises(PreconditionFailed, match="awaits mending"):
        await cluster.call("node.remove", via="c", name="b")
