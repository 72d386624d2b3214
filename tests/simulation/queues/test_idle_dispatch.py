"""A leader that has to wait before it can deliver does nothing meanwhile."""

import asyncio
from unittest.mock import patch

from pamqp.commands import Basic

from broker.queues.leader import dispatcher
from broker.queues.leader.dispatcher import Dispatcher
from tests.simulator.cluster import story


@story(nodes=1)
async def test_more_consumers_than_a_slice_serves_do_not_make_it_spin(cluster):
    orders = await cluster.declare("orders")
    await orders.confirm(10)
    amqp = await cluster.amqp("a")
    cluster["a"].disk.stall()
    with patch.object(dispatcher, "RUNS_PER_SLICE", 2):
        for _ in range(3):
            await amqp.call(Basic.Consume(queue="orders"))
        await asyncio.sleep(0.01)
        with patch.object(Dispatcher, "dispatch", return_value=False) as dispatch:
            await asyncio.sleep(0.1)
        assert not dispatch.called
        cluster["a"].disk.resume()
        assert len({(await amqp.receive()).body for _ in range(10)}) == 10
