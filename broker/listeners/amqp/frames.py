"""Frames, and the hand-tuned codecs of the paths that every message takes.

A frame is its kind (1 byte), channel (2), payload size (4), the payload, and the byte 0xCE. A
message is a method frame, a content header frame, and as many body frames as it needs.

The readers here are shortcuts. Each takes what is whole, valid and usual, stops at anything else,
and leaves that to the frame-by-frame path, which alone reports errors.
"""

import struct
from collections.abc import Iterable, Sequence

from broker.listeners.outflow import Piece
from broker.protocol.bulk import BULK_BYTES_MIN
from broker.protocol.message import Message

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD = 1
HEADER = 2
BODY = 3
HEARTBEAT = 8
END = 0xCE
OVERHEAD = 8
FRAME_START = struct.Struct(">BHI")
CONTENT_START = struct.Struct(">IQ")

# A class id and a method id, as one number.
PUBLISH, DELIVER, ACK, NACK = (60 << 16 | method for method in (40, 60, 80, 120))
BASIC_CONTENT = 60 << 16

_METHOD_START = struct.Struct(">BHII")
_HEADER_START = struct.Struct(">BHIIQ")
_SETTLE = struct.Struct(">BHIIQBB")
_TAG = struct.Struct(">Q")
# The same starts, after the end of the frame before.
_THEN_FRAME = struct.Struct(">BBHI")
_THEN_HEADER = struct.Struct(">BBHIIQ")

# The delivery tags [start, stop), and whether all earlier ones go with them.
TagSpan = tuple[int, int, bool]


def encode_frame(kind: int, channel: int, payload: bytes) -> bytes:
    return b"%b%b\xce" % (FRAME_START.pack(kind, channel, len(payload)), payload)


def read_publishes(
    data: bytes, at: int, channel: int, payload_max: int
) -> tuple[list[Message], bool, int]:
    """Read the publishes at `at` that have one body frame at most and the same `mandatory` flag.

    Returns the messages, that flag, and where reading stopped.
    """
    messages: list[Message] = []
    append, starts_with = messages.append, data.startswith
    method = b""
    route = b""
    mandatory = 0
    try:
        while True:
            if not (method and starts_with(method, at)):
                kind, number, size, ids = _METHOD_START.unpack_from(data, at)
                if ids != PUBLISH or kind != METHOD or number != channel:
                    break
                key_at = at + 14 + data[at + 13]
                flags_at = key_at + 1 + data[key_at]
                flags = data[flags_at]
                if flags_at != at + 6 + size or data[flags_at + 1] != END:
                    break
                if flags > 1 or (messages and flags != mandatory):
                    break
                method = data[at : flags_at + 2]
                route = data[at + 13 : flags_at]
                mandatory = flags

            header_at = at + len(method)
            kind, number, size, content, body_size = _HEADER_START.unpack_from(data, header_at)
            header_end = header_at + 7 + size
            if kind != HEADER or number != channel or content != BASIC_CONTENT:
                break
            if not 14 <= size <= payload_max or body_size > payload_max:
                break
            properties = data[header_at + 19 : header_end]
            if not body_size:
                if data[header_end] != END:
                    break
                append((route, properties, b""))
                at = header_end + 1
                continue
            if _THEN_FRAME.unpack_from(data, header_end) != (END, BODY, channel, body_size):
                break

            # A publisher often repeats everything but the body, which one comparison then checks.
            lead = data[at : header_end + 8]
            lead_size = len(lead)
            while data[end := at + lead_size + body_size] == END:
                append((route, properties, data[at + lead_size : end]))
                at = end + 1
                if not starts_with(lead, at):
                    break
            else:
                break
    except (IndexError, struct.error):
        pass  # The data ends inside a message.
    return messages, bool(mandatory), at


def read_acks(data: bytes, at: int, channel: int) -> tuple[list[TagSpan], int]:
    """Read the acks at `at`, merging consecutive tags. Returns them and where reading stopped."""
    spans: list[TagSpan] = []
    lead = _METHOD_START.pack(METHOD, channel, 13, ACK)
    last = len(data) - _SETTLE.size
    while at <= last and data.startswith(lead, at) and data[at + 20] == END:
        (tag,) = _TAG.unpack_from(data, at + 11)
        multiple = data[at + 19] & 1 == 1
        if spans and not multiple and spans[-1][1] == tag > 1:
            start, _, multiple = spans[-1]
            spans[-1] = (start, tag + 1, multiple)
        else:
            spans.append((tag, tag + 1, multiple))
        at += _SETTLE.size
    return spans, at


def encode_confirms(channel: int, ids: int, tags: Iterable[int], multiple: bool) -> bytes:
    """An ACK or a NACK for each tag."""
    pack = _SETTLE.pack
    return b"".join([pack(METHOD, channel, 13, ids, tag, multiple, END) for tag in tags])


def encode_content(channel: int, properties: bytes, body: bytes, frame_max: int) -> bytes:
    """The frames that follow a method which carries a message."""
    return b"".join(content_pieces(channel, properties, body, frame_max))


def content_pieces(channel: int, properties: bytes, body: bytes, frame_max: int) -> list[Piece]:
    """The same frames, without a copy of the body."""
    size = 12 + len(properties)
    parts: list[Piece] = [
        _HEADER_START.pack(HEADER, channel, size, BASIC_CONTENT, len(body)),
        properties,
    ]
    view = memoryview(body)
    step = frame_max - OVERHEAD
    for at in range(0, len(body), step):
        piece = view[at : at + step]
        parts += (_THEN_FRAME.pack(END, BODY, channel, len(piece)), piece)
    parts.append(b"\xce")
    return parts


def encode_deliveries(
    channel: int,
    consumer_tag: bytes,
    first_tag: int,
    redelivered: bool,
    messages: Sequence[Message],
    frame_max: int,
) -> list[Piece]:
    """Everything around a message's tag and body is reused for as long as it stays the same.

    Large bodies are not copied.
    """
    pieces = list[Piece]()
    parts = list[Piece]()
    pack_tag = _TAG.pack
    body_max = min(frame_max - OVERHEAD, BULK_BYTES_MIN - 1)
    last_route = b""
    last_properties = b""
    last_size = -1
    before_tag = after_tag = before_body = b""
    for tag, (route, properties, body) in enumerate(messages, first_tag):
        if route != last_route:
            size = 14 + len(consumer_tag) + len(route)
            start = _METHOD_START.pack(METHOD, channel, size, DELIVER)
            before_tag = b"%b%c%b" % (start, len(consumer_tag), consumer_tag)
            after_tag = b"%c%b" % (redelivered, route)
            last_route = route
        size = len(body)
        if size != last_size or properties != last_properties:
            if not 0 < size <= body_max:
                content = content_pieces(channel, properties, body, frame_max)
                parts += (before_tag, pack_tag(tag), after_tag, b"\xce")
                if size < BULK_BYTES_MIN:
                    parts += content
                else:
                    pieces += (b"".join(parts), *content)
                    parts = []
                continue
            before_body = (
                _THEN_HEADER.pack(END, HEADER, channel, 12 + len(properties), BASIC_CONTENT, size)
                + properties
                + _THEN_FRAME.pack(END, BODY, channel, size)
            )
            last_properties, last_size = properties, size
        parts += (before_tag, pack_tag(tag), after_tag, before_body, body, b"\xce")
    return [*pieces, b"".join(parts)] if parts else pieces
