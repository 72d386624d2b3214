"""Many AMQP clients with little in flight each, driven from one thread.

Every message has its own correlation id, and a run fails unless each one that was sent is
confirmed and arrives, once for each queue that it is routed to.
"""

import functools
import itertools
import selectors
import struct
import time
from collections import Counter

from broker.protocol.properties import Properties, encode_properties
from tests.benchmarks.driver import (
    ACK_OR_NACK,
    BASIC_ACK,
    STALL_S,
    Stopwatch,
    command,
    framed,
)

ID_BYTES = 36
BODY = bytes(range(150)) * 2
EXCLUSIVE, NO_ACK = b"\x04", b"\x02"
_HEADERS = {f"header{number}": "v" * 3 * number for number in range(12)}
_FRAME = struct.Struct(">BHI").unpack_from
_DELIVER = struct.pack(">HH", 60, 60)
_ACK_HEAD, _ACK_TAIL = command(60, 80, bytes(9))[:11], b"\0\xce"


@functools.lru_cache(1024)
def _template(exchange, key, body, persistent):
    """The frames before and after the correlation id, which is the last property."""
    properties = Properties(
        content_type="application/json",
        headers=_HEADERS,
        delivery_mode=1 + persistent,
        correlation_id="?" * ID_BYTES,
    )
    header = framed(2, struct.pack(">HHQ", 60, 0, len(body)) + encode_properties(properties))
    publish = command(60, 40, b"\0\0", exchange, key, b"\0")
    return publish + header[: -ID_BYTES - 1], header[-1:] + framed(3, body)


def message(identity, key, exchange="", body=BODY, persistent=True):
    """A publish with a dozen headers, as a task queue's has."""
    return identity.join(_template(exchange, key, body, persistent))


def repeat(step, seconds):
    stopwatch, waits_s = Stopwatch(), []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline:
        step()
        waits_s.append(time.perf_counter() - began)
    return stopwatch.outcome(len(waits_s), waits_s)


class _Client:
    """Cuts what arrives into frames. A delivery's id and tag are kept until its body comes."""

    def __init__(self, crowd, wire):
        self._crowd, self.wire, self._send = crowd, wire, wire.socket.sendall
        self._tag = self._identity = b""

    def start(self):
        """Send the first messages, if this client is one that sends."""

    def on_readable(self):
        data, at = self.wire.read(), 0
        while at + 7 <= len(data):
            kind, _, size = _FRAME(data, at)
            start, end = at + 7, at + 7 + size
            if end >= len(data):
                break
            if kind == 3:
                self.on_body(data[start:end])
            elif kind == 2:
                self._identity = data[end - ID_BYTES : end]
            elif data.startswith(_DELIVER, start):
                tag_at = start + 5 + data[start + 4]
                self._tag = data[tag_at : tag_at + 8]
            elif kind == 1:
                self.on_method(data[start:end])
            at = end + 1
        self.wire.rest = data[at:]

    def on_method(self, payload):
        raise AssertionError(f"the broker sent {payload!r}")


class Sender(_Client):
    """Goes round its routes, each a (key, exchange), with `window` messages unconfirmed."""

    def __init__(self, crowd, wire, routes, window=1):
        super().__init__(crowd, wire)
        wire.ask(command(85, 10, b"\0"))
        self._routes, self._window = itertools.cycle(routes), window
        self._tags, self._since = itertools.count(1), {}

    def start(self):
        crowd, now, messages = self._crowd, time.perf_counter(), []
        while now < crowd.deadline and len(self._since) < self._window:
            self._since[next(self._tags)] = now
            messages.append(message(crowd.new_id(), *next(self._routes)))
        if messages:
            self._send(b"".join(messages))

    def on_method(self, payload):
        if int.from_bytes(payload[:4]) != BASIC_ACK:
            super().on_method(payload)
        _, tag, multiple = ACK_OR_NACK.unpack(payload)
        now = time.perf_counter()
        for each in [each for each in self._since if each <= tag] if multiple else [tag]:
            self._crowd.waits_s.append(now - self._since.pop(each))
        self.start()


class Worker(_Client):
    """Acks each message by itself."""

    def __init__(self, crowd, wire, queues, prefetch):
        super().__init__(crowd, wire)
        wire.ask(command(60, 10, struct.pack(">IHB", 0, prefetch, 0)))
        for queue in queues:
            wire.ask(command(60, 20, b"\0\0", queue, "", b"\0", {}))

    def on_body(self, body):
        self._crowd.arrived.append(self._identity)
        self._send(self._answer(body) + _ACK_HEAD + self._tag + _ACK_TAIL)

    def _answer(self, body):
        return b""


class Server(Worker):
    """Answers each request on the queue that its body names."""

    def _answer(self, body):
        return message(self._identity, body.decode(), body=b"done", persistent=False)


class Caller(_Client):
    """Sends a transient request, and waits for the reply on an exclusive queue."""

    def __init__(self, crowd, wire, queue, replies):
        super().__init__(crowd, wire)
        wire.ask(command(50, 10, b"\0\0", replies, EXCLUSIVE, {}))
        wire.ask(command(60, 20, b"\0\0", replies, "", NO_ACK, {}))
        self._queue, self._body = queue, replies.encode()

    def start(self):
        self._since = time.perf_counter()
        if self._since < self._crowd.deadline:
            self._asked = self._crowd.new_id()
            self._send(message(self._asked, self._queue, body=self._body, persistent=False))

    def on_body(self, body):
        assert self._identity == self._asked, "a reply came to another request"
        self._crowd.waits_s.append(time.perf_counter() - self._since)
        self.start()


class Crowd:
    """Clients take the nodes in turn, as behind a load balancer, starting with `first_node`."""

    def __init__(self, broker, first_node=0):
        self._broker, self._nodes = broker, itertools.count(first_node)
        self._clients = []
        self.sent, self.deadline = 0, 0.0
        self.waits_s, self.arrived = [], []  # For each confirm or reply, and each delivery.

    def connect(self):
        return self._broker.wire(next(self._nodes) % len(self._broker.amqp_ports))

    def add(self, role, *arguments):
        self._clients.append(role(self, self.connect(), *arguments))

    def new_id(self):
        self.sent += 1
        return b"%036d" % self.sent

    def confirm(self, wire, publish):
        began = time.perf_counter()
        assert int.from_bytes(wire.ask(publish)[:4]) == BASIC_ACK, "a publish was not confirmed"
        self.waits_s.append(time.perf_counter() - began)

    def run(self, seconds, copies=1):
        """The rate is of deliveries, until the last of them has come."""
        with selectors.DefaultSelector() as selector:
            for client in self._clients:
                client.wire.socket.settimeout(None)  # A timeout costs a poll for each call.
                selector.register(client.wire.socket, selectors.EVENT_READ, client.on_readable)
            stopwatch = Stopwatch()
            self.deadline = time.perf_counter() + seconds
            for client in self._clients:
                client.start()
            while len(self.waits_s) < self.sent or len(self.arrived) < self.sent * copies:
                ready = selector.select(STALL_S)
                assert ready, (
                    f"stalled: {self.sent} sent, {len(self.waits_s)} confirmed,"
                    f" {len(self.arrived)} deliveries"
                )
                for key, _ in ready:
                    key.data()
            outcome = stopwatch.outcome(len(self.arrived), self.waits_s)
        wanted = {b"%036d" % (number + 1): copies for number in range(self.sent)}
        assert Counter(self.arrived) == wanted, "a message was lost or repeated"
        return outcome

    def close(self):
        for client in self._clients:
            client.wire.close()
