"""`x-delay`, `x-retry-backoff` and `nack(delay=...)`: never early, and in nobody's way."""

import asyncio

import pytest

from broker.client import BrokerError, PreconditionFailed, PublishRefused
from broker.queues.leader import timetable
from broker.queues.replicated import table
from tests.simulation.steps.traffic import SEGMENT_BYTES, SMALL_FILES, pass_fifty_segments
from tests.simulator.cluster import story
from tests.simulator.upheavals import (
    SHORT_LOG,
    TO_DEAD,
    bodies,
    declare,
    every_type,
    every_upheaval,
    followed_by,
    numbered,
    publish_each,
    replicated,
    take_all,
)


async def arrives(cluster, messages, body, at_s):
    message = await anext(messages)
    assert message.body == body
    assert at_s <= cluster.loop.time() < at_s + 0.2
    return message


@every_type
@story()
async def test_each_comes_at_its_time_and_is_counted_apart(cluster, kind):
    work = await declare(cluster, kind)
    began = cluster.loop.time()
    delays = {b"d": 70_000, b"c": "2000", b"a": 0, b"b": 1000.0}
    await publish_each(work, [(body, {"headers": {"x-delay": ms}}) for body, ms in delays.items()])
    await cluster.until_shown("work", messages=4, messages_ready=1, messages_delayed=3)
    async with work.consume() as messages:
        for body, after_s in (b"a", 0), (b"b", 1), (b"c", 2), (b"d", 70):
            assert not (await arrives(cluster, messages, body, began + after_s)).redelivered


@every_upheaval
@story(**SHORT_LOG)
async def test_delays_and_back_offs_outlive_their_leader(cluster, kind, upheaval):
    work = await declare(cluster, kind, retry_backoff=[40_000, 1000])
    async with followed_by(cluster, upheaval):
        await work.publish(b"retried" * 300)
        message, began = await work.get(), cluster.loop.time()
        await message.nack()
        await work.publish_many(numbered(50), delay=50_000)
    await cluster.until_shown("work", messages=51, messages_delayed=51)
    async with work.consume() as messages:
        again = await arrives(cluster, messages, message.body, began + 40)
        assert again.headers["x-delivery-count"] == 1
        await again.nack()
        await arrives(cluster, messages, message.body, began + 41)
        for body in numbered(50):
            assert not (await arrives(cluster, messages, body, began + 50)).redelivered


@pytest.mark.parametrize("fails_over", [False, True])
@story()
async def test_equal_delays_keep_their_order_among_others(cluster, monkeypatch, fails_over):
    monkeypatch.setattr(table, "PAGE_BITS", 2)
    for module in table, timetable:
        monkeypatch.setattr(module, "PAGES_PER_SLICE", 1)
    work = await declare(cluster, "quorum")
    sent = []
    for body in numbered(60):
        other_ms = cluster.random.choice([cluster.random.randrange(4900, 5000), 3_600_000])
        sent += [(body, {"delay": 5000}), (b"", {"delay": other_ms})]
    await publish_each(work, sent)
    if fails_over:
        await asyncio.sleep(4.9)
        cluster.kill("a")
    assert await bodies(work, idle=10) == b"".join(numbered(60))


@story(seeds=2)
async def test_a_delay_shorter_than_a_commit_keeps_its_order_too(cluster):
    work = await declare(cluster, "quorum")
    taking, publishes = cluster.background(bodies(work)), []
    for body in numbered(200):
        publishes.append(cluster.background(work.publish(body, delay=3)))
        await asyncio.sleep(0.0003)
    assert await taking == b"".join(numbered(200))


@story()
async def test_a_trickle_of_due_messages_does_not_starve_a_consumer(cluster):
    work = await declare(cluster, "quorum")
    # Each falls due ahead of all that are ready, sooner than a commit takes.
    await publish_each(work, [(b"", {"delay": 3000 - 2 * number}) for number in range(500)])
    for name in "bc":
        cluster.network.slow("a", name, delay_s=0.01)
    async with work.consume(prefetch=500) as messages:
        await anext(messages)
        assert (await work.show())["messages_delayed"] > 400


@every_type
@story()
async def test_a_ttl_starts_after_the_delay_and_runs_through_a_back_off(cluster, kind):
    work = await declare(cluster, kind, message_ttl=2000, retry_backoff=[60_000], **TO_DEAD)
    dead = await declare(cluster, kind, "dead")
    began = cluster.loop.time()
    await work.publish(b"a", delay=5000)
    await work.publish(b"b", delay=10_000)
    await (await cluster.until(work.get)).nack()
    async with dead.consume() as messages:  # Where they are not delayed again.
        await arrives(cluster, messages, b"a", began + 7)
        await arrives(cluster, messages, b"b", began + 12)


