"""Deduplication, delays, back-off and order by key, with nothing but AMQP's arguments and headers.

What AMQP cannot ask for (peek, redrive, convert) is done to a queue that pika is using.
"""

import time

import pytest
from pika import BasicProperties
from pika.exceptions import ChannelClosedByBroker

from tests.interop.clients import QUORUM, Inbox, ready_count


@pytest.fixture
def declare(channel, name):
    channel.confirm_delivery()
    return lambda arguments=None: channel.queue_declare(name, durable=True, arguments=arguments)


@pytest.fixture
def publish(channel, name):
    return lambda body, **fields: channel.basic_publish("", name, body, BasicProperties(**fields))


def test_a_repeated_id_is_confirmed_and_dropped(channel, name, declare, publish):
    declare(QUORUM | {"x-dedup-window": 600_000})
    publish(b"first", message_id="1")
    assert channel.basic_get(name, auto_ack=True)[2] == b"first"
    publish(b"again", message_id="1")
    publish(b"second", message_id="2")
    assert Inbox(channel, name).bodies(1) == [b"second"]


def test_a_delayed_message_is_never_early_and_holds_nothing_back(channel, name, declare, publish):
    declare()
    publish(b"tomorrow", headers={"x-delay": 86_400_000})
    start = time.time()
    publish(b"soon", headers={"x-delay": 200})
    assert Inbox(channel, name).bodies(1) == [b"soon"]
    assert time.time() - start >= 0.2
    assert ready_count(channel, name) == 0


def test_a_nack_backs_off(channel, name, declare, publish):
    declare({"x-retry-backoff": [100, 200]})
    publish(b"job")
    inbox = Inbox(channel, name)
    for attempt, wait_s in enumerate((0.1, 0.2, 0.2), 1):
        inbox.bodies(attempt)
        start = time.time()
        channel.basic_nack(inbox[-1][0].delivery_tag)
        inbox.bodies(attempt + 1)
        assert time.time() - start >= wait_s
        assert inbox[-1][1].headers["x-delivery-count"] == attempt


def test_a_key_waits_for_its_ack_while_others_flow(channel, name, declare, publish):
    declare(QUORUM)
    for body in ("a1", "a2", "b1"):
        publish(body, headers={"x-order-key": body[0]})
    inbox = Inbox(channel, name)
    assert inbox.bodies(2) == [b"a1", b"b1"]
    channel.basic_ack(inbox[0][0].delivery_tag)
    assert inbox.bodies(3)[2] == b"a2"


@pytest.mark.parametrize(
    "key, value", [("x-delay", 2**62), ("x-delay", "soon"), ("x-order-key", "")]
)
def test_a_bad_header_closes_the_channel(connect, name, declare, publish, key, value):
    declare()
    with pytest.raises(ChannelClosedByBroker, match=f"406.*{key}"):
        publish(b"", headers={key: value})
    assert ready_count(connect().channel(), name) == 0


@pytest.mark.parametrize("key, value", [("x-retry-backoff", []), ("x-dedup-window", -1)])
def test_a_bad_argument_closes_the_channel(declare, key, value):
    with pytest.raises(ChannelClosedByBroker, match=f"406.*{key}"):
        declare({key: value})


def test_a_consumer_outlasts_a_conversion_and_gets_what_is_redriven(
    shared_cluster, channel, name, declare, publish
):
    dead = f"{name}-dead"
    channel.queue_declare(dead, durable=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    declare(arguments | {"x-queue-type": "classic"})
    publish(b"job")
    inbox = Inbox(channel, name)
    inbox.bodies(1)
    shared_cluster.call("queue.convert", name=name, type="quorum")
    shared_cluster.wait_queue(name, type="quorum", converting=False)
    declare(arguments | {"x-queue-type": "classic"})
    channel.basic_reject(inbox[0][0].delivery_tag, requeue=False)
    shared_cluster.wait_queue(dead, messages_ready=1)
    assert shared_cluster.call("queue.redrive", name=dead)["moved"] == 1
    assert inbox.bodies(2) == [b"job", b"job"]
    assert (inbox[1][0].routing_key, inbox[1][1].headers["x-death"][0]["queue"]) == (name, name)
