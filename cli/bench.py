"""`broker bench`. It does as little as it can for each message, so that it measures the broker."""

import asyncio
import math
import secrets
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import click

from broker.client import BrokerError, Consumer, Queue, QueueType, connect
from broker.config import MESSAGE_BYTES_CEILING

from .options import (
    QUEUE_TYPES,
    Seconds,
    ca_file_option,
    interrupt_on_termination,
    json_option,
    url_option,
)
from .output import Report, progress

_NUMBER = struct.Struct(">Q")
_DURATION_S = 10.0
_SILENCE_S_MAX = 30.0
_SAMPLES_MAX = 2**17
_PROGRESS_INTERVAL_S = 0.5


@click.command()
@click.option(
    "--type",
    "queue_type",
    type=QUEUE_TYPES,
    default="quorum",
    show_default=True,
    help="The type of queue.",
)
@click.option(
    "--size",
    type=click.IntRange(_NUMBER.size, MESSAGE_BYTES_CEILING),
    default=1024,
    metavar="BYTES",
    show_default=True,
    help="The size of a body.",
)
@click.option("--count", type=click.IntRange(1), metavar="N", help="Publish N messages.")
@click.option("--duration", type=Seconds(), help="Publish for this long. [default: 10]")
@click.option(
    "--in-flight",
    type=click.IntRange(1, 65535),
    default=1000,
    metavar="N",
    show_default=True,
    help="The most unconfirmed messages, and the consumer's prefetch.",
)
@click.option("--node", metavar="NAME", help="The node that leads the queue.")
@url_option
@ca_file_option
@json_option
def bench(
    queue_type: QueueType,
    size: int,
    count: int | None,
    duration: float | None,
    in_flight: int,
    node: str | None,
    url: str,
    ca_file: str | None,
    as_json: bool,
) -> None:
    """Measure throughput and latency.

    Publishes persistent messages with confirms to a queue of its own, while a consumer on a second
    connection acks them. Fails unless each arrives once and in order. Latency runs from publish to
    delivery.
    """
    import uvloop

    if count and duration:
        raise click.UsageError("give --count or --duration, not both")
    load = _Load(size, in_flight, count, math.inf if count else duration or _DURATION_S)

    async def measure() -> None:
        async with connect(url, ca_file=ca_file) as one, connect(url, ca_file=ca_file) as other:
            name = f"bench-{secrets.token_hex(4)}"
            try:
                queue = await one.declare_queue(name, type=queue_type, node=node)
                await load.run(queue, other.queue(name))
            except BaseException:
                with suppress(BrokerError):
                    await one.queue(name).delete()
                raise
            if left := await queue.delete():
                raise click.ClickException(f"{left} messages were left after all had been acked")

    interrupt_on_termination()
    uvloop.run(measure())
    _report(queue_type, load).show(as_json)


class _Load:
    """Numbered messages: each must arrive next, and the oldest send time is then its own."""

    def __init__(self, size: int, in_flight: int, count: int | None, duration_s: float) -> None:
        self.size = size
        self.in_flight = in_flight
        self.received = 0
        self.seconds = 0.0
        self.latencies_s: list[float] = []  # Evenly spread over the run.
        self._count = count  # With a duration, known once the last message is made.
        self._duration_s = duration_s
        self._sent_at: deque[float] = deque()

    async def run(self, target: Queue, source: Queue) -> None:
        with progress("Measuring") as update:
            async with source.consume(prefetch=self.in_flight, idle=_SILENCE_S_MAX) as messages:
                started = perf_counter()
                tasks: list[asyncio.Task[Any]] = [
                    asyncio.create_task(target.publish_many(self._bodies(), window=self.in_flight)),
                    asyncio.create_task(self._receive(messages)),
                ]
                watcher = asyncio.create_task(self._watch(started, update))
                try:
                    await asyncio.gather(*tasks)
                finally:
                    for task in (*tasks, watcher):
                        task.cancel()
            self.seconds = perf_counter() - started  # Leaving `consume` committed the acks.

    def _bodies(self) -> Iterator[bytes]:
        padding = secrets.token_bytes(self.size - _NUMBER.size)
        pack, stamp = _NUMBER.pack, self._sent_at.append
        deadline = perf_counter() + self._duration_s
        number = 0
        while number != self._count:
            stamp(now := perf_counter())
            if now > deadline:
                self._count = number + 1
            yield pack(number) + padding
            number += 1

    async def _receive(self, messages: Consumer) -> None:
        unpack = _NUMBER.unpack_from
        next_sent_at = self._sent_at.popleft
        samples = self.latencies_s
        stride = 1
        async for message in messages:
            due = self.received
            if len(message.body) != self.size:
                raise click.ClickException(f"message {due} arrived with {len(message.body)} bytes")
            if (number := unpack(message.body)[0]) != due:
                raise click.ClickException(f"message {number} arrived when {due} was due")
            sent_at = next_sent_at()
            if not due % stride:
                if len(samples) == _SAMPLES_MAX:
                    del samples[1::2]
                    stride *= 2
                samples.append(perf_counter() - sent_at)
            await message.ack()
            self.received = due + 1
            if self.received == self._count:
                return
        raise click.ClickException(f"message {self.received} did not come in {_SILENCE_S_MAX:g} s")

    async def _watch(self, started: float, update: Callable[..., None]) -> None:
        while True:
            before = self.received
            then = perf_counter()
            await asyncio.sleep(_PROGRESS_INTERVAL_S)
            now = perf_counter()
            detail = f"{(self.received - before) / (now - then):,.0f} msg/s"
            if self.latencies_s:
                detail += f", latency {self.latencies_s[-1] * 1000:.1f} ms"
            if self._duration_s < math.inf:
                update(now - started, detail, self._duration_s)
            else:
                update(self.received, detail, self._count)


def _report(queue_type: str, load: _Load) -> Report:
    ordered = sorted(load.latencies_s)
    latency_ms = {
        f"p{rank}": round(ordered[len(ordered) * rank // 100] * 1000, 3) for rank in (50, 95, 99)
    }
    per_second = load.received / load.seconds
    result = {
        "type": queue_type,
        "size": load.size,
        "in_flight": load.in_flight,
        "messages": load.received,
        "seconds": round(load.seconds, 3),
        "per_second": round(per_second, 1),
        "latency_ms": latency_ms,
    }
    lines = [
        f"Queue:       {queue_type}, {load.size:,}-byte bodies, {load.in_flight:,} in flight",
        f"Delivered:   {load.received:,} in {load.seconds:.2f} s, each once and in order",
        f"Throughput:  {per_second:,.0f} msg/s ({per_second * load.size / 2**20:,.1f} MiB/s)",
        "Latency:     " + ", ".join(f"{rank} {ms:,.1f} ms" for rank, ms in latency_ms.items()),
    ]
    return Report(result, lines)