@every_type
@story()
async def test_with_a_ttl_of_zero_it_reaches_a_consumer_that_waits(cluster, kind):
    work = await declare(cluster, kind, message_ttl=0)
    await work.publish(b"caught", delay=3000)
    await work.publish(b"missed", delay=10_000)
    assert await bodies(work, idle=4) == b"caught"
    await cluster.until_shown("work", messages=0)


@every_type
@story()
async def test_limits_and_purge_count_delayed_messages(cluster, kind):
    work = await declare(cluster, kind, max_length=2)
    await work.publish_many([b"a", b"b", b"c"], delay=2000)
    await work.publish(b"d")
    assert await bodies(work, idle=3) == b"dc"
    full = await declare(cluster, kind, "full", max_length_bytes=2, overflow="reject-publish")
    await full.publish_many([b"a", b"b"], delay=2000)
    with pytest.raises(PublishRefused, match="full"):
        await full.publish(b"c")
    with pytest.raises(PreconditionFailed, match="not empty"):
        await full.delete(if_empty=True)
    assert await full.purge() == 2
    assert await bodies(full, idle=3) == b""


@story(**SMALL_FILES)
async def test_a_delayed_message_pins_no_dead_segments(cluster):
    work = await declare(cluster, "quorum")
    await work.publish(b"later", delay=15_000)
    await pass_fifty_segments(cluster, work)
    await asyncio.sleep(5)
    assert all(cluster[name].disk.used_bytes() < 3 * SEGMENT_BYTES for name in "abc")
    assert await bodies(work, idle=15) == b"later"


@every_type
@story()
async def test_each_attempt_waits_its_step_until_the_delivery_limit(cluster, kind):
    work = await declare(cluster, kind, retry_backoff=[1000, 0, 3000], delivery_limit=4, **TO_DEAD)
    dead = await declare(cluster, kind, "dead")
    await work.publish(b"a")
    async with work.consume(prefetch=1) as messages:
        message = await anext(messages)
        for wait_s in 1, 0, 3, 3:
            nacked = cluster.loop.time()
            await message.nack()
            if wait_s:
                await work.publish(b"passes")
                await (await arrives(cluster, messages, b"passes", nacked)).ack()
            message = await arrives(cluster, messages, b"a", nacked + wait_s)
        await message.nack()
    (letter,) = await take_all(dead)
    assert letter.headers["x-first-death-reason"] == "delivery_limit"


@every_type
@story()
async def test_a_nack_may_name_its_own_delay(cluster, kind):
    work = await declare(cluster, kind, retry_backoff=[60_000])
    await work.publish(b"a")
    async with work.consume() as messages:
        message = await anext(messages)
        for delay_ms in 0, 2500:
            nacked = cluster.loop.time()
            await message.nack(delay=delay_ms)
            message = await arrives(cluster, messages, b"a", nacked + delay_ms / 1000)


@replicated
@pytest.mark.parametrize("lead_s", [-0.05, 0, 0.001, 0.002])
@story()
async def test_a_nack_that_meets_a_failover_still_waits(cluster, kind, lead_s):
    work = await declare(cluster, kind, retry_backoff=[20_000])
    await work.publish(b"a", order_key="k")
    await work.publish(b"b")
    async with work.consume() as messages:
        first, second = await anext(messages), await anext(messages)
        cluster.loop.call_later(0.05 + lead_s, cluster.kill, "a")
        await asyncio.sleep(0.05)
        nacked = cluster.loop.time()
        await first.nack()
        await second.nack(delay=30_000)
        for body, wait_s in (b"a", 20), (b"b", 30):
            assert (await anext(messages)).body == body
            assert wait_s <= cluster.loop.time() - nacked < wait_s + 3


@story(nodes=2)
async def test_invalid_delays_are_refused(cluster):
    work = await declare(cluster, "classic")
    for value in "soon", "--5", 0.5, True, None, [1], 1 << 62, float("nan"):
        with pytest.raises(BrokerError, match=r"invalid x-delay .* expected 0 to"):
            await work.publish(b"a", headers={"x-delay": value})
    for value in [], [-1], 5, ["1"], [1] * 101:
        with pytest.raises(PreconditionFailed, match=r"x-retry-backoff.*a list of 1 to"):
            await declare(cluster, "classic", "other", retry_backoff=value)
    assert (await work.show())["messages"] == 0
    assert len(cluster["a"].node.metadata.catalog.queues) == 1
