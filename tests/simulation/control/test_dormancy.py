"""A dormant queue keeps every promise of one that is awake."""

import asyncio
import json
from unittest.mock import patch

import pytest

from broker.protocol.errors import PreconditionFailed
from broker.storage import row_file
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic

SLEEPY = {"dormant_after_s": 1.0}
TYPES = pytest.mark.parametrize("kind", ["classic", "quorum"])


async def asleep(cluster, name="orders", **fields):
    """Until no running node has a running replica of it, and it is listed as dormant."""
    queue_id = cluster.queue_id(name)

    def has_stopped_everywhere(_):
        nodes = [cluster[it].node for it in cluster.running]
        return not any(
            queue_id in it.replicas.hosted or it.replicas.is_busy(queue_id) for it in nodes
        )

    return await cluster.until_shown(
        name, has_stopped_everywhere, via=cluster.running, dormant=True, **fields
    )


async def names(cluster):
    return [shown["name"] for shown in await cluster.call("queue.list")]


@TYPES
@story(seeds=2, **SLEEPY)
async def test_it_is_listed_as_it_was_and_wakes_for_a_client(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10)
    awake = await cluster.settled("orders", messages=10)
    dormant = await asleep(cluster)
    for field in "state", "leader", "messages_ready", "message_bytes", "term":
        assert dormant[field] == awake[field]
    assert sorted(dormant["synchronised"]) == sorted(awake["members"])
    assert dormant["message_stats"]["publish"] == 10 and dormant["head_message_age_ms"] > 1000
    began = cluster.loop.now
    await orders.confirm(5, via="b")
    assert cluster.loop.now - began < 0.15  # No election timer has run.
    assert (await cluster.show("orders"))["message_stats"]["publish"] == 15
    assert len(await orders.drain(via="c")) == 15


@story(**SLEEPY)
async def test_an_empty_one_has_no_files_and_remembers_its_message_ids(cluster):
    await cluster.declare("orders", type="quorum", arguments={"x-dedup-window": 600_000})
    async with await cluster.client() as client:
        await client.queue("orders").publish(b"x" * 100_000, message_id="first")
        await (await client.queue("orders").get()).ack()
    await asleep(cluster, messages=0)
    assert [cluster.queue_files(name) for name in "abc"] == [[], [], []]
    cluster.power_cut("abc")
    await cluster.start("abc")
    await cluster.ready()
    await asleep(cluster)
    queue = (await cluster.client()).queue("orders")
    await queue.publish(b"again", message_id="first")
    await queue.publish(b"second", message_id="second")
    assert [it.body for it in await queue.peek(5)] == [b"second"]


@TYPES
@story(**SLEEPY)
async def test_sleep_flags_only_what_was_delivered(cluster, kind):
    orders = await cluster.declare("orders", type=kind)
    await orders.confirm(5)
    async with await cluster.client() as client:
        await (await client.queue("orders").get()).nack()
    await asleep(cluster)
    peeked = await (await cluster.client()).queue("orders").peek(5)
    assert [it.redelivered for it in peeked] == [True, False, False, False, False]


@story(seeds=2, **SLEEPY)
async def test_a_nodes_death_wakes_nothing_and_its_return_brings_it_up_to_date(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10)
    term = (await asleep(cluster))["term"]
    cluster.kill("a")
    await asyncio.sleep(10)
    shown = await asleep(cluster, messages=10, term=term, online=["b", "c"])
    assert shown["leader"] in "bc"
    await orders.confirm(5, via="b")
    await asleep(cluster, messages=15, synchronised=["b", "c"])
    await cluster.start("a")
    await asleep(cluster, messages=15, synchronised=["a", "b", "c"])
    cluster.kill("b")
    assert len(await orders.drain(via="a")) == 15


@story(**SLEEPY)
async def test_a_minority_does_not_pass_for_a_running_queue(cluster):
    await cluster.declare("orders", type="quorum")
    await asleep(cluster)
    cluster.kill("bc")
    await cluster.until_shown("orders", via="a", state="minority", messages=None)


