"""Queues that are used now and then, and are dormant in between.

The promise: they lose and double nothing, are listed with true counts while they sleep, and in
the end sleep with every replica up to date.
"""

from unittest.mock import patch

from broker.hosting.led_queue import LedQueue
from tests.simulator.cast import despite_faults


def _free_to_sleep(name):
    """A classic queue that a restart found awake stays so for ten minutes, to watch for resends.
    This one will get none, but other queues may."""
    doubts = LedQueue.may_have_forgotten
    return patch.object(
        LedQueue, "may_have_forgotten", lambda led: led.definition.name != name and doubts(led)
    )


class IdleQueues:
    waits = False

    def __init__(self, cast, loses_disks):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._types = ("quorum",) if loses_disks else ("quorum", "quorum", "classic")
        self._queues = []

    async def start(self):
        for number in range(self._random.choice((1, 3))):
            via, kind = self._random.choice(self._cluster.names), self._random.choice(self._types)
            queue = await self._cluster.declare(f"idle{number}", via=via, type=kind)
            self._queues.append(queue)
            await self._cast.play_with_client(lambda client, it=queue: self._use(it, client))

    async def _use(self, queue, client):
        random = self._random
        if random.random() < 0.6:
            await queue.publish(random.choice((1, 5)), client=client, size=random.choice((0, 900)))
        else:
            await despite_faults(queue.consume(client=client, idle=0.1))
        await self._cast.until_stirred(random.uniform(0, 4))

    async def reckon(self):
        cluster = self._cluster
        for queue in self._queues:
            if cluster[cluster.names[0]].settings["dormant_after_s"] < 10:
                with _free_to_sleep(queue.name):
                    shown = await cluster.settled(queue.name, dormant=True)
                peeked = await (await queue.client()).queue(queue.name).peek(10_000)
                assert len(peeked) == shown["messages"], f"{queue.name} slept with a wrong count"
            await queue.empty()
            queue.ledger.check()
