"""What an open link carries. A large value crosses once, however many messages hold it.

    [message, ...]                          small messages, usually all those of one write
    bytes                                   keep this value, under the next serial
    {"message": ..., "holes": [(path, n)]}  a message, with value n belonging at each path
    {"drop": [n]}                           forget these values

The link is ordered, and the sender alone decides what is kept, so both ends always agree.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from broker.protocol.bulk import BULK_BYTES_MIN, ends_in_bulk
from broker.protocol.frames import encode_frame
from broker.protocol.sharing import fingerprint, share

# The newest value stays whatever its size. One that is dropped too early is only sent again.
KEPT_BYTES_MAX = 32 << 20
_REMEMBERED_MAX = 1024
# A longer array is a run of small messages, unless it ends in a large one.
_SEARCHED_MEMBERS_MAX = 16

_ARRAY_FRAME = struct.Struct(">IBI")  # The frame's length, and msgpack's header of a long array.
_ARRAY_32 = 0xDD

Path = tuple[int, ...]


@dataclass(slots=True)
class _Kept:
    serial: int
    value: bytes
    is_repeated: bool
    is_fresh: bool = True


class Packer:
    """Most values cross once, and are dropped in the write that brings them. One that has been
    seen twice stays until it falls out of use."""

    def __init__(self) -> None:
        self.kept: dict[int, _Kept] = {}  # By fingerprint, the least recently used first.
        self._kept_bytes = self._serials = 0
        self._remembered: dict[int, None] = {}
        self._dropped: list[int] = []
        self._pack = msgpack.Packer().pack
        self._small: list[bytes] = []  # Packed messages that are in no frame yet.
        self._pieces: list[bytes] = []

    def add(self, message: Sequence[Any]) -> None:
        plain = None if ends_in_bulk(message) else self._pack(message)
        if plain and len(plain) < BULK_BYTES_MIN:
            self._small.append(plain)
            return
        found: list[tuple[Path, bytes]] = []
        rest = _without_bulk(message, (), found)
        if plain and not found:
            self._small.append(plain)
            return
        self._frame_small()
        holes = [(path, self._keep(value, self._pieces)) for path, value in found]
        self._pieces += encode_frame({"message": rest, "holes": holes})

    def _frame_small(self) -> None:
        if self._small:
            packed = b"".join(self._small)
            size = _ARRAY_FRAME.size - 4 + len(packed)
            self._pieces.append(_ARRAY_FRAME.pack(size, _ARRAY_32, len(self._small)) + packed)
            self._small.clear()

    def _keep(self, value: bytes, pieces: list[bytes]) -> int:
        key = fingerprint(value)
        if (kept := self.kept.get(key)) and kept.value == value:
            kept.is_repeated = kept.is_fresh = True
            self.kept[key] = self.kept.pop(key)
            return kept.serial
        if kept:
            self._drop(key)
        self._serials += 1
        self.kept[key] = _Kept(self._serials, value, key in self._remembered)
        self._kept_bytes += len(value)
        self._remembered[key] = None
        if len(self._remembered) > _REMEMBERED_MAX:
            del self._remembered[next(iter(self._remembered))]
        pieces += encode_frame(value)
        return self._serials

    def _drop(self, key: int) -> None:
        kept = self.kept.pop(key)
        self._kept_bytes -= len(kept.value)
        self._dropped.append(kept.serial)

    def age(self) -> None:
        """Drop what has not been used since the last call."""
        for key, kept in list(self.kept.items()):
            if not kept.is_fresh:
                self._drop(key)
            kept.is_fresh = False

    def take_write(self) -> list[bytes]:
        self._frame_small()
        if self.kept or self._dropped:
            self._pieces += self._drop_unwanted()
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _drop_unwanted(self) -> Sequence[bytes]:
        for key in [key for key, kept in self.kept.items() if not kept.is_repeated]:
            self._drop(key)
        while self._kept_bytes > KEPT_BYTES_MAX and len(self.kept) > 1:
            self._drop(next(iter(self.kept)))
        dropped = self._dropped
        self._dropped = []
        return encode_frame({"drop": dropped}) if dropped else ()


class Unpacker:
    def __init__(self) -> None:
        self._kept: dict[int, bytes] = {}
        self._serials = 0

    def take(self, frame: Any) -> Sequence[Sequence[Any]]:
        """For a frame that is no array. Returns the messages that it carries."""
        if isinstance(frame, bytes):
            self._serials += 1
            self._kept[self._serials] = share(frame)
            return ()
        for serial in frame.get("drop", ()):
            del self._kept[serial]
        message: Sequence[Any] | None = frame.get("message")
        for path, serial in frame.get("holes", ()):
            message = _with(message, path, self._kept[serial])
        return () if message is None else (message,)


def _without_bulk(value: object, path: Path, found: list[tuple[Path, bytes]]) -> object:
    if type(value) is bytes and len(value) >= BULK_BYTES_MIN:
        found.append((path, value))
        return None
    if isinstance(value, (tuple, list)) and (
        len(value) <= _SEARCHED_MEMBERS_MAX or ends_in_bulk(value)
    ):
        return [_without_bulk(member, (*path, at), found) for at, member in enumerate(value)]
    return value


def _with(value: Any, path: Path, bulk: bytes) -> Any:
    if not path:
        return bulk
    at = path[0]
    return (*value[:at], _with(value[at], path[1:], bulk), *value[at + 1 :])
