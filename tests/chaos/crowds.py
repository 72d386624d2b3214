"""Scenarios of `make overload` in which many clients, or many queues, share a node's memory."""

import asyncio
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from broker.client import blocking, connect
from tests.benchmarks.brokers import retry
from tests.benchmarks.driver import (
    FRAME_BYTES,
    PERSISTENT,
    Consumer,
    Publisher,
    Wire,
    command,
    drive,
    framed,
)
from tests.processes.harness import wait_until

MIB = 1 << 20


def with_limits(
    *, growth_mib_max=None, pause_s_max=None, lost_links_max=0, elects=False, **settings
):
    """The nodes' settings for a scenario, and what it may cost if not the usual."""

    def decorate(scenario):
        scenario.settings, scenario.growth_mib_max = settings, growth_mib_max
        scenario.pause_s_max = pause_s_max
        scenario.lost_links_max = lost_links_max
        scenario.elects = elects
        return scenario

    return decorate


def publish_frames(body, queue="", exchange=""):
    step = FRAME_BYTES - 8
    header = struct.pack(">HHQ", 60, 0, len(body)) + PERSISTENT
    pieces = [framed(3, body[at : at + step]) for at in range(0, len(body), step)]
    return b"".join([command(60, 40, b"\0\0", exchange, queue, b"\0"), framed(2, header), *pieces])


def read_body(wire, size):
    """The next delivery, which is left unacked."""
    pieces = []
    with wire.socket.makefile("rb") as stream:
        while size:
            kind, _, length = struct.unpack(">BHI", stream.read(7))
            payload = stream.read(length + 1)[:-1]
            if kind == 3:
                pieces.append(payload)
                size -= length
    return b"".join(pieces)


def fan_out(broker, kinds):
    """Binds a queue of each of these types to amq.fanout, with leaders on every node."""

    async def declare(client, number):
        name, node = f"leaf-{number}", f"node{number % 3 + 1}"
        queue = await client.declare_queue(name, type=kinds[number], node=node)
        await queue.bind("amq.fanout")
        return name

    async def declare_all():
        async with connect(broker.cluster.nodes[0].url) as client:
            return [await declare(client, number) for number in range(len(kinds))]

    return asyncio.run(declare_all())


def broadcast(broker, body):
    with blocking.connect(broker.cluster.nodes[0].url) as client:
        client.exchange("amq.fanout").publish(body)


def consumers_of(broker, queues):
    return [Consumer(broker.amqp_ports[1], queue, 1) for queue in queues]


def expect_everywhere(consumers, body):
    for consumer in consumers:
        assert read_body(consumer, len(body)) == body
    for consumer in consumers:
        consumer.close()


@with_limits(growth_mib_max=100)
def a_fan_out_of_8_mib_to_200_queues_and_their_consumers(broker):
    queues = fan_out(broker, ["quorum"] * 10 + ["classic"] * 190)
    consumers, body = consumers_of(broker, queues), random.randbytes(8 * MIB)
    broadcast(broker, body)
    expect_everywhere(consumers, body)


@with_limits(growth_mib_max=100)
def a_fan_out_of_3_mib_to_200_quorum_queues_and_their_consumers(broker):
    queues = fan_out(broker, ["quorum"] * 200)
    consumers, body = consumers_of(broker, queues), random.randbytes(3 * MIB)
    broadcast(broker, body)
    expect_everywhere(consumers, body)


def a_fan_out_of_8_mib_is_read_back_from_200_queues(broker):
    queues, body = fan_out(broker, ["classic"] * 200), random.randbytes(8 * MIB)
    broadcast(broker, body)
    expect_everywhere(consumers_of(broker, queues), body)


def alarms(broker):
    return [
        each for node in broker.cluster.nodes[0].call("status")["nodes"] for each in node["alarms"]
    ]


@with_limits(memory_bytes_max=200 * MIB, pause_s_max=10)
def thirty_clients_send_16_mib_each_past_a_stalled_one(broker):
    body, node = random.randbytes(8 * MIB).hex(), broker.cluster.nodes[0]
    frames = publish_frames(body.encode(), "heavy")
    node.call("queue.declare", name="heavy", type="classic", node="node1")

    def by_amqp():
        wire = Wire(node.amqp_port)
        wire.ask(command(85, 10, b"\0"))
        wire.ask(frames)
        wire.close()

    def by_native():
        with blocking.connect(node.url) as client:
            client.queue("heavy").publish(body.encode())

    def by_http():  # An alarm refuses it.
        message = {"routing_key": "heavy", "payload": body}
        retry(lambda: broker.api("exchanges/%2F/amq.default/publish", "POST", message), 60, 0.5)

    stalled = Wire(node.amqp_port)
    stalled.socket.sendall(frames[:-MIB])
    for sent, send in enumerate((by_amqp, by_native, by_http), 1):
        with ThreadPoolExecutor(30) as pool:
            for each in [pool.submit(send) for _ in range(30)]:
                each.result()
        wait_until(lambda: not alarms(broker), "the alarm to clear")
        assert node.call("queue.show", name="heavy")["messages"] == 30 * sent
    stalled.close()


def stall_consumers_until_the_alarm(broker):
    node = broker.cluster.nodes[0]
    node.call("queue.declare", name="heavy", type="classic", node="node1")
    drive([Publisher(node.amqp_port, "heavy", 16 << 10, 200)], [], count=80_000)
    stalled = [Consumer(node.amqp_port, "heavy", 0) for _ in range(200)]
    wait_until(lambda: alarms(broker), "the alarm")
    return stalled


@with_limits(memory_bytes_max=200 * MIB, growth_mib_max=1000, pause_s_max=60)
def the_alarm_clears_when_200_stalled_consumers_leave(broker):
    for consumer in stall_consumers_until_the_alarm(broker):
        consumer.close()
    wait_until(lambda: not alarms(broker), "the alarm to clear")


@with_limits(memory_bytes_max=200 * MIB, growth_mib_max=1000, pause_s_max=60)
def a_blocked_client_dies(broker):
    node = broker.cluster.nodes[0]
    with blocking.connect(node.url) as client:
        client.declare_queue("work", node="node1").publish(b"job")
    worker = Consumer(node.amqp_port, "work", 1)
    assert read_body(worker, 3) == b"job"
    stalled = stall_consumers_until_the_alarm(broker)
    worker.socket.settimeout(0.3)
    with suppress(TimeoutError):  # Its goodbye will be stuck behind what it could not send.
        worker.socket.sendall(publish_frames(bytes(16 * MIB), "work"))
    with suppress(TimeoutError):  # With input unread, closing would send a reset at once.
        worker.socket.recv(MIB)
    worker.close()
    wait_until(lambda: node.call("queue.show", name="work")["messages_ready"], timeout_s=10)
    assert alarms(broker)
    for consumer in stalled:
        consumer.close()
