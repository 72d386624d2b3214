"""A random workload under random faults, all drawn from the cluster's seed."""

import asyncio
from contextlib import ExitStack, suppress
from random import Random
from unittest.mock import patch

from broker.client import PublishError, Unavailable
from tests.simulation.cluster import simulate
from tests.simulation.faults import Faults, mirror_policy

RECOVERY_S = 60
# A short run never reaches the real limits, so each seed lowers some of them.
LOW_LIMITS = (
    {"replication.feed.APPEND_BYTES_MAX": 500},
    {"replication.feed.WINDOW_BYTES": 3000},
    {"replication.feed.SNAPSHOT_PIECE_BYTES": 100},
    {"replication.upkeep.CHECKPOINT_ENTRIES": 5},
    {"replication.replica.APPLY_ENTRIES_MAX": 2},
    {"replication.backfill.FETCH_BYTES_MAX": 2000},
    {"replication.backfill.FETCH_MESSAGES_MAX": 10},
    {"cluster.shared_state.RECENT_COMMANDS": 1},
    {"cluster.replicas.CACHE_BYTES_MAX": 2000},
    {"cluster.queue_replicas.BATCH_MAX": 1},
    {"queues.dispatcher.RUNS_PER_SLICE": 2},
    {"queues.consumers.WINDOW_BYTES": 4000, "node.subscription.WINDOW_BYTES": 4000},
    {"queues.intake.UNCOMMITTED_BYTES_MAX": 10_000},
    {"queues.reader.READ_AHEAD_MESSAGES": 3},
    {"storage.reclaim.KEPT_SEGMENTS_MAX": 1},
    {"storage.segment.SPAN_RECORDS": 3},
    {"node.route.WINDOW_BYTES": 1000},
    {"node.sender.BATCH_BYTES_MAX": 2000},
    {"node.led_queue.READ_BYTES_MAX": 500},
    {"node.dead_letters.ROUND_MESSAGES_MAX": 3},
)


def run_seed(seed, *, verbose=False):
    """Raises if anything goes wrong. Returns the cluster."""
    random = Random(seed)
    with ExitStack() as stack:
        for limits in random.sample(LOW_LIMITS, random.choice((0, 5, 10, 15))):
            for name, value in limits.items():
                stack.enter_context(patch(f"broker.{name}", value))
        return simulate(
            _run,
            seed,
            verbose=verbose,
            nodes=random.choice((1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 5)),
            segment_bytes_max=random.choice((2_000, 20_000, 200_000)),
            checkpoint_bytes=random.choice((4_000, 40_000, 1_000_000)),
            publish_timeout_s=random.choice((2.0, 15.0)),
        )


async def _run(cluster):
    random = cluster.random
    # Losing a disk loses nothing only where every queue has other copies.
    loses_disks = len(cluster.names) >= 3 and random.random() < 0.3
    kinds = ("quorum", "quorum", "mirrored") + (() if loses_disks else ("mirrored", "classic"))
    queues = [
        await _declare(cluster, random.choice(kinds), number, loses_disks)
        for number in range(random.choice((1, 1, 2, 3)))
    ]
    workload = Workload(cluster, churns=not loses_disks)
    for queue in queues:
        await workload.start_on(queue)
    faults = Faults(cluster, queues, loses_disks, workload.stir)
    await faults.inflict(random.choice((4, 10, 25)))
    await faults.end()

    async with asyncio.timeout(RECOVERY_S):
        await workload.stop()
    await cluster.ready()
    for shown in await cluster.call("queue.list"):
        await cluster.until_shown(shown["name"], state="running", messages_lost=0)
    for queue in queues:
        await queue.empty()
        for name in cluster.running:
            await queue.confirm(2, via=name)
        await queue.empty(via=random.choice(cluster.running))
        if queue.name.endswith("-mortal"):
            await _exhume(cluster, queue)
        if queue not in workload.auto_acked:
            queue.ledger.check()
        await cluster.settled(queue.name, messages=0, consumers=0)
    await cluster.until(
        lambda: not _stray_directories(cluster), lambda: _stray_directories(cluster)
    )


async def _exhume(cluster, queue):
    """A dead letter is accounted for by arriving in the graveyard, exactly once."""
    graveyard, buried = (await cluster.client()).queue(f"graveyard of {queue.name}"), set()
    async with graveyard.consume(idle=3) as messages:
        async for message in messages:
            assert message.body not in buried, f"{message.body[:40]} was dead-lettered twice"
            buried.add(message.body)
            queue.ledger.lines[message.body].settled = True
            await message.ack()


