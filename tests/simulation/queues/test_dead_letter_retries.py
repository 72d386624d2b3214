"""A dead letter that has to be sent again must not pile up where it has already arrived."""

import asyncio

from broker.forwarding import batch
from broker.forwarding import forwarder as route
from tests.simulator.cluster import story

EXPIRES_AT_ONCE = {"x-message-ttl": 0, "x-dead-letter-exchange": "dead"}


async def declare(cluster, **targets):
    """`work` on a, which dead-letters everything to each of the targets on c."""
    client = await cluster.client("b")
    await client.declare_exchange("dead", type="fanout")
    for name, arguments in targets.items():
        await (await client.declare_queue(name, node="c", arguments=arguments)).bind("dead")
    work = await client.declare_queue("work", type="quorum", node="a", arguments=EXPIRES_AT_ONCE)
    return client, work


@story()
async def test_a_full_target_does_not_multiply_a_letter_in_the_others(cluster):
    client, work = await declare(
        cluster, roomy={}, full={"x-max-length": 1, "x-overflow": "reject-publish"}
    )
    await work.publish_many([b"1", b"2"])
    await asyncio.sleep(30)
    assert (await cluster.show("roomy"))["messages"] == 2
    await (await client.queue("full").get()).ack()
    await cluster.until_shown("work", messages_dead_lettering=0)
    assert (await client.queue("full").get()).body == b"2"
    assert (await cluster.show("roomy"))["messages"] == 2


@story()
async def test_an_at_least_once_letter_outlives_a_target_that_is_deleted_on_its_way(cluster):
    client, _ = await declare(cluster, doomed={})
    keeps = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    careful = await client.declare_queue("careful", node="a", arguments=EXPIRES_AT_ONCE | keeps)
    cluster["c"].disk.stall()
    await careful.publish(b"1")
    await asyncio.sleep(0.5)
    await client.queue("doomed").delete()
    cluster["c"].disk.resume()
    heir = await client.declare_queue("heir")
    await heir.bind("dead")
    await cluster.until_shown("careful", messages_dead_lettering=0)
    assert (await heir.show())["messages"] == 1


@story()
async def test_a_target_that_dead_letters_its_overflow_has_dealt_with_the_letter(cluster):
    passes_on = {
        "x-max-length": 0,
        "x-overflow": "reject-publish-dlx",
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "last",
    }
    client, work = await declare(cluster, full=passes_on)
    await client.declare_queue("last")
    await work.publish(b"1")
    await asyncio.sleep(30)
    assert (await cluster.show("last"))["messages"] == 1
    assert (await cluster.show("work"))["messages_dead_lettering"] == 0


@story()
async def test_a_letter_that_is_rerouted_behind_a_later_one_is_not_taken_for_overflow(cluster):
    client = await cluster.client("b")
    await client.declare_exchange("dead", type="direct")
    roomy = {"x-overflow": "reject-publish-dlx", "x-dead-letter-exchange": "amq.fanout"}
    old = await client.declare_queue("old", node="c")
    new = await client.declare_queue("new", node="b", arguments=roomy | {"x-max-length": 100})
    work = await client.declare_queue("work", node="a", arguments=EXPIRES_AT_ONCE)
    await old.bind("dead", routing_key="first")
    await new.bind("dead", routing_key="second")
    await work.bind("amq.topic", routing_key="#")
    cluster.kill("c")
    for key in "first", "second":
        await client.exchange("amq.topic").publish(key.encode(), routing_key=key)
    await cluster.until_shown("new", via="b", messages=1)
    await new.bind("dead", routing_key="first")
    await old.unbind("dead", routing_key="first")
    await cluster.until_shown("work", via="b", messages_dead_lettering=0)
    assert (await new.show())["messages"] == 2


@story()
async def test_a_round_that_went_in_several_batches_is_recognised_whole(cluster, monkeypatch):
    monkeypatch.setattr(route, "WINDOW_BYTES", 1)  # As when other publishers fill it.
    monkeypatch.setattr(batch, "BATCH_BYTES_MAX", 1)
    client, work = await declare(cluster, quick={})
    slow = await client.declare_queue("slow", node="b")
    await slow.bind("dead")
    cluster["b"].disk.stall()
    await work.publish_many([b"1", b"2", b"3"])
    await cluster.until_shown("quick", messages=3)
    cluster.kill("a")
    cluster["b"].disk.resume()
    await cluster.until_shown("work", state="running", messages_dead_lettering=0)
    assert (await cluster.show("quick"))["messages"] == 3


@story()
async def test_a_letter_is_recognised_however_long_its_queue_was_down(cluster, monkeypatch):
    monkeypatch.setattr("broker.queues.leader.intake.PRODUCER_IDLE_S", 10)
    client, _ = await declare(cluster, target={})
    lone = await client.declare_queue("lone", node="a", arguments=EXPIRES_AT_ONCE)
    cluster["c"].disk.stall()
    await lone.publish(b"1")
    await asyncio.sleep(0.5)
    cluster.kill("a")
    cluster["c"].disk.resume()
    await cluster.until_shown("target", via="b", messages=1)
    await asyncio.sleep(30)
    await cluster.start("a")
    await cluster.until_shown("lone", state="running", messages_dead_lettering=0)
    assert (await cluster.show("target"))["messages"] == 1
