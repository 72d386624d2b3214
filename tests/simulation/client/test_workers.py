"""`serve`, and stopping a consumer."""

import asyncio
from itertools import pairwise

import pytest

from broker.client import NotFound
from broker.client.feed import Subscription
from tests.simulation.steps.messages import counts, drain, numbered
from tests.simulator.cluster import story


async def a_queue(cluster, **options):
    return await (await cluster.client()).declare_queue("q", **options)


@story(nodes=1)
async def test_it_runs_so_many_at_once_and_slow_handlers_hold_no_more(cluster):
    queue, running, peaks, stop = await a_queue(cluster), set(), [], asyncio.Event()

    async def handle(message):
        running.add(message.body)
        peaks.append(len(running))
        await asyncio.sleep(1)
        running.remove(message.body)

    await queue.publish_many(numbered(40))
    serving = asyncio.create_task(queue.serve(handle, concurrency=4, stop=stop))
    await asyncio.sleep(2.5)
    assert await counts(queue) == (28, 4)
    await cluster.until_shown("q", messages=0)
    stop.set()
    await serving
    assert (max(peaks), len(peaks)) == (4, 40)


@story(nodes=1)
@pytest.mark.parametrize("type", ["classic", "quorum"])
@pytest.mark.parametrize(
    ("backoff", "waits"), [(None, [1, 2, 4, 8, 16, 32, 60, 60]), ([300, 5000], [0.3, 5, 5])]
)
async def test_a_failure_is_logged_and_retried_ever_later(cluster, type, backoff, waits):
    cluster.expect_traceback("the handler of 'q' failed")
    queue, times = await a_queue(cluster, type=type, retry_backoff=backoff), []

    def handle(message):
        times.append(cluster.loop.now)
        if len(times) <= len(waits):
            raise KeyError("not yet")

    cluster.background(queue.serve(handle))
    await queue.publish(b"job")
    await asyncio.sleep(sum(waits) + 5)
    assert [b - a for a, b in pairwise(times)] == pytest.approx(waits, abs=0.1)
    assert await counts(queue) == (0, 0)
    assert cluster.logged("the handler of 'q' failed", on=["client"])


@story(nodes=1)
async def test_a_handler_s_own_settlement_stands_and_spent_messages_die(cluster):
    cluster.expect_traceback("the handler of 'q' failed")
    client = await cluster.client()
    failed = await client.declare_queue("failed")
    arguments = {
        "x-delivery-limit": 1,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "failed",
    }
    queue = await client.declare_queue("q", arguments=arguments)

    async def handle(message):
        if message.body == b"rejected":
            await message.nack(requeue=False)
        elif message.body == b"awaits something cancelled":
            (future := asyncio.Future()).cancel()
            await future

    await queue.publish_many([b"awaits something cancelled", b"rejected", b"fine"])
    cluster.background(queue.serve(handle))
    await cluster.until_shown("failed", messages=2)
    assert await drain(failed) == [b"rejected", b"awaits something cancelled"]


@story(nodes=1)
@pytest.mark.parametrize("how", ["event", "cancel", "close"])
async def test_stopping_finishes_what_has_begun_and_costs_the_rest_no_attempt(cluster, how):
    client = await cluster.client()
    queue = await client.declare_queue("q", type="quorum", arguments={"x-delivery-limit": 0})
    begun, finished, stop, slow = [], [], asyncio.Event(), asyncio.Event()

    async def handle(message):
        begun.append(message.body)
        if len(begun) > 1500:  # By now it holds many ahead.
            slow.set()
            await asyncio.sleep(50)
        finished.append(message.body)

    await queue.publish_many(numbered(5000))
    serving = asyncio.create_task(queue.serve(handle, concurrency=3, stop=stop))
    await slow.wait()
    if how == "close":
        await client.close()
    else:
        serving.cancel() if how == "cancel" else stop.set()
    await asyncio.wait([serving])
    assert serving.cancelled() == (how == "cancel")
    assert begun == sorted(finished, key=int) and len(begun) <= 1503
    assert begun + await drain((await cluster.client()).queue("q")) == numbered(5000)


@story(nodes=1)
async def test_a_second_cancel_interrupts_the_handlers(cluster):
    queue = await a_queue(cluster)
    await queue.publish(b"endless")
    serving = asyncio.create_task(queue.serve(lambda message: asyncio.Future()))
    for _ in range(2):
        await asyncio.sleep(1)
        assert serving.cancel()
    await asyncio.wait([serving])
    await cluster.until_shown("q", messages_ready=1, consumers=0)


