"""What only a bare socket can show: ordering, limits, and broken input."""

import socket
import struct

import pytest

from broker.listeners.amqp import frames
from broker.listeners.amqp.frames import BODY, HEADER, HEARTBEAT, METHOD, encode_frame
from broker.listeners.amqp.methods import encode_method
from broker.protocol.message import encode_route
from tests.interop.clients import FRAME_MAX, QUORUM, Inbox, Wire, publish_frames, ready_count
from tests.processes.harness import wait_until

PUBLISH = encode_method(1, "basic.publish", route=encode_route("", "nowhere"))


def header(size, class_id=60, properties=b"\0\0"):
    return encode_frame(HEADER, 1, struct.pack(">HHQ", class_id, 0, size) + properties)


def declare_with_table(table):
    fields = b"\0\0\x01q\0" + len(table).to_bytes(4) + table
    return encode_frame(METHOD, 1, b"\0\x32\0\x0a" + fields)


def nested(depth):
    table = b""
    for _ in range(depth):
        table = b"\x01kF" + len(table).to_bytes(4) + table
    return table


VIOLATIONS = {
    "a bad frame end": (501, PUBLISH[:-1] + b"\0"),
    "an oversized frame, before it is sent": (501, struct.pack(">BHI", BODY, 1, 1 << 31)),
    "an unknown frame type": (501, encode_frame(9, 1, b"")),
    "a truncated method": (501, encode_frame(METHOD, 1, b"\0\x32\0\x0a\0")),
    "an unknown field type": (501, declare_with_table(b"\x01k?")),
    "a table nested without end": (501, declare_with_table(nested(2000))),
    "a body longer than declared": (501, PUBLISH + header(1) + encode_frame(BODY, 1, b"ab")),
    "a truncated content header": (501, PUBLISH + header(0, properties=b"")),
    "an unknown method": (503, encode_frame(METHOD, 1, b"\0\x3c\0\x63")),
    "a server's method": (503, encode_method(1, "queue.declare-ok")),
    "a second connection.open": (504, encode_method(0, "connection.open", vhost="/")),
    "a channel that is not open": (504, publish_frames("nowhere", channel=2)),
    "a second channel.open": (504, encode_method(1, "channel.open")),
    "content without a method": (505, header(0)),
    "a method instead of a header": (505, PUBLISH + publish_frames("nowhere")),
    "a body instead of a header": (505, PUBLISH + encode_frame(BODY, 1, b"a")),
    "a header instead of a body": (505, PUBLISH + header(1) + header(1)),
    "content of another class": (505, PUBLISH + header(0, class_id=50)),
    "a heartbeat on a channel": (505, encode_frame(HEARTBEAT, 1, b"")),
    "immediate": (540, publish_frames("nowhere", immediate=True)),
    "a prefetch size": (540, encode_method(1, "basic.qos", size=1)),
    "recover without requeue": (540, encode_method(1, "basic.recover")),
    "stopping the flow": (540, encode_method(1, "channel.flow")),
}


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_a_violation_closes_its_connection_and_no_other(wire, channel, violation):
    code, data = VIOLATIONS[violation]
    wire.write(data)
    assert wire.expect("connection.close")["code"] == code
    assert channel.queue_declare("", exclusive=True).method.queue


def test_another_protocol_is_told_which_one_is_spoken(ports):
    with Wire(ports[0]) as wire:
        wire.write(b"AMQP\x00\x01\x00\x00")
        assert wire.read_to_end() == frames.PROTOCOL_HEADER


@pytest.mark.parametrize(
    "tuning", [{"frame_max": 100}, {"frame_max": FRAME_MAX + 1}, {"channel_max": 0}]
)
def test_tuning_outside_the_limits_is_refused(ports, tuning):
    with Wire(ports[0]) as wire:
        wire.send(0, "connection.tune-ok", **wire.log_in() | tuning)
        assert wire.expect("connection.close")["code"] == 530
        wire.send(0, "connection.close-ok")
        assert wire.read_to_end() == b""


