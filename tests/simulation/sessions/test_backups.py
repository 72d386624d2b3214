"""A backup of a running cluster, and its restore."""

import asyncio
import io
from contextlib import suppress

import pytest

from broker.backup.restoring import restore
from broker.backup.saving import Saved, save
from broker.client import BrokerError, NotFound, PreconditionFailed
from tests.simulation.steps.messages import counts, drain, numbered, take
from tests.simulator.cluster import USER, story

TYPES = ["classic", "mirrored", "quorum"]


def dying_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


async def backup_of(perform):
    return io.BytesIO(b"".join([piece async for piece in save(perform, Saved())]))


async def delete_all(client):
    for row in await client.call("queue.list"):
        await client.queue(row["name"]).purge()
        await client.queue(row["name"]).delete()


@story()
@pytest.mark.parametrize("type", TYPES)
async def test_every_state_comes_back_and_none_is_disturbed(cluster, type):
    client = await cluster.client()
    arguments = {"x-delivery-limit": 9, "x-max-priority": 5, **dying_to("dead")}
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    queue = await client.declare_queue("q", type=type, arguments=arguments)
    await client.declare_queue("dead")
    await client.call(
        "policy.set", name="full", pattern="^dead", definition={k[2:]: v for k, v in full.items()}
    )
    await queue.publish_many([b"dying", b"postponed", b"held"])
    await (await queue.get()).nack(requeue=False)
    await (await queue.get()).nack(delay=200_000)
    await (await queue.get()).nack()
    held = await queue.get()
    began = cluster.loop.now
    await queue.publish(b"delayed", delay=100_000)
    await queue.publish(b"expires", expiration=50_000, priority=0)
    await queue.publish_many([b"key 1", b"key 2"], order_key="k", priority=0)
    await queue.publish(b"urgent", priority=5, persistent=False)
    before = await queue.show()
    file = await backup_of(client.call)
    assert [
        (await queue.show())[key]
        for key in before
        if key.startswith("messages") and "details" not in key
    ] == [before[key] for key in before if key.startswith("messages") and "details" not in key]
    await held.ack()
    await delete_all(client)
    await asyncio.sleep(30)

    assert (await restore(client.call, file, user=USER)).messages == 8
    await cluster.restart("abc")
    await cluster.until_shown("q", messages_dead_lettering=1, messages_delayed=2)
    assert [it.body for it in await queue.peek(9) if it.state == "behind"] == [b"key 2"]
    await client.call("policy.delete", name="full")
    await asyncio.sleep(began + 55 - cluster.loop.now)
    arrivals = []
    async with queue.consume() as messages:
        for _ in range(5 + (type != "classic")):
            async with (await anext(messages)).process() as message:
                attempts = message.headers.get("x-delivery-count")
                arrivals.append((message.body, attempts, round(cluster.loop.now - began, -2)))
    expected = [
        (b"held", 1, 100),
        (b"key 1", None, 100),
        (b"key 2", None, 100),
        (b"delayed", None, 100),
        (b"postponed", 1, 200),
    ]
    assert arrivals == [(b"urgent", None, 100)] * (type != "classic") + expected
    assert await drain(client.queue("dead")) == [b"dying", b"expires"]


@story(seeds=4)
@pytest.mark.parametrize("type", ["mirrored", "quorum"])
async def test_failures_and_repeats_neither_lose_nor_double(cluster, type):
    async def flaky(operation, **arguments):
        result = await client.call(operation, **arguments)
        if operation in ("backup.read", "restore.load") and cluster.random.random() < 0.3:
            cluster.kill(leader := await cluster.leader_of("q"))
            await cluster.restart(leader)
            await cluster.until(lambda: client.connected)
            if operation == "restore.load":
                raise InterruptedError
        return result

    client, bodies = await cluster.client(), numbered(1500, 3000)
    queue = await client.declare_queue("q", type=type)
    await queue.publish_many(bodies)
    file = await backup_of(flaky)
    await delete_all(client)
    while True:
        with suppress(InterruptedError):
            await restore(flaky, file, user=USER)
            break
    assert (await restore(client.call, file, user=USER)).already == 1500
    assert await drain(queue, idle=5) == bodies


