"""Dead letters that cannot leave: they hold up no others, count, push back, and can be purged."""

import asyncio
from contextlib import nullcontext

import pytest

from broker.client import PublishRefused, Unavailable
from broker.queues.jobs import clearing, dead_letters
from broker.queues.wire import BATCH_BYTES_MAX, BATCH_MESSAGES_ENOUGH
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.upheavals import (
    TO_DEAD,
    bodies,
    declare,
    every_type,
    numbered,
    replicated,
    take_all,
)

FULL_AT_TEN = {"max_length": 10, "overflow": "reject-publish"}


async def publish_each(queue, count):
    """Returns how many were confirmed."""
    confirmed = 0
    for body in numbered(count):
        try:
            await queue.publish(body)
            confirmed += 1
        except PublishRefused:
            pass
    return confirmed


async def sorting_office(cluster):
    """A queue on a that dead-letters at once, to the queue that the routing key names."""
    work = await declare(cluster, "classic", message_ttl=0, dead_letter_exchange="")
    await work.bind("amq.fanout")
    return (await cluster.client("b")).exchange("amq.fanout")


@pytest.mark.parametrize("trouble", ["down", "paused", "stalled", "full"])
@story()
async def test_one_target_never_holds_up_another(cluster, trouble):
    limits = {"max_length": 0, "overflow": "reject-publish"} if trouble == "full" else {}
    for number in range(20):
        await declare(cluster, "classic", f"troubled-{number}", node="c", **limits)
    await cluster.declare("healthy", node="b")
    office = await sorting_office(cluster)
    harm = {"down": cluster.kill, "paused": cluster.pause}.get(trouble, lambda _: None)
    harm("c")
    if trouble == "stalled":
        cluster["c"].disk.stall()
    for number in range(20):
        await office.publish_many(numbered(300), routing_key=f"troubled-{number}")
    await office.publish(b"1", routing_key="healthy")
    await cluster.until_shown("healthy", via="b", messages=1, within_s=2)
    await cluster.until_shown("work", via="b", messages=6000, messages_dead_lettering=6000)


@story()
async def test_a_letter_that_can_never_fit_holds_up_none_that_can(cluster):
    small = await declare(
        cluster, "classic", "small", max_length_bytes=5, overflow="reject-publish"
    )
    office = await sorting_office(cluster)
    await office.publish_many([b"too large"] * 300 + [b"fits"], routing_key="small")
    assert await bodies(small) == b"fits"
    await small.delete()
    await cluster.until_shown("work", messages=0)


@replicated
@story(seeds=3)
async def test_letters_reach_a_slow_target_once_and_in_order_across_a_failover(cluster, kind):
    dead = await declare(cluster, "classic", "dead", node="b", **FULL_AT_TEN)
    work = await declare(cluster, kind, message_ttl=0, **TO_DEAD)
    await work.publish_many(numbered(100))
    taking = cluster.background(bodies(dead, idle=10))
    await asyncio.sleep(cluster.random.uniform(0, 0.1))
    cluster.power_cut("a")
    assert await taking == b"".join(numbered(100))


@every_type
@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx"])
@story()
async def test_stuck_letters_count_push_back_and_are_purged(cluster, kind, overflow):
    if kind == "quorum" and overflow != "drop-head":
        overflow = "drop-head"  # A quorum queue has no other that dead-letters.
    dead = await declare(cluster, "classic", "dead", node="c", **FULL_AT_TEN)
    work = await declare(cluster, kind, max_length=10, overflow=overflow, **TO_DEAD)
    assert await publish_each(work, 200) < 30
    shown = await work.show()
    assert 1 <= shown["messages_dead_lettering"] == shown["messages"] - shown["messages_ready"] < 10
    assert await work.purge() == shown["messages"]
    await dead.purge()
    await asyncio.sleep(5)
    assert (await work.show())["messages"] == (await dead.show())["messages"] == 0
    assert await publish_each(work, 10) == 10


