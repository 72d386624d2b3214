"""Peek changes nothing. Redrive loses and doubles nothing."""

import asyncio

import pytest

from broker.catalog.commands import DeleteQueue
from broker.client import NotFound, PreconditionFailed, Unavailable
from broker.hosting.led_queues import DISCARD
from broker.queues.jobs import browsing
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.upheavals import (
    SHORT_LOG,
    TO_DEAD,
    bodies,
    declare,
    every_type,
    every_upheaval,
    followed_by,
    letters,
    numbered,
    replicated,
    take_all,
)


@every_type
@story()
async def test_peek_shows_the_order_of_delivery_and_changes_nothing(cluster, kind):
    work = await declare(cluster, kind, max_priority=5)
    assert await work.peek() == []
    await work.publish_many([b"held", b"b"])
    await work.get()
    await (await work.get()).nack()
    await work.publish(b"e", delay=5000)
    await work.publish_many([b"c", b"d"], order_key="k")
    await work.publish(b"a", priority=5)
    await asyncio.sleep(1)
    log = cluster.replica("a", "work").log
    last_index, states = log.last_index, ["ready", "ready", "ready", "behind", "delayed"]
    expected = list(zip(letters(b"abcde"), states, [False, True, False, False, False], strict=True))
    for position in range(7):
        for count in 1, 2, 9:
            peeked = [
                (m.body, m.state, m.redelivered) for m in await work.peek(count, position=position)
            ]
            assert peeked == expected[position : position + count]
    assert log.last_index == last_index
    taken = [(message.body, message.redelivered) for message in await take_all(work, idle=6)]
    assert taken == [(body, redelivered) for body, _, redelivered in expected]


@every_upheaval
@story(segment_bytes_max=100_000, checkpoint_bytes=100_000)
async def test_peek_reaches_any_position_of_a_backlog_on_disk(cluster, kind, upheaval):
    work = await declare(cluster, kind)
    sent = [body * 100 for body in numbered(3000)]
    async with followed_by(cluster, upheaval):
        await work.publish_many(sent, window=500)
    for position, count in (2990, 20), (1020, 10), (0, 3000), (3000, 1), (1 << 63, 1):
        peeked = [message.body for message in await work.peek(count, position=position)]
        assert peeked == sent[position : position + count]


async def fill_dead(cluster, kind, sent, **options):
    """`dead`, on a, gets these from `work`, on c."""
    work = await declare(cluster, kind, "work", "c", **TO_DEAD, **options)
    dead = await declare(cluster, kind, "dead")
    await reject(work, sent)
    await cluster.until_shown("dead", messages=len(sent))
    return work, dead


async def reject(queue, sent):
    async with queue.consume() as messages:
        for start in range(0, len(sent), 100):
            for _ in range(await queue.publish_many(sent[start : start + 100])):
                await (await anext(messages)).nack(requeue=False)


@every_type
@story()
async def test_each_goes_back_to_its_own_queue_and_the_homeless_stay(cluster, kind):
    work, dead = await fill_dead(cluster, kind, [b"a"])
    gone, other = [await declare(cluster, kind, name, **TO_DEAD) for name in ("gone", "other")]
    await reject(gone, [b"x"])
    await cluster.until_shown("dead", messages=2)
    await gone.delete()
    await dead.publish(b"y", headers=(await dead.peek())[0].headers)  # A copied history.
    await reject(other, letters(b"bcd"))
    await cluster.until_shown("dead", messages=6)
    done = await dead.redrive(3)
    assert (done.moved, done.skipped) == (3, 2)
    assert (await work.redrive()).moved == 0  # It is home already.
    (message,) = await take_all(work)
    assert (message.body, message.routing_key) == (b"a", "work")
    assert message.headers["x-death"][0]["reason"] == "rejected"
    assert (await bodies(other), await bodies(dead)) == (b"bc", b"xyd")


@every_type
@story()
async def test_it_ends_though_they_die_again(cluster, kind, monkeypatch):
    monkeypatch.setattr(browsing, "MESSAGES_MAX", 5)
    work, dead = await fill_dead(cluster, kind, numbered(30))

    async def reject_all():
        async with work.consume(idle=1) as messages:
            async for message in messages:
                await message.nack(requeue=False)

    rejecting, steps = cluster.background(reject_all()), []
    await dead.redrive(progress=lambda so_far: steps.append(so_far.moved))
    await rejecting
    assert steps == [5, 10, 15, 20, 25, 30]
    assert [m.headers["x-death"][0]["count"] for m in await take_all(dead)] == [2] * 30


