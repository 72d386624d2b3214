"""Classic queues: one copy, on one node, usable through any."""

import asyncio
from contextlib import suppress

import pytest

from broker.client import (
    BrokerError,
    NotFound,
    PublishRefused,
    PublishUnknown,
    ResourceLocked,
    Unavailable,
)
from broker.peers import wire
from broker.peers.absences import GONE_AFTER_S
from tests.simulation.steps.disks import no_room_for_queues
from tests.simulation.steps.messages import lose_a_confirm_and_the_power
from tests.simulator.cluster import story


async def names_listed(cluster, via):
    return [queue["name"] for queue in await cluster.call("queue.list", via=via)]


async def until_gone(cluster, name, via):
    async def is_gone():
        return name not in await names_listed(cluster, via)

    await cluster.until(is_gone)


@story()
async def test_it_lives_on_its_clients_node_and_every_node_forwards_to_it(cluster):
    orders = await cluster.declare("orders", via="b")
    for via in "abc":
        shown = await cluster.show("orders", via=via)
        assert (shown["type"], shown["leader"], shown["members"]) == ("classic", "b", ["b"])
        await orders.confirm(10, via=via)
    assert not cluster.queue_files("a") and not cluster.queue_files("c")
    assert len(await orders.drain(via="c")) == 30


@pytest.mark.parametrize(
    ("fault", "gone_after_s"), [("kill", 0.5), ("power_cut", GONE_AFTER_S + 2)]
)
@story(seeds=2)
async def test_once_its_node_is_gone_a_durable_queue_fails_at_once_and_keeps_its_name(
    cluster, fault, gone_after_s
):
    orders = await cluster.declare("orders", node="a")
    other = await cluster.declare("other", node="b")
    await orders.confirm(50, via="b")
    getattr(cluster, fault)("a")
    await asyncio.sleep(gone_after_s)
    shown = await cluster.until_shown("orders", lambda q: "'a'" in str(q["reason"]), via="b")
    assert (shown["state"], shown["leader"], shown["online"]) == ("down", None, [])

    client, began = await cluster.client("b"), cluster.loop.time()
    tally = await orders.publish(5, via="b")
    assert tally.refused == 5 and "home node 'a'" in tally.reason
    for attempt in client.declare_queue("orders"), client.queue("orders").get():
        with pytest.raises(BrokerError, match="home node 'a' of durable queue 'orders'"):
            await attempt
    assert cluster.loop.time() - began < 1
    await other.confirm(5, via="c")

    await cluster.start("a")
    assert len(await orders.drain(via="b")) == 50


@story()
async def test_its_consumers_on_other_nodes_are_told_when_its_node_dies(cluster):
    await cluster.declare("orders", node="a")
    with pytest.raises(BrokerError, match="home node 'a'"):
        async with (
            (await cluster.client("b", timeout=5)).queue("orders").consume(idle=60) as messages
        ):
            cluster.kill("a")
            await asyncio.wait_for(anext(messages), 60)


@pytest.mark.parametrize("comes_back", [False, True])
@story()
async def test_a_non_durable_queue_goes_with_its_node(cluster, comes_back):
    scratch = await cluster.declare("scratch", node="a", durable=False)
    await scratch.confirm(5)
    cluster.kill("a")
    if comes_back:
        await cluster.start("a")
    await until_gone(cluster, "scratch", "b")
    await cluster.declare("scratch", via="b", durable=False)
    await cluster.until_shown("scratch", via="c", leader="b", messages=0)


@story()
async def test_a_lost_non_durable_queues_name_is_free_before_it_is_swept(cluster):
    await cluster.declare("scratch", node="a", durable=False)
    cluster.kill("a")
    await cluster.declare("scratch", via="b", durable=False)
    assert await cluster.leader_of("scratch", via="b") == "b"


@pytest.mark.parametrize("meanwhile", ["nothing", "frozen", "declared"])
@pytest.mark.parametrize("lifetime", [{"durable": False}, {"exclusive": True}])
@story(seeds=2)
async def test_a_temporary_queue_outlasts_one_broken_link(cluster, lifetime, meanwhile):
    judge = next(name for name in "abc" if cluster[name].node.directory.leads(wire.CATALOG))
    home = cluster.others(judge)[0]
    scratch = await (await cluster.client(home)).declare_queue("scratch", **lifetime)
    await scratch.publish(b"1")
    cluster.cut(judge, home)
    await asyncio.sleep(2)
    if meanwhile == "frozen":
        cluster.pause(judge)
    elif meanwhile == "declared":
        with pytest.raises(BrokerError, match=r"inaccessible|exclusive"):
            await cluster.call("queue.declare", via=judge, name="scratch", **lifetime)
    await asyncio.sleep(10)
    cluster.heal()
    if meanwhile == "frozen":
        cluster.resume(judge)
    await asyncio.sleep(10)
    assert (await scratch.show())["messages"] == 1


