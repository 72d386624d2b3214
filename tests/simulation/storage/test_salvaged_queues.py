"""What `queue repair --accept-loss` saves from the damaged files of a queue's only replica."""

import asyncio
import errno
from unittest.mock import patch

import pytest

from broker.client import BrokerError
from tests.simulation.steps.damage import damage_the_checkpoint, flip_a_bit
from tests.simulation.steps.disks import IN_SEGMENTS, SMALL_FILES, newest_segment
from tests.simulator.cluster import story


async def stopped_with_a_hundred_messages(cluster):
    orders = await cluster.declare("orders")
    for _ in range(10):
        await orders.confirm(10, size=1000)
    await cluster.stop("a")
    return orders


async def with_a_bad_checkpoint(cluster):
    orders = await cluster.declare("orders")
    for _ in range(20):
        await orders.confirm(10, size=300)
    await orders.consume(35)
    await cluster.until(lambda: cluster.replica("a", "orders").log.first_index > 1)
    await asyncio.sleep(3)  # An idle replica checkpoints.
    for _ in range(5):
        await orders.confirm(2)
    await damage_the_checkpoint_and_restart(cluster)
    return orders


async def damage_the_checkpoint_and_restart(cluster):
    await cluster.stop("a")
    damage_the_checkpoint(cluster["a"].disk, cluster.queue_files("a"))
    await restart_fenced(cluster)


async def restart_fenced(cluster):
    await cluster.restart("a")
    return await cluster.until_shown("orders", lambda shown: "fenced" in str(shown["reason"]))


@IN_SEGMENTS
@story(nodes=1)
async def test_a_damaged_only_copy_waits_for_a_repair_that_accepts_the_loss(cluster):
    orders = await stopped_with_a_hundred_messages(cluster)
    disk = cluster["a"].disk
    (segment,) = [path for path in cluster.queue_files("a") if path.endswith(".segment")]
    disk.flip_bit(segment, disk.size(segment) // 2)
    shown = await restart_fenced(cluster)
    assert segment in shown["reason"]
    with pytest.raises(BrokerError, match="--accept-loss"):
        await cluster.call("queue.repair", name="orders")
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 90, "messages_lost": 10}
    await orders.confirm(5)
    assert len(await orders.consume()) == 95


@IN_SEGMENTS
@pytest.mark.parametrize(("share", "lost"), [(0.05, 10), (0.95, 10), (None, 60)])
@story(nodes=1)
async def test_what_either_end_of_the_log_lost_is_counted(cluster, share, lost):
    await stopped_with_a_hundred_messages(cluster)
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    if share:
        disk.flip_bit(segment, int(disk.size(segment) * share))
    else:
        disk.cut_short(segment, int(disk.size(segment) * 0.45))
    await restart_fenced(cluster)
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 100 - lost, "messages_lost": lost}


@IN_SEGMENTS
@story(nodes=1)
async def test_a_lost_purge_does_not_make_a_full_queue_refuse_what_it_confirmed(cluster):
    arguments = {"x-max-length": 5, "x-overflow": "reject-publish"}
    await cluster.declare("orders", arguments=arguments)
    queue = (await cluster.client()).queue("orders")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await queue.publish_many([b"purged"] * 5)
    start = disk.size(segment)
    await queue.purge()
    stop = disk.size(segment)
    await queue.publish_many([b"wanted"] * 5)
    await cluster.stop("a")
    disk.write(segment, start, [bytes(stop - start)])
    await restart_fenced(cluster)
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert [(await queue.get()).body for _ in range(10)][5:] == [b"wanted"] * 5


@story(nodes=1, **SMALL_FILES)
async def test_a_lost_checkpoint_loses_no_message_and_brings_back_no_acked_one(cluster):
    orders = await with_a_bad_checkpoint(cluster)
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 175, "messages_lost": 0}
    await orders.confirm(5)
    await cluster.restart("a")
    assert len(await orders.drain()) == 180


@story(nodes=1, **SMALL_FILES)
async def test_the_journal_supplies_bodies_from_before_the_checkpoint(cluster):
    orders = await with_a_bad_checkpoint(cluster)
    flip_a_bit(cluster["a"].disk, cluster.queue_files("a"))
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 175, "messages_lost": 0}
    assert len(await orders.consume()) == 175


@IN_SEGMENTS
@story(nodes=1, **SMALL_FILES)
async def test_bodies_that_were_lost_with_the_checkpoint_are_counted(cluster):
    orders = await with_a_bad_checkpoint(cluster)
    flip_a_bit(cluster["a"].disk, cluster.queue_files("a"))
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 165, "messages_lost": 10}
    assert len(await orders.consume()) == 165


@story(nodes=1, **SMALL_FILES)
async def test_messages_keep_their_priorities_and_delays_without_the_checkpoint(cluster):
    await cluster.declare("orders", arguments={"x-max-priority": 5})
    queue = (await cluster.client()).queue("orders")
    await queue.publish(b"late", delay=60_000, priority=5)
    await queue.publish(bytes(10_000))
    await queue.publish(b"urgent", priority=5)
    await asyncio.sleep(3)
    await damage_the_checkpoint_and_restart(cluster)
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    first, second = await queue.get(), await queue.get()
    assert (first.body, first.redelivered, second.body) == (b"urgent", True, bytes(10_000))
    assert await queue.get() is None
    assert (await cluster.until(queue.get, within_s=90)).body == b"late"


@IN_SEGMENTS
@story(nodes=1)
async def test_an_unreadable_sector_costs_only_the_records_in_it(cluster):
    await stopped_with_a_hundred_messages(cluster)
    disk, bad = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    sector, read = disk.size(bad) // 2 // 512 * 512, disk.read

    def read_with_a_bad_sector(path, offset, size):
        if path == bad and offset < sector + 512 and sector < offset + size:
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    with patch.object(disk, "read", read_with_a_bad_sector):
        await restart_fenced(cluster)
        repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired["messages"] >= 80
    assert repaired["messages"] + repaired["messages_lost"] == 100


@story(nodes=5, **SMALL_FILES)
async def test_a_deposed_leaders_entries_hide_no_message_that_only_the_journal_has(cluster):
    three = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=three)
    old = await cluster.leader_of("orders")
    rest = "".join(sorted(set((await cluster.show("orders"))["members"]) - {old}))
    await orders.confirm(3, via=old, size=8000)
    amqp = await cluster.amqp(old)
    cluster.isolate(old, drop=True)
    for _ in range(150):  # Its log grows longer than the next leader's will.
        amqp.publish(b"stale", routing_key="orders")
        await asyncio.sleep(0.004)
    await asyncio.sleep(3)
    cluster.kill(old)
    cluster.heal()
    await cluster.leader_of("orders", via=rest[0], other_than=old)
    for _ in range(8):
        await orders.confirm(10, via=rest[0], size=3000)
    await asyncio.sleep(20)
    await cluster.start(old)
    await cluster.settled("orders")
    await asyncio.sleep(1)
    for _ in range(5):
        await orders.confirm(1, via=rest[0])
    await asyncio.sleep(0.2)
    cluster.kill(old + rest)
    damage_the_checkpoint(cluster[old].disk, cluster.queue_files(old))
    cluster[old].disk.flip_bit(f"{cluster.directory('orders')}/manifest", 40)
    await cluster.start(old)
    await asyncio.sleep(8)
    await cluster.call("queue.repair", via=old, name="orders", accept_loss=True)
    queue = (await cluster.client(old)).queue("orders")
    async with queue.consume(prefetch=500, idle=2) as messages:
        assert len({message.body async for message in messages} - {b"stale"}) == 88
