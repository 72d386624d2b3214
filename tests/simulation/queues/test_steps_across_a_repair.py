"""A repair may use a number again, so a job that it interrupts stops short of other messages."""

from unittest.mock import patch

import pytest

from broker.backup.saving import Saved, save
from broker.client import PreconditionFailed
from tests.simulation.queues.test_late_acks import repair_without, repaired_once
from tests.simulation.sessions.test_backups import dying_to
from tests.simulator.cluster import story


async def with_one_message(cluster):
    await repaired_once(cluster)
    client = await cluster.client("d")
    await client.declare_queue("work", node="d", arguments=dying_to("orders"))
    await client.queue("work").publish(b"given up", message_id="poison")
    await die(cluster, client)
    return client


async def die(cluster, client):
    await (await client.queue("work").get()).nack(requeue=False)
    await cluster.until_shown("orders", via="d", messages=1)
    await cluster.until_shown("work", via="d", messages=0)


async def another_takes_its_number(cluster):
    number = cluster.replica("b", "orders").machine.queued.first
    await repair_without(cluster, "b", "c")
    client = await cluster.client("c")
    if not await client.queue("work").peek():
        await client.queue("work").publish(b"later")
    await die(cluster, client)
    assert cluster.replica("c", "orders").machine.queued.first == number


async def bodies(client):
    return [message.body for message in await client.queue("orders").peek(9)]


@story(nodes=5)
async def test_a_move_neither_reads_nor_removes_a_later_message(cluster):
    client = await with_one_message(cluster)
    step = await client.call("queue.next_waiting", name="orders")
    await another_takes_its_number(cluster)
    for operation in "queue.remove_waiting", "queue.read_waiting":
        with pytest.raises(PreconditionFailed, match="repaired"):
            await client.call(operation, name="orders", **step)
    assert await bodies(client) == [b"later"]
    step = await client.call("queue.next_waiting", name="orders")
    await client.call("queue.remove_waiting", name="orders", **step)
    assert await bodies(client) == []


@story(nodes=5)
async def test_a_redrive_takes_no_later_message(cluster):
    client = await with_one_message(cluster)
    step = await client.call("queue.choose_redrive", name="orders")
    await another_takes_its_number(cluster)
    with pytest.raises(PreconditionFailed, match="repaired"):
        await client.call("queue.redrive_chosen", name="orders", choice=step["choice"])
    assert (await client.queue("orders").redrive()).moved == 1


@pytest.mark.parametrize(("job", "wanted"), [("discard", {"message_id": "poison"}), ("purge", {})])
@story(nodes=5)
async def test_a_discard_or_a_purge_takes_no_later_message(cluster, job, wanted):
    async def held_up(request, check):
        if request.name == job:
            has_found.append(True)
            await cluster.until(lambda: is_repaired)
        return await call_leader(request, check)

    async def remove():
        with pytest.raises(PreconditionFailed, match="repaired"):
            await client.call(f"queue.{job}", name="orders", **wanted)

    client, has_found, is_repaired = await with_one_message(cluster), [], False
    forwarders = cluster["d"].node.forwarders
    call_leader = forwarders.call_leader
    with patch.object(forwarders, "call_leader", held_up):
        discarding = cluster.background(remove())
        await cluster.until(lambda: has_found)
        await another_takes_its_number(cluster)
        is_repaired = True
        await discarding
    assert await bodies(client) == [b"later"]


@story(nodes=5)
async def test_a_backup_fails_sooner_than_miss_a_letter_behind_its_cursor(cluster):
    async def repairing(operation, **arguments):
        if arguments.get("id") == cluster.queue_id("work") and "b" in cluster.running:
            await another_takes_its_number(cluster)
        return await client.call(operation, **arguments)

    client = await with_one_message(cluster)
    await client.queue("work").publish(b"confirmed before the backup")
    with pytest.raises(PreconditionFailed, match="repaired"):
        async for _ in save(repairing, Saved()):
            pass