@story()
async def test_two_full_queues_that_feed_each_other_move_once_one_is_consumed(cluster):
    to_work = TO_DEAD | {"dead_letter_routing_key": "work"}
    await declare(cluster, "classic", "dead", message_ttl=1000, **FULL_AT_TEN, **to_work)
    work = await declare(cluster, "classic", **FULL_AT_TEN, **TO_DEAD)
    unacked = []
    for _ in range(3):
        await work.publish_many(numbered(10))
        unacked += [await work.get() for _ in range(10)]
    await work.publish_many(numbered(10))
    for message in unacked:
        await message.nack(requeue=False)
    await asyncio.sleep(10)
    assert len((await bodies(work, idle=5)).split()) == 40


@replicated
@story(seeds=3)
async def test_a_purge_that_is_repeated_with_the_next_leader_reports_all_it_removed(cluster, kind):
    work = await declare(cluster, kind)
    await work.publish_many(numbered(50))
    state = cluster.replica("a", "work").machine
    purging = cluster.background(work.purge())
    await until_at_once(lambda: not state.queued, every_s=0.00005)
    cluster.network.cut("a", "b", drop=True)
    cluster.power_cut("a")
    assert await purging == 50


@pytest.mark.parametrize("verb", ["purge", "delete"])
@pytest.mark.parametrize("trouble", ["slow disk", "pause"])
@story()
async def test_a_purge_or_a_delete_drops_only_letters_that_are_stuck(cluster, verb, trouble):
    await declare(cluster, "classic", "full", node="b", max_length=0, overflow="reject-publish")
    await cluster.declare("healthy", node="c")
    office = await sorting_office(cluster)
    await office.publish(b"stuck", routing_key="full")
    if trouble == "pause":
        cluster.pause("c")
        cluster.loop.call_later(2.5, cluster.resume, "c")
    else:  # It takes longer than any one call may.
        cluster["c"].disk.latency_s = (0.5, 0.5)
    await office.publish_many(numbered(6000), routing_key="healthy")
    assert await cluster.call(f"queue.{verb}", via="b", name="work") == 1
    await cluster.until_shown("healthy", via="b", messages=6000)


async def stall_the_disk_under_8000_letters(cluster):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    await work.publish_many(numbered(8000))
    await cluster.restart("a")  # So that the bodies have to be read.
    await cluster.settled("work")
    cluster["c"].disk.latency_s = (0.1, 0.11)
    await cluster.call("policy.set", name="p", pattern="work", definition={"max-length": 0})
    cluster.loop.call_later(0.3, cluster["a"].disk.stall)


@pytest.mark.parametrize("verb", ["purge", "delete"])
@story()
async def test_letters_that_wait_for_their_own_disk_are_not_stuck(cluster, verb):
    await stall_the_disk_under_8000_letters(cluster)
    cluster.loop.call_later(7.3, cluster["a"].disk.resume)
    assert await cluster.call(f"queue.{verb}", via="b", name="work") == 0
    assert (await cluster.show("dead", via="b"))["messages"] == 8000


@pytest.mark.parametrize("verb", ["purge", "delete"])
@story()
async def test_a_purge_or_a_delete_gives_up_on_a_disk_that_never_answers(cluster, verb):
    await stall_the_disk_under_8000_letters(cluster)
    client = await cluster.client("b", timeout=1000)
    with pytest.raises(Unavailable) if verb == "purge" else nullcontext():
        await asyncio.wait_for(getattr(client.queue("work"), verb)(), 60)


