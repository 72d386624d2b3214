"""The usual delay queue: a TTL, a dead-letter exchange, and `x-expires` to clear it away.

The promise: a confirmed message whose TTL ends before its queue's time does reaches the target,
once and not early, however long the target is down or full, and whoever deletes the queue on
condition that it is empty. Then the delay queue goes.
"""

from pamqp.commands import Queue

from tests.simulator.feature_ledger import clock_skew_s

PREFIX = "delay"


class DelayQueues:
    waits = True

    def __init__(self, cast):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._target = None
        self._ttl_ms = self._random.choice((100, 1000))
        self._expires_ms = self._ttl_ms + self._random.choice((300, 3000))
        self._count = 0
        self._unused_from = {}  # By line, the earliest that its queue's clock can have started.

    async def start(self):
        random = self._random
        self._target = await self._cluster.declare(
            "due",
            via=random.choice(self._cluster.names),
            type=random.choice(("classic", "quorum")),
            arguments=random.choice(({}, {"x-max-length": 5, "x-overflow": "reject-publish"})),
        )
        self._cast.play(self._delay, rounds=8)
        await self._cast.play_with_client(self._consume)

    async def _delay(self):
        self._count += 1
        name, began_at = f"{PREFIX}{self._count}", self._cluster.loop.now
        arguments = {
            "x-queue-type": self._random.choice(("classic", "mirrored", "quorum")),
            "x-message-ttl": self._ttl_ms,
            "x-expires": self._expires_ms,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self._target.name,
        }
        async with self._cast.amqp() as amqp:
            await amqp.call(Queue.Declare(queue=name, durable=True, arguments=arguments))
            count = self._random.choice((1, 4, 12))
            lines = [self._target.ledger.new_line(name, 0) for _ in range(count)]
            for line in lines:
                line.lane = None
                self._unused_from[line] = began_at
            await self._target.send_amqp(amqp, lines, routing_key=name)
            if self._random.random() < 0.4:
                await self._cast.until_stirred(self._random.uniform(0, self._expires_ms / 1000))
                await amqp.is_granted(Queue.Delete(queue=name, if_empty=True))

    async def _consume(self, client):
        await self._target.consume(client=client, idle=0.2)

    async def reckon(self):
        async def have_all_gone():
            listed = [shown["name"] for shown in await self._cluster.call("queue.list")]
            await self._target.empty()
            return not any(name.startswith(PREFIX) for name in listed)

        await self._cluster.until(have_all_gone, "the delay queues to expire")
        ttl_s, skew_s = self._ttl_ms / 1000, clock_skew_s(self._cluster)
        for line, unused_from in self._unused_from.items():
            if line.confirmed_at is not None:
                due_by = line.confirmed_at + ttl_s + skew_s
                line.excused = due_by >= unused_from + self._expires_ms / 1000
            if line.first_seen_at is not None:
                assert line.first_seen_at > line.sent_at + ttl_s - skew_s, f"{line} came early"
        self._target.ledger.check()
