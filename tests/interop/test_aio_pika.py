"""aio-pika, which confirms every publish and pipelines them."""

import asyncio
from contextlib import AsyncExitStack

import aio_pika
import pytest
from aio_pika.patterns import JsonRPC

from tests.interop.clients import QUORUM


@pytest.fixture
async def open_channel(ports):
    async with AsyncExitStack() as stack:

        async def open_at(at):
            connection = await aio_pika.connect(host="127.0.0.1", port=ports[at])
            await stack.enter_async_context(connection)
            return await connection.channel()

        yield open_at


async def test_pipelined_publishes_are_confirmed_and_consumed_in_order(open_channel, name):
    publisher, consumer = await open_channel(0), await open_channel(1)
    await consumer.set_qos(prefetch_count=50)
    queue = await consumer.declare_queue(name, durable=True, arguments=QUORUM)
    bodies = [b"%d" % number for number in range(300)]
    exchange = publisher.default_exchange
    await asyncio.gather(*(exchange.publish(aio_pika.Message(body), name) for body in bodies))
    received = []
    async with queue.iterator() as messages:
        async for message in messages:
            async with message.process():
                received.append(message.body)
            if len(received) == len(bodies):
                break
    assert received == bodies
    assert await queue.get(fail=False) is None


async def test_a_message_expires_into_a_headers_exchange(open_channel, name):
    channel = await open_channel(0)
    exchange = await channel.declare_exchange(name, "headers", auto_delete=True)
    expired = await channel.declare_queue(exclusive=True)
    await expired.bind(exchange, "", arguments={"x-match": "any", "from": "me"})
    await channel.declare_queue(name, durable=True, arguments={"x-dead-letter-exchange": name})
    message = aio_pika.Message(b"late", headers={"from": "me"}, expiration=0.05)
    await channel.default_exchange.publish(message, name)
    async with expired.iterator(no_ack=True) as messages:
        received = await anext(messages)
    assert (received.body, received.headers["x-first-death-reason"]) == (b"late", "expired")


async def test_the_rpc_pattern_works_across_nodes(open_channel, name):
    async def add(*, left, right):
        return left + right

    server, client = [await JsonRPC.create(await open_channel(at)) for at in (1, 2)]
    await server.register(name, add, auto_delete=True)
    assert await client.call(name, {"left": 2, "right": 3}) == 5
    await client.close()
    await server.close()
