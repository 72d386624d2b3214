"""Properties and headers come out as they went in, on either protocol."""

import struct

import pika
import pytest

from broker.client.blocking import connect as connect_natively
from tests.interop.clients import QUORUM, Inbox, publish_frames


def long(data):
    return len(data).to_bytes(4) + data


VALUES = [
    b"t\x01",
    b"b\xfb",
    b"B\xfb",
    b"s\xff\xfb",
    b"u\xff\xfb",
    b"I" + struct.pack(">i", -5),
    b"i" + struct.pack(">I", 4_000_000_000),
    b"l" + struct.pack(">q", 5),
    b"L" + struct.pack(">q", -5),
    b"f" + struct.pack(">f", 0.1),
    b"d" + struct.pack(">d", 1e300),
    b"D\x02" + struct.pack(">I", 1234),
    b"S" + long(b"not \xff UTF-8"),
    b"x" + long(b"bytes"),
    b"A" + long(b"b\x01V"),
    b"T" + struct.pack(">Q", 1_700_000_000_000),
    b"F" + long(b"\x01zu\x00\x01\x01aV"),
    b"V",
]
FIELDS = [b"\x01%c%b" % (value[0], value) for value in VALUES]
PROPERTIES = b"\x30\x00" + long(b"".join(FIELDS)) + b"\x02"


@pytest.mark.parametrize("arguments", [{}, QUORUM], ids=["classic", "quorum"])
def test_every_field_type_keeps_its_bytes(wire, name, arguments):
    wire.call(1, "queue.declare", queue=name, durable=True, arguments=arguments)
    wire.write(publish_frames(name, b"body", PROPERTIES))
    wire.call(1, "basic.get", queue=name)
    assert wire.content() == (PROPERTIES, b"body")


def test_every_field_type_survives_the_brokers_own_headers(wire, name):
    dead = wire.call(1, "queue.declare", exclusive=True)["queue"]
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead, **QUORUM}
    wire.call(1, "queue.declare", queue=name, durable=True, arguments=arguments)
    wire.write(publish_frames(name, b"body", PROPERTIES))
    for requeue in (True, False):
        tag = wire.call(1, "basic.get", queue=name)["tag"]
        redelivered, _ = wire.content()
        wire.send(1, "basic.reject", tag=tag, requeue=requeue)
    wire.call(1, "basic.consume", queue=dead)
    wire.expect("basic.deliver")
    dead_lettered, _ = wire.content()
    assert b"x-delivery-countl" + struct.pack(">q", 1) in redelivered
    assert b"x-deathA" in dead_lettered
    assert all(field in redelivered and field in dead_lettered for field in FIELDS)


def test_malformed_properties_close_the_channel_and_reach_no_consumer(wire, channel, name):
    channel.queue_declare(name, durable=True)
    wire.write(publish_frames(name, b"body", PROPERTIES[:-9]))
    assert wire.expect("channel.close")["code"] == 406
    assert channel.basic_get(name) == (None, None, None)


def test_every_property_arrives(connect, channel, name):
    sent = pika.BasicProperties(
        "text/plain", "utf-8", {"ü": [1, "é"]}, 2, 3, "c", "r", "600000", "m", 17, "t", "guest", "a"
    )
    channel.queue_declare(f"{name} ü*(", durable=True, arguments=QUORUM)
    channel.basic_publish("", f"{name} ü*(", b"body", sent)
    inbox = Inbox(connect(1).channel(), f"{name} ü*(")
    assert inbox.bodies(1) == [b"body"]
    assert inbox[0][1] == sent


def test_a_message_crosses_between_the_protocols(shared_cluster, channel, name):
    headers = {"text": "é", "number": 1 << 40, "flag": True, "list": [1, None], "raw": b"\xff"}
    with connect_natively(shared_cluster.nodes[1].url) as client:
        queue = client.declare_queue(name, type="quorum")
        queue.publish(b"native", headers=headers)
        _, properties, body = channel.basic_get(name, auto_ack=True)
        assert (body, properties.headers, properties.delivery_mode) == (b"native", headers, 2)

        channel.confirm_delivery()
        channel.basic_publish("", name, b"amqp", pika.BasicProperties(headers=headers))
        message = queue.get()
        assert (message.body, message.headers) == (b"amqp", headers)