def test_channels_are_limited_to_the_number_agreed(ports):
    with Wire(ports[0]) as wire:
        wire.open(channel_max=2)
        wire.call(2, "channel.open")
        wire.send(3, "channel.open")
        assert wire.expect("connection.close")["code"] == 530


def test_nothing_works_before_a_login(ports):
    with Wire(ports[0]) as wire:
        wire.write(frames.PROTOCOL_HEADER, encode_method(0, "connection.open", vhost="/"))
        assert wire.expect("connection.start")["server"]["product"] == "mini-broker"
        assert wire.expect("connection.close")["code"] == 503


def test_a_bad_login_is_explained_only_to_a_client_that_asks(ports):
    with Wire(ports[0]) as wire:
        wire.write(frames.PROTOCOL_HEADER)
        wire.expect("connection.start")
        wire.send(0, "connection.start-ok", mechanism="PLAIN", response="\0guest\0wrong")
        assert wire.read_to_end() == b""


def test_a_silent_client_gets_heartbeats_and_is_then_dropped(ports):
    with Wire(ports[0]) as wire:
        wire.open(heartbeat_s=1)
        beat, rest = encode_frame(HEARTBEAT, 0, b""), wire.read_to_end()
    assert rest.startswith(beat * 2) and not rest.replace(beat, b"")


def test_an_oversized_message_is_refused_at_its_header(wire):
    wire.write(PUBLISH, header((16 << 20) + 1))
    close = wire.expect("channel.close")
    assert (close["code"], close["class_id"], close["method_id"]) == (406, 60, 40)
    wire.write(encode_frame(BODY, 1, b"ignored"), encode_method(1, "channel.close-ok"))
    wire.call(1, "channel.open")


def test_the_largest_message_passes(wire, name):
    body = bytes(range(256)) * (1 << 16)
    wire.call(1, "queue.declare", queue=name, exclusive=True)
    wire.write(publish_frames(name, body))
    wire.call(1, "basic.get", queue=name, auto_ack=True)
    assert wire.content()[1] == body


def test_unfinished_messages_are_bounded_across_channels(wire):
    numbers = range(2, 11)
    for number in numbers:
        wire.call(number, "channel.open")
    for number in numbers:
        all_but_the_end = publish_frames("nowhere", bytes(16 << 20), channel=number)[: -1024 - 8]
        wire.write(all_but_the_end)
    assert wire.expect("connection.close")["code"] == 506


def test_pipelined_methods_take_effect_in_order(wire, name):
    wire.write(
        encode_method(1, "exchange.declare", name=name, type="direct", nowait=True),
        encode_method(1, "queue.declare", queue=name, durable=True, arguments=QUORUM, nowait=True),
        publish_frames(name, b"before the binding", exchange=name),
        encode_method(1, "queue.bind", source=name, nowait=True),
        publish_frames(name, b"purged", exchange=name),
        encode_method(1, "queue.purge"),
        publish_frames(name, b"kept", exchange=name),
        encode_method(1, "basic.get"),
        encode_method(1, "basic.ack", tag=1),
        encode_method(1, "channel.close"),
        encode_method(0, "connection.close"),
    )
    assert wire.expect("queue.purge-ok") == {"messages": 1}
    assert wire.expect("basic.get-ok")["messages"] == 0
    assert wire.content()[1] == b"kept"
    wire.expect("channel.close-ok")
    wire.expect("connection.close-ok")


def test_a_failure_drops_what_follows_and_answers_a_crossing_close(wire, name):
    wire.call(1, "queue.declare", queue=name, durable=True)
    wire.write(
        encode_method(1, "queue.purge", queue="missing"),
        publish_frames(name),
        encode_method(1, "channel.close"),
    )
    assert wire.expect("channel.close")["code"] == 404
    wire.expect("channel.close-ok")
    wire.send(1, "channel.close-ok")
    wire.call(1, "channel.open")
    assert wire.call(1, "queue.declare", queue=name, passive=True)["messages"] == 0


