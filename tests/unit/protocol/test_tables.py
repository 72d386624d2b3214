import contextlib
import struct
from datetime import UTC, datetime
from decimal import Decimal

import pika.data
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.protocol.tables import (
    NESTING_MAX,
    decode_table,
    decode_value,
    encode_table,
    join_table,
    split_table,
)
from tests.unit.seeded import seeded

names = st.text(max_size=8)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=20),
    st.binary(max_size=20),
    st.decimals(-1000, 1000, places=3),
    st.integers(0, 2**33).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6
)
tables = st.dictionaries(names, values, max_size=5)

WIRE_VALUES = [
    (b"t\x01", True),
    (b"b\xff", -1),
    (b"B\xff", 255),
    (b"s\xff\xfe", -2),
    (b"u\xff\xfe", 65534),
    (b"I\xff\xff\xff\xfd", -3),
    (b"i\xff\xff\xff\xfd", 2**32 - 3),
    (b"l" + struct.pack(">q", -4), -4),
    (b"L" + struct.pack(">q", -5), -5),
    (b"f" + struct.pack(">f", 1.5), 1.5),
    (b"d" + struct.pack(">d", 0.1), 0.1),
    (b"D\x02\x00\x00\x01\x3a", Decimal("3.14")),
    (b"S\x00\x00\x00\x02\xc3\xbc", "ü"),
    (b"S\x00\x00\x00\x01\xff", b"\xff"),
    (b"x\x00\x00\x00\x01a", b"a"),
    (b"A\x00\x00\x00\x03b\x01V", [1, None]),
    (b"T" + struct.pack(">Q", 86400), datetime(1970, 1, 2, tzinfo=UTC)),
    (b"T" + struct.pack(">Q", 1_700_000_000_000), 1_700_000_000_000),
    (b"T" + struct.pack(">q", -1), -1),
    (b"F\x00\x00\x00\x03\x01kV", {"k": None}),
    (b"V", None),
]


@seeded
@given(tables)
def test_a_table_survives_encoding(table):
    encoded = encode_table(table)
    assert decode_table(encoded) == table
    assert encode_table(decode_table(encoded)) == encoded
    assert join_table(split_table(encoded)) == encoded


@pytest.mark.parametrize(("field", "value"), WIRE_VALUES)
def test_each_type_tag_is_read_and_kept_by_a_split(field, value):
    assert decode_value(field) == value
    assert type(decode_value(field)) is type(value)
    assert split_table(b"\x01k" + field + b"\x01zV") == {b"k": field, b"z": b"V"}


@pytest.mark.parametrize(("field", "_value"), WIRE_VALUES)
def test_a_value_cut_short_or_followed_by_more_is_refused(field, _value):
    for bad in (field[:-1], field + b"V"):
        with pytest.raises(ValueError, match="field"):
            decode_value(bad)


def test_pika_and_this_codec_read_each_other():
    table = {"a": [1, "ü", None], "b": {"c": 2**40}, "d": Decimal("-1.25"), "e": b"\x00", "f": True}
    pieces = []
    pika.data.encode_table(pieces, table)
    assert decode_table(b"".join(pieces)[4:]) == table
    ours = encode_table(table)
    assert pika.data.decode_table(len(ours).to_bytes(4) + ours, 0)[0] == table


@seeded
@given(tables, st.data())
def test_a_damaged_table_raises_nothing_but_value_error(table, data):
    damaged = bytearray(encode_table(table) + b"\x01kV")
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ValueError):
        assert len(decode_table(bytes(damaged))) == len(split_table(bytes(damaged)))


def test_a_nested_value_cannot_reach_past_its_container():
    with pytest.raises(ValueError, match="cut short"):
        decode_table(b"\x01kA\x00\x00\x00\x01b" + b"\x01zV")


def test_a_name_that_is_not_utf8_keeps_its_bytes():
    assert encode_table(decode_table(b"\x01\xffV")) == b"\x01\xffV"


def test_nesting_is_limited_in_both_directions():
    value = []
    for _ in range(NESTING_MAX - 2):
        value = [value]
    field = split_table(encode_table({"v": value}))[b"v"]
    assert decode_value(field) == value
    with pytest.raises(ValueError, match="nested"):
        encode_table({"v": [value]})
    with pytest.raises(ValueError, match="nested"):
        decode_value(b"A" + len(field).to_bytes(4) + field)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"k": 2**63}, "64 bits"),
        ({"k": object()}, "type object"),
        ({"k": Decimal("NaN")}, "decimal"),
        ({"k": Decimal(2**31)}, "decimal"),
        ({"k": Decimal("1e999999999")}, "decimal"),
        ({"k": datetime(1969, 1, 1)}, "1970"),
        ({"k" * 256: 1}, "255 bytes"),
        ({1: 1}, "must be a string"),
    ],
)
def test_what_a_table_cannot_hold_is_refused(table, reason):
    with pytest.raises(ValueError, match=reason):
        encode_table(table)
