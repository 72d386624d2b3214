"""One AMQP connection: it cuts the stream into frames, shakes hands, and owns the channels."""

import asyncio
import logging
from enum import Enum
from typing import Any, cast

from broker.admin.overview import cluster_name
from broker.listeners.amqp import frames, handshake
from broker.listeners.amqp.channel import AmqpChannel
from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.methods import Method, decode_method, encode_close, encode_method
from broker.listeners.amqp.socket_io import AmqpSocket
from broker.listeners.backend import Backend
from broker.protocol.errors import Unavailable
from broker.sessions.access.source import Source
from broker.sessions.inflow import TOO_SLOW
from broker.sessions.session import Session

logger = logging.getLogger("broker.amqp")

CLOSE_TIMEOUT_S = 3.0
# Unfinished messages and open transactions may hold this much, or two of the largest messages.
HELD_BYTES_MAX = 128 << 20

_TOLD_OF_BAD_LOGIN = "authentication_failure_close"
_PUBLISH = frames.PUBLISH.to_bytes(4)
_ACK = frames.ACK.to_bytes(4)


class State(Enum):
    """Where the connection is. In the handshake, the value is what must come next."""

    HEADER = "the protocol header"
    STARTING = "nothing before connection.start"
    START_OK = "connection.start-ok"
    LOGGING_IN = "nothing before connection.tune"
    TUNE_OK = "connection.tune-ok"
    OPEN = "connection.open"
    OPENING = "nothing before connection.open-ok"
    RUNNING = "running"
    FINISHING = "the client has sent connection.close"
    CLOSING = "the broker has sent connection.close"
    CLOSED = "input is ignored"


