"""Making messages, counting them and taking them out."""

import asyncio


def numbered(count, size=0):
    return [(b"%d" % number).ljust(size) for number in range(count)]


async def drain(queue, idle=1):
    bodies = []
    async with queue.consume(idle=idle) as messages:
        async for message in messages:
            bodies.append(message.body)
            await message.ack()
    return bodies


async def counts(queue):
    shown = await queue.show()
    return shown["messages_ready"], shown["messages_unacknowledged"]


async def take(messages, count):
    async with asyncio.timeout(60):
        return [await anext(messages) for _ in range(count)]


async def ignore_the_alarm(cluster, *clients):
    """Have them publish as if they had not heard of it yet, so that their node must hold that."""
    for client in clients:
        await cluster.until(lambda client=client: client.blocked)
        client._context.link.connection.blocked = None


async def lose_a_confirm_and_the_power(cluster, queue, messages):
    """Node a delivers a transient message and goes down. Returns its unanswered publish."""
    await queue.publish(b"first")
    await (await anext(messages)).ack()
    await asyncio.sleep(1)
    cluster.cut("a", ["client"], one_way=True, drop=True)
    publishing = asyncio.ensure_future(queue.publish(b"once", persistent=False))
    message = await anext(messages)
    cluster.power_cut("a")
    await message.ack()
    return publishing
