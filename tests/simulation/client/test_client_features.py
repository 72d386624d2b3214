"""The client's keywords and methods for what goes beyond RabbitMQ."""

import asyncio

import pytest

from broker.client import NotFound, PreconditionFailed, Redriven
from broker.queues.jobs.browsing import MESSAGES_MAX
from tests.simulation.steps.messages import counts, drain, numbered
from tests.simulator.cluster import story

TEN_YEARS_MS = 315_360_000_000


def now():
    return asyncio.get_running_loop().time()


async def with_dead_letters(cluster, client, bodies):
    dead = await client.declare_queue("dead", type="quorum")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    work = await client.declare_queue("work", type="quorum", arguments=arguments)
    await work.publish_many(bodies)
    async with work.consume(prefetch=0, idle=1) as messages:
        async for message in messages:
            await message.nack(requeue=False)
    await cluster.until_shown("dead", messages_ready=len(bodies))
    return work, dead


@story(nodes=1)
async def test_declare_keywords_become_arguments(cluster):
    client, arguments = await cluster.client(), {"x-max-length": 9}
    queue = await client.declare_queue(
        "q", dedup_window=5000, retry_backoff=(10, 20), arguments=arguments
    )
    expected = {"x-max-length": 9, "x-dedup-window": 5000, "x-retry-backoff": [10, 20]}
    assert (await queue.show())["arguments"] == expected
    assert arguments == {"x-max-length": 9}
    await asyncio.gather(*(queue.publish(b"%d" % n, message_id=str(n % 2)) for n in range(6)))
    assert await drain(queue) == [b"0", b"1"]
    for keywords, cause in (({"dedup_window": 0}, "dedup"), ({"retry_backoff": []}, "backoff")):
        with pytest.raises(PreconditionFailed, match=cause):
            await client.declare_queue("bad", **keywords)
    with pytest.raises(NotFound):
        await client.queue("bad").show()


@story(nodes=1)
async def test_publish_keywords_become_headers_and_peek_tells_each_state(cluster):
    queue, headers = await (await cluster.client()).declare_queue("q"), {"region": "eu"}
    await queue.publish(b"later", delay=60_000, headers=headers)
    await queue.publish_many([b"first", b"second"], order_key="k", delay=None)
    assert headers == {"region": "eu"}
    peeked = await queue.peek(10)
    assert [(each.body, each.state, each.headers) for each in peeked] == [
        (b"first", "ready", {"x-order-key": "k"}),
        (b"second", "behind", {"x-order-key": "k"}),
        (b"later", "delayed", {"region": "eu", "x-delay": 60_000}),
    ]
    assert not hasattr(peeked[0], "ack")
    assert (await queue.get()).redelivered is False


