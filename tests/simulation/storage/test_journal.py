"""What the shared journal costs a cluster, and what its faults do."""

import asyncio

import msgpack
import pytest

from broker.protocol.errors import Unavailable
from broker.storage.journal_files import frames
from tests.simulation.steps.disks import (
    EVERY_TYPE,
    REPLICATED,
    SMALL_FILES,
    no_room_for_queues,
    two_queues,
)
from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic

JOURNAL = "journal/0000000001.journal"


def damage_the_largest_frame_of(cluster, name, queue):
    disk, path = cluster[name].disk, cluster.directory(queue)
    data = disk.read(JOURNAL, 0, disk.size(JOURNAL))
    _, start = max(
        (end - start, start)
        for start, end, content in frames(data[16:24], data)
        if path in [record[1] for record in msgpack.unpackb(content)[2]]
    )
    disk.flip_bit(JOURNAL, start + 500)


@story()
async def test_many_queues_are_declared_and_elect_leaders_in_a_few_syncs(cluster):
    client, disk = await cluster.client("b"), cluster["b"].disk
    names, before = [f"q{number}" for number in range(150)], disk.syncs
    await asyncio.gather(*(client.declare_queue(it, type="quorum", node="a") for it in names))
    await asyncio.sleep(3)
    assert disk.syncs - before < 75
    before = disk.syncs
    cluster.kill("a")
    await asyncio.gather(*(client.queue(name).publish(b"after") for name in names))
    await asyncio.sleep(3)
    assert disk.syncs - before < 150


@REPLICATED
@story()
async def test_an_io_error_stops_the_node_and_its_peers_take_over(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="b")
    await asyncio.sleep(3)
    cluster["a"].disk.fail_next_sync()
    await orders.confirm(10, via="b")
    await cluster.until(lambda: not cluster["a"].is_up)
    assert "cannot write the journal" in cluster["a"].exit_reason
    await orders.confirm(10, via="b")
    await cluster.start("a")
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 30


@story(nodes=1)
async def test_damage_fences_only_the_queue_in_that_frame(cluster):
    orders = await cluster.declare("orders")
    await orders.confirm(10, size=1000)
    bills = await cluster.declare("bills")
    await bills.confirm(10)
    await orders.confirm(5)
    cluster.kill("a")
    damage_the_largest_frame_of(cluster, "a", "orders")
    await cluster.restart("a")
    assert len(await bills.drain()) == 10
    assert "damaged" in (await cluster.show("orders"))["reason"]
    repaired = await cluster.call("queue.repair", name="orders", accept_loss=True)
    assert repaired == {"messages": 5, "messages_lost": 10}


@REPLICATED
@story()
async def test_a_replica_that_the_journal_failed_is_rebuilt_from_its_peers(cluster, kind):
    queues = await two_queues(cluster, kind)
    cluster.kill("b")
    damage_the_largest_frame_of(cluster, "b", "orders")
    await cluster.restart("b")
    await cluster.until(lambda: cluster.logged("fenced", on="b"))
    await cluster.until_shown("orders", synchronised=list("abc"))
    await cluster.restart("b")
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(cluster.logged("fenced", on="b")) == 1
    cluster.kill("a")
    assert [len(await queue.drain(via="b")) for queue in queues] == [20, 20]


@pytest.mark.parametrize("power", [True, False])
@EVERY_TYPE
@story(nodes=1, seeds=2, **SMALL_FILES)
async def test_cuts_inside_rollovers_and_replays_lose_nothing(cluster, kind, power):
    queues = [await cluster.declare(name, type=kind) for name in ("orders", "bills")]
    machine = cluster["a"]
    async with queues[0].publishing(size=3000, every_s=0.02), queues[1].publishing(every_s=0.1):
        for _ in range(12):
            await asyncio.sleep(cluster.random.choice((0, 0.005, 0.01, 0.5, 0.5)))
            machine.disk.cut_during_next_job(lambda: cluster.kill("a"), power=power)
            await cluster.until(lambda: not machine.is_up)
            await cluster.start("a")
        await cluster.settled("orders")
    assert JOURNAL not in machine.disk.paths() and not cluster.logged("damaged")
    for queue in queues:
        await queue.drain()


@pytest.mark.parametrize("durable", [True, False])
@story(nodes=1)
async def test_transient_messages_that_are_soon_consumed_are_never_written(cluster, durable):
    queue = await (await cluster.client()).declare_queue("calls", type="classic", durable=durable)
    disk, written = cluster["a"].disk, []
    write = disk.write
    disk.write = lambda *call: (written.append(b"".join(call[2]).count(b"<call>")), write(*call))
    for _ in range(300):  # Three times what memory may hold.
        await queue.publish(b"<call>" + bytes(120_000), persistent=False)
        await (await queue.get()).ack()
    assert sum(written) <= (10 if durable else 0)  # Each checkpoint may find one still out.


@story(nodes=1)
async def test_a_queue_that_had_no_room_is_founded_after_a_later_one_and_a_restart(cluster):
    with no_room_for_queues(cluster["a"].disk), pytest.raises(Unavailable):
        await cluster.call("queue.declare", name="orders")
    with no_room_for_queues(cluster["a"].disk, cluster.directory("orders")):
        await cluster.declare("bills")
        await cluster.stop("a")
    await cluster.start("a")
    await cluster.until_shown("orders", state="running")
    await Traffic(cluster, "orders").confirm(5)
    await cluster.restart("a")
    await cluster.until_shown("orders", messages=5)
