"""What a quorum queue promises."""

import asyncio
from collections import Counter

import pytest

from broker.client import NotFound, PublishRefused
from tests.simulator.cluster import story


@story(nodes=6)
async def test_a_queue_has_five_replicas_unless_it_asks_otherwise(cluster):
    await cluster.declare("usual", type="quorum")
    await cluster.declare("small", type="quorum", arguments={"x-quorum-initial-group-size": 3})
    assert len((await cluster.show("usual"))["members"]) == 5
    assert len((await cluster.show("small"))["members"]) == 3


@story()
async def test_leaders_spread_over_the_nodes_or_go_where_they_are_told(cluster):
    for number in range(6):
        await cluster.declare(f"q{number}", type="quorum", via="a")
    queues = await cluster.call("queue.list")
    assert Counter(queue["leader"] for queue in queues) == {"a": 2, "b": 2, "c": 2}
    assert all(sorted(queue["members"]) == ["a", "b", "c"] for queue in queues)
    await cluster.declare("placed", type="quorum", via="a", node="c")
    assert await cluster.leader_of("placed") == "c"


@story(nodes=4)
async def test_any_node_serves_the_queue_in_order(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", arguments=arguments)
    for name in "abcd":
        await orders.confirm(50, via=name)
    numbers = [line.number for name in "dcba" for line in await orders.consume(50, via=name)]
    assert numbers == list(range(200))


@story()
async def test_competing_consumers_each_get_their_prefetch_and_no_more(cluster):
    orders = await cluster.declare("orders", type="quorum")
    queues = [(await cluster.client(name)).queue("orders") for name in "ab"]
    async with queues[0].consume(prefetch=3, idle=1) as one:
        async with queues[1].consume(prefetch=7, idle=1) as other:
            await orders.confirm(30)
            held = [[message.body async for message in consumer] for consumer in (one, other)]
            await cluster.until_shown("orders", messages_unacknowledged=10, messages_ready=20)
        assert [len(bodies) for bodies in held] == [3, 7]
        assert not set(held[0]) & set(held[1])


@story()
async def test_get_nack_auto_ack_purge_and_delete(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    queue = (await cluster.client("b")).queue("orders")
    await queue.publish_many([b"1", b"2", b"3"])
    await (await queue.get()).nack(requeue=True)
    again = await queue.get()
    assert (again.body, again.redelivered) == (b"1", True)
    await again.nack(requeue=False)
    async with queue.consume(auto_ack=True, idle=1) as messages:
        assert [message.body async for message in messages] == [b"2", b"3"]
    cluster.power_cut("a")
    await queue.publish_many([b"4", b"5"])
    assert await queue.purge() == 2
    assert await queue.get() is None
    await queue.publish(b"6")
    assert await queue.delete() == 1
    with pytest.raises(PublishRefused):
        await queue.publish(b"7")
    await cluster.restart("a")
    with pytest.raises(NotFound):
        await cluster.show("orders", via="a")
    await cluster.until(lambda: not any(cluster.queue_files(name) for name in "abc"))


@story()
async def test_a_confirm_waits_for_a_majority_of_disks(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1, via="a")
    cluster["b"].disk.stall()
    cluster["c"].disk.stall()
    publishing = cluster.background(orders.confirm(1, via="a"))
    await asyncio.sleep(2)
    assert not publishing.done()
    cluster["c"].disk.resume()
    await publishing


@pytest.mark.parametrize("trouble", ["frozen", "stalled disk", "slow link"])
@story()
async def test_one_slow_follower_does_not_slow_the_queue(cluster, trouble):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1, via="a")
    if trouble == "frozen":
        cluster.pause("c")
    elif trouble == "stalled disk":
        cluster["c"].disk.stall()
    else:
        cluster.network.slow("a", "c", delay_s=0.4, bytes_per_s=1000)
    for _ in range(30):
        async with asyncio.timeout(0.1):
            await orders.confirm(10, via="a", size=1000)
        await asyncio.sleep(0.2)


@pytest.mark.parametrize("via", ["abc", "bac"])
@pytest.mark.parametrize("fault", ["kill", "power_cut", "pause", "isolate"])
@story(seeds=2)
async def test_a_failover_in_publish_many_neither_loses_doubles_nor_reorders(cluster, fault, via):
    await cluster.declare("orders", type="quorum", node="a")
    bodies = [b"%d" % number for number in range(2000)]
    queue = (await cluster.client(via)).queue("orders")
    publishing = cluster.background(queue.publish_many(bodies, window=100))
    await asyncio.sleep(cluster.random.uniform(0.005, 0.03))
    assert not publishing.done()
    getattr(cluster, fault)("a")
    assert await publishing == len(bodies)
    async with (await cluster.client("c")).queue("orders").consume(prefetch=0, idle=3) as messages:
        assert [message.body async for message in messages] == bodies


@story()
async def test_without_a_majority_nothing_is_confirmed_and_the_error_says_why(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    cluster.kill("bc")
    tally = await orders.publish(10, via="a")
    assert tally.confirmed == 0
    assert "majority" in tally.reason
    assert (await cluster.show("orders", via="a"))["state"] == "minority"
    await cluster.start("b")
    await orders.confirm(10, via="a")
    await orders.drain(via="b")


@story()
async def test_a_returning_node_catches_up_by_itself(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("c")
    await orders.confirm(500, via="a")
    await cluster.start("c")
    await cluster.until_shown("orders", synchronised=["a", "b", "c"])
    assert cluster.replica("c", "orders").log.last_index >= 2
    cluster.power_cut("a")
    assert len(await orders.drain(via="c")) == 500


@pytest.mark.parametrize("fault", ["kill", "power_cut"])
@story(seeds=2)
async def test_after_all_nodes_die_confirms_and_committed_acks_stand(cluster, fault):
    orders = await cluster.declare("orders", type="quorum")
    await orders.confirm(300)
    await orders.consume(100)
    getattr(cluster, fault)("abc")
    await cluster.start("abc")
    assert [line.number for line in await orders.drain()] == list(range(100, 300))


@story()
async def test_an_idle_queue_writes_nothing(cluster):
    orders = await cluster.declare("orders", type="quorum")
    await orders.confirm(10)
    await asyncio.sleep(10)
    calls = [cluster[name].disk.calls for name in "abc"]
    await asyncio.sleep(30)
    assert [cluster[name].disk.calls for name in "abc"] == calls


@story(seeds=2)
async def test_a_rolling_restart_under_load_fails_no_publish(cluster):
    orders = await cluster.declare("orders", type="quorum")
    async with orders.publishing():
        for name in "abc":
            await asyncio.sleep(0.5)
            await cluster.restart(name)
    assert len(await orders.drain()) == orders.confirmed == len(orders.ledger.lines)
