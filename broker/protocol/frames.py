"""Length-prefixed msgpack frames, as clients and peers both send them."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from broker.protocol.bulk import ends_in_bulk, pack_in_pieces
from broker.protocol.errors import ProtocolError

# The first eight bytes of a connection: who is calling, then the protocol version.
CLIENT_PREAMBLE = b"MBROKR\x00\x01"
PEER_PREAMBLE = b"MBPEER\x00\x02"

_LENGTH = struct.Struct(">I")


def encode_frame(value: object) -> Sequence[bytes]:
    """The length, then the rest, in pieces so that a large frame is not copied again."""
    if ends_in_bulk(value):
        pieces = pack_in_pieces(value)
        return _LENGTH.pack(sum(map(len, pieces))), *pieces
    packed: bytes = msgpack.packb(value)
    return _LENGTH.pack(len(packed)), packed


class FrameReader:
    """Turns a byte stream into values. Arrays become tuples."""

    def __init__(self, frame_bytes_max: int) -> None:
        self.frame_bytes_max = frame_bytes_max
        self.trusted = False  # Whether the lengths inside a frame can be believed.
        self._pieces: list[bytes] = []
        self._lacking = 0
        self.unfinished_bytes = 0  # Of the frame that has not all come.

    def feed(self, data: bytes) -> Iterator[Any]:
        """Yield each frame that `data` completes. Raises ProtocolError on a bad one."""
        if self._pieces:
            self._pieces.append(data)
            self._lacking -= len(data)
            self.unfinished_bytes += len(data)
            if self._lacking > 0:
                return
            data = b"".join(self._pieces)
            self._pieces = []
            self.unfinished_bytes = 0
        view = memoryview(data)
        at = 0
        end = len(data)
        while at < end:
            stop = at + _LENGTH.size
            if stop <= end:
                (size,) = _LENGTH.unpack_from(data, at)
                if size > self.frame_bytes_max:
                    raise ProtocolError(
                        f"a frame of {size} bytes is over the limit of {self.frame_bytes_max}"
                    )
                stop += size
            if stop > end:
                self._pieces = [data[at:]]
                self._lacking = stop - end
                self.unfinished_bytes = end - at
                return
            packed = view[at + _LENGTH.size : stop]
            try:
                if not self.trusted:
                    _check_whole(packed)
                value = msgpack.unpackb(packed, use_list=False)
            except (ValueError, TypeError, msgpack.OutOfData) as error:
                raise ProtocolError("a frame is not valid msgpack") from error
            at = stop
            yield value


def _check_whole(packed: memoryview) -> None:
    """Unpacking makes room for all that each nested array claims to hold, which a lie can make
    thousands of times the frame's size. Skipping finds the lie, and allocates nothing for it."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(packed))
    unpacker.feed(packed)
    unpacker.skip()
