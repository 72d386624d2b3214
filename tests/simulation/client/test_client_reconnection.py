"""What the client does when its node or its link fails."""

import asyncio
import gc
import time

import pytest

from broker.client import (
    AccessRefused,
    ConnectionFailed,
    NotFound,
    PublishRefused,
    PublishUnknown,
    Unavailable,
    connect,
)
from broker.protocol.message import PRODUCER_IDLE_S
from broker.queues.leader import intake
from broker.sessions.channel import Channel
from tests.simulation.steps.messages import counts, drain, numbered, take
from tests.simulator.cluster import story

CLIENT = ["client"]


async def paced(bodies, at_midpoint=None):
    for position, body in enumerate(bodies):
        if position % 50 == 0:
            await asyncio.sleep(0.001)
        if at_midpoint and position == len(bodies) // 2:
            at_midpoint()
        yield body


FAULTS = {
    "kill": lambda cluster: cluster.kill("a"),
    "power cut": lambda cluster: cluster.power_cut("a"),
    "freeze": lambda cluster: cluster.pause("a"),
    "reset": lambda cluster: cluster.network.break_links("client", "a"),
    "lost confirms": lambda cluster: cluster.cut("a", CLIENT, one_way=True),
    "partition": lambda cluster: cluster.isolate("a"),
    "stop": lambda cluster: cluster.background(cluster.stop("a")),
    "out of service": lambda cluster: cluster.background(
        cluster.call("node.stop", via="c", name="a")
    ),
}


