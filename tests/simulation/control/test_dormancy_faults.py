"""Dormant queues on bad disks and in partial partitions."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import pytest

from broker.client import PublishUnknown
from broker.storage import row_file
from broker.storage.errors import Damaged
from tests.simulation.control.test_dormancy import SLEEPY, asleep
from tests.simulation.steps.messages import lose_a_confirm_and_the_power
from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic


@story(**SLEEPY)
async def test_a_keeper_whose_disk_stalls_stands_aside(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5, via="b")
    await asleep(cluster)
    cluster["a"].disk.stall()
    async with asyncio.timeout(5):
        await orders.confirm(1, via="b")


@story(**SLEEPY)
async def test_its_deletion_frees_a_full_disk(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(20, size=100_000)
    await asleep(cluster)
    disk = cluster["c"].disk
    disk.capacity = disk.used_bytes() - 200_000
    await cluster.call("queue.delete", name="orders", via="a")
    await cluster.until(lambda: not cluster.queue_files("c"))


@story(**SLEEPY)
async def test_a_row_does_not_return_when_the_end_of_its_file_is_lost(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await asleep(cluster)
    size_at_first = cluster["c"].disk.size(row_file.PATH)
    client = await cluster.client("a")
    await orders.confirm(5, client=client)
    await asyncio.sleep(0.3)
    cluster.kill("b")
    await orders.consume(5, client=client)
    await asleep(cluster, messages=0)
    await asyncio.sleep(2)
    cluster.kill("ac")
    cluster["c"].disk.cut_short(row_file.PATH, size_at_first)
    await cluster.start("bc")
    await cluster.ready()
    await asyncio.sleep(10)
    assert cluster.logged("the file of dormant queues is damaged")
    assert (await cluster.show("orders"))["state"] == "minority"
    await cluster.start("a")
    await asleep(cluster, messages=0, synchronised=list("abc"))


@story(nodes=1, seeds=8, **SLEEPY)
async def test_a_flipped_bit_costs_no_row(cluster):
    orders = await cluster.declare("orders")
    await asleep(cluster)
    await cluster.stop("a")
    disk = cluster["a"].disk
    disk.flip_bit(row_file.PATH, cluster.random.randrange(20, disk.size(row_file.PATH)))
    await cluster.start("a")
    await cluster.ready()
    await asleep(cluster)
    assert cluster.logged("the file of dormant queues is damaged")
    await orders.confirm(1)


@story(**SLEEPY)
async def test_a_replica_that_missed_a_conversion_is_retired(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    await asleep(cluster)
    cluster.kill("c")
    await cluster.call("queue.convert", name="orders", type="classic")
    await asleep(cluster, type="classic", converting=False)
    await cluster.start("c")
    await cluster.until(lambda: not cluster.queue_files("c"))


@story(nodes=5, seeds=2, **SLEEPY)
async def test_nodes_that_choose_different_keepers_still_list_and_wake_it(cluster):
    names = [f"q{number}" for number in range(4)]
    for name in names:
        arguments = {"x-message-ttl": 30_000}
        queue = await cluster.declare(name, type="quorum", node="a", arguments=arguments)
        await queue.confirm(1)
    for name in names:
        await asleep(cluster, name)
    cluster.cut("a", "cde")
    await asyncio.sleep(10)
    assert [it["messages"] for it in await cluster.call("queue.list", via="c")] == [1] * 4
    await asyncio.sleep(30)
    assert [it["messages"] for it in await cluster.call("queue.list", via="c")] == [0] * 4


@story(seeds=2, **SLEEPY)
async def test_a_replica_that_wakes_slowly_hears_that_its_leader_has_gone(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(5)
    await asleep(cluster)
    cluster["b"].disk.stall()
    await orders.confirm(1, via="a")
    replicas = cluster["a"].node.replicas
    leader = replicas.hosted[cluster.queue_id("orders")]
    assert leader.replica.leader

    async def find_damage():
        leader.contain(Damaged(cluster.directory("orders"), "a bad block"))

    await cluster["a"].host.spawn(find_damage())
    await asyncio.sleep(0.05)
    cluster["b"].disk.resume()
    await orders.confirm(1, via="c")
    assert len(await orders.drain()) == 7


@story(seeds=2, **SLEEPY)
async def test_a_founder_that_comes_late_does_not_pass_for_one_that_slept(cluster):
    cluster.kill("c")
    await asyncio.sleep(2)  # Or the declare would wait out its lease, and the queue fall asleep.
    await cluster.call("queue.declare", name="orders", type="quorum", node="a")
    await Traffic(cluster, "orders").confirm(5, via="a")
    await asleep(cluster, messages=5, term=1)
    with patch("broker.hosting.queue_replicas.FOUNDED_AWAKE_MAX", 0):
        await cluster.start("c")
        await cluster.until(lambda: cluster["c"].node.dormant.rows)
    await asleep(cluster, synchronised=list("abc"))
    assert cluster.queue_files("c")
    cluster.kill("a")
    await asleep(cluster, messages=5)


@story(seeds=2, **SLEEPY)
async def test_its_old_counts_do_not_return_when_the_leader_that_woke_it_dies(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await asleep(cluster)
    client = await cluster.client("b")
    await orders.confirm(5, client=client)
    cluster.kill("a")
    await asyncio.sleep(0.02)
    assert [name for *_, name in await client.call("backup.list")] == ["orders"]


@pytest.mark.parametrize("restarts", [1, 2])
@story(**SLEEPY)
async def test_idling_after_a_restart_lets_no_resend_double_a_transient_message(cluster, restarts):
    await cluster.declare("orders", node="a")
    sent = (await cluster.client("a")).queue("orders")
    with patch("broker.hosting.led_queue.PRODUCER_IDLE_S", 30):
        async with (await cluster.client("b")).queue("orders").consume() as messages:
            publishing = await lose_a_confirm_and_the_power(cluster, sent, messages)
            await cluster.restart("a")
        for _ in range(restarts - 1):
            await cluster.until(lambda: not cluster.replica("a", "orders").machine.audience.nodes)
            await cluster.restart("a")
        await asyncio.sleep(8)
        cluster.heal()
        with suppress(PublishUnknown):
            await publishing
        await asleep(cluster, messages=0)
    await sent.publish(b"it wakes the queue, and is sent twice for that", persistent=False)


@story(seeds=4, dormant_after_s=0.1)
async def test_a_replica_left_out_while_away_is_retired_by_a_queue_that_soon_sleeps(cluster):
    await cluster.declare("q", type="quorum", node="a")
    await cluster.settled("q", dormant=True)
    queue_id = cluster.queue_id("q")
    cluster.kill("c")
    await cluster.call("queue.remove_member", via="a", name="q", node="c")
    await cluster.settled("q", dormant=True, members=["a", "b"])
    await cluster.restart("c")
    await cluster.until(lambda: queue_id not in cluster["c"].node.replicas.paths)


@pytest.mark.parametrize("others_down", [False, True])
@story(nodes=5, seeds=2, **SLEEPY)
async def test_a_sole_row_does_not_outlive_its_conversion(cluster, others_down):
    orders = await cluster.declare("orders", type="classic", node="a")
    await asleep(cluster)
    size_at_first = cluster["a"].disk.size(row_file.PATH)
    await cluster.call("queue.convert", name="orders", type="quorum")
    await asleep(cluster, type="quorum", converting=False)
    await orders.confirm(3, via="a")
    await orders.consume(3, via="a")
    shown = await asleep(cluster, messages=0)
    others = "".join(it for it in shown["members"] if it != "a")
    await asyncio.sleep(2)
    cluster.kill("a" + (others if others_down else ""))
    cluster["a"].disk.cut_short(row_file.PATH, size_at_first)
    await cluster.start("a")
    await asyncio.sleep(5)
    publishing = asyncio.ensure_future(orders.confirm(5, via="a"))
    await asyncio.wait([publishing], timeout=5)
    if others_down:
        await cluster.start(others)
    await publishing
    await asyncio.sleep(20)
    assert len(await orders.drain(via=others[0])) in (5, 8)
