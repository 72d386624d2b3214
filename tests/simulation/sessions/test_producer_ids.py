"""Connections that use the same producer id must not cost the others that share their node."""

import asyncio

from broker.forwarding import forwarder as route
from broker.forwarding.chain import Source
from broker.forwarding.sender import Sender
from broker.protocol.message import Outcome, encode_route
from tests.simulator.cluster import story


@story()
async def test_two_connections_with_one_producer_id_do_not_block_the_queue(cluster):
    orders = await cluster.declare("orders", node="a")
    node, outcomes = cluster["b"].node, []

    async def publish_as_twins():
        for size in route.WINDOW_BYTES, 1:
            sender = Sender(
                node.forwarders, lambda _, how, __: outcomes.append(how), Source(b"twin")
            )
            message = encode_route("", "orders"), b"\0\0", bytes(size)
            sender.send(1, [message], [cluster.queue_id("orders")], {})
            await asyncio.sleep(0)

    await cluster["b"].host.spawn(publish_as_twins())
    await orders.confirm(1, via="b")
    assert len(outcomes) == 2 and Outcome.REFUSED not in outcomes
