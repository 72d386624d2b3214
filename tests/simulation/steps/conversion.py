"""Converting a queue under traffic."""

import asyncio
from contextlib import asynccontextmanager
from itertools import permutations

import pytest

from broker.replication.roster import Rule

TYPES = "classic", "mirrored", "quorum"
DIRECTIONS = pytest.mark.parametrize(("old", "new"), list(permutations(TYPES, 2)))


async def convert(cluster, type, via=""):
    await cluster.call("queue.convert", via=via, name="orders", type=type)


async def converted(cluster, type, copies=3):
    """Wait for the end, and require that the replicas are then what the type promises."""
    shown = await cluster.until_shown("orders", converting=False, state="running")
    assert ("mirrored" if shown["mirrored"] else shown["type"]) == type
    replica = cluster.replica(shown["leader"], "orders")
    roster = replica.roster
    assert roster.rule is (Rule.MIRROR if type == "mirrored" else Rule.MAJORITY)
    counted = len(replica.leader.awaited) + 1 if type == "mirrored" else len(roster.voters)
    assert counted == len(roster.members) == (1 if type == "classic" else copies), shown
    return shown


@asynccontextmanager
async def under_traffic(orders):
    """A publisher and a slow consumer, on top of a backlog."""
    await orders.confirm(40, size=2000)
    client, reader = await orders.cluster.client(), orders.ledger.reader()

    async def consume(messages):
        async for message in messages:
            reader.receive(message).settled = True
            await message.ack()
            await asyncio.sleep(0.2)

    async with (
        client.queue(orders.name).consume(prefetch=5) as messages,
        orders.publishing(batch=2, every_s=0.3),
    ):
        consumer = orders.cluster.background(consume(messages))
        yield
        consumer.cancel()


def leaders(cluster):
    """By node. There is only the one queue."""
    hosted = [(name, *pair) for name in cluster.running for pair in cluster[name].replicas.items()]
    return {name: replica.leader for name, group, replica in hosted if group > 0 and replica.leader}


async def whole_again(cluster, type):
    await cluster.ready()
    await cluster.until(lambda: len(leaders(cluster)) == 1, "one leader, and no more")
    copies = 1 if type == "classic" else len(cluster.names)
    await cluster.until_shown(
        "orders", lambda shown: len(shown["synchronised"]) == copies, converting=False
    )
    await converted(cluster, type, copies)
