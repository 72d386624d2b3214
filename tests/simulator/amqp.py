"""An AMQP 0-9-1 client on the simulated network: one connection, with one channel that confirms.

    amqp = await cluster.amqp("b")
    await amqp.call(Queue.Declare(queue="orders", durable=True))
    assert await amqp.publish(b"first", routing_key="orders") == "ack"
    await amqp.call(Basic.Consume(queue="orders"))
    amqp.ack(await amqp.receive())
    await amqp.close()

Its codec is pamqp, so it shares no mistake with the broker. Like a stock client, it does not
reconnect or send anything twice.
"""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Confirm, Connection
from pamqp.header import ContentHeader, ProtocolHeader
from pamqp.heartbeat import Heartbeat

AMQP_PORT = 5672
FRAME_BYTES_MAX = 131072
PRECONDITION_FAILED = 406
_FRAME_START_BYTES = 7
_FRAME_OVERHEAD_BYTES = 8
_CAPABILITIES = "authentication_failure_close", "connection.blocked", "consumer_cancel_notify"


class AmqpClosed(Exception):
    """The channel or the connection is gone. `code` is the broker's reply code, or 0 for none."""

    def __init__(self, code, text):
        super().__init__(f"{code} {text}")
        self.code = code
        self.text = text


@dataclass
class Delivery:
    tag: int
    redelivered: bool
    properties: Basic.Properties
    body: bytes

    @property
    def headers(self):
        return self.properties.headers or {}


