"""A client that has left costs its node nothing more."""

import asyncio

from pamqp import frame
from pamqp.commands import Basic

from broker.protocol.message import REPLY_TO
from tests.simulation.steps.messages import ignore_the_alarm
from tests.simulator.cluster import story


@story(nodes=1)
async def test_publishes_that_were_held_for_it_stop_counting_as_input(cluster):
    await cluster.declare("orders", type="classic")
    client, inflow = await cluster.client("a"), cluster["a"].node.backend.inflow
    cluster.world.resident_bytes["a"] = 1 << 51
    await ignore_the_alarm(cluster, client)
    publishing = asyncio.ensure_future(client.queue("orders").publish(bytes(100_000)))
    await cluster.until(lambda: inflow.held_bytes() > 100_000)
    cluster.network.cut("client", "a", drop=True)
    await cluster.until(lambda: not len(cluster["a"].node.backend.sessions))
    assert inflow.held_bytes() == 0
    cluster.heal()
    del cluster.world.resident_bytes["a"]
    await publishing


@story(nodes=1)
async def test_a_reply_consumer_that_it_asked_for_as_it_was_closed_is_not_kept(cluster):
    amqp = await cluster.amqp("a")
    methods = Basic.Consume(queue=REPLY_TO, no_ack=True), Basic.Publish(immediate=True)
    node_end, one_read = amqp._transport.peer, b"".join(frame.marshal(it, 1) for it in methods)
    node_end.context.run(node_end.get_protocol().data_received, one_read)
    await cluster.until(lambda: amqp.closed)
    assert not cluster["a"].node.backend.messaging.replies._waiting
