"""Everyday AMQP through pika."""

import pika
import pytest
from pika.exceptions import (
    ChannelClosedByBroker,
    ConnectionClosedByBroker,
    NackError,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
    UnroutableError,
)

from broker.listeners.amqp.methods import encode_method
from tests.interop.clients import PERSISTENT, QUORUM, Inbox, publish_frames, pump_until, ready_count
from tests.processes.harness import wait_until


@pytest.fixture(params=["classic", "quorum"])
def queue(request, channel, name):
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": request.param})
    return name


def fill(channel, queue, count):
    bodies = [b"%d" % number for number in range(count)]
    for body in bodies:
        channel.basic_publish("", queue, body, PERSISTENT)
    return bodies


def test_messages_cross_the_cluster_in_order(connect, channel, queue):
    bodies = fill(connect(1).channel(), queue, 500)
    consumer = connect(2).channel()
    inbox = Inbox(consumer, queue)
    assert inbox.bodies(500) == bodies
    assert [method.delivery_tag for method, _, _ in inbox] == list(range(1, 501))
    consumer.basic_ack(500, multiple=True)
    consumer.close()
    assert ready_count(channel, queue) == 0


def test_bodies_of_every_size_arrive_whole(connect, channel, queue):
    sizes = [0, 1, 8184, 8185, 131064, 131065, 1 << 20]
    bodies = [(bytes(range(251)) * (size // 251 + 1))[:size] for size in sizes]
    for body in bodies:
        channel.basic_publish("", queue, body)
    small_frames = connect(1, frame_max=8192).channel()
    assert Inbox(small_frames, queue, auto_ack=True).bodies(len(bodies)) == bodies


def test_counts_and_get_reflect_unconfirmed_publishes(connect, queue):
    channel = connect(1).channel()
    fill(channel, queue, 5)
    assert ready_count(channel, queue) == 5
    fill(channel, queue, 5)
    assert channel.queue_purge(queue).method.message_count == 10
    assert channel.basic_get(queue) == (None, None, None)
    fill(channel, queue, 3)
    method, _, body = channel.basic_get(queue, auto_ack=True)
    assert (body, method.message_count) == (b"0", 2)
    fill(channel, queue, 1)
    assert channel.queue_delete(queue).method.message_count == 3


def test_everything_before_a_clean_close_is_enqueued(connect, channel, queue):
    publisher = connect(1)
    fill(publisher.channel(), queue, 1000)
    publisher.close()
    assert ready_count(channel, queue) == 1000


@pytest.mark.parametrize("how", ["nack", "recover", "close"])
def test_unacked_messages_come_back_first_and_flagged(connect, channel, queue, how):
    bodies = fill(channel, queue, 3)
    channel.basic_get(queue)
    channel.basic_get(queue)
    if how == "nack":
        channel.basic_nack(2, multiple=True)
    elif how == "recover":
        channel.basic_recover(requeue=True)
    else:
        channel.close()
        channel = channel.connection.channel()
    inbox = Inbox(channel, queue)
    assert inbox.bodies(3) == bodies
    assert [method.redelivered for method, _, _ in inbox] == [True, True, False]


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_backlog_goes_out_by_priority(channel, name, size):
    channel.queue_declare(name, durable=True, arguments={"x-max-priority": 9})
    channel.confirm_delivery()
    priorities = [1, 5, 1, 1, 1, 1, 9, 5]
    for priority in priorities:
        channel.basic_publish(
            "", name, bytes([priority]) * size, pika.BasicProperties(priority=priority)
        )
    bodies = Inbox(channel, name).bodies(len(priorities))
    assert [body[0] for body in bodies] == sorted(priorities, reverse=True)


def test_a_raised_prefetch_reaches_a_running_consumer(channel, queue):
    fill(channel, queue, 10)
    channel.basic_qos(prefetch_count=2)
    inbox = Inbox(channel, queue)
    inbox.bodies(2)
    assert ready_count(channel, queue) == 8
    channel.basic_qos(prefetch_count=5)
    inbox.bodies(5)
    assert ready_count(channel, queue) == 5


def test_a_consumer_gets_what_was_published_before_its_cancel(wire, queue):
    tag = wire.call(1, "basic.consume", queue=queue)["tag"]
    wire.write(publish_frames(queue), encode_method(1, "basic.cancel", tag=tag))
    wire.expect("basic.deliver")
    wire.content()
    wire.expect("basic.cancel-ok")


def test_a_global_prefetch_is_shared(channel):
    channel.basic_qos(prefetch_count=3, global_qos=True)
    queues = [channel.queue_declare("", exclusive=True).method.queue for _ in range(2)]
    for queue in queues:
        fill(channel, queue, 5)
    inboxes = [Inbox(channel, queue) for queue in queues]
    pump_until(channel.connection, lambda: sum(map(len, inboxes)) >= 3)
    for queue in queues:  # Any further delivery would arrive before these answers.
        ready_count(channel, queue)
    channel.connection.process_data_events()
    assert sum(map(len, inboxes)) == 3
    channel.basic_ack(2, multiple=True)
    pump_until(channel.connection, lambda: sum(map(len, inboxes)) == 5)


def test_a_rejected_message_is_dead_lettered_with_its_history(channel, name):
    dead = channel.queue_declare(f"{name}-dead", durable=True).method.queue
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead, **QUORUM}
    channel.queue_declare(name, durable=True, arguments=arguments)
    channel.basic_publish("", name, b"bad", pika.BasicProperties(headers={"mine": 1}))
    channel.basic_reject(channel.basic_get(name)[0].delivery_tag, requeue=False)
    inbox = Inbox(channel, dead)
    assert inbox.bodies(1) == [b"bad"]
    headers = inbox[0][1].headers
    (death,) = headers["x-death"]
    assert (death["queue"], death["reason"], death["count"]) == (name, "rejected", 1)
    assert headers["mine"] == 1


def test_confirms_report_returns_and_refusals(channel, name):
    channel.confirm_delivery()
    with pytest.raises(UnroutableError) as returned:
        channel.basic_publish("", name, b"lost", mandatory=True)
    (message,) = returned.value.messages
    assert (message.method.reply_code, message.method.reply_text) == (312, "NO_ROUTE")
    assert message.body == b"lost"
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    channel.queue_declare(name, durable=True, arguments=arguments)
    channel.basic_publish("", name, b"fits")
    with pytest.raises(NackError):
        channel.basic_publish("", name, b"does not")


def test_a_transaction_holds_publishes_and_acks(connect, channel, queue):
    channel.tx_select()
    fill(channel, queue, 2)
    channel.tx_rollback()
    fill(channel, queue, 3)
    assert ready_count(channel, queue) == 0
    channel.tx_commit()
    assert ready_count(channel, queue) == 3
    first, second = (channel.basic_get(queue)[0].delivery_tag for _ in range(2))
    channel.basic_ack(second, multiple=True)
    channel.tx_rollback()
    channel.basic_ack(first)
    channel.tx_commit()
    channel.basic_ack(second)
    channel.close()
    assert Inbox(connect().channel(), queue).bodies(2) == [b"1", b"2"]


def test_routing_through_exchanges(connect, channel, name):
    channel.exchange_declare(name, "topic", auto_delete=True)
    channel.exchange_declare(f"{name}-all", "fanout", auto_delete=True, internal=True)
    channel.exchange_bind(f"{name}-all", name, "*.error")
    queue = channel.queue_declare("", exclusive=True).method.queue
    assert queue.startswith("amq.gen-")
    channel.queue_bind("", f"{name}-all")
    publisher = connect(1).channel()
    publisher.basic_publish(name, "disk.info", b"no")
    publisher.basic_publish(name, "disk.error", b"key")
    copied = pika.BasicProperties(headers={"BCC": ["net.error"]})
    publisher.basic_publish(name, "disk.info", b"bcc", copied)
    inbox = Inbox(channel, queue)
    assert inbox.bodies(2) == [b"key", b"bcc"]
    assert (inbox[0][0].exchange, inbox[0][0].routing_key) == (name, "disk.error")
    assert not inbox[1][1].headers


def test_direct_reply_to_works_across_nodes(connect, channel, name):
    server = connect(2).channel()
    server.queue_declare(name, exclusive=True)
    requests = Inbox(server, name, auto_ack=True)
    replies = Inbox(channel, "amq.rabbitmq.reply-to", auto_ack=True)
    ask = pika.BasicProperties(reply_to="amq.rabbitmq.reply-to")
    channel.basic_publish("", name, b"ping", ask)
    assert requests.bodies(1) == [b"ping"]
    server.basic_publish("", requests[0][1].reply_to, b"pong")
    assert replies.bodies(1) == [b"pong"]


def test_deleting_a_queue_cancels_its_consumers(connect, channel, queue):
    cancelled = []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    inbox = Inbox(channel, queue)
    connect(1).channel().queue_delete(queue)
    pump_until(channel.connection, lambda: cancelled)
    assert cancelled == [inbox.tag]


def test_an_exclusive_queue_goes_with_its_connection(connect, name):
    owner = connect()
    owner.channel().queue_declare(name, exclusive=True)
    other = connect(1)
    with pytest.raises(ChannelClosedByBroker, match=r"405.*RESOURCE_LOCKED"):
        other.channel().basic_get(name)
    owner.close()
    assert other.channel().queue_declare(name, exclusive=True).method.queue == name


def test_an_auto_delete_queue_is_gone_once_its_consumers_channel_has_closed(wire, channel, name):
    channel.queue_declare(name, auto_delete=True)
    wire.call(1, "basic.consume", queue=name)
    wire.call(1, "channel.close")
    with pytest.raises(ChannelClosedByBroker, match="404"):
        ready_count(channel, name)


def publish_then_wait(channel, exchange="", **properties):
    channel.confirm_delivery()
    channel.basic_publish(exchange, "key", b"", pika.BasicProperties(**properties))


def redeclare(channel, name):
    channel.queue_declare(name, durable=True)
    channel.queue_declare(name, durable=True, auto_delete=True)


MISTAKES = {
    "NOT_FOUND - no queue 'NAME' in vhost '/'": lambda c, name: c.basic_get(name),
    "NOT_FOUND - no exchange 'NAME' in vhost '/'": publish_then_wait,
    "NOT_FOUND - no previously declared queue": lambda c, _: c.queue_purge(""),
    "ACCESS_REFUSED - queue name 'amq.x' contains": lambda c, _: c.queue_declare("amq.x"),
    "PRECONDITION_FAILED - inequivalent arg 'auto_delete' for queue 'NAME'": redeclare,
    "PRECONDITION_FAILED - unknown delivery tag 7": lambda c, _: (c.basic_ack(7), c.tx_select()),
    "PRECONDITION_FAILED - channel is not transactional": lambda c, _: c.tx_commit(),
    "PRECONDITION_FAILED - cannot switch": lambda c, _: (c.confirm_delivery(), c.tx_select()),
    "PRECONDITION_FAILED - user_id property": lambda c, _: publish_then_wait(c, user_id="ann"),
    "PRECONDITION_FAILED - invalid expiration": lambda c, _: publish_then_wait(c, expiration="x"),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_closes_only_its_channel(channel, name, text):
    bystander = channel.connection.channel()
    with pytest.raises(ChannelClosedByBroker) as closed:
        MISTAKES[text](channel, name)
    assert closed.value.reply_text.startswith(text.replace("NAME", name))
    assert bystander.queue_declare("", exclusive=True).method.queue


def test_a_bad_login_or_vhost_says_so(connect):
    with pytest.raises(ProbableAuthenticationError, match=r"403.*ACCESS_REFUSED"):
        connect(credentials=pika.PlainCredentials("guest", "wrong"))
    with pytest.raises(ProbableAccessDeniedError, match=r"530.*NOT_ALLOWED"):
        connect(virtual_host="missing")


def test_permissions_apply_and_a_deleted_user_is_disconnected(shared_cluster, connect, name):
    shared_cluster.call("user.add", name=name, password="secret")
    shared_cluster.call("permission.set", user=name, vhost="/", configure="", write="", read=".*")
    connection = connect(1, credentials=pika.PlainCredentials(name, "secret"))
    with pytest.raises(ChannelClosedByBroker, match=r"403.*configure access"):
        connection.channel().queue_declare(name, durable=True)
    connection.close()
    connection = connect(1, credentials=pika.PlainCredentials(name, "secret"))
    shared_cluster.call("user.delete", name=name)
    with pytest.raises(ConnectionClosedByBroker, match=r"320.*CONNECTION_FORCED"):
        wait_until(connection.process_data_events, "the connection to close")