class AmqpClient(asyncio.Protocol):
    def __init__(self, frame_max):
        self.closed = None  # An AmqpClosed, once the channel cannot be used.
        self.blocked = None  # The broker's reason, while it holds publishes.
        self.cancelled = []  # The tags of the consumers that the broker has cancelled.
        self._frame_max = frame_max
        self._loop = asyncio.get_running_loop()
        self._transport = None
        self._input = bytearray()
        self._replies = deque()
        self._deliveries = deque()
        self._changed = asyncio.Event()
        self._content = None  # The method, header and body so far of an unfinished message.
        self._published = 0
        self._unconfirmed = {}  # By tag: (body, future).
        self._returned = set()

    @classmethod
    async def connect(
        cls, host, user, password, *, vhost="/", heartbeat_s=60, frame_max=FRAME_BYTES_MAX
    ):
        client = cls(frame_max)
        try:
            await client._loop.create_connection(lambda: client, host, AMQP_PORT)
            await client._open(user, password, vhost, heartbeat_s)
        except OSError as error:
            raise AmqpClosed(0, str(error)) from None
        except BaseException:
            client.abort()
            raise
        return client

    async def _open(self, user, password, vhost, heartbeat_s):
        properties = {"capabilities": dict.fromkeys(_CAPABILITIES, True)}
        await self.call(ProtocolHeader(), 0)
        await self.call(Connection.StartOk(properties, response=f"\0{user}\0{password}"), 0)
        self.send(Connection.TuneOk(1, self._frame_max, heartbeat_s), 0)
        await self.call(Connection.Open(vhost), 0)
        await self.call(Channel.Open())
        await self.call(Confirm.Select())
        if heartbeat_s:
            self._beat(heartbeat_s / 2)

    def _beat(self, interval_s):
        if not self._transport.is_closing():
            self.send(Heartbeat(), 0)
            self._loop.call_later(interval_s, self._beat, interval_s)

    # What a story calls.

    @property
    def name(self):
        """Unlike that of any other connection."""
        return f"amqp{self._transport.get_extra_info('sockname')[1]}"

    def send(self, method, channel=1):
        self._transport.write(frame.marshal(method, channel))

    async def call(self, method, channel=1):
        """Send a method and return its reply, which for a get may be a Delivery. One at a time."""
        self.raise_if_closed()
        self.send(method, channel)
        await self._until(lambda: self._replies)
        return self._replies.popleft()

    async def is_granted(self, method):
        """Call a method that has a precondition. A refusal closes the channel."""
        try:
            await self.call(method)
        except AmqpClosed as error:
            if error.code != PRECONDITION_FAILED:
                raise
            return False
        return True

    def publish(self, body, *, exchange="", routing_key="", mandatory=False, **properties):
        """A future of "ack", "nack", "returned", or "lost" if the channel went first.

        The message is persistent unless `delivery_mode` says otherwise.
        """
        self.raise_if_closed()
        method = Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=mandatory)
        header = ContentHeader(0, len(body), Basic.Properties(**{"delivery_mode": 2} | properties))
        step = self._frame_max - _FRAME_OVERHEAD_BYTES
        pieces = [ContentBody(body[at : at + step]) for at in range(0, len(body), step)]
        self._transport.writelines([frame.marshal(it, 1) for it in (method, header, *pieces)])
        self._published += 1
        self._unconfirmed[self._published] = body, (answer := self._loop.create_future())
        return answer

    async def receive(self, idle_s=None):
        """The next delivery, or None if none comes in time or the broker has cancelled."""
        with suppress(TimeoutError):
            async with asyncio.timeout(idle_s):
                await self._until(lambda: self._deliveries or self.cancelled)
        return self._deliveries.popleft() if self._deliveries else None

    def ack(self, delivery):
        self.send(Basic.Ack(delivery.tag))

    def nack(self, delivery, *, requeue):
        self.send(Basic.Nack(delivery.tag, requeue=requeue))

    async def close(self):
        """Close the channel and the connection cleanly, or raise AmqpClosed."""
        try:
            await self.call(Channel.Close(200, "", 0, 0))
            await self.call(Connection.Close(200, "", 0, 0), 0)
        finally:
            self.abort()

    def abort(self):
        """Hang up without a word, as a process that is killed does."""
        self._end(0, "the client hung up")
        if self._transport:
            self._transport.abort()

    def raise_if_closed(self):
        if self.closed:
            raise AmqpClosed(self.closed.code, self.closed.text)

    async def _until(self, condition):
        while not condition():
            self.raise_if_closed()
            self._changed.clear()
            await self._changed.wait()

    # What the broker sends.

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        self._end(0, "the connection was lost")

    def _end(self, code, text):
        self.closed = self.closed or AmqpClosed(code, text)
        for tag in list(self._unconfirmed):
            self._answer(tag, "lost")
        self._changed.set()

    def data_received(self, data):
        self._input += data
        while len(self._input) >= _FRAME_START_BYTES:
            size = int.from_bytes(self._input[3:_FRAME_START_BYTES]) + _FRAME_OVERHEAD_BYTES
            assert size <= self._frame_max, f"a frame of {size} bytes is over frame_max"
            if len(self._input) < size:
                break
            _, _, received = frame.unmarshal(bytes(self._input[:size]))
            del self._input[:size]
            self._on_frame(received)
        self._changed.set()

    def _on_frame(self, received):
        match received:
            case Heartbeat():
                pass
            case Basic.Deliver() | Basic.GetOk() | Basic.Return():
                assert self._content is None, "a message interrupts another"
                self._content = [received]
            case ContentHeader() | ContentBody():
                self._on_content(received)
            case Basic.Ack() | Basic.Nack():
                self._on_confirm(received)
            case Basic.Cancel():
                self.cancelled.append(received.consumer_tag)
            case Connection.Blocked():
                self.blocked = received.reason
            case Connection.Unblocked():
                self.blocked = None
            case Channel.Close():
                self.send(Channel.CloseOk())
                self._end(received.reply_code, received.reply_text)
            case Connection.Close():
                self.send(Connection.CloseOk(), 0)
                self._end(received.reply_code, received.reply_text)
            case _ if not self.closed:
                self._replies.append(received)

    def _on_content(self, received):
        self._content.append(received)
        method, header, *pieces = self._content
        body = b"".join(piece.value for piece in pieces)
        if len(body) < header.body_size:
            return
        self._content = None
        if isinstance(method, Basic.Return):
            self._returned.add(body)
            return
        delivery = Delivery(method.delivery_tag, method.redelivered, header.properties, body)
        (self._replies if isinstance(method, Basic.GetOk) else self._deliveries).append(delivery)

    def _on_confirm(self, confirm):
        if self.closed:
            return
        last = confirm.delivery_tag
        assert last in self._unconfirmed, f"the broker answers tag {last}, which is not open"
        for tag in [it for it in self._unconfirmed if it <= last] if confirm.multiple else [last]:
            if isinstance(confirm, Basic.Nack):
                self._answer(tag, "nack")
            else:
                body, _ = self._unconfirmed[tag]
                self._answer(tag, "returned" if body in self._returned else "ack")

    def _answer(self, tag, answer):
        body, future = self._unconfirmed.pop(tag)
        self._returned.discard(body)
        if not future.done():
            future.set_result(answer)
