"""TTL, limits, dead-lettering, priorities and consumer rules, each on every type of queue."""

import asyncio

import pytest

from broker.client import AccessRefused, BrokerError, NotFound, PublishRefused
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story
from tests.simulator.upheavals import bodies, letters, take_all

every_type = pytest.mark.parametrize("kind", ["classic", "mirrored", "quorum"])
replicated = pytest.mark.parametrize("kind", ["mirrored", "quorum"])
TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}


async def declare(cluster, kind, **options):
    """`work` and `dead`, led by a and c, as seen through b."""
    client = await cluster.client("b")
    arguments = {"x-" + key.replace("_", "-"): value for key, value in options.items()}
    work = await client.declare_queue("work", type=kind, node="a", arguments=arguments)
    return work, await client.declare_queue("dead", type=kind, node="c")


@every_type
@story()
async def test_messages_expire_on_time_even_behind_the_head(cluster, kind):
    work, dead = await declare(cluster, kind, message_ttl=60_000, **TO_DEAD)
    await work.publish(b"a")
    await work.publish(b"b", expiration=2000, headers={"kept": 1})
    await work.publish(b"c", expiration=600_000)
    began = cluster.loop.time()
    async with dead.consume() as messages:
        for body, after_s in (b"b", 2), (b"a", 60), (b"c", 60):
            message = await anext(messages)
            assert message.body == body
            assert after_s - 0.2 < cluster.loop.time() - began < after_s + 0.3
            if body == b"b":
                (death,) = message.headers["x-death"]
                assert (death["reason"], death["queue"], death["count"]) == ("expired", "work", 1)
                assert death["original-expiration"] == "2000" and message.expiration is None
                assert (message.headers["kept"], death["routing-keys"]) == (1, ["work"])


@every_type
@story()
async def test_a_ttl_of_zero_delivers_at_once_or_never(cluster, kind):
    work, _ = await declare(cluster, kind, message_ttl=0)
    await work.publish(b"missed")
    async with work.consume(idle=2) as messages:
        await work.publish(b"caught")
        assert [message.body async for message in messages] == [b"caught"]


@every_type
@story()
async def test_a_held_message_does_not_expire_but_keeps_its_deadline(cluster, kind):
    work, dead = await declare(cluster, kind, message_ttl=1000, **TO_DEAD)
    await work.publish(b"a")
    message = await work.get()
    assert await bodies(dead, idle=5) == b""
    await message.nack(requeue=True)
    assert await work.get() is None
    assert await bodies(dead) == b"a"


@every_type
@story()
async def test_a_policy_applies_to_the_messages_already_there(cluster, kind):
    work, _ = await declare(cluster, kind)
    await work.publish_many(letters(b"abcde"))
    await cluster.call("policy.set", name="p", pattern="^work", definition={"max-length": 3})
    await cluster.until_shown("work", messages=3)
    await cluster.call("policy.set", name="p", pattern="^work", definition={"message-ttl": 10})
    await cluster.until_shown("work", messages=0)


@every_type
@story()
async def test_an_unused_queue_expires(cluster, kind):
    work, _ = await declare(cluster, kind, expires=5000)
    async with work.consume():
        await asyncio.sleep(20)
    for _ in range(3):
        await asyncio.sleep(4)
        assert await work.get() is None
    await work.publish(b"is no use")
    await asyncio.sleep(6)
    with pytest.raises(NotFound):
        await work.show()


@every_type
@pytest.mark.parametrize("limit", [{"max_length": 3}, {"max_length_bytes": 3}])
@pytest.mark.parametrize(
    ("overflow", "kept", "dead_letters"),
    [
        ("drop-head", b"def", b"bc"),
        ("reject-publish", b"bcd", b""),
        ("reject-publish-dlx", b"bcd", b"ef"),
    ],
)
@story()
async def test_limits_count_ready_messages(cluster, kind, limit, overflow, kept, dead_letters):
    work, dead = await declare(cluster, kind, overflow=overflow, **limit, **TO_DEAD)
    await work.publish(b"a")
    assert (await work.get()).body == b"a"
    if overflow == "drop-head":
        await work.publish_many(letters(b"bcdef"))
    else:
        with pytest.raises(PublishRefused, match="full") as refusal:
            await work.publish_many(letters(b"bcdef"))
        assert list(refusal.value.positions) == [3, 4]
    assert (await bodies(work), await bodies(dead)) == (kept, dead_letters)


