"""A repair compares damaged replicas with the rest, by the messages that each would save."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from broker.client import Unavailable
from broker.control.survivor import Survivor
from broker.hosting.stores import Stores
from broker.replication.roster import Roster
from broker.storage.entry import CONFIG
from broker.storage.records import MARKER_BYTES, find_headers
from broker.storage.segment import RECORDS_START
from tests.simulation.steps.disks import IN_SEGMENTS, newest_segment
from tests.simulation.steps.repairs import (
    entries_in,
    lose,
    mirror_on,
    on_three,
    repair,
    repair_without,
    saved_by_repair,
    spoil,
)
from tests.simulator.cluster import story

pytestmark = IN_SEGMENTS


def damage(cluster, name, what):
    disk, directory = cluster[name].disk, cluster.directory("orders")
    segment = max((it for it in cluster.queue_files(name) if it.endswith("segment")), key=disk.size)
    if what == "record":
        disk.flip_bit(segment, disk.size(segment) // 3)
    elif what == "first record":
        disk.flip_bit(segment, 50_000)
    elif what == "late record":
        disk.flip_bit(segment, disk.size(segment) - 50_000)
    elif what == "most records":
        for offset in range(1000, disk.size(segment) - 150_000, 50_000):
            disk.flip_bit(segment, offset)
    else:
        for file in disk.list_directory(directory):
            if file.endswith(what):
                disk.flip_bit(f"{directory}/{file}", 40)


async def fill(orders, batches, via, wait_s=5):
    for _ in range(batches):
        await orders.confirm(10, size=10_000, via=via)
    await asyncio.sleep(wait_s)


async def two_survive(cluster, *, on_both, later, acked=0, order=1):
    """Returns the stopped nodes of the newest replica and of one that lags."""
    orders, lagging, newest, lost = await on_three(cluster, order)
    await fill(orders, on_both, newest)
    await cluster.stop(lagging)
    await fill(orders, later, newest)
    if acked:
        await orders.consume(acked, via=newest, prefetch=1)
        await asyncio.sleep(1)
    cluster.kill(lost)
    await cluster.stop(newest)
    return newest, lagging


@pytest.mark.parametrize(("what", "saved"), [("record", 110), ("checkpoint", 120)])
@story(nodes=5)
async def test_a_damaged_replica_goes_on_if_it_has_more_than_one_that_lags(cluster, what, saved):
    newest, lagging = await two_survive(cluster, on_both=2, later=10)
    damage(cluster, newest, what)
    assert await saved_by_repair(cluster, newest + lagging) == saved


@pytest.mark.parametrize("order", [1, -1])
@story(nodes=5)
async def test_of_two_damaged_replicas_the_fuller_goes_on(cluster, order):
    both = "".join(await two_survive(cluster, on_both=2, later=10, order=order))
    for name in both:
        damage(cluster, name, "manifest")
    assert await saved_by_repair(cluster, both) == 120


@pytest.mark.parametrize(("acked", "saved"), [(0, 60), (55, 10)])
@story(nodes=5)
async def test_what_damage_took_from_the_newest_counts_for_others_unless_acked(
    cluster, acked, saved
):
    newest, lagging = await two_survive(cluster, on_both=6, later=1, acked=acked)
    damage(cluster, newest, "most records")
    assert await saved_by_repair(cluster, newest + lagging) == saved


@pytest.mark.parametrize(("what", "saved"), [("record", 90), ("checkpoint", 100)])
@story()
async def test_an_abandoned_replica_does_not_overrule_a_damaged_successor(cluster, what, saved):
    orders = await cluster.declare("orders", node="a")
    await fill(orders, 12, "a")
    await cluster.stop("a")
    await cluster.until_shown("orders", leader=None)
    await repair(cluster, via="b")
    await fill(orders, 10, "b")
    await cluster.stop("b")
    damage(cluster, "b", what)
    assert await saved_by_repair(cluster, "ba") == saved


@story(nodes=5)
async def test_an_abandoned_replica_that_has_lost_its_roster_does_not_pass_for_current(cluster):
    orders = await cluster.declare("orders", node="a")
    await repair_without(cluster, "a", via="b")
    for _ in range(3):  # So that its term is above the next repair's.
        await cluster.restart("b")
        await cluster.settled("orders")
    await fill(orders, 12, "b")
    await repair_without(cluster, "b", via="c")
    await orders.confirm(1, via="c")
    await mirror_on(cluster, "cd")
    await orders.confirm(200, via="c")
    damage(cluster, "b", "checkpoint")
    await lose(cluster, "c", returning="b")
    assert (await repair(cluster, via="d"))["messages"] == 200


@story(nodes=5)
async def test_a_backlog_that_a_rebuilt_mirror_lacks_counts_for_an_abandoned_replica(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await fill(orders, 12, "a")
    await cluster.stop("b")
    await cluster.until_shown("orders", online=["a"])
    await orders.confirm(1, via="a")
    await lose(cluster, "a", returning="b")
    await repair(cluster, via="b")
    await mirror_on(cluster, "bc")
    await fill(orders, 5, "b")
    await cluster.stop("cb")
    damage(cluster, "c", "checkpoint")
    assert await saved_by_repair(cluster, "ca") == 121


@story(nodes=5)
async def test_acked_messages_do_not_count_for_a_laggard_when_the_newest_is_rebuilt(cluster):
    orders, newest, lagging, lost = await on_three(cluster)
    await fill(orders, 12, newest)
    await cluster.stop(lagging)
    await orders.consume(120, via=newest, prefetch=1)
    await fill(orders, 10, newest)
    await asyncio.sleep(5)
    cluster.kill(lost)
    await cluster.stop(newest)
    for what in "late record", "checkpoint":
        damage(cluster, newest, what)
    assert await saved_by_repair(cluster, newest + lagging) == 90


@story(nodes=5)
async def test_messages_whose_purge_was_lost_to_damage_do_not_count(cluster):
    orders, newest, lagging, lost = await on_three(cluster)
    await orders.confirm(50, via=newest)
    await cluster.call("queue.purge", name="orders")
    await fill(orders, 2, newest)
    await cluster.stop(lagging)
    await orders.confirm(1, via=newest)
    cluster.kill(lost)
    await cluster.stop(newest)
    disk, segment = cluster[newest].disk, newest_segment(cluster, newest, "orders")
    data = disk.read(segment, 0, disk.size(segment))
    marker = data[RECORDS_START : RECORDS_START + MARKER_BYTES]
    starts = [offset for offset, _ in find_headers(marker, data, RECORDS_START)]
    batch = next(at for at, start in enumerate(starts) if starts[at + 1] - start > 5000)
    for start in starts[batch - 2 : batch + 1]:  # The purge, its barrier and the next batch.
        disk.flip_bit(segment, start + 20)
    assert await saved_by_repair(cluster, newest + lagging) == 20


@story(nodes=5)
async def test_with_no_manifest_and_no_checkpoint_any_earlier_message_may_be_wanted(cluster):
    orders, newest, lagging, lost = await on_three(cluster)
    await fill(orders, 12, newest)
    await asyncio.sleep(5)
    await cluster.stop(lagging)
    await orders.confirm(1, via=newest)
    cluster.kill(lost)
    await cluster.stop(newest)
    for what in "first record", "checkpoint", "manifest":
        damage(cluster, newest, what)
    assert await saved_by_repair(cluster, newest + lagging) == 120


@story(nodes=5)
async def test_acks_between_a_gap_and_the_next_message_count(cluster):
    orders, lagging, newest, lost = await on_three(cluster)
    await fill(orders, 6, newest, wait_s=0.3)
    await cluster.stop(lagging)
    await orders.consume(60, via=newest, prefetch=1)
    await fill(orders, 1, newest, wait_s=0)
    cluster.kill(lost)
    await cluster.stop(newest)
    damage(cluster, newest, "most records")
    assert await saved_by_repair(cluster, newest + lagging) == 10


@story(nodes=7)
async def test_a_rebuilt_replica_is_current_if_a_current_roster_names_its_node(cluster):
    orders, heir, *others = await on_three(cluster)
    await repair_without(cluster, "".join(others), via=heir)
    await cluster.start("".join(others))
    await asyncio.sleep(30)
    newest, lagging = (it for it in (await cluster.show("orders"))["members"] if it != heir)
    await fill(orders, 2, heir)
    await cluster.stop(lagging)
    await fill(orders, 10, heir)
    cluster.kill(heir)
    await cluster.stop(newest)
    damage(cluster, newest, "checkpoint")
    assert await saved_by_repair(cluster, newest + lagging) == 120


@story(nodes=5)
async def test_what_a_rebuilt_heir_kept_counts_for_an_abandoned_replica(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await fill(orders, 12, "a", wait_s=10)
    await cluster.stop("b")
    await cluster.until_shown("orders", online=["a"])
    await orders.confirm(1, via="a")
    damage(cluster, "b", "checkpoint")
    await lose(cluster, "a", returning="b")
    assert (await repair(cluster, via="b"))["messages"] == 120
    await mirror_on(cluster, "bc")
    await orders.confirm(2, via="b")
    await lose(cluster, "b", returning="a")
    assert (await repair(cluster, via="c"))["messages"] == 121


def damage_the_roster_of_a_repair(cluster, name):
    disk, path = cluster[name].disk, newest_segment(cluster, name, "orders")
    entries = entries_in(disk, path)
    rosters = {at: it.command for at, it in entries.items() if it.kind == CONFIG and it.command}
    (at,) = (at for at, roster in rosters.items() if Roster.decode(roster).incarnation)
    disk.flip_bit(path, at + 20)


@story()
async def test_a_roster_from_before_a_repair_makes_no_replica_current(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await fill(orders, 3, "a")
    await cluster.stop("b")
    await cluster.until_shown("orders", online=["a"])
    await cluster.call("policy.delete", name="ha")
    await asyncio.sleep(3)
    await cluster.stop("a")
    damage(cluster, "a", "manifest")
    await cluster.start("a")
    await asyncio.sleep(8)
    await repair(cluster, via="a")
    for _ in range(2):  # Its term passes the one that the next repair starts.
        await cluster.restart("a")
        await cluster.settled("orders")
    await orders.confirm(5, via="a")
    await orders.consume(32, via="a", prefetch=1)
    await asyncio.sleep(3)
    await cluster.stop("a")
    await cluster.start("b")
    await asyncio.sleep(8)
    await repair(cluster, via="b")
    await orders.confirm(40, via="b")
    cluster.kill("b")
    damage_the_roster_of_a_repair(cluster, "b")
    assert await saved_by_repair(cluster, "ba") == 70


@pytest.mark.parametrize("trouble", ["full", "copies", "sync"])
@story(nodes=5)
async def test_a_replica_whose_salvage_fails_is_not_passed_over(cluster, trouble):
    newest, lagging = await two_survive(cluster, on_both=2, later=10)
    for what in "checkpoint", "record":
        damage(cluster, newest, what)
    await cluster.start(newest + lagging)
    await asyncio.sleep(8)
    disk = cluster[newest].disk
    capacity = disk.capacity
    if trouble == "sync":
        disk.fail_next_sync()
    else:  # The greater room takes the copies of the old files, but not the new ones too.
        disk.capacity = disk.used_bytes() + (100_000 if trouble == "full" else 1_800_000)
    with pytest.raises(Unavailable, match="cannot be salvaged"):
        await repair(cluster, via=lagging)
    assert not [it for it in disk.list_directory(cluster.directory("orders")) if "damaged" in it]
    disk.capacity = capacity
    await asyncio.sleep(20)
    assert (await repair(cluster, via=lagging))["messages"] == 110


@story(nodes=5)
async def test_a_damaged_replica_is_not_passed_over_for_one_whose_error_passes(cluster):
    newest, lagging = await two_survive(cluster, on_both=2, later=10)
    damage(cluster, newest, "checkpoint")
    queue_id, failures = cluster.queue_id("orders"), [True] * 100

    async def fail_on_the_laggard(stores, group, path, revive=Stores.revive):
        if failures and group == queue_id and stores is cluster[lagging].node.replicas._stores:
            failures.pop()
            raise OSError(errno.EIO, "Input/output error")
        return await revive(stores, group, path)

    with patch.object(Stores, "revive", fail_on_the_laggard):
        await cluster.start(newest + lagging)
        await asyncio.sleep(8)
        del failures[2:]  # It opens at the repair's third try.
        with pytest.raises(Unavailable, match="cannot open"):
            await repair(cluster, via=lagging)
        assert (await repair(cluster, via=lagging))["messages"] == 120


@story(nodes=5)
async def test_a_forced_removal_does_not_salvage_a_replica_that_fails_at_the_last(cluster):
    two = {"x-quorum-initial-group-size": 2}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=two)
    await fill(orders, 10, "a")
    await asyncio.sleep(90)
    _, lost = (await cluster.show("orders"))["members"]
    cluster.kill(lost)
    await cluster.until_shown("orders", leader=None, via="a")
    replicas, disk = cluster["a"].node.replicas, cluster["a"].disk

    async def fail_first(survivor, group, last_repair, go_on=Survivor._go_on_alone):
        spoil(disk, cluster.directory("orders"))
        replicas.fence(replicas.hosted[group], OSError(errno.EIO, "Input/output error"))
        await asyncio.sleep(0.05)
        return await go_on(survivor, group, last_repair)

    with patch.object(Survivor, "_go_on_alone", fail_first):
        removed = await cluster.call("node.remove", via="a", name=lost, force=True)
    assert "has failed meanwhile" in removed["warnings"][-1]
    del disk.read
    assert await repair(cluster, via="a") == {"messages": 100, "messages_lost": 0}


@story()
async def test_a_rebuilt_master_ranks_above_a_mirror_that_lags_by_one(cluster):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await fill(orders, 2, "a")
    await cluster.stop("b")
    await cluster.until_shown("orders", online=["a"])
    await orders.confirm(1, size=1_500_000, via="a")
    await asyncio.sleep(8)
    await cluster.stop("a")
    damage(cluster, "a", "checkpoint")
    assert await saved_by_repair(cluster, "ab") == 21


@story(nodes=5)
async def test_rewritten_archives_count_with_no_manifest_and_no_checkpoint(cluster):
    orders, newest, lagging, lost = await on_three(cluster)
    await fill(orders, 1, newest)
    await cluster.stop(lagging)
    await orders.confirm(300, size=10_000, via=newest)
    await orders.consume(260, via=newest, prefetch=1)
    await asyncio.sleep(15)
    cluster.kill(lost)
    await cluster.stop(newest)
    for what in "checkpoint", "manifest":
        damage(cluster, newest, what)
    assert await saved_by_repair(cluster, newest + lagging) >= 50


@story()
async def test_an_abandoned_replica_does_not_overrule_a_successor_with_archives_alone(cluster):
    orders = await cluster.declare("orders", node="a")
    await fill(orders, 6, "a")
    await cluster.stop("a")
    await cluster.until_shown("orders", leader=None)
    await repair(cluster, via="b")
    await orders.confirm(300, size=10_000, via="b")
    await orders.consume(260, via="b", prefetch=1)
    await asyncio.sleep(15)
    await cluster.stop("b")
    for what in "checkpoint", "manifest":
        damage(cluster, "b", what)
    assert await saved_by_repair(cluster, "ba") >= 40
    assert await cluster.leader_of("orders", via="b") == "b"


@pytest.mark.parametrize("lost", [["checkpoint"], ["checkpoint", "manifest"]], ids=" and ".join)
@story(nodes=5)
async def test_what_an_heir_with_archives_alone_kept_counts_for_an_abandoned_replica(cluster, lost):
    orders = await cluster.declare("orders", node="a")
    await mirror_on(cluster, "ab")
    await orders.confirm(300, size=10_000, via="a")
    cluster.kill("a")  # Before its checkpoint, so the messages are in its log.
    await cluster.leader_of("orders", via="b", other_than="a")
    await orders.consume(260, via="b", prefetch=1)
    await asyncio.sleep(15)
    await cluster.stop("b")
    for what in lost:
        damage(cluster, "b", what)
    kept = await saved_by_repair(cluster, "b")
    assert kept >= 40
    await mirror_on(cluster, "bc")
    await orders.confirm(2, via="b")
    await lose(cluster, "b", returning="a")
    assert (await repair(cluster, via="c"))["messages"] >= 40
