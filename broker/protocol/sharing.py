"""One copy of each large value, however many queues, links and sockets have it.

A fan-out brings the same bytes to a node many times, from peers and from each queue's files.
Whoever gets a large value trades it here for the equal one that is already in use, and finds beside
it what was worked out from it before. Nothing here changes a result, only its cost, so one pool
serves the whole process. A sweep drops the values that only the pool refers to.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

from broker.protocol.bulk import BULK_BYTES_MIN
from broker.protocol.message import Message, unpack_messages

_SWEEP_BYTES = 2 << 20


@dataclass(slots=True)
class Shared:
    value: bytes
    checksum: tuple[int, int] | None = None  # A CRC's starting value, and its result.
    messages: Sequence[Message] | None = None  # If it is a payload.


def fingerprint(value: bytes) -> int:
    """Equal for equal values, and cheap whatever their size. It proves nothing."""
    return len(value) << 32 | crc32(value[:512] + value[-64:] + value[:: len(value) // 64 or 1])


class _Pool:
    def __init__(self) -> None:
        self._entries: dict[int, Shared] = {}
        self._unswept_bytes = 0
        self._idle_references = _references(Shared(bytes(2)))

    def find(self, value: bytes) -> Shared:
        shared = self._entries.get(key := fingerprint(value))
        if shared is None or shared.value != value:
            shared = self._entries[key] = Shared(value)
            self._unswept_bytes += len(value)
            if self._unswept_bytes > _SWEEP_BYTES:
                self.sweep()
        return shared

    def sweep(self) -> None:
        """The oldest go first, so a payload lets go of its bodies before they are judged."""
        self._unswept_bytes = 0
        for key in list(self._entries):
            shared = self._entries.get(key)
            if shared and _references(shared) <= self._idle_references:
                self._entries.pop(key, None)


def _references(shared: Shared) -> int:
    return sys.getrefcount(shared.value)


_pool = _Pool()
find_shared, sweep_shared = _pool.find, _pool.sweep


def share(value: bytes) -> bytes:
    """The same bytes, and if they are large, the object that others hold already."""
    return find_shared(value).value if len(value) >= BULK_BYTES_MIN else value


def shared_messages(payload: bytes) -> Sequence[Message]:
    """Unpacks a large payload once for all the queues that have it."""
    if len(payload) < BULK_BYTES_MIN:
        return unpack_messages(payload)
    shared = find_shared(payload)
    if shared.messages is None:
        messages = unpack_messages(payload)
        if len(messages[-1][2]) >= BULK_BYTES_MIN:  # A body may outlast its payload, in a socket.
            messages = [(route, properties, share(body)) for route, properties, body in messages]
        shared.messages = messages
    return shared.messages