def test_input_may_arrive_a_byte_at_a_time_and_channels_may_interleave(wire, name):
    wire.call(1, "queue.declare", queue=name, exclusive=True)
    wire.call(2, "channel.open")
    outer, inner = publish_frames(name, b"outer"), publish_frames(name, b"inner", channel=2)
    for byte in outer[:-13] + inner + outer[-13:]:
        wire.write(bytes([byte]))
    wire.call(1, "basic.consume", queue=name, auto_ack=True)
    bodies = {wire.expect("basic.deliver") and wire.content()[1] for _ in range(2)}
    assert bodies == {b"outer", b"inner"}


def test_each_publish_is_confirmed_once_across_queues_and_outcomes(wire, name):
    refusing = {"x-max-length": 0, "x-overflow": "reject-publish"}
    wire.call(1, "queue.declare", queue=name, durable=True, arguments=QUORUM)
    wire.call(1, "queue.declare", queue=f"{name}-full", exclusive=True, arguments=refusing)
    wire.write(publish_frames(name, b"before confirms"))
    wire.call(1, "confirm.select")
    keys = [name] * 50 + ["nowhere", name, f"{name}-full"] * 10 + ["nowhere"] * 20
    wire.write(*map(publish_frames, keys))
    waiting, outcomes, answers = set(range(1, len(keys) + 1)), {}, 0
    while waiting:
        answer, fields = wire.method()
        assert fields["tag"] in waiting
        tags = {tag for tag in waiting if tag <= fields["tag"]}
        outcomes |= dict.fromkeys(tags if fields["multiple"] else {fields["tag"]}, answer)
        waiting -= outcomes.keys()
        answers += 1
    assert answers < len(keys)
    assert outcomes == {
        tag: "basic.nack" if key.endswith("-full") else "basic.ack"
        for tag, key in enumerate(keys, 1)
    }


def test_deleting_ones_own_queue_is_answered_before_the_consumer_is_cancelled(wire, name):
    wire.call(1, "queue.declare", queue=name, exclusive=True)
    wire.call(1, "basic.consume", tag="mine")
    wire.call(1, "queue.delete")
    assert wire.expect("basic.cancel")["tag"] == "mine"


def test_a_reused_consumer_tag_closes_the_connection(wire, name):
    wire.call(1, "queue.declare", queue=name, exclusive=True)
    wire.call(1, "basic.consume", tag="mine")
    wire.send(1, "basic.consume", tag="mine")
    assert wire.expect("connection.close")["code"] == 530


def test_a_client_need_not_wait_for_close_ok(ports, channel, name):
    channel.queue_declare(name, durable=True, arguments=QUORUM)
    with Wire(ports[1]) as wire:
        wire.open()
        wire.write(
            encode_method(
                1, "queue.bind", queue=name, source="amq.direct", routing_key=name, nowait=True
            ),
            publish_frames(name, exchange="amq.direct") * 10,
            encode_method(0, "connection.close"),
        )
    assert len(Inbox(channel, name).bodies(10)) == 10


def test_a_consumer_that_does_not_read_leaves_the_backlog_in_the_queue(wire, channel, name):
    count, body = 800, bytes(64 << 10)
    wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
    wire.call(1, "queue.declare", queue=name, durable=True)
    wire.write(publish_frames(name, body) * count)
    wire.call(1, "queue.declare", queue=name, passive=True)
    wire.call(1, "basic.consume", queue=name, auto_ack=True)
    wait_until(lambda: ready_count(channel, name) < count, "deliveries to start")
    other = channel.connection.channel()
    other.basic_qos(prefetch_count=100)
    assert len(Inbox(other, name).bodies(100)) == 100
    assert ready_count(channel, name) > 0
    for _ in range(count - 100):
        wire.expect("basic.deliver")
        assert wire.content()[1] == body