@story(nodes=1)
async def test_a_message_that_dies_into_a_queue_already_read_is_kept(cluster):
    async def dying_meanwhile(operation, **arguments):
        if operation == "backup.read" and arguments["id"] == cluster.queue_id("late") and held:
            await held.pop().nack(requeue=False)
            await cluster.until_shown("late", messages=0)
        return await client.call(operation, **arguments)

    client = await cluster.client()
    early = await client.declare_queue("early")
    late = await client.declare_queue("late", arguments=dying_to("early"))
    await late.publish(b"moves")
    held = [await late.get()]
    file = await backup_of(dying_meanwhile)
    assert not held
    await delete_all(client)
    await restore(client.call, file, user=USER)
    assert await drain(early) == [b"moves"]


@story(nodes=1)
async def test_it_mixes_into_no_queue_and_can_restore_just_one(cluster):
    client = await cluster.client()
    one, two = await client.declare_queue("one"), await client.declare_queue("two")
    await one.bind(await client.declare_exchange("x"), routing_key="k")
    for queue in one, two:
        await queue.publish_many(numbered(3))
    file = await backup_of(client.call)
    await one.delete()
    await client.exchange("x").delete()
    with pytest.raises(PreconditionFailed, match=r"'two'.* has other messages"):
        await restore(client.call, file, user=USER)
    with pytest.raises(NotFound):
        await one.show()
    for _ in range(2):  # A purge lets the same backup be loaded again.
        await restore(client.call, file, user=USER, only=("/", "one"))
        await client.exchange("x").publish(b"", routing_key="k", mandatory=True)
        assert (await one.purge(), await counts(two)) == (4, (3, 0))


@story()
async def test_a_queue_that_is_down_fails_the_backup(cluster):
    await cluster.declare("q", node="c")
    cluster.kill("c")
    with pytest.raises(BrokerError, match="'q'"):
        await backup_of((await cluster.client("a")).call)


@story(nodes=1)
async def test_any_damage_is_refused_before_anything_changes(cluster):
    async def no_call(operation, **arguments):
        raise AssertionError(operation)

    client = await cluster.client()
    await (await client.declare_queue("q")).publish_many(numbered(3))
    whole = (await backup_of(client.call)).getvalue()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in *flipped, *(whole[:at] for at in range(len(whole))), whole + b"\n":
        with pytest.raises(PreconditionFailed, match="backup"):
            await restore(no_call, io.BytesIO(damaged), user=USER)


@story()
@pytest.mark.parametrize("type", TYPES)
async def test_a_discard_takes_its_matches_in_any_state_and_touches_no_other(cluster, type):
    client = await cluster.client()
    queue = await client.declare_queue("q", type=type, arguments={"x-delivery-limit": 0})
    await queue.publish(b"held", message_id="poison")
    await queue.publish_many((body, {"headers": {"n": int(body)}}) for body in numbered(5000))
    await queue.publish(b"delayed", message_id="poison", delay=60_000)
    held = await queue.get()
    (delayed,) = await queue.peek(9, message_id="poison")
    assert (delayed.position, (delayed.due - delayed.arrived).seconds) == (5000, 60)
    assert await queue.discard(message_id="poison") == 2
    assert await queue.discard(headers={"n": "4321"}) == 1
    with pytest.raises(PreconditionFailed, match="purge"):
        await queue.discard()
    await held.nack()
    assert await counts(queue) == (4999, 0)
    async with queue.consume(prefetch=0) as messages:
        rest = await take(messages, 4999)
    assert [int(it.body) for it in rest if not it.redelivered] == [
        n for n in range(5000) if n != 4321
    ]


@story(nodes=1)
async def test_a_redrive_takes_a_filter_and_says_why_it_skipped(cluster):
    client = await cluster.client()
    dead = await client.declare_queue("dead")
    queues = [
        await client.declare_queue(name, arguments=dying_to("dead")) for name in ("q", "gone")
    ]
    for queue in queues:
        for id in "ab":
            await queue.publish(id.encode(), message_id=id)
            await (await queue.get()).nack(requeue=False)
    await dead.publish(b"never died", message_id="a")
    await cluster.until_shown("dead", messages=5)
    await queues[1].delete()
    result = await dead.redrive(message_id="a")
    assert (result[:2], await drain(queues[0])) == ((1, 2), [b"a"])
    assert result.reasons == {
        "died in queue 'gone', which has been deleted": 1,
        "has no history of being dead-lettered by this broker": 1,
    }


