"""msgpack for values that carry large bodies. The library would copy each of them twice."""

import struct

import msgpack

BULK_BYTES_MIN = 32 << 10
_BINARY = struct.Struct(">BI")
_BINARY_32 = 0xC6
_ARRAYS = tuple, list


def ends_in_bulk(value: object) -> bool:
    """Bodies and payloads come last in whatever holds them, so this is a quick and fair guess."""
    while isinstance(value, _ARRAYS) and value:
        value = value[-1]
    return type(value) is bytes and len(value) >= BULK_BYTES_MIN


def pack_in_pieces(value: object) -> list[bytes]:
    """Joined, they are the value in msgpack. Each large binary is a piece as it stands."""
    packer = msgpack.Packer(autoreset=False)
    pieces = list[bytes]()
    _pack(value, packer, pieces)
    # asyncio's `writelines` never finishes with an empty last piece, and spins on it.
    return [*pieces, rest] if (rest := packer.bytes()) else pieces


def _pack(value: object, packer: msgpack.Packer, pieces: list[bytes]) -> None:
    if type(value) is bytes and len(value) >= BULK_BYTES_MIN:
        pieces += (packer.bytes() + _BINARY.pack(_BINARY_32, len(value)), value)
        packer.reset()
    elif isinstance(value, (tuple, list)) and ends_in_bulk(value):
        packer.pack_array_header(len(value))
        for member in value:
            _pack(member, packer, pieces)
    else:
        packer.pack(value)
