"""A queue that ends by itself, or by a conditional delete, takes nothing with it unawares."""

import asyncio
from contextlib import suppress

import pytest
from pamqp.commands import Basic, Queue

from broker.client import NotFound, PreconditionFailed, PublishRefused, ResourceLocked, Unavailable
from broker.hosting.led_queue import LedQueue
from broker.hosting.led_queues import DELETE
from broker.peers import wire
from broker.protocol.chunks import Chunk, Facts, encode_chunk
from broker.protocol.message import encode_route
from broker.queues.leader import backlog, overflow
from tests.simulator.cluster import story
from tests.simulator.upheavals import TO_DEAD, bodies, declare, every_type, numbered, replicated


def exists(cluster, name, on="b"):
    return cluster[on].node.metadata.catalog.find_queue("/", name) is not None


@every_type
@story()
async def test_a_delay_queue_outlasts_its_dead_letters(cluster, kind):
    await cluster.declare("dead", node="c")
    delay = await declare(cluster, kind, message_ttl=500, expires=1000, **TO_DEAD)
    cluster["c"].disk.latency_s = (0.1, 0.2)
    await delay.publish_many(numbered(3000))
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 3000


@story()
async def test_a_delay_queue_outlasts_a_message_that_came_late(cluster):
    await cluster.declare("dead")
    delay = await declare(cluster, "classic", message_ttl=5000, expires=10_000, **TO_DEAD)
    await asyncio.sleep(9)
    await delay.publish(b"late")
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 1


@pytest.mark.parametrize(
    ("limits", "properties"), [({"message_ttl": 1000}, {}), ({}, {"expiration": 1000})]
)
@story()
async def test_a_delay_queue_outlasts_a_message_that_it_is_still_writing(
    cluster, limits, properties
):
    await cluster.declare("dead", node="c")
    delay = await declare(cluster, "classic", expires=3000, **limits, **TO_DEAD)
    await asyncio.sleep(2)
    cluster["a"].disk.stall()
    cluster.loop.call_later(1.5, cluster["a"].disk.resume)
    await delay.publish(b"late", **properties)
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 1


@story()
async def test_a_delay_queue_outlasts_a_message_whose_requeue_it_is_still_writing(cluster):
    await cluster.declare("dead", node="c")
    delay = await declare(cluster, "classic", expires=3000, message_ttl=4000, **TO_DEAD)
    await delay.publish(b"late")
    held = await delay.get()
    await asyncio.sleep(2)
    cluster["a"].disk.stall()
    cluster.loop.call_later(1.5, cluster["a"].disk.resume)
    await held.nack()
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 1


@pytest.mark.parametrize(
    ("limits", "properties", "letters"),
    [
        ({"message_ttl": 1000}, {}, 1),
        ({}, {"expiration": 1}, 1),
        ({"message_ttl": 60_000}, {}, 0),
        ({}, {}, 0),
    ],
)
@story(dormant_after_s=1.0)
async def test_a_delay_queue_outlasts_a_message_that_expires_soon_after_its_x_delay(
    cluster, limits, properties, letters
):
    await cluster.declare("dead")
    delay = await declare(cluster, "classic", expires=10_000, **limits, **TO_DEAD)
    await delay.publish(b"held", headers={"x-delay": 14_000}, **properties)
    await cluster.until(lambda: not exists(cluster, "work"), within_s=20 if letters else 12)
    assert (await cluster.show("dead"))["messages"] == letters


@story()
async def test_a_queue_that_never_stops_overflowing_still_expires(cluster):
    await cluster.declare("dead", node="c")
    busy = await declare(cluster, "classic", max_length=1, expires=1000, **TO_DEAD)
    await busy.bind("amq.fanout")
    cluster["c"].disk.latency_s = (0.05, 0.06)
    exchange, began = (await cluster.client("b")).exchange("amq.fanout"), cluster.loop.now
    while exists(cluster, "work"):
        await exchange.publish(b"x", mandatory=False)
        assert cluster.loop.now - began < 3


