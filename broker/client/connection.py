"""One socket to one node: login, requests and heartbeats. It never reconnects."""

import asyncio
import itertools
import os
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

from broker.client.errors import ConnectionLost
from broker.client.url import Address
from broker.protocol import native
from broker.protocol.errors import (
    BrokerError,
    PreconditionFailed,
    ProtocolError,
    Unavailable,
    error_from,
)
from broker.protocol.frames import CLIENT_PREAMBLE, FrameReader, encode_frame
from broker.protocol.message import Delivery, Settlement
from broker.ranges import Ranges

SILENT_HEARTBEATS_MAX = 4
_DIAL_TIMEOUT_S = 4.0
_GOODBYE_TIMEOUT_S = 2.0


class Limits(NamedTuple):
    frame_bytes_max: int
    message_bytes_max: int
    credit_bytes: int
    credit_messages: int
    requests_max: int


class Numbering(NamedTuple):
    """Within which a number names one message. A queue that is repaired may use a number again,
    and so may a new cluster at the same address."""

    queue_id: int = 0
    incarnation: int = 0
    cluster: str = ""


class Sink(Protocol):
    """Receives what arrives for one subscription."""

    def on_delivery(self, numbering: Numbering, delivery: Delivery) -> None: ...

    def on_ended(self, error: BrokerError) -> None: ...