class AmqpConnection(asyncio.Protocol):
    """Receives the node's SessionEvents too."""

    socket: AmqpSocket

    def __init__(self, backend: Backend, source: Source, deadline: float) -> None:
        self.frame_max = handshake.HANDSHAKE_FRAME_BYTES_MAX
        self._backend = backend
        self._source = source
        self._deadline = deadline
        self._state = State.HEADER
        self._session: Session | None = None
        self._channels: dict[int, AmqpChannel] = {}
        self._channel_max = min(backend.config.channels_max, 0xFFFF)
        self._heartbeat_s = 0
        self._user = ""
        self._client: dict[str, Any] = {}
        self._partial = bytearray()
        self._needed = len(frames.PROTOCOL_HEADER)  # Before `_partial` is worth another look.

    def understands(self, capability: str) -> bool:
        capabilities = self._client.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    # The socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        config = self._backend.config
        held_bytes_max = max(HELD_BYTES_MAX, 2 * config.message_bytes_max)
        self.socket = AmqpSocket(
            cast(asyncio.Transport, transport),
            self._source.address,
            held_bytes_max,
            self._backend.inflow,
            self._backend.turn,
            on_flow=self._update_flow,
            on_evicted=lambda: self.fail(AmqpError(Reply.RESOURCE_ERROR, TOO_SLOW)),
        )
        self.socket.abort_after(self._deadline - asyncio.get_running_loop().time())

    def connection_lost(self, exc: Exception | None) -> None:
        self.socket.on_lost()
        # A client need not wait for close-ok: what it sent before its close still counts.
        # But an alarm could hold that up for long, and its unacked messages with it.
        if self._state is not State.FINISHING or self.socket.blocked:
            self._release()
        self._state = State.CLOSED

    def pause_writing(self) -> None:
        self.socket.outflow.set_full(True)

    def resume_writing(self) -> None:
        self.socket.outflow.set_full(False)

    def _update_flow(self) -> None:
        for channel in list(self._channels.values()):
            channel.update_flow()

    def data_received(self, data: bytes) -> None:
        if self._state is not State.CLOSED:
            self.socket.read(data, self._on_data)

    def _on_data(self, data: bytes) -> None:
        if len(self._partial) + len(data) < self._needed:
            self._partial += data
            return
        if self._partial:
            data = b"".join((self._partial, data))
        self._needed = 0
        try:
            at = self._read_header(data) if self._state is State.HEADER else 0
            self._partial[:] = data[self._read_frames(data, at) :]
        except Exception as error:
            # Where the next frame starts is unknown, so not even close-ok can be read.
            self.fail(error)
            self._state = State.CLOSED
        self.socket.account()

    # Frames

    def _read_header(self, data: bytes) -> int:
        if data.startswith(frames.PROTOCOL_HEADER):
            self._state = State.STARTING
            if self._backend.logins.is_starting or not self._backend.gate.in_service:
                self._backend.tasks.spawn(self._start_later())
            else:
                self._start()
            return len(frames.PROTOCOL_HEADER)
        self.socket.send(frames.PROTOCOL_HEADER)
        self._hang_up()
        return len(data)

    def _read_frames(self, data: bytes, at: int) -> int:
        """Act on every whole frame. Returns where the rest starts."""
        end = len(data)
        while end - at >= frames.FRAME_START.size and self._state is not State.CLOSED:
            kind, number, size = frames.FRAME_START.unpack_from(data, at)
            # As in RabbitMQ, a client may overlook the frame's own eight bytes.
            if size > self.frame_max:
                raise AmqpError(
                    Reply.FRAME_ERROR, f"frame size {size} is over the limit of {self.frame_max}"
                )
            stop = at + size + frames.OVERHEAD
            if stop > end:
                self._needed = stop - at
                break
            if data[stop - 1] != frames.END:
                raise AmqpError(Reply.FRAME_ERROR, "invalid frame end marker")
            if kind == frames.METHOD and (reached := self._read_batch(data, at, number)) > at:
                at = reached
            else:
                self._on_frame(kind, number, data[at + frames.FRAME_START.size : stop - 1])
                at = stop
        return at

    def _read_batch(self, data: bytes, at: int, number: int) -> int:
        """Take a run of publishes or of acks in one step, if one starts here."""
        channel = self._channels.get(number)
        if not channel or not channel.open or channel.content or self._state is not State.RUNNING:
            return at
        ids = data[at + 7 : at + 11]
        stop = at
        if ids == _PUBLISH:
            size_max = min(self.frame_max, self._backend.config.message_bytes_max)
            messages, mandatory, stop = frames.read_publishes(data, at, number, size_max)
            if messages:
                channel.on_messages(messages, mandatory, stop - at)
        elif ids == _ACK:
            spans, stop = frames.read_acks(data, at, number)
            if spans:
                channel.on_acks(spans, stop - at)
        return stop

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        name = None
        try:
            if number and self._state in (State.FINISHING, State.CLOSING):
                return
            if kind == frames.METHOD:
                method = decode_method(payload)
                name = method.name
                if number:
                    self._on_channel_method(number, method, len(payload))
                else:
                    self._on_connection_method(method)
            elif kind in (frames.HEADER, frames.BODY):
                self._channel(number).on_content(kind, payload)
            elif kind != frames.HEARTBEAT:
                raise AmqpError(Reply.FRAME_ERROR, f"unknown frame type {kind}")
            elif number:
                raise AmqpError(Reply.UNEXPECTED_FRAME, f"heartbeat on channel {number}")
        except Exception as error:
            self.fail(error, name)

    # Channels

    def _channel(self, number: int) -> AmqpChannel:
        if not number:
            raise AmqpError(Reply.UNEXPECTED_FRAME, "content on channel 0")
        if number not in self._channels:
            raise AmqpError(Reply.CHANNEL_ERROR, "expected 'channel.open'")
        return self._channels[number]

    def _on_channel_method(self, number: int, method: Method, size: int) -> None:
        if self._session is None:
            raise AmqpError(Reply.CHANNEL_ERROR, "the connection is not open yet")
        if number in self._channels or method.name not in ("channel.open", "channel.close-ok"):
            self._channel(number).on_method(method, size)
        elif method.name == "channel.open":
            # As in RabbitMQ, the limit is on how many are open, whatever their numbers.
            if len(self._channels) >= self._channel_max:
                raise AmqpError(
                    Reply.NOT_ALLOWED,
                    f"number of channels opened ({len(self._channels)}) has reached the"
                    f" negotiated channel_max ({self._channel_max})",
                )
            self._channels[number] = AmqpChannel(self, self._backend, self._session, number)
            self._channels[number].submit(Method("channel.open", {}), size)

    def forget(self, channel: AmqpChannel) -> None:
        del self._channels[channel.number]

    # The handshake

    def _start(self) -> None:
        self._state = State.START_OK
        self.socket.send(handshake.encode_start(cluster_name(self._backend.admin)))

    async def _start_later(self) -> None:
        """Clients take any close after connection.start for a wrong password or a lack of rights,
        and give up. So a node that cannot serve says so in its place."""
        try:
            if not self._backend.gate.in_service:
                raise Unavailable(f"node '{self._backend.node_name}' is out of service")
            await self._backend.logins.until_started()
        except Unavailable as error:
            self.fail(AmqpError(Reply.CONNECTION_FORCED, str(error)))
        if self._state is State.STARTING:
            self._start()

    def _on_connection_method(self, method: Method) -> None:
        name, fields = method
        match self._state, name:
            case State.FINISHING, _:
                pass
            case State.RUNNING, "connection.close":
                self._state = State.FINISHING
                for channel in self._channels.values():
                    channel.stop_deliveries()
                self._backend.tasks.spawn(self._finish())
            case _, "connection.close":
                self.socket.send(encode_method(0, "connection.close-ok"))
                self._hang_up()
            case State.CLOSING, "connection.close-ok":
                self._hang_up()
            case State.START_OK, "connection.start-ok":
                self._state = State.LOGGING_IN
                self._client = fields["client"]
                credentials = handshake.read_credentials(fields["mechanism"], fields["response"])
                self._backend.tasks.spawn(self._log_in(*credentials))
            case State.TUNE_OK, "connection.tune-ok":
                self._tune(**fields)
            case State.OPEN, "connection.open":
                self._open(**fields)
            case State.RUNNING, "connection.update-secret":
                self.socket.send(encode_method(0, "connection.update-secret-ok"))
            case State.RUNNING, _:
                raise AmqpError(Reply.CHANNEL_ERROR, f"unexpected method '{name}' on channel 0")
            case _:
                raise AmqpError(Reply.COMMAND_INVALID, f"expected {self._state.value}")

    async def _log_in(self, user: str, password: str) -> None:
        try:
            await self._backend.logins.authenticate(
                user, password, self._source, lambda: self._state is not State.LOGGING_IN
            )
            self._user = user
        except Unavailable as error:
            self.fail(AmqpError(Reply.CONNECTION_FORCED, str(error)))
        except Exception as error:
            self.fail(error)
        if self._state is State.LOGGING_IN:
            self._state = State.TUNE_OK
            self.socket.send(handshake.encode_tune(self._channel_max))

    def _tune(self, channel_max: int, frame_max: int, heartbeat_s: int) -> None:
        self._channel_max = handshake.check_tuned("channel_max", channel_max, 1, self._channel_max)
        self.frame_max = handshake.check_tuned(
            "frame_max", frame_max, handshake.FRAME_BYTES_MIN, handshake.FRAME_BYTES_MAX
        )
        self._state = State.OPEN
        self._heartbeat_s = heartbeat_s

    def _open(self, vhost: str) -> None:
        if self._backend.sessions.is_limited(self._user, vhost):
            self._state = State.OPENING
            self._backend.tasks.spawn(self._open_within_limits(vhost))
        else:
            self._begin_session(vhost)

    async def _open_within_limits(self, vhost: str) -> None:
        try:
            async with self._backend.sessions.room_for(self._user, vhost):
                if self._state is State.OPENING:
                    self._begin_session(vhost)
        except Exception as error:
            self.fail(error, "connection.open")

    def _begin_session(self, vhost: str) -> None:
        if not self._backend.gate.in_service:
            raise AmqpError(
                Reply.CONNECTION_FORCED, f"node '{self._backend.node_name}' is out of service"
            )
        self._session = self._backend.sessions.open(
            self._user,
            vhost,
            events=self,
            protocol="AMQP 0-9-1",
            peer=self.socket.peer,
            client_properties=self._client,
        )
        self._session.tls = self._source.tls
        self._session.negotiated = {
            "channel_max": self._channel_max,
            "frame_max": self.frame_max,
            "timeout": self._heartbeat_s,
        }
        self._state = State.RUNNING
        self.socket.start_heartbeats(self._heartbeat_s)
        self.socket.send(encode_method(0, "connection.open-ok"))

    # Alarms

    def on_publish(self) -> None:
        """An alarm blocks a connection only once it publishes, so that consumers can clear it."""
        reason = self._backend.gate.blocked_reason
        if reason is not None and not self.socket.blocked:
            self.socket.set_blocked(True)
            if self.understands("connection.blocked"):
                text = reason.encode(errors="replace")[:255].decode(errors="ignore")
                self.socket.send(encode_method(0, "connection.blocked", reason=text))

    def on_blocked(self, reason: str | None) -> None:
        if reason is None and self.socket.blocked:
            self.socket.set_blocked(False)
            if self.understands("connection.blocked"):
                self.socket.send(encode_method(0, "connection.unblocked"))

    # Closing

    def on_closed(self, reason: str) -> None:
        self.fail(AmqpError(Reply.CONNECTION_FORCED, reason))

    def fail(self, cause: Exception, method_name: str | None = None) -> None:
        error = AmqpError.of(cause)
        if self._state in (State.CLOSING, State.CLOSED):
            self._release()
            return
        level = logging.INFO if error.reply == Reply.CONNECTION_FORCED else logging.WARNING
        logger.log(level, "closing %s: %r", self.socket, str(error), exc_info=error.__cause__)
        self._state = State.CLOSING
        self._release(counts=not error.is_outage)
        if error.reply == Reply.ACCESS_REFUSED and not self.understands(_TOLD_OF_BAD_LOGIN):
            self._hang_up()
            return
        self.socket.send(encode_close(0, error, method_name))
        self.socket.flush()
        self.socket.set_blocked(False)
        self.socket.abort_after(CLOSE_TIMEOUT_S)

    async def _finish(self) -> None:
        for channel in list(self._channels.values()):
            await channel.finish()
        if self._session:
            await self._backend.exclusive.finish_session(self._session)
        self._release()
        if self._state is State.FINISHING:
            self.socket.send(encode_method(0, "connection.close-ok"))
            self._hang_up()

    def _hang_up(self) -> None:
        self._state = State.CLOSED
        self.socket.close()
        self.socket.abort_after(CLOSE_TIMEOUT_S)  # The client may never read what is left.

    def _release(self, *, counts: bool = True) -> None:
        channels = list(self._channels.values())
        self._channels = {}
        # Otherwise what one channel hands back would be delivered to the next.
        for channel in channels:
            channel.stop_deliveries()
        for channel in channels:
            channel.release(counts=counts)
        if self._session:
            self._session.close()
