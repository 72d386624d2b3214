"""The native protocol without the bundled client."""

import asyncio
import struct

import msgpack

from tests.simulator.cluster import PASSWORD, USER

PREAMBLE = b"MBROKR\x00\x01"
HELLO = {"user": USER, "password": PASSWORD, "client_id": bytes(16)}


def frame(*fields):
    packed = msgpack.packb(fields)
    return struct.pack(">I", len(packed)) + packed


class Raw(asyncio.Protocol):
    def __init__(self):
        self.frames = asyncio.Queue()
        self._data = b""

    @classmethod
    async def open(cls, data=b"", *, login=False):
        transport, raw = await asyncio.get_running_loop().create_connection(cls, "a", 7670)
        raw.transport = transport
        if login:
            transport.write(PREAMBLE + frame("hello", HELLO))
            kind, raw.welcome = await raw.next()
            assert kind == "welcome"
        transport.write(data)
        return raw

    def data_received(self, data):
        self._data += data
        while len(self._data) >= (end := 4 + int.from_bytes(self._data[:4])):
            self.frames.put_nowait(msgpack.unpackb(self._data[4:end]))
            self._data = self._data[end:]

    def connection_lost(self, error):
        self.frames.put_nowait(None)

    async def next(self):
        while (received := await self.frames.get()) and received[0] == "heartbeat":
            pass
        return received

    async def ask(self, *fields):
        self.transport.write(frame(*fields))
        return await self.next()

    async def last_words(self):
        while (received := await self.next())[0] != "closing":
            pass
        assert await self.next() is None
        return "{}: {}".format(*received[1:])
