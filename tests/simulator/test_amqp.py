"""The simulator's AMQP client tells a story what a stock client would be told."""

import pytest
from pamqp.commands import Basic, Queue

from tests.simulator.amqp import AmqpClosed
from tests.simulator.cluster import story


@story(nodes=1)
async def test_a_message_of_several_frames_is_confirmed_and_delivered(cluster):
    amqp = await cluster.amqp("a", frame_max=4096)
    await amqp.call(Queue.Declare(queue="orders", durable=True))
    body = cluster.random.randbytes(10_000)
    assert await amqp.publish(body, routing_key="orders", headers={"size": "large"}) == "ack"
    await amqp.call(Basic.Consume(queue="orders"))
    delivery = await amqp.receive()
    assert (delivery.body, delivery.headers) == (body, {"size": "large"})
    amqp.ack(delivery)
    await amqp.close()
    await cluster.until_shown("orders", messages=0)


@story(nodes=1)
async def test_every_way_in_which_a_publish_fails_is_told_apart(cluster):
    amqp = await cluster.amqp("a")
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    await amqp.call(Queue.Declare(queue="full", durable=True, arguments=full))
    assert await amqp.publish(b"1", routing_key="full") == "nack"
    assert await amqp.publish(b"2", routing_key="nowhere", mandatory=True) == "returned"
    cluster.kill("a")
    assert await amqp.publish(b"3", routing_key="full") == "lost"
    with pytest.raises(AmqpClosed):
        await cluster.amqp("a")


@story(nodes=1)
async def test_a_cancelled_consumer_and_a_closed_channel_are_reported(cluster):
    await cluster.declare("orders")
    amqp = await cluster.amqp("a")
    await amqp.call(Basic.Consume(queue="orders", consumer_tag="mine"))
    await cluster.call("queue.delete", name="orders")
    assert await amqp.receive() is None
    assert amqp.cancelled == ["mine"]
    with pytest.raises(AmqpClosed, match="404"):
        await amqp.call(Basic.Get(queue="orders"))
