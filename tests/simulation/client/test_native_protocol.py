"""The native listener, spoken to as docs/protocol.md describes, and otherwise."""

import asyncio
import struct

import pytest

from tests.simulation.steps.raw import HELLO, PREAMBLE, Raw, frame
from tests.simulator.cluster import story

MESSAGE = [b"\x00\x01q", b"\x10\x00\x02", b"hi"]


@story(nodes=1)
async def test_the_documented_conversation_with_fields_from_a_later_version(cluster):
    raw = await Raw.open()
    for byte in PREAMBLE:
        raw.transport.write(bytes([byte]))
        await asyncio.sleep(0.01)
    kind, welcome = await raw.ask("hello", HELLO | {"later": 1}, "later")
    assert (kind, welcome["node"]) == ("welcome", "a")
    kind, id, declared = await raw.ask("call", 1, "queue.declare", {"name": "q", "type": "quorum"})
    assert (kind, id, declared["name"]) == ("reply", 1, "q")
    resolved = await raw.ask("publish", 1, 1, True, [MESSAGE], "later")
    assert resolved == ["resolved", [1, 2], 0, ""]
    kind, subscription, queue_id, first, *delivered = await raw.ask("get", 2, 1, "q")
    assert (kind, subscription, queue_id) == ("deliver", 1, cluster.queue_id("q"))
    assert delivered == [False, [MESSAGE], 0]
    assert await raw.next() == ["reply", 2, None]
    raw.transport.write(frame("settle", 1, 0, [first, first + 1]))
    assert await raw.ask("flush", 3, 0) == ["reply", 3, None]
    assert (await raw.ask("call", 4, "nonsense", {}))[:2] == ["error", 4]
    assert (await raw.ask("publish", 2, 2, True, [[MESSAGE[0], b"\xff", b""]]))[1:3] == [[2, 3], 1]
    assert await raw.ask("goodbye") is None
    assert (await cluster.show("q"))["messages"] == 0


BEFORE_LOGIN = [
    (b"AMQP\x00\x00\x09\x01", "native port"),
    (b"GET /", "native port"),
    (b"MBROKR\x00\x02", "version 2 is not supported"),
    (PREAMBLE + struct.pack(">I", 20_000), "over the limit of 16384"),
    (PREAMBLE + frame("call", 1, "status", {}), "before the login"),
    (PREAMBLE + frame("hello", HELLO) + frame("flush", 1, 0), "before the login"),
    (PREAMBLE + frame("hello", {}), "client_id must be binary"),
    (PREAMBLE + frame("hello", HELLO | {"client_id": b"short"}), "16 bytes"),
    (PREAMBLE + frame("hello", HELLO | {"password": 7}), "password must be a string"),
    (PREAMBLE + frame("hello", HELLO | {"epoch": 2**40}), "too large"),
]
AFTER_LOGIN = [
    (b"\xff\xff\xff\xff", "over the limit"),
    (b"\x00\x00\x00\x01\xc1", "not valid msgpack"),
    (b"\x00\x00\x00\x00", "not valid msgpack"),
    (b"\x00\x00\x00\x01\x07", "must be an array"),
    (frame(), "starts with its kind"),
    (frame("dance"), "unknown frame kind 'dance'"),
    (frame("hello", HELLO), "only once"),
    (frame("flush"), "needs 2 fields"),
    (frame("flush", -1, 0), "unsigned integer"),
    (frame("flush", True, 0), "unsigned integer"),
    (frame("call", 1, "status", []), "must be a map"),
    (frame("publish", 0, 0, True, [MESSAGE]), "must rise"),
    (frame("publish", 2**63, 1, True, [MESSAGE]), "must rise"),
    (frame("publish", 1, 2, True, [MESSAGE]), "lowest unresolved"),
    (frame("publish", 1, 1, True, []), "at least one"),
    (frame("publish", 1, 1, True, 7), "an array of at least one"),
    (frame("publish", 1, 1, True, [MESSAGE, MESSAGE[:2]]), "route, properties and body"),
    (frame("publish", 1, 1, True, [[*MESSAGE[:2], "text"]]), "must be binary"),
    (frame("publish", 1, 1, True, [[b"", *MESSAGE[1:]]]), "two short strings"),
    (frame("publish", 1, 1, True, [[b"\x00\x05q", *MESSAGE[1:]]]), "two short strings"),
    (frame("publish", 1, 1, True, [MESSAGE] * 65537), "exceed the credit"),
    (frame("settle", 1, 4, [1, 2]), "settlement"),
    (frame("settle", 1, 0, [2, 1]), "increasing"),
    (frame("postpone", 1, -1, [1, 2]), "unsigned integer"),
    (frame("postpone", 1, 2**60, [1, 2]), "a delay is at most"),
    (frame("acknowledge", 1, [0, 2**64 - 1]), "at most"),
    (frame("consume", 1, 1, "q", {"prefetch": 65536}), "prefetch"),
    (frame("consume", 1, 1, "q", {"auto_ack": 1}), "auto_ack must be a boolean"),
    (frame("consume", 1, 1, "q", {}) + frame("get", 2, 1, "q"), "in use"),
    (frame("flush", 1, 0) * 2000, "requests are in flight"),
]


@story(nodes=1)
async def test_bad_input_gets_one_clear_error_and_harms_nobody_else(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    for login, cases in ((False, BEFORE_LOGIN), (True, AFTER_LOGIN)):
        for data, expected in cases:
            words = await (await Raw.open(data, login=login)).last_words()
            assert words.startswith("protocol_error: ") and expected in words
    await queue.publish(b"still here")
    await cluster.until_shown("q", messages=1, consumers=0)
    assert not cluster.logged("lost the connection", on=["client"])


@story(nodes=1)
async def test_a_publisher_that_ignores_its_credit_is_closed(cluster):
    await cluster.declare("q")
    raw = await Raw.open(login=True)
    cluster["a"].disk.stall()
    message = [*MESSAGE[:2], bytes(raw.welcome["credit_bytes"])]
    for number in (1, 2, 3):
        raw.transport.write(frame("publish", number, 1, True, [message]))
    assert "exceed the credit" in await raw.last_words()


@story(nodes=1)
@pytest.mark.parametrize(
    ("login", "seconds", "expected"), [(False, 10, "no login within"), (True, 20, "nothing came")]
)
async def test_a_silent_client_is_dropped(cluster, login, seconds, expected):
    raw, opened_at = await Raw.open(login=login), cluster.loop.now
    assert expected in await raw.last_words()
    assert seconds <= cluster.loop.now - opened_at < seconds + 3


@story(nodes=1)
async def test_deliveries_wait_for_a_client_that_does_not_read(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish_many([bytes(100_000)] * 300)
    raw = await Raw.open(frame("consume", 1, 1, "q", {}), login=True)
    raw.transport.pause_reading()
    await asyncio.sleep(5)
    assert raw.transport.peer.get_write_buffer_size() < 10_000_000
    raw.transport.resume_reading()
    assert await raw.next() == ["reply", 1, None]
    delivered = 0
    while delivered < 300:
        delivered += len((await raw.next())[5])
    assert (await queue.show())["messages_unacknowledged"] == 300
