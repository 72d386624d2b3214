"""The hand-tuned codecs must agree with the plain ones, and stop at whatever is unusual."""

import pamqp.frame
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.listeners.amqp import frames
from broker.listeners.amqp.methods import encode_method
from broker.protocol.message import encode_route

FRAME_MAX = 4096
ROUTES = [encode_route("", ""), encode_route("", "q"), encode_route("logs", "a.b")]
PROPERTIES = [b"\x00\x00", b"\x10\x00\x02", b"\x10\x00\x01"]
MESSAGE = (ROUTES[1], PROPERTIES[1], b"body")

seeded = settings(derandomize=True, deadline=None)


def batches(*bodies):
    message = st.tuples(*map(st.sampled_from, (ROUTES, PROPERTIES, bodies)))
    return st.lists(message, min_size=1, max_size=12)


def publish(message, channel=1, **flags):
    route, properties, body = message
    method = encode_method(channel, "basic.publish", route=route, **flags)
    return method + frames.encode_content(channel, properties, body, FRAME_MAX)


def ack(tag, multiple=False, channel=1):
    return encode_method(channel, "basic.ack", tag=tag, multiple=multiple)


@seeded
@given(batches(b"", b"a", b"\xce", b"longer"), st.booleans(), st.data())
def test_publishes_are_read_up_to_the_last_whole_one(messages, mandatory, data):
    encoded = [publish(message, mandatory=mandatory) for message in messages]
    whole = data.draw(st.integers(1, len(messages)))
    tail = encoded[-1][: data.draw(st.integers(0, len(encoded[-1]) - 1))]
    stream = b"before" + b"".join(encoded[:whole])
    read = frames.read_publishes(stream + tail, 6, 1, FRAME_MAX)
    assert read == (messages[:whole], mandatory, len(stream))


def test_reading_publishes_stops_at_anything_unusual():
    first = publish(MESSAGE)
    for unusual in [
        publish(MESSAGE, channel=2),
        publish(MESSAGE, mandatory=True),
        publish(MESSAGE, immediate=True),
        publish((*MESSAGE[:2], bytes(FRAME_MAX))),
        publish((*MESSAGE[:2], bytes(101))),
        publish((MESSAGE[0], bytes(101), b"")),
        publish((MESSAGE[0], b"", b"")),
        ack(1),
    ]:
        read = frames.read_publishes(first + unusual + first, 0, 1, 100)
        assert read == ([MESSAGE], False, len(first))


def test_no_damage_to_the_framing_of_a_publish_goes_unnoticed():
    good = publish(MESSAGE)
    ticket, key, properties, body = (11, 12), [15], range(37, 40), range(48, 52)
    for at in set(range(len(good))) - {*ticket, *key, *properties, *body}:
        damaged = good[:at] + bytes([good[at] ^ 0x40]) + good[at + 1 :]
        read = frames.read_publishes(good + damaged + good, 0, 1, FRAME_MAX)
        assert read == ([MESSAGE], False, len(good)), at


def test_consecutive_acks_become_one_span():
    run = ack(3, multiple=True) + ack(4) + ack(5) + ack(9) + ack(10) + ack(11, multiple=True)
    spans, at = frames.read_acks(run + ack(12, channel=2), 0, 1)
    assert (spans, at) == ([(3, 6, True), (9, 11, False), (11, 12, True)], len(run))


def test_an_ack_of_everything_is_never_merged():
    spans, _ = frames.read_acks(ack(0, multiple=True) + ack(1) + ack(2)[:-1], 0, 1)
    assert spans == [(0, 1, True), (1, 2, False)]


@seeded
@given(batches(b"", b"a", b"b", bytes(FRAME_MAX - 8), bytes(FRAME_MAX - 7)), st.booleans())
def test_a_batch_of_deliveries_is_its_messages_one_by_one(messages, redelivered):
    expected = b"".join(
        encode_method(
            5, "basic.deliver", consumer_tag="me", tag=tag, redelivered=redelivered, route=route
        )
        + frames.encode_content(5, properties, body, FRAME_MAX)
        for tag, (route, properties, body) in enumerate(messages, 9)
    )
    assert (
        b"".join(frames.encode_deliveries(5, b"me", 9, redelivered, messages, FRAME_MAX))
        == expected
    )


def test_a_body_is_split_to_the_receivers_frame_size():
    body = bytes(range(256)) * 40
    rest, found = frames.encode_content(1, PROPERTIES[1], body, FRAME_MAX), []
    while rest:
        size, _, frame = pamqp.frame.unmarshal(rest)
        assert size <= FRAME_MAX
        found.append(frame)
        rest = rest[size:]
    assert (found[0].body_size, found[0].properties.delivery_mode) == (len(body), 2)
    assert b"".join(frame.value for frame in found[1:]) == body


def test_confirms_are_acks():
    assert frames.encode_confirms(1, frames.ACK, [4, 5], False) == ack(4) + ack(5)
    nack = encode_method(1, "basic.nack", tag=4, multiple=True)
    assert frames.encode_confirms(1, frames.NACK, [4], True) == nack
