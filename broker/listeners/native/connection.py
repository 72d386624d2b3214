"""One socket on the native port: preamble, login, heartbeats and the dispatch of frames.

What a client may have outstanding is bounded by credit, and exceeding it closes the connection. So
the socket can be read, and settles and heartbeats pass, whatever else is held up. It rests only
while the node as a whole has too much input.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from broker import __version__
from broker.admin import perform
from broker.listeners.backend import Backend
from broker.listeners.liveness import unanswered_s
from broker.listeners.native.consuming import Consuming, Reply, Work
from broker.listeners.native.publishing import CREDIT_BYTES, CREDIT_MESSAGES, Publishing
from broker.listeners.native.socket_io import NativeSocket
from broker.peers.peer import refusal_of_version
from broker.protocol import native
from broker.protocol.errors import BrokerError, NodeFull, ProtocolError, Unavailable
from broker.protocol.frames import CLIENT_PREAMBLE, PEER_PREAMBLE, FrameReader, encode_frame
from broker.protocol.native import option
from broker.sessions.access.source import Source
from broker.sessions.channel import Channel
from broker.sessions.inflow import TOO_SLOW, Inlet
from broker.sessions.quotas import LimitReached
from broker.sessions.session import Session
from broker.tasks import sliced

logger = logging.getLogger("broker.native")

REQUESTS_MAX = 256
SILENT_HEARTBEATS_MAX = 20
# A client that keeps to its credit cannot be owed this many frames.
_BACKLOG_FRAMES_MAX = 4 * CREDIT_MESSAGES
_INTERNAL_ERROR = "the node failed unexpectedly; its log has the details"


class NativeConnection(asyncio.Protocol):
    """A bundled client's connection, from its preamble to its goodbye."""

    def __init__(self, backend: Backend, source: Source, deadline: float) -> None:
        self._backend = backend
        self._source = source
        self._deadline = deadline
        self._peer = source.address
        self._loop = asyncio.get_running_loop()
        self._preamble: bytes | None = b""  # None once it has been accepted.
        self._reader = FrameReader(native.LOGIN_FRAME_BYTES_MAX)
        self._greeted = self._leaving = False
        self._epoch = self._resent_below = 0
        self._session: Session | None = None
        self._messaging: tuple[Publishing, Consuming] | None = None
        self._requests = 0
        self._silent_heartbeats = 0
        self._heartbeat: asyncio.TimerHandle | None = None
        self._inlet = Inlet(
            backend.inflow, self._throttle, lambda: self._fail(Unavailable(TOO_SLOW))
        )
        self._is_reading = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = NativeSocket(self._transport, self._update_flow)
        timeout_s = self._backend.config.handshake_timeout_s
        self._login_deadline = self._loop.call_at(
            self._deadline, self._fail, Unavailable(f"no login within {timeout_s:g} s")
        )

    def data_received(self, data: bytes) -> None:
        self._silent_heartbeats = 0
        if self._preamble is None:
            self._inlet.read(data, self._on_data, self._backend.turn)
        else:  # The socket may turn out to be a peer's, which must never rest.
            self._on_data(data)

    def _on_data(self, data: bytes) -> None:
        if self._socket.closed or self._leaving:
            return
        try:
            if self._preamble is not None:
                data = self._read_preamble(self._preamble + data)
            for frame in self._reader.feed(data):
                self._dispatch(frame)
                if self._socket.closed or self._leaving:
                    return
            if self._socket.backlog > _BACKLOG_FRAMES_MAX:
                raise ProtocolError("the client keeps sending but does not read")
            self._account()
        except Exception as error:
            self._fail(error)

    def _account(self) -> None:
        if not self._socket.closed:
            pending_bytes = self._messaging[0].pending_bytes if self._messaging else 0
            self._inlet.update(self._reader.unfinished_bytes, pending_bytes)

    def _throttle(self) -> None:
        # Only settles may be able to end an alarm, so during one a consumer is always read.
        consumes = self._messaging and self._messaging[1].channel.subscriptions
        is_reading = self._inlet.is_open or bool(consumes and self._backend.gate.blocked_reason)
        if is_reading != self._is_reading and not self._transport.is_closing():
            self._is_reading = is_reading
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def connection_lost(self, exc: Exception | None) -> None:
        self._close()

    def pause_writing(self) -> None:
        self._socket.outflow.set_full(True)

    def resume_writing(self) -> None:
        self._socket.outflow.set_full(False)

    def _update_flow(self) -> None:
        for channel in self._channels():
            # Resuming one channel may fill the socket again.
            if self._socket.writable.is_set():
                channel.resume_deliveries()
            else:
                channel.pause_deliveries()

    def on_closed(self, reason: str) -> None:
        self._socket.send("closing", Unavailable.code, reason)
        self._close()

    def on_blocked(self, reason: str | None) -> None:
        self._socket.send("blocked", reason or "")
        self._throttle()

    def _read_preamble(self, data: bytes) -> bytes:
        """Returns what follows a client's preamble."""
        size = len(CLIENT_PREAMBLE)
        preamble = data[:size]
        rest = data[size:]
        if preamble == CLIENT_PREAMBLE:
            self._preamble = None
            self._heartbeat = self._loop.call_later(native.HEARTBEAT_S, self._beat)
            return rest
        if preamble == PEER_PREAMBLE:
            self._login_deadline.cancel()
            peer = self._backend.accept_peer()
            self._transport.set_protocol(peer)
            peer.connection_made(self._transport)
            if rest:
                peer.data_received(rest)
            return b""
        name = preamble[: size - 2]
        version = preamble[size - 2 :]
        if not (CLIENT_PREAMBLE.startswith(name) or PEER_PREAMBLE.startswith(name)):
            raise ProtocolError("this is mini-broker's native port; AMQP and HTTP have their own")
        if len(data) >= size and PEER_PREAMBLE.startswith(name):
            self._transport.writelines(encode_frame(refusal_of_version(int.from_bytes(version))))
            self._close(linger=True)
            return b""
        if len(data) >= size:
            raise ProtocolError(
                f"protocol version {int.from_bytes(version)} is not supported; "
                f"this node speaks version {int.from_bytes(CLIENT_PREAMBLE[-2:])}"
            )
        self._preamble = data
        return b""

    def _dispatch(self, frame: Any) -> None:
        kind = native.kind_of(frame)
        if kind not in native.CLIENT_FRAMES:
            raise ProtocolError(f"unknown frame kind {kind[:40]!r}")
        fields = native.fields_of(frame, native.CLIENT_FRAMES[kind])
        session = self._session
        if kind == "hello":
            self._hello(*fields)
        elif kind == "heartbeat":
            return
        elif session is None:
            raise ProtocolError(f"a {kind} frame came before the login was complete")
        elif kind == "goodbye":
            self._leaving = True
            self._backend.tasks.spawn(self._closing_on_error(partial(self._finish, session)))
        elif kind == "call":
            self._request(fields[0], self._call(fields[0], session, *fields[1:]))
        elif kind == "flush":
            self._request(fields[0], partial(self._flush, fields[1]))
        else:
            self._dispatch_messaging(kind, fields, *self._open_channels(session))

    def _dispatch_messaging(
        self, kind: str, fields: tuple[Any, ...], publishing: Publishing, consuming: Consuming
    ) -> None:
        match kind:
            case "publish":
                publishing.publish(*fields)
            case "settle":
                consuming.settle(*fields)
            case "postpone":
                consuming.postpone(*fields)
            case "retry":
                consuming.retry(*fields)
            case "prefetch":
                consuming.set_prefetch(*fields)
            case "acknowledge":
                consuming.acknowledge(*fields)
            case "consume":
                self._request(fields[0], consuming.consume(*fields[1:]))
            case "get":
                self._request(fields[0], consuming.get(*fields[1:]))
            case "cancel":
                self._request(fields[0], consuming.cancel(*fields[1:]))

    def _hello(self, hello: dict[str, Any]) -> None:
        if self._greeted:
            raise ProtocolError("hello may be sent only once")
        self._greeted = True
        self._epoch = option(hello, "epoch", int, 0)
        self._resent_below = option(hello, "resent_below", int, 0)
        if self._epoch >= 2**31 or self._resent_below >= native.NUMBER_LIMIT:
            raise ProtocolError("epoch or resent_below is too large")
        client_id = option(hello, "client_id", bytes)
        if len(client_id) != native.CLIENT_ID_BYTES:
            raise ProtocolError(f"client_id must be {native.CLIENT_ID_BYTES} bytes")
        login = partial(
            self._log_in,
            option(hello, "user", str),
            option(hello, "password", str),
            option(hello, "vhost", str, "/"),
            client_id,
            option(hello, "properties", dict, {}),
            option(hello, "messaging", bool, False),
        )
        self._backend.tasks.spawn(self._closing_on_error(login))

    async def _log_in(
        self,
        user: str,
        password: str,
        vhost: str,
        client_id: bytes,
        properties: dict[str, Any],
        messaging: bool,
    ) -> None:
        backend = self._backend
        await backend.logins.authenticate(user, password, self._source, lambda: self._socket.closed)
        if self._socket.closed:
            return
        try:
            async with backend.sessions.room_for(user, vhost):
                if self._socket.closed:
                    return
                self._session = backend.sessions.open(
                    user,
                    vhost,
                    events=self,
                    protocol="native",
                    peer=self._peer,
                    client_id=client_id,
                    client_properties=properties,
                )
                self._session.tls = self._source.tls
        except (NodeFull, LimitReached) as error:
            # A client that is coming back should keep trying, as it does when a node is down.
            raise (Unavailable(str(error)) if self._epoch else error) from None
        if messaging:
            self._open_channels(self._session)
        self._login_deadline.cancel()
        self._reader.frame_bytes_max = (
            backend.config.message_bytes_max + native.FRAME_OVERHEAD_BYTES
        )
        self._socket.widen()
        welcome = {
            "node": backend.node_name,
            "cluster": backend.messaging.metadata.identity.cluster_id,
            "version": __version__,
            "ready": self._is_ready(),
            "frame_bytes_max": self._reader.frame_bytes_max,
            "message_bytes_max": backend.config.message_bytes_max,
            "credit_bytes": CREDIT_BYTES,
            "credit_messages": CREDIT_MESSAGES,
            "requests_max": REQUESTS_MAX,
        }
        self._socket.send("welcome", welcome)
        if backend.gate.blocked_reason:
            self.on_blocked(backend.gate.blocked_reason)

    async def _closing_on_error(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self._fail(error)

    async def _finish(self, session: Session) -> None:
        """Hang up only once a new connection would find requeues and deletes done."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._backend.config.operation_timeout_s):
                for channel in self._channels():
                    await channel.finish()
        await self._backend.exclusive.finish_session(session)
        self._close()

    def _open_channels(self, session: Session) -> tuple[Publishing, Consuming]:
        """Only on first use, so that a node out of service can still be administered."""
        if self._messaging is None:
            publishing = Publishing(
                self._backend.messaging,
                session,
                self._socket,
                self._account,
                epoch=self._epoch,
                resent_below=self._resent_below,
            )
            self._messaging = (
                publishing,
                Consuming(self._backend.messaging, session, self._socket, publishing.channel),
            )
            self._update_flow()
        return self._messaging

    def _channels(self) -> list[Channel]:
        return [side.channel for side in self._messaging or ()]

    def _call(self, id: int, session: Session, operation: str, arguments: dict[str, Any]) -> Work:
        async def work(reply: Reply) -> None:
            result = await perform(self._backend.admin, session, operation, arguments)
            if isinstance(result, list):
                result = sliced(result)
            if isinstance(result, AsyncIterable):
                await self._socket.send_list("reply", id, rows=result)
            else:
                reply(result)

        return work

    async def _flush(self, queue_id: int, reply: Reply) -> None:
        if self._messaging is not None:
            await self._messaging[1].flush(queue_id)
        reply(None)

    def _request(self, id: int, work: Work) -> None:
        if self._requests >= REQUESTS_MAX:
            raise ProtocolError(f"more than {REQUESTS_MAX} requests are in flight")
        self._requests += 1
        self._backend.tasks.spawn(self._answer(id, work))

    async def _answer(self, id: int, work: Work) -> None:
        """Once begun, the work runs to its end even if the client leaves."""
        try:
            await self._socket.writable.wait()
            if not self._socket.closed:
                await work(lambda value: self._socket.send("reply", id, value))
        except BrokerError as error:
            self._socket.send("error", id, error.code, _encodable(str(error)))
        except Exception:
            logger.exception("a request from %s:%s failed", *self._peer)
            self._socket.send("error", id, BrokerError.code, _INTERNAL_ERROR)
        finally:
            self._requests -= 1

    def _is_ready(self) -> bool:
        return self._backend.unready_reason() is None

    def _beat(self) -> None:
        # Counting beats instead of seconds means that our own stall is not blamed on the client.
        self._silent_heartbeats += 1
        if not self._is_reading and (waited_s := unanswered_s(self._transport)) is not None:
            self._silent_heartbeats = int(waited_s / native.HEARTBEAT_S)
        silence_s = SILENT_HEARTBEATS_MAX * native.HEARTBEAT_S
        if self._silent_heartbeats > SILENT_HEARTBEATS_MAX:
            self._fail(Unavailable(f"nothing came from the client for {silence_s:g} s"))
        elif self._heartbeat and self._loop.time() - self._heartbeat.when() > silence_s:
            # What lay unread may have been resent elsewhere, longer ago than a queue remembers.
            self._fail(Unavailable(f"the node stood still for over {silence_s:g} s"))
        else:
            self._socket.send("heartbeat", self._is_ready())
            self._heartbeat = self._loop.call_later(native.HEARTBEAT_S, self._beat)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, BrokerError):
            logger.error("the connection from %s:%s failed", *self._peer, exc_info=error)
            error = BrokerError(_INTERNAL_ERROR)
        level = logging.DEBUG if isinstance(error, Unavailable) else logging.INFO
        logger.log(level, "closing the connection from %s:%s: %r", *self._peer, str(error))
        self._socket.send("closing", error.code, _encodable(str(error)))
        self._close(linger=True)

    def _close(self, *, linger: bool = False) -> None:
        if self._socket.closed:
            return
        self._socket.close(linger=linger)
        self._login_deadline.cancel()
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        messaging = self._messaging
        self._messaging = None
        if self._session is not None:
            self._session.close()
        if messaging:
            self._backend.inflow.adopt(lambda: messaging[0].channel.unresolved_bytes)
        self._reader = FrameReader(0)
        self._inlet.update(0, 0)


def _encodable(text: str) -> str:
    """A name that came in over AMQP may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