class Connection(asyncio.Protocol):
    """Turns a node's frames into answers to requests, and into calls on its sinks."""

    # Known once the node has welcomed us.
    node: str
    cluster: str
    ready: bool
    limits: Limits

    def __init__(self, address: Address) -> None:
        self.address = address
        self.error: BrokerError | None = None  # Why it ended.
        self.ended = asyncio.Event()
        self.ended_at = 0.0
        self.blocked: str | None = None
        self.made_progress = False
        self.sinks: dict[int, Sink] = {}
        self.on_resolved: Callable[[Ranges, int, str], None] | None = None
        self.on_blocked: Callable[[str], None] | None = None
        self.on_unready: Callable[[Connection], None] | None = None
        self.unready_heartbeats = 0
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._reader = FrameReader(native.LOGIN_FRAME_BYTES_MAX)
        self._answered = asyncio.Event()
        self._heard = False
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._silent_heartbeats = 0
        self._heartbeat: asyncio.TimerHandle | None = None

    async def open(self, tls: ssl.SSLContext | None, hello: dict[str, Any]) -> None:
        """Dial and log in, or raise the BrokerError that says why not."""
        try:
            async with asyncio.timeout(_DIAL_TIMEOUT_S):
                await self._loop.create_connection(lambda: self, *self.address, ssl=tls)
            self._write(CLIENT_PREAMBLE, *encode_frame(("hello", hello)))
            await self._answered.wait()
        except OSError as error:
            self.abort(Unavailable(_describe(error)))
        except BaseException:
            self.abort(Unavailable("the attempt was abandoned"))
            raise
        if self.error is not None:
            raise self.error

    def new_id(self) -> int:
        return next(self._ids)

    def send(self, *frame: object) -> None:
        """Does nothing once the connection has ended."""
        self._write(*encode_frame(frame))

    async def request(self, kind: str, *fields: object) -> Any:
        """Raises the node's error, or ConnectionLost if its answer can no longer come."""
        id = self.new_id()
        length, *pieces = encode_frame((kind, id, *fields))
        if (size := int.from_bytes(length)) > self.limits.frame_bytes_max:
            raise PreconditionFailed(
                f"a request of {size} bytes is over the limit of {self.limits.frame_bytes_max}"
            )
        # The slot is freed by the answer, not by the caller, who may be cancelled before it.
        await self._slots.acquire()
        if self.error is not None:
            self._slots.release()
            raise self._lost()
        reply = self._replies[id] = self._loop.create_future()
        self._write(length, *pieces)
        return await reply

    async def close(self) -> None:
        """Say goodbye, and give the node a moment to hang up."""
        self.send("goodbye")
        error = Unavailable("the client closed the connection")
        timer = self._loop.call_later(_GOODBYE_TIMEOUT_S, self.abort, error)
        try:
            await self.ended.wait()
        finally:
            timer.cancel()
            self.abort(error)

    def abort(self, error: BrokerError) -> None:
        if self.error is not None:
            return
        self.error = error
        self.ended_at = self._loop.time()
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        if self._transport is not None:
            self._transport.abort()
        self._answered.set()
        self.ended.set()
        for id in list(self._replies):
            if reply := self._take_reply(id):
                reply.set_exception(self._lost())
        sinks = self.sinks
        self.sinks = {}
        for sink in sinks.values():
            sink.on_ended(self._lost())

    def disown(self) -> None:
        """In a forked child: lose the socket, without a word to the node or to the event loop.

        Its number stays taken, so whatever still refers to it can reach no other file.
        """
        own = self._transport and self._transport.get_extra_info("socket")
        if own and own.fileno() >= 0:
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), own.fileno(), inheritable=False)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._heartbeat = self._loop.call_later(native.HEARTBEAT_S, self._beat)

    def connection_lost(self, exc: Exception | None) -> None:
        text = _describe(exc) if isinstance(exc, OSError) else "the connection was closed"
        if not self._heard:
            text += " before any answer (a node with TLS needs brokers://)"
        self.abort(Unavailable(text))

    def data_received(self, data: bytes) -> None:
        self._silent_heartbeats = 0
        try:
            for frame in self._reader.feed(data):
                if self.error is not None:
                    return
                kind = native.kind_of(frame)
                self._heard = True
                # A kind from a later version is skipped.
                if kind in native.SERVER_FRAMES:
                    self._dispatch((kind, *native.fields_of(frame, native.SERVER_FRAMES[kind])))
        except ProtocolError as error:
            stranger = ProtocolError("this is not mini-broker's native port")
            self.abort(error if self._heard else stranger)

    def _dispatch(self, frame: tuple[Any, ...]) -> None:
        self.made_progress |= frame[0] in ("deliver", "resolved", "reply")
        match frame:
            case "deliver", id, queue_id, first, redelivered, messages, incarnation:
                if sink := self.sinks.get(id):
                    delivery = Delivery(first, messages, redelivered)
                    sink.on_delivery(Numbering(queue_id, incarnation, self.cluster), delivery)
                else:
                    self.send("settle", id, Settlement.RELEASE, (first, first + len(messages)))
            case "resolved", bounds, outcome, reason if self.on_resolved:
                self.on_resolved(native.ranges_of(bounds), outcome, reason)
            case "reply", id, value:
                if reply := self._take_reply(id):
                    reply.set_result(value)
            case "error", id, code, text:
                if reply := self._take_reply(id):
                    reply.set_exception(error_from(code, text))
            case "cancelled", id, code, text:
                if sink := self.sinks.pop(id, None):
                    sink.on_ended(error_from(code, text))
            case "blocked", reason:
                self.blocked = reason or None
                if self.on_blocked:
                    self.on_blocked(reason)
            case "heartbeat", ready:
                self.ready = ready
                self.unready_heartbeats = 0 if ready else self.unready_heartbeats + 1
                if self.unready_heartbeats and self.on_unready:
                    self.on_unready(self)
            case "welcome", welcome:
                self._welcome(welcome)
            case "closing", code, text:
                self.abort(error_from(code, text))

    def _welcome(self, welcome: dict[str, Any]) -> None:
        self.node = native.option(welcome, "node", str)
        self.cluster = native.option(welcome, "cluster", str, "")
        self.ready = native.option(welcome, "ready", bool)
        self.limits = Limits(*(native.option(welcome, name, int) for name in Limits._fields))
        self._slots = asyncio.Semaphore(self.limits.requests_max)
        # A delivery or a listing is as large as the node makes it.
        self._reader.frame_bytes_max = 2**32
        self._answered.set()

    def _take_reply(self, id: int) -> asyncio.Future[Any] | None:
        """None if nobody is waiting for it any more."""
        reply = self._replies.pop(id, None)
        if reply is None:
            return None
        self._slots.release()
        return None if reply.done() else reply

    def _lost(self) -> ConnectionLost:
        return ConnectionLost(f"lost the connection to {self.address}: {self.error}")

    def _write(self, *pieces: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(b"".join(pieces))

    def _beat(self) -> None:
        # Counting beats instead of seconds means that our own stall is not blamed on the node.
        self._silent_heartbeats += 1
        if self._silent_heartbeats > SILENT_HEARTBEATS_MAX:
            silence_s = SILENT_HEARTBEATS_MAX * native.HEARTBEAT_S
            self.abort(Unavailable(f"no answer for {silence_s:g} s"))
        else:
            self.send("heartbeat")
            self._heartbeat = self._loop.call_later(native.HEARTBEAT_S, self._beat)


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}; a node without TLS needs broker://)"
    if error.errno is not None and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return f"no answer for {_DIAL_TIMEOUT_S:g} s"
    return error.strerror or str(error) or "the connection was closed"
