"""Unusual routing keys and headers, through a death and a redrive."""

import asyncio

import pytest
from pamqp.commands import Basic

from tests.simulator.amqp import AmqpClosed
from tests.simulator.cluster import story
from tests.simulator.upheavals import TO_DEAD, declare, every_type, followed_by


@every_type
@story()
async def test_a_message_that_bcc_routed_dies_by_all_its_keys(cluster, kind):
    client = await cluster.client("b")
    await client.declare_exchange("dead", type="direct")
    for key in "to", "cc", "work":
        await (await client.declare_queue(f"dead-{key}", node="b")).bind("dead", routing_key=key)
    work = await declare(cluster, kind, dead_letter_exchange="dead")
    headers = {"CC": ["cc"], "BCC": ["work"]}
    async with followed_by(cluster, "power cut"):
        await client.exchange("").publish(b"1", routing_key="to", headers=headers)
    assert "BCC" not in (await work.peek())[0].headers
    message = await work.get()
    assert "BCC" not in message.headers
    await message.nack(requeue=False)
    for key in "to", "cc", "work":
        letter = await cluster.until(client.queue(f"dead-{key}").get)
        assert "BCC" not in letter.headers
        assert letter.headers["x-death"][0]["routing-keys"] == ["to", "cc"]


@story()
async def test_a_key_that_is_not_utf_8_survives_deaths_and_redrives(cluster):
    dead = await declare(cluster, "classic", "dead", node="c")
    work = await declare(cluster, "quorum", **TO_DEAD)
    await work.bind("amq.fanout")
    key = b"\xff\xfe".decode(errors="surrogateescape")
    fanout = (await cluster.client("b")).exchange("amq.fanout")
    for each in key, "plain":
        await fanout.publish(b"", routing_key=each)
    for _ in range(2):
        messages = [await work.get(), await work.get()]
        assert [message.routing_key for message in messages] == [key, "plain"]
        for message in messages:
            await message.nack(requeue=False)
        await cluster.until_shown("dead", messages=2)
        assert (await dead.redrive()).moved == 2


@every_type
@story()
async def test_the_broker_s_own_headers_make_way_in_a_full_frame(cluster, kind):
    dead = await declare(cluster, kind, "dead")
    work = await declare(cluster, kind, message_ttl=0, **TO_DEAD)
    await work.publish(b"1", headers={"note": "x" * 131_000})
    amqp = await cluster.amqp("c")  # It fails on a frame over its `frame_max`.
    await amqp.call(Basic.Consume(queue="dead"))
    assert len((await amqp.receive()).headers["note"]) == 131_000
    await amqp.close()
    assert (await dead.get()).headers["x-death"][0]["queue"] == "work"


@pytest.mark.parametrize("method", [Basic.Consume, Basic.Get])
@pytest.mark.parametrize("no_ack", [False, True])
@story()
async def test_a_consumer_whose_frames_are_too_small_is_told_so(cluster, method, no_ack):
    work = await declare(cluster, "quorum")
    await work.publish(b"1", headers={"note": "x" * 5000})
    amqp = await cluster.amqp("c", frame_max=4096)

    async def take():
        await amqp.call(method(queue="work", no_ack=no_ack))
        await amqp.receive()

    with pytest.raises(AmqpClosed, match="frame_max") as closed:
        await take()
    assert closed.value.code == 406
    assert (await work.get()).body == b"1"


@pytest.mark.parametrize("frozen_after_s", [0, 0.0005, 0.001, 0.002, 0.004])
@story()
async def test_a_redrive_around_a_frozen_node_moves_its_count(cluster, frozen_after_s):
    await declare(cluster, "quorum", "dead")
    work = await declare(cluster, "quorum", **TO_DEAD)
    await work.publish_many([b"x"] * 10)
    while message := await work.get():
        await message.nack(requeue=False)
    await cluster.until_shown("dead", messages=10)
    client = await cluster.client()
    frozen = client.node
    redriving = cluster.background(client.queue("dead").redrive(3))
    await asyncio.sleep(frozen_after_s)
    cluster.pause(frozen)
    assert (await redriving).moved == 3
    cluster.resume(frozen)
    await asyncio.sleep(10)
    assert (await work.show())["messages"] == 3