@replicated
@pytest.mark.parametrize("victim", "ac")
@story(seeds=4)
async def test_it_moves_exactly_its_count_though_a_leader_dies(cluster, kind, victim, monkeypatch):
    monkeypatch.setattr(browsing, "MESSAGES_MAX", 10)
    work, dead = await fill_dead(cluster, kind, numbered(50))
    redriving = cluster.background(dead.redrive(35))
    await asyncio.sleep(cluster.random.uniform(0, 0.03))
    assert not redriving.done()
    cluster.power_cut(victim)
    assert (await redriving).moved == 35
    assert await bodies(work, idle=5) == b"".join(numbered(35))
    assert await bodies(dead) == b"".join(numbered(50)[35:])


@every_type
@pytest.mark.parametrize("victims", ["b", "abc"])
@story(seeds=2)
async def test_one_that_is_cut_short_can_be_run_again(cluster, kind, victims, monkeypatch):
    monkeypatch.setattr(browsing, "MESSAGES_MAX", 10)
    work, dead = await fill_dead(cluster, kind, numbered(50))
    redriving = asyncio.ensure_future(dead.redrive())
    await asyncio.sleep(cluster.random.uniform(0, 0.02))
    assert redriving.cancel()
    cluster.power_cut(victims)
    await cluster.restart(victims)
    await cluster.settled("dead")
    await dead.redrive()
    assert (await bodies(work, idle=5), await bodies(dead)) == (b"".join(numbered(50)), b"")


@every_upheaval
@story(**SHORT_LOG)
async def test_those_bound_for_a_full_queue_get_there_in_the_end(cluster, kind, upheaval):
    work = await declare(
        cluster, kind, "work", "b", max_length=2, overflow="reject-publish", **TO_DEAD
    )
    dead = await declare(cluster, kind, "dead")
    async with followed_by(cluster, upheaval, "dead"):
        await reject(work, [b"a"])
        await work.publish_many([b"1", b"2"])
        await cluster.until_shown("dead", messages=1)
        with pytest.raises(Unavailable, match="will go back by themselves"):
            await dead.redrive(1)
        for _ in range(3):  # Its retries keep it from the checkpoint of an idle queue.
            await dead.publish(bytes(5000))
            await (await dead.get()).ack()
    assert await bodies(work, idle=5) == b"12a"
    await cluster.until_shown("dead", messages=0, messages_dead_lettering=0)


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx"])
@story()
async def test_one_whose_queue_is_deleted_under_it_stays(cluster, overflow):
    _, dead = await fill_dead(cluster, "classic", [b"a"], overflow=overflow)
    cluster["c"].disk.stall()
    redriving = cluster.background(dead.redrive())
    await cluster.until_shown("dead", messages_dead_lettering=1)
    deletion = DeleteQueue(cluster.queue_id("work"))  # Without asking its stalled leader.
    await cluster["a"].host.spawn(cluster["a"].node.metadata.change_catalog_eventually(deletion))
    await redriving
    assert await bodies(dead, idle=5) == b"a"


@story()
async def test_invalid_requests_are_refused(cluster):
    await fill_dead(cluster, "classic", [b"a"])
    for operation, arguments, reason in [
        ("queue.peek", {"position": -1}, "position"),
        ("queue.peek", {"count": 0}, "count"),
        ("queue.redrive", {"count": 0}, "count"),
        ("queue.redrive", {"cursor": "start"}, "cursor"),
    ]:
        with pytest.raises(PreconditionFailed, match=reason):
            await cluster.call(operation, name="dead", **arguments)
        with pytest.raises(NotFound):
            await cluster.call(operation, name="absent")
    assert (await cluster.show("dead"))["messages"] == 1


@replicated
@story()
async def test_a_discard_that_is_repeated_with_the_next_leader_reports_all_it_removed(
    cluster, kind
):
    work = await declare(cluster, kind)
    await work.publish(b"kept")
    await work.publish_many(numbered(5), message_id="poison")
    state = cluster.replica("a", "work").machine
    discarding = cluster.background(work.discard(message_id="poison"))
    await until_at_once(lambda: len(state.queued) <= 1, every_s=0.00005)
    cluster.network.cut("a", "b", drop=True)
    cluster.power_cut("a")
    assert await discarding == 5
    assert await bodies(work) == b"kept"


@story()
async def test_a_discard_does_not_count_a_message_that_was_acked_under_it(cluster):
    work = await declare(cluster, "classic")
    await work.publish_many(numbered(3))
    queued = cluster.replica("a", "work").machine.queued
    request = DISCARD(cluster.queue_id("work"), 0, queued.bounds[:])
    await (await work.get()).ack()
    await cluster.until(lambda: len(queued) == 2)
    assert await cluster["b"].host.spawn(cluster["b"].node.forwarders.call_leader(request)) == 2
