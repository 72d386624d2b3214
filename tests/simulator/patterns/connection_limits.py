"""Clients of a tenant race for the last of its connections or channels. Each has one of both.

The promise: no node admits more than the limit, and nor does the cluster while its nodes answer
each other. No fault leaves a place taken.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from pamqp.commands import Basic

from broker.peers.calls import ASK_TIMEOUT_S
from tests.simulator.amqp import AmqpClosed
from tests.simulator.cluster import PASSWORD

TENANT = "few connections"  # The name of both its vhost and its user.
LIMITS = ("vhost", "max-connections"), ("user", "max-connections"), ("user", "max-channels")
NOT_ALLOWED = 530


@dataclass
class Stay:
    """A time for which a connection is known to have been open."""

    node: str
    counted_all: bool  # Every other node had its say in the admission.
    start: float
    end: float


class ConnectionLimits:
    waits = False

    def __init__(self, cast):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._limit = self._random.choice((1, 2))
        self._stays = []

    async def start(self):
        call, (holder, limit) = self._cluster.call, self._random.choice(LIMITS)
        await call("vhost.add", name=TENANT)
        await call("user.add", name=TENANT, password=PASSWORD)
        await call(f"{holder}.set_limit", name=TENANT, limit=limit, value=self._limit)
        await call("permission.set", user=TENANT, vhost=TENANT, configure="", write="", read="")
        for _ in range(3):
            self._cast.play(self._stay, rounds=8)

    async def _enter(self, stack, via=""):
        """A connection that lasts as long as the stack, or None if the limit refuses it."""
        try:
            return await stack.enter_async_context(self._cast.amqp(via, user=TENANT, vhost=TENANT))
        except AmqpClosed as error:
            if error.code != NOT_ALLOWED or "limit" not in error.text:
                raise
            return None

    async def _stay(self):
        await self._cast.until_stirred(2)
        loop, via = self._cluster.loop, self._random.choice(self._cluster.names)
        began_at, links = loop.now, self._links_of(via)
        async with AsyncExitStack() as stack:
            if amqp := await self._enter(stack, via):
                start = loop.now
                kept_links = None not in links and links == self._links_of(via)
                await asyncio.sleep(self._random.uniform(0, self._random.choice((0.1, 3))))
                stay = Stay(via, kept_links and start - began_at < ASK_TIMEOUT_S, start, loop.now)
                await amqp.call(Basic.Qos())
                self._stays.append(stay)

    def _links_of(self, name):
        """Its link to each other node, or None for one that it lacks."""
        nodes = {it: getattr(self._cluster[it].server, "node", None) for it in self._cluster.names}
        if None in nodes.values():
            return [None]
        own = nodes.pop(name)
        return [own.links.peers.get(node.id) for node in nodes.values()]

    async def reckon(self):
        for stay in self._stays:
            open_then = [it for it in self._stays if it.start <= stay.start < it.end]
            on_its_node = [it for it in open_then if it.node == stay.node]
            for counted in on_its_node, [it for it in open_then if it.counted_all]:
                assert len(counted) <= self._limit, f"{counted} are over the limit of {self._limit}"

        async def is_all_free():
            async with AsyncExitStack() as stack:
                admitted = sum([bool(await self._enter(stack)) for _ in range(self._limit + 1)])
            assert admitted <= self._limit, f"connections are over the limit of {self._limit}"
            return admitted == self._limit

        # A node learns only from the missing heartbeats that a client hung up during a partition.
        await self._cluster.until(is_all_free, "the tenant's places to be free", within_s=90)
