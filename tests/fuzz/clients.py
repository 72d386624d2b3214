"""Conversations in the native protocol and in AMQP, with the right password and a wrong one."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import msgpack

from broker.listeners.amqp import frames
from broker.listeners.amqp.methods import decode_method, encode_method
from broker.protocol.frames import CLIENT_PREAMBLE, FrameReader
from broker.protocol.message import encode_route
from broker.protocol.properties import Properties, encode_properties
from tests.fuzz.edits import Edits
from tests.fuzz.node import AMQP_PORT, NATIVE_PORT, Line, beside_a_bystander
from tests.simulator.cluster import PASSWORD, USER

ONLY_IN_TABLES = [Decimal("1.5"), datetime(9999, 1, 1, tzinfo=UTC)]
ONLY_IN_MSGPACK = [msgpack.ExtType(1, b"?"), msgpack.Timestamp(2**62)]

QUEUE_ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-message-ttl": 60_000,
    "x-max-length": 3,
    "x-delivery-limit": 1,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "dead",
}
DEAD_ARGUMENTS = {"x-max-priority": 5, "x-expires": 60_000, "x-max-length-bytes": 9000}
MATCH = {"x-match": "any", "k": 1}
CONSUMER_ARGUMENTS = {"x-priority": 1, "x-consumer-timeout": 60_000, "note": "any"}
PROPERTIES = {
    "headers": {
        "k": 1,
        "CC": ["dead"],
        "BCC": ["q"],
        "x-delivery-count": 1,
        "x-death": [{"queue": "q", "reason": "rejected", "count": 1}],
    },
    "delivery_mode": 2,
    "priority": 1,
    "reply_to": "q",
    "expiration": "50000",
    "message_id": "m",
    "user_id": USER,
}


def native_frame(value):
    packed = msgpack.Packer(unicode_errors="surrogateescape").pack(value)
    return len(packed).to_bytes(4) + packed


def _encode_native(step):
    """A publish may spell its messages out, so that edits reach inside their properties."""
    match step:
        case ["publish", *fields, [[str(exchange), str(key), dict(properties), body], *rest]]:
            route = encode_route(exchange, key)
            first = [route, encode_properties(Properties(**properties)), body]
            step = ["publish", *fields, [first, *rest]]
        case ["call", id, "definitions.import", {"document": dict(document)}]:
            step = ["call", id, "definitions.import", {"document": json.dumps(document).encode()}]
    return native_frame(step)


def _hello(password):
    login = {"user": USER, "password": password, "client_id": bytes(16), "vhost": "/"}
    return ["hello", login | {"epoch": 1, "resent_below": 2, "properties": {"product": "fuzz"}}]


def _call(operation, **arguments):
    return ["call", 1, operation, arguments]


_PLAIN = [b"\0\x01q", b"\x10\0\x02", b"plain"]
_EVERY_NUMBER = [2**40, 2**40 + 99]  # Of those given out in a queue's first term.
MESSAGING = [
    _call("queue.declare", name="q", arguments=QUEUE_ARGUMENTS),
    _call("queue.declare", name="dead", durable=True, arguments=DEAD_ARGUMENTS),
    _call("exchange.declare", name="h", type="headers", arguments={"alternate-exchange": "x"}),
    _call("binding.add", source="h", destination="q", routing_key="", arguments=MATCH),
    ["consume", 2, 9, "amq.rabbitmq.reply-to", {"auto_ack": True}],
    ["publish", 1, 1, True, [["h", "q", PROPERTIES, b"routed"], _PLAIN]],
    ["publish", 5, 5, False, [["", "q", PROPERTIES, b"direct"], _PLAIN]],
    ["get", 3, 1, "q"],
    ["settle", 1, 2, _EVERY_NUMBER],
    ["consume", 4, 2, "q", {"prefetch": 2, "exclusive": False, "arguments": CONSUMER_ARGUMENTS}],
    ["settle", 2, 1, _EVERY_NUMBER],
    ["heartbeat"],
    ["consume", 5, 3, "dead", {"auto_ack": True}],
    _call("status"),
    ["cancel", 6, 2],
    ["acknowledge", 6, _EVERY_NUMBER],
    ["flush", 7, 0],
    _call("queue.list"),
    ["goodbye"],
]
_POLICY = {"ha-mode": "exactly", "ha-params": 2, "max-length": 5, "overflow": "reject-publish"}
_BINDING = {"source": "x", "destination": "q", "destination_type": "queue", "routing_key": "#.a"}
_DEFINITIONS = {
    "vhosts": [{"name": "v", "metadata": {"default_queue_type": "quorum"}}],
    "users": [{"name": "w", "password_hash": "", "tags": ["monitoring"]}],
    "queues": [{"name": "dead", "vhost": "/", "durable": True, "arguments": DEAD_ARGUMENTS}],
    "bindings": [{"vhost": "/", "arguments": MATCH, **_BINDING}],
    "policies": [{"name": "i", "vhost": "/", "pattern": "^d", "definition": _POLICY}],
}
OPERATIONS = [
    _call("queue.declare", name="q", type="classic", node="a", exclusive=False, auto_delete=False),
    _call("exchange.declare", name="x", type="topic", internal=False, arguments={}),
    _call("binding.add", **_BINDING, arguments=MATCH),
    _call("policy.set", name="p", pattern="^q", definition=_POLICY, priority=1, apply_to="all"),
    _call("vhost.add", name="v", default_queue_type="quorum"),
    _call("user.add", name="u", password="p", tags=["management"]),
    _call("user.set_tags", name="u", tags=["monitoring"]),
    _call("permission.set", user="u", vhost="v", configure="^a", write=".*", read=""),
    _call("definitions.import", document=_DEFINITIONS),
    ["publish", 2, 2, True, [["x", "b.a", PROPERTIES, b"routed"]]],
    _call("queue.show", name="q"),
    _call("queue.sync", name="q"),
    _call("binding.list", source="x"),
    _call("policy.list"),
    _call("exchange.list"),
    _call("queue.purge", name="q"),
    _call("binding.remove", **_BINDING, arguments=MATCH),
    _call("queue.delete", name="q", if_empty=True),
    _call("user.delete", name="u"),
]


def _converse(port, preamble, steps, encode, edits, trusted):
    async def talk(cluster, look):
        pieces = edits.of_conversation(steps, encode)
        opening = edits.of_bytes(preamble) if edits.one_in(32) else preamble
        line = await Line.to(port)
        await line.say([opening, *pieces[:-1]], edits)
        await look()
        await line.say(pieces[-1:], edits)
        return line

    return beside_a_bystander(talk, trusted=trusted)


def _native(data, password, steps):
    edits, steps = Edits(data, ONLY_IN_MSGPACK), [_hello(password), *steps]
    trusted = password == PASSWORD
    heard = _converse(NATIVE_PORT, CLIENT_PREAMBLE, steps, _encode_native, edits, trusted)
    answers = list(FrameReader(1 << 30).feed(heard))
    assert not [each for each in answers if "internal_error" in each]
    json.dumps([each for each in answers if each[0] == "reply"])
    return answers


def native(data):
    return _native(data, PASSWORD, MESSAGING)


def operations(data):
    return _native(data, PASSWORD, OPERATIONS)


def native_stranger(data):
    answers = _native(data, "not the password", MESSAGING[:2])
    assert {each[0] for each in answers} <= {"heartbeat", "closing"}
    return answers


def _encode_amqp(step):
    channel, name, fields = step
    if name != "basic.publish":
        return encode_method(channel, name, **fields)
    route, body = encode_route(fields["exchange"], fields["key"]), fields["body"]
    properties = fields["properties"]
    if not isinstance(properties, bytes):
        properties = encode_properties(Properties(**properties))
    method = encode_method(channel, name, route=route, mandatory=fields["mandatory"])
    return method + frames.encode_content(channel, properties, body, 4096)


def _publish(channel, exchange, properties, body):
    fields = {"exchange": exchange, "key": "q", "mandatory": True}
    return [channel, "basic.publish", fields | {"properties": properties, "body": body}]


def _amqp_login(password):
    capabilities = {"consumer_cancel_notify": True, "authentication_failure_close": True}
    client = {"product": "fuzz", "capabilities": capabilities}
    response = f"\0{USER}\0{password}".encode()
    return [
        [0, "connection.start-ok", {"client": client, "mechanism": "PLAIN", "response": response}],
        [0, "connection.tune-ok", {"channel_max": 9, "frame_max": 4096, "heartbeat_s": 60}],
        [0, "connection.open", {"vhost": "/"}],
        [1, "channel.open", {}],
        [1, "queue.declare", {"queue": "q", "durable": True, "arguments": QUEUE_ARGUMENTS}],
    ]


AMQP_MESSAGING = [
    [1, "queue.declare", {"queue": "dead", "exclusive": False, "arguments": DEAD_ARGUMENTS}],
    [1, "exchange.declare", {"name": "h", "type": "headers", "arguments": {"k": "x"}}],
    [1, "queue.bind", {"queue": "q", "source": "h", "routing_key": "", "arguments": MATCH}],
    [1, "exchange.bind", {"destination": "h", "source": "amq.topic", "routing_key": "#"}],
    [1, "confirm.select", {"nowait": False}],
    _publish(1, "amq.topic", PROPERTIES, b"routed"),
    _publish(1, "", PROPERTIES, bytes(5000)),
    _publish(1, "", encode_properties(Properties(**PROPERTIES)), b""),
    [1, "basic.get", {"queue": "q", "auto_ack": False}],
    [1, "basic.reject", {"tag": 1, "requeue": False}],
    [1, "basic.qos", {"count": 2, "shared": False}],
    [1, "basic.consume", {"queue": "q", "tag": "c", "arguments": CONSUMER_ARGUMENTS}],
    [1, "basic.nack", {"tag": 0, "multiple": True, "requeue": True}],
    [1, "basic.ack", {"tag": 0, "multiple": True}],
    [1, "basic.recover", {"requeue": True}],
    [2, "channel.open", {}],
    [2, "tx.select", {}],
    _publish(2, "h", PROPERTIES, b"in a transaction"),
    [2, "tx.commit", {}],
    [2, "basic.consume", {"queue": "dead", "tag": "", "auto_ack": True}],
    [1, "basic.cancel", {"tag": "c"}],
    [1, "queue.purge", {"queue": "q"}],
    [1, "queue.delete", {"queue": "dead", "if_unused": False}],
    [1, "channel.close", {"code": 200}],
    [0, "connection.close", {"code": 200}],
]


def _amqp(data, steps, trusted):
    """The methods that the node sent. Each of its frames must be well formed."""
    edits, header = Edits(data, ONLY_IN_TABLES), frames.PROTOCOL_HEADER
    heard = _converse(AMQP_PORT, header, steps, _encode_amqp, edits, trusted).removeprefix(header)
    methods = []
    while heard:
        kind, _, size = frames.FRAME_START.unpack_from(heard)
        frame, heard = heard[: size + frames.OVERHEAD], heard[size + frames.OVERHEAD :]
        assert frame[-1] == frames.END
        if kind == frames.METHOD:
            methods.append(decode_method(frame[frames.FRAME_START.size : -1]))
    assert not [each for each in methods if each.fields.get("code") == 541]
    return methods


def amqp(data):
    return _amqp(data, _amqp_login(PASSWORD) + AMQP_MESSAGING, trusted=True)


def amqp_stranger(data):
    methods = _amqp(data, _amqp_login("not the password"), trusted=False)
    allowed = {"connection.start", "connection.close", "connection.close-ok"}
    assert {each.name for each in methods} <= allowed
    return methods