def _stray_directories(cluster):
    return {
        (name, directory)
        for name in cluster.names
        for directory in (path.split("/")[1] for path in cluster.queue_files(name))
        if directory.isdecimal() and int(directory) not in cluster[name].node.catalog.queues
    }


async def _declare(cluster, kind, number, loses_disks):
    random, name = cluster.random, f"{kind}{number}"
    arguments = {}
    if random.random() < 0.25:
        name += "-mortal"
        await cluster.declare(f"graveyard of {name}", type="quorum")
        arguments = {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": f"graveyard of {name}",
        }
        arguments |= random.choice(({}, {"x-message-ttl": 300}, {"x-max-length": 10}))
    elif random.random() < 0.15:
        arguments = {"x-max-length": 30, "x-overflow": "reject-publish"}
    if kind == "quorum" and random.random() < 0.4:
        arguments["x-quorum-initial-group-size"] = 3 if loses_disks else random.randint(1, 3)
    if kind == "mirrored":
        await cluster.call("policy.set", **mirror_policy(cluster, name, everywhere=loses_disks))
    kind, via = "quorum" if kind == "quorum" else "classic", random.choice(cluster.names)
    return await cluster.declare(name, via=via, type=kind, arguments=arguments)


class Workload:
    def __init__(self, cluster, churns):
        self.auto_acked = []  # These queues promise at most once, so they may lose messages.
        self._churns = churns
        self._stirred = asyncio.Event()
        self._cluster = cluster
        self._random = cluster.world.random_for("workload")
        self._tasks = []
        self._stopping = False

    async def start_on(self, queue):
        random, names = self._random, self._cluster.names
        roles = [self._publish] * random.randint(1, 2)
        roles += random.choices((self._consume, self._consume, self._get), k=random.randint(0, 3))
        if random.random() < 0.1:
            self.auto_acked.append(queue)
            roles.append(self._auto_ack)
        if self._churns and random.random() < 0.15:
            roles.append(self._churn)
        for role in roles:
            via = "".join(random.sample(names, random.choice((1, len(names), len(names)))))
            client = await self._cluster.client(via)
            self._tasks.append(self._cluster.background(self._play(role, queue, client)))

    def stir(self):
        """Wake everyone, so that the fault that follows meets work in flight."""
        self._stirred.set()
        self._stirred.clear()

    async def stop(self):
        self._stopping = True
        await asyncio.gather(*self._tasks)

    async def _play(self, role, queue, client):
        pause_s = self._random.choice((0.15, 0.6, 1.5))
        while not self._stopping:
            with suppress(Unavailable):
                await role(queue, client)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._random.uniform(0, 2 * pause_s)):
                    await self._stirred.wait()
        with suppress(Unavailable):
            await client.close()

    async def _publish(self, queue, client):
        """Several batches in flight at once, so that a fault can fall between them."""
        random, batches = self._random, []
        for _ in range(random.choice((1, 1, 2, 5))):
            count, size = random.choice((1, 1, 3, 20)), random.choice((0, 0, 100, 1000))
            persistent = queue.name.startswith("quorum") or random.random() < 0.85
            publishing = queue.publish(count, size=size, client=client, persistent=persistent)
            batches.append(self._cluster.background(publishing))
            await asyncio.sleep(random.choice((0.001, 0.02)))
        await asyncio.gather(*batches)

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
                    await self._settle(*held.pop(random.randrange(len(held))), acked)
                wanted -= 1
                if not wanted or self._stopping:
                    break
            for message, line in held:
                await self._settle(message, line, acked)
        queue.ledger.committed(acked)

    async def _get(self, queue, client):
        reader = queue.ledger.reader()
        if message := await client.queue(queue.name).get():
            await self._settle(message, reader.receive(message), [])

    async def _auto_ack(self, queue, client):
        reader = queue.ledger.reader()
        async with client.queue(queue.name).consume(auto_ack=True, idle=0.2) as messages:
            async for message in messages:
                queue.ledger.committed([reader.receive(message)])
                if self._stopping:
                    break

    async def _churn(self, queue, client):
        """Declare a queue, use it, and delete it."""
        name, kind = f"brief {self._random.random()}", self._random.choice(("quorum", "mirrored"))
        brief = await client.declare_queue(name, type=kind)
        with suppress(PublishError):
            await brief.publish(b"brief")
        await brief.delete()

    async def _settle(self, message, line, acked):
        draw = self._random.random()
        if draw < 0.15:
            await message.nack(requeue=True)
        elif draw < 0.4 and b"-mortal/" in message.body:
            await message.nack(requeue=False)
        else:
            line.settled = True
            acked.append(line)
            await message.ack()
