"""What a Python application gets: the bundled client here, and aio-pika on RabbitMQ.

Run as a module, this is the server of the RPC work, which has a process of its own.
"""

import asyncio
import itertools
import subprocess
import sys
import threading
import time
import uuid
from contextlib import asynccontextmanager

import aio_pika

from broker.client import blocking, connect
from tests.benchmarks.brokers import MiniBroker
from tests.benchmarks.report import Figure

BODY, WINDOW, CONCURRENCY = bytes(1024), 1000, 20
DIRECT = "amq.rabbitmq.reply-to"


class Bundled:
    @asynccontextmanager
    async def open(self, url, name, type):
        async with connect(url) as client:
            self.queue = await client.declare_queue(name, type=type)
            yield self

    async def publish(self, bodies):
        await self.queue.publish_many(bodies)

    async def work(self, handle, stop):
        await self.queue.serve(handle, concurrency=CONCURRENCY, stop=stop)

    async def echo(self):
        await self.queue.serve(lambda message: message.body)

    async def request(self, body):
        return (await self.queue.request(body)).body


class AioPika:
    """Each job in the quickest way that keeps confirms and acks."""

    @asynccontextmanager
    async def open(self, url, name, type):
        async with await aio_pika.connect(url) as connection:
            self.channel = await connection.channel(publisher_confirms=type == "quorum")
            await self.channel.set_qos(WINDOW)
            arguments = {"x-queue-type": type}
            self.queue = await self.channel.declare_queue(name, durable=True, arguments=arguments)
            self.send, self.replies = self.channel.default_exchange.publish, None
            yield self

    async def publish(self, bodies):
        async def one_at_a_time():
            for body in bodies:
                await self.send(aio_pika.Message(body, delivery_mode=2), self.queue.name)

        await asyncio.gather(*(one_at_a_time() for _ in range(WINDOW)))

    async def work(self, handle, stop):
        async def on_message(message):
            await handle(message)
            await message.ack()

        await self.queue.consume(on_message)
        await stop.wait()

    async def echo(self):
        async def on_request(request):
            reply = aio_pika.Message(request.body, correlation_id=request.correlation_id)
            await self.send(reply, request.reply_to, mandatory=False)
            await request.ack()

        await self.queue.consume(on_request)
        await asyncio.Future()

    async def request(self, body):
        if self.replies is None:
            self.replies = asyncio.Queue()
            route = await self.channel.get_queue(DIRECT, ensure=False)
            await route.consume(self.replies.put, no_ack=True)
        request = aio_pika.Message(body, reply_to=DIRECT, correlation_id="1", expiration=30)
        await self.send(request, self.queue.name)
        return (await self.replies.get()).body


def _url(broker):
    if isinstance(broker, MiniBroker):
        return broker.cluster.nodes[0].url
    return f"amqp://guest:guest@127.0.0.1:{broker.amqp_ports[0]}/"


def _open(url, name, type):
    return (AioPika if url.startswith("amqp") else Bundled)().open(url, name, type)


async def _fill_and_work(url, name, seconds):
    async def handle(message):
        if next(handled) == count:
            times.append(time.perf_counter())
            stop.set()

    async with _open(url, name, "quorum") as client:
        times, sent, handled = [time.perf_counter()], itertools.count(), itertools.count(1)
        in_time = itertools.takewhile(
            lambda _: time.perf_counter() < times[0] + seconds, itertools.repeat(BODY)
        )
        await client.publish(body for body, _ in zip(in_time, sent, strict=False))
        times.append(time.perf_counter())
        count, stop = next(sent), asyncio.Event()
        await client.work(handle, stop)
    return count / (times[1] - times[0]), count / (times[2] - times[1])


def _on_threads(url, name, count):
    handled, stop = itertools.count(1), threading.Event()
    with blocking.connect(url) as client:
        queue = client.queue(name)
        queue.publish_many([BODY] * count)
        began = time.perf_counter()
        queue.serve(lambda _: next(handled) == count and stop.set(), concurrency=4, stop=stop)
        return count / (time.perf_counter() - began)


def workers(broker, plan):
    url, name = _url(broker), uuid.uuid4().hex
    try:
        published, served = asyncio.run(_fill_and_work(url, name, plan.seconds / 2))
        figures = {
            Figure("`publish_many` to a quorum queue (msg/s)", at_least=5): published,
            Figure("`serve` with a trivial handler (msg/s)", at_least=5): served,
        }
        if isinstance(broker, MiniBroker):
            figures["`serve` on threads (msg/s)"] = _on_threads(url, name, 20_000)
        return figures
    finally:
        broker.api(f"queues/%2F/{name}", "DELETE")


async def _ask(url, name, seconds):
    async with _open(url, name, "classic") as client:
        await client.request(b"is the server up?")
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            assert await client.request(body := b"%d" % count) == body
            count += 1
        return count / (time.perf_counter() - began)


def requests(broker, plan):
    url, name = _url(broker), uuid.uuid4().hex
    server = subprocess.Popen([sys.executable, "-m", __name__, url, name])
    try:
        rate = asyncio.run(_ask(url, name, plan.seconds))
    finally:
        server.kill()
        server.wait()
        broker.api(f"queues/%2F/{name}", "DELETE")
    return {Figure("`request`, one at a time (round trips/s)", at_least=2): rate}


WORK = [workers, requests]


async def _echo(url, name):
    async with _open(url, name, "classic") as client:
        await client.echo()


if __name__ == "__main__":
    asyncio.run(_echo(*sys.argv[1:]))
