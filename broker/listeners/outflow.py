"""Feeds large output to a client's socket a slice at a time.

Until then a body stays the one object that all its consumers share. Given whole to each transport,
it would be copied for each by TLS, and by the kernel all in one turn of the loop.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

SLICE_BYTES = 512 << 10

Piece = bytes | memoryview


class Outflow:
    """Writes to a client's socket no faster than it drains."""

    def __init__(self, transport: asyncio.Transport, on_change: Callable[[], None]) -> None:
        """`on_change` follows each change of `writable`, except by `end`."""
        self._transport = transport
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[Piece] = deque()
        self._is_full = self._is_due = self._has_ended = False
        self.writable = asyncio.Event()
        self.writable.set()

    def write(self, pieces: Sequence[Piece], size: int) -> None:
        if self._transport.is_closing():
            return
        if self._backlog or size > SLICE_BYTES:
            self._backlog += pieces
            self._review()
        else:
            self._transport.writelines(pieces)

    def set_full(self, is_full: bool) -> None:
        """As the transport tells its protocol."""
        self._is_full = is_full
        self._review()

    def end(self) -> None:
        """Leave what is left to the transport, and let nobody wait for room any longer."""
        backlog = self._backlog
        self._backlog = deque()
        self._has_ended = True
        if backlog and not self._transport.is_closing():
            self._transport.writelines(backlog)
        self.writable.set()

    def _review(self) -> None:
        if self._backlog and not self._is_full and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._write_slice)
        has_room = not (self._backlog or self._is_full)
        if has_room != self.writable.is_set() and not self._has_ended:
            (self.writable.set if has_room else self.writable.clear)()
            self._on_change()

    def _write_slice(self) -> None:
        self._is_due = False
        if self._transport.is_closing():
            return
        pieces = list[Piece]()
        room = SLICE_BYTES
        while self._backlog and room:
            piece = self._backlog.popleft()
            if len(piece) > room:
                self._backlog.appendleft(memoryview(piece)[room:])
                piece = memoryview(piece)[:room]
            pieces.append(piece)
            room -= len(piece)
        if pieces:
            self._transport.writelines(pieces)
        self._review()
