"""For stories of what a queue remembers: each way in which it comes to have a new leader."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from broker.control.reconcilers import HAND_OVER

every_type = pytest.mark.parametrize("kind", ["classic", "mirrored", "quorum"])
replicated = pytest.mark.parametrize("kind", ["mirrored", "quorum"])
every_upheaval = pytest.mark.parametrize(
    ("kind", "upheaval"),
    [
        ("classic", "power cut"),
        *(
            (kind, upheaval)
            for kind in ("mirrored", "quorum")
            for upheaval in ("failover", "snapshot", "power cut")
        ),
    ],
)
# Settings under which a replica that missed anything needs a snapshot.
SHORT_LOG = {"segment_bytes_max": 1000, "checkpoint_bytes": 2000}
TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}


async def declare(cluster, kind, name="work", node="a", **options):
    """A queue as seen through b."""
    arguments = {"x-" + key.replace("_", "-"): value for key, value in options.items()}
    await cluster.declare(name, type=kind, node=node, arguments=arguments)
    return (await cluster.client("b")).queue(name)


@asynccontextmanager
async def followed_by(cluster, upheaval, queue="work"):
    """After the block, a's queue has a leader that knows only what was replicated and stored."""
    if upheaval == "snapshot":
        cluster.kill("c")
    yield
    await asyncio.sleep(0.1)  # Acks and nacks commit.
    if upheaval == "failover":
        cluster.power_cut("a")
        await cluster.leader_of(queue, other_than="a")
    elif upheaval == "power cut":
        cluster.power_cut("abc")
        await cluster.restart("abc")
        await cluster.settled(queue)
    else:
        await asyncio.sleep(3)  # An idle replica checkpoints.
        before = cluster.history(queue).snapshots_installed
        await cluster.restart("c")
        await cluster.until_shown(queue, synchronised=["a", "b", "c"])
        assert cluster.history(queue).snapshots_installed > before
        call, heir = cluster["b"].node.forwarders.call_leader, cluster["c"].node.id
        await cluster["b"].host.spawn(call(HAND_OVER(cluster.queue_id(queue), heir)))
        await cluster.until_shown(queue, leader="c", state="running")


async def take_all(queue, idle=1):
    taken = []
    async with queue.consume(idle=idle) as messages:
        async for message in messages:
            taken.append(message)
            await message.ack()
    return taken


async def bodies(queue, idle=1):
    return b"".join(message.body for message in await take_all(queue, idle))


def letters(text):
    return [bytes([letter]) for letter in text]


def numbered(count):
    return [b"%d " % number for number in range(count)]


async def publish_each(queue, messages):
    """(body, properties) pairs, in order and without waiting between them."""
    await asyncio.gather(*(queue.publish(body, **properties) for body, properties in messages))
