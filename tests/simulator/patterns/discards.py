"""Messages are discarded by id or by header, while they wait, are delayed, or are held.

The promise: a discard takes every message that it names and that was confirmed before it began,
and no other than those that it names and that were sent before it ended. The rest keep their order
and their flags.
"""

import asyncio
from dataclasses import dataclass
from math import inf

from broker.client import PublishError
from broker.protocol.message import Outcome

IDS, LOTS = 13, 8


@dataclass
class Discard:
    wanted: dict
    began_at: float
    ended_at: float = inf  # One that was not answered may yet be carried out.
    count: int = 0

    def names(self, line):
        wanted, properties = self.wanted, _properties_of(line.number)
        return all(properties[key] == value for key, value in wanted.items())


def _properties_of(number):
    """Ids and lots repeat out of step, so a filter with both names less than either."""
    return {"message_id": str(number % IDS), "headers": {"lot": number % LOTS}}


class Discards:
    def __init__(self, cast, loses_disks):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._types = ("quorum", "mirrored") + (() if loses_disks else ("classic",))
        self.waits = self._random.random() < 0.5
        self._queue = None
        self._discards = []

    async def start(self):
        cluster, random = self._cluster, self._random
        via, kind = random.choice(cluster.names), random.choice(self._types)
        self._queue = await cluster.declare("poisoned", via=via, type=kind)
        await self._cast.play_with_client(self._publish, rounds=10)
        await self._cast.play_with_client(self._discard_some, rounds=8)
        if random.random() < 0.6:
            await self._cast.play_with_client(self._hold, rounds=6)

    async def _publish(self, client):
        await asyncio.gather(*(self._publish_one(client) for _ in range(6)))
        await self._cast.until_stirred(2)

    async def _publish_one(self, client):
        ledger = self._queue.ledger
        line = ledger.new_line(0, 0)
        properties = _properties_of(line.number)
        if self.waits and self._random.random() < 0.3:
            line.lane, properties["delay"] = None, self._random.randint(1, 3000)
        try:
            await client.queue(self._queue.name).publish(line.body, **properties)
        except PublishError as error:
            ledger.resolve(line, Outcome.UNKNOWN if error.unknown else Outcome.REFUSED)
        else:
            ledger.resolve(line, Outcome.CONFIRMED)

    async def _hold(self, client):
        reader, began_at, held = self._queue.ledger.reader(), self._cluster.loop.now, []
        async with client.queue(self._queue.name).consume(prefetch=4, idle=0.2) as messages:
            async for message in messages:
                self._check_spared(line := reader.receive(message), began_at)
                held.append((message, line))
                if len(held) == 4:
                    break
            await self._cast.until_stirred(3)
            await asyncio.sleep(self._random.uniform(0, 0.1))
            for message, line in held:
                if self._random.random() < 0.3:
                    line.settled = True
                    await message.ack()
                else:
                    await message.nack()

    def _check_spared(self, line, subscribed_at):
        for it in self._discards:
            was_there = line.confirmed_at is not None and line.confirmed_at < it.began_at
            outlived = was_there and it.ended_at <= subscribed_at and it.names(line)
            assert not outlived, f"{line} outlived {it}"

    async def _discard_some(self, client):
        await self._cast.until_stirred(3)
        await asyncio.sleep(self._random.uniform(0, 0.02))
        await self._discard(client)

    async def _discard(self, client):
        random, lines = self._random, self._queue.ledger.lines.values()
        wanted = _properties_of(random.randint(0, len(lines)))
        wanted.pop(random.choice((*wanted, None)), None)
        self._discards.append(discard := Discard(wanted, self._cluster.loop.now))
        discard.count = await client.queue(self._queue.name).discard(**wanted)
        discard.ended_at = self._cluster.loop.now
        assert discard.count <= sum(map(discard.names, lines)), f"{discard} counts too many"
        return discard

    async def reckon(self):
        queue = self._queue
        await self._cluster.until_shown(
            queue.name, state="running", consumers=0, messages_unacknowledged=0, messages_delayed=0
        )
        client = await queue.client()
        before = list(map(queue.ledger.line_of, await client.queue(queue.name).peek(1000)))
        last = await self._discard(client)
        for line in await queue.empty():
            self._check_spared(line, last.ended_at)
        assert last.count == sum(map(last.names, before)), f"{last} miscounts"
        for line in queue.ledger.owed():
            if any(it.names(line) and line.sent_at < it.ended_at for it in self._discards):
                line.settled = line.outcome is not Outcome.REFUSED
        queue.ledger.check()
