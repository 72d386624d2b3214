"""Publishers race a delete with `if_empty`, and nobody consumes.

The promise: a queue that has confirmed a message is not empty, so it stays, with the message.
"""

import asyncio

from pamqp.commands import Queue

from tests.simulator.cast import despite_faults
from tests.simulator.traffic import Traffic


class ConditionalDeletes:
    waits = False

    def __init__(self, cast):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._queues = []

    async def start(self):
        for _ in range(3):
            self._cast.play(self._race, rounds=4)

    async def _race(self):
        queue = Traffic(self._cluster, f"contested{len(self._queues)}")
        self._queues.append(queue)
        arguments = {"x-queue-type": self._random.choice(("classic", "mirrored", "quorum"))}
        async with self._cast.amqp() as amqp:
            await amqp.call(Queue.Declare(queue=queue.name, durable=True, arguments=arguments))
            rivals = self._delete(amqp, queue), self._publish(queue)
            await asyncio.gather(*map(despite_faults, rivals))

    async def _delete(self, amqp, queue):
        await self._cast.until_stirred(3)
        if not await amqp.is_granted(Queue.Delete(queue=queue.name, if_empty=True)):
            assert queue.ledger.lines, f"{queue.name} never had a message, and {amqp.closed}"

    async def _publish(self, queue):
        async with self._cast.amqp() as amqp:
            await self._cast.until_stirred(3)
            for _ in range(3):
                await asyncio.sleep(self._random.uniform(0, self._random.choice((0.05, 0.5, 2))))
                await queue.publish_amqp(amqp, 1)

    async def reckon(self):
        for queue in self._queues:
            if queue.confirmed:
                listed = [shown["name"] for shown in await self._cluster.call("queue.list")]
                assert queue.name in listed, f"{queue.name} was deleted with confirmed messages"
                await self._cluster.until_shown(queue.name, state="running")
                await queue.drain()
            await self._cluster.call("queue.delete", name=queue.name)
