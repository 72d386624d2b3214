"""Clients of a tenant race for the last of its `max-queues`, and delete queues to make room.

The promise: the vhost never has more queues than that, whichever nodes are asked, and a declare is
refused only if it may have had that many.
"""

from dataclasses import dataclass
from math import inf

from pamqp.commands import Queue

from tests.simulator.cluster import USER

VHOST = "few queues"


@dataclass
class Claim:
    """One declare, by AMQP, whose client never repeats a request."""

    name: str
    is_granted: bool = False
    is_given_up: bool = False
    is_cleared: bool = False
    gone_at: float = inf  # Never known of a declare that was not answered, since it may yet land.


class QueueLimits:
    waits = False

    def __init__(self, cast):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._limit = self._random.choice((1, 2))
        self._claims = []

    async def start(self):
        call = self._cluster.call
        await call("vhost.add", name=VHOST)
        await call("vhost.set_limit", name=VHOST, limit="max-queues", value=self._limit)
        await call("permission.set", user=USER, vhost=VHOST, configure=".*", write=".*", read=".*")
        for _ in range(3):
            self._cast.play(self._race, rounds=4)

    async def _race(self):
        async with self._cast.amqp(vhost=VHOST) as amqp:
            await self._cast.until_stirred(3)
            if self._random.random() < 0.4:
                await self._clear(amqp)
            await self._declare(amqp)

    async def _clear(self, amqp):
        for claim in [it for it in self._claims if not it.is_cleared]:
            was_granted, claim.is_given_up = claim.is_granted, True
            await amqp.call(Queue.Delete(queue=claim.name))
            if was_granted:
                claim.is_cleared, claim.gone_at = True, min(claim.gone_at, self._cluster.loop.now)

    async def _declare(self, amqp):
        began_at, kind = self._cluster.loop.now, self._random.choice(("classic", "quorum"))
        self._claims.append(claim := Claim(f"claimed{len(self._claims)}"))
        declaration = Queue.Declare(0, claim.name, durable=True, arguments={"x-queue-type": kind})
        if await amqp.is_granted(declaration):
            claim.is_granted = True
            held = [it.name for it in self._claims if it.is_granted and not it.is_given_up]
            assert len(held) <= self._limit, f"{held} are over the limit of {self._limit} queues"
        else:
            claim.is_cleared, claim.gone_at = True, began_at
            rivals = [it.name for it in self._claims if it.gone_at > began_at]
            assert len(rivals) >= self._limit, f"only {rivals} had a place, and {amqp.closed}"
        return claim.is_granted

    async def reckon(self):
        """Every place comes back."""
        async with self._cast.amqp(vhost=VHOST) as amqp:
            await self._clear(amqp)
            granted = [await self._declare(amqp) for _ in range(self._limit + 1)]
        assert sum(granted) == self._limit, f"{granted} for a limit of {self._limit} queues"