@story(nodes=1)
async def test_a_handler_may_close_its_client(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish(b"last")
    await queue.serve(lambda message: client.close())
    assert not client.connected


@story(nodes=1)
async def test_quick_handlers_hold_work_ahead_until_one_turns_slow(cluster):
    queue, slow = await a_queue(cluster), asyncio.Event()

    async def handle(message):
        if message.body == b"3000":
            slow.set()
            await asyncio.sleep(100)

    await queue.publish_many(numbered(9000))
    cluster.background(queue.serve(handle))
    await slow.wait()
    assert (await counts(queue))[1] > 10
    await asyncio.sleep(0.5)
    assert await counts(queue) == (5999, 1)


@story(seeds=6)
@pytest.mark.parametrize("fault", ["reset", "kill"])
async def test_keys_keep_their_order_through_reconnects(cluster, fault):
    await cluster.declare("q", type="quorum", node="a")
    client, running, handled = await cluster.client(), set(), {key: [] for key in range(3)}
    queue = client.queue("q")

    async def handle(message):
        key, position = message.json()
        if key in running:
            handled[key].append("overlap")
        running.add(key)
        await asyncio.sleep(cluster.random.choice([0, 0.01, 0.5, 3]))
        running.discard(key)
        handled[key].append(position)

    for position in range(20):
        for key in handled:
            await queue.publish(json=[key, position], order_key=key)
    cluster.background(queue.serve(handle, concurrency=cluster.random.choice([2, 5])))
    for _ in range(5):
        await asyncio.sleep(cluster.random.uniform(1, 3))
        await cluster.until(lambda: client.connected)
        if fault == "reset":
            cluster.network.break_links("client", client.node)
        else:
            cluster.kill(name := client.node)
            await cluster.restart(name)
    await cluster.until_shown("q", messages=0)
    assert handled == {key: list(range(20)) for key in handled}


@story()
async def test_it_outwaits_a_queue_that_is_down_and_ends_with_a_deleted_one(cluster):
    await cluster.declare("q", node="a")
    queue, handled = (await cluster.client("b", timeout=5)).queue("q"), []
    cluster.kill("a")
    serving = asyncio.gather(queue.serve(handled.append), return_exceptions=True)
    await asyncio.sleep(100)
    await cluster.restart("a")
    await cluster.until_shown("q", consumers=1)
    await queue.publish(b"late")
    await cluster.until(lambda: handled)
    await queue.delete()
    assert isinstance((await serving)[0], NotFound)


@story(nodes=1)
@pytest.mark.parametrize("auto_ack", [False, True])
async def test_a_consumer_that_is_stopped_lets_its_handler_ack_and_loses_nothing(cluster, auto_ack):
    queue, handled = await a_queue(cluster, arguments={"x-delivery-limit": 0}), []
    messages = queue.consume(prefetch=10, auto_ack=auto_ack)

    async def consume():
        async with messages:
            async for message in messages:
                async with message.process():
                    await asyncio.sleep(1)
                    handled.append(message.body)

    await queue.publish_many(numbered(30))
    consuming = asyncio.create_task(consume())
    await asyncio.sleep(2.5)
    await messages.stop()
    await consuming
    assert auto_ack or len(handled) == 3
    assert handled + await drain(queue) == numbered(30)


@story(nodes=1)
@pytest.mark.parametrize("when", ["before it starts", "during an outage"])
async def test_a_consumer_can_be_stopped_with_no_subscription(cluster, when):
    async def consume():
        async with messages:
            return [message async for message in messages]

    messages = (await a_queue(cluster)).consume()
    cluster.kill("a")
    consuming = asyncio.create_task(consume())
    if when == "during an outage":
        await asyncio.sleep(5)
    await messages.stop()
    assert await consuming == []


@story(nodes=1)
@pytest.mark.parametrize("limit", [3, None])
async def test_one_nack_costs_one_attempt(cluster, limit, monkeypatch):
    arguments = {"x-delivery-limit": limit} if limit else {}
    queue = await (await cluster.client()).declare_queue("q", type="quorum", arguments=arguments)
    runs, deliveries, real = [], [], Subscription.on_delivery
    monkeypatch.setattr(Subscription, "on_delivery", lambda *a: deliveries.append(1) or real(*a))

    async def handle(message):
        runs.append(message.body)
        if len(runs) == 1:
            await message.nack()
            await asyncio.sleep(1)  # Cleans up, say.

    await queue.publish(b"job")
    cluster.background(queue.serve(handle))
    await asyncio.sleep(10)
    seen = len(runs), len(deliveries), await counts(queue)
    assert seen[0] == 2 and seen[1] < 20, f"runs, deliveries, counts: {seen}"


@story(nodes=1)
@pytest.mark.parametrize("redelivered", [False, True])
async def test_a_queue_declared_anew_shares_no_numbers_with_the_old(cluster, redelivered):
    client, handled = await cluster.client(), []
    queue = await client.declare_queue("q", durable=False)

    async def handle(message):
        await asyncio.sleep(20)
        handled.append(message.body)

    await queue.publish(b"old")
    cluster.background(queue.serve(handle, concurrency=2))
    await asyncio.sleep(1)
    # The worker is away for a moment, in which the queue is replaced.
    link = client._context.link
    dial, gate = link._dial, asyncio.Event()

    async def late_dial():
        await gate.wait()
        return await dial()

    link._dial = late_dial
    await cluster.restart("a")
    other = await (await cluster.client()).declare_queue("q", durable=False)
    await other.publish(b"new")
    if redelivered:
        await (await other.get()).nack()
        await counts(other)
    gate.set()
    await asyncio.sleep(200)
    assert (handled, await counts(other)) == ([b"old", b"new"], (0, 0))


@story(nodes=1)
async def test_a_restored_exclusive_queue_shares_no_numbers_with_the_old(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q", exclusive=True)
    await queue.publish(b"old")
    cluster.background(queue.serve(lambda message: asyncio.sleep(20), concurrency=2))
    await asyncio.sleep(1)
    await cluster.restart("a")
    await queue.publish(b"new")
    await asyncio.sleep(200)
    assert await counts(queue) == (0, 0)


@story(nodes=1)
async def test_two_handlers_may_close_their_client(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    await queue.publish_many([b"quit", b"quit"])

    async def handle(message):
        await asyncio.sleep(0.1)
        await client.close()

    done, _ = await asyncio.wait(
        [asyncio.create_task(queue.serve(handle, concurrency=2))], timeout=600
    )
    assert done, "deadlock"


@story(nodes=1)
async def test_one_cancel_lets_the_handlers_of_two_queues_finish(cluster):
    async def main():
        async with await cluster.client(timeout=30) as client:
            idle, busy = await client.declare_queue("idle"), await client.declare_queue("q")
            await busy.publish(b"job")
            await asyncio.gather(idle.serve(print), busy.serve(lambda _: asyncio.sleep(5)))

    running = asyncio.create_task(main())
    await asyncio.sleep(1)
    running.cancel()  # What Ctrl-C does.
    await asyncio.sleep(20)
    assert await counts((await cluster.client()).queue("q")) == (0, 0)


@story(seeds=3)
async def test_a_prefetch_lowered_while_subscribing_takes_effect(cluster, monkeypatch):
    await cluster.declare("q", type="quorum", node="a")
    client = await cluster.client("ab")
    queue, pause_s, delivered, real = client.queue("q"), [0.001], [], Subscription.on_delivery
    monkeypatch.setattr(
        Subscription, "on_delivery", lambda *a: delivered.extend(a[2].messages) or real(*a)
    )
    await queue.publish_many(numbered(5000))
    cluster.background(queue.serve(lambda message: asyncio.sleep(pause_s[0])))
    await asyncio.sleep(1)
    cluster.kill("a")
    pause_s[0] = 2
    await asyncio.sleep(20)
    delivered.clear()
    await asyncio.sleep(10)
    assert len(delivered) < 20, f"{len(delivered)} deliveries for 5 handled"


@story()
@pytest.mark.parametrize("type", ["classic", "quorum", "mirrored"])
@pytest.mark.parametrize("fault", ["restart", "kill", "pause", "links"])
async def test_one_worker_keeps_keys_in_order_when_the_leader_fails(cluster, type, fault):
    await cluster.declare("q", type=type, node="a")
    queue = (await cluster.client("c")).queue("q")
    running, handled = set(), {key: [] for key in range(60)}

    async def handle(message):
        key, position = message.json()
        if key in running:
            handled[key].append("overlap")
        running.add(key)
        await asyncio.sleep(cluster.random.choice([0.001, 0.005, 0.02]))
        running.discard(key)
        handled[key].append(position)

    await queue.publish_many(
        (b"[%d,%d]" % (key, at), {"order_key": key}) for at in range(20) for key in handled
    )
    cluster.background(queue.serve(handle, concurrency=4))
    for _ in range(3):
        await asyncio.sleep(cluster.random.uniform(0.3, 0.6))
        if (leader := await cluster.leader_of("q")) == "c":
            break
        if fault == "links":
            cluster.network.break_links(leader, "c")
        elif fault == "pause":
            cluster.pause(leader)
            await asyncio.sleep(8)
            cluster.resume(leader)
        else:
            if fault == "kill":
                cluster.kill(leader)
            await cluster.restart(leader)
    await cluster.until_shown("q", messages=0)
    wrong = {key: seen for key, seen in handled.items() if seen != list(range(20))}
    assert not wrong, f"{len(wrong)} keys, such as {next(iter(wrong.items()))}"
