"""The backup file: a magic number, a version, and then records. docs/storage.md has the layout.

Each record's checksum starts from the one before, so a record that is missing, repeated or out of
place is found just as a changed byte is. The last record says that it is the last.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from broker.protocol.errors import PreconditionFailed

MAGIC = b"MBBACKUP"
VERSION = 1
_START = struct.Struct(">8sH")
_FRAME = struct.Struct(">II")  # The record's length, and the checksum.
_RECORD_BYTES_MAX = 1 << 30


class Record(msgspec.Struct, array_like=True):
    """Any record of the file."""


class Begin(Record, tag=0):
    token: bytes  # Tells this backup from any other, so that a restore can be resumed.
    time_ms: int
    definitions: bytes  # As JSON.


class Messages(Record, tag=1):
    """The next messages of one queue."""

    vhost: str
    queue: str
    count: int
    chunk: bytes  # See protocol/chunks.py.


class End(Record, tag=2):
    """Without it, the file has been cut short."""


class LateQueue(Record, tag=3):
    """A queue that was declared during the backup, and into which messages then died."""

    definitions: bytes  # As JSON: the queue, its bindings, and the exchanges that those come from.


_decode = msgspec.msgpack.Decoder(Begin | Messages | End | LateQueue).decode


class Encoder:
    """Gives the bytes of one file, a record at a time."""

    def __init__(self) -> None:
        self._start = _START.pack(MAGIC, VERSION)
        self._checksum = 0

    def encode(self, record: Record) -> bytes:
        data = msgspec.msgpack.encode(record)
        self._checksum = zlib.crc32(data, self._checksum)
        start, self._start = self._start, b""
        return b"".join((start, _FRAME.pack(len(data), self._checksum), data))


def read_records(file: BinaryIO) -> Iterator[Begin | Messages | LateQueue]:
    """Raises PreconditionFailed at the first thing that is wrong with the file."""
    size = file.seek(0, 2)
    file.seek(0)
    start = file.read(_START.size)
    if len(start) < _START.size or not start.startswith(MAGIC):
        hint = "; unpack it first" if start.startswith((b"\x1f\x8b", b"\x28\xb5", b"PK")) else ""
        raise PreconditionFailed(f"this is not a file that `broker backup` wrote{hint}")
    if (version := _START.unpack(start)[1]) != VERSION:
        raise PreconditionFailed(
            f"the backup has version {version}, and this release reads {VERSION}"
        )
    checksum = 0
    while True:
        at = file.tell()
        length, expected = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
        if length > min(size - file.tell(), _RECORD_BYTES_MAX):
            raise PreconditionFailed(f"the backup is cut short, or damaged, after byte {at:,}")
        data = file.read(length)
        try:
            if (checksum := zlib.crc32(data, checksum)) != expected:
                raise ValueError("its checksum is wrong")
            record = _decode(data)
            if isinstance(record, Begin) != (at == _START.size):
                raise ValueError("it is out of place")
        except (ValueError, msgspec.DecodeError) as error:
            raise PreconditionFailed(
                f"the backup is damaged in the record at byte {at:,}: {error}"
            ) from None
        if isinstance(record, End):
            if file.tell() < size:
                raise PreconditionFailed(
                    f"the backup ends at byte {file.tell():,}, and more follows"
                )
            return
        yield record
