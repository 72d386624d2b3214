"""Mirrored queues: placement, synchronisation, promotion and partitions."""

import asyncio
from collections import Counter

import pytest

from broker.client import BrokerError
from tests.simulation.steps.mirrors import mirror, with_unsynchronised_mirrors
from tests.simulator.cluster import story

SMALL = {"segment_bytes_max": 64 << 10, "checkpoint_bytes": 128 << 10}


@pytest.mark.parametrize(
    ("mode", "params", "masters", "copies"),
    [("all", None, "abc", 3), ("exactly", 2, "abc", 2), ("nodes", ["b", "c", "x"], "bc", 2)],
)
@story()
async def test_masters_spread_over_the_nodes_that_the_policy_allows(
    cluster, mode, params, masters, copies
):
    await mirror(cluster, mode, params)
    client = await cluster.client("a")
    await asyncio.gather(*(client.declare_queue(f"q{n}") for n in range(6)))
    shown = await client.call("queue.list")
    assert Counter(q["leader"] for q in shown) == dict.fromkeys(masters, 6 // len(masters))
    assert {(q["type"], len(q["synchronised"])) for q in shown} == {("classic", copies)}


@story()
async def test_all_takes_in_a_node_that_joins_later(cluster):
    orders = await cluster.declare("orders", type="mirrored")
    await orders.confirm(20)
    await cluster.join("d")
    await cluster.until_shown("orders", synchronised=list("abcd"))


@story(seeds=3)
async def test_exactly_replaces_a_lost_mirror_on_a_spare_node(cluster):
    await mirror(cluster, "exactly", 2)
    orders = await cluster.declare("orders", node="a")
    (lost,) = (await cluster.show("orders"))["slave_nodes"]
    async with orders.publishing(via="a"):
        cluster.power_cut(lost)
        await cluster.until_shown("orders", via="a", members=list(cluster.others(lost)))
    assert orders.confirmed == len(await orders.drain(via="a")) > 0


@story()
async def test_a_new_mirror_is_synchronised_once_the_older_messages_are_consumed(cluster):
    orders = await with_unsynchronised_mirrors(cluster)
    await orders.consume(99, prefetch=1)
    await asyncio.sleep(10)
    assert (await cluster.show("orders"))["synchronised"] == ["a"]
    await orders.consume(1, prefetch=1)
    await cluster.settled("orders")
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 10


@pytest.mark.parametrize("how", ["command", "policy"])
@story(**SMALL)
async def test_a_sync_copies_the_backlog(cluster, how):
    orders = await with_unsynchronised_mirrors(cluster)
    if how == "command":
        await cluster.call("queue.sync", name="orders")
    else:
        await mirror(cluster, "all", sync_mode="automatic")
    await cluster.settled("orders")
    cluster.power_cut("a")
    assert len(await orders.drain(via="b")) == 110


@story()
async def test_a_sync_shows_progress_can_be_cancelled_and_never_blocks_the_queue(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(600, size=50_000)
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="manual")
    await cluster.until_shown("orders", members=["a", "b"], synchronised=["a"])
    cluster["b"].disk.latency_s = (0.1, 0.1)
    async with orders.publishing(via="a"):
        await cluster.call("queue.sync", name="orders")
        await cluster.until_shown("orders", lambda q: 0 < q["syncing"].get("b", 0) < 500)
        during = orders.confirmed
        await cluster.call("queue.cancel_sync", name="orders")
        await asyncio.sleep(20)
        await cluster.until_shown("orders", synchronised=["a"], syncing={})
        await cluster.call("queue.sync", name="orders")
        await cluster.settled("orders")
    assert orders.confirmed > during > 600
    cluster.kill("a")
    await orders.drain(via="b")


@pytest.mark.parametrize("fault", ["kill", "power_cut", "pause", "stall"])
@story(seeds=2)
async def test_when_a_mirror_fails_the_master_stays_and_clients_see_a_pause(cluster, fault):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    term = (await cluster.show("orders"))["term"]
    await orders.confirm(10, via="a")
    cluster["c"].disk.stall() if fault == "stall" else getattr(cluster, fault)("c")
    await orders.confirm(10, via="a")
    await cluster.until_shown("orders", via="a", leader="a", term=term, members=["a", "b"])


@story()
async def test_a_returning_mirror_catches_up_from_its_own_log_and_is_then_the_youngest(cluster):
    await mirror(cluster, "all")
    orders = await cluster.declare("orders", node="a")
    elder, younger = (await cluster.show("orders"))["slave_nodes"]
    await orders.confirm(50, via="a")
    cluster.kill(elder)
    await orders.confirm(50, via="a")
    await cluster.restart(elder)
    shown = await cluster.until_shown("orders", synchronised=list("abc"))
    assert shown["slave_nodes"] == [younger, elder]
    cluster.kill("a")
    assert await cluster.leader_of("orders", other_than="a") == younger
    assert len(await orders.drain()) == 100


@story(seeds=3)
async def test_a_synchronised_mirror_is_promoted_before_an_older_one_that_is_not(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(20)
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="manual")
    await cluster.until_shown("orders", members=["a", "b"])
    cluster.replica("b", "orders").backfill.resume = lambda: None
    await mirror(cluster, "all", sync_mode="automatic")
    shown = await cluster.until_shown("orders", synchronised=["a", "c"])
    assert shown["slave_nodes"] == ["b", "c"]
    cluster.kill("a")
    assert await cluster.leader_of("orders", other_than="a") == "c"
    assert len(await orders.drain()) == 20


@story(seeds=3)
async def test_a_failover_requeues_what_was_unacked_and_the_consumer_resumes(cluster):
    await cluster.declare("orders", type="mirrored", node="a")
    queue = (await cluster.client("b")).queue("orders")
    await queue.publish_many([b"acked", b"held", b"waiting"])
    async with queue.consume(prefetch=1) as messages:
        await (await anext(messages)).ack()
        assert (await anext(messages)).body == b"held"
        await cluster.until_shown("orders", messages=2)
        cluster.kill("a")
        again = await anext(messages)
        assert (again.body, again.redelivered) == (b"held", True)
        await again.ack()
        assert (await anext(messages)).body == b"waiting"


@story(seeds=3)
async def test_auto_acked_messages_never_return_after_a_failover(cluster):
    await cluster.declare("orders", type="mirrored", node="a")
    queue, seen = (await cluster.client("b")).queue("orders"), []
    await queue.publish_many(b"%d" % n for n in range(200))
    async with queue.consume(auto_ack=True, prefetch=10, idle=10) as messages:
        async for message in messages:
            seen.append(int(message.body))
            if len(seen) == 50:
                cluster.power_cut("a")
    assert seen == sorted(set(seen)) and seen[-1] == 199


@story()
async def test_a_consumer_that_asked_to_be_is_cancelled_by_a_failover(cluster):
    await cluster.declare("orders", type="mirrored", node="a")
    queue = (await cluster.client("b")).queue("orders")
    with pytest.raises(BrokerError, match="failed over"):
        async with queue.consume(arguments={"x-cancel-on-ha-failover": True}) as messages:
            cluster.kill("a")
            await asyncio.wait_for(anext(messages), 60)


@story(seeds=2)
async def test_always_promotes_an_unsynchronised_mirror_and_reports_the_loss(cluster):
    orders = await with_unsynchronised_mirrors(cluster, promote_on_failure="always")
    cluster.kill("a")
    await cluster.until_shown("orders", state="running", messages=10, messages_lost=100)
    assert cluster.logged("has lost 100 messages")
    await cluster.restart("a")
    await cluster.until_shown("orders", members=list("abc"), messages=10)
    assert len(await orders.consume()) == 10


@pytest.mark.parametrize(
    ("stop", "keys"),
    [
        ("kill", {}),
        ("kill", {"promote_on_failure": "when-synced"}),
        ("kill", {"promote_on_shutdown": "always"}),
        ("stop", {"promote_on_failure": "always"}),
    ],
)
@story(seeds=2)
async def test_when_synced_waits_for_the_master_and_says_so(cluster, stop, keys):
    orders = await with_unsynchronised_mirrors(cluster, **keys)
    await cluster.stop("a") if stop == "stop" else cluster.kill("a")
    await asyncio.sleep(30)
    shown = await cluster.show("orders")
    assert shown["state"] == "down" and "no unsynchronised mirror" in shown["reason"]
    await cluster.start("a")
    assert len(await orders.drain()) == 110


@story()
async def test_promote_on_shutdown_always_lets_an_unsynchronised_mirror_take_over(cluster):
    await with_unsynchronised_mirrors(cluster, promote_on_shutdown="always")
    await cluster.stop("a")
    await cluster.until_shown("orders", state="running", messages=10, messages_lost=100)


@story(nodes=4, seeds=3)
async def test_a_queue_moves_to_other_nodes_under_live_traffic(cluster):
    await mirror(cluster, "nodes", ["a", "b"])
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(50)
    async with orders.publishing():
        await mirror(cluster, "nodes", ["c", "d"], sync_mode="manual")
        await cluster.until_shown("orders", members=list("acd"), leader="a")
        await asyncio.sleep(5)
        await cluster.until_shown("orders", members=list("acd"), leader="a", synchronised=["a"])
        await cluster.call("queue.sync", name="orders")
        await cluster.until_shown("orders", members=["c", "d"], synchronised=["c", "d"])
    await cluster.until(lambda: not cluster.queue_files("a") and not cluster.queue_files("b"))
    assert len(await orders.drain()) == orders.confirmed > 50


@story(seeds=3)
async def test_removing_the_policy_leaves_a_plain_classic_queue(cluster):
    await mirror(cluster, "all")
    orders = await cluster.declare("orders", node="a")
    cluster.kill("a")
    master = await cluster.leader_of("orders", other_than="a")
    await cluster.restart("a")
    async with orders.publishing():
        await cluster.call("policy.delete", name="ha")
        await cluster.until_shown("orders", members=[master], mirrored=False)
    await cluster.until(lambda: not any(map(cluster.queue_files, cluster.others(master))))
    await cluster.restart(master)
    await mirror(cluster, "all", sync_mode="automatic")
    await cluster.until_shown("orders", synchronised=list("abc"))
    cluster.kill(master)
    assert len(await orders.drain()) == orders.confirmed > 0


@story(seeds=4)
async def test_a_master_that_is_cut_off_confirms_nothing(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10, via="a")
    cluster.isolate("a")
    stranded = cluster.background(orders.publish(10, via="a"))
    await orders.confirm(10, via="b")
    assert (await stranded).confirmed == 0
    cluster.heal()
    await cluster.until_shown("orders", via="a", synchronised=list("abc"))
    await orders.drain()


@story(seeds=4)
async def test_flapping_partitions_never_yield_two_masters_that_confirm(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    async with orders.publishing(via="a", every_s=0.2), orders.publishing(via="b", every_s=0.2):
        for _ in range(12):
            victim, other = cluster.random.sample("abc", 2)
            cluster.isolate(victim) if cluster.random.random() < 0.6 else cluster.cut(victim, other)
            await asyncio.sleep(cluster.random.uniform(0.5, 5))
            cluster.heal()
            await asyncio.sleep(cluster.random.uniform(0, 1))
    await orders.drain()


@story(seeds=3)
async def test_a_full_power_cut_keeps_every_message_that_was_not_consumed(cluster):
    orders = await cluster.declare("orders", type="mirrored")
    await orders.confirm(5, persistent=False)
    assert len(await orders.drain()) == 5
    await orders.confirm(30)
    await orders.confirm(10, persistent=False)
    cluster.power_cut("abc")
    await cluster.start("cab")
    assert (await cluster.until_shown("orders", state="running"))["messages"] == 40
    await orders.drain()


@story()
async def test_a_non_durable_mirrored_queue_lasts_as_long_as_one_copy_does(cluster):
    orders = await cluster.declare("orders", type="mirrored", durable=False, node="a")
    await orders.confirm(10, persistent=False)
    for name in "abc":
        cluster.kill(name)
        await cluster.restart(name)
        await cluster.until_shown("orders", synchronised=list("abc"), messages=10)
    cluster.kill("abc")
    await cluster.restart("abc")

    async def is_gone():
        return not await cluster.call("queue.list")

    await cluster.until(is_gone)


@story()
async def test_a_master_whose_disk_stalls_hands_over(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    cluster["a"].disk.stall()
    await orders.confirm(10, via="b")
    assert await cluster.leader_of("orders", via="b") != "a"
