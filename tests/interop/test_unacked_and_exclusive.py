"""What an AMQP client holds, for how long, and who can see it: deliveries and exclusive queues."""

import time

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.interop.clients import PERSISTENT, Inbox, Wire, pika_connection, pump_until, ready_count
from tests.processes.api import Api
from tests.processes.harness import wait_until

TYPES = "classic", "mirrored", "quorum"


@pytest.fixture(params=TYPES)
def queue(request, shared_cluster, name):
    shared_cluster.call("queue.declare", name=name, type=request.param)
    yield name
    shared_cluster.call("queue.delete", name=name)


def fill(channel, queue, count):
    channel.confirm_delivery()
    for number in range(count):
        channel.basic_publish("", queue, b"%d" % number, PERSISTENT)


@pytest.mark.parametrize("shared", [False, True], ids=["per-consumer", "global"])
def test_a_raised_prefetch_lets_just_that_many_more_through(channel, queue, shared):
    fill(channel, queue, 10)
    channel.basic_qos(prefetch_count=2, global_qos=shared)
    inbox = Inbox(channel, queue)
    for limit in (2, 5, 6):
        channel.basic_qos(prefetch_count=limit, global_qos=shared)
        inbox.bodies(limit)
        ready_count(channel, queue)  # Any further delivery would arrive before this answer.
        channel.connection.process_data_events()
        assert inbox.bodies(limit) == [b"%d" % number for number in range(limit)]


def test_an_ack_timeout_spares_the_other_consumer_of_its_channel(channel, queue):
    timeout_s, cancelled = 0.2, []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    fill(channel, queue, 2)
    channel.basic_qos(prefetch_count=1)
    patient = Inbox(channel, queue)
    assert patient.bodies(1) == [b"0"]
    began = time.monotonic()
    hasty = Inbox(channel, queue, arguments={"x-consumer-timeout": int(timeout_s * 1000)})
    pump_until(channel.connection, lambda: cancelled)
    assert time.monotonic() - began >= timeout_s
    channel.connection.sleep(2 * timeout_s)
    assert cancelled == [hasty.tag]

    channel.basic_ack(patient[0][0].delivery_tag)
    assert patient.bodies(2) == [b"0", b"1"] and patient[1][0].redelivered
    channel.basic_ack(patient[1][0].delivery_tag)
    channel.close()
    assert ready_count(channel.connection.channel(), queue) == 0


def test_an_exclusive_queue_is_free_once_its_silent_connection_expires(
    shared_cluster, ports, connect, name
):
    def declared():
        try:
            return successor.channel().queue_declare(name, exclusive=True)
        except ChannelClosedByBroker as refusal:
            assert refusal.reply_code == 405

    successor, api = connect(1), Api(shared_cluster.nodes[0])
    with Wire(ports[0]) as silent:
        silent.open(heartbeat_s=1)
        silent.call(1, "queue.declare", queue=name, exclusive=True)
        assert not declared()
        wait_until(declared, "the retry to succeed")
        channel = successor.channel()
        fill(channel, name, 1)
        old_port = silent.socket.getsockname()[1]
        silent.read_to_end()
    wait_until(lambda: old_port not in [each["peer_port"] for each in api.get("connections")])
    assert channel.basic_get(name)[2] == b"0"


def test_the_unacked_count_is_the_sum_over_channels_across_a_failover(start_cluster):
    cluster = start_cluster(http=True)
    doomed, second, third = cluster.nodes
    api = Api(third)

    def unacked(route):
        return [each.get("messages_unacknowledged") for each in api.get(route)]

    def both_count(**counts):
        wanted = [counts[kind] for kind in TYPES]
        wait_until(lambda: unacked("queues") == wanted, f"the queues to count {counts}")
        wait_until(lambda: sum(unacked("channels")) == sum(wanted), "the channels to agree")

    with pika_connection(second.amqp_port) as one, pika_connection(third.amqp_port) as other:
        held = []
        for kind in TYPES:
            home = second if kind == "classic" else doomed
            cluster.call("queue.declare", name=kind, type=kind, node=home.name)
            cluster.wait_replicas(kind, 1 if kind == "classic" else 3)
            consumer, getter = one.channel(), other.channel()
            fill(getter, kind, 10)
            consumer.basic_qos(prefetch_count=4)
            Inbox(consumer, kind).bodies(4)
            assert getter.basic_get(kind)[2] == b"4"
            held.append((consumer, getter))
        both_count(classic=5, mirrored=5, quorum=5)
        doomed.kill()
        for kind in TYPES:
            cluster.wait_queue(kind, lambda q: q["leader"] != doomed.name, state="running")
        # A new master requeues all five, and the consumer takes four of them again.
        both_count(classic=5, mirrored=4, quorum=5)
        for _, getter in held:
            getter.basic_ack(1)
        both_count(classic=4, mirrored=4, quorum=4)
        for consumer, _ in held:
            consumer.close()
        both_count(classic=0, mirrored=0, quorum=0)
