"""Shortcuts for pika, and a bare client for what no library would send."""

import socket
import time

import pika

from broker.listeners.amqp import frames
from broker.listeners.amqp.methods import decode_method, encode_method
from broker.protocol.message import encode_route

TIMEOUT_S = 30
FRAME_MAX = 131072
QUORUM = {"x-queue-type": "quorum"}
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def pika_connection(port, host="127.0.0.1", **options):
    return pika.BlockingConnection(pika.ConnectionParameters(host, port, **options))


def pump_until(connection, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        connection.process_data_events(0.02)


class Inbox(list):
    """A pika consumer that collects (method, properties, body)."""

    def __init__(self, channel, queue, **options):
        self.connection = channel.connection
        self.tag = channel.basic_consume(queue, lambda _, *parts: self.append(parts), **options)

    def bodies(self, count):
        pump_until(self.connection, lambda: len(self) >= count)
        return [body for _, _, body in self]


def ready_count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def publish_frames(key, body=b"body", properties=b"\0\0", *, exchange="", channel=1, **flags):
    method = encode_method(channel, "basic.publish", route=encode_route(exchange, key), **flags)
    return method + frames.encode_content(channel, properties, body, FRAME_MAX)


class Wire:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.input.close()
        self.socket.close()

    def log_in(self):
        self.write(frames.PROTOCOL_HEADER)
        self.expect("connection.start")
        client = {"capabilities": {"consumer_cancel_notify": True}}
        self.send(
            0, "connection.start-ok", client=client, mechanism="PLAIN", response="\0guest\0guest"
        )
        return self.expect("connection.tune")

    def open(self, **tuning):
        self.send(0, "connection.tune-ok", **self.log_in() | tuning)
        self.call(0, "connection.open", vhost="/")
        self.call(1, "channel.open")

    def write(self, *pieces):
        self.socket.sendall(b"".join(pieces))

    def send(self, channel, name, /, **fields):
        self.write(encode_method(channel, name, **fields))

    def call(self, channel, name, /, **fields):
        self.send(channel, name, **fields)
        return self.expect(f"{name}-ok")

    def frame(self):
        kind, _, size = frames.FRAME_START.unpack(self.input.read(frames.FRAME_START.size))
        return kind, self.input.read(size + 1)[:-1]

    def method(self):
        kind, payload = self.frame()
        return self.method() if kind == frames.HEARTBEAT else decode_method(payload)

    def expect(self, name):
        method = self.method()
        assert method.name == name, method
        return method.fields

    def content(self):
        """The properties and the body that follow a method."""
        _, header = self.frame()
        _, size = frames.CONTENT_START.unpack_from(header)
        body = bytearray()
        while len(body) < size:
            body += self.frame()[1]
        return header[frames.CONTENT_START.size :], bytes(body)

    def read_to_end(self):
        return self.input.read()
