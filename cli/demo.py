"""`broker demo`: a quorum queue outlives its leader."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from broker.client import Queue, connect
from broker.local_cluster import LocalCluster, LocalNode

from .options import interrupt_on_termination, json_option
from .output import Report, progress

_NODES = 3
_SILENCE_S_MAX = 30.0
_PROGRESS_EVERY = 1000


@click.command()
@click.option(
    "--count",
    type=click.IntRange(2),
    default=20_000,
    metavar="N",
    show_default=True,
    help="How many messages to publish.",
)
@json_option
def demo(count: int, as_json: bool) -> None:
    """Watch a cluster lose its leader and no message.

    Starts three nodes on free ports, publishes to a quorum queue, kills the leader halfway,
    consumes everything, and cleans up.
    """

    def say(text: str) -> None:
        if not as_json:
            click.echo(text)

    interrupt_on_termination()
    with (
        tempfile.TemporaryDirectory(prefix="broker-demo-") as directory,
        LocalCluster(Path(directory)) as local,
    ):
        for _ in range(_NODES):
            local.add()
        with progress("Starting three nodes"):
            local.found()
        say("Started " + ", ".join(f"{node.name} on port {node.port}" for node in local.nodes))
        result = asyncio.run(_lose_the_leader(local, count, say))
    Report(result, ["Stopped the nodes and deleted their data"]).show(as_json)


async def _lose_the_leader(
    local: LocalCluster, count: int, say: Callable[[str], None]
) -> dict[str, Any]:
    async with connect(local.url) as client:
        orders = await client.declare_queue("orders", type="quorum")
        leader = local.node((await orders.show())["leader"])
        say(f"Declared the quorum queue 'orders', led by {leader.name}")

        started = time.monotonic()
        with progress("Publishing", count) as update:
            confirmed = await orders.publish_many(_bodies(count, leader, update), window=1000)
        elapsed_s = time.monotonic() - started
        successor = (await orders.show())["leader"]
        say(f"Killed {leader.name} with SIGKILL halfway through publishing; {successor} took over")
        say(f"Published {confirmed:,} messages in {elapsed_s:.1f} s, all confirmed")

        await _consume_all(orders, count)
        if extra := (await orders.show())["messages"]:
            raise click.ClickException(f"the queue holds {extra} messages too many")
        say(f"Consumed {count:,} messages, in order: none lost, none doubled")
    return {"confirmed": confirmed, "consumed": count, "killed": leader.name, "leader": successor}


def _body(number: int) -> bytes:
    return b"order %d" % number


def _bodies(count: int, leader: LocalNode, update: Callable[[int, str], None]) -> Iterator[bytes]:
    for number in range(count):
        if number == count // 2:
            leader.kill()
        if number % _PROGRESS_EVERY == 0:
            update(number, "" if leader.running else f"{leader.name} is dead")
        yield _body(number)


async def _consume_all(orders: Queue, count: int) -> None:
    with progress("Consuming", count) as update:
        async with orders.consume(prefetch=1000, idle=_SILENCE_S_MAX) as messages:
            for number in range(count):
                message = await anext(messages, None)
                if message is None or message.body != _body(number):
                    raise click.ClickException(f"message {number} did not arrive in its turn")
                await message.ack()
                if number % _PROGRESS_EVERY == 0:
                    update(number, "")
