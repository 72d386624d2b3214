"""An AMQP client for moving messages: one channel, and properties left as the bytes they are.

It reads only when asked, so a broker that sends faster than its caller stores waits on the socket.
"""

import asyncio
import os
import ssl
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from broker import __version__
from broker.listeners.amqp import frames
from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.methods import Method, decode_method, encode_method
from broker.protocol.errors import BrokerError
from broker.protocol.message import Message

_PORTS = {"amqp": 5672, "amqps": 5671}
_CHANNEL = 1
_HEARTBEAT_S = 30
_SILENCE_S = 2 * _HEARTBEAT_S
_CONNECT_S = 10
_CLOSE_S = 5
_READ_BYTES = 1 << 20
_FRAME_BYTES_MAX = 1 << 20
_REFUSALS = (Reply.ACCESS_REFUSED, Reply.PRECONDITION_FAILED, Reply.FRAME_ERROR, Reply.SYNTAX_ERROR)
_WITH_CONTENT = ("basic.deliver", "basic.get-ok", "basic.return")


class RemoteError(BrokerError):
    """The other broker refused something, or could not be reached."""


class RemoteRefusal(RemoteError):
    """It closed the channel over something that was sent, and would do so again."""


@dataclass(frozen=True)
class Remote:
    """Another broker, and the login to it."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    vhost: str
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, url: str, ca_file: str | None) -> Self:
        """Its errors quote no part of the URL, any of which might be a password."""
        try:
            parts = urlsplit(url.strip())
            host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
        except (ValueError, KeyError):
            host = None
        if (
            not host
            or parts.scheme not in _PORTS
            or "@" in parts.path + parts.query + parts.fragment
        ):
            raise ValueError(
                "expected amqp://USER:PASSWORD@HOST:PORT/VHOST or amqps://..., percent-encoded"
            )
        tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "amqps" else None
        user, password = unquote(parts.username or "guest"), unquote(parts.password or "guest")
        return cls(host, port, user, password, unquote(parts.path[1:]) or "/", tls)


class Received(NamedTuple):
    method: Method
    message: Message | None = None


class Amqp:
    """From `connect`. After any RemoteError it is of no more use."""

    def __init__(
        self, remote: Remote, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._remote = remote
        self._reader = reader
        self._writer = writer
        self._received = deque[Received]()
        self._data = b""
        # The message that is arriving: its method, properties, pieces, and bytes to come.
        self._method: Method | None = None
        self._properties = b""
        self._pieces = list[bytes]()
        self._missing = 0
        self._frame_bytes_max = 4096
        self._heartbeat: asyncio.TimerHandle | None = None
        self.product: object = None
        self.published = 0  # The number of its last publish, for confirms.
        self.place: tuple[object, str] = None, remote.vhost  # Its cluster's name, and its vhost.

    @classmethod
    async def connect(cls, remote: Remote) -> Self:
        try:
            async with asyncio.timeout(_CONNECT_S):
                streams = await asyncio.open_connection(
                    remote.host, remote.port, ssl=remote.tls, limit=_READ_BYTES
                )
                self = cls(remote, *streams)
                try:
                    await self._log_in()
                except BaseException:
                    self.abort()
                    raise
        except OSError as error:
            raise RemoteError(f"cannot connect to {remote}: {reason_of(error)}") from None
        return self

    async def _log_in(self) -> None:
        remote = self._remote
        self._writer.write(frames.PROTOCOL_HEADER)
        server = (await self.receive()).method.fields["server"]
        self.product = server.get("product")
        self.place = server.get("cluster_name"), remote.vhost
        wanted = dict.fromkeys(("authentication_failure_close", "consumer_cancel_notify"), True)
        client = {"product": "mini-broker", "version": __version__, "capabilities": wanted}
        client["connection_name"] = "broker queue move"
        login = f"\0{remote.user}\0{remote.password}"
        self._send(0, "connection.start-ok", client=client, mechanism="PLAIN", response=login)
        tune = (await self.receive()).method.fields
        self._frame_bytes_max = min(tune["frame_max"] or _FRAME_BYTES_MAX, _FRAME_BYTES_MAX)
        limits = {"channel_max": 1, "frame_max": self._frame_bytes_max}
        self._send(0, "connection.tune-ok", heartbeat_s=_HEARTBEAT_S, **limits)
        self._send(0, "connection.open", vhost=remote.vhost)
        await self.receive()
        await self._open_channel()
        self._beat()

    async def _open_channel(self) -> None:
        await self.call("channel.open")
        await self.call("confirm.select")
        self.published = 0

    def _beat(self) -> None:
        self._write(frames.encode_frame(frames.HEARTBEAT, 0, b""))
        self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_S / 2, self._beat)

    async def close(self) -> None:
        with suppress(RemoteError, TimeoutError):
            self._send(0, "connection.close", code=200)
            async with asyncio.timeout(_CLOSE_S):
                while (await self.receive()).method.name != "connection.close-ok":
                    pass
        self.abort()

    def abort(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        self._writer.transport.abort()

    # Sending.

    def send(self, name: str, /, **fields: Any) -> None:
        self._send(_CHANNEL, name, **fields)

    def _send(self, channel: int, name: str, /, **fields: Any) -> None:
        self._write(encode_method(channel, name, **fields))

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():  # The next `receive` raises.
            self._writer.write(data)

    async def call(self, name: str, /, **fields: Any) -> dict[str, Any]:
        """Returns the fields of its answer. Whatever comes before that is left to `receive`."""
        self.send(name, **fields)
        earlier = []
        while (received := await self.receive()).method.name != f"{name}-ok":
            earlier.append(received)
        self._received.extendleft(reversed(earlier))
        return received.method.fields

    async def refusal_of(self, name: str, /, **fields: Any) -> str:
        """Calls a method that the broker may well refuse. Returns its reason, or nothing."""
        self.send(name, **fields)
        answer = await self._next()
        if answer.method.name != "channel.close":
            self._check(answer)
            return ""
        self.send("channel.close-ok")
        await self._open_channel()
        return str(answer.method.fields["text"].decode(errors="replace"))

    def publish(self, messages: Iterable[Message]) -> None:
        pieces, room = [], self._frame_bytes_max - frames.OVERHEAD
        for route, properties, body in messages:
            header = frames.CONTENT_START.pack(frames.BASIC_CONTENT, len(body)) + properties
            pieces.append(encode_method(_CHANNEL, "basic.publish", route=route, mandatory=True))
            pieces.append(frames.encode_frame(frames.HEADER, _CHANNEL, header))
            for at in range(0, len(body), room):
                pieces.append(frames.encode_frame(frames.BODY, _CHANNEL, body[at : at + room]))
            self.published += 1
        self._write(b"".join(pieces))

    # Receiving.

    @property
    def has_received(self) -> bool:
        """Whether `receive` would return at once."""
        return bool(self._received)

    async def receive(self) -> Received:
        """It may be cancelled without loss."""
        return self._check(await self._next())

    async def _next(self) -> Received:
        while not self._received:
            try:
                async with asyncio.timeout(_SILENCE_S):
                    data = await self._reader.read(_READ_BYTES)
                if not data:
                    raise OSError("the connection was closed")
                self._parse(self._data + data)
            except OSError as error:
                raise RemoteError(f"lost {self._remote}: {reason_of(error)}") from None
            except AmqpError:
                raise RemoteError(f"{self._remote} does not speak AMQP 0-9-1") from None
        return self._received.popleft()

    def _check(self, received: Received) -> Received:
        if received.method.name in ("connection.close", "channel.close"):
            text = received.method.fields["text"].decode(errors="replace")
            kind = RemoteRefusal if received.method.fields["code"] in _REFUSALS else RemoteError
            raise kind(f"{self._remote} says: {text}")
        return received

    def _parse(self, data: bytes) -> None:
        at, start_bytes = 0, frames.FRAME_START.size
        while len(data) - at >= start_bytes:
            kind, _, size = frames.FRAME_START.unpack_from(data, at)
            if size > _FRAME_BYTES_MAX:
                raise AmqpError(Reply.FRAME_ERROR, "a frame is too large")
            if len(data) < (end := at + frames.OVERHEAD + size):
                break
            self._on_frame(kind, data[at + start_bytes : end - 1])
            at = end
        self._data = data[at:]

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == frames.METHOD:
            self._method = decode_method(payload)
            if self._method.name not in _WITH_CONTENT:
                self._received.append(Received(self._method))
        elif kind in (frames.HEADER, frames.BODY) and self._method is not None:
            if kind == frames.HEADER:
                _, self._missing = frames.CONTENT_START.unpack_from(payload)
                self._properties = payload[frames.CONTENT_START.size :]
            else:
                self._pieces.append(payload)
                self._missing -= len(payload)
            if not self._missing:
                message = self._method.fields["route"], self._properties, b"".join(self._pieces)
                self._received.append(Received(self._method, message))
                self._pieces.clear()


def reason_of(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if error.errno is not None and error.errno > 0:
        return os.strerror(error.errno).lower()
    return error.strerror or str(error) or "no answer"
