"""What an AMQP client sees when nodes fail, run short, or are configured otherwise."""

import asyncio
import ssl

import aio_pika
import pika
import pytest
import trustme
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from broker.listeners.amqp.frames import PROTOCOL_HEADER
from tests.interop.clients import Inbox, Wire, pika_connection, pump_until
from tests.processes.harness import wait_until


@pytest.mark.parametrize("queue_type", ["quorum", "mirrored"])
async def test_a_failover_is_only_a_pause(cluster, queue_type):
    leader, publishing_node, consuming_node = cluster.nodes
    cluster.call("queue.declare", name="orders", type=queue_type, node=leader.name)
    cluster.wait_replicas("orders", 3)
    count, received, all_arrived = 600, [], asyncio.Event()

    async def on_message(message):
        received.append((int(message.body), message.redelivered))
        if len(received) == count // 3:  # Before any await, at which other deliveries run.
            leader.kill()
        await message.ack()
        if int(message.body) == count - 1:
            all_arrived.set()

    async with (
        await aio_pika.connect(publishing_node.amqp_url) as publisher,
        await aio_pika.connect(consuming_node.amqp_url) as consumer,
    ):
        channel = await consumer.channel()
        await channel.set_qos(prefetch_count=20)
        await (await channel.get_queue("orders")).consume(on_message)
        exchange = (await publisher.channel()).default_exchange
        for first in range(0, count, 20):
            bodies = (b"%d" % number for number in range(first, first + 20))
            messages = (aio_pika.Message(body, delivery_mode=2) for body in bodies)
            await asyncio.gather(*(exchange.publish(message, "orders") for message in messages))
        await all_arrived.wait()

    assert not leader.running
    assert list(dict.fromkeys(number for number, _ in received)) == list(range(count))
    unflagged = [number for number, redelivered in received if not redelivered]
    assert len(unflagged) == len(set(unflagged))
    if queue_type == "quorum":
        assert len(received) == count


def test_a_stopped_node_closes_its_clients_and_its_classic_queue_is_not_found(cluster):
    home, other, _ = cluster.nodes
    with pika_connection(other.amqp_port) as remote:
        local = pika_connection(home.amqp_port)
        local.channel().queue_declare("orders", durable=True)
        channel, cancelled = remote.channel(), []
        channel.add_on_cancel_callback(cancelled.append)
        Inbox(channel, "orders")
        home.stop()
        with pytest.raises(ConnectionClosedByBroker, match=r"320.*CONNECTION_FORCED"):
            wait_until(local.process_data_events, "the connection to close")
        pump_until(remote, lambda: cancelled)
        with pytest.raises(ChannelClosedByBroker, match=r"404.*down or inaccessible"):
            channel.basic_get("orders")


def test_an_alarm_blocks_publishers_but_not_consumers(start_cluster):
    cluster = start_cluster(nodes=0)
    healthy, _, full = cluster.add(), cluster.add(), cluster.add()
    cluster.found()
    port, events = healthy.amqp_port, []
    with pika_connection(port) as publisher, pika_connection(port) as consumer:
        publisher.add_on_connection_blocked_callback(lambda *_: events.append("blocked"))
        publisher.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))
        channel = publisher.channel()
        channel.queue_declare("orders", durable=True)
        channel.basic_publish("", "orders", b"before")
        channel.queue_declare("orders", passive=True)

        full.settings["disk_free_bytes_min"] = 1 << 60
        cluster.restart(full)
        wait_until(lambda: any(node["alarms"] for node in healthy.call("status")["nodes"]))
        channel.basic_publish("", "orders", b"during")
        pump_until(publisher, lambda: events == ["blocked"])
        channel.basic_publish("", "orders", b"blocked")
        inbox = Inbox(consumer.channel(), "orders", auto_ack=True)
        assert inbox.bodies(1) == [b"before"]

        del full.settings["disk_free_bytes_min"]
        cluster.restart(full)
        pump_until(publisher, lambda: events == ["blocked", "unblocked"])
        assert inbox.bodies(3) == [b"before", b"during", b"blocked"]


def test_configured_limits_are_enforced(start_cluster):
    limits = {"handshake_timeout_s": 2, "channels_max": 5, "message_bytes_max": 2048}
    port = start_cluster(nodes=1, **limits).nodes[0].amqp_port
    with Wire(port) as silent, Wire(port) as wire, pika_connection(port) as connection:
        silent.write(PROTOCOL_HEADER)
        assert wire.log_in()["channel_max"] == 5
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("", "nowhere", bytes(2048))
        with pytest.raises(ChannelClosedByBroker, match=r"406.*message size 2049"):
            channel.basic_publish("", "nowhere", bytes(2049))
        silent.expect("connection.start")
        assert silent.read_to_end() == b""


def test_tls(start_cluster, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "node.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    node = start_cluster(nodes=0).add(tls_cert=pem, tls_key=pem, tls_ca=tmp_path / "ca.pem")
    node.start()
    options = pika.SSLOptions(ssl.create_default_context(cafile=tmp_path / "ca.pem"))

    def try_connecting():
        try:
            return pika_connection(node.amqp_port, ssl_options=options)
        except pika.exceptions.AMQPConnectionError:
            return None

    with wait_until(try_connecting, "the node to accept TLS") as connection:
        channel, body = connection.channel(), bytes(1 << 20)
        queue = channel.queue_declare("", exclusive=True).method.queue
        for _ in range(10):
            channel.basic_publish("", queue, body)
        assert Inbox(channel, queue).bodies(10) == [body] * 10
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        pika_connection(node.amqp_port)
