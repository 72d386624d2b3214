"""A get that its queue does not answer costs no message a delivery attempt."""

import asyncio

import pytest
from pamqp.commands import Basic

from broker.client import Unavailable
from tests.simulator.amqp import AmqpClosed
from tests.simulator.cluster import story
from tests.simulator.upheavals import bodies, declare, letters

IMPATIENT = {"operation_timeout_s": 2.0}


@pytest.mark.parametrize("holds_one", [False, True])
@story(**IMPATIENT)
async def test_one_that_times_out_takes_nothing_and_leaves_what_is_held(cluster, holds_one):
    work = await declare(cluster, "classic", delivery_limit=0)
    await work.publish(b"0")
    held = await work.get()
    if not holds_one:
        await held.ack()
    await work.publish_many(letters(b"12"))
    cluster["a"].disk.stall()  # The next message cannot be marked as seen.
    with pytest.raises(Unavailable):
        await work.get()
    following = cluster.background(work.get())
    await asyncio.sleep(0.1)
    cluster["a"].disk.resume()
    message = await following
    assert (message.body, message.redelivered) == (b"1", False)
    await cluster.until_shown("work", messages=2 + holds_one, messages_ready=1, within_s=2)
    await held.ack()
    await message.ack()
    assert await bodies(work) == b"2"
    assert (await work.show())["messages"] == 0


@pytest.mark.parametrize("holds_one", [False, True])
@story(operation_timeout_s=0.5)
async def test_an_answer_that_comes_too_late_is_handed_back_at_no_cost(cluster, holds_one):
    work = await declare(cluster, "classic", delivery_limit=0)
    await work.publish_many(letters(b"012"))
    held = await work.get()
    if not holds_one:
        await held.ack()
    cluster.cut("a", "b", one_way=True)
    with pytest.raises(Unavailable):
        await work.get()
    cluster.heal()
    assert (await work.get()).body == b"1"
    await cluster.until_shown("work", messages=2 + holds_one, messages_ready=1, within_s=2)


@pytest.mark.parametrize("trouble", ["stalled", "down"])
@story(**IMPATIENT)
async def test_an_amqp_channel_that_an_outage_closes_uses_no_attempt(cluster, trouble):
    work = await declare(cluster, "classic", delivery_limit=0)
    other = await declare(cluster, "classic", "other", node="c")
    await asyncio.gather(work.publish(b"1"), other.publish(b"2"))
    amqp = await cluster.amqp("b")
    assert (await amqp.call(Basic.Get(queue="work"))).body == b"1"
    if trouble == "down":
        cluster.kill("c")
    else:
        cluster["c"].disk.stall()
    with pytest.raises(AmqpClosed):
        await amqp.call(Basic.Get(queue="other"))
    assert await bodies(work) == b"1"
