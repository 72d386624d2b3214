"""What a client may ask for must not cost its node time or memory out of proportion."""

import asyncio

from broker.sessions import router as routing
from broker.sessions.ack_timeout import AckTimeout
from tests.simulator.cluster import story


@story(nodes=1)
async def test_a_short_ack_timeout_does_no_work_while_nothing_is_held(cluster, monkeypatch):
    ticks, tick = [], AckTimeout._tick
    monkeypatch.setattr(AckTimeout, "_tick", lambda self: ticks.append(tick(self)))
    queue = await (await cluster.client()).declare_queue("orders")
    async with queue.consume(arguments={"x-consumer-timeout": 100}) as messages:
        await queue.publish(b"1")
        await (await anext(messages)).ack()
        await asyncio.sleep(10)
    assert 0 < len(ticks) < 10


def the_router(cluster):
    sessions = cluster["a"].node.sessions
    routers = [channel._publisher.router for session in sessions for channel in session.channels]
    (used,) = [router for router in routers if router._targets]
    return used


@story(nodes=1)
async def test_a_channel_keeps_small_headers_and_not_large_ones(cluster):
    queue = await (await cluster.client()).declare_queue("orders")
    for width in 10, 20_000:
        for number in range(20):  # With CC, the headers are part of the cached route.
            await queue.publish(b"", headers={"CC": ["other"], "trace": f"{number:{width}}"})
    router = the_router(cluster)
    sizes = [len(headers) for _, headers in router._targets]
    assert len(sizes) == 20 and 0 < min(sizes) <= max(sizes) < 100
    assert 0 < len(router._table) < 100


@story(nodes=1)
async def test_a_channel_keeps_only_so_many_routes(cluster, monkeypatch):
    monkeypatch.setattr(routing, "_CACHED_MAX", 8)
    queue = await (await cluster.client()).declare_queue("orders")
    for number in range(20):
        await queue.publish(b"", headers={"CC": [f"key {number}"]})
    router = the_router(cluster)
    assert 0 < len(router._targets) <= 8 + 1
