"""`x-dedup-window`: a message id is taken once."""

import asyncio

import pytest

from broker.client import PreconditionFailed, PublishRefused
from broker.protocol.message import MOVED_ROUTE, encode_route
from broker.queues.leader import intake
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
)


@every_type
@story()
async def test_a_repeat_is_confirmed_and_dropped_until_the_window_ends(cluster, kind):
    work = await declare(cluster, kind, dedup_window=10_000)
    ids = {b"a": "1", b"b": "1", b"c": None, b"d": None, b"e": "2", b"f": "", b"g": ""}
    await publish_each(work, [(body, {"message_id": each}) for body, each in ids.items()])
    assert await bodies(work) == b"acdefg"
    await asyncio.sleep(8)
    await (await cluster.client("c")).queue("work").publish(b"h", message_id="1")
    await asyncio.sleep(1.5)  # A repeat does not extend the window.
    await work.publish_many([b"i", b"j"], message_id="1")
    assert await bodies(work) == b"i"


@every_upheaval
@story(**SHORT_LOG)
async def test_the_window_outlives_its_leader(cluster, kind, upheaval):
    work = await declare(cluster, kind, dedup_window=600_000)
    async with followed_by(cluster, upheaval):
        await work.publish(bytes(2000), message_id="consumed")
        await (await work.get()).ack()
        await work.publish(b"a", message_id="waiting")
    for each in "consumed", "waiting", "new":
        await work.publish(each.encode(), message_id=each)
    assert await bodies(work) == b"anew"


@replicated
@story(seeds=2)
async def test_two_publishers_of_the_same_ids_meet_a_failover(cluster, kind):
    work = await declare(cluster, kind, dedup_window=600_000)

    async def publish_all(queue):
        for body in numbered(30):
            await queue.publish(body, message_id=body.decode())

    both = asyncio.gather(publish_all(work), publish_all((await cluster.client("c")).queue("work")))
    await asyncio.sleep(cluster.random.uniform(0.005, 0.03))
    assert not both.done()
    cluster.power_cut("a")
    await both
    assert await bodies(work) == b"".join(numbered(30))


@every_type
@story()
async def test_a_refusal_leaves_the_id_unused_and_a_repeat_needs_no_room(cluster, kind):
    work = await declare(
        cluster, kind, dedup_window=60_000, max_length=1, overflow="reject-publish"
    )
    await work.publish_many([b"a", b"a"], message_id="1")
    with pytest.raises(PublishRefused, match="full"):
        await work.publish(b"b", message_id="2")
    assert await bodies(work) == b"a"
    await work.publish(b"b", message_id="2")
    assert await bodies(work) == b"b"


@every_type
@story()
async def test_dead_letters_and_redriven_messages_are_no_repeats(cluster, kind):
    work = await declare(cluster, kind, dedup_window=60_000, **TO_DEAD)
    dead = await declare(cluster, kind, "dead", dedup_window=60_000)
    await work.publish(b"a", message_id="1")
    for _ in range(2):
        await (await work.get()).nack(requeue=False)
        await cluster.until_shown("dead", messages=1)
        await dead.redrive()
    assert await bodies(work) == b"a"


@story(nodes=2)
async def test_a_policy_sets_a_window_whose_memory_is_returned_when_idle(cluster, monkeypatch):
    monkeypatch.setattr(intake, "PRODUCER_IDLE_S", 10)
    work = await declare(cluster, "classic")
    await work.publish_many([b"a", b"b"], message_id="1")
    await cluster.call("policy.set", name="p", pattern="work", definition={"dedup-window": 1000})
    await work.publish_many([b"c", b"d"], message_id="1")
    assert await bodies(work) == b"abc"
    state = cluster.replica("a", "work").machine
    assert state.recent_ids
    await asyncio.sleep(10)
    assert not state.recent_ids


@story(nodes=1)
async def test_an_invalid_window_is_refused(cluster):
    for value in 0, -1, "soon", True, 1 << 62:
        with pytest.raises(PreconditionFailed, match="x-dedup-window"):
            await cluster.call("queue.declare", name="work", arguments={"x-dedup-window": value})
    assert not cluster["a"].node.metadata.catalog.queues


@story(nodes=1)
async def test_a_message_that_is_moved_out_and_back_is_no_duplicate_of_itself(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q", dedup_window=600_000)
    await queue.publish(b"out", message_id="a")
    waiting = await client.call("queue.next_waiting", name="q")
    await client.call("queue.remove_waiting", name="q", **waiting)
    moved = {"headers": {MOVED_ROUTE: encode_route("", "q")}}
    await queue.publish_many([b"repeat", (b"back", moved), b"repeat"], message_id="a")
    assert [message.body for message in await queue.peek(9)] == [b"back"]
