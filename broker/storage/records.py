"""The bytes of one record in a segment: marker, header CRC, header fields, command, payload.

The marker is random for each file. So records can be found again after a bad stretch, and
neither a message body nor a stale block of another file can pass for one.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from broker.storage.checksums import shared_crc32
from broker.storage.entry import Bodies, Entry

BODIES = 255  # The kind of a record that holds messages but is no entry of the log.

MARKER_BYTES = 8
_LEAD = struct.Struct("<8sI")  # The marker, and the CRC of the fields.
_FIELDS = struct.Struct("<QQQBQIIII")  # As in Header.
HEADER_BYTES = _LEAD.size + _FIELDS.size

# An entry with the CRC of its command and payload.
Record = tuple[Entry, int]


class Header(NamedTuple):
    synced: int  # How much of the file was durable before this record was written.
    entry_index: int
    term: int
    kind: int
    first: int
    size: int
    command_bytes: int
    payload_bytes: int
    checksum: int

    @property
    def record_bytes(self) -> int:
        return HEADER_BYTES + self.command_bytes + self.payload_bytes


def record_of(entry: Entry) -> Record:
    return entry, shared_crc32(entry.payload, crc32(entry.command))


def record_of_bodies(bodies: Bodies) -> Record:
    return record_of(Entry(0, 0, BODIES, bodies.first, bodies.size, b"", bodies.payload))


def record_bytes(entry: Entry) -> int:
    return HEADER_BYTES + len(entry.command) + len(entry.payload)


def encode_header(marker: bytes, synced: int, record: Record) -> bytes:
    (index, term, kind, first, size, command, payload), checksum = record
    fields = _FIELDS.pack(
        synced, index, term, kind, first, size, len(command), len(payload), checksum
    )
    return _LEAD.pack(marker, crc32(fields)) + fields


def decode_header(marker: bytes, data: bytes, offset: int) -> Header | None:
    """None unless a whole and valid header starts at `offset`."""
    fields = data[offset + _LEAD.size : offset + HEADER_BYTES]
    if len(fields) < _FIELDS.size or _LEAD.unpack_from(data, offset) != (marker, crc32(fields)):
        return None
    return Header._make(_FIELDS.unpack(fields))


def decode_entry(header: Header, data: bytes, offset: int) -> Entry | None:
    """The record that starts at `offset` with this header. None unless it is whole and valid."""
    _, index, term, kind, first, size, command_bytes, payload_bytes, checksum = header
    split = offset + HEADER_BYTES + command_bytes
    if split + payload_bytes > len(data):
        return None
    command = data[offset + HEADER_BYTES : split]
    payload = data[split : split + payload_bytes]
    if crc32(payload, crc32(command)) != checksum:
        return None
    return Entry(index, term, kind, first, size, command, payload)


def find_headers(marker: bytes, data: bytes, offset: int) -> Iterator[tuple[int, Header]]:
    """Every valid header from `offset` on, with where it starts, whatever lies between them."""
    while (offset := data.find(marker, offset)) >= 0:
        if header := decode_header(marker, data, offset):
            yield offset, header
        offset += 1
