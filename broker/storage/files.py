"""The preamble that starts every file, and documents: small files that are replaced whole.

Everything here blocks, so it belongs inside a disk job.
"""

import struct
from collections.abc import Collection
from posixpath import dirname
from typing import Any
from zlib import crc32

import msgpack

from broker.storage.disk import Disk
from broker.storage.errors import Damaged, NewerFormat

# Every file is written in this format. A node saves its identity before it writes to any replica,
# and reads it before anything else, so an older broker refuses the directory as a whole.
FORMAT_VERSION = 2
DOCUMENT_MAGIC = b"MBROKDOC"
UNFINISHED = ".new"

# Magic, version, and a CRC of the two, which tells a newer format from a flipped bit.
PREAMBLE = struct.Struct("<8sII")
_DOCUMENT_HEADER = struct.Struct("<QI")  # The content's length and CRC.


def preamble(magic: bytes, version: int = FORMAT_VERSION) -> bytes:
    return PREAMBLE.pack(magic, version, crc32(magic + version.to_bytes(4, "little")))


def check_preamble(path: str, data: bytes, magic: bytes) -> int:
    """Returns the file's format version. Raises Damaged or NewerFormat."""
    if len(data) < PREAMBLE.size:
        raise Damaged(path, "it ends inside its header")
    _, version, _ = PREAMBLE.unpack_from(data)
    if not data.startswith(preamble(magic, version)):
        raise Damaged(path, "its header is not valid")
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version, FORMAT_VERSION)
    return int(version)


def read_file(disk: Disk, path: str) -> bytes:
    """A file that ought to exist. Raises Damaged if it does not."""
    try:
        return disk.read(path, 0, disk.size(path))
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None


def write_document(disk: Disk, path: str, value: Any, *, durable: bool = True) -> None:
    """Write a document that nothing refers to yet. Its name is not synced."""
    content = msgpack.packb(value)
    header = preamble(DOCUMENT_MAGIC) + _DOCUMENT_HEADER.pack(len(content), crc32(content))
    disk.create(path)
    disk.write(path, 0, [header, content])
    if durable:
        disk.sync(path)
    disk.release(path)


def read_document(disk: Disk, path: str, keys: Collection[str] = ()) -> Any:
    """A document that ought to exist, and to have these keys. Raises Damaged or NewerFormat."""
    data = read_file(disk, path)
    disk.release(path)
    check_preamble(path, data, DOCUMENT_MAGIC)
    start = PREAMBLE.size + _DOCUMENT_HEADER.size
    content = memoryview(data)[start:]
    header = _DOCUMENT_HEADER.pack(len(content), crc32(content))
    if not content or data[PREAMBLE.size : start] != header:  # Zeros are the header of nothing.
        raise Damaged(path, "its length or checksum is wrong")
    try:
        value = msgpack.unpackb(content, strict_map_key=False)
    except (ValueError, TypeError):
        raise Damaged(path, "its content is not valid msgpack") from None
    if not all(isinstance(value, dict) and key in value for key in keys):
        raise Damaged(path, "it holds another kind of document")
    return value


def save_document(disk: Disk, path: str, value: Any, *, durable: bool = True) -> None:
    """Replace a document atomically. Its directory must exist. One save at a time for a path."""
    write_document(disk, path + UNFINISHED, value, durable=durable)
    disk.rename(path + UNFINISHED, path)
    if durable:
        disk.sync_directory(dirname(path))


def load_document(disk: Disk, path: str, keys: Collection[str] = ()) -> Any:
    """The value last saved, or None if there is none. Raises Damaged or NewerFormat."""
    if not disk.exists(path):
        return None
    disk.sync_directory(dirname(path))  # A killed process may have left the rename unsynced.
    return read_document(disk, path, keys)


def name_for_damaged(disk: Disk, path: str) -> str:
    """A free path under which to keep a damaged file or directory."""
    serial = 1
    while disk.exists(kept := f"{path}.damaged-{serial}"):
        serial += 1
    return kept