@story(seeds=2, **SLEEPY)
async def test_replicas_that_slept_at_different_times_elect_the_later(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await asleep(cluster)
    cluster.kill("a")
    await orders.confirm(5, via="b")
    await asleep(cluster)
    cluster.kill("b")
    await cluster.start("a")
    shown = await cluster.until_shown("orders", via="a", state="running")
    assert shown["messages"] in (5, None)
    await asleep(cluster, messages=5, synchronised=["a", "c"])


@pytest.mark.parametrize("fault", ["none", "keeper dies", "all restart"])
@story(**SLEEPY)
async def test_messages_expire_and_are_released_on_time(cluster, fault):
    await cluster.declare("dead", type="quorum")
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    arguments = {"x-message-ttl": 30_000, **to_dead}
    await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await cluster.declare("later", type="quorum", node="a")
    client = await cluster.client("b")
    began = cluster.loop.now
    await client.queue("orders").publish(b"stale")
    await client.queue("later").publish(b"due", headers={"x-delay": 30_000})
    await asleep(cluster)
    await asleep(cluster, "later", messages_delayed=1)
    if fault == "keeper dies":
        cluster.kill("a")
    elif fault == "all restart":
        cluster.power_cut("abc")
        await cluster.start("abc")
    await asyncio.sleep(began + 29.9 - cluster.loop.now)
    assert (await cluster.show("dead", via="b"))["messages"] == 0
    await asyncio.sleep(0.5)
    assert (await cluster.show("dead", via="b"))["messages"] == 1
    assert (await cluster.show("later", via="b"))["messages_ready"] == 1


@story(**SLEEPY)
async def test_it_expires_on_time_and_a_use_puts_that_off(cluster):
    for name in "orders", "used":
        await cluster.declare(name, type="quorum", arguments={"x-expires": 30_000})
    await asleep(cluster)
    await asyncio.sleep(15)
    await cluster.call("queue.declare", name="used", passive=True)
    await asyncio.sleep(12)
    assert await names(cluster) == ["orders", "used"]
    await asyncio.sleep(2.5)
    assert await names(cluster) == ["used"]
    await asyncio.sleep(17)
    assert await names(cluster) == []


@story(**SLEEPY)
async def test_a_policy_reaches_it_and_leaves_an_empty_one_asleep(cluster):
    orders = await cluster.declare("orders", type="quorum")
    await cluster.declare("empty", type="quorum")
    await orders.confirm(10)
    await asleep(cluster)
    term = (await asleep(cluster, "empty"))["term"]
    await cluster.call("policy.set", name="short", pattern=".*", definition={"max-length": 3})
    await asleep(cluster, messages=3)
    await asleep(cluster, "empty", term=term)


@story(**SLEEPY)
async def test_a_classic_queue_wakes_to_be_mirrored(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10)
    await asleep(cluster)
    await cluster.call("policy.set", name="ha", pattern=".*", definition={"ha-mode": "all"})
    await cluster.until_shown("orders", synchronised=list("abc"))


@TYPES
@story(nodes=4, **SLEEPY)
async def test_it_moves_off_a_node_that_is_removed(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10)
    await asleep(cluster)
    assert not (await cluster.call("node.remove", via="b", name="a")).get("leaving")
    await cluster.until(lambda: not cluster["a"].is_up)
    await asleep(cluster, messages=10)
    assert len(await orders.drain(via="b")) == 10


@pytest.mark.parametrize("count", [0, 10])
@pytest.mark.parametrize("harm", ["wiped", "rows deleted", "rows damaged"])
@story(**SLEEPY)
async def test_a_lost_replica_is_replaced(cluster, harm, count):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(count)
    await asleep(cluster)
    await cluster.declare("other", type="quorum")
    await asleep(cluster, "other")
    cluster.kill("c")
    if harm == "wiped":
        cluster.wipe("c")
    elif harm == "rows deleted":
        cluster["c"].disk.delete(row_file.PATH)
    else:
        for offset in range(60, cluster["c"].disk.size(row_file.PATH) // 2, 20):
            cluster["c"].disk.flip_bit(row_file.PATH, offset)
    await cluster.start("c")
    await cluster.ready()
    await asleep(cluster, synchronised=list("abc"))
    cluster.kill("a")
    await orders.confirm(1, via="c")
    assert len(await orders.drain(via="c")) == count + 1


@story(nodes=1, **SLEEPY)
async def test_the_scrub_mends_the_file_of_rows(cluster):
    await cluster.declare("orders")
    await asleep(cluster)
    cluster["a"].disk.flip_bit(row_file.PATH, 60)
    await cluster.until(lambda: cluster.logged("being replaced from memory"), within_s=200)
    await asyncio.sleep(1)
    await cluster.restart("a")
    await asleep(cluster)


@pytest.mark.parametrize("count", [0, 3])
@TYPES
@story(seeds=3, **SLEEPY)
async def test_power_cuts_while_it_falls_asleep_and_wakes_lose_nothing(
    cluster, kind, count, monkeypatch
):
    monkeypatch.setattr("broker.hosting.led_queue.PRODUCER_IDLE_S", 1)  # Or it would stay awake.
    orders, random = await cluster.declare("orders", type=kind, node="a"), cluster.random
    queue_id = cluster.queue_id("orders")
    for _ in range(6):
        async with await cluster.client() as client:
            await orders.confirm(count + 1, client=client, size=random.choice((0, 70_000)))
            await orders.consume(1, client=client, prefetch=1)
        await until_at_once(lambda: queue_id not in cluster["a"].replicas, every_s=0.001)
        if random.random() < 0.5:
            await asleep(cluster)
            cluster["a"].host.spawn(cluster["a"].node.dormant.wake_here(queue_id))
        await asyncio.sleep(random.uniform(0, 0.01))
        cluster.power_cut("abc")
        await cluster.start("abc")
    await orders.drain()
    assert not cluster.logged("fenced")


@story(**SLEEPY)
async def test_imported_queues_begin_dormant_and_deleted_ones_leave_no_row(cluster):
    arguments = {"x-queue-type": "quorum"}
    rows = [{"name": f"q{it}", "durable": True, "arguments": arguments} for it in range(600)]
    before = cluster["b"].disk.syncs
    document = json.dumps({"queues": rows}).encode()
    await cluster.call("definitions.import", document=document, vhost_only=True)
    await asyncio.sleep(10)
    assert all(it["dormant"] and it["term"] == 1 for it in await cluster.call("queue.list"))
    assert cluster["b"].disk.syncs - before < 40
    last = Traffic(cluster, "q599")
    await last.confirm(3)
    assert len(await last.drain()) == 3
    for name in "q0", "q599":
        await cluster.call("queue.delete", name=name)
    await cluster.restart("b")
    await cluster.until(lambda: len(cluster["b"].node.stores.rows.by_id) == 598)


@story(dormant_after_s=30.0)
async def test_in_a_crowd_queues_sleep_sooner_unless_they_are_in_steady_use(cluster):
    with patch("broker.control.dormancy.CROWD", 2):
        orders = await cluster.declare("orders", type="quorum")
        await asyncio.sleep(4)
        term = (await cluster.show("orders"))["term"]
        assert (await cluster.show("orders"))["dormant"]
        for _ in range(5):
            await orders.confirm(1)
            await asyncio.sleep(10)
        assert (await cluster.show("orders"))["term"] == term + 1


@story(**SLEEPY)
async def test_one_that_sleeps_often_still_forgets_its_producers(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    with patch("broker.queues.leader.intake.PRODUCER_IDLE_S", 20):
        for _ in range(12):
            await asleep(cluster)
            await asyncio.sleep(8)
            await orders.confirm(1, client=await cluster.client())
    assert len(cluster.replica("a", "orders").machine.producers.by_id) <= 6


@story(**SLEEPY)
async def test_a_new_expiry_counts_from_when_it_is_set(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    await asleep(cluster)
    await asyncio.sleep(70)
    await cluster.call("policy.set", name="p", pattern=".*", definition={"expires": 60_000})
    await asyncio.sleep(58)
    assert await names(cluster) == ["orders"]
    await asyncio.sleep(8)
    assert await names(cluster) == []


@story(**SLEEPY)
async def test_after_a_restart_its_expiry_takes_one_period(cluster):
    await cluster.declare("orders", node="a", arguments={"x-expires": 60_000})
    await asleep(cluster)
    await cluster.restart("a")
    await asyncio.sleep(58)
    assert await names(cluster) == ["orders"]
    await asyncio.sleep(8)
    assert await names(cluster) == []


@story(queues_max=2)
async def test_a_queue_over_the_limit_is_refused(cluster):
    for name in "first", "second", "second":
        await cluster.call("queue.declare", name=name)
    with pytest.raises(PreconditionFailed, match="its limit of 2 queues"):
        await cluster.call("queue.declare", name="third")
    await cluster.call("queue.delete", name="first")
    await cluster.call("queue.declare", name="third")