@pytest.mark.parametrize("verb", ["purge", "delete"])
@story()
async def test_letters_that_wait_for_a_turn_are_not_stuck(cluster, verb, monkeypatch):
    monkeypatch.setattr(dead_letters, "TURNS", 1)
    for name, node in [*((f"stalled-{n}", "c") for n in range(16)), ("healthy", "b")]:
        await (await declare(cluster, "classic", name, node=node)).bind("amq.fanout")
    work = await declare(cluster, "classic", dead_letter_exchange="amq.fanout")
    await work.publish_many(numbered(10))
    await cluster.call("policy.set", name="p", pattern="work", definition={"message-ttl": 1000})
    cluster["c"].disk.stall()
    await cluster.until_shown("work", messages_dead_lettering=10)
    await cluster.call(f"queue.{verb}", via="b", name="work")
    assert (await cluster.show("healthy", via="b"))["messages"] == 10


@pytest.mark.parametrize("verb", ["purge", "delete"])
@pytest.mark.parametrize("held_by", ["no route", "a full target"])
@story()
async def test_letters_that_are_taking_a_new_route_are_not_stuck(cluster, verb, held_by):
    count = 60 * BATCH_MESSAGES_ENOUGH
    rejects = {"overflow": "reject-publish"}
    healthy = await declare(cluster, "classic", "healthy", node="b")
    full = await declare(cluster, "classic", "full", node="c", max_length=1, **rejects)
    await full.publish(b"x")
    if held_by == "a full target":
        await full.bind("amq.fanout")
    keeps = {"dead_letter_exchange": "amq.fanout", "dead_letter_strategy": "at-least-once"}
    work = await declare(cluster, "classic", message_ttl=0, **keeps, **rejects)
    await work.publish_many([b"x"] * count)
    await asyncio.sleep(3)
    await healthy.bind("amq.fanout")
    await full.unbind("amq.fanout")
    cluster["c"].disk.latency_s = (0.05, 0.06)
    target = cluster["b"].node.led_queues.led[cluster.queue_id("healthy")]
    await cluster.until(lambda: target.state.queued)
    assert await cluster.call(f"queue.{verb}", via="b", name="work") == 0
    assert (await cluster.show("healthy", via="b"))["messages"] == count


async def with_stuck_letters(cluster, count):
    await declare(cluster, "classic", "healthy", node="b")
    full = await declare(cluster, "classic", "full", max_length=0, overflow="reject-publish")
    work = await declare(cluster, "classic", message_ttl=0, dead_letter_exchange="amq.direct")
    await work.bind("amq.fanout")
    for key in "work", "last":
        await full.bind("amq.direct", routing_key=key)
    await work.publish_many([b"x"] * count)
    return work


async def reroute_one_more_letter(cluster, after_s):
    client = await cluster.client("b")
    await client.exchange("amq.fanout").publish(b"y", routing_key="last")
    await asyncio.sleep(after_s)
    await client.queue("healthy").bind("amq.direct", routing_key="last")
    await client.queue("full").unbind("amq.direct", routing_key="last")


@pytest.mark.parametrize("verb", ["purge", "delete"])
@story()
async def test_a_letter_with_a_new_route_is_not_stuck_behind_those_without(cluster, verb):
    count = 2 * BATCH_MESSAGES_ENOUGH
    await with_stuck_letters(cluster, count)
    await reroute_one_more_letter(cluster, after_s=3)
    assert await cluster.call(f"queue.{verb}", via="b", name="work") == count
    assert (await cluster.show("healthy", via="b"))["messages"] == 1


@pytest.mark.parametrize("after_s", [1.2, 2.2])
@story()
async def test_a_letter_takes_its_new_route_though_two_purges_overlap(
    cluster, after_s, monkeypatch
):
    monkeypatch.setattr(clearing, "LETTERS_PER_SLICE", BATCH_MESSAGES_ENOUGH)
    count = 12 * BATCH_MESSAGES_ENOUGH
    work = await with_stuck_letters(cluster, count)
    await asyncio.sleep(3)
    await cluster.restart("a")  # So that the first purge takes letters while they are being read.
    await cluster.settled("work")
    await asyncio.sleep(3)
    cluster["a"].disk.latency_s = (0.2, 0.21)
    first = asyncio.create_task(work.purge())
    await asyncio.sleep(0.5)
    await reroute_one_more_letter(cluster, after_s)
    assert sum(await asyncio.gather(first, work.purge())) == count
    assert (await cluster.show("healthy", via="b"))["messages"] == 1