@story(nodes=1)
async def test_a_message_that_dies_twice_meanwhile_is_kept(cluster):
    async def hop(source, target):
        await (await client.queue(source).get()).nack(requeue=False)
        await cluster.until_shown(source, messages=0)
        await cluster.until_shown(target, messages=1)

    async def perform(operation, **arguments):
        if operation == "backup.read" and hops and arguments["id"] == cluster.queue_id(hops[0][0]):
            await hop(*hops.pop(0))
        return await client.call(operation, **arguments)

    client, hops = await cluster.client(), [("work", "retry"), ("retry", "dead")]
    await client.declare_queue("dead")
    await client.declare_queue("retry", arguments=dying_to("dead"))
    work = await client.declare_queue("work", arguments=dying_to("retry"))
    await work.publish(b"confirmed")
    file = await backup_of(perform)
    assert not hops and await drain(client.queue("dead")) == [b"confirmed"]
    assert b"confirmed" in file.getvalue()


@story(nodes=1)
@pytest.mark.parametrize("how", ["auto-ack", "was-unacked"])
async def test_a_message_that_has_expired_since_is_not_delivered(cluster, how):
    client = await cluster.client()
    queue = await client.declare_queue("q", arguments={"x-message-ttl": 10_000})
    await queue.publish(b"stale")
    held = await queue.get() if how == "was-unacked" else None
    file = await backup_of(client.call)
    if held:
        await held.ack()
    await queue.purge()
    await asyncio.sleep(300)
    async with queue.consume(idle=5, auto_ack=how == "auto-ack") as messages:
        await asyncio.sleep(1)
        await restore(client.call, file, user=USER)
        assert [it.body async for it in messages] == []


@story(nodes=1)
async def test_a_queue_does_not_expire_while_it_is_loaded(cluster):
    async def slow(operation, **arguments):
        await asyncio.sleep(2 * (operation == "restore.load"))
        return await client.call(operation, **arguments)

    client = await cluster.client()
    queue = await client.declare_queue("q", arguments={"x-expires": 5000})
    await queue.publish_many(numbered(8000))
    await (await client.declare_queue("z")).publish(b"later")
    file = await backup_of(client.call)
    await delete_all(client)
    await restore(slow, file, user=USER)


@story(nodes=1)
async def test_a_message_that_dies_into_a_queue_declared_meanwhile_is_kept(cluster):
    async def perform(operation, **arguments):
        if operation == "backup.read" and held:
            await (await client.declare_queue("dead")).bind(await client.declare_exchange("x"))
            await held.pop().nack(requeue=False)
            await cluster.until_shown("dead", messages=1)
            await cluster.until_shown("work", messages=0, messages_dead_lettering=0)
        return await client.call(operation, **arguments)

    client = await cluster.client()
    work = await client.declare_queue("work", arguments=dying_to("dead"))
    await work.publish(b"confirmed")
    held = [await work.get()]
    file = await backup_of(perform)
    for only in None, ("/", "dead"):
        await delete_all(client)
        assert (await restore(client.call, file, user=USER, only=only)).messages == 1
        await client.exchange("x").publish(b"bound")
        assert await drain(client.queue("dead")) == [b"confirmed", b"bound"]


@story(nodes=1)
async def test_a_message_is_kept_whose_queue_goes_once_it_has_left(cluster):
    async def perform(operation, **arguments):
        if operation == "backup.read" and arguments["id"] == ids[hops[0][0]] and len(hops) > 1:
            source, target = hops.pop(0)
            await (await client.queue(source).get()).nack(requeue=False)
            await cluster.until_shown(target, messages=1)
            await cluster.until_shown(source, messages=0, messages_dead_lettering=0)
            if source == "delay":
                await client.queue(source).delete()
        return await client.call(operation, **arguments)

    client, hops = await cluster.client(), [("work", "delay"), ("delay", "due"), ("due", None)]
    await client.declare_queue("due")
    await client.declare_queue("delay", arguments=dying_to("due"))
    await (await client.declare_queue("work", arguments=dying_to("delay"))).publish(b"confirmed")
    ids = {name: cluster.queue_id(name) for name, _ in hops}
    file = await backup_of(perform)
    assert len(hops) == 1 and b"confirmed" in file.getvalue()


@story()
async def test_an_exclusive_queue_that_is_down_does_not_fail_the_backup(cluster):
    await (await cluster.client("c")).declare_queue("own", exclusive=True)
    client = await cluster.client("a")
    cluster.kill("c")
    assert (await restore(client.call, await backup_of(client.call), user=USER)).messages == 0
