"""`x-order-key`: one message of a key at a time, in order, while other keys flow."""

import asyncio
import sys
from collections import defaultdict
from contextlib import contextmanager

import pytest

from broker.client import BrokerError, PublishRefused
from tests.simulator.cluster import story
from tests.simulator.upheavals import (
    SHORT_LOG,
    bodies,
    declare,
    every_type,
    every_upheaval,
    followed_by,
    letters,
    numbered,
    publish_each,
    replicated,
    take_all,
)


async def publish_keyed(queue, text):
    """Each word is a message, whose key is its first letter."""
    await publish_each(queue, [(word.encode(), {"order_key": word[0]}) for word in text.split()])


async def get_all(queue):
    held = {}
    while message := await queue.get():
        held[message.body.decode()] = message
    return held


@every_type
@story()
async def test_only_the_first_of_each_key_goes_out(cluster, kind):
    work = await declare(cluster, kind, max_priority=5, delivery_limit=1)
    await publish_keyed(work, "a1 a2 b1 a3 b2 c1 c2")
    await work.publish(b"a4", order_key="a", priority=5)
    await work.publish_many([b"x", b"y"])
    held = await get_all(work)
    assert list(held) == ["a1", "b1", "c1", "x", "y"]
    await held["a1"].ack()
    await held["b1"].nack(requeue=False)
    await held["c1"].nack()
    await asyncio.sleep(0.1)
    held = await get_all(work)
    assert list(held) == ["a2", "b2", "c1"]
    await held["c1"].nack()  # Its last attempt.
    await asyncio.sleep(0.1)
    assert list(await get_all(work)) == ["c2"]


@every_type
@story()
async def test_auto_ack_expiry_limits_and_purge_release_a_key(cluster, kind):
    work = await declare(cluster, kind, max_length=3)
    await work.publish_many(letters(b"abcde"), order_key=7)
    async with work.consume(auto_ack=True, idle=1) as messages:
        assert b"".join([message.body async for message in messages]) == b"cde"
    for body, expiration in (b"f", 500), (b"g", None), (b"h", 100):
        await work.publish(body, order_key="7", expiration=expiration)
    await asyncio.sleep(1)
    held = await work.get()
    assert held.body == b"g"
    await work.publish_many(letters(b"ij"), order_key=7)
    assert await work.purge() == 2
    await work.publish(b"k", order_key=7)
    assert await work.get() is None
    await held.nack()
    assert await work.purge() == 2
    await work.publish(b"l", order_key=7)
    assert await bodies(work) == b"l"


@story()
async def test_a_limit_counts_those_behind_a_key(cluster):
    work = await declare(cluster, "quorum", max_length=2, overflow="reject-publish")
    await publish_keyed(work, "a1 a2")
    with pytest.raises(PublishRefused, match="full"):
        await work.publish(b"b1")


@every_type
@story()
async def test_a_delay_or_a_back_off_holds_back_its_own_key(cluster, kind):
    work = await declare(cluster, kind, retry_backoff=[3000])
    await work.publish(b"a1", order_key="a", delay=6000)
    await publish_keyed(work, "a2 b1 b2 c1")
    await work.publish(b"c2", order_key="c", delay=1500)
    await work.publish(b"a3", order_key="a", delay=100)
    await (await work.get()).nack()
    assert await bodies(work, idle=5) == b"c1c2b1b2a1a2a3"


@story()
async def test_a_key_is_not_released_before_the_ack_is_committed(cluster):
    work = await declare(cluster, "quorum")
    await publish_keyed(work, "a1 a2")
    async with work.consume() as messages:
        first = await anext(messages)
        for name in "bc":
            cluster[name].disk.stall()
        await first.ack()
        following = cluster.background(anext(messages))
        await asyncio.sleep(1)
        assert not following.done()
        for name in "bc":
            cluster[name].disk.resume()
        assert (await following).body == b"a2"


