import pika
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.protocol.properties import (
    Properties,
    decode_properties,
    encode_properties,
    inspect_properties,
    join_properties,
    split_properties,
    with_headers,
)
from tests.unit.seeded import seeded

text = st.none() | st.binary(max_size=8).map(lambda raw: raw.decode(errors="surrogateescape"))
properties = st.builds(
    Properties,
    content_type=text,
    content_encoding=text,
    headers=st.none() | st.dictionaries(st.text(max_size=4), st.integers(0, 9), max_size=3),
    delivery_mode=st.sampled_from([None, 1, 2]),
    priority=st.none() | st.integers(0, 255),
    correlation_id=text,
    reply_to=text,
    expiration=text,
    message_id=text,
    timestamp=st.none() | st.integers(0, 2**64 - 1),
    type=text,
    user_id=text,
    app_id=text,
    cluster_id=text,
)


@seeded
@given(properties)
def test_properties_survive_encoding(original):
    encoded = encode_properties(original)
    assert decode_properties(encoded) == original
    assert join_properties(split_properties(encoded)) == encoded


@seeded
@given(properties)
def test_the_hot_path_agrees_with_the_full_decoder(original):
    encoded = encode_properties(original)
    parts, traits = split_properties(encoded), inspect_properties(encoded)
    assert traits.persistent == (original.delivery_mode == 2)
    assert traits.headers == parts.get("headers", b"")
    for name in ("priority", "expiration", "user_id", "reply_to", "message_id"):
        assert getattr(traits, name) == parts.get(name)


@seeded
@given(properties)
def test_properties_of_the_wrong_length_are_refused(original):
    encoded = encode_properties(original)
    for bad in [encoded + b"\x00", *(encoded[:end] for end in range(len(encoded)))]:
        for read in (split_properties, inspect_properties):
            with pytest.raises(ValueError, match="flags"):
                read(bad)


@pytest.mark.parametrize("read", [split_properties, inspect_properties])
def test_flags_that_name_no_property_are_refused(read):
    with pytest.raises(ValueError, match="flags"):
        read(b"\x00\x01")


def test_the_encoding_is_the_one_that_pika_writes():
    values = {name: name for name in Properties.__slots__}
    values |= {"headers": {"k": "v"}, "delivery_mode": 2, "priority": 7, "timestamp": 99}
    theirs = b"".join(pika.BasicProperties(**values).encode())
    assert encode_properties(Properties(**values)) == theirs


def test_editing_headers_keeps_the_bytes_of_the_others():
    before = {"app_id": b"\xff", "headers": b"\x05shorts\x00\x07\x03BCCV\x05countb\x01"}
    after = split_properties(with_headers(join_properties(before), {"count": 2}, remove=["BCC"]))
    assert after == before | {"headers": b"\x05shorts\x00\x07\x05countl" + (2).to_bytes(8)}


def test_headers_appear_only_when_one_is_set():
    assert with_headers(b"\x00\x00", {}, remove=["BCC"]) == b"\x00\x00"
    assert decode_properties(with_headers(b"\x00\x00", {"a": 1})).headers == {"a": 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("priority", 256),
        ("priority", "high"),
        ("timestamp", -1),
        ("message_id", "x" * 256),
        ("expiration", 1000),
        ("headers", ["a"]),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        encode_properties(Properties(**{name: value}))
