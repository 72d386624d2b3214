"""Keeps the process's last file descriptors from clients, for storage and for peers.

The kernel gives each new descriptor the lowest free number. So a socket whose number reaches the
ceiling proves that every one below is in use, and turning such sockets away leaves those above
free. That needs no count, and covers every listener and every stage of a connection's life.

Peers dial the clients' port. A few sockets above the ceiling therefore wait there as guests, for
their first bytes to show a peer. The oldest guest makes way for the newest, so silent ones cannot
keep a peer out.
"""

import asyncio
import logging
import math
import resource
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast

from broker.listeners.entrance import Admit, Entrance, hand_over, take_source
from broker.peers.peer import HANDSHAKE_TIMEOUT_S, Peer
from broker.protocol.frames import PEER_PREAMBLE
from broker.sessions.access.source import Source
from broker.storage.local_disk import DESCRIPTORS_MAX
from broker.tasks import Tasks
from broker.tls.certificates import Certificates

logger = logging.getLogger("broker.node")

GUESTS_MAX = 32
# For links and dials, name look-ups, and the files that the node reads about itself.
_SUNDRY_DESCRIPTORS = 64
KEPT_DESCRIPTORS = DESCRIPTORS_MAX + GUESTS_MAX + _SUNDRY_DESCRIPTORS
_WARNING_PAUSE_S = 60.0
_DISCARDED_BYTES = 64 << 10

Factory = Callable[[], asyncio.Protocol]


class SocketLimit:
    """Admits new sockets, and keeps the last file descriptors for storage and peers."""

    def __init__(
        self, tls: Certificates | None, handshake_timeout_s: float, *, tls_optional: bool
    ) -> None:
        self._tls = tls
        self._tls_optional = tls_optional
        self._handshake_timeout_s = handshake_timeout_s
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._guests: deque[_Guest] = deque()
        self._warned_at = -math.inf

    def guard(self, admit: Admit, *, for_peers_too: bool = False) -> Factory:
        """For a listener without TLS, since a socket must be judged before its handshake."""
        return partial(_Arrival, partial(self._judge, admit, for_peers_too))

    def close(self) -> None:
        self._tasks.cancel()

    def _judge(self, admit: Admit, for_peers_too: bool, transport: asyncio.Transport) -> None:
        own = transport.get_extra_info("socket")
        if self._tls:
            # uvloop reads from a new transport even if it is paused, so TLS gets a fresh one.
            try:
                own = own.dup()
            except OSError:
                return
            finally:
                transport.abort()
        if own is None or not self._is_over_the_ceiling(own.fileno()):
            self._admit(admit, transport, own)
        elif for_peers_too:
            self._guests.append(guest := _Guest(admit, None if self._tls else transport))
            if len(self._guests) > GUESTS_MAX:
                self._guests.popleft().dismiss()
            guest.handshake = self._admit(guest.expect, transport, own)
            self._loop.call_later(HANDSHAKE_TIMEOUT_S, guest.dismiss)
        elif self._tls:
            own.close()
        else:
            transport.abort()

    def _is_over_the_ceiling(self, descriptor: int) -> bool:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        ceiling = max(limit - KEPT_DESCRIPTORS, limit // 2)
        if descriptor < ceiling or limit == resource.RLIM_INFINITY:
            return False
        if self._loop.time() - self._warned_at > _WARNING_PAUSE_S:
            self._warned_at = self._loop.time()
            logger.warning(
                "turning clients away: the process may open %d files (ulimit -n), and keeps the"
                " last %d for storage and peers",
                limit,
                limit - ceiling,
            )
        return True

    def _admit(
        self, admit: Admit, transport: asyncio.Transport, own: socket.socket
    ) -> asyncio.Task[None] | None:
        """Returns the TLS handshake, if there is one."""
        deadline = self._loop.time() + self._handshake_timeout_s
        if self._tls:
            return self._tasks.spawn(self._start_tls(self._tls, admit, deadline, own))
        hand_over(transport, Entrance(admit, deadline))
        return None

    async def _start_tls(
        self, tls: Certificates, admit: Admit, deadline: float, unread: socket.socket
    ) -> None:
        with suppress(OSError), ExitStack() as unless_passed_on:  # A failure is the client's.
            unless_passed_on.enter_context(unread)
            async with asyncio.timeout_at(deadline):
                source, taken = await take_source(unread)
                if source.tls:
                    unless_passed_on.pop_all()
                    await self._loop.connect_accepted_socket(
                        lambda: admit(source, deadline), unread, ssl=tls.current.server
                    )
                elif self._tls_optional:
                    unless_passed_on.pop_all()
                    enter = partial(_enter_plain, partial(admit, source, deadline), taken)
                    await self._loop.connect_accepted_socket(partial(_Arrival, enter), unread)
                else:
                    unread.recv(_DISCARDED_BYTES)  # Closing on unread bytes would send a reset.


def _enter_plain(factory: Factory, taken: bytes, transport: asyncio.Transport) -> None:
    protocol = hand_over(transport, factory())
    if taken:
        protocol.data_received(taken)


class _Arrival(asyncio.Protocol):
    def __init__(self, judge: Callable[[asyncio.Transport], None]) -> None:
        self._judge = judge

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._judge(cast(asyncio.Transport, transport))


class _Guest(asyncio.Protocol):
    """A socket above the ceiling, which may stay only as a peer."""

    def __init__(self, admit: Admit, transport: asyncio.Transport | None) -> None:
        self._admit = admit
        self._transport = transport
        self.handshake: asyncio.Task[None] | None = None
        self._received = b""

    def expect(self, source: Source, deadline: float) -> "_Guest":
        self._factory = partial(self._admit, source, deadline)
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._transport and self._received.startswith(PEER_PREAMBLE):
            hand_over(self._transport, self._factory()).data_received(self._received)
        elif not PEER_PREAMBLE.startswith(self._received):
            self.dismiss()

    def dismiss(self) -> None:
        """Close it, unless it has proved the cluster's secret."""
        if self.handshake:  # A turn later it has surely begun, and so will close its socket.
            asyncio.get_running_loop().call_soon(self.handshake.cancel)
        if self._transport and not self._transport.is_closing():
            protocol = self._transport.get_protocol()
            if not (isinstance(protocol, Peer) and protocol.opened):
                self._transport.abort()
