"""A node runs low on memory or disk.

The promise: it takes no publish while the cause lasts. That it takes them again afterwards is left
to the reckoning, which publishes through every node.
"""

import asyncio
from contextlib import contextmanager

from pamqp.commands import Basic

NOTICE_S = 1
ROOM_BYTES = 20_000_000  # Under the alarm's limit, and more than a run writes.


class AlarmFaults:
    def __init__(self, cast, warden, queues):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.cluster.random
        self._warden, self._queues = warden, queues
        self._alarmed = set()

    async def raise_one(self):
        name = self._warden.victim()
        if not name or name in self._alarmed:
            return
        self._alarmed.add(name)
        with self._random.choice((self._low_memory, self._low_disk))(name) as lasts:
            self._cast.play_once(self._publish_into(name, lasts))
            await asyncio.sleep(self._random.choice((0, 3 * NOTICE_S)))
            await self._warden.a_while()
        self._cluster.note(f"end the cause of the alarm on {name}")
        self._alarmed.remove(name)

    @contextmanager
    def _low_memory(self, name):
        self._cluster.note(f"use up the memory of {name}")
        used, amount = self._cluster.world.resident_bytes, (1 << 51) + self._random.getrandbits(32)
        used[name] = amount
        yield lambda: used.get(name) == amount
        del used[name]

    @contextmanager
    def _low_disk(self, name):
        self._cluster.note(f"use up most of the disk of {name}")
        disk = self._cluster[name].disk
        disk.capacity = capacity = disk.used_bytes() + ROOM_BYTES + self._random.getrandbits(20)
        yield lambda: disk.capacity == capacity
        disk.capacity = 1 << 40

    async def _publish_into(self, name, lasts):
        async with self._cast.amqp(name) as amqp:
            await asyncio.sleep(NOTICE_S)
            await amqp.call(Basic.Qos())  # A node that was paused meanwhile is running again.
            await asyncio.sleep(NOTICE_S)
            if lasts():
                (answer,) = await self._random.choice(self._queues).publish_amqp(amqp, 1)
                assert answer != "ack" or not lasts(), f"{name} confirms in spite of its alarm"