@every_upheaval
@story(**SHORT_LOG)
async def test_keys_outlive_their_leader_and_a_backlog_is_not_flagged(cluster, kind, upheaval):
    work = await declare(cluster, kind)
    async with followed_by(cluster, upheaval):
        async with work.consume() as messages:
            await work.publish_many(numbered(30), order_key="a")
            first = await anext(messages)
        await first.nack()
        await work.publish(bytes(2000), order_key="b")
    held = await get_all(work)
    assert list(held) == ["0 ", "\0" * 2000] and held["0 "].redelivered
    await held["0 "].ack()
    rest = await take_all(work)
    assert [(m.body, m.redelivered) for m in rest] == [(body, False) for body in numbered(30)[1:]]


@replicated
@story()
async def test_a_failover_does_not_flag_the_successor_of_every_key(cluster, kind):
    work = await declare(cluster, kind)
    await publish_each(work, [(b"", {"order_key": number % 200}) for number in range(400)])
    async with followed_by(cluster, "failover"), work.consume(prefetch=10) as messages:
        for _ in range(200):
            await (await anext(messages)).ack()
    flags = [message.redelivered for message in await take_all(work)]
    assert len(flags) == 200 and sum(flags) < 60


@replicated
@story(seeds=2)
async def test_competing_consumers_keep_the_order_through_retries_and_a_failover(cluster, kind):
    work = await declare(cluster, kind, retry_backoff=[0, 30])
    await publish_each(work, [(b"%d" % (n // 4), {"order_key": n % 4}) for n in range(80)])
    begun, busy = defaultdict(list), set()

    async def serve(node):
        async with (await cluster.client(node)).queue("work").consume(prefetch=1, idle=5) as stream:
            async for message in stream:
                key = message.headers["x-order-key"]
                assert key not in busy or kind == "mirrored"  # Whose failover requeues them.
                busy.add(key)
                begun[key].append(int(message.body))
                await asyncio.sleep(cluster.random.uniform(0, 0.02))
                busy.discard(key)
                await (message.nack() if cluster.random.random() < 0.2 else message.ack())

    serving = asyncio.gather(*map(serve, "bbc"))
    await cluster.until(lambda: len(begun[0]) > 3)
    cluster.power_cut("a")
    await serving
    for key in range(4):
        assert begun[key] == sorted(begun[key]) and set(begun[key]) == set(range(20))


@contextmanager
def engine_lines():
    """A list that gains an item for each line that runs in the queue engine."""
    lines, before = [], sys.gettrace()

    def count(*_):
        lines.append(None)
        return count

    def enter(frame, *_):
        path = frame.f_code.co_filename
        return count if "broker/queues/" in path or path.endswith("broker/ranges.py") else None

    sys.settrace(enter)
    try:
        yield lines
    finally:
        sys.settrace(before)


@story(nodes=2)
async def test_a_blocked_keys_backlog_adds_no_work_for_the_others(cluster):
    async def cost(name, backlog):
        work = await declare(cluster, "classic", name)
        async with work.consume() as messages:
            # Another key's messages in between leave the backlog in as many pieces as can be.
            keys = [key for number in range(backlog) for key in ("stuck", number)]
            await publish_each(work, [(b"", {"order_key": key}) for key in keys])
            await anext(messages)
            for _ in range(backlog):
                await (await anext(messages)).ack()
            await asyncio.sleep(5)
            with engine_lines() as lines:
                for _ in range(10):
                    await work.publish_many([b"1", b"2"], order_key="free")
                    for _ in range(2):
                        await (await anext(messages)).ack()
        return len(lines)

    assert 0 < await cost("long", 1500) < 1.2 * await cost("short", 5)


@story(nodes=2)
async def test_invalid_keys_are_refused(cluster):
    work = await declare(cluster, "classic")
    for value in "", b"", None, 1.5, True, ["a"], {}:
        with pytest.raises(BrokerError, match=r"invalid x-order-key .* expected"):
            await work.publish(b"a", headers={"x-order-key": value})
    assert (await work.show())["messages"] == 0
