"""Runs the clients of the random workload: each plays its role again and again, until the end."""

import asyncio
from contextlib import asynccontextmanager, suppress

from broker.client import Unavailable
from tests.simulator.amqp import AmqpClosed

CALM_S = 0.5
CALM_PAUSE_S_MAX = 4.0
CONNECT_S = 5
HEARTBEAT_S = 20
# A lost connection, a node that stops, a queue that is down or gone, and a node that cannot answer.
_CODES_OF_FAULTS = 0, 320, 404, 541


class Cast:
    def __init__(self, cluster):
        self.cluster = cluster
        self.random = cluster.world.random_for("workload")
        self.stopping = False
        self._stirred = asyncio.Event()
        self._tasks = []

    def play(self, role, *, rounds=None, then=None):
        """Await `role()` until the end, or `rounds` times. A fault may cut any round short."""
        self._tasks.append(self.cluster.background(self._play(role, rounds, then)))

    def play_once(self, coroutine):
        """The run does not end before it does. A fault may cut it short."""
        self._tasks.append(self.cluster.background(despite_faults(coroutine)))

    async def play_with_client(self, role, *, rounds=None):
        """The same, for a role that is given a bundled client, the same one in every round."""
        random, names = self.random, self.cluster.names
        via = "".join(random.sample(names, random.choice((1, len(names), len(names)))))
        client = await self.cluster.client(via)
        self.play(lambda: role(client), rounds=rounds, then=client.close)

    @asynccontextmanager
    async def amqp(self, via="", **login):
        """An AMQP connection to this node or to any. It hangs up when the block ends."""
        via = via or self.random.choice(self.cluster.names)
        try:
            async with asyncio.timeout(CONNECT_S):
                amqp = await self.cluster.amqp(via, heartbeat_s=HEARTBEAT_S, **login)
        except TimeoutError:
            raise AmqpClosed(0, f"{via} does not answer") from None
        try:
            yield amqp
        finally:
            amqp.abort()

    def stir(self):
        """Wake everyone, so that the fault that follows meets work in flight."""
        self._stirred.set()
        self._stirred.clear()
        self.cluster.note("stir the clients")

    async def until_stirred(self, within_s):
        """Returns whether a fault is about to strike, or the run about to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                if not self.stopping:
                    await self._stirred.wait()
                return True
        return False

    async def stop(self):
        self.stopping = True
        self.stir()
        await asyncio.gather(*self._tasks)

    async def _play(self, role, rounds, then):
        pause_s, played = self.random.choice((0.15, 0.6, 1.5)), 0
        while not self.stopping and played != rounds:
            await despite_faults(role())
            played += 1
            await self._pause(self.random.uniform(0, 2 * pause_s))
        if then:
            await despite_faults(then())

    async def _pause(self, seconds):
        """Longer while nothing is happening to the cluster, since that tests little."""
        loop, journal = self.cluster.loop, self.cluster.world.journal
        if not await self.until_stirred(seconds) and loop.now - journal.written_at > CALM_S:
            await journal.wait_for("", within_s=self.random.uniform(0, CALM_PAUSE_S_MAX))


async def despite_faults(coroutine):
    """Await it, and let pass only the errors that a fault explains."""
    try:
        await coroutine
    except Unavailable:
        pass
    except AmqpClosed as error:
        if error.code not in _CODES_OF_FAULTS or "see the broker's log" in error.text:
            raise
