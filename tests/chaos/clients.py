"""Publishers and consumers on both protocols, which enter all that they see in a queue's book."""

import asyncio
import itertools
import time
from contextlib import suppress
from functools import partial

import aio_pika

from broker.client import PublishError, Unavailable, connect
from broker.protocol.message import Outcome
from tests.chaos.books import Expiring
from tests.chaos.hosts import PASSWORD, USER

BATCH, BODY_BYTES, PAUSE_S = 10, 300, 0.1
RECOVERY_S = 90
AMQP_TROUBLE = (aio_pika.AMQPException, aio_pika.exceptions.ChannelInvalidStateError, OSError)


class Clients:
    def __init__(self, hosts, random):
        self._hosts, self._random = hosts, random
        self._publishers = itertools.count()
        self.stopping = False

    def native(self):
        addresses = ",".join(h.address for h in self._random.sample(self._hosts, len(self._hosts)))
        return connect(f"broker://{USER}:{PASSWORD}@{addresses}/", timeout=None)

    def new_publisher(self):
        return next(self._publishers)

    async def keep_publishing(self, book, slower=1):
        over_amqp = partial(self._publish_amqp, pause_s=slower * PAUSE_S / 2)
        await asyncio.gather(
            self._publish_natively(book, slower * PAUSE_S), self._over_amqp(over_amqp, book)
        )

    async def keep_consuming(self, book):
        await asyncio.gather(
            self._consume_natively(book), self._over_amqp(self._consume_amqp, book)
        )

    async def _publish_natively(self, book, pause_s):
        publisher = self.new_publisher()
        async with await self.native() as client:
            while not self.stopping:
                await self.publish(client, book, publisher, BATCH)
                await asyncio.sleep(pause_s)

    async def publish(self, client, book, publisher, count):
        lines, failed, unknown = (
            [book.new_line(publisher, BODY_BYTES) for _ in range(count)],
            (),
            (),
        )
        target = client.exchange(book.exchange) if book.exchange else client.queue(book.name)
        try:
            await target.publish_many([line.body for line in lines])
        except PublishError as error:
            failed, unknown = error.positions, error.unknown
        for position, line in enumerate(lines):
            if position not in unknown:
                book.resolve(line, Outcome.REFUSED if position in failed else Outcome.CONFIRMED)

    async def _consume_natively(self, book):
        async with await self.native() as client:
            while not self.stopping:
                with suppress(Unavailable):
                    await self.consume(client, book, count=500)
                await asyncio.sleep(self._random.uniform(0, 2))

    async def consume(self, client, book, count):
        reader, settled, link = book.reader(), [], client._context.link
        connection = link.connection
        async with client.queue(book.name).consume(prefetch=50, idle=2) as messages:
            async for message in messages:
                settled.append(await _settle(book, reader, message))
                if len(settled) == count:
                    break
        if link.connection is not connection:  # Only acks are repeated on a new connection.
            settled = [line for line in settled if not book.rejects(line)]
        book.committed(settled)

    async def drain(self, client, book):
        """For when nothing more can arrive. A queue that expires its messages empties unaided."""
        queue, deadline = client.queue(book.name), time.monotonic() + RECOVERY_S
        while (count := (await queue.show())["messages"]) != 0:
            assert time.monotonic() < deadline, f"{book.name} is stuck: {await queue.show()}"
            if count and not isinstance(book, Expiring):
                await self.consume(client, book, count)
            else:
                await asyncio.sleep(PAUSE_S)
        # A dormant queue's count comes from its row, and only this wakes it.
        assert await queue.get() is None, f"{book.name} has a message that it did not count"

    async def _over_amqp(self, role, book):
        """A new connection, to any node, for each short spell."""
        while not self.stopping:
            spell = asyncio.ensure_future(self._amqp_spell(role, book))
            await asyncio.wait([spell])
            # What waits on a connection that aio-pika loses is cancelled, or gets a bare Exception.
            if not (spell.cancelled() or type(spell.exception()) is Exception):
                spell.result()
            await asyncio.sleep(PAUSE_S)

    async def _amqp_spell(self, role, book):
        with suppress(*AMQP_TROUBLE):
            url = self._random.choice(self._hosts).amqp_url
            async with asyncio.timeout(20), await aio_pika.connect(url) as connection:
                await role(await connection.channel(), book)

    async def _publish_amqp(self, channel, book, pause_s):
        publisher, exchange = self.new_publisher(), channel.default_exchange
        if book.exchange:
            exchange = await channel.get_exchange(book.exchange)
        for _ in range(100):
            line = book.new_line(publisher, BODY_BYTES)
            message = aio_pika.Message(line.body, delivery_mode=2)
            await exchange.publish(message, book.name)
            book.resolve(line, Outcome.CONFIRMED)
            await asyncio.sleep(pause_s)

    async def _consume_amqp(self, channel, book):
        await channel.set_qos(5)
        reader, arrived = book.reader(), asyncio.Queue()
        await (await channel.get_queue(book.name)).consume(arrived.put)
        for _ in range(100):
            await _settle(book, reader, await asyncio.wait_for(arrived.get(), 5))


async def _settle(book, reader, message):
    line = reader.receive(message)
    line.settled = True
    await (message.nack(requeue=False) if book.rejects(line) else message.ack())
    return line
