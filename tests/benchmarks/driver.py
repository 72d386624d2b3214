"""An AMQP load generator that costs about a microsecond a message, so that it measures the broker.

It drives any number of publishers and consumers from one thread, and fails unless every message
arrives once and in order.
"""

import selectors
import socket
import struct
import threading
import time
from dataclasses import dataclass, field

from broker.protocol.tables import encode_table

FRAME_BYTES = 128 << 10
STALL_S = 60
HEARTBEAT = b"\x08\0\0\0\0\0\0\xce"  # Sent unasked to a client that is held back.
ACK_OR_NACK = struct.Struct(">IQB")
SEQUENCE = struct.Struct(">Q")
PERSISTENT, STAMP = struct.pack(">HB", 1 << 12, 2), b"<number>"
BASIC_ACK, CLOSES = 60 << 16 | 80, (10 << 16 | 50, 20 << 16 | 40)


def framed(kind, content, channel=1):
    return struct.pack(">BHI", kind, channel, len(content)) + content + b"\xce"


def command(class_id, method_id, *fields):
    """A method frame. Text becomes a short string and a dict a table; bytes go as they are."""
    content = struct.pack(">HH", class_id, method_id)
    for value in fields:
        if isinstance(value, str):
            value = bytes([len(value)]) + value.encode()
        elif isinstance(value, dict):
            value = len(table := encode_table(value)).to_bytes(4) + table
        content += value
    return framed(1, content, channel=int(class_id != 10))


class _Scratch(threading.local):
    """Where reads land. Allocating this much for each read would cost more than the read."""

    def __init__(self):
        self.buffer = memoryview(bytearray(1 << 20))


_scratch = _Scratch()


class Wire:
    """A logged-in connection with one channel."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=STALL_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rest = b""
        credentials = b"\0guest\0guest"
        self.ask(b"AMQP\x00\x00\x09\x01")
        self.ask(command(10, 11, {}, "PLAIN", len(credentials).to_bytes(4) + credentials, "en_US"))
        tune = command(10, 31, struct.pack(">HIH", 1, FRAME_BYTES, 0))
        self.ask(tune + command(10, 40, "/", "", b"\0"))
        self.ask(command(20, 10, ""))

    def _exactly(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("the broker closed the connection")
            data += more
        return data

    def ask(self, request):
        self.socket.sendall(request)
        reply = HEARTBEAT[7:]
        while reply == HEARTBEAT[7:]:
            reply = self._exactly(int.from_bytes(self._exactly(7)[3:]) + 1)
        if int.from_bytes(reply[:4]) in CLOSES:
            raise ConnectionError(reply[7:-5].decode())
        return reply

    def read(self):
        buffer = _scratch.buffer
        if not (size := self.socket.recv_into(buffer)):
            raise ConnectionError("the broker closed the connection")
        return self.rest + buffer[:size]

    def depth(self, queue):
        return int.from_bytes(self.ask(command(50, 10, b"\0\0", queue, b"\x01", {}))[-9:-5])

    def delete(self, queue):
        self.ask(command(50, 40, b"\0\0", queue, b"\0"))

    def close(self):
        self.socket.close()


class Publisher(Wire):
    """`properties` are a message's, encoded. A list of them is gone through round and round,
    and STAMP in them stands for the message's number."""

    def __init__(self, port, queue, size, window, properties=PERSISTENT, exchange=""):
        super().__init__(port)
        self.ask(command(85, 10, b"\0"))
        self.socket.setblocking(False)
        body, method = framed(3, bytes(size)), command(60, 40, b"\0\0", exchange, queue, b"\0")
        self._is_uniform = properties is PERSISTENT
        self._heads = [
            method + framed(2, struct.pack(">HHQ", 60, 0, size) + each) + body[:7]
            for each in ([properties] if self._is_uniform else properties)
        ]
        self._tail = body[7 + SEQUENCE.size :]
        self.window, self.unsent = window, memoryview(b"")
        self.sent = self.confirmed = 0
        self._ahead = set()
        self.waits_s, self._since = [], time.perf_counter()

    def write(self, limit):
        """Fill the window, up to `limit` messages in all. Returns whether the socket is full."""
        if not self.unsent:
            stop = min(self.confirmed + self.window, limit)
            if stop <= self.sent:
                return False
            self.unsent = memoryview(self._encode(range(self.sent, stop)))
            self.sent = stop
            if self.window == 1:
                self._since = time.perf_counter()
        try:
            self.unsent = self.unsent[self.socket.send(self.unsent) :]
        except BlockingIOError:
            return True
        return bool(self.unsent)

    def _encode(self, numbers):
        heads, tail = self._heads, self._tail
        if self._is_uniform:
            return heads[0] + (tail + heads[0]).join(map(SEQUENCE.pack, numbers)) + tail
        parts = []
        for number in numbers:
            packed = SEQUENCE.pack(number)
            parts += (heads[number % len(heads)].replace(STAMP, packed), packed, tail)
        return b"".join(parts)

    def on_readable(self):
        data = self.read()
        while data.startswith(HEARTBEAT) or b"\xce" + HEARTBEAT in data:
            data = data.removeprefix(HEARTBEAT).replace(b"\xce" + HEARTBEAT, b"\xce")
        whole = len(data) - len(data) % 21
        self.rest = data[whole:]
        for at in range(7, whole, 21):
            method, tag, multiple = ACK_OR_NACK.unpack_from(data, at)
            if method != BASIC_ACK:
                raise AssertionError(f"a publish was not confirmed: {data[at : at + 200]!r}")
            if multiple:
                self.confirmed = max(self.confirmed, tag)
            else:
                self._ahead.add(tag)
            while self.confirmed + 1 in self._ahead:
                self.confirmed += 1
                self._ahead.discard(self.confirmed)
        now = time.perf_counter()
        self.waits_s.append(now - self._since)
        self._since = now


