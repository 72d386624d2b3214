"""Learns where a socket's client is, from a proxy's header if the socket begins with one.

No protocol of ours begins as that header does, and nor does TLS, so there is nothing to configure.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any, cast

from broker.listeners.proxy_header import Header, read_header
from broker.sessions.access.source import Source

logger = logging.getLogger("broker.node")

_PEEK_BYTES = 4096
_TLS_HANDSHAKE = b"\x16"  # The first byte of TLS, and of none of our protocols.

# Makes a socket's protocol, given the loop's time by which the client must have logged in.
Admit = Callable[[Source, float], asyncio.Protocol]


class Entrance(asyncio.Protocol):
    """A socket's first protocol where there is no TLS. It does not stay in the way."""

    def __init__(self, admit: Admit, deadline: float) -> None:
        self._admit = admit
        self._deadline = deadline
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = transport.get_extra_info("peername")
        self._timer = asyncio.get_running_loop().call_at(self._deadline, self._on_deadline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def _on_deadline(self) -> None:
        if self._unread:
            self._transport.abort()
        else:
            self._enter(Header(0))  # Its protocol tells the client why it is dropped.

    def data_received(self, data: bytes) -> None:
        self._unread += data
        try:
            header = _read(self._unread, self._peer)
        except ConnectionError:
            self._transport.abort()
        else:
            if header is not None:
                self._enter(header)

    def _enter(self, header: Header) -> None:
        self._timer.cancel()
        protocol = self._admit(source_from(self._peer, header), self._deadline)
        hand_over(self._transport, protocol)
        if rest := self._unread[header.size :]:
            protocol.data_received(rest)


async def take_source(unread: socket.socket) -> tuple[Source, bytes]:
    """For TLS, which must find all its bytes still in the socket. Raises OSError.

    Also returns what it took of a plain stream that only began as a header does, as `PUT` may.
    """
    peer = unread.getpeername()
    taken = b""
    while (header := _read(taken + (seen := await _peek(unread)), peer)) is None:
        taken += unread.recv(len(seen))
    if header.size > len(taken):
        taken += unread.recv(header.size - len(taken))
    if header.size:
        seen = await _peek(unread)
    rest = taken[header.size :]
    tls = (rest + seen).startswith(_TLS_HANDSHAKE)
    return source_from(peer, header)._replace(tls=tls), rest


async def _peek(unread: socket.socket) -> bytes:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(unread.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(unread.fileno())
    if seen := unread.recv(_PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT):
        return seen
    raise ConnectionAbortedError


def _read(data: bytes, peer: Any) -> Header | None:
    try:
        return read_header(data)
    except ValueError as error:
        source = source_from(peer, Header(0))
        logger.info("dropped a malformed PROXY header from %s: %r", source, str(error))
        raise ConnectionAbortedError from None


def source_from(peer: Any, header: Header) -> Source:
    host, port, *_ = peer or ("", 0)
    if not header.size:
        return Source(host, port)
    return Source(*header.client or (host, port), proxy=host or "a proxy")


def hand_over(transport: asyncio.Transport, protocol: asyncio.Protocol) -> asyncio.Protocol:
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return protocol
