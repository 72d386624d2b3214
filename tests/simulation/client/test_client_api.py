"""The asyncio client against healthy nodes."""

import asyncio
import itertools

import pytest

from broker.client import (
    AccessRefused,
    ConnectionFailed,
    NotAllowed,
    NotFound,
    PreconditionFailed,
    PublishRefused,
    ResourceLocked,
    connect,
)
from tests.simulation.steps.messages import counts, drain, numbered
from tests.simulator.cluster import PASSWORD, USER, story

MIB = 1024 * 1024
each_type = pytest.mark.parametrize("type", ["classic", "mirrored", "quorum"])


@story()
@each_type
async def test_messages_pass_in_order_through_another_node(cluster, type):
    async with await cluster.client("b") as client:
        queue = await client.declare_queue("日志", type=type, node="a")
        bodies = numbered(3000)
        assert await queue.publish_many(iter(bodies[:2000])) == 2000
        await asyncio.gather(*map(queue.publish, bodies[2000:]))
        assert await counts(queue) == (3000, 0)
        assert await drain(queue) == bodies
        assert await counts(queue) == (0, 0)
        assert client.node == "b"


@story(nodes=1)
async def test_every_property_comes_back(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    properties = {
        "persistent": False,
        "headers": {"region": "eu", "tries": [1, None, {"raw": b"\xff"}]},
        "content_type": "text/plain",
        "content_encoding": "gzip",
        "priority": 3,
        "correlation_id": "c",
        "reply_to": "r",
        "expiration": 60_000,
        "message_id": "m",
        "timestamp": 1_700_000_000,
        "type": "t",
        "user_id": USER,
        "app_id": "app",
    }
    await queue.publish(bytearray(b"full"), **properties)
    await queue.publish(b"")
    full, bare = await queue.get(), await queue.get()
    assert {name: getattr(full, name) for name in properties} == properties
    assert (full.body, full.exchange, full.routing_key) == (b"full", "", "q")
    assert (bare.body, bare.headers, bare.persistent, bare.priority) == (b"", {}, True, None)
    assert await queue.get() is None


@story(nodes=1)
async def test_arguments_that_cannot_be_sent_raise_at_once(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    with pytest.raises(TypeError, match="bytes, not str"):
        await queue.publish("text")
    with pytest.raises(TypeError, match="bytes, not int"):
        await queue.publish_many(b"one body")
    with pytest.raises(TypeError, match="colour"):
        await queue.publish(b"", colour="red")
    with pytest.raises(ValueError, match="expiration"):
        await queue.publish(b"", expiration=-1)
    with pytest.raises(ValueError, match="window"):
        await queue.publish_many([b""], window=0)
    with pytest.raises(ValueError, match="prefetch"):
        queue.consume(prefetch=-1)
    with pytest.raises(RuntimeError, match="enter the consumer"):
        await anext(queue.consume())
    with pytest.raises(PreconditionFailed):
        await client.call("queue.show", nam="q")
    assert await counts(queue) == (0, 0)


@story(nodes=1)
async def test_a_missing_queue_is_named(cluster):
    missing = (await cluster.client()).queue("nowhere")
    with pytest.raises(PublishRefused, match="no queue 'nowhere'"):
        await missing.publish(b"")
    with pytest.raises(PublishRefused) as caught:
        await missing.publish_many(numbered(50), window=10)
    assert caught.value.positions == list(range(50))
    with pytest.raises(PublishRefused) as caught:
        await missing.publish_many(itertools.repeat(b""), window=10)
    assert caught.value.positions == list(range(caught.value.taken))
    for attempt in (missing.get, missing.show, missing.purge, missing.consume().__aenter__):
        with pytest.raises(NotFound, match="nowhere"):
            await attempt()


@story(nodes=1, message_bytes_max=10 * MIB)
async def test_the_largest_message_fits_and_a_larger_one_is_refused_alone(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    largest = bytes(10 * MIB)
    outcomes = await asyncio.gather(
        *map(queue.publish, [b"before", largest, largest * 2, largest, b"after"]),
        return_exceptions=True,
    )
    assert [outcome is None for outcome in outcomes] == [True, True, False, True, True]
    assert isinstance(outcomes[2], PublishRefused) and str(10 * MIB) in str(outcomes[2])
    assert await drain(queue) == [b"before", largest, largest, b"after"]


@story(nodes=1)
async def test_a_full_queue_refuses_by_position(cluster):
    arguments = {"x-max-length": 5, "x-overflow": "reject-publish"}
    queue = await (await cluster.client()).declare_queue("q", arguments=arguments)
    with pytest.raises(PublishRefused) as caught:
        await queue.publish_many(numbered(8))
    assert (caught.value.positions, caught.value.unknown) == ([5, 6, 7], [])
    assert await drain(queue) == numbered(5)


@story(nodes=1)
async def test_an_async_input_is_sent_as_it_comes_and_its_error_follows_the_confirms(cluster):
    queue = await (await cluster.client()).declare_queue("q")

    async def trickle():
        yield b"first"
        await cluster.until_shown("q", messages=1)
        yield b"second"
        raise OSError("the input broke")

    with pytest.raises(OSError, match="the input broke"):
        await queue.publish_many(trickle())
    assert await counts(queue) == (2, 0)


@story(nodes=1)
async def test_a_stalled_node_holds_back_the_input(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    narrow, wide = iter(numbered(100)), iter([bytes(MIB)] * 50)
    cluster["a"].disk.stall()
    publishing = asyncio.gather(queue.publish_many(narrow, window=7), queue.publish_many(wide))
    await asyncio.sleep(1)
    assert (narrow.__length_hint__(), wide.__length_hint__()) == (93, 18)
    (session,) = cluster["a"].node.sessions
    assert sum(channel.unresolved_bytes for channel in session.channels) < 10 * MIB
    cluster["a"].disk.resume()
    assert await publishing == [100, 50]


@story(nodes=1)
async def test_more_calls_than_the_node_takes_at_once_wait_their_turn(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish_many(numbered(600))
    messages = await asyncio.gather(*(queue.get() for _ in range(600)))
    assert sorted(message.body for message in messages) == sorted(numbered(600))


@story(nodes=1)
async def test_exchanges_route_by_their_bindings(cluster):
    client = await cluster.client()
    events = await client.declare_exchange("events", type="topic")
    copies = await client.declare_exchange("copies", type="fanout")
    queue = await client.declare_queue("q")
    await copies.bind(events, routing_key="eu.*")
    await queue.bind("copies")
    await events.publish_many([b"routed"], routing_key="eu.paris", mandatory=True)
    await events.publish(b"dropped", routing_key="us.boston")
    await queue.unbind(copies)
    with pytest.raises(PublishRefused, match=r"'events' routes 'eu\.rome' to no queue"):
        await events.publish(b"returned", routing_key="eu.rome", mandatory=True)
    await events.delete()
    with pytest.raises(PublishRefused, match="no exchange 'events'"):
        await events.publish(b"refused")
    message = await queue.get()
    assert (message.body, message.exchange) == (b"routed", "events")
    assert await queue.get() is None


@story()
@each_type
async def test_counts_get_and_purge_see_earlier_settles(cluster, type):
    queue = await (await cluster.client("b")).declare_queue("q", type=type, node="a")
    await queue.publish_many(numbered(4))
    await (await queue.get()).ack()
    assert await counts(queue) == (3, 0)
    await (await queue.get()).nack(requeue=False)
    await (await queue.get()).nack()
    again = await queue.get()
    assert (again.body, again.redelivered) == (b"2", True)
    await again.nack()
    assert await queue.purge() == 2
    await queue.publish(b"last")
    with pytest.raises(PreconditionFailed):
        await queue.delete(if_empty=True)
    assert await queue.delete() == 1


@story()
async def test_leaving_a_consumer_hands_back_the_unseen_at_no_cost(cluster):
    client = await cluster.client("b")
    queue = await client.declare_queue("q", type="quorum", arguments={"x-delivery-limit": 1})
    await queue.publish_many(numbered(10))
    for body in numbered(8):
        async with queue.consume(prefetch=10) as messages:
            message = await anext(messages)
            assert message.body == body
            await message.ack()
    async with queue.consume() as messages:
        kept = await anext(messages)
    assert await counts(queue) == (1, 1)
    await kept.ack()
    assert await counts(queue) == (1, 0)


@story(nodes=1)
async def test_process_acks_on_success_and_nacks_on_error(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish_many([b"bad", b"good"])
    async with queue.consume(prefetch=1) as messages:
        for requeue in (True, False):
            with pytest.raises(KeyError):
                async with (await anext(messages)).process(requeue=requeue) as message:
                    assert (message.body, message.redelivered) == (b"bad", not requeue)
                    raise KeyError
        async with (await anext(messages)).process() as message:
            assert message.body == b"good"
    assert await counts(queue) == (0, 0)


@story(nodes=1)
async def test_auto_ack_keeps_to_its_prefetch(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish_many(numbered(50))
    async with queue.consume(auto_ack=True, prefetch=5, idle=1) as messages:
        await asyncio.sleep(1)
        assert await counts(queue) == (45, 0)
        assert [message.body async for message in messages] == numbered(50)
    assert await counts(queue) == (0, 0)


@story(nodes=1)
async def test_consumer_priority_and_exclusivity(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    async with queue.consume(idle=1) as low, queue.consume(priority=5, idle=1) as high:
        await queue.publish_many(numbered(10))
        assert [message.body async for message in high] == numbered(10)
        assert [message async for message in low] == []
    async with queue.consume(exclusive=True):
        with pytest.raises(AccessRefused, match="exclusive"):
            await queue.consume().__aenter__()


@story(nodes=1)
async def test_a_cancelled_get_or_consume_leaves_nothing_held(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish(b"only")
    for begin in (queue.get, queue.consume().__aenter__):
        task = asyncio.create_task(begin())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(1)
        assert await counts(queue) == (1, 0)
    assert (await queue.show())["consumers"] == 0


@story()
@pytest.mark.parametrize("direct", [False, True])
async def test_a_reply_finds_its_caller_on_another_node(cluster, direct):
    caller, server = await cluster.client("a"), await cluster.client("b")
    requests = await server.declare_queue("requests")
    if direct:
        replies = caller.queue("amq.rabbitmq.reply-to")
    else:
        replies = await caller.declare_queue(exclusive=True)
        with pytest.raises(ResourceLocked):
            await server.queue(replies.name).get()
    async with replies.consume(auto_ack=True) as answers:
        await caller.queue("requests").publish(b"ping", reply_to=replies.name)
        await server.queue((await requests.get()).reply_to).publish(b"pong")
        assert (await anext(answers)).body == b"pong"


@story(nodes=1)
async def test_closing_finishes_the_work_in_hand_and_then_refuses_more(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await client.declare_queue("private", exclusive=True)
    await queue.publish_many(numbered(3))
    messages = await queue.consume().__aenter__()
    acked, kept = await anext(messages), await anext(messages)
    await acked.ack()
    publishing = asyncio.create_task(queue.publish(b"3"))
    await asyncio.sleep(0)
    await client.close()
    await publishing
    await client.close()
    assert [message async for message in messages] == []
    for attempt in (kept.ack, queue.get, queue.show):
        with pytest.raises(ConnectionFailed, match="closed"):
            await attempt()
    with pytest.raises(PublishRefused, match="closed"):
        await queue.publish(b"late")
    other = await cluster.client()
    assert await drain(other.queue("q")) == [b"1", b"2", b"3"]
    assert [shown["name"] for shown in await other.call("queue.list")] == ["q"]


@story(nodes=1)
async def test_an_alarm_is_announced_and_stops_only_publishes(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish_many(numbered(3))
    disk = cluster["a"].disk
    capacity, disk.capacity = disk.capacity, disk.used_bytes() + 10 * MIB
    assert "disk" in await cluster.until(lambda: client.blocked)
    assert "disk" in await cluster.until(lambda: cluster.logged("holding", on=["client"])[0])
    held = asyncio.create_task(queue.publish(b"held"))
    await (await queue.get()).ack()
    assert await drain(queue) == [b"1", b"2"]
    assert not held.done()
    disk.capacity = capacity
    await held
    assert await cluster.until(lambda: client.blocked is None)


@story(started=False)
async def test_connect_says_why_each_node_will_not_do(cluster):
    with pytest.raises(ConnectionFailed) as caught:
        await connect("broker://a,unheard-of")
    assert str(caught.value) == (
        "cannot connect to a:7670: connection refused; unheard-of:7670: Name or service not known"
    )
    assert cluster.loop.now < 1
    await cluster.start("a")
    with pytest.raises(ConnectionFailed) as caught:
        await connect(f"broker://{USER}:{PASSWORD}@a")
    assert cluster["a"].node.backend.unready_reason() in str(caught.value)
    await cluster.start("bc")
    await cluster.ready()
    with pytest.raises(AccessRefused, match="wrong user name or password"):
        await connect(f"broker://{USER}:guess@a,b")
    with pytest.raises(NotAllowed, match="'shop' not found"):
        await connect(f"broker://{USER}:{PASSWORD}@a,b/shop")
