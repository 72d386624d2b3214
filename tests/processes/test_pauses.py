"""SIGSTOP on real processes: a node that stands still is not taken for dead."""

import time

import pika

from tests.processes.harness import wait_until
from tests.processes.load import assert_holds, publish


def channel_to(node):
    channel = pika.BlockingConnection(pika.URLParameters(node.amqp_url)).channel()
    channel.confirm_delivery()
    return channel


def test_a_pause_cancels_no_consumer_and_deletes_no_queue_or_backlog(cluster):
    paused, other, _ = cluster.nodes
    owner, consumer, cancelled, received = channel_to(paused), channel_to(other), [], []
    owner.queue_declare("exclusive", exclusive=True)
    owner.queue_declare("transient")
    owner.queue_declare("auto", durable=True, auto_delete=True)
    consumer.add_on_cancel_callback(cancelled.append)
    consumer.basic_consume("auto", lambda *delivery: received.append(delivery[-1]), auto_ack=True)
    for name in "exclusive", "transient":
        owner.basic_publish("", name, b"kept")
    policies = {
        "default": {"ha-mode": "all"},
        "lossy": {"ha-mode": "all", "ha-sync-mode": "manual", "ha-promote-on-failure": "always"},
    }
    for name, definition in policies.items():
        owner.queue_declare(name, durable=True)
        publish(paused.url, name, range(1000))
        cluster.call("policy.set", name=name, pattern=name, definition=definition)
        cluster.wait_queue(name, lambda shown: len(shown["members"]) == 3)

    paused.freeze()
    time.sleep(7)  # The fault itself.
    paused.thaw()
    cluster.wait_ready()

    for name in policies:
        assert_holds(cluster, name, range(1000))
    for name in "exclusive", "transient":
        assert owner.basic_get(name)[-1] == b"kept"
    owner.basic_publish("", "auto", b"after")
    wait_until(lambda: consumer.connection.process_data_events(0.05) or received or cancelled)
    assert (received, cancelled) == ([b"after"], [])

    paused.kill()
    wait_until(lambda: consumer.connection.process_data_events(0.05) or cancelled)
    temporary = {"exclusive", "transient"}
    wait_until(lambda: temporary.isdisjoint(each["name"] for each in other.call("queue.list")))
    consumer.connection.close()
