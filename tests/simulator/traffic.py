"""Publishing and consuming with everything entered in a ledger."""

import asyncio
from contextlib import asynccontextmanager
from typing import NamedTuple

from broker.client import PublishError
from broker.protocol.message import Outcome
from tests.simulator.ledger import Ledger

# A nack does not tell a refusal from a doubt.
AMQP_OUTCOMES = {"ack": Outcome.CONFIRMED, "returned": Outcome.REFUSED}


class Tally(NamedTuple):
    confirmed: int
    refused: int
    unknown: int
    reason: str


class Traffic:
    """One queue. `via` names the nodes that a client may use; by default, all."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.ledger = Ledger(name, cluster.loop.time)
        self._clients = {}

    @property
    def confirmed(self):
        return self.ledger.count(Outcome.CONFIRMED)

    async def client(self, via=""):
        """The same client each time for the same `via`."""
        if via not in self._clients:
            self._clients.setdefault(via, await self.cluster.client(via))
        return self._clients[via]

    async def publish(self, count, *, via="", size=0, client=None, **properties):
        client = client or await self.client(via)
        publisher = self.cluster.clients.index(client)
        persistent = properties.get("persistent", True)
        lines = [self.ledger.new_line(publisher, size, persistent) for _ in range(count)]
        failed, unknown, reason = set(), set(), ""
        try:
            await client.queue(self.name).publish_many([it.body for it in lines], **properties)
        except PublishError as error:
            failed, unknown, reason = set(error.positions), set(error.unknown), str(error)
            self.cluster.note(f"{self.name}: from {lines[0]}, {reason}")
        for position, line in enumerate(lines):
            if position not in unknown:
                outcome = Outcome.REFUSED if position in failed else Outcome.CONFIRMED
                self.ledger.resolve(line, outcome)
        return Tally(count - len(failed), len(failed - unknown), len(unknown), reason)

    async def publish_amqp(self, amqp, count, *, size=0):
        """Mandatory messages, on an AMQP connection. Returns their answers."""
        lines = [self.ledger.new_line(amqp.name, size) for _ in range(count)]
        return await self.send_amqp(amqp, lines)

    async def send_amqp(self, amqp, lines, *, routing_key=None):
        key, answers = routing_key or self.name, []
        futures = [amqp.publish(it.body, routing_key=key, mandatory=True) for it in lines]
        for line, future in zip(lines, futures, strict=True):
            answers.append(await future)
            self.ledger.resolve(line, AMQP_OUTCOMES.get(answers[-1], Outcome.UNKNOWN))
        return answers

    async def confirm(self, count, **options):
        """Publish, and require a confirm for every message."""
        tally = await self.publish(count, **options)
        assert tally.confirmed == count, tally

    @asynccontextmanager
    async def publishing(self, *, via="", batch=5, every_s=0.05, **options):
        """Publish in the background, on a client of its own, for the length of the block."""
        client, stopping = await self.cluster.client(via), asyncio.Event()

        async def keep_publishing():
            while not stopping.is_set():
                await self.publish(batch, client=client, **options)
                await asyncio.sleep(every_s)

        task = self.cluster.background(keep_publishing())
        yield client
        stopping.set()
        await task

    async def consume(self, count=None, *, via="", client=None, prefetch=100, idle=2.0):
        """Ack `count` messages, or all until none comes for `idle` seconds. Returns their lines."""
        client = client or await self.client(via)
        reader, lines = self.ledger.reader(), []
        async with client.queue(self.name).consume(prefetch=prefetch, idle=idle) as messages:
            async for message in messages:
                lines.append(line := reader.receive(message))
                line.settled = True
                await message.ack()
                if len(lines) == count:
                    break
        self.ledger.committed(lines)
        assert count is None or len(lines) == count, f"{len(lines)} of {count} messages came"
        return lines

    async def drain(self, *, via=""):
        """Consume until the queue is empty, then check the ledger. Returns what came."""
        lines = await self.empty(via=via)
        self.ledger.check()
        return lines

    async def empty(self, *, via=""):
        lines = []

        async def is_empty():
            lines.extend(await self.consume(via=via, idle=0.5))
            shown = await (await self.client(via)).queue(self.name).show()
            return shown["state"] == "running" and shown["messages"] == 0

        await self.cluster.until(is_empty, f"{self.name} to drain")
        return lines