@pytest.mark.parametrize("stop", ["kill", "power_cut", "stop"])
@story(nodes=1, seeds=2)
async def test_transient_messages_do_not_outlive_a_restart(cluster, stop):
    queue = await (await cluster.client()).declare_queue("mixed")
    for number in range(10):
        await queue.publish(b"%d" % number, persistent=number % 2 == 0)
    await cluster.stop("a") if stop == "stop" else getattr(cluster, stop)("a")
    await cluster.restart("a")
    async with queue.consume(idle=2) as messages:
        assert [m.body async for m in messages] == [b"0", b"2", b"4", b"6", b"8"]


@story(nodes=1)
async def test_transient_messages_cost_no_fsync(cluster):
    queue = await (await cluster.client()).declare_queue("events")
    await queue.publish(b"first")
    before = cluster["a"].disk.syncs
    for _ in range(20):
        await queue.publish(b"event", persistent=False)
    assert cluster["a"].disk.syncs - before < 5  # The catalog may checkpoint meanwhile.
    for _ in range(20):
        await queue.publish(b"event")
    assert cluster["a"].disk.syncs - before >= 20


@story(seeds=6)
async def test_a_delivered_transient_message_is_not_doubled_by_a_resend(cluster):
    await cluster.declare("events", node="a")
    sent = (await cluster.client("a")).queue("events")
    async with (await cluster.client("b")).queue("events").consume(idle=10) as messages:
        publishing = await lose_a_confirm_and_the_power(cluster, sent, messages)
        cluster.heal()
        await cluster.restart("a")
        with suppress(PublishUnknown):  # Unless it happened to reach the disk.
            await publishing
        await sent.publish(b"later", persistent=False)
        assert [message.body async for message in messages] == [b"later"]


@story(seeds=6)
async def test_a_dead_letter_is_not_mistaken_for_a_transient_one_before_a_power_cut(cluster):
    always_full = {
        "x-max-length": 0,
        "x-overflow": "reject-publish-dlx",
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "overflow",
    }
    await cluster.declare("overflow", node="b")
    await cluster.declare("events", node="a", arguments=always_full)
    events = (await cluster.client("a")).queue("events")
    async with (await cluster.client("b")).queue("overflow").consume(idle=10) as messages:
        cluster.cut("b", "a", one_way=True, drop=True)  # Its answer would be logged, and synced.
        with pytest.raises(PublishRefused):
            await events.publish(b"transient", persistent=False)
        await (await anext(messages)).ack()
        cluster.power_cut("a")
        cluster.heal()
        await cluster.restart("a")
        with pytest.raises(PublishRefused):
            await events.publish(b"persistent")
        assert [message.body async for message in messages] == [b"persistent"]


@story()
async def test_an_exclusive_queue_is_its_connections_alone_and_goes_with_it(cluster):
    owner, stranger = await cluster.client("a"), await cluster.client("b")
    replies = await owner.declare_queue(exclusive=True)
    assert replies.name.startswith("amq.gen-")
    await stranger.queue(replies.name).publish(b"answer")
    with pytest.raises(ResourceLocked):
        await stranger.queue(replies.name).get()
    assert (await replies.get()).body == b"answer"
    await owner.close()
    await until_gone(cluster, replies.name, "b")
    with pytest.raises(PublishRefused):
        await stranger.queue(replies.name).publish(b"late")


@story()
async def test_an_auto_delete_queue_goes_with_its_last_consumer_and_not_before(cluster):
    first, second = await cluster.client("a"), await cluster.client("b")
    queue = await first.declare_queue("chat", auto_delete=True)
    await asyncio.sleep(30)
    async with second.queue("chat").consume():
        async with queue.consume():
            pass
        assert await names_listed(cluster, "c") == ["chat"]
    with pytest.raises(NotFound):
        await queue.show()


@story()
async def test_an_auto_delete_queue_goes_when_its_consumers_node_dies(cluster):
    await cluster.declare("chat", node="a", auto_delete=True)
    await (await cluster.client("b")).queue("chat").consume().__aenter__()
    cluster.kill("b")
    await until_gone(cluster, "chat", "a")


@story(nodes=1)
async def test_a_queue_that_the_disk_refused_to_make_starts_once_it_can(cluster):
    with no_room_for_queues(cluster["a"].disk), pytest.raises(Unavailable, match="No space"):
        await cluster.call("queue.declare", name="orders")
    await cluster.until_shown("orders", state="running")
