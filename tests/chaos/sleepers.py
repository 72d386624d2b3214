"""Thousands of queues with a few messages each, which lie dormant between rare visits."""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress

from broker.client import Unavailable
from tests.chaos.books import Book, Expiring, Target
from tests.chaos.clients import RECOVERY_S
from tests.chaos.hosts import DORMANT_AFTER_S

VISITORS, VISIT_PAUSE_S = 16, 1
MESSAGES_MAX = 4
# Long enough to fall asleep first, so that nothing but the queue's own timer wakes it.
TTL_S = 3 * DORMANT_AFTER_S
DORMANT_SHARE_MIN = 0.9


class Sleepers:
    def __init__(self, clients, count, random):
        self._clients, self._random = clients, random
        self._target = Target("dead-sleepers", "quorum")
        self._books = [self._book(number) for number in range(count)]
        self.woken = Counter()  # Queues that were shown as dormant just before, by what came next.

    def _book(self, number):
        name, kind = f"sleeper-{number}", "classic" if number % 3 == 0 else "quorum"
        return Expiring(name, kind, self._target, TTL_S) if number % 10 == 9 else Book(name, kind)

    async def prepare(self, admin):
        rows = [
            {
                "name": it.name,
                "durable": True,
                "arguments": it.arguments | {"x-queue-type": it.type},
            }
            for it in (self._target, *self._books)
        ]
        document = json.dumps({"queues": rows}).encode()
        await admin.call("definitions.import", document=document, vhost_only=True)
        await self._for_each(self._fill)
        await self._until_dormant(admin, self._books)

    async def run(self):
        await asyncio.gather(
            self._clients.keep_consuming(self._target), self._share_out(self._keep_visiting)
        )

    async def drain(self, admin):
        # A classic queue that a restart found awake stays so for ten minutes.
        await self._until_dormant(admin, [it for it in self._books if it.type == "quorum"])
        await self._for_each(self._drain)
        await self._clients.drain(admin, self._target)

    def rows(self):
        rows = {}
        for book in self._books:
            name = "sleepers, expiring" if isinstance(book, Expiring) else f"sleepers, {book.type}"
            rows.setdefault(name, []).append(book)
        return rows | {self._target.name: [self._target]}

    async def _share_out(self, work):
        """Each visitor has a connection, and queues that no other visits."""

        async def visitor(books):
            async with await self._clients.native() as client:
                await work(client, books)

        shares = (self._books[at::VISITORS] for at in range(VISITORS))
        await asyncio.gather(*map(visitor, filter(None, shares)))

    async def _for_each(self, visit):
        async def work(client, books):
            for book in books:
                await visit(client, book)

        await self._share_out(work)

    async def _fill(self, client, book):
        count = self._random.randint(1, MESSAGES_MAX)
        await self._clients.publish(client, book, self._clients.new_publisher(), count)

    async def _keep_visiting(self, client, books):
        """An emptied queue sleeps as a row alone, and any other keeps its directory."""
        while not self._clients.stopping:
            book = self._random.choice(books)
            with suppress(Unavailable):
                shown = await client.queue(book.name).show()
                if shown["messages"] and not isinstance(book, Expiring):
                    await self._clients.consume(client, book, shown["messages"])
                    self.woken["by a consumer"] += shown["dormant"]
                else:
                    await self._fill(client, book)
                    self.woken["by a publisher"] += shown["dormant"]
            await asyncio.sleep(self._random.uniform(0, VISIT_PAUSE_S))

    async def _drain(self, client, book):
        shown = await client.queue(book.name).show()
        self.woken["at the end"] += shown["dormant"]
        await self._clients.drain(client, book)

    async def _until_dormant(self, admin, books):
        names, deadline = {book.name for book in books}, time.monotonic() + RECOVERY_S
        while True:
            count = sum(
                it["dormant"] for it in await admin.call("queue.list") if it["name"] in names
            )
            if count >= DORMANT_SHARE_MIN * len(names):
                return
            assert time.monotonic() < deadline, f"only {count} of {len(names)} queues fell asleep"
            await asyncio.sleep(2)
