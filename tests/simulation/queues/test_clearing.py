"""A purge or a plain delete first passes on the dead letters that the queue owes."""

import asyncio

import pytest
from pamqp.commands import Basic

from broker.client import PreconditionFailed
from broker.queues.leader import backlog, overflow, timetable
from broker.queues.replicated import table
from tests.simulation.queues.test_queue_endings import exists
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.upheavals import TO_DEAD, declare, numbered, replicated


@story()
async def test_a_delete_straight_after_a_reject_lets_the_dead_letter_arrive(cluster):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    cluster["a"].disk.latency_s = (0.05, 0.1)
    await work.publish_many(numbered(500))
    async with work.consume(idle=1) as messages:
        for _ in range(500):
            await (await anext(messages)).nack(requeue=False)
    assert await work.delete() == 0
    assert (await cluster.show("dead"))["messages"] == 500


@replicated
@pytest.mark.parametrize("rejects_first", [True, False])
@story(seeds=4)
async def test_a_delete_during_a_failover_lets_the_dead_letter_arrive(cluster, kind, rejects_first):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, kind, **TO_DEAD)
    await work.publish_many([b"1", b"2"])
    held = await work.get()
    await (await cluster.client("a")).queue("work").get()  # The next leader awaits its claim.
    if rejects_first:
        await held.nack(requeue=False)
        await until_at_once(lambda: cluster.replica("a", "work").machine.outbox, every_s=0.00002)
    cluster.kill("a")
    await asyncio.sleep(0.01)
    if not rejects_first:
        await held.nack(requeue=False)
    await work.delete()
    assert (await cluster.show("dead", via="b"))["messages"] == 1


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@pytest.mark.parametrize("fault", ["pause", "cut"])
@story(seeds=2)
async def test_clearing_a_queue_passes_on_what_expired_while_its_node_was_away(
    cluster, clearing, fault
):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", message_ttl=5000, **TO_DEAD)
    await work.publish_many(numbered(3))
    if fault == "pause":
        cluster.pause("a")
        cluster.loop.call_later(13, cluster.resume, "a")
    else:
        cluster.cut("a", "bc")
        cluster.loop.call_later(13, cluster.heal)
    await asyncio.sleep(12)
    await getattr(work, clearing)()
    assert (await cluster.show("dead", via="b"))["messages"] == 3


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@pytest.mark.parametrize("heals_after_s", [2.8, 3.1, 3.4, 3.7])
@story(nodes=5)
async def test_clearing_a_queue_passes_on_a_letter_that_waits_for_the_lease(
    cluster, clearing, heals_after_s
):
    await cluster.declare("dead", node="b")
    work = await declare(cluster, "classic", **TO_DEAD)
    await work.publish(b"1")
    held = await work.get()
    cluster.cut("a", "cde")
    await asyncio.sleep(4)
    await held.nack(requeue=False)
    await asyncio.sleep(6)
    cluster.loop.call_later(heals_after_s, cluster.heal)
    await getattr(work, clearing)()
    assert (await cluster.show("dead", via="b"))["messages"] == 1


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story()
async def test_clearing_a_queue_passes_on_every_slice_of_its_overflow(cluster, clearing):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    count = 4 * backlog.MESSAGES_PER_SLICE
    await work.publish_many([b"x"] * count)
    cluster["a"].disk.latency_s = (0.1, 0.11)
    await cluster.call("policy.set", name="p", pattern="work", definition={"max-length": 0})
    await getattr(work, clearing)()
    assert (await cluster.show("dead"))["messages"] == count


@pytest.mark.parametrize("fails_over", [False, True])
@story()
async def test_a_purge_may_take_many_slow_commits(cluster, fails_over, monkeypatch):
    count = 40 << table.PAGE_BITS
    monkeypatch.setattr(table, "PAGES_PER_SLICE", 1)
    work = await declare(cluster, "quorum")
    await work.publish_many([b"x"] * count)
    client = await cluster.client("b", timeout=1000)
    for node in "abc":
        cluster[node].disk.latency_s = (0.4, 0.41)
    if fails_over:
        cluster.loop.call_later(3, cluster.kill, "a")
    assert await client.queue("work").purge() == count
    assert (await cluster.show("work", via="b"))["messages"] == 0


