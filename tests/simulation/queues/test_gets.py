"""A get reflects its client's earlier settlements."""

import pytest
from pamqp.commands import Basic

from tests.simulator.cluster import story
from tests.simulator.upheavals import declare, every_type, letters, numbered


@pytest.mark.parametrize("verb", ["ack", "reject", "spend"])
@every_type
@story()
async def test_a_get_finds_the_successor_of_what_was_just_settled(cluster, kind, verb):
    work = await declare(cluster, kind, delivery_limit=0)
    await work.publish_many(numbered(5), order_key="a")
    await work.publish(b"later")
    for body in numbered(5):
        message = await work.get()
        assert message.body == body
        await (message.ack() if verb == "ack" else message.nack(requeue=verb == "spend"))


@pytest.mark.parametrize("verb", ["ack", "reject", "auto-ack"])
@story()
async def test_so_does_an_amqp_get(cluster, verb):
    work = await declare(cluster, "quorum")
    await work.publish_many(numbered(5), order_key="a")
    amqp = await cluster.amqp("b")
    for body in numbered(5):
        message = await amqp.call(Basic.Get(queue="work", no_ack=verb == "auto-ack"))
        assert message.body == body
        if verb == "ack":
            amqp.ack(message)
        elif verb == "reject":
            amqp.nack(message, requeue=False)


@pytest.mark.parametrize("verb", ["ack", "reject"])
@story(seeds=2)
async def test_so_does_one_that_is_repeated_with_the_next_leader(cluster, verb):
    work = await declare(cluster, "quorum")
    await work.publish_many(letters(b"12"), order_key="a")
    first = await work.get()
    cluster.power_cut("a")
    await (first.ack() if verb == "ack" else first.nack(requeue=False))
    assert (await work.get()).body == b"2"


@story()
async def test_an_ack_that_reached_a_node_before_its_queues_name_did_comes_first(cluster):
    cluster.isolate("b", drop=True)
    await cluster.until(cluster["b"].node.backend.unready_reason)
    client = await cluster.client("bc")
    work = await client.declare_queue("work", node="a")
    await work.publish_many(letters(b"12"))
    first = await work.get()
    await cluster.stop("c")
    await cluster.until(lambda: client.connected and client.node == "b")
    await first.ack()
    getting = cluster.background(work.get())
    cluster.heal()
    assert (await getting).body == b"2"
