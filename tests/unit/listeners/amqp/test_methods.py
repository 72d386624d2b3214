"""The method codec, checked against pamqp's independent one."""

import pamqp.commands
import pamqp.frame
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.handshake import read_credentials
from broker.listeners.amqp.methods import FIELDS, decode_method, encode_close, encode_method
from broker.protocol import errors
from broker.protocol.message import encode_route
from broker.protocol.tables import encode_table

SAMPLES = {
    "u8": 7,
    "u16": 513,
    "u32": 70_000,
    "u64": 1 << 40,
    "str": "text",
    "name": "name",
    "raw": b"raw",
    "blob": b"blob",
    "table": {"key": "value"},
    "route": encode_route("exchange", "key"),
}
# pamqp lacks or deprecates these, or insists on its own value for a reserved field.
NOT_IN_PAMQP = {
    "access.request",
    "access.request-ok",
    "basic.recover-async",
    "channel.open",
    "channel.open-ok",
}


def sample(name, bit_set=None):
    return {
        field: field == bit_set if kind == "bit" else SAMPLES[kind]
        for field, kind in FIELDS[name]
        if field != "_"
    }


def payload_of(frame):
    return frame[7:-1]


@pytest.mark.parametrize("name", FIELDS)
def test_every_method_round_trips(name):
    for bit_set in [None, *(field for field, kind in FIELDS[name] if kind == "bit")]:
        fields = sample(name, bit_set)
        assert decode_method(payload_of(encode_method(1, name, **fields))) == (name, fields)


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - NOT_IN_PAMQP))
def test_pamqp_reads_the_same_method_and_writes_the_same_bytes(name):
    frame = encode_method(3, name, **sample(name, "nowait"))
    size, channel, theirs = pamqp.frame.unmarshal(frame)
    assert (size, channel, theirs.name.lower()) == (len(frame), 3, name.replace("-", ""))
    assert pamqp.frame.marshal(theirs, 3) == frame
    if "nowait" in sample(name):
        assert theirs.nowait is True


@pytest.mark.parametrize("flag", ["passive", "durable", "exclusive", "auto_delete"])
def test_bits_keep_their_places(flag):
    theirs = pamqp.commands.Queue.Declare(queue="q", **{flag: True})
    fields = decode_method(payload_of(pamqp.frame.marshal(theirs, 1))).fields
    assert [name for name, value in fields.items() if value is True] == [flag]


def test_names_lose_line_breaks_and_keep_everything_else():
    frame = encode_method(1, "queue.purge", queue="ü*(\r\n)")
    assert decode_method(payload_of(frame)).fields["queue"] == "ü*()"


@pytest.mark.parametrize(
    ("payload", "reply"),
    [
        (b"\x00", Reply.FRAME_ERROR),
        (b"\x00\x3c\x00\x63", Reply.COMMAND_INVALID),
        (b"\x00\x32\x00\x1e\x00\x00\x05ab", Reply.FRAME_ERROR),
        (b"\x00\x32\x00\x1e\x00\x00\x01a\x00extra", Reply.FRAME_ERROR),
        (b"\x00\x32\x00\x1e\x00\x00\x01\xff\x00", Reply.SYNTAX_ERROR),
        (b"\x00\x32\x00\x0a\x00\x00\x01q\x00\xff\xff\xff\xff", Reply.FRAME_ERROR),
    ],
)
def test_a_malformed_method_is_refused(payload, reply):
    with pytest.raises(AmqpError) as refusal:
        decode_method(payload)
    assert refusal.value.reply == reply


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(sorted(FIELDS)), st.binary(max_size=40))
def test_arbitrary_fields_are_decoded_or_refused(name, noise):
    try:
        assert decode_method(encode_method(1, name)[7:11] + noise).name == name
    except AmqpError as error:
        assert error.closes_connection


@pytest.mark.parametrize(
    ("error", "code", "closes_connection"),
    [
        (errors.AccessRefused, 403, False),
        (errors.NotFound, 404, False),
        (errors.QueueDown, 404, False),
        (errors.ResourceLocked, 405, False),
        (errors.PreconditionFailed, 406, False),
        (errors.NotAllowed, 530, True),
        (errors.Unavailable, 541, True),
    ],
)
def test_broker_errors_have_reply_codes(error, code, closes_connection):
    translated = AmqpError.of(error("why"))
    assert (translated.reply, translated.closes_connection) == (code, closes_connection)
    assert str(translated) == f"{Reply(code).name} - why"


def test_a_long_error_is_cut_between_characters():
    frame = encode_close(1, AmqpError(Reply.NOT_FOUND, "é" * 200), "queue.declare")
    close = pamqp.frame.unmarshal(frame)[2]
    assert (close.reply_code, close.class_id, close.method_id) == (404, 50, 10)
    assert close.reply_text == "NOT_FOUND - " + "é" * 121


def test_both_login_mechanisms_are_read():
    assert read_credentials("PLAIN", b"\0ann\0secret") == ("ann", "secret")
    response = encode_table({"LOGIN": "ann", "PASSWORD": "secret"})
    assert read_credentials("AMQPLAIN", response) == ("ann", "secret")


@pytest.mark.parametrize("mechanism", ["PLAIN", "AMQPLAIN", "EXTERNAL"])
def test_a_malformed_login_is_refused_without_being_quoted(mechanism):
    with pytest.raises(AmqpError, match="ACCESS_REFUSED") as refusal:
        read_credentials(mechanism, b"secret\xff")
    assert "secret" not in str(refusal.value)
