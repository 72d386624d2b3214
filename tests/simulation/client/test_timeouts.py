"""How calls end when their time is up."""

import asyncio
import gc

import pytest

from broker.client import (
    BrokerError,
    ConnectionFailed,
    PublishError,
    PublishRefused,
    PublishUnknown,
    Unavailable,
)
from broker.client.publisher import Batch
from tests.simulation.steps.messages import drain, numbered
from tests.simulator.cluster import story

CLIENT = ["client"]


@story(nodes=1)
async def test_each_call_ends_at_its_timeout_and_the_client_outlives_the_outage(cluster):
    client = await cluster.client(timeout=10)
    queue = await client.declare_queue("q")
    messages = await queue.consume().__aenter__()
    dial, dials = cluster.network.dial, []
    cluster.network.dial = lambda *target: dials.append(target) or dial(*target)
    cluster.pause("a")
    sent = asyncio.gather(queue.publish_many(numbered(5), window=3), return_exceptions=True)
    purge = asyncio.create_task(queue.purge())
    await asyncio.sleep(0.1)
    cluster.kill("a")
    killed_at = cluster.loop.now
    with pytest.raises(Unavailable, match="may or may not have happened"):
        await purge
    with pytest.raises(PublishRefused, match="no node can be reached: a:7670: connection refused"):
        await queue.publish(b"never sent")
    assert 10 <= cluster.loop.now - killed_at < 11
    assert len(dials) < 20 and not client.connected
    (error,) = await sent
    assert isinstance(error, PublishUnknown)
    assert (error.positions, error.unknown) == ([0, 1, 2, 3, 4], [0, 1, 2])
    for attempt in (
        queue.get,
        queue.show,
        queue.purge,
        lambda timeout: queue.bind("x", timeout=timeout),
    ):
        began_at = cluster.loop.now
        with pytest.raises(ConnectionFailed, match="connection refused"):
            await attempt(timeout=2)
        assert cluster.loop.now - began_at == pytest.approx(2, abs=0.1)
    await asyncio.sleep(1000)
    await cluster.restart("a")
    await queue.publish(b"later")
    assert client.connected
    assert (await anext(messages)).body == b"later"


@story(nodes=1)
async def test_publishes_that_time_out_in_a_long_outage_are_not_kept(cluster):
    client = await cluster.client(timeout=1)
    queue = await client.declare_queue("q")
    cluster.kill("a")
    await cluster.until(lambda: not client.connected)
    patient = asyncio.create_task(queue.publish(b"patient", timeout=None))
    for _ in range(50):
        with pytest.raises(PublishRefused):
            await queue.publish(b"hasty")
    assert sum(isinstance(each, Batch) and each.timeout_s == 1 for each in gc.get_objects()) < 3
    await cluster.restart("a")
    await patient
    assert await drain(queue) == [b"patient"]


@story()
async def test_publishes_that_time_out_at_a_node_keep_their_credit(cluster):
    await cluster.declare("q", type="quorum", node="a")
    queue = (await cluster.client("a", timeout=0.2)).queue("q")
    await queue.publish(b"first", timeout=5)
    for name in "bc":
        cluster.pause(name)
    outcomes = await asyncio.gather(
        *(queue.publish(bytes(4 << 20)) for _ in range(3)), return_exceptions=True
    )
    assert list(map(type, outcomes)) == [PublishUnknown, PublishUnknown, PublishRefused]
    with pytest.raises(PublishRefused):
        await queue.publish(b"no room")
    for name in "bc":
        cluster.resume(name)
    await queue.publish(b"last", timeout=20)
    assert [len(body) for body in await drain(queue)] == [5, 4 << 20, 4 << 20, 4]
    assert not cluster.logged("lost the connection", on=CLIENT)


@story(nodes=1)
async def test_a_publish_that_waits_out_its_timeout_in_an_alarm_is_withdrawn(cluster):
    client = await cluster.client(timeout=5)
    queue = await client.declare_queue("q")
    cluster.world.resident_bytes["a"] = 1 << 51
    await cluster.until(lambda: client.blocked)
    with pytest.raises(PublishRefused, match="holding publishes"):
        await queue.publish(b"withdrawn")
    waiting = asyncio.create_task(queue.publish(b"kept", timeout=None))
    del cluster.world.resident_bytes["a"]
    await waiting
    assert await drain(queue) == [b"kept"]


@story(nodes=1)
async def test_a_stream_may_last_longer_than_its_timeout(cluster):
    async def slowly():
        for body in numbered(5):
            await asyncio.sleep(3)
            yield body

    queue = await (await cluster.client(timeout=1)).declare_queue("q")
    assert await queue.publish_many(slowly()) == 5


@story(nodes=1)
async def test_leaving_during_an_outage_waits_for_one_timeout_in_all(cluster):
    client = await cluster.client(timeout=10)
    queue = await client.declare_queue("q")
    await queue.publish(b"0")
    with pytest.raises(ConnectionFailed):
        async with client, queue.consume() as messages:
            message = await anext(messages)
            cluster.kill("a")
            killed_at = cluster.loop.now
            await message.ack()
    assert cluster.loop.now - killed_at == pytest.approx(10, abs=0.5)


@story(nodes=1)
async def test_a_slow_stream_times_out_in_an_outage(cluster):
    queue = await (await cluster.client(timeout=30)).declare_queue("q")

    async def events():
        while True:
            yield b"event"
            await asyncio.sleep(1)

    cluster.kill("a")
    with pytest.raises(PublishError):
        await asyncio.wait_for(queue.publish_many(events()), 600)


@story(nodes=1)
async def test_cancelled_streams_are_not_kept_through_an_outage(cluster):
    client = await cluster.client(timeout=30)
    queue = await client.declare_queue("q")
    cluster.kill("a")
    await cluster.until(lambda: not client.connected)
    for _ in range(100):
        for publishing in queue.publish(b"single"), queue.publish_many([b"many"] * 10):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(publishing, 1)
    await asyncio.sleep(600)
    await cluster.restart("a")
    await cluster.until(lambda: client.connected)
    bodies = await drain(queue)
    assert (bodies.count(b"single"), bodies.count(b"many")) == (0, 0)


@story()
@pytest.mark.parametrize("how", ["leave", "close"])
async def test_leaving_keeps_to_its_timeout(cluster, how):
    await cluster.declare("q", node="a")
    client = await cluster.client("b", timeout=1)
    messages = await client.queue("q").consume().__aenter__()
    cluster.pause("a")
    began = cluster.loop.now
    await (client.close() if how == "close" else messages.__aexit__(None, None, None))
    assert cluster.loop.now - began < 2.5


@story()
async def test_gets_that_timed_out_do_not_hold_up_another_queue(cluster):
    await cluster.declare("silent", node="a")
    await cluster.declare("fine", node="b")
    client = await cluster.client("b", timeout=1)
    cluster.pause("a")
    await asyncio.sleep(10)
    assert await client.queue("fine").get() is None
    for _ in range(5):
        with pytest.raises(BrokerError):
            await client.queue("silent").get()
    assert await client.queue("fine").get(timeout=20) is None