@pytest.mark.parametrize("fails_over", [False, True])
@story()
async def test_a_delete_waits_for_an_overflow_that_takes_many_slow_commits(
    cluster, fails_over, monkeypatch
):
    page = 1 << table.PAGE_BITS
    monkeypatch.setattr(table, "PAGES_PER_SLICE", 1)
    for module in backlog, overflow:
        monkeypatch.setattr(module, "MESSAGES_PER_SLICE", page)
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "quorum", **TO_DEAD)
    await work.publish_many([b"x"] * 40 * page)
    client = await cluster.client("b", timeout=1000)
    for node in "abc":
        cluster[node].disk.latency_s = (0.4, 0.41)
    await cluster.call(
        "policy.set", via="b", name="p", pattern="work", definition={"max-length": 0}
    )
    if fails_over:
        cluster.loop.call_later(3, cluster.kill, "a")
    await client.queue("work").delete()
    assert (await cluster.show("dead", via="b"))["messages"] == 40 * page


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story(seeds=3)
async def test_clearing_a_queue_passes_on_an_overflow_that_waits_for_a_sweep(
    cluster, clearing, monkeypatch
):
    page = 1 << table.PAGE_BITS
    for module in table, timetable:
        monkeypatch.setattr(module, "PAGES_PER_SLICE", 1)
    for module in backlog, overflow:
        monkeypatch.setattr(module, "MESSAGES_PER_SLICE", page)
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    await work.publish_many([b"x"] * 30 * page)
    limits = {"max-length": 0, "message-ttl": 3_600_000}
    await cluster.call("policy.set", via="b", name="p", pattern="work", definition=limits)
    await getattr(work, clearing)()
    assert (await cluster.show("dead"))["messages"] == 30 * page


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story()
async def test_clearing_a_queue_passes_on_an_overflow_though_expiry_never_rests(cluster, clearing):
    page, pages = 1 << table.PAGE_BITS, 4 * table.PAGES_PER_SLICE
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    due_at = cluster.loop.now + 10
    for _ in range(pages):  # Each falls due again before a sweep has been over them all.
        first_ms = int((due_at - cluster.loop.now) * 1000)
        ttls_ms = range(first_ms, first_ms + 300, 2)
        await asyncio.gather(*(work.publish(b"x", expiration=ms) for ms in ttls_ms))
        await work.publish_many([b"x"] * (page - len(ttls_ms)))
    await asyncio.sleep(due_at + 0.01 - cluster.loop.now)
    await cluster.call("policy.set", name="p", pattern="work", definition={"max-length": 100})
    assert await getattr(work, clearing)() >= 100
    assert (await cluster.show("dead"))["messages"] == pages * page - 100


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story(seeds=2)
async def test_clearing_a_queue_passes_on_an_overflow_that_waits_for_requeues(cluster, clearing):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", max_length=100, **TO_DEAD)
    await work.publish_many(numbered(100))
    held = [await work.get() for _ in range(100)]
    cluster["a"].disk.latency_s = (0.02, 0.03)

    async def requeue():
        for message in held:
            await message.nack()
            await asyncio.sleep(0.01)

    cluster.background(requeue())
    await asyncio.sleep(0.05)
    await work.publish_many(numbered(1000))
    await getattr(work, clearing)()
    assert (await cluster.show("dead"))["messages"] >= 900


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story(seeds=2)
async def test_clearing_a_queue_passes_on_an_overflow_that_waits_for_a_consumer(cluster, clearing):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    await work.publish_many([bytes(300_000)] * 100)
    await cluster.restart("a")  # So that the bodies have to be read.
    await cluster.settled("work")
    cluster["a"].disk.latency_s = (0.02, 0.03)
    amqp = await cluster.amqp("b")
    await amqp.call(Basic.Consume(queue="work"))
    await cluster.call("policy.set", name="p", pattern="work", definition={"max-length": 0})
    leader = cluster["a"].node.led_queues.led[cluster.queue_id("work")].queue
    await getattr(work, clearing)()
    delivered = leader.backlog.dispatcher.delivered_count
    assert (await cluster.show("dead"))["messages"] == 100 - delivered


@pytest.mark.parametrize("clearing", ["delete", "purge"])
@story()
async def test_clearing_a_queue_passes_on_what_expired_during_a_refused_delete(cluster, clearing):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "classic", **TO_DEAD)
    cluster["c"].disk.stall()
    cluster.loop.call_later(2, cluster["c"].disk.resume)
    await work.publish(b"1", expiration=0)
    await work.publish(b"2", expiration=300)

    async def delete_if_unused():
        with pytest.raises(PreconditionFailed):
            await cluster.call("queue.delete", via="b", name="work", if_unused=True)

    async def clear():
        await asyncio.sleep(0.6)
        await getattr(work, clearing)()

    await asyncio.gather(delete_if_unused(), clear())
    assert (await cluster.show("dead"))["messages"] == 2


@story()
async def test_a_delete_gives_up_on_a_leader_that_does_not_come(cluster):
    work = await declare(cluster, "quorum", quorum_initial_group_size=1, **TO_DEAD)
    cluster.kill("a")
    await asyncio.sleep(2)
    assert await work.delete() == 0
    assert not exists(cluster, "work")