@pytest.mark.parametrize("ending", ["auto_delete", "exclusive"])
@story()
async def test_a_temporary_queue_waits_for_a_target_that_is_down(cluster, ending):
    dead = await declare(cluster, "classic", "dead", node="c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    cluster.kill("c")
    async with await cluster.client("a") as client:
        work = await client.declare_queue("work", node="a", arguments=arguments, **{ending: True})
        await work.publish(b"1")
        async with work.consume() as messages:
            await (await anext(messages)).nack(requeue=False)
    await asyncio.sleep(90)
    assert (await cluster.show("work", via="b"))["messages"] == 1
    if ending == "exclusive":
        with pytest.raises(ResourceLocked):
            await (await cluster.client("a")).declare_queue("work", exclusive=True)
    await cluster.start("c")
    await cluster.until(lambda: not exists(cluster, "work"))
    assert await bodies(dead) == b"1"


@story()
async def test_an_auto_delete_queue_passes_on_every_slice_of_its_overflow(cluster, monkeypatch):
    for module in backlog, overflow:
        monkeypatch.setattr(module, "MESSAGES_PER_SLICE", 2)
    await cluster.declare("dead", node="c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client = await cluster.client("a")
    work = await client.declare_queue("work", node="a", arguments=arguments, auto_delete=True)
    async with work.consume():
        await work.publish_many(numbered(200), headers={"x-delay": 600_000})
        await cluster.call("policy.set", name="p", pattern="work", definition={"max-length": 0})
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 200


@story()
async def test_an_auto_delete_queue_that_is_declared_again_while_it_lingers_stays(cluster):
    await cluster.declare("dead", node="c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client, options = await cluster.client("b"), {"auto_delete": True, "arguments": arguments}
    work = await client.declare_queue("work", node="a", **options)
    cluster.kill("c")
    await work.publish(b"1")
    async with work.consume() as messages:
        await (await anext(messages)).nack(requeue=False)
    await client.declare_queue("work", **options)
    await work.publish(b"2")
    await cluster.start("c")
    await cluster.until_shown("dead", messages=1)
    await asyncio.sleep(5)
    assert await bodies(work) == b"2"


@pytest.mark.parametrize("condition", ["if_unused", "if_empty"])
@story()
async def test_a_conditional_delete_is_refused_while_a_dead_letter_waits(cluster, condition):
    await cluster.declare("dead", node="c")
    work = await declare(cluster, "quorum", message_ttl=0, **TO_DEAD)
    cluster.kill("c")
    await work.publish(b"1")
    with pytest.raises(PreconditionFailed, match="1 dead letters are on their way"):
        await work.delete(**{condition: True})
    await cluster.restart("c")
    await work.delete(**{condition: True})
    assert (await cluster.show("dead"))["messages"] == 1


@replicated
@story(seeds=2)
async def test_no_leader_confirms_a_publish_after_a_queue_was_found_empty(
    cluster, kind, monkeypatch
):
    work = await declare(cluster, kind)
    queue_id, forwarders = cluster.queue_id("work"), cluster["b"].node.forwarders
    with monkeypatch.context() as patch:  # The leader fails before it has told the catalog.
        patch.setattr(LedQueue, "on_tombstone", lambda _: None)
        await cluster["b"].host.spawn(forwarders.call_leader(DELETE(queue_id, False, True)))
        cluster.power_cut("a")
    amqp = await cluster.amqp("b")
    assert await amqp.publish(b"1", routing_key="work", mandatory=True) in ("nack", "returned")
    assert not exists(cluster, "work")
    with pytest.raises(NotFound):
        await work.show()


@every_type
@pytest.mark.parametrize("ending", [{"auto_delete": True}, {"arguments": {"x-expires": 3000}}])
@story()
async def test_a_consumer_on_a_paused_node_keeps_its_queue(cluster, kind, ending):
    if kind == "quorum" and "auto_delete" in ending:
        ending = {"arguments": {"x-expires": 500}}
    await cluster.call("queue.declare", name="work", type=kind, node="a", **ending)
    amqp = await cluster.amqp("c")
    await amqp.call(Basic.Consume(queue="work"))
    cluster.pause("c")
    await asyncio.sleep(10)
    if kind == "quorum":
        await cluster.restart("a")
    await (await cluster.client("b")).queue("work").publish(b"1")
    await asyncio.sleep(20)
    cluster.resume("c")
    assert (await amqp.receive(10)).body == b"1"
    cluster.kill("c")
    await cluster.until(lambda: not exists(cluster, "work"), within_s=10)


@story()
async def test_a_leader_s_own_pause_does_not_count_as_disuse(cluster):
    work = await declare(cluster, "classic", expires=3000)
    await work.publish(b"1")
    cluster.pause("a")
    await asyncio.sleep(10)
    cluster.resume("a")
    await asyncio.sleep(2)
    assert (await work.get()).body == b"1"


@pytest.mark.parametrize("leaves_first", [False, True])
@story()
async def test_an_exclusive_queue_goes_though_its_declare_was_not_answered(cluster, leaves_first):
    leader = next(
        name for name in cluster.names if cluster[name].node.directory.leads(wire.CATALOG)
    )
    home = cluster.others(leader)[0]
    client = await cluster.client(home, timeout=5)
    cluster.cut(cluster.others(home), home, one_way=True)
    with pytest.raises(Unavailable):
        await client.declare_queue("private", exclusive=True)
    assert cluster[leader].node.metadata.catalog.find_queue("/", "private")
    if leaves_first:
        await client.close()
    await asyncio.sleep(10)
    cluster.heal()
    await cluster.ready()
    await client.close()
    await cluster.until(lambda: not cluster[leader].node.metadata.catalog.queues, "the queue to go")


@story(seeds=8)
async def test_a_delete_if_empty_never_takes_a_confirmed_message(cluster):
    await cluster.declare("orders", type="quorum")
    deleter, publisher = await cluster.client("a"), await cluster.client("b")

    async def publish():
        await asyncio.sleep(cluster.random.uniform(0, 0.02))
        await publisher.queue("orders").publish(b"just in time")

    deletion = deleter.queue("orders").delete(if_empty=True)
    outcomes = await asyncio.gather(deletion, publish(), return_exceptions=True)
    assert tuple(map(type, outcomes)) in ((int, PublishRefused), (PreconditionFailed, type(None)))


@story()
async def test_a_delete_if_empty_never_takes_a_restored_message(cluster):
    work = await declare(cluster, "classic")
    target = {"via": "b", "vhost": "/", "name": "work", "token": b"backup"}
    chunk = encode_chunk(Chunk([(encode_route("", "work"), bytes(2), b"restored")], [Facts(1)]))
    await cluster.call("restore.begin", **target)
    log = cluster.replica("a", "work").log
    before = log.last_index
    cluster["a"].disk.stall()
    loading = cluster.background(cluster.call("restore.load", position=0, chunk=chunk, **target))
    await cluster.until(lambda: log.last_index > before)
    cluster.loop.call_later(0.5, cluster["a"].disk.resume)
    with pytest.raises(PreconditionFailed, match="not empty"):
        await work.delete(if_empty=True)
    await loading
    assert await bodies(work) == b"restored"


@pytest.mark.parametrize("limit", [{"x-message-ttl": 1000}, {"x-max-length": 0}], ids=str)
@pytest.mark.parametrize("ending", ["auto_delete", "exclusive"])
@story()
async def test_a_temporary_queue_passes_on_what_comes_back_past_a_limit(cluster, ending, limit):
    await cluster.declare("dead", node="c")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"} | limit
    amqp = await cluster.amqp("a")
    await amqp.call(
        Queue.Declare(queue="work", durable=True, arguments=arguments, **{ending: True})
    )
    await amqp.call(Basic.Consume(queue="work"))
    await amqp.publish(b"held", routing_key="work")
    await amqp.receive(10)
    await asyncio.sleep(2)
    amqp.abort()
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 1


@story()
async def test_a_delay_queue_outlasts_a_message_that_it_is_still_restoring(cluster):
    await cluster.declare("dead", node="c")
    await declare(cluster, "classic", expires=1000, message_ttl=500, **TO_DEAD)
    target = {"via": "b", "vhost": "/", "name": "work", "token": b"backup"}
    chunk = encode_chunk(Chunk([(encode_route("", "work"), bytes(2), b"restored")], [Facts(1)]))
    await cluster.call("restore.begin", **target)
    cluster["a"].disk.stall()
    cluster.loop.call_later(1.5, cluster["a"].disk.resume)
    await cluster.call("restore.load", position=0, chunk=chunk, **target)
    await cluster.until(lambda: not exists(cluster, "work"))
    assert (await cluster.show("dead"))["messages"] == 1


@story(seeds=4)
async def test_a_declare_leaves_an_exclusive_queue_that_only_its_node_cannot_reach(cluster):
    await cluster.declare("dead", node="b")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    options = {"exclusive": True, "arguments": arguments | {"x-message-ttl": 2000}}
    with pytest.MonkeyPatch.context() as patch:  # Three connections of one client.
        patch.setattr("broker.client.link.secrets.token_bytes", bytes)
        first, second, third = [await cluster.client(via, timeout=100) for via in "abb"]
    await first.declare_queue("work", **options)
    work = await second.declare_queue("work", **options)
    await work.publish(b"1")
    cluster.cut("a", "b")
    await asyncio.sleep(57)  # So that node b finds it gone in the middle of the declare.
    cluster.loop.call_later(2, cluster.background, second.close())
    with suppress(Unavailable):
        await third.declare_queue("work", **options)
    cluster.heal()
    await cluster.until_shown("dead", messages=1)
