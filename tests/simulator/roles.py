"""What the bundled clients of a planned queue do, one round at a time."""

import asyncio
from contextlib import suppress
from functools import partial

from broker.client import PublishError
from broker.protocol.message import Outcome
from tests.simulator.plans import PRIORITY_MAX


class Roles:
    def __init__(self, cast, churns):
        self._cast, self._churns = cast, churns
        self._cluster, self._random = cast.cluster, cast.random
        self._repeatable = {}  # By queue, the lines whose message id has been used once.

    async def start_on(self, queue):
        random, plan = self._random, queue.plan
        roles = [self._publish] * random.randint(1, 2)
        roles += random.choices((self._consume, self._consume, self._get), k=random.randint(0, 3))
        roles += [self._auto_ack] * plan.auto_acks
        roles += [self._peek] * plan.peeks + [self._redrive] * plan.redrives
        if self._churns and random.random() < 0.15:
            roles.append(self._churn)
        self._repeatable[queue] = []
        for role in roles:
            await self._cast.play_with_client(partial(role, queue))

    async def _publish(self, queue, client):
        """Several batches in flight at once, so that a fault can fall between them."""
        random, batches = self._random, []
        for _ in range(random.choice((1, 1, 2, 5))):
            count, size = random.choice((1, 1, 3, 20)), random.choice((0, 0, 100, 1000))
            persistent = queue.plan.type == "quorum" or random.random() < 0.85
            if queue.plan.marks_messages and random.random() < 0.8:
                sends = [
                    self._publish_marked(queue, client, size, persistent)
                    for _ in range(min(count, 8))
                ]
            else:
                sends = [queue.publish(count, size=size, client=client, persistent=persistent)]
            batches += map(self._cluster.background, sends)
            await asyncio.sleep(random.choice((0.001, 0.02)))
        await asyncio.gather(*batches)

    async def _publish_marked(self, queue, client, size, persistent):
        line = queue.ledger.new_line(self._cluster.clients.index(client), size, persistent)
        properties = self._mark(queue, line)
        try:
            await client.queue(queue.name).publish(line.body, persistent=persistent, **properties)
        except PublishError as error:
            self._cluster.note(f"{queue.name}: {line}, {error}")
            line.outcome = Outcome.UNKNOWN if error.unknown else Outcome.REFUSED
        else:
            queue.ledger.resolve(line, Outcome.CONFIRMED)

    def _mark(self, queue, line):
        """Draw the message's properties, and enter what they promise in its line."""
        random, plan, properties = self._random, queue.plan, {}
        if plan.priorities:
            properties["priority"] = random.randint(0, PRIORITY_MAX + 1)
            line.lane = min(properties["priority"], PRIORITY_MAX)
        if plan.delays and random.random() < 0.5:
            properties["delay"] = random.randint(1, random.choice((20, 500, 3000)))
            line.delay_s, line.lane = properties["delay"] / 1000, None
        if plan.keys and random.random() < 0.8:
            line.key = properties["order_key"] = random.randrange(plan.keys)
            line.lane = "key", line.key
        if plan.dedup_window_ms and line.persistent:
            repeatable = self._repeatable[queue]
            if repeatable and random.random() < 0.3:
                line.original = repeatable.pop(
                    random.choice((-1, random.randrange(len(repeatable))))
                )
            else:
                repeatable.append(line)
            properties["message_id"] = str((line.original or line).number)
        return properties

    async def _consume(self, queue, client):
        random, reader, acked = self._random, queue.ledger.reader(), []
        wanted, held = random.choice((1, 10, 200)), []
        consumer = client.queue(queue.name).consume(prefetch=random.choice((1, 5, 50)), idle=0.5)
        async with consumer as messages:
            async for message in messages:
                held.append((message, reader.receive(message)))
                if random.random() < 0.1:
                    await asyncio.sleep(random.uniform(0, 0.2))
                while held and random.random() < 0.9:
                    await self._settle(queue, *held.pop(random.randrange(len(held))), acked)
                wanted -= 1
                if not wanted or self._cast.stopping:
                    break
            for message, line in held:
                await self._settle(queue, message, line, acked)
        queue.ledger.committed(acked)

    async def _get(self, queue, client):
        reader = queue.ledger.reader()
        if message := await client.queue(queue.name).get():
            await self._settle(queue, message, reader.receive(message), [])

    async def _auto_ack(self, queue, client):
        reader = queue.ledger.reader()
        async with client.queue(queue.name).consume(auto_ack=True, idle=0.2) as messages:
            async for message in messages:
                queue.ledger.committed([reader.receive(message)])
                if self._cast.stopping:
                    break

    async def _peek(self, queue, client):
        count, position = self._random.choice((1, 10)), self._random.choice((0, 0, 3, 30))
        for message in await client.queue(queue.name).peek(count, position=position):
            queue.ledger.on_peek(message)

    async def _redrive(self, queue, client):
        await client.queue(queue.graveyard.name).redrive(self._random.choice((1, 3, 12)))

    async def _churn(self, queue, client):
        """Declare a queue, use it, and delete it."""
        name, kind = f"brief {self._random.random()}", self._random.choice(("quorum", "mirrored"))
        brief = await client.declare_queue(name, type=kind)
        with suppress(PublishError):
            await brief.publish(b"brief")
        await brief.delete()

    async def _settle(self, queue, message, line, acked):
        random, plan, draw = self._random, queue.plan, self._random.random()
        if draw < 0.15:
            delay_ms = random.choice((None, None, 0, 400)) if plan.backoff_ms else None
            queue.ledger.on_requeue(line, message, delay_ms)
            await message.nack(requeue=True, delay=delay_ms)
        elif draw < 0.4 and plan.mortal:
            line.rejected = True
            await message.nack(requeue=False)
        else:
            line.settled = True
            acked.append(line)
            await message.ack()
