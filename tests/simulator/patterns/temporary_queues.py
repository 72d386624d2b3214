"""A consumer sits on messages in a queue that is to go when it does.

The promise: while its connection lasts and no node is gone, it is not cancelled, and the queue and
its messages stay. Neither a pause nor a partition of under a minute changes that. Once the
consumer has left, the queue goes.
"""

from pamqp.commands import Basic, Queue

from tests.simulator.cast import despite_faults
from tests.simulator.traffic import Traffic

KINDS = {
    "exclusive": {"exclusive": True},
    "auto-delete": {"auto_delete": True},
    "durable auto-delete": {"auto_delete": True, "durable": True},
    "mirrored auto-delete": {
        "auto_delete": True,
        "durable": True,
        "arguments": {"x-queue-type": "mirrored"},
    },
    "expiring": {"durable": True, "arguments": {"x-expires": 1000}},
    "expiring quorum": {
        "durable": True,
        "arguments": {"x-expires": 1000, "x-queue-type": "quorum"},
    },
}


class TemporaryQueues:
    waits = False

    def __init__(self, cast, attendance):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._attendance = attendance
        self._names = []
        self._consumed = set()

    async def start(self):
        for _ in range(2):
            self._cast.play(self._use_one, rounds=4)

    async def _use_one(self):
        cluster, kind = self._cluster, self._random.choice(list(KINDS))
        queue = Traffic(cluster, f"{kind}{len(self._names)}")
        self._names.append(queue.name)
        began_at, declaration = cluster.loop.now, Queue.Declare(queue=queue.name, **KINDS[kind])
        async with self._cast.amqp() as amqp:
            if kind == "exclusive":
                await amqp.call(declaration)
            else:
                async with self._cast.amqp() as other:
                    await other.call(declaration)
            reader = queue.ledger.reader()
            await amqp.call(Basic.Qos(prefetch_count=1))
            await amqp.call(Basic.Consume(queue=queue.name))
            cluster.note(f"{queue.name} has its consumer")

            def is_promised():
                return not amqp.closed and self._attendance.have_stayed(cluster.names, began_at)

            answers = await queue.publish_amqp(amqp, 3)
            assert "returned" not in answers or not is_promised(), f"{queue.name} has gone"
            if "ack" in answers:  # So the record of its consumer, which came first, has committed.
                self._consumed.add(queue.name)
            for _ in range(self._random.choice((1, 3, 10))):
                await self._cast.until_stirred(10)
                if kind != "exclusive" and self._random.random() < 0.3:
                    await despite_faults(self._delete_if_unused(queue))
            await self._take_all(amqp, queue, reader, is_promised)
            if self._random.random() < 0.5:
                await amqp.close()

    async def _delete_if_unused(self, queue):
        """If it is not refused, the consumer finds out."""
        async with self._cast.amqp() as amqp:
            await amqp.is_granted(Queue.Delete(queue=queue.name, if_unused=True))

    async def _take_all(self, amqp, queue, reader, is_promised):
        """One more message follows them, to show that the consumer is still served."""
        answers = await queue.publish_amqp(amqp, 1)
        while is_promised():
            assert not amqp.cancelled, f"the consumer of {queue.name} was cancelled"
            assert "returned" not in answers, f"{queue.name} has gone"
            if not any(line.confirmed_at for line in queue.ledger.owed()):
                return
            if delivery := await amqp.receive(idle_s=1):
                reader.receive(delivery).settled = True
                amqp.ack(delivery)

    async def reckon(self):
        async def have_all_gone():
            listed = [shown["name"] for shown in await self._cluster.call("queue.list")]
            remaining = [name for name in listed if name in self._names]
            for name in remaining:
                # An auto-delete queue that never had a consumer is meant to stay.
                if "auto-delete" in name and name not in self._consumed:
                    await self._cluster.call("queue.delete", name=name)
            return not remaining

        await self._cluster.until(have_all_gone, "the temporary queues to go", within_s=90)
