"""AMQP's tables, properties and methods alone, where a run costs microseconds."""

from broker.listeners.amqp.errors import AmqpError
from broker.listeners.amqp.methods import FIELDS, decode_method, encode_method
from broker.protocol import properties, tables
from tests.fuzz.clients import ONLY_IN_TABLES, PROPERTIES
from tests.fuzz.edits import NESTED_TO_THE_LIMIT, Edits

TABLE = {"all": [True, 1, 0.5, "é", b"\xff", None, *ONLY_IN_TABLES], **NESTED_TO_THE_LIMIT}
_NARROW_NUMBERS = b"\x01ab\xff\x01bu\0\x01\x01cI\0\0\0\x01\x01df\x7f\xc0\0\0"


def codecs(data):
    """Returns whether the changed sample was still accepted."""
    edits = Edits(data)
    check, valid = edits.pick(_SAMPLES)
    if check is _method:
        valid = encode_method(1, edits.pick(list(FIELDS)), route=b"\0\x01q", arguments=TABLE)[7:-1]
    for _ in range(edits.below(4)):
        valid = edits.of_bytes(valid)
    check(data)
    return check(valid)


def _or_none(read, data, refusal=ValueError):
    try:
        return read(data)
    except refusal:
        return None


def _table(data):
    """What can be read can be split, and written again."""
    fields = _or_none(tables.split_table, data)
    if (table := _or_none(tables.decode_table, data)) is not None:
        encoded = tables.encode_table(table)
        assert tables.encode_table(tables.decode_table(encoded)) == encoded
        assert tables.encode_table(tables.decode_table(tables.join_table(fields))) == encoded
    return table is not None


def _properties(data):
    """The hot path and the full decoder accept the same inputs, and read them alike."""
    traits = _or_none(properties.inspect_properties, data)
    parts = _or_none(properties.split_properties, data)
    assert (traits is None) == (parts is None)
    if parts is not None:
        assert properties.join_properties(parts) == data
        expected = {"persistent": parts.get("delivery_mode") == 2, "headers": b""} | parts
        assert traits == tuple(map(expected.get, traits._fields))
        _table(traits.headers)
    return parts is not None


def _method(data):
    if method := _or_none(decode_method, data, AmqpError):
        frame = encode_method(1, method.name, **method.fields)
        assert encode_method(1, method.name, **decode_method(frame[7:-1]).fields) == frame
    return method is not None


_SAMPLES = [
    (_table, _NARROW_NUMBERS + tables.encode_table(TABLE)),
    (_properties, properties.encode_properties(properties.Properties(**PROPERTIES))),
    (_method, b""),
]
