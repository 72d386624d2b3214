"""A CRC-32 that reads a large value once, though each queue's record of it starts differently.

A CRC is linear: starting from another value changes the result by the difference, carried through
as many zero bytes as the data has. That is a product of polynomials, and needs no data.
"""

from functools import lru_cache
from zlib import crc32

from broker.protocol.bulk import BULK_BYTES_MIN
from broker.protocol.sharing import find_shared

# Polynomials are written as zlib does, with the constant term in the highest bit.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


def shared_crc32(data: bytes, start: int) -> int:
    """Equal to `zlib.crc32(data, start)`."""
    if len(data) < BULK_BYTES_MIN:
        return crc32(data, start)
    shared = find_shared(data)
    if shared.checksum is None:
        shared.checksum = start, crc32(data, start)
    known_start, known = shared.checksum
    return known if start == known_start else known ^ _times(start ^ known_start, _zeros(len(data)))


@lru_cache(256)
def _zeros(count: int) -> int:
    """What this many zero bytes multiply a CRC by: x to the power of their bits."""
    if count <= 1:
        return _ONE >> 8 * count
    half = _zeros(count // 2)
    return _times(_times(half, half), _zeros(count % 2))


def _times(one: int, other: int) -> int:
    product = 0
    while one:
        if one & _ONE:
            product ^= other
        one = one << 1 & 0xFFFFFFFF
        other = other >> 1 ^ (_MODULUS if other & 1 else 0)
    return product
