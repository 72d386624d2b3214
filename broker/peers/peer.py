"""One TCP connection between two nodes, and the handshake in which each proves the secret.

    dialler:  preamble, nonce
    acceptor: nonce
    dialler:  hello, proof
    acceptor: hello, proof      (or a refusal, as text)

A proof is an HMAC of the sender's role, both nonces and its hello, so the secret is never sent
and neither proof is any use on another connection. During a rotation the acceptor takes a proof of
either secret, and answers with the same one. A dialler proves one secret on each connection.
"""

import asyncio
import hmac
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgpack

from broker.peers.parcels import Packer, Unpacker
from broker.peers.wire import Handlers, Hello
from broker.protocol.errors import AccessRefused, BrokerError, ProtocolError, Unavailable
from broker.protocol.frames import PEER_PREAMBLE, FrameReader, encode_frame
from broker.turn import Turn

HANDSHAKE_FRAME_BYTES_MAX = 64 << 10
FRAME_BYTES_MAX = 1 << 30
HANDSHAKE_TIMEOUT_S = 3.0
_NONCE_BYTES = 16
_ACTED_AT_ONCE = 64
_AGE_S = 1.0
_UPGRADE = "stop every node, upgrade them all, and start them again"
_SECRETS_DIFFER = "the cluster secrets differ"


class SecretRefused(AccessRefused):
    """The acceptor does not know the secret that this dialler proved."""


def refusal_of_version(version: int) -> str:
    """Sent as a bare text, which a dialler of any version takes for a refusal."""
    own = int.from_bytes(PEER_PREAMBLE[-2:])
    return f"that node speaks peer protocol {own}, and this one {version}: {_UPGRADE}"


class Peer(asyncio.Protocol):
    """One connection to another node: its handshake, and then its messages."""

    hello: Hello  # The other end's, once open.
    own_hello: Hello

    def __init__(
        self,
        cluster_secrets: Sequence[str],
        introduce: Callable[[], Hello],
        on_open: Callable[["Peer"], None],
        turn: Turn,
        *,
        dialled: str = "",
    ) -> None:
        # Those that the other end may prove. This end proves the first.
        self._secrets = [each.encode() for each in cluster_secrets[: 1 if dialled else None]]
        self._introduce = introduce
        self._on_open = on_open
        self._turn = turn
        self.dialled = dialled  # The address, at the end that dialled.
        self.handlers: Handlers = {}  # Until it is a link, messages are passed over.
        self.on_close: Callable[[], None] = lambda: None
        self.opened = False
        self.closed = asyncio.Event()
        self.error: BrokerError = Unavailable("the connection closed")
        self.silent_ticks = 0
        self._loop = asyncio.get_running_loop()
        # The other end is known to have had this connection at this time or later.
        self.answered_at = self._loop.time()
        self._reader = FrameReader(HANDSHAKE_FRAME_BYTES_MAX)
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._nonces = b""
        self._write_is_due = False
        self._packer = Packer()
        self._unpacker = Unpacker()
        self._inbox = deque[Sequence[Any]]()
        self._is_resting = False
        self._is_ageing = False
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = self._loop.call_later(HANDSHAKE_TIMEOUT_S, self.close)
        if self.dialled:
            self._transport.write(PEER_PREAMBLE)
            self._say(self._nonce)

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        try:
            for frame in self._reader.feed(data):
                if self.closed.is_set():
                    return
                if not self.opened:
                    self._shake_hands(frame)
                    continue
                self._inbox += frame if type(frame) is tuple else self._unpacker.take(frame)
            if not self._is_resting:
                self._act()
        except (ProtocolError, AccessRefused) as error:
            self.error = error
            if not self.opened and not self.dialled:
                self._say(str(error))
            self.close(flush=True)

    def _act(self) -> None:
        """After a failure, one read can hold a message for each of thousands of queues. So when the
        turn grows long, the rest waits for the next, and the socket is not read meanwhile."""
        inbox, acted = self._inbox, 0
        if len(inbox) > _ACTED_AT_ONCE:
            self._turn.watch()
        while inbox:
            kind, *fields = inbox.popleft()
            if handler := self.handlers.get(kind):
                handler(self.hello.id, *fields)
            acted += 1
            if acted % _ACTED_AT_ONCE == 0 and inbox and self._turn.is_long():
                self._is_resting = True
                self._transport.pause_reading()
                self._turn.next(self._resume)
                return

    def _resume(self) -> None:
        if self._transport.is_closing():
            return
        self._is_resting = False
        self._transport.resume_reading()
        try:
            self.data_received(b"")
        except Exception:  # As the loop does when a read raises.
            self.close()
            raise

    def _shake_hands(self, frame: object) -> None:
        match frame:
            case str() if self.dialled:
                kind = SecretRefused if frame == _SECRETS_DIFFER else AccessRefused
                raise kind(f"refused: {frame[:200]!r}")
            case ("closing", _, str() as reason) if self.dialled:  # As 0.1 refuses a preamble.
                raise AccessRefused(f"refused: {reason[:200]!r}; {_UPGRADE}")
            case bytes() if not self._nonces and len(frame) == _NONCE_BYTES:
                if not self._secrets:
                    raise AccessRefused("this node has no cluster secret, so it takes no peers")
                self._nonces = self._nonce + frame if self.dialled else frame + self._nonce
                self._say(self._greeting() if self.dialled else self._nonce)
            case (bytes() as hello, bytes() as proof) if self._nonces:
                self._secrets = [
                    secret
                    for secret in self._secrets
                    if hmac.compare_digest(proof, self._proof(secret, not self.dialled, hello))
                ]
                if not self._secrets:
                    raise AccessRefused(_SECRETS_DIFFER)
                # A later version may say more.
                self.hello = Hello(*msgpack.unpackb(hello)[: len(Hello._fields)])
                if not self.dialled:
                    self._say(self._greeting())
                self.opened = self._reader.trusted = True
                self._reader.frame_bytes_max = FRAME_BYTES_MAX
                self._lift_deadline()
                self._on_open(self)
            case _:
                raise ProtocolError("that is not a peer handshake")

    def _greeting(self) -> tuple[bytes, bytes]:
        self.own_hello = self._introduce()
        hello = msgpack.packb(self.own_hello)
        return hello, self._proof(self._secrets[0], bool(self.dialled), hello)

    def _proof(self, secret: bytes, by_dialler: bool, hello: bytes) -> bytes:
        return hmac.digest(secret, bytes([by_dialler]) + self._nonces + hello, "sha256")

    def _say(self, frame: object) -> None:
        """A frame of the handshake."""
        self._transport.writelines(encode_frame(frame))

    def send(self, message: Sequence[Any]) -> None:
        """All that is sent in one turn of the loop goes out in one write."""
        self._packer.add(message)
        if not self._write_is_due:
            self._write_is_due = True
            self._turn.write(self._flush)

    def _flush(self) -> None:
        self._write_is_due = False
        if (pieces := self._packer.take_write()) and not self._transport.is_closing():
            self._transport.writelines(pieces)
        if self._packer.kept and not self._is_ageing:
            self._is_ageing = True
            self._loop.call_later(_AGE_S, self._age)

    def _age(self) -> None:
        self._is_ageing = False
        self._packer.age()
        self._flush()

    def close(self, flush: bool = False) -> None:
        if self.closed.is_set():
            return
        if flush:
            self._flush()
            self._transport.close()
        else:
            self._transport.abort()
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self.handlers = {}
            self._inbox.clear()
            self._unpacker = Unpacker()
            self._lift_deadline()
            self.on_close()

    def _lift_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
