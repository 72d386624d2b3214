"""Input is bounded for the node, and nobody is stuck for it."""

import asyncio

import pytest
from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Connection, Tx
from pamqp.header import ContentHeader

from broker.sessions.inflow import BUDGET_BYTES_MIN, SLOW_GRACE_S
from tests.simulation.steps.messages import ignore_the_alarm
from tests.simulator.cluster import story

MIB = 1 << 20
PIECE = bytes(MIB // 16)
SMALL_NODE = {"nodes": 1, "amqp_port": 5672, "memory_bytes_max": 100 * MIB}


def begin(amqp, mib, channel=1):
    amqp.send(Basic.Publish(routing_key="orders"), channel)
    amqp.send(ContentHeader(body_size=mib * MIB), channel)


def send(amqp, mib, channel=1):
    amqp._transport.write(frame.marshal(ContentBody(PIECE), channel) * 16 * mib)


async def with_plain_channels(cluster, numbers):
    amqp = await cluster.amqp("a")
    connection = amqp._transport.peer.get_protocol()
    connection._channel_max = 10
    for number in numbers:
        await amqp.call(Channel.Open(), number)
    return amqp


def watch_input(cluster):
    seen = []

    async def watch():
        while True:
            seen.append(cluster["a"].node.backend.inflow.held_bytes())
            await asyncio.sleep(0.002)

    cluster.background(watch())
    return seen


async def raise_alarm(cluster):
    cluster.world.resident_bytes["a"] = 1 << 51
    await cluster.until(lambda: cluster["a"].node.gate.blocked_reason)


@pytest.mark.parametrize("protocol", ["amqp", "native"])
@story(**SMALL_NODE)
async def test_many_large_messages_pass_through_a_small_budget(cluster, protocol):
    await cluster.declare("orders", type="classic")
    body, seen = bytes(4 * MIB), watch_input(cluster)
    cluster["a"].disk.stall()
    if protocol == "amqp":
        clients = [await cluster.amqp("a") for _ in range(20)]
        sent = asyncio.gather(*[each.publish(body, routing_key="orders") for each in clients])
    else:
        clients = [await cluster.client("a") for _ in range(20)]
        sent = asyncio.gather(*[each.queue("orders").publish(body) for each in clients])
    await asyncio.sleep(2)
    cluster["a"].disk.resume()
    await sent
    assert BUDGET_BYTES_MIN < max(seen) < 3 * BUDGET_BYTES_MIN
    await cluster.until_shown("orders", messages=20)
    assert cluster["a"].node.backend.inflow.held_bytes() == 0


@story(**SMALL_NODE)
async def test_interleaved_messages_and_transactions_do_not_deadlock(cluster):
    await cluster.declare("orders", type="classic")
    for amqp in [await with_plain_channels(cluster, (2, 3)) for _ in range(5)]:
        amqp.send(Tx.Select(), 2)
        for channel in 2, 3:
            begin(amqp, 4, channel)
        for channel in 2, 3, 2, 3:
            send(amqp, 2, channel)
        begin(amqp, 1, 2)
        send(amqp, 1, 2)
        amqp.send(Tx.Commit(), 2)
    await cluster.until_shown("orders", messages=15, within_s=SLOW_GRACE_S)


@story(**SMALL_NODE)
async def test_stalled_senders_hold_up_nobody_for_long_and_are_closed_only_at_the_limit(cluster):
    await cluster.declare("orders", type="classic")
    orders, stalled, seen = (await cluster.client("a")).queue("orders"), [], watch_input(cluster)
    for count, any_closed in (3, False), (4, True):
        for _ in range(count):
            stalled.append(amqp := await cluster.amqp("a"))
            begin(amqp, 9)
            send(amqp, 8)
        await asyncio.sleep(0.2)
        async with asyncio.timeout(0.2):
            await orders.publish(b"small")
        async with asyncio.timeout(4 * SLOW_GRACE_S):
            await orders.publish(bytes(4 * MIB))
        assert any(amqp.closed for amqp in stalled) == any_closed
    assert max(seen) < 3 * BUDGET_BYTES_MIN


@story(**SMALL_NODE)
async def test_held_input_does_not_keep_the_alarm_on_and_a_consumer_is_still_heard(cluster):
    await cluster.declare("orders", type="classic")
    worker = await cluster.client("a")
    await worker.queue("orders").publish(b"job")
    job = await worker.queue("orders").get()
    clients = [await cluster.client("a") for _ in range(6)]
    await raise_alarm(cluster)
    await ignore_the_alarm(cluster, *clients, worker)
    sent = [each.queue("orders").publish(bytes(4 * MIB)) for each in (*clients, worker)]
    sent = asyncio.gather(*sent)
    await asyncio.sleep(2)
    await job.ack()
    await cluster.until_shown("orders", messages=0, within_s=2)
    cluster.world.resident_bytes["a"] = 110 * MIB
    async with asyncio.timeout(3):
        await cluster.until(lambda: not cluster["a"].node.gate.blocked_reason)
    del cluster.world.resident_bytes["a"]
    await sent


@pytest.mark.parametrize("says_goodbye", [False, True])
@story(**SMALL_NODE)
async def test_a_blocked_client_that_dies_gives_its_messages_back(cluster, says_goodbye):
    await cluster.declare("orders", type="classic")
    amqp = await cluster.amqp("a", heartbeat_s=0)
    await amqp.publish(b"job", routing_key="orders")
    await amqp.call(Basic.Get(queue="orders"))
    await raise_alarm(cluster)
    last = [(Basic.Publish(routing_key="orders"), 1), (ContentHeader(body_size=0), 1)]
    last += [(Connection.Close(200, "", 0, 0), 0)] * says_goodbye
    amqp._transport.write(b"".join(frame.marshal(*each) for each in last))
    await asyncio.sleep(5)
    assert amqp.blocked and (await cluster.show("orders"))["messages_ready"] == 0
    amqp.abort()
    await cluster.until_shown("orders", messages_ready=1, within_s=3)


@story(**SMALL_NODE)
async def test_clients_that_come_and_go_during_an_alarm_leave_only_so_much_behind(cluster):
    await cluster.declare("orders", type="classic")
    await raise_alarm(cluster)
    for _ in range(8):
        amqp, body = await cluster.amqp("a"), frame.marshal(ContentBody(PIECE), 1)
        method, header = Basic.Publish(routing_key="orders"), ContentHeader(body_size=len(PIECE))
        one_read = (frame.marshal(method, 1) + frame.marshal(header, 1) + body) * 80
        node_end = amqp._transport.peer
        node_end.context.run(node_end.get_protocol().data_received, one_read)
        amqp.abort()
        await asyncio.sleep(3)
    assert BUDGET_BYTES_MIN < cluster["a"].node.backend.inflow.held_bytes() < 1.5 * BUDGET_BYTES_MIN
    staying = (await cluster.amqp("a")).publish(b"kept", routing_key="orders")
    await asyncio.sleep(1)
    del cluster.world.resident_bytes["a"]
    assert await staying == "ack"
    await cluster.until_shown("orders", messages=4 * 80 + 1)
