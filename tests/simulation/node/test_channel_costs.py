"""What a client may ask for must not cost its node time or memory out of proportion."""

import asyncio

from broker.node.channels.ack_timeout import AckTimeout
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
    assert len(ticks) < 10


@story(nodes=1)
async def test_a_channel_does_not_keep_large_headers(cluster):
    queue = await (await cluster.client()).declare_queue("orders")
    for number in range(20):
        await queue.publish(b"", headers={"trace": f"{number:20000}"})
    channels = [each for session in cluster["a"].node.sessions for each in session.channels]
    kept = [headers for each in channels for _, headers in each._publisher.router._targets]
    assert channels and sum(map(len, kept)) < 20_000


@story(nodes=1)
async def test_a_byte_limit_leaves_out_what_is_on_its_way_to_an_auto_ack_consumer(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("orders", arguments={"x-max-length-bytes": 3})
    async with queue.consume(auto_ack=True, prefetch=2, idle=1) as messages:
        await queue.publish_many([b"a", b"b", b"c", b"d", b"e", b"f"])
        assert b"".join([message.body async for message in messages]) == b"abdef"
