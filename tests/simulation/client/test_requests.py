"""`request`, and the replies that `serve` sends."""

import asyncio

import pytest

from broker.client import ConnectionFailed, HandlerFailed, NoReply, PublishRefused
from tests.simulation.steps.messages import counts, drain
from tests.simulator.cluster import story


async def served(cluster, handler, *, via="", **options):
    """The queue, as another client sees it."""
    queue = await (await cluster.client(via)).declare_queue("q", type="quorum", **options)
    cluster.background(queue.serve(handler, concurrency=50))
    return (await cluster.client()).queue("q")


@story()
async def test_concurrent_calls_share_a_route_and_get_their_own_replies(cluster):
    routes = set()

    async def double(message):
        routes.add(message.reply_to)
        await asyncio.sleep(cluster.random.random())
        return message.json() * 2

    queue = await served(cluster, double, via="b")
    replies = await asyncio.gather(*(queue.request(json=number) for number in range(100)))
    assert [reply.json() for reply in replies] == list(range(0, 200, 2))
    assert (len(routes), replies[0].content_type) == (1, "application/json")


@story(nodes=1)
async def test_bytes_are_replied_as_they_are_through_an_exchange_too(cluster):
    queue = await served(cluster, lambda message: message.body.upper() or None)
    await queue.bind("amq.topic", routing_key="shout.*")
    exchange = (await cluster.client()).exchange("amq.topic")
    reply = await exchange.request(b"hello", routing_key="shout.now")
    assert (reply.body, reply.content_type) == (b"HELLO", None)
    assert (await queue.request(b"")).json() is None
    with pytest.raises(PublishRefused, match="to no queue"):
        await exchange.request(b"hello", routing_key="whisper")
    with pytest.raises(TypeError, match="its own reply_to"):
        await queue.request(b"", reply_to="elsewhere")


@story(nodes=1, message_bytes_max=10_000)
@pytest.mark.parametrize(
    ("handler", "text"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda _: {1, 2}, "TypeError: .* not JSON serializable"),
        (lambda _: bytes(20_000), "over the limit"),
    ],
)
async def test_a_failure_reaches_the_caller_and_is_not_retried(cluster, handler, text):
    cluster.expect_traceback("the handler of 'q' failed")
    calls = []
    failed = await (await cluster.client()).declare_queue("failed")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "failed"}
    queue = await served(cluster, lambda m: calls.append(m) or handler(m), arguments=arguments)
    with pytest.raises(HandlerFailed, match=text):
        await queue.request(b"ask")
    await asyncio.sleep(20)
    assert (len(calls), await drain(failed)) == (1, [b"ask"])


@story(nodes=1)
async def test_a_message_with_an_empty_reply_to_is_no_request_and_is_retried(cluster):
    cluster.expect_traceback("the handler of 'q' failed")
    calls = []

    def fail_once(message):
        calls.append(message.reply_to)
        if len(calls) == 1:
            raise OSError("the database is down")
        return object()  # No reply could carry it.

    queue = await served(cluster, fail_once)
    await queue.publish(b"job", reply_to="")
    await asyncio.sleep(20)
    assert (calls, await counts(queue)) == (["", ""], (0, 0))


@story(nodes=1)
@pytest.mark.parametrize("reply_to", ["deleted", "amq.rabbitmq.reply-to.gone.r0"])
async def test_a_request_whose_caller_has_left_is_handled_once(cluster, reply_to):
    calls = []
    queue = await served(cluster, calls.append)
    await queue.publish(b"ask", reply_to=reply_to)
    await asyncio.sleep(20)
    assert (len(calls), await counts(queue)) == (1, (0, 0))


@story(nodes=1)
@pytest.mark.parametrize("outage_s", [0, 3, 20])
async def test_an_unserved_request_expires_at_its_deadline(cluster, outage_s):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    with pytest.raises(NoReply):
        await queue.request(b"opens the route", timeout=0.1)
    if outage_s:
        cluster.cut(["client"], "a")
        cluster.loop.call_later(outage_s, cluster.heal)
        cluster.loop.call_later(outage_s, cluster.network.break_links, "client", "a")
    asked_at = cluster.loop.now
    with pytest.raises(NoReply):
        await queue.request(b"ask", timeout=10)
    assert cluster.loop.now - asked_at == pytest.approx(10, abs=0.05)
    await asyncio.sleep(0.3)
    assert await counts(queue) == (0, 0)


@story(seeds=2)
@pytest.mark.parametrize("fault", ["reset", "kill"])
async def test_a_reply_follows_its_caller_to_another_node(cluster, fault):
    calls = []

    async def slowly(message):
        calls.append(message)
        await asyncio.sleep(5)
        return b"done"

    queue = await served(cluster, slowly, via="c", node="c")
    asking = asyncio.create_task(queue.request(b"ask", timeout=20))
    await cluster.until(lambda: calls)
    cluster.kill("a") if fault == "kill" else cluster.network.break_links("client", "a")
    assert ((await asking).body, len(calls)) == (b"done", 1)


@story(nodes=1)
async def test_large_replies_wait_for_a_caller_that_reads_slowly(cluster):
    queue = await served(cluster, lambda message: message.body * (1 << 20))
    bodies = [bytes([number]) for number in range(40)]
    replies = await asyncio.gather(*(queue.request(body, timeout=30) for body in bodies))
    assert [reply.body[:1] for reply in replies] == bodies


@story(nodes=1)
async def test_a_first_call_that_is_cancelled_leaves_the_route_usable(cluster):
    queue = await served(cluster, lambda message: b"yes")
    first = asyncio.create_task(queue.request(b"ask"))
    for _ in range(3):
        await asyncio.sleep(0)
    first.cancel()
    assert (await queue.request(b"ask")).body == b"yes"


@story(nodes=1)
async def test_closing_ends_the_calls_that_wait(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("q")
    asking = asyncio.gather(queue.request(b"ask"), return_exceptions=True)
    await cluster.until_shown("q", messages=1)
    await client.close()
    assert isinstance((await asking)[0], ConnectionFailed)


@story()
async def test_a_reply_follows_a_caller_whose_old_link_went_silent(cluster):
    async def slowly(message):
        await asyncio.sleep(10)
        return b"done"

    served = await (await cluster.client("c")).declare_queue("q", type="quorum", node="c")
    cluster.background(served.serve(slowly))
    client = await cluster.client("ab", timeout=30)
    asking = asyncio.create_task(client.queue("q").request(b"ask"))
    await asyncio.sleep(0.5)
    cluster.cut(["client"], old := client.node)
    await asyncio.sleep(7)
    assert client.node not in (None, old)
    assert (await asking).body == b"done"


@story(nodes=1)
async def test_a_handler_that_succeeded_is_not_reported_as_failed(cluster):
    client = await cluster.client(timeout=30)
    queue = await client.declare_queue("q")

    async def handle(message):
        if not message.redelivered:
            cluster.world.resident_bytes["a"] = 1 << 51
            await cluster.until(lambda: client.blocked)
            cluster.loop.call_later(40, cluster.world.resident_bytes.pop, "a")
        return b"result"

    cluster.background(queue.serve(handle))
    assert (await (await cluster.client()).queue("q").request(b"", timeout=120)).body == b"result"
