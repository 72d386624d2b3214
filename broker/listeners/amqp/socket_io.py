"""A connection's socket: batched writes, heartbeats, and when to stop reading."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import HEARTBEAT, encode_frame
from broker.listeners.liveness import unanswered_s
from broker.listeners.outflow import Outflow, Piece
from broker.protocol.bulk import BULK_BYTES_MIN
from broker.sessions.inflow import Inflow, Inlet
from broker.turn import Turn

logger = logging.getLogger("broker.amqp")

# Reading stops while this much that was read is still being worked on,
IN_FLIGHT_BYTES_MAX = 8 << 20
# or while this much in replies has piled up behind a socket that the client does not read.
UNREAD_REPLY_BYTES_MAX = 4 << 20

_WRITE_BYTES = 64 << 10
_SILENT_TICKS_MAX = 4  # A tick is half a heartbeat interval.
_PROBE_S = 1.0
# For a client without heartbeats, whose machine stops answering while it is not being read.
_UNANSWERED_S_MAX = 120


class AmqpSocket:
    """The socket under an AMQP connection."""

    def __init__(
        self,
        transport: asyncio.Transport,
        peer: tuple[str, int],
        held_bytes_max: int,
        inflow: Inflow,
        turn: Turn,
        *,
        on_flow: Callable[[], None],
        on_evicted: Callable[[], None],
    ) -> None:
        self.peer = peer
        self.outflow = Outflow(transport, self._on_writable_changed)
        self.writable = self.outflow.writable
        self._on_flow = on_flow
        self._transport = transport
        self._turn = turn
        self._loop = asyncio.get_running_loop()
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._in_flight_bytes = 0
        self._unread_reply_bytes = 0
        self._held_bytes = 0
        self._held_bytes_max = held_bytes_max
        self._unblocked = asyncio.Event()
        self._unblocked.set()
        self._reading = True
        self._timer: asyncio.TimerHandle | None = None
        self._wrote = False
        self._silent_ticks = 0
        self._inlet = Inlet(inflow, self._throttle, on_evicted)
        self._probe_timer: asyncio.TimerHandle | None = None
        self._unanswered_s_max = _UNANSWERED_S_MAX

    def __str__(self) -> str:
        return f"AMQP connection from {self.peer[0]}:{self.peer[1]}"

    def send(self, data: bytes) -> None:
        """Send a reply, which unlike a delivery only the client's own requests can hold back."""
        if not self.writable.is_set():
            self._unread_reply_bytes += len(data)
            self._throttle()
        self.write(data)

    def write(self, data: bytes) -> None:
        """Small pieces wait for the end of the loop's turn, to share a system call."""
        self._output.append(data)
        self._output_bytes += len(data)
        if self._output_bytes >= _WRITE_BYTES:
            self.flush()
        elif len(self._output) == 1:
            self._turn.write(self.flush)

    def write_all(self, pieces: Sequence[Piece]) -> None:
        """Without a copy, if they are large."""
        if (size := sum(map(len, pieces))) < BULK_BYTES_MIN:
            self.write(b"".join(pieces))
        else:
            self.flush(pieces, size)

    def flush(self, last: Sequence[Piece] = (), last_bytes: int = 0) -> None:
        output = self._output
        size = self._output_bytes + last_bytes
        self._output = []
        self._output_bytes = 0
        if size:
            self._wrote = True
            self.outflow.write((b"".join(output), *last) if output else last, size)

    def close(self) -> None:
        self.flush()
        self.outflow.end()
        self._transport.close()

    def _on_writable_changed(self) -> None:
        if self.writable.is_set():
            self._unread_reply_bytes = 0
            self._throttle()
        self._on_flow()

    def read(self, data: bytes, act: Callable[[bytes], None]) -> None:
        self._silent_ticks = 0
        self._inlet.read(data, act, self._turn)

    def on_lost(self) -> None:
        self.stop_timer()
        self.outflow.end()
        self._loop.call_soon(self._unblocked.set)

    def charge(self, size: int) -> None:
        """Count bytes that the broker will finish with by itself. Negative when it has."""
        self._in_flight_bytes += size
        self.account()
        self._throttle()

    def hold(self, size: int) -> None:
        """Count bytes that only more input can free, so that not reading is no remedy."""
        self._held_bytes += size
        if size < 0:  # Not at once: a finished message may be on its way into a transaction.
            self._loop.call_soon(self.account)
        if size > 0 and self._held_bytes > self._held_bytes_max:
            raise AmqpError(
                Reply.RESOURCE_ERROR,
                f"unfinished messages and open transactions exceed {self._held_bytes_max} bytes",
            )

    def account(self) -> None:
        """Tell the node what this connection holds."""
        self._inlet.update(self._held_bytes, self._in_flight_bytes)

    @property
    def blocked(self) -> bool:
        """Whether a resource alarm keeps the socket from being read."""
        return not self._unblocked.is_set()

    async def until_unblocked(self) -> None:
        await self._unblocked.wait()

    def set_blocked(self, blocked: bool) -> None:
        (self._unblocked.clear if blocked else self._unblocked.set)()
        self._throttle()

    def _throttle(self) -> None:
        self._inlet.is_hindered = (
            self.blocked
            or self._in_flight_bytes > IN_FLIGHT_BYTES_MAX
            or self._unread_reply_bytes > UNREAD_REPLY_BYTES_MAX
        )
        reading = self._inlet.is_open and not self._inlet.is_hindered
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            if reading:
                self._transport.resume_reading()
                if self._probe_timer:
                    self._probe_timer.cancel()
            else:
                self._transport.pause_reading()
                self._probe_later()

    def _probe_later(self) -> None:
        self._probe_timer = self._loop.call_later(_PROBE_S, self._probe)

    def _probe(self) -> None:
        """See liveness.py. Clients pass over a heartbeat, even if they asked for none."""
        if self._transport.is_closing():
            return
        if (unanswered_s(self._transport) or 0) > self._unanswered_s_max:
            logger.warning("%s stopped answering while it was held back", self)
            self._transport.abort()
            return
        self._probe_later()
        if self.writable.is_set():
            self.write(encode_frame(HEARTBEAT, 0, b""))

    # One timer serves in turn as the handshake's deadline, the heartbeat and the close's deadline.

    def abort_after(self, seconds: float) -> None:
        self.stop_timer()
        self._timer = self._loop.call_later(seconds, self._transport.abort)

    def start_heartbeats(self, interval_s: int) -> None:
        self.stop_timer()
        if interval_s:
            self._unanswered_s_max = 2 * interval_s
            self._timer = self._loop.call_later(interval_s / 2, self._tick, interval_s)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self, interval_s: int) -> None:
        # A client that is not being read cannot be blamed for silence.
        self._silent_ticks = self._silent_ticks + 1 if self._reading else 0
        if self._silent_ticks > _SILENT_TICKS_MAX:
            logger.warning("%s missed its heartbeats (every %d s)", self, interval_s)
            self._transport.abort()
            return
        if not self._wrote:
            self.write(encode_frame(HEARTBEAT, 0, b""))
            self.flush()
        self._wrote = False
        self.start_heartbeats(interval_s)