@every_type
@story()
async def test_a_delivery_limit_counts_attempts_and_then_dead_letters(cluster, kind):
    work, dead = await declare(cluster, kind, delivery_limit=2, **TO_DEAD)
    await work.publish(b"poison")
    counts = []
    while message := await work.get():
        counts.append((message.headers or {}).get("x-delivery-count"))
        await message.nack(requeue=True)
    assert counts == [None, 1, 2]
    (letter,) = await take_all(dead)
    assert letter.headers["x-first-death-reason"] == "delivery_limit"


@every_type
@story()
async def test_with_no_limit_nothing_is_dropped_and_a_requeue_keeps_its_place(cluster, kind):
    work, _ = await declare(cluster, kind)
    await work.publish_many([b"a", b"b"])
    async with work.consume(prefetch=1) as messages:
        for attempt in range(40):
            message = await anext(messages)
            assert (message.body, message.redelivered) == (b"a", attempt > 0)
            await message.nack(requeue=True)
    assert await bodies(work) == b"ab"


@every_type
@story()
async def test_a_retry_loop_counts_deaths_and_a_pure_cycle_ends(cluster, kind):
    work, _ = await declare(cluster, kind, dead_letter_exchange="", dead_letter_routing_key="wait")
    client = await cluster.client("b")
    back = {"x-message-ttl": 100, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work"}
    await client.declare_queue("wait", type=kind, arguments=back)
    await work.publish(b"job")
    async with work.consume() as messages:
        for _ in range(3):
            await (await anext(messages)).nack(requeue=False)
        history = (await anext(messages)).headers["x-death"]
    assert [(d["queue"], d["reason"], d["count"]) for d in history] == [
        ("wait", "expired", 3),
        ("work", "rejected", 3),
    ]
    ring = await client.declare_queue(
        "ring", type=kind, arguments=back | {"x-dead-letter-routing-key": "ring"}
    )
    await ring.publish(b"round")
    await cluster.until_shown("ring", messages=0, messages_dead_lettering=0)
    assert cluster.logged("cycle")


@replicated
@story(seeds=6)
async def test_dead_letters_are_neither_lost_nor_doubled_by_a_failover(cluster, kind):
    work, dead = await declare(cluster, kind, message_ttl=1000, **TO_DEAD)
    sent = [b"%d " % number for number in range(1000)]
    await work.publish_many(sent)
    outbox = cluster.replica("a", "work").machine.outbox
    await until_at_once(lambda: outbox, every_s=0.001)
    await asyncio.sleep(cluster.random.uniform(0, 0.015))
    cluster.power_cut(cluster.random.choice("ac"))
    assert await bodies(dead, idle=10) == b"".join(sent)


@story()
async def test_a_dead_letter_waits_for_a_target_that_is_down_or_full(cluster):
    client = await cluster.client("b")
    full = {"x-max-length": 2, "x-overflow": "reject-publish"}
    dead = await client.declare_queue("dead", node="c", arguments=full)
    arguments = {
        "x-message-ttl": 0,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "dead",
    }
    work = await client.declare_queue("work", type="quorum", node="a", arguments=arguments)
    cluster.kill("c")
    await work.publish_many(letters(b"abcde"))
    await asyncio.sleep(60)
    await cluster.restart("c")
    await cluster.until_shown("work", messages_dead_lettering=3)
    assert sorted(await bodies(dead, idle=5)) == list(b"abcde")


@pytest.mark.parametrize(("strategy", "arrives"), [("at-most-once", b""), ("at-least-once", b"a")])
@story()
async def test_a_dead_letter_with_no_route_waits_only_if_asked_to(cluster, strategy, arrives):
    options = {"dead_letter_exchange": "later", "dead_letter_strategy": strategy}
    work, dead = await declare(
        cluster, "quorum", message_ttl=0, overflow="reject-publish", **options
    )
    await work.publish(b"a")
    await asyncio.sleep(5)
    await (await cluster.client("b")).declare_exchange("later", type="fanout")
    await dead.bind("later")
    assert await bodies(dead, idle=5) == arrives


@every_type
@story()
async def test_priorities_order_the_queue_and_survive_a_restart(cluster, kind):
    work, _ = await declare(cluster, kind, max_priority=5)
    for body, priority in (b"e", None), (b"c", 3), (b"a", 200), (b"b", 5), (b"f", 0), (b"d", 3):
        await work.publish(body, priority=priority)
    cluster.power_cut("abc")
    await cluster.restart("abc")
    await cluster.leader_of("work")
    assert await bodies(work) == b"abcdef"


@every_type
@story()
async def test_competing_consumers_share_evenly_and_priority_goes_first(cluster, kind):
    work, _ = await declare(cluster, kind)
    other = (await cluster.client("c")).queue("work")
    async with (
        work.consume(idle=1) as first,
        other.consume(idle=1) as second,
        other.consume(idle=1, priority=1, prefetch=2) as preferred,
    ):
        await work.publish_many(letters(b"abcdef"))
        got = [b"".join([m.body async for m in each]) for each in (preferred, first, second)]
    assert got == [b"ab", b"ce", b"df"]


@every_type
@story()
async def test_an_exclusive_consumer_shuts_out_others_and_is_shut_out_by_them(cluster, kind):
    work, _ = await declare(cluster, kind)
    other = (await cluster.client("c")).queue("work")
    for first, second in (True, False), (False, True):
        async with work.consume(exclusive=first):
            with pytest.raises(AccessRefused, match="exclusive use"):
                await other.consume(exclusive=second).__aenter__()


@replicated
@story(seeds=3)
async def test_the_single_active_consumer_stays_active_through_a_failover(cluster, kind):
    work, _ = await declare(cluster, kind, single_active_consumer=True)
    other = (await cluster.client("c")).queue("work")
    active = await other.consume(idle=5).__aenter__()
    async with work.consume(idle=5) as waiting:
        cluster.kill("a")
        await work.publish_many(letters(b"abc"))
        async for message in active:
            await message.ack()
        assert message.body == b"c"
        await active.__aexit__(None, None, None)
        await work.publish(b"d")
        assert [message.body async for message in waiting] == [b"d"]


@every_type
@story()
async def test_a_consumer_timeout_cancels_only_the_consumer_that_asked(cluster, kind):
    work, _ = await declare(cluster, kind)
    await work.publish_many([b"a", b"b"])
    async with work.consume(prefetch=1) as patient:
        kept = await anext(patient)
        with pytest.raises(BrokerError, match="not acked within 3000 ms"):
            async with work.consume(arguments={"x-consumer-timeout": 3000}, idle=60) as hasty:
                assert [message.body async for message in hasty] == [b"b"]
        await kept.ack()
        assert (await anext(patient)).body == b"b"


@story()
async def test_the_leader_locator_is_honoured(cluster):
    client = await cluster.client("b")
    for number in range(3):
        local = {"x-queue-leader-locator": "client-local"}
        queue = await client.declare_queue(f"q{number}", type="quorum", arguments=local)
        assert (await queue.show())["leader"] == "b"
    queue = await client.declare_queue("spread", arguments={"x-queue-leader-locator": "balanced"})
    assert (await queue.show())["leader"] != "b"


@story(nodes=1)
async def test_a_byte_limit_leaves_out_what_is_on_its_way_to_an_auto_ack_consumer(cluster):
    client = await cluster.client()
    queue = await client.declare_queue("orders", arguments={"x-max-length-bytes": 3})
    async with queue.consume(auto_ack=True, prefetch=2, idle=1) as messages:
        await queue.publish_many([b"a", b"b", b"c", b"d", b"e", b"f"])
        assert b"".join([message.body async for message in messages]) == b"abdef"


@story()
async def test_a_message_is_counted_while_its_nack_commits(cluster):
    await cluster.declare("q", node="a")
    queue = (await cluster.client("a")).queue("q")
    await queue.publish(b"x")
    message = await queue.get()
    cluster["a"].disk.stall()
    await message.nack()
    await asyncio.sleep(0.1)
    assert (await cluster.show("q"))["messages"] == 1
