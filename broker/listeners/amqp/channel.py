"""One AMQP channel: it runs the client's methods strictly in order, and closes.

Most methods finish at once. While one has to wait for the cluster, those behind it queue up, and
count against the connection's limit on bytes in flight.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from broker.listeners.amqp.consuming import Consuming
from broker.listeners.amqp.content import Content
from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import CONTENT_START, OVERHEAD, TagSpan
from broker.listeners.amqp.methods import Method, encode_close, encode_method
from broker.listeners.amqp.publishing import Publishing
from broker.listeners.amqp.topology import Topology
from broker.listeners.amqp.transaction import Transaction
from broker.listeners.backend import Backend
from broker.protocol.message import Message
from broker.sessions.channel import Channel
from broker.sessions.inflow import ITEM_BYTES
from broker.sessions.quotas import channel_quotas
from broker.sessions.session import Session

if TYPE_CHECKING:
    from broker.listeners.amqp.connection import AmqpConnection

logger = logging.getLogger("broker.amqp")

# What a channel has in flight is counted in whole steps, so a few small messages cost no count.
_CHARGE_STEP_BYTES = 4096


class AmqpChannel:
    """One AMQP channel, which runs its methods in order."""

    def __init__(
        self, connection: "AmqpConnection", backend: Backend, session: Session, number: int
    ) -> None:
        self.connection = connection
        self.session = session
        self.number = number
        self.backend = backend
        self.socket = connection.socket
        self.frame_max = connection.frame_max
        self.open = True
        self.content: Content | None = None
        self.transaction: Transaction | None = None
        self.publishing = Publishing(self)
        self.consuming = Consuming(self)
        self.topology = Topology(self)
        self.core = Channel(backend.messaging, session, self.publishing)
        self.core.number = number
        self.core.properties_bytes_max = self.frame_max - OVERHEAD - CONTENT_START.size
        self._running: asyncio.Task[None] | None = None
        self._waiting = deque[tuple[Method, int]]()
        self._waiting_bytes = 0
        self._charged_bytes = 0
        self._nowait = False
        self._finishing = False
        self._client_closed = False
        self._is_counted = False  # Against its user's limit.
        self._handlers: dict[str, Callable[..., Awaitable[None] | None]] = {
            "access.request": lambda: self.reply("access.request-ok", ticket=1),
            "basic.ack": self.consuming.ack,
            "basic.cancel": self.consuming.cancel,
            "basic.cancel-ok": lambda tag: None,
            "basic.consume": self.consuming.consume,
            "basic.get": self.consuming.get,
            "basic.nack": self.consuming.nack,
            "basic.publish": self._publish,
            "basic.qos": self.consuming.qos,
            "basic.recover": self.consuming.recover,
            "basic.recover-async": self.consuming.recover_async,
            "basic.reject": self.consuming.nack,
            "channel.close": self._close,
            "channel.flow": self._flow,
            "channel.open": self._open,
            "confirm.select": self._select_confirms,
            "exchange.bind": self.topology.bind_exchange,
            "exchange.declare": self.topology.declare_exchange,
            "exchange.delete": self.topology.delete_exchange,
            "exchange.unbind": self.topology.unbind_exchange,
            "queue.bind": self.topology.bind_queue,
            "queue.declare": self.topology.declare_queue,
            "queue.delete": self.topology.delete_queue,
            "queue.purge": self.topology.purge_queue,
            "queue.unbind": self.topology.unbind_queue,
            "tx.commit": lambda: self._require_transaction().commit(),
            "tx.rollback": lambda: self._require_transaction().rollback(),
            "tx.select": self._select_transactions,
            # The broker's own steps, which keep their place among the client's.
            "alarm ends": self.socket.until_unblocked,
            "consumer cancelled": self.consuming.announce_cancel,
            "message refused": lambda error: self.fail(error, "basic.publish"),
        }
        self.update_flow()

    # Input

    def on_method(self, method: Method, size: int) -> None:
        name, fields = method
        if not self.open:
            # The broker has sent channel.close, and drops everything up to the answer.
            if name == "channel.close":
                self.socket.send(encode_method(self.number, "channel.close-ok"))
            elif name == "channel.close-ok":
                self.connection.forget(self)
        elif self.content:
            raise self.content.interrupted()
        elif name == "basic.publish":
            if fields["immediate"]:
                raise AmqpError(Reply.NOT_IMPLEMENTED, "immediate=true")
            self.connection.on_publish()  # So that an alarm spares the node the body.
            size_max = self.backend.config.message_bytes_max
            self.content = Content(self.socket, fields["route"], fields["mandatory"], size_max)
        elif name == "basic.ack":
            span = (fields["tag"], fields["tag"] + 1, fields["multiple"])
            self.on_acks([span], size)
        elif name == "channel.open":
            raise AmqpError(Reply.CHANNEL_ERROR, "second 'channel.open' seen")
        elif name in self._handlers:
            self._client_closed |= name == "channel.close"
            self.submit(method, size)
        else:
            raise AmqpError(Reply.COMMAND_INVALID, f"unexpected method '{name}'")

    def on_content(self, kind: int, payload: bytes) -> None:
        if not self.open:
            return
        content = self.content
        if content is None:
            raise AmqpError(Reply.UNEXPECTED_FRAME, "expected method frame, got content instead")
        try:
            message = content.add(kind, payload)
        except AmqpError as error:
            if error.closes_connection:
                raise
            self.submit(Method("message refused", {"error": error}), 0)
            return
        if content.complete:
            self.content = None
        if message:
            self.on_messages([message], content.mandatory, sum(map(len, message)))

    def on_messages(self, messages: list[Message], mandatory: bool, size: int) -> None:
        if not (self._running or self.transaction or self.backend.gate.blocked_reason):
            self.publishing.publish(messages, mandatory)
            return
        self.connection.on_publish()
        if self.socket.blocked and not self.backend.inflow.can_adopt:
            # The node would keep these if the client left, and has too many such. Here they go
            # with the channel.
            self.submit(Method("alarm ends", {}), 0)
        self.submit(Method("basic.publish", {"messages": messages, "mandatory": mandatory}), size)

    def on_acks(self, spans: list[TagSpan], size: int) -> None:
        if self._running:
            self.submit(Method("basic.ack", {"spans": spans}), size)
            return
        try:
            self.consuming.ack(spans)
        except Exception as error:
            self.fail(error, "basic.ack")

    def submit(self, method: Method, size: int) -> None:
        if self._running:
            self._waiting.append((method, size + ITEM_BYTES))
            self._waiting_bytes += size + ITEM_BYTES
            self.update_charge()
        elif rest := self._begin(method):
            self._running = self.backend.tasks.spawn(self._run(method, rest))

    def _begin(self, method: Method) -> Awaitable[None] | None:
        """Run a method as far as it goes without waiting."""
        name, fields = method
        self._nowait = fields.pop("nowait", False)
        try:
            return self._handlers[name](**fields)
        except Exception as error:
            self.fail(error, name)
            return None

    async def _run(self, method: Method, rest: Awaitable[None] | None) -> None:
        while rest:
            try:
                await rest
            except Exception as error:
                self.fail(error, method.name)
            rest = None
            while self._waiting and not rest:
                method, size = self._waiting.popleft()
                self._waiting_bytes -= size
                rest = self._begin(method)
            self.update_charge()
        self._running = None

    # Output and flow

    def send(self, frames: bytes) -> None:
        if self.open:
            self.socket.send(frames)

    def reply(self, name: str, /, **fields: Any) -> None:
        """Answer the running method, unless it asked for no answer."""
        if not self._nowait:
            self.send(encode_method(self.number, name, **fields))

    def update_charge(self) -> None:
        size = self._waiting_bytes + self.publishing.in_flight_bytes if self.open else 0
        size -= size % _CHARGE_STEP_BYTES
        if size != self._charged_bytes:
            change = size - self._charged_bytes
            self._charged_bytes = size
            self.socket.charge(change)

    def update_flow(self) -> None:
        if not self.open:
            return
        if self.socket.writable.is_set() and not self._finishing:
            self.core.resume_deliveries()
        else:
            self.core.pause_deliveries()

    async def flush(self, *, commits: bool = False) -> None:
        """Wait for earlier publishes and settles. Raises if one of them closed the channel, or with
        `commits`, if a settle's queue is down."""
        if self.open:
            await (self.core.flush() if commits else self.core.catch_up())
        if not self.open:
            raise AmqpError(Reply.CHANNEL_ERROR, "the channel is closed")

    # Closing

    def stop_deliveries(self) -> None:
        """A client that is closing ignores deliveries, and auto-acked ones would be lost."""
        self._finishing = True
        self.update_flow()

    async def finish(self) -> None:
        """Wait until everything that the client sent has taken effect."""
        if self._running:
            await asyncio.wait([self._running])
        if self.open:
            await self.core.finish()

    def fail(self, cause: Exception, method_name: str) -> None:
        error = AmqpError.of(cause)
        if not self.open:
            if error.__cause__:
                logger.error("%s: failure on a closed channel", self.socket, exc_info=cause)
        elif error.closes_connection:
            self.connection.fail(error, method_name)
        else:
            logger.info("%s: closing channel %d: %r", self.socket, self.number, str(error))
            self.send(encode_close(self.number, error, method_name))
            if self._client_closed:  # Its own close was waiting, and is still owed an answer.
                self.send(encode_method(self.number, "channel.close-ok"))
            self.release(counts=not error.is_outage)

    def release(self, *, counts: bool = True) -> None:
        """Drop what has not run, and hand back unacked deliveries. See `Channel.close`."""
        if not self.open:
            return
        self.open = False
        self._waiting.clear()
        if self.content:
            self.content.release()
            self.content = None
        if self.transaction:
            self.transaction.clear()
        self.core.close(counts=counts)
        if self._is_counted:
            self.backend.sessions.quotas.give_back(channel_quotas(self.session.user))
        self.backend.inflow.adopt(lambda: self.core.unresolved_bytes)
        self.update_charge()

    def _open(self) -> Awaitable[None] | None:
        if self.backend.sessions.quotas.limited(channel_quotas(self.session.user)):
            return self._open_within_limit()
        self._count_as_open()
        return None

    async def _open_within_limit(self) -> None:
        user = self.session.user
        async with self.backend.sessions.quotas.room_in(channel_quotas(user), user):
            if self.open:
                self._count_as_open()

    def _count_as_open(self) -> None:
        self.backend.sessions.quotas.take(channel_quotas(self.session.user))
        self._is_counted = True
        self.reply("channel.open-ok")

    async def _close(self, **_: Any) -> None:
        self.stop_deliveries()
        await self.core.finish()
        if self.open:
            self.release()
            self.socket.send(encode_method(self.number, "channel.close-ok"))
            self.connection.forget(self)

    # Modes

    def _publish(self, messages: list[Message], mandatory: bool) -> None:
        (self.transaction or self.publishing).publish(messages, mandatory)

    def _flow(self, active: bool) -> None:
        if not active:
            raise AmqpError(Reply.NOT_IMPLEMENTED, "active=false")
        self.reply("channel.flow-ok", active=True)

    def _select_confirms(self) -> None:
        if self.transaction:
            raise AmqpError(Reply.PRECONDITION_FAILED, "cannot switch from tx to confirm mode")
        self.publishing.start_confirming()
        self.reply("confirm.select-ok")

    def _select_transactions(self) -> None:
        if self.publishing.confirming:
            raise AmqpError(Reply.PRECONDITION_FAILED, "cannot switch from confirm to tx mode")
        self.transaction = self.transaction or Transaction(self)
        self.reply("tx.select-ok")

    def _require_transaction(self) -> Transaction:
        if not self.transaction:
            raise AmqpError(Reply.PRECONDITION_FAILED, "channel is not transactional")
        return self.transaction
