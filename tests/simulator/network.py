"""TCP between simulated machines.

What a kernel does (accepting, carrying and buffering bytes, resetting) belongs to no host, so it
goes on while a process is paused. What a process does runs on its host.
"""

import asyncio
import contextvars
import errno
import socket
import zlib
from collections import deque
from dataclasses import dataclass
from itertools import count

from tests.simulator.loop import current_host

# The bytes that the two kernels hold for one direction before the writer must buffer.
WINDOW_BYTES = 256 * 1024
SYN_RETRIES_S = (1, 2, 4, 8, 16, 32, 64)
END, RESET = object(), object()


@dataclass
class Route:
    """The way from one machine to another."""

    cut: bool = False
    drops: bool = False
    refuses: bool = False
    delay_s: float = 0.0
    bytes_per_s: float = 1e9
    free_at: float = 0.0


class Network:
    def __init__(self, loop, random):
        self.loop = loop
        self.random = random
        self.kernel = contextvars.Context()
        self.names = {}  # What the resolver answers. A name that is missing does not resolve.
        self.addresses = {}  # Where each machine really is.
        self.powered_off = set()
        self.sockets = {}
        self.listeners = {}
        self.checksum = 0  # Of all traffic, to compare two runs.
        self.bytes_sent = 0
        self.split_share = 0.05  # Of reads, those that return only part of what has arrived.
        self._routes = {}
        self._ports = count(40000)
        self._machines = count(1)

    def add_machine(self, name):
        if name not in self.addresses:
            self.move(name, f"10.0.0.{next(self._machines)}")

    def move(self, name, address):
        self.names[name] = self.addresses[name] = address

    def route(self, source, target):
        return self._routes.setdefault((source, target), Route())

    def cut(self, source, target, *, drop=False):
        """Stop traffic one way. Held traffic arrives on healing; a loss ends in a reset."""
        route = self.route(source, target)
        route.cut, route.drops, route.refuses = True, drop, False

    def refuse(self, source, target):
        """A firewall at the target answers all that comes from the source with a reset."""
        self.cut(source, target)
        self.route(source, target).refuses = True
        for end in list(self.sockets):
            if (end.host.name, end.peer.host.name) == (source, target):
                end.reset()

    def slow(self, source, target, *, delay_s=0.0, bytes_per_s=1e9):
        route = self.route(source, target)
        route.delay_s, route.bytes_per_s = delay_s, bytes_per_s

    def heal(self):
        for route in self._routes.values():
            route.cut, route.delay_s, route.bytes_per_s = False, 0.0, 1e9
        self._release_held()

    def backlog_s(self):
        """How long what was sent while a route was slow still holds up all that follows it."""
        return max([0, *(route.free_at - self.loop.now for route in self._routes.values())])

    def break_links(self, one, other):
        """Reset each connection between two machines, losing what is on the way."""
        for end in list(self.sockets):
            if (end.host.name, end.peer.host.name) in ((one, other), (other, one)):
                end.reset()

    def on_exit(self, host):
        """The process is gone, and its kernel closes what it had open."""
        self.listeners = {key: it for key, it in self.listeners.items() if it.host is not host}
        for end in list(self.sockets):
            if end.host is host:
                end.shut(self.random.choice((END, RESET)))

    def power_off(self, host):
        """The machine is gone, and tells nobody."""
        self.powered_off.add(host.name)
        for end in list(self.sockets):
            if end.host is host:
                end.shut(None)
        self.on_exit(host)

    def power_on(self, name):
        self.powered_off.discard(name)
        self._release_held()

    def _release_held(self):
        for end in list(self.sockets):
            end.release_held()

    def latency(self):
        draw = self.random.random()
        return 0.0001 + draw * (0.0008 if draw < 0.99 else 0.02)

    def listen(self, factory, port):
        host = current_host()
        if (host.name, port) in self.listeners:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        self.listeners[host.name, port] = listener = Listener(self, host, port, factory)
        return listener

    async def dial(self, factory, name, port):
        host = current_host()
        await asyncio.sleep(self.latency())
        address = self.names.get(name, name)
        if not address.replace(".", "").isdigit():
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        loopback = address == "127.0.0.1"
        target = host.name if loopback else await self._reach(host.name, address)
        listener = self.listeners.get((target, port))
        if listener is None:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        own_address = address if loopback else self.addresses[host.name]
        near = Socket(self, host, target, (own_address, next(self._ports)))
        far = Socket(self, listener.host, host.name, (address, port))
        near.peer, far.peer = far, near
        self.loop.call_soon(far.open, listener.factory, context=far.context)
        near.open(factory)
        try:
            # As on a real loop, the protocol may see data, or the end, before the caller resumes.
            await asyncio.sleep(self.latency() if self.random.random() < 0.3 else 0)
        except asyncio.CancelledError:
            near.close()
            raise
        return near, near.get_protocol()

    async def _reach(self, source, address):
        for retry_s in SYN_RETRIES_S:
            target = next((name for name, at in self.addresses.items() if at == address), None)
            if target is None:
                raise OSError(errno.EHOSTUNREACH, "No route to host")
            out, back = self.route(source, target), self.route(target, source)
            if out.delay_s or back.delay_s:
                await asyncio.sleep(out.delay_s + back.delay_s)
            if out.cut and out.refuses:
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            if not (out.cut or back.cut or target in self.powered_off):
                return target
            await asyncio.sleep(retry_s)
        raise TimeoutError(errno.ETIMEDOUT, "Connection timed out")