@story(nodes=1)
async def test_publish_many_takes_properties_for_each_message(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    items = [(b"own", {"message_id": "1", "app_id": "other"}), b"plain", (bytearray(b"x"), {})]
    assert await queue.publish_many(items, app_id="shared") == 3
    with pytest.raises(ValueError, match="delay must be"):
        await queue.publish_many([b"before", (b"bad", {"delay": -1}), b"after"])
    assert [(each.body, each.message_id, each.app_id) for each in await queue.peek(9)] == [
        (b"own", "1", "other"),
        (b"plain", None, "shared"),
        (b"x", None, "shared"),
        (b"before", None, None),
    ]


@story(nodes=1)
async def test_a_bad_delay_or_key_is_refused_before_it_is_sent(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    for delay in (-1, 1.5, True, "5", TEN_YEARS_MS + 1):
        with pytest.raises(ValueError, match="delay must be"):
            await queue.publish(b"", delay=delay)
    for key in ("", 1.5, ["a"], True):
        with pytest.raises(ValueError, match="order_key must be"):
            await queue.publish_many([b""], order_key=key)
    await queue.publish(b"", delay=TEN_YEARS_MS, order_key=0)
    assert (await queue.show())["messages"] == 1


@story()
async def test_each_nack_waits_for_its_own_delay_or_else_the_back_off(cluster):
    client = await cluster.client("b")
    queue = await client.declare_queue("q", type="quorum", node="a", retry_backoff=[6000])
    delays = {b"9": 9000, b"6": None, b"3": 3000, b"0": 0}
    await queue.publish_many(delays)
    async with queue.consume() as messages:
        held, start = [await anext(messages) for _ in delays], now()
        for message in held:
            await message.nack(delay=delays[message.body])
        for seconds in (0, 3, 6, 9):
            message = await anext(messages)
            assert (message.body, message.redelivered) == (b"%d" % seconds, True)
            assert seconds - 0.001 <= now() - start < seconds + 1


@story(nodes=1)
async def test_a_refused_nack_leaves_the_message_unsettled(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    await queue.publish(b"")
    message = await queue.get()
    for keywords in ({"delay": -1}, {"delay": TEN_YEARS_MS + 1}, {"delay": 5, "requeue": False}):
        with pytest.raises(ValueError, match="delay"):
            await message.nack(**keywords)
    assert await counts(queue) == (0, 1)
    await message.nack(delay=TEN_YEARS_MS)
    assert (await queue.show())["messages_delayed"] == 1


@story(nodes=1)
async def test_peek_goes_on_past_one_answer(cluster):
    queue = await (await cluster.client()).declare_queue("q")
    assert await queue.peek() == []
    await queue.publish_many(bodies := numbered(MESSAGES_MAX + 50))
    assert [each.body for each in await queue.peek()] == bodies[:1]
    assert [each.body for each in await queue.peek(MESSAGES_MAX + 5, position=7)] == bodies[7:-38]
    assert [each.body for each in await queue.peek(10**9, position=3)] == bodies[3:]
    assert await queue.peek(position=len(bodies)) == []
    for count, position in ((0, 0), (1, -1)):
        with pytest.raises(PreconditionFailed, match="at least"):
            await queue.peek(count, position=position)


@story()
async def test_redrive_moves_a_count_or_all_and_reports_its_steps(cluster):
    bodies, steps = numbered(2 * MESSAGES_MAX + 20), []
    work, dead = await with_dead_letters(cluster, await cluster.client(), bodies)
    await dead.publish(b"never died")
    with pytest.raises(PreconditionFailed, match="at least 1"):
        await dead.redrive(0)
    assert await dead.redrive(MESSAGES_MAX + 5) == Redriven(MESSAGES_MAX + 5, 0, MESSAGES_MAX + 16)
    assert await dead.redrive(progress=steps.append) == Redriven(MESSAGES_MAX + 15, 1, 0)
    assert len(steps) > 1
    assert {sum(step) for step in steps} == {MESSAGES_MAX + 16}
    assert await drain(work) == bodies
    assert await drain(dead) == [b"never died"]


@story()
@pytest.mark.parametrize("count", [None, 5])
async def test_a_redrive_is_repeated_on_a_new_connection(cluster, count):
    client = await cluster.client("abc")
    work, dead = await with_dead_letters(cluster, client, numbered(10))
    cluster.pause(node := client.node)
    redriving = asyncio.ensure_future(dead.redrive(count))
    await asyncio.sleep(0.1)
    cluster.kill(node)
    moved = count or 10
    assert await redriving == Redriven(moved, 0, 10 - moved)
    assert await drain(work, idle=5) == numbered(moved)


@story()
async def test_convert_returns_once_it_is_complete(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish_many(bodies := numbered(100))
    for type, copies in (("quorum", 3), ("classic", 1), ("mirrored", 3), ("mirrored", 3)):
        await queue.convert(type)
        shown = await queue.show()
        assert ("mirrored" if shown["mirrored"] else shown["type"]) == type
        assert (shown["converting"], len(shown["synchronised"])) == (False, copies)
    assert await drain(queue) == bodies
    with pytest.raises(PreconditionFailed, match="exclusive"):
        await (await client.declare_queue(exclusive=True)).convert("quorum")


@story()
async def test_convert_waits_for_a_queue_that_is_down_even_if_its_own_node_fails(cluster):
    await cluster.declare("q", node="c")
    client = await cluster.client("ab")
    await client.queue("q").publish(b"kept")
    cluster.kill("c")
    converting = asyncio.ensure_future(client.queue("q").convert("quorum"))
    await asyncio.sleep(10)
    await cluster.restart(client.node)
    await asyncio.sleep(10)
    assert not converting.done()
    await cluster.start("c")
    await converting
    shown = await client.queue("q").show()
    assert (shown["type"], shown["converting"], shown["messages"]) == ("quorum", False, 1)
