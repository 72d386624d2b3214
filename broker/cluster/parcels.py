"""Sends a large value over a link once, however many messages carry it.

Ordinary frames are arrays. These are the others:

    bytes                                   keep this value, under the next serial
    {"message": ..., "holes": [(path, n)]}  a message, with value n belonging at each path
    {"drop": [n]}                           forget these values

The link is ordered, and the sender alone decides what is kept, so both ends always agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from broker.protocol.bulk import BULK_BYTES_MIN, ends_in_bulk
from broker.protocol.frames import encode_frame
from broker.protocol.sharing import fingerprint, share

# The newest value stays whatever its size. One that is dropped too early is only sent again.
KEPT_BYTES_MAX = 32 << 20
_REMEMBERED_MAX = 1024
# A longer array is a run of small messages, unless it ends in a large one.
_SEARCHED_MEMBERS_MAX = 16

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

    def encode(self, message: object) -> Sequence[bytes]:
        plain = None if ends_in_bulk(message) else encode_frame(message)
        if plain and len(plain[1]) < BULK_BYTES_MIN:
            return plain
        found: list[tuple[Path, bytes]] = []
        rest = _without_bulk(message, (), found)
        if plain and not found:
            return plain
        pieces: list[bytes] = []
        holes = [(path, self._keep(value, pieces)) for path, value in found]
        return [*pieces, *encode_frame({"message": rest, "holes": holes})]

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

    def end_write(self) -> Sequence[bytes]:
        """What must follow the messages of one write."""
        if not (self.kept or self._dropped):
            return ()
        for key in [key for key, kept in self.kept.items() if not kept.is_repeated]:
            self._drop(key)
        while self._kept_bytes > KEPT_BYTES_MAX and len(self.kept) > 1:
            self._drop(next(iter(self.kept)))
        dropped, self._dropped = self._dropped, []
        return encode_frame({"drop": dropped}) if dropped else ()


class Unpacker:
    def __init__(self) -> None:
        self._kept: dict[int, bytes] = {}
        self._serials = 0

    def take(self, frame: Any) -> Sequence[Any] | None:
        """For a frame that is no array. Returns the message that it carries, if any."""
        if isinstance(frame, bytes):
            self._serials += 1
            self._kept[self._serials] = share(frame)
            return None
        for serial in frame.get("drop", ()):
            del self._kept[serial]
        message: Sequence[Any] | None = frame.get("message")
        for path, serial in frame.get("holes", ()):
            message = _with(message, path, self._kept[serial])
        return message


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
