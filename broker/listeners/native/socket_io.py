"""The sending side of a native connection."""

import asyncio
from collections.abc import AsyncIterable, Callable, Sequence

import msgpack

from broker.listeners.outflow import Outflow
from broker.protocol.frames import encode_frame

_BATCH_BYTES = 256 * 1024
_BUFFER_BYTES = 1024 * 1024
# How long a closing connection stays open, so that the client can read why.
_LINGER_S = 1.0


class NativeSocket:
    """Gathers the frames of one loop turn into one write."""

    def __init__(self, transport: asyncio.Transport, on_flow: Callable[[], None]) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self._bytes = 0
        self.closed = False
        self.outflow = Outflow(transport, on_flow)
        self.writable = self.outflow.writable
        # Frames sent since the socket filled up: the measure of a client that does not read.
        self.backlog = 0

    def widen(self) -> None:
        self._transport.set_write_buffer_limits(_BUFFER_BYTES)

    def send(self, *frame: object) -> None:
        if not self.closed:
            self._send_pieces(encode_frame(frame))

    async def send_list(self, *frame: object, rows: AsyncIterable[object]) -> None:
        """A frame whose last field is a list, which is packed as its rows come."""
        packed = [msgpack.packb(row) async for row in rows]
        packer = msgpack.Packer()
        head = packer.pack_array_header(len(frame) + 1), *map(packer.pack, frame)
        content = b"".join([*head, packer.pack_array_header(len(packed)), *packed])
        if not self.closed:
            self._send_pieces((len(content).to_bytes(4), content))

    def _send_pieces(self, pieces: Sequence[bytes]) -> None:
        if not self._pieces:
            self._loop.call_soon(self.flush)
        self._pieces += pieces
        self._bytes += int.from_bytes(pieces[0])
        self.backlog = 0 if self.writable.is_set() else self.backlog + 1
        if self._bytes >= _BATCH_BYTES:
            self.flush()

    def close(self, *, linger: bool) -> None:
        """Closing a socket that is still receiving resets it, which can discard the last frame."""
        self.flush()
        self.closed = True
        self.outflow.end()
        if not linger:
            self._transport.close()
        self._loop.call_later(_LINGER_S, self._transport.abort)

    def flush(self) -> None:
        pieces = self._pieces
        size = self._bytes
        self._pieces = []
        self._bytes = 0
        if pieces:
            self.outflow.write(pieces, size)
