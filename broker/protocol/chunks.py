"""Some of a queue's messages, with what the queue knew of them, as a backup holds them."""

from typing import Annotated

import msgspec

_Time = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]


class Facts(msgspec.Struct, array_like=True, gc=False):
    """Of one message. Times are in milliseconds since 1970."""

    arrived_ms: _Time
    attempts: _Count = 0
    redelivered: bool = False
    due_ms: _Time = 0  # If it has had a delay or a back-off.
    ttl_start_ms: _Time = 0  # When its own delay ended, or ends.
    # Why and when it died, if it is a dead letter that has yet to reach its targets.
    death: tuple[str, _Time] | None = None


class Chunk(msgspec.Struct, array_like=True):
    messages: list[tuple[bytes, bytes, bytes]]
    facts: list[Facts]


encode_chunk = msgspec.msgpack.Encoder().encode
decode_chunk = msgspec.msgpack.Decoder(Chunk).decode