class Consumer(Wire):
    """Message n must follow message n - `lanes`."""

    def __init__(self, port, queue, prefetch, lanes=1):
        super().__init__(port)
        self._expected = list(range(lanes))
        self.ask(command(60, 10, struct.pack(">IHB", 0, prefetch, 0)))
        self.ask(command(60, 20, b"\0\0", queue, "bench", b"\0", {}))
        self.received = 0

    def on_readable(self):
        data, at, count = self.read(), 0, self.received
        end, header, sequence = len(data), struct.Struct(">BHI").unpack_from, SEQUENCE.unpack_from
        expected, lanes = self._expected, len(self._expected)
        while at + 7 <= end:
            kind, _, size = header(data, at)
            if at + size + 8 > end:
                break
            if kind == 3:
                (number,) = sequence(data, at + 7)
                if expected[number % lanes] != number:
                    raise AssertionError(f"message {number} did not come in its turn")
                expected[number % lanes] += lanes
                count += 1
            at += size + 8
        self.rest = data[at:]
        if count > self.received:
            self.received = count
            self.socket.sendall(command(60, 80, SEQUENCE.pack(count), b"\x01"))


class Retrier(Wire):
    """Requeues each message the first time, and acks it the second."""

    def __init__(self, port, queue, prefetch):
        super().__init__(port)
        self.ask(command(60, 10, struct.pack(">IHB", 0, prefetch, 0)))
        self.ask(command(60, 20, b"\0\0", queue, "bench", b"\0", {}))
        self.received = 0

    def on_readable(self):
        data, at, last_tags = self.read(), 0, []
        while at + 7 <= len(data) and at + (
            size := int.from_bytes(data[at + 3 : at + 7])
        ) + 8 <= len(data):
            if data[at] == 1:
                tag, again = data[at + 17 : at + 25], data[at + 25]
                self.received += again
                if last_tags and last_tags[-1][1] == again:
                    last_tags.pop()
                last_tags.append((tag, again))
            at += size + 8
        self.rest = data[at:]
        for tag, again in last_tags:
            self.socket.sendall(
                command(60, 80, tag, b"\1") if again else command(60, 120, tag, b"\3")
            )


@dataclass
class Outcome:
    per_second: float
    # Between one confirm and the next; with a window of 1, from each publish to its confirm.
    waits_s: list = field(repr=False)
    cpu_percent: float  # The load generator's, of one core.


class Stopwatch:
    def __init__(self):
        self._began, self._cpu_s = time.perf_counter(), time.thread_time()

    def outcome(self, count, waits_s):
        seconds = time.perf_counter() - self._began
        return Outcome(count / seconds, waits_s, (time.thread_time() - self._cpu_s) / seconds * 100)


def drive(publishers, consumers, *, seconds=None, count=None, midway=None):
    """Publish for that long, or that many each, and wait for all to be confirmed and consumed.

    `midway` is called once, a second into the run.
    """
    selector, limit, blocked = selectors.DefaultSelector(), count or 1 << 62, set()
    for wire in *publishers, *consumers:
        selector.register(wire.socket, selectors.EVENT_READ, wire)

    def write(publisher):
        if publisher.write(limit) != (publisher in blocked):
            blocked.symmetric_difference_update({publisher})
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * (publisher in blocked)
            selector.modify(publisher.socket, events, publisher)

    def is_finished():
        sent = sum(publisher.sent for publisher in publishers)
        confirmed = sum(publisher.confirmed for publisher in publishers)
        received = sum(consumer.received for consumer in consumers) if consumers else sent
        return sent == confirmed == received and (limit == 0 or sent == limit * len(publishers))

    began, stopwatch = time.perf_counter(), Stopwatch()
    for publisher in publishers:
        write(publisher)
    while not ((limit == 0 or count) and is_finished()):
        ready = selector.select(STALL_S)
        assert ready, "the broker stopped answering"
        for key, events in ready:
            if events & selectors.EVENT_READ:
                key.data.on_readable()
            if type(key.data) is Publisher:
                write(key.data)
        elapsed = time.perf_counter() - began
        if midway and elapsed > 1:
            midway, _ = None, midway()
        if seconds and elapsed > seconds:
            limit = 0
    outcome = stopwatch.outcome(sum(each.sent for each in publishers), publishers[0].waits_s[1:])
    selector.close()
    for wire in *publishers, *consumers:
        wire.close()
    return outcome
