"""A queue that cannot keep up holds its publishers back, and takes everything once it can."""

import asyncio

from pamqp import commands, frame
from pamqp.body import ContentBody
from pamqp.header import ContentHeader, ProtocolHeader

from tests.simulator.cluster import PASSWORD, USER, story

MIB = 1 << 20
BODY = bytes(MIB // 16)
AMQP_PORT = 5672


@story(nodes=2)
async def test_a_node_forwards_one_window_for_all_its_publishers(cluster):
    await cluster.declare("orders", type="classic", node="a")
    queues = [(await cluster.client("b")).queue("orders") for _ in range(3)]
    log = cluster.replica("a", "orders").log
    cluster["a"].disk.stall()
    publishing = [cluster.background(queue.publish_many([BODY] * 64)) for queue in queues]
    await asyncio.sleep(2)
    assert 8 * MIB <= log.bytes_appended < 10 * MIB  # The last batch may cross the limit.
    cluster["a"].disk.resume()
    await asyncio.gather(*publishing)
    assert (await cluster.show("orders"))["messages"] == 3 * 64


async def open_amqp_channel():
    """Returns the transport. What the node answers goes unheeded."""
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, "a", AMQP_PORT)
    for channel, step in (
        (0, ProtocolHeader()),
        (0, commands.Connection.StartOk(response=f"\0{USER}\0{PASSWORD}")),
        (0, commands.Connection.TuneOk(channel_max=1, frame_max=2 * len(BODY))),
        (0, commands.Connection.Open()),
        (1, commands.Channel.Open()),
    ):
        transport.write(frame.marshal(step, channel))
        await asyncio.sleep(0.1)
    return transport


@story(nodes=1, amqp_port=AMQP_PORT)
async def test_an_amqp_publisher_is_not_read_while_its_queue_is_stuck(cluster):
    await cluster.declare("orders", type="quorum")
    transport = await open_amqp_channel()
    publish = commands.Basic.Publish(routing_key="orders")
    parts = publish, ContentHeader(body_size=len(BODY)), ContentBody(BODY)
    cluster["a"].disk.stall()
    transport.write(b"".join(frame.marshal(part, 1) for part in parts) * 12 * 16)
    await asyncio.sleep(2)
    assert 3 * MIB < transport.get_write_buffer_size() < 4 * MIB  # Of 12, it has taken 8.
    cluster["a"].disk.resume()
    await cluster.until_shown("orders", messages=12 * 16)
