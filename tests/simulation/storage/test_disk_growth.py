"""Disk use follows live data, whatever holds one old message back."""

import asyncio

import pytest

from tests.simulation.steps.traffic import SEGMENT_BYTES, SMALL_FILES, pass_fifty_segments
from tests.simulator.cluster import story

EVERY_TYPE = pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])


async def restart_everything(cluster):
    cluster.power_cut(cluster.names)
    await cluster.restart(cluster.names)
    await cluster.settled("orders")


@EVERY_TYPE
@story(**SMALL_FILES)
async def test_an_unacked_message_does_not_pin_the_log(cluster, kind):
    await cluster.declare("orders", type=kind)
    queue = (await cluster.client()).queue("orders")
    await queue.publish(b"held")
    assert (await queue.get()).body == b"held"
    await pass_fifty_segments(cluster, queue)
    await asyncio.sleep(5)
    assert all(cluster[name].disk.used_bytes() < 3 * SEGMENT_BYTES for name in "abc")
    await restart_everything(cluster)
    again = await cluster.until(queue.get)
    assert (again.body, again.redelivered) == (b"held", True)


@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_low_priority_message_does_not_pin_the_log(cluster, kind):
    await cluster.declare("orders", type=kind, arguments={"x-max-priority": 5})
    queue = (await cluster.client()).queue("orders")
    await queue.publish(b"humble", priority=0)
    await pass_fifty_segments(cluster, queue, priority=5)
    await restart_everything(cluster)
    assert (await cluster.until(queue.get)).body == b"humble"


@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_delayed_message_does_not_pin_the_log(cluster, kind):
    await cluster.declare("orders", type=kind)
    queue = (await cluster.client()).queue("orders")
    await queue.publish(b"later", delay=20_000)
    await pass_fifty_segments(cluster, queue)
    await restart_everything(cluster)
    assert (await cluster.until(queue.get)).body == b"later"


@EVERY_TYPE
@story(**SMALL_FILES)
async def test_a_dead_letter_with_nowhere_to_go_does_not_pin_the_log(cluster, kind):
    arguments = {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "graveyard",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    await cluster.declare("orders", type=kind, arguments=arguments)
    client = await cluster.client()
    queue = client.queue("orders")
    await queue.publish(b"rejected")
    await (await queue.get()).nack(requeue=False)
    await pass_fifty_segments(cluster, queue)
    await restart_everything(cluster)
    graveyard = await client.declare_queue("graveyard", type="quorum")
    assert (await cluster.until(graveyard.get)).body == b"rejected"


@pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
@story(nodes=1, **SMALL_FILES)
async def test_a_restart_reads_only_what_follows_the_checkpoint(cluster, kind):
    orders = await cluster.declare("orders", type=kind)
    for _ in range(100):
        await orders.confirm(20, size=1000)
    cluster.kill("a")
    disk = cluster["a"].disk
    read_before = disk.bytes_read
    await cluster.restart("a")
    await cluster.settled("orders")
    assert disk.bytes_read - read_before < disk.used_bytes() / 5
    assert len(await orders.drain()) == 2000


@EVERY_TYPE
@pytest.mark.parametrize("every_s", [0.02, 0.3, None])
@story(segment_bytes_max=800_000, checkpoint_bytes=3_200_000)
async def test_a_capped_queue_gives_a_burst_back_whatever_follows(cluster, kind, every_s):
    def most_used():
        return max(cluster[name].disk.used_bytes() for name in "abc")

    async def trickle():
        while every_s:
            await queue.publish(b"drip")
            await asyncio.sleep(every_s)

    await cluster.declare("orders", type=kind, arguments={"x-max-length": 5})
    queue = (await cluster.client()).queue("orders")
    cluster.background(trickle())
    for _ in range(60):
        await queue.publish_many([bytes(10_000)] * 10)
    assert most_used() > 1_000_000
    await cluster.until(lambda: most_used() < 200_000, "the space to return", within_s=12)
