"""A client that outlives its cluster settles nothing in the one that takes over its address."""

from broker.backup.restoring import restore
from tests.simulation.sessions.test_backups import backup_of
from tests.simulation.steps.messages import drain
from tests.simulator.cluster import USER, story


async def replace(cluster):
    cluster.kill("a")
    cluster.wipe("a")
    await cluster.restart("a")


@story(nodes=1)
async def test_an_ack_of_an_old_delivery_removes_no_new_message(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish(b"old")
    held = await queue.get()
    await replace(cluster)
    await client.declare_queue("q")
    await queue.publish(b"new")
    await (await queue.get()).nack()
    await held.ack()
    assert await drain(queue) == [b"new"]


@story(nodes=1)
async def test_an_ack_of_an_old_delivery_removes_no_restored_message(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish_many([b"1", b"2", b"3"])
    await (await queue.get()).ack()
    held = await queue.get()
    assert (await queue.show())["messages"] == 2
    file = await backup_of(client.call)
    await replace(cluster)
    await restore(client.call, file, user=USER)
    for message in [await queue.get(), await queue.get()]:
        await message.nack()
    await held.ack()
    assert await drain(queue) == [b"2", b"3"]