@pytest.mark.parametrize("verb", ["purge", "delete"])
@pytest.mark.parametrize(
    ("trouble", "after_s"), [("stalled", 3.1), ("stalled", 7), ("full, then stalled", 3.4)]
)
@story()
async def test_letters_with_a_new_route_do_not_wait_for_their_old_target(
    cluster, verb, trouble, after_s
):
    healthy = await declare(cluster, "classic", "healthy", node="b")
    old = await declare(cluster, "classic", "old", node="c", **FULL_AT_TEN)
    await old.bind("amq.fanout")
    work = await declare(cluster, "classic", message_ttl=0, dead_letter_exchange="amq.fanout")
    if trouble == "stalled":
        cluster["c"].disk.stall()
    else:
        await old.publish_many(numbered(10))
    await work.publish_many(numbered(10))
    await asyncio.sleep(after_s)
    await healthy.bind("amq.fanout")
    await old.unbind("amq.fanout")
    cluster["c"].disk.stall()
    assert await cluster.call(f"queue.{verb}", via="b", name="work") == 0
    assert (await cluster.show("healthy", via="b"))["messages"] == 10


@story()
async def test_a_stuck_letter_is_retried_by_the_bindings_of_that_moment(cluster):
    healthy = await declare(cluster, "classic", "healthy", node="b")
    old = await declare(cluster, "classic", "old", node="c", **FULL_AT_TEN)
    await old.bind("amq.fanout")
    await old.publish_many(numbered(10))
    work = await declare(cluster, "classic", message_ttl=0, dead_letter_exchange="amq.fanout")
    await work.publish_many(numbered(10))
    await asyncio.sleep(3.5)  # Between two tries.
    await healthy.bind("amq.fanout")
    await old.unbind("amq.fanout")
    await old.purge()
    assert await bodies(healthy, idle=2) == b"".join(numbered(10))
    assert (await old.show())["messages"] == 0


@story()
async def test_a_purge_of_letters_with_no_route_ends_though_definitions_keep_changing(cluster):
    count = 60 * BATCH_MESSAGES_ENOUGH
    other = await declare(cluster, "classic", "other")
    keeps = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    work = await declare(cluster, "classic", message_ttl=0, **keeps, **TO_DEAD)
    await work.publish_many([b"x"] * count)

    async def churn():
        while True:
            await other.bind("amq.fanout")
            await asyncio.sleep(0.2)
            await other.unbind("amq.fanout")

    cluster.background(churn())
    await asyncio.sleep(1.2)
    assert await asyncio.wait_for(work.purge(), 10) == count


# The larger fills a batch once it has its history.
@pytest.mark.parametrize("large_bytes", [100, BATCH_BYTES_MAX - 100])
@story()
async def test_a_small_letter_does_not_overtake_one_that_found_no_room(cluster, large_bytes):
    limits = {"max_length_bytes": large_bytes + 10, "overflow": "reject-publish"}
    tight = await declare(cluster, "classic", "tight", **limits)
    await cluster.declare("other")
    await tight.publish(b"0" * 20)
    office = await sorting_office(cluster)
    cluster["a"].disk.stall()  # So that they die together.
    sent = [(b"1" * large_bytes, "tight"), (b"x", "other"), (b"2", "tight")]
    publishing = asyncio.gather(*(office.publish(body, routing_key=key) for body, key in sent))
    await asyncio.sleep(0.5)
    cluster["a"].disk.resume()
    await publishing
    await asyncio.sleep(2)
    assert [message.body[:1] for message in await take_all(tight, idle=3)] == [b"0", b"1", b"2"]
