"""The queues that are in use throughout: plain ones, a fan-out, and dead letters of each type."""

import asyncio

from tests.chaos.books import Book, Expiring, FanOut, Rejecting, Target

TYPES = "quorum", "mirrored", "classic"
MIRRORING = {"ha-mode": "all", "ha-sync-mode": "automatic", "ha-promote-on-failure": "when-synced"}
TTL_S = 1
# The plain queues get the most traffic, which leaves the machine time for the rest.
SLOWER = 4


class Busy:
    def __init__(self, clients):
        self._clients = clients
        self._plain = [Book(kind, kind) for kind in TYPES]
        self._fan_out = FanOut("fan", [Book(f"fan-{kind}", kind) for kind in TYPES])
        self._targets = [Target(f"dead-{kind}", kind) for kind in TYPES]
        self._rejecting, self._expiring = [], []
        for at, kind in enumerate(TYPES):
            self._rejecting.append(Rejecting(f"rejecting-{kind}", kind, self._targets[at - 1]))
            self._expiring.append(Expiring(f"expiring-{kind}", kind, self._targets[at - 2], TTL_S))
        self._sources = [*self._rejecting, *self._expiring]
        # A target comes after its sources, which is the order to drain them in.
        self._books = [*self._plain, *self._fan_out.leaves, *self._sources, *self._targets]

    async def prepare(self, admin):
        await admin.call("policy.set", name="ha", pattern="mirrored$", definition=MIRRORING)
        for book in self._books:
            await admin.declare_queue(book.name, type=book.type, arguments=book.arguments)
        exchange = await admin.declare_exchange(self._fan_out.name, type="fanout")
        for leaf in self._fan_out.leaves:
            await admin.queue(leaf.name).bind(exchange)

    async def run(self):
        clients = self._clients
        await asyncio.gather(
            *map(clients.keep_publishing, self._plain),
            *(clients.keep_publishing(book, SLOWER) for book in (self._fan_out, *self._sources)),
            *(clients.keep_consuming(book) for book in self._books if book not in self._expiring),
        )

    async def drain(self, admin):
        for book in self._books:
            await self._clients.drain(admin, book)

    def rows(self):
        return {book.name: [book] for book in self._books}
