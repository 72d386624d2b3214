"""A get keeps its queue awake only while its message is held, or more gets follow."""

import asyncio

from pamqp.commands import Basic

from tests.simulation.control.test_dormancy import SLEEPY, TYPES, asleep
from tests.simulator.cluster import story


@TYPES
@story(**SLEEPY)
async def test_a_queue_sleeps_while_a_client_that_got_from_it_stays(cluster, kind):
    await cluster.declare("orders", type=kind, node="a")
    queue = (await cluster.client("b")).queue("orders")
    await queue.publish_many([b"first", b"second"])
    held = await queue.get()
    await asyncio.sleep(5)
    assert (await queue.show())["messages_unacknowledged"] == 1
    await held.ack()
    await asleep(cluster, messages=1)
    second = await queue.get()
    assert (second.body, second.redelivered) == (b"second", False)
    await second.ack()
    await asleep(cluster, messages=0)


@story(**SLEEPY)
async def test_a_queue_sleeps_after_an_amqp_get_that_found_nothing(cluster):
    await cluster.declare("orders")
    amqp = await cluster.amqp("b")
    for no_ack in False, True:
        await amqp.call(Basic.Get(queue="orders", no_ack=no_ack))
        await asleep(cluster)
