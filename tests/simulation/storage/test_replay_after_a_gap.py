"""What a salvaged log says after a gap takes away no message that was confirmed."""

import asyncio

import msgpack
import pytest

from broker.client import BrokerError
from broker.queues.replicated import commands
from broker.storage.records import MARKER_BYTES
from broker.storage.segment import RECORDS_START
from tests.simulation.steps.conversion import convert
from tests.simulation.steps.damage import damage_the_checkpoint
from tests.simulation.steps.disks import IN_SEGMENTS, SMALL_FILES, newest_segment
from tests.simulation.storage.test_salvaged_queues import restart_fenced
from tests.simulator.cluster import story


async def repair(cluster):
    await restart_fenced(cluster)
    await cluster.call("queue.repair", name="orders", accept_loss=True)


async def empty(*queues):
    bodies = []
    for _ in range(6):
        for queue in queues:
            while message := await queue.get():
                bodies.append(message.body[:6])
                await message.ack()
        await asyncio.sleep(20)
    return bodies


async def with_a_full_target(cluster):
    await cluster.declare("dead", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    await cluster.declare("orders", arguments=arguments)
    client = await cluster.client()
    await client.queue("dead").publish(b"filler")
    return client.queue("orders"), client.queue("dead")


@IN_SEGMENTS
@story(nodes=1)
async def test_a_lost_death_takes_no_other_dead_letter_with_it(cluster):
    orders, dead = await with_a_full_target(cluster)
    await orders.publish_many([b"first", b"second"])
    first, second = await orders.get(), await orders.get()
    await asyncio.sleep(0.05)
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    start = disk.size(segment)
    await first.nack(requeue=False)
    await asyncio.sleep(0.05)
    stop = disk.size(segment)
    assert stop > start
    await second.nack(requeue=False)
    await asyncio.sleep(0.05)
    await (await dead.get()).ack()
    await cluster.until(lambda: len(cluster.replica("a", "orders").machine.outbox) == 1)
    await asyncio.sleep(0.05)
    await cluster.stop("a")
    disk.flip_bit(segment, stop - 2)
    await repair(cluster)
    assert b"second" in await empty(orders, dead)


@story(nodes=1, **SMALL_FILES)
async def test_a_lost_checkpoint_takes_no_dead_letter_with_it(cluster):
    orders, dead = await with_a_full_target(cluster)
    await orders.publish_many([b"first", b"second"])
    await (await orders.get()).nack(requeue=False)
    await asyncio.sleep(0.05)
    died_at = cluster.replica("a", "orders").log.last_index
    for _ in range(20):
        await orders.publish(bytes(3000))
    await cluster.until(lambda: cluster.replica("a", "orders").log.first_index > died_at)
    await asyncio.sleep(3)
    await (await orders.get()).nack(requeue=False)
    await asyncio.sleep(0.05)
    await (await dead.get()).ack()
    await cluster.until(lambda: len(cluster.replica("a", "orders").machine.outbox) == 1)
    await asyncio.sleep(0.05)
    await cluster.stop("a")
    damage_the_checkpoint(cluster["a"].disk, cluster.queue_files("a"))
    await repair(cluster)
    assert b"second" in await empty(orders, dead)


@IN_SEGMENTS
@pytest.mark.parametrize("checkpoint_lost", [False, True])
@story(nodes=1)
async def test_an_earlier_repair_does_not_close_a_later_gap(cluster, checkpoint_lost):
    arguments = {"x-max-length": 5, "x-overflow": "reject-publish"}
    await cluster.declare("orders", arguments=arguments)
    queue = (await cluster.client()).queue("orders")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await queue.publish(b"victim")
    victim_end = disk.size(segment)
    await (await queue.get()).ack()
    await asyncio.sleep(0.05)
    await queue.publish_many([b"purged"] * 5)
    await queue.purge()
    await cluster.stop("a")
    disk.flip_bit(segment, victim_end - 2)
    await repair(cluster)
    await queue.publish_many([b"wanted"] * 5)
    await cluster.stop("a")
    purge = b"\x94" + bytes([commands.Purge.kind])  # How its command starts.
    starts = {it: disk.read(it, 0, disk.size(it)).find(purge) for it in cluster.queue_files("a")}
    (segment,) = (it for it, at in starts.items() if at > 0 and it.endswith(".segment"))
    disk.flip_bit(segment, starts[segment] + 1)
    if checkpoint_lost:
        damage_the_checkpoint(disk, cluster.queue_files("a"))
    await repair(cluster)
    assert (await empty(queue)).count(b"wanted") == 5


async def with_a_refused_id(cluster):
    """Also returns where the record of the message that fills the queue ends."""
    queue = (await cluster.client()).queue("orders")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await queue.publish(b"victim")
    end = disk.size(segment)
    with pytest.raises(BrokerError, match=r"refus|full"):
        await queue.publish(b"nacked", message_id="x")
    return queue, segment, end


async def damage_and_repair(cluster, segment, offset):
    await cluster.stop("a")
    cluster["a"].disk.flip_bit(segment, offset)
    await repair(cluster)


@IN_SEGMENTS
@pytest.mark.parametrize(
    "lost", ["record", "classic again", "end", "overwritten end", "end and manifest"]
)
@story(nodes=1)
async def test_a_lost_persist_drops_no_message(cluster, lost):
    await cluster.declare("orders", type="classic")
    queue = (await cluster.client()).queue("orders")
    await queue.publish_many([b"wanted"] * 5, persistent=False)
    await queue.publish(b"synced")
    await convert(cluster, "quorum")
    await cluster.until_shown("orders", converting=False, state="running", type="quorum")
    assert not cluster.replica("a", "orders").machine.transient
    if lost == "classic again":
        await convert(cluster, "classic")
        await cluster.until_shown("orders", converting=False, state="running", type="classic")
    if "end" not in lost:
        await queue.publish(b"latest")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await cluster.stop("a")
    data = disk.read(segment, 0, disk.size(segment))
    marker = data[RECORDS_START:][:MARKER_BYTES]
    at = (data + marker).index(msgpack.packb([commands.Persist.kind]) + marker) + 1
    if lost == "overwritten end":
        disk.write(segment, at, [b"?" * (len(data) - at)])
    else:
        (disk.cut_short if "end" in lost else disk.flip_bit)(segment, at)
    if lost == "end and manifest":
        disk.flip_bit(f"{cluster.directory('orders')}/manifest", 40)
    await repair(cluster)
    assert (await empty(queue)).count(b"wanted") == 5


@IN_SEGMENTS
@story(nodes=1)
async def test_a_dropped_repeat_does_not_shift_the_window(cluster):
    await cluster.declare("orders", arguments={"x-dedup-window": 1000})
    queue = (await cluster.client()).queue("orders")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await queue.publish(b"victim", message_id="x")
    end = disk.size(segment)
    await asyncio.sleep(0.7)
    await queue.publish(b"repeat", message_id="x")
    await asyncio.sleep(0.7)
    await queue.publish(b"wanted", message_id="x")
    assert len(cluster.replica("a", "orders").machine.live) == 2
    await damage_and_repair(cluster, segment, end - 2)
    assert b"wanted" in await empty(queue)


@IN_SEGMENTS
@story(nodes=1)
async def test_a_refused_message_does_not_use_up_its_id(cluster):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    await cluster.declare("orders", arguments={"x-dedup-window": 600_000, **limit})
    queue, segment, end = await with_a_refused_id(cluster)
    await (await queue.get()).ack()
    await asyncio.sleep(0.1)
    await queue.publish(b"wanted", message_id="x")
    await damage_and_repair(cluster, segment, end - 2)
    assert b"wanted" in await empty(queue)


@IN_SEGMENTS
@pytest.mark.parametrize("is_accepted", [False, True])
@story(nodes=1)
async def test_a_refused_offer_of_a_dead_letter_stands_in_for_no_later_one(cluster, is_accepted):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    await cluster.declare("orders", arguments={**limit, "x-message-ttl": 60_000})
    to_orders = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders"}
    await cluster.declare("source", arguments=to_orders)
    client = await cluster.client()
    orders, source = client.queue("orders"), client.queue("source")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await orders.publish(b"filler")
    end = disk.size(segment)
    await source.publish(b"wanted")
    await (await source.get()).nack(requeue=False)
    await asyncio.sleep(50 if is_accepted else 5)
    if is_accepted:
        await (await orders.get()).ack()
        await cluster.until(lambda: not cluster.replica("a", "source").machine.live)
    await cluster.stop("a")
    await asyncio.sleep(15 if is_accepted else 100)  # The first offer's TTL has run out.
    disk.flip_bit(segment, end - 2)
    await repair(cluster)
    assert b"wanted" in await empty(orders, source)


@IN_SEGMENTS
@story(nodes=1)
async def test_an_id_that_was_refused_is_still_free_after_the_repair(cluster):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish", "x-message-ttl": 30_000}
    await cluster.declare("orders", arguments={"x-dedup-window": 600_000, **limit})
    queue, segment, end = await with_a_refused_id(cluster)
    await damage_and_repair(cluster, segment, end - 2)
    await asyncio.sleep(40)
    await queue.publish(b"wanted", message_id="x")
    assert b"wanted" in await empty(queue)


def files_of_orders(cluster):
    directory = cluster.directory("orders")
    return [it for it in cluster.queue_files("a") if it.startswith(f"{directory}/")]


@IN_SEGMENTS
@story(nodes=1, checkpoint_bytes=10_000)
async def test_a_lost_checkpoints_gap_is_not_taken_for_an_earlier_lost_end(cluster):
    await cluster.declare("dead", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    limit = {"x-max-length": 5, "x-overflow": "reject-publish"}
    await cluster.declare("orders", arguments=arguments | limit)
    client = await cluster.client()
    orders, dead = client.queue("orders"), client.queue("dead")
    await dead.publish(b"filler")
    await orders.publish(b"letter")
    await (await orders.get()).nack(requeue=False)
    await asyncio.sleep(0.05)
    await orders.publish(b"victim")
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await cluster.stop("a")
    disk.cut_short(segment, disk.size(segment) - 2)
    await repair(cluster)
    for _ in range(3):
        await orders.publish(b"wanted" + bytes(6000))
    await asyncio.sleep(0.3)  # A checkpoint, but not yet that of an idle queue.
    await cluster.stop("a")
    files = files_of_orders(cluster)
    damage_the_checkpoint(disk, files)
    await repair(cluster)
    assert (await empty(orders, dead)).count(b"wanted") == 3


@IN_SEGMENTS
@pytest.mark.parametrize("lost", ["file", "content and manifest"])
@story(nodes=1, **SMALL_FILES)
async def test_a_last_segment_that_is_wholly_lost_drops_no_earlier_message(cluster, lost):
    await cluster.declare("orders", type="classic")
    queue = (await cluster.client()).queue("orders")
    await queue.publish_many([b"wanted"] * 5, persistent=False)
    await queue.publish(bytes(21_000))
    await convert(cluster, "quorum")
    await cluster.until_shown("orders", converting=False, state="running", type="quorum")
    assert not cluster.replica("a", "orders").machine.transient
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    cluster.kill("a")
    if lost == "file":
        disk.delete(segment)
    else:
        disk.write(segment, 0, [b"?" * disk.size(segment)])
        disk.flip_bit(f"{cluster.directory('orders')}/manifest", 40)
    await repair(cluster)
    assert (await empty(queue)).count(b"wanted") == 5


@IN_SEGMENTS
@story(nodes=1, **SMALL_FILES)
async def test_a_log_that_starts_after_the_archives_ends_no_dead_letter(cluster):
    orders, dead = await with_a_full_target(cluster)
    disk, segment = cluster["a"].disk, newest_segment(cluster, "a", "orders")
    await orders.publish_many([b"first", b"second"] + [b"small"] * 100)
    await (await orders.get()).nack(requeue=False)
    await asyncio.sleep(0.05)
    await orders.publish(bytes(15_000))  # Keeps this segment whole.
    await (await orders.get()).nack(requeue=False)
    await asyncio.sleep(0.05)
    await (await dead.get()).ack()
    await cluster.until(lambda: len(cluster.replica("a", "orders").machine.outbox) == 1)
    await asyncio.sleep(0.05)
    assert newest_segment(cluster, "a", "orders") == segment
    while newest_segment(cluster, "a", "orders") == segment:
        await (await orders.get()).ack()
        await asyncio.sleep(0.01)
    await orders.publish(b"keeper")  # Its segment is rewritten.
    while await orders.get():
        pass
    for _ in range(30):
        await orders.publish(bytes(8000))
        await (await orders.get()).ack()
    await asyncio.sleep(10)
    await cluster.stop("a")
    files = files_of_orders(cluster)
    assert segment in files
    damage_the_checkpoint(disk, files)
    disk.flip_bit(f"{cluster.directory('orders')}/manifest", 40)
    await repair(cluster)
    assert b"second" in await empty(orders, dead)