@story()
@pytest.mark.parametrize("type", ["quorum", "mirrored"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_failover_in_publish_many_neither_loses_doubles_nor_reorders(cluster, type, fault):
    await cluster.declare("q", type=type, node="a")
    client = await cluster.client(timeout=30)
    queue, bodies = client.queue("q"), numbered(6000)
    assert await queue.publish_many(paced(bodies, lambda: FAULTS[fault](cluster))) == 6000
    assert await drain(queue, idle=5) == bodies
    assert client.node != "a"


@story()
async def test_publishes_that_arrive_late_by_the_old_link_are_not_enqueued_again(cluster):
    await cluster.declare("q", type="quorum", node="c")
    queue, bodies = (await cluster.client()).queue("q"), numbered(1000)
    await queue.publish_many(paced(bodies, lambda: cluster.cut(CLIENT, "a")))
    cluster.heal()
    assert await drain(queue, idle=5) == bodies


@story()
async def test_a_frozen_node_is_left_within_seconds(cluster):
    client = await cluster.client()
    cluster.pause("a")
    await cluster.until(lambda: client.node == "b", within_s=6)


@story()
async def test_a_node_without_a_majority_is_the_last_resort(cluster):
    cluster.isolate("a")
    await cluster.until(cluster["a"].node.backend.unready_reason)
    assert (await cluster.client("ab")).node == "b"
    cluster.kill("b")
    status = await (await cluster.client("ab")).call("status")
    assert (status["node"], status["ready"]) == ("a", False)


@story()
async def test_with_no_majority_anywhere_the_client_stays_and_hears_why(cluster):
    await cluster.declare("q", type="quorum", node="a")
    client = await cluster.client()
    cluster.kill("c")
    cluster.isolate("a")
    await cluster.until(cluster["a"].node.backend.unready_reason)
    with pytest.raises(PublishRefused, match="majority"):
        await client.queue("q").publish(b"")
    assert not cluster.logged("lost the connection", on=CLIENT)


@story()
async def test_a_node_out_of_service_can_be_administered_but_is_not_used(cluster):
    await cluster.declare("q", type="quorum")
    client = await cluster.client("a", timeout=5)
    await client.queue("q").publish(b"0")
    await client.call("node.stop", name="a")
    assert not (await client.call("status"))["ready"]
    await client.call("node.start", name="a")
    await client.queue("q").publish(b"1")
    await client.call("node.stop", name="a")
    with pytest.raises(ConnectionFailed, match="service"):
        await client.queue("q").get()


@story(nodes=1)
async def test_a_client_whose_login_is_restored_works_again(cluster):
    async def add_user():
        await cluster.call("user.add", name="temp", password="word")
        rights = dict.fromkeys(("configure", "write", "read"), ".*")
        await cluster.call("permission.set", user="temp", vhost="/", **rights)

    await add_user()
    async with connect("broker://temp:word@a") as client:
        queue = await client.declare_queue("q")
        await cluster.call("user.delete", name="temp")
        with pytest.raises(AccessRefused):
            await queue.show()
        await add_user()
        await cluster.until(lambda: client.connected)
        await queue.publish(b"again")


@story(nodes=1, connections_max=1)
async def test_a_consumer_waits_for_room_on_a_full_node(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    async with queue.consume() as messages:
        cluster.cut(CLIENT, "a")  # The node goes on counting the old connection.
        await cluster.until(lambda: not client.connected)
        cluster.kill("a")
        await asyncio.sleep(3)
        cluster.heal()
        await cluster.start("a")
        rival = await cluster.client()
        await rival.queue("q").publish(b"waited")
        await asyncio.sleep(10)
        assert not client.connected
        await rival.close()
        assert (await anext(messages)).body == b"waited"


@story(nodes=1)
async def test_a_message_too_old_to_resend_ends_as_unknown(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    cluster.cut("a", CLIENT, one_way=True)
    old = asyncio.create_task(queue.publish(b"old"))
    await asyncio.sleep(10)
    unsent = asyncio.create_task(queue.publish(b"unsent"))
    await asyncio.sleep(300)
    cluster.heal()
    with pytest.raises(PublishUnknown, match="too old"):
        await old
    await unsent
    assert await drain(queue) == [b"old", b"unsent"]


@story()
async def test_a_declare_in_flight_is_repeated_on_the_next_node(cluster):
    client = await cluster.client()
    cluster.cut("a", CLIENT, one_way=True)
    await client.declare_queue("q", type="quorum")
    assert client.node == "b"
    assert [shown["name"] for shown in await client.call("queue.list")] == ["q"]


@story(nodes=1)
async def test_a_deleted_user_is_told_so(cluster):
    await cluster.call("user.add", name="temp", password="word")
    rights = dict.fromkeys(("configure", "write", "read"), ".*")
    await cluster.call("permission.set", user="temp", vhost="/", **rights)
    queue = await (await connect("broker://temp:word@a", timeout=None)).declare_queue("q")
    with pytest.raises(AccessRefused):
        async with queue.consume() as messages:
            await cluster.call("user.delete", name="temp")
            await anext(messages)


@pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
@story(seeds=3, nodes=5)
async def test_exactly_one_consumer_is_restored(cluster, kind):
    await cluster.declare("q", type=kind, node="e")
    client, received = await cluster.client("abcd"), []

    async def consume():
        async with client.queue("q").consume(exclusive=True) as messages:
            async for message in messages:
                received.append(message.body)
                await message.ack()

    async def check(body):
        await client.queue("q").publish(body)
        await cluster.until(lambda: body in received)
        await cluster.until_shown("q", via="e", consumers=1, messages=0)

    cluster.background(consume())
    await check(b"0")
    gc.collect(0)
    cluster.kill("a")
    await asyncio.sleep(cluster.random.uniform(0, 0.005))
    cluster.kill("b")
    await check(b"1")
    cluster.cut(CLIENT, client.node)
    await check(b"2")
    assert received == numbered(3)


@story()
@pytest.mark.parametrize("while_away", [False, True])
async def test_a_consumer_whose_queue_is_deleted_raises(cluster, while_away):
    queue = await (await cluster.client("a")).declare_queue("q", type="quorum", node="b")
    with pytest.raises(NotFound, match="'q'"):
        async with queue.consume() as messages:
            if while_away:
                cluster.kill("a")
            await cluster.call("queue.delete", via="b", name="q")
            if while_away:
                await cluster.start("a")
            await take(messages, 1)


@story()
async def test_a_consumer_waits_for_a_queue_that_is_down_unless_it_is_to_end_by_itself(cluster):
    client = await cluster.client("b", timeout=30)
    queue = await client.declare_queue("q", node="a")
    async with queue.consume() as messages:
        with pytest.raises(Unavailable, match="down"):
            async with queue.consume(idle=1) as finite:
                cluster.kill("a")
                killed_at = cluster.loop.now
                await take(finite, 1)
        assert cluster.loop.now - killed_at >= 30
        await asyncio.sleep(100)
        await cluster.restart("a")
        await cluster.until_shown("q", state="running", consumers=1)
        await queue.publish(b"back")
        assert (await anext(messages)).body == b"back"


@story(seeds=2)
@pytest.mark.parametrize("fault", ["reset", "kill"])
@pytest.mark.parametrize("type", ["quorum", "mirrored"])
async def test_stale_settles_never_touch_another_message(cluster, type, fault):
    await cluster.declare("q", type=type, node="a")
    client = await cluster.client()
    queue = client.queue("q")
    await queue.publish_many(numbered(30))
    async with queue.consume(prefetch=20) as messages:
        old = await take(messages, 10)
        FAULTS[fault](cluster)
        await cluster.until(lambda: client.node == "b")
        new = await take(messages, 20)
        for message in old[:5]:
            await message.ack()
        for message in old[5:]:
            await message.nack(requeue=False)
        assert (await queue.show())["messages"] == 25
        for message in new:
            await message.ack()
        rest = await take(messages, 10)
        for message in rest:
            await message.ack()
    assert sorted(message.body for message in new + rest) == sorted(numbered(30))
    assert all(message.redelivered for message in new + rest if int(message.body) < 10)
    assert await counts(queue) == (0, 0)


@story(seeds=2)
async def test_acks_lost_with_their_connection_are_repeated_before_consuming(cluster):
    await cluster.declare("q", type="quorum", node="a")
    queue = (await cluster.client()).queue("q")
    await queue.publish_many(numbered(20))
    async with queue.consume(prefetch=10) as messages:
        first = await take(messages, 10)
        cluster.kill("a")
        for message in first:
            await message.ack()
        assert [message.body for message in await take(messages, 10)] == numbered(20)[10:]
    assert (await queue.show())["messages"] == 10


@story()
@pytest.mark.parametrize("fault", ["lost confirms", "reset", "kill", "stop"])
async def test_an_exclusive_queue_and_its_bindings_follow_their_client(cluster, fault):
    client = await cluster.client(timeout=30)
    news = await client.declare_exchange("news", auto_delete=True)
    queue = await client.declare_queue(exclusive=True, auto_delete=True)
    for key in ("kept", "dropped"):
        await queue.bind(news, routing_key=key)
    await queue.unbind(news, routing_key="dropped")
    async with queue.consume() as messages:
        FAULTS[fault](cluster)
        await cluster.until(lambda: client.node not in ("a", None))
        # The second round comes after the old connection has expired.
        for body in (b"at once", b"later"):
            await news.publish(b"unwanted", routing_key="dropped")
            await news.publish(body, routing_key="kept", mandatory=True)
            (message,) = await take(messages, 1)
            assert message.body == body
            await message.ack()
            cluster.heal()
            await asyncio.sleep(30)


@story(seeds=4)
async def test_an_exclusive_queue_outlasts_a_storm_of_resets_but_not_its_own_deletion(cluster):
    queue = await (await cluster.client(timeout=30)).declare_queue(exclusive=True, auto_delete=True)
    async with queue.consume() as messages:
        for _ in range(40):
            await asyncio.sleep(cluster.random.choice([0.01, 0.1]) * cluster.random.random())
            for name in cluster.names:
                cluster.network.break_links("client", name)
        await asyncio.sleep(5)
        await queue.publish(b"still here")
        assert (await anext(messages)).body == b"still here"
        await queue.delete()
        with pytest.raises(NotFound):
            await take(messages, 1)
    assert await cluster.call("queue.list") == []


@story()
async def test_a_long_handler_keeps_its_connection_and_its_message(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q", type="quorum")
    await queue.publish(b"slow")
    async with queue.consume() as messages, (await anext(messages)).process():
        await asyncio.sleep(100)
        assert await counts(queue) == (0, 1)
    assert await counts(queue) == (0, 0)
    assert not cluster.logged("lost the connection", on=CLIENT)


@story(nodes=1)
async def test_a_client_that_was_suspended_does_not_resend_an_old_message(cluster, monkeypatch):
    # A suspended machine's monotonic clock stands still, while the queue forgets its publisher.
    monkeypatch.setattr(intake, "PRODUCER_IDLE_S", 10)
    queue = await (await cluster.client()).declare_queue("q")
    cluster.cut("a", CLIENT, one_way=True)
    publishing = asyncio.gather(queue.publish(b"once"), return_exceptions=True)
    await asyncio.sleep(60)
    woken_at = time.time() + PRODUCER_IDLE_S
    monkeypatch.setattr(time, "time", lambda: woken_at)
    cluster.heal()
    (outcome,) = await publishing
    assert await drain(queue) == [b"once"]
    assert isinstance(outcome, PublishUnknown)


@story(nodes=1)
async def test_waiting_for_a_new_subscription_is_not_idleness(cluster, monkeypatch):
    async def slow_consume(*arguments, **options):
        asked.set()
        await asyncio.sleep(3)  # As while its queue elects a leader.
        return await consume(*arguments, **options)

    queue = await (await cluster.client()).declare_queue("q")
    asked, consume = asyncio.Event(), Channel.consume
    await queue.publish_many(numbered(2))
    async with queue.consume(prefetch=1, idle=1) as messages:
        first = await anext(messages)
        monkeypatch.setattr(Channel, "consume", slow_consume)
        cluster.network.break_links("client", "a")
        await asked.wait()
        await first.ack()
        assert [it.body async for it in messages] == numbered(2)[1:]


@story(seeds=2)
async def test_an_ack_outlasts_a_node_that_is_cut_off_and_a_reject_comes_again(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    orders = (await cluster.client("ab")).queue("orders")
    await orders.publish_many([b"acked", b"rejected"])
    async with orders.consume() as messages:
        acked, rejected = await anext(messages), await anext(messages)
        await messages.stop()
        cluster.cut("a", "bc")
        await acked.ack()
        await rejected.nack(requeue=False)
    async with orders.consume(idle=10) as messages:
        came = [(message.body, message.redelivered) async for message in messages]
    assert came == [(b"rejected", True)]