class Listener(asyncio.AbstractServer):
    def __init__(self, network, host, port, factory):
        self.host = host
        self.factory = factory
        self._network = network
        self._key = (host.name, port)

    def close(self):
        if self._network.listeners.get(self._key) is self:
            del self._network.listeners[self._key]

    async def wait_closed(self):
        await asyncio.sleep(0)


class Socket(asyncio.Transport):
    """One end of a connection. Bytes go from `_buffer` over `_wire` to the peer's `_inbox`."""

    def __init__(self, network, host, target, address):
        self.host = host
        self.context = host.context.copy()
        self.address = address
        self.peer = None
        self._network = network
        self._loop = network.loop
        self._route = network.route(host.name, target)
        self._protocol = None
        self._buffer = bytearray()
        self._wire = deque()
        self._inbox = deque()
        self._unread_bytes = 0
        self._low_water, self._high_water = 16 * 1024, 64 * 1024
        self._closing = self._shut = self._lost = self._held = self._dropped = False
        self._reading_paused = self._writing_paused = self._read_due = False
        network.sockets[self] = None

    def open(self, factory):
        self._protocol = factory()
        self._protocol.connection_made(self)

    # The kernel's side.

    def _send(self, piece):
        network, route, size = self._network, self._route, 0
        if piece is not END and piece is not RESET:
            size = len(piece)
            network.checksum = zlib.crc32(piece, network.checksum)
            network.bytes_sent += size
        self._unread_bytes += size
        route.free_at = max(route.free_at, self._loop.now) + size / route.bytes_per_s
        due = route.free_at + route.delay_s + network.latency()
        self._wire.append((due, piece))
        if len(self._wire) == 1 and not self._held:
            self._loop.call_at(due, self._arrive, context=network.kernel)

    def _arrive(self):
        wire, peer, network = self._wire, self.peer, self._network
        if self._held or not wire:
            return
        if self._route.cut or peer.host.name in network.powered_off:
            self._held = True
            self._dropped = self._route.cut and self._route.drops
            return
        while wire and wire[0][0] <= self._loop.now:
            piece = wire.popleft()[1]
            if not peer._shut:
                peer._inbox.append(piece)
                peer._want_read()
            elif piece is not RESET and not self._shut:
                peer._send(RESET)
        if wire:
            self._loop.call_at(wire[0][0], self._arrive, context=network.kernel)
        else:
            self._forget()

    def release_held(self):
        if self._held and not self._route.cut:
            self._held = False
            if self._dropped:
                self.reset()
                self.peer.reset()
            else:
                network = self._network
                self._loop.call_later(network.latency(), self._arrive, context=network.kernel)

    def reset(self):
        self._wire.clear()
        self._inbox.append(RESET)
        self._want_read()
        self.shut(None)

    def shut(self, last_word):
        """Leave the connection, with END or RESET for the peer, or in silence."""
        if last_word is None:
            self._wire.clear()
        elif not self._shut:
            self._send(last_word)
        self._shut = True
        self._buffer.clear()
        self._forget()

    def _forget(self):
        for end in (self, self.peer):
            if end._shut and not end._wire and end.peer._shut:
                self._network.sockets.pop(end, None)

    # The process's side.

    def _want_read(self):
        if not self._read_due and self._inbox:
            self._read_due = True
            self._loop.call_soon(self._read, context=self.context)

    def _read(self):
        self._read_due = False
        inbox = self._inbox
        if self._lost:
            return
        if self._closing or self._reading_paused:
            # Only a writer notices a reset on a socket that it does not read.
            if RESET in inbox and (self._closing or self._buffer):
                self._lose(ConnectionResetError(errno.ECONNRESET, "Connection reset"), None)
            return
        if inbox[0] is RESET:
            self._lose(ConnectionResetError(errno.ECONNRESET, "Connection reset"), None)
        elif inbox[0] is END:
            inbox.popleft()
            if not self._protocol.eof_received():
                self.close()
        else:
            self._protocol.data_received(self._take())
        self._want_read()

    def _take(self):
        inbox, peer, random = self._inbox, self.peer, self._network.random
        data = inbox.popleft()
        while inbox and inbox[0] is not END and inbox[0] is not RESET:
            data += inbox.popleft()
        if len(data) > 1 and random.random() < self._network.split_share:
            split = random.randrange(1, len(data))
            inbox.appendleft(data[split:])
            data = data[:split]
        peer._unread_bytes -= len(data)
        if peer._buffer:
            self._loop.call_soon(peer._drain, context=peer.context)
        return data

    def _drain(self):
        if self._shut:
            return
        buffer = self._buffer
        while buffer and (room := WINDOW_BYTES - self._unread_bytes) > 0:
            piece = bytes(buffer[: min(room, 65536)])
            del buffer[: len(piece)]
            self._send(piece)
        if self._writing_paused and len(buffer) <= self._low_water:
            self._writing_paused = False
            self._protocol.resume_writing()
        if self._closing and not buffer:
            self._lose(None, END)

    def _lose(self, error, last_word):
        if not self._lost:
            self._lost = self._closing = True
            self.shut(last_word)
            self._loop.call_soon(self._report_loss, error, context=self.context)

    def _report_loss(self, error):
        self._protocol.connection_lost(error)

    def write(self, data):
        if self._shut or not data:
            return
        if self._reading_paused and RESET in self._inbox:
            self._lose(BrokenPipeError(errno.EPIPE, "Broken pipe"), None)
            return
        if not self._buffer and len(data) <= min(65536, WINDOW_BYTES - self._unread_bytes):
            self._send(bytes(data))
            return
        self._buffer += data
        if not self._writing_paused:
            self._drain()
            if len(self._buffer) > self._high_water:
                self._writing_paused = True
                self._protocol.pause_writing()

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def close(self):
        self._closing = True
        if not self._buffer:
            self._lose(None, END)

    def abort(self):
        self._lose(None, RESET if self._inbox else END)

    def is_closing(self):
        return self._closing

    def pause_reading(self):
        self._reading_paused = True

    def resume_reading(self):
        self._reading_paused = False
        self._want_read()

    def is_reading(self):
        return not (self._reading_paused or self._closing)

    def set_write_buffer_limits(self, high=None, low=None):
        self._high_water = high if high is not None else 4 * (low or 16 * 1024)
        self._low_water = low if low is not None else self._high_water // 4

    def get_write_buffer_size(self):
        return len(self._buffer)

    def set_protocol(self, protocol):
        self._protocol = protocol

    def get_protocol(self):
        return self._protocol

    def get_extra_info(self, name, default=None):
        return {"peername": self.peer.address, "sockname": self.address}.get(name, default)
