"""The AMQP clients of a planned queue. Each round is a new connection, as after a failure."""

import asyncio
from functools import partial

from pamqp.commands import Basic, Queue

from broker.config import Config
from tests.simulator.amqp import AmqpClosed, Delivery


class AmqpRoles:
    def __init__(self, cast, queue):
        self._cast, self._queue = cast, queue
        self._cluster, self._random = cast.cluster, cast.random

    def start(self):
        random, plan = self._random, self._queue.plan
        if plan.speaks_amqp:
            self._cast.play(self._publish)
            for role in random.choices((self._consume, self._get), (3, 1), k=random.randint(0, 2)):
                self._cast.play(role)
        if plan.purges:
            self._cast.play(self._purge, rounds=random.choice((2, 10)))

    async def _publish(self):
        random, queue = self._random, self._queue
        async with self._cast.amqp() as amqp:
            for _ in range(random.choice((1, 3, 6))):
                count, size = random.choice((1, 3, 20)), random.choice((0, 0, 100, 1000))
                answers = await queue.publish_amqp(amqp, count, size=size)
                assert "returned" not in answers, f"{queue.name} exists, and had no route"
                await self._cast.until_stirred(random.uniform(0, 1))
            await amqp.close()

    async def _consume(self):
        random, reader, acked = self._random, self._queue.ledger.reader(), []
        async with self._cast.amqp() as amqp:
            await amqp.call(Basic.Qos(prefetch_count=random.choice((1, 5, 50))))
            await amqp.call(Basic.Consume(queue=self._queue.name))
            for _ in range(random.choice((1, 10, 200))):
                if self._cast.stopping or not (delivery := await amqp.receive(idle_s=1)):
                    break
                line = reader.receive(delivery)
                if random.random() < 0.1:
                    await asyncio.sleep(random.uniform(0, 0.2))
                self._settle(amqp, delivery, line, acked)
            if random.random() < 0.8:
                await self._close(amqp, acked)

    async def _get(self):
        reader, acked = self._queue.ledger.reader(), []
        async with self._cast.amqp() as amqp:
            delivery = await amqp.call(Basic.Get(queue=self._queue.name))
            if isinstance(delivery, Delivery):
                self._settle(amqp, delivery, reader.receive(delivery), acked)
            await self._close(amqp, acked)

    def _settle(self, amqp, delivery, line, acked):
        draw = self._random.random()
        if draw < 0.15:
            self._queue.ledger.on_requeue(line, delivery, None)
            amqp.nack(delivery, requeue=True)
        elif draw < 0.4 and self._queue.plan.mortal:
            line.rejected = True
            amqp.nack(delivery, requeue=False)
        else:
            line.settled = True
            acked.append(line)
            amqp.ack(delivery)

    async def _close(self, amqp, acked):
        """A clean close means that the acks have committed, unless it gave up on the leader."""
        began_at = self._cluster.loop.now
        await amqp.close()
        if self._cluster.loop.now - began_at < Config.operation_timeout_s:
            self._queue.ledger.committed(acked)

    async def _purge(self):
        """By AMQP, whose client never repeats or abandons a request."""
        cluster, via = self._cluster, self._random.choice(self._cluster.names)
        async with self._cast.amqp(via) as amqp:
            await self._cast.until_stirred(2)
            host, purge = cluster[via].host, self._queue.ledger.purges.begin()
            try:
                purge.answered((await amqp.call(Queue.Purge(queue=self._queue.name))).message_count)
            except AmqpClosed:
                # A node that is paused has yet to read the request.
                await cluster.until(partial(_is_not_paused, host), within_s=120)
                purge.unanswered(Config.operation_timeout_s)
                raise


def _is_not_paused(host):
    return host.running or not host.alive
