"""Publishers and consumers on both protocols, which enter all that they see in a queue's ledger."""

import asyncio
import itertools
from contextlib import suppress

import aio_pika

from broker.client import PublishError, Unavailable, connect
from broker.protocol.message import Outcome
from tests.chaos.hosts import PASSWORD, USER

BATCH, BODY_BYTES, PAUSE_S = 10, 300, 0.1
AMQP_TROUBLE = (aio_pika.AMQPException, aio_pika.exceptions.ChannelInvalidStateError, OSError)


class Clients:
    def __init__(self, hosts, random):
        self._hosts, self._random = hosts, random
        self._publishers = itertools.count()
        self.stopping = False

    def native(self):
        addresses = ",".join(h.address for h in self._random.sample(self._hosts, len(self._hosts)))
        return connect(f"broker://{USER}:{PASSWORD}@{addresses}/", timeout=None)

    async def run(self, ledger):
        async with await self.native() as publisher, await self.native() as consumer:
            await asyncio.gather(
                self._publish(publisher.queue(ledger.name), ledger),
                self._keep_consuming(consumer.queue(ledger.name), ledger),
                self._over_amqp(self._publish_amqp, ledger),
                self._over_amqp(self._consume_amqp, ledger),
            )

    async def _publish(self, queue, ledger):
        publisher = next(self._publishers)
        while not self.stopping:
            lines, failed, unknown = (
                [ledger.new_line(publisher, BODY_BYTES) for _ in range(BATCH)],
                (),
                (),
            )
            try:
                await queue.publish_many([line.body for line in lines])
            except PublishError as error:
                failed, unknown = error.positions, error.unknown
            for position, line in enumerate(lines):
                if position not in unknown:
                    line.outcome = Outcome.REFUSED if position in failed else Outcome.CONFIRMED
            await asyncio.sleep(PAUSE_S)

    async def _keep_consuming(self, queue, ledger):
        while not self.stopping:
            with suppress(Unavailable):
                await self.consume(queue, ledger, count=500)
            await asyncio.sleep(self._random.uniform(0, 2))

    async def consume(self, queue, ledger, count=None):
        reader, acked = ledger.reader(), []
        async with queue.consume(prefetch=50, idle=2) as messages:
            async for message in messages:
                acked.append(line := reader.receive(message))
                line.settled = True
                await message.ack()
                if len(acked) == count:
                    break
        ledger.committed(acked)

    async def _over_amqp(self, role, ledger):
        """A new connection, to any node, for each short spell."""
        while not self.stopping:
            spell = asyncio.ensure_future(self._amqp_spell(role, ledger))
            await asyncio.wait([spell])
            if not spell.cancelled():  # aio-pika cancels what waits on a connection that it loses.
                spell.result()
            await asyncio.sleep(PAUSE_S)

    async def _amqp_spell(self, role, ledger):
        with suppress(*AMQP_TROUBLE):
            url = self._random.choice(self._hosts).amqp_url
            async with asyncio.timeout(20), await aio_pika.connect(url) as connection:
                await role(await connection.channel(), ledger)

    async def _publish_amqp(self, channel, ledger):
        publisher = next(self._publishers)
        for _ in range(100):
            line = ledger.new_line(publisher, BODY_BYTES)
            message = aio_pika.Message(line.body, delivery_mode=2)
            await channel.default_exchange.publish(message, ledger.name)
            line.outcome = Outcome.CONFIRMED
            await asyncio.sleep(PAUSE_S / 2)

    async def _consume_amqp(self, channel, ledger):
        await channel.set_qos(5)
        reader, arrived = ledger.reader(), asyncio.Queue()
        await (await channel.get_queue(ledger.name)).consume(arrived.put)
        for _ in range(100):
            message = await asyncio.wait_for(arrived.get(), 5)
            reader.receive(message).settled = True
            await message.ack()
