"""`request` and `serve`, with pika at the other end."""

import asyncio

import pika
import pytest

from broker.client import connect

DIRECT = "amq.rabbitmq.reply-to"


@pytest.fixture
def channel(shared_cluster):
    with pika.BlockingConnection(
        pika.URLParameters(shared_cluster.nodes[1].amqp_url)
    ) as connection:
        yield connection.channel()


async def test_a_pika_server_answers_a_request(shared_cluster, channel):
    def answer_one():
        delivery, properties, body = next(channel.consume(queue.name, inactivity_timeout=30))
        echoed = pika.BasicProperties(correlation_id=properties.correlation_id)
        channel.basic_publish("", properties.reply_to, body.upper(), echoed)
        channel.basic_ack(delivery.delivery_tag)

    async with connect(shared_cluster.url) as client:
        queue = await client.declare_queue()
        reply, _ = await asyncio.gather(queue.request(b"hello"), asyncio.to_thread(answer_one))
    assert reply.body == b"HELLO"


@pytest.mark.parametrize("is_direct", [True, False])
async def test_a_pika_caller_gets_replies_and_failures(shared_cluster, channel, is_direct):
    def ask(*bodies):
        route = DIRECT if is_direct else channel.queue_declare("", exclusive=True).method.queue
        replies = []
        channel.basic_consume(route, lambda *delivery: replies.append(delivery[2:]), auto_ack=True)
        for body in bodies:
            properties = pika.BasicProperties(reply_to=route, correlation_id=body)
            channel.basic_publish("", queue.name, body, properties)
        while len(replies) < len(bodies):
            channel.connection.process_data_events(1)
        return [(each.correlation_id, each.headers, body) for each, body in replies]

    async with connect(shared_cluster.url) as client:
        queue = await client.declare_queue()
        serving = asyncio.create_task(queue.serve(lambda message: [8 // message.json()]))
        good, bad = await asyncio.to_thread(ask, "2", "0")
    await serving
    assert good == ("2", None, b"[4]")
    assert bad[0] == "0" and bad[1]["x-error"].startswith("ZeroDivisionError")
