"""An ack that outlives its consumer removes its own message, and after a repair no other."""

import asyncio

from pamqp.commands import Basic, Channel

from broker.protocol.message import PRODUCER_IDLE_S
from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of


async def repair_without(cluster, lost, heir):
    group = group_of(cluster.replica(lost, "orders"))
    cluster.kill(lost)
    await cluster.until_shown("orders", via=heir, leader=None)
    await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    cluster.invariants.forgive(group)


async def repaired_once(cluster):
    """A classic queue on b, in the term in which its next repair will begin."""
    await cluster.declare("orders", node="a", arguments={"x-consumer-timeout": 500})
    await repair_without(cluster, "a", "b")
    await cluster.restart("b")
    await cluster.settled("orders", via="b")


async def another_takes_its_number(cluster):
    """Returns with the other message delivered once, and back in the queue."""
    number = cluster.replica("b", "orders").machine.queued.first
    await repair_without(cluster, "b", "c")
    queue = (await cluster.client("c")).queue("orders")
    await queue.publish(b"later")
    await (await queue.get()).nack()
    assert cluster.replica("c", "orders").machine.queued.first == number


@story(nodes=5, **SLEEPY)
async def test_an_ack_that_comes_after_a_sleep_and_a_repair_removes_no_later_message(cluster):
    await repaired_once(cluster)
    amqp = await cluster.amqp("d")
    await amqp.publish(b"given up", routing_key="orders")
    await amqp.call(Basic.Consume(queue="orders"))
    held = await amqp.receive()
    await asyncio.sleep(PRODUCER_IDLE_S)  # A classic queue stays awake that long after a restart.
    await asleep(cluster, messages=1)
    directory = cluster["d"].node.directory
    await cluster.until(lambda: not directory.has_leader(cluster.queue_id("orders")))
    await (await cluster.client("b")).queue("orders").peek()
    await another_takes_its_number(cluster)
    amqp.ack(held)
    await amqp.call(Channel.Close(200, "", 0, 0))
    assert (await cluster.show("orders", via="c"))["messages"] == 1


@story(nodes=5)
async def test_an_ack_over_a_new_connection_after_a_repair_removes_no_later_message(cluster):
    await repaired_once(cluster)
    queue = (await cluster.client("d")).queue("orders")
    await queue.publish(b"given up")
    held = await queue.get()
    cluster.network.break_links("client", "d")
    await another_takes_its_number(cluster)
    await held.ack()
    assert (await queue.show())["messages"] == 1
    later = await queue.get()
    cluster.network.break_links("client", "d")
    await cluster.until_shown("orders", via="c", messages_ready=1)
    await later.ack()
    assert (await queue.show())["messages"] == 0
