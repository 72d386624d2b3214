"""A declare or a publish gets a true answer, whenever the deletion of its queue falls."""

import asyncio
from unittest.mock import patch

import pytest
from pamqp.commands import Basic, Queue

from broker.hosting.led_queues import DRAIN, TOUCH
from broker.metadata.spreading import UNHEARD
from broker.peers import wire
from broker.protocol.errors import NotFound
from tests.simulation.steps.moments import until_at_once
from tests.simulator.amqp import AmqpClosed
from tests.simulator.cluster import story


def queue_on(machine):
    return machine.node.metadata.catalog.find_queue("/", "replies")


class HeldCalls:
    """A node's calls of one kind wait on their way, and `release` lets them go one by one."""

    def __init__(self, machine, kind):
        self.held = []
        calls = machine.node.calls

        async def call(node, request, *arguments, call=calls.call, **options):
            if request.name == kind.name and self.is_holding:
                self.held.append(released := asyncio.Event())
                await released.wait()
            return await call(node, request, *arguments, **options)

        calls.call, self.is_holding = call, True

    async def until_holding(self, count):
        await until_at_once(lambda: len(self.held) == count)
        self.is_holding = False

    def release(self):
        self.held.pop(0).set()


async def check_that_it_serves(amqp):
    await amqp.call(Basic.Consume(queue="replies"))
    assert await amqp.publish(b"reply", routing_key="replies", mandatory=True) == "ack"
    assert (await amqp.receive()).body == b"reply"


@story(seeds=2)
async def test_an_exclusive_queue_is_declared_as_that_of_a_lost_connection_goes(cluster):
    old, new = await cluster.amqp("a"), await cluster.amqp("a")
    declare = Queue.Declare(queue="replies", exclusive=True)
    await old.call(declare)
    drains = HeldCalls(cluster["a"], DRAIN)
    old.abort()
    await until_at_once(lambda: drains.held)
    declaring = cluster.background(new.call(declare))
    await drains.until_holding(2)
    drains.release()
    await cluster.until(lambda: not queue_on(cluster["a"]))
    drains.release()
    await declaring
    await check_that_it_serves(new)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story()
async def test_a_declare_succeeds_though_its_queue_is_deleted_before_the_answer(cluster, kind):
    amqp, touches = await cluster.amqp("a"), HeldCalls(cluster["a"], TOUCH)
    declare = Queue.Declare(queue="replies", durable=True, arguments={"x-queue-type": kind})
    declaring = cluster.background(amqp.call(declare))
    await touches.until_holding(1)
    await cluster.call("queue.delete", via="b", name="replies")
    touches.release()
    assert (await declaring).queue == "replies"
    assert not queue_on(cluster["a"])


@story(seeds=2)
async def test_a_declare_that_came_second_makes_the_queue_again_if_that_has_ended(cluster):
    first, second = await cluster.amqp("a"), await cluster.amqp("a")
    declare = Queue.Declare(queue="replies", auto_delete=True)
    touches = HeldCalls(cluster["a"], TOUCH)
    declaring = [cluster.background(amqp.call(declare)) for amqp in (first, second)]
    await touches.until_holding(2)
    await cluster.call("queue.delete", via="b", name="replies")
    touches.release()
    touches.release()
    await asyncio.gather(*declaring)
    await check_that_it_serves(second)


@story()
async def test_a_node_that_has_yet_to_hear_of_the_queue_does_not_take_it_for_deleted(cluster):
    via = next(it for it in "abc" if not cluster[it].replicas[wire.CATALOG].leader)
    amqp = await cluster.amqp(via)
    with (
        patch.object(cluster[via].node.metadata.catalog_state, "_apply"),
        pytest.raises(AmqpClosed, match=UNHEARD),
    ):
        await amqp.call(Queue.Declare(queue="replies", durable=True))


@pytest.mark.parametrize(("mandatory", "outcome"), [(False, "ack"), (True, "nack")])
@story()
async def test_a_publish_that_the_deletion_overtakes(cluster, mandatory, outcome):
    await cluster.declare("replies", node="b")
    amqp = await cluster.amqp("a")
    with patch.object(cluster["b"].node.led_queues, "_pass_on") as swallowed:
        answer = amqp.publish(b"late", routing_key="replies", mandatory=mandatory)
        await cluster.until(lambda: swallowed.called)
        await cluster.call("queue.delete", via="c", name="replies")
    assert await answer == outcome


@story(nodes=1)
async def test_an_error_about_a_deleted_queue_names_its_id(cluster):
    await cluster.declare("replies")
    queue_id = cluster.queue_id("replies")
    await cluster.call("queue.delete", name="replies")
    with pytest.raises(NotFound, match=f"^no queue with id {queue_id}$"):
        await cluster["a"].node.forwarders.call_leader(TOUCH(queue_id, False, False))
