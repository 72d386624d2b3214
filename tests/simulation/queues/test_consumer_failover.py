"""What happens to deliveries that are out when something fails."""

import asyncio

import pytest

from broker.admin.connections import CHANNELS
from broker.client import Unavailable
from tests.simulation.steps.messages import counts, take
from tests.simulator.cluster import story


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(seeds=3)
async def test_no_unacked_message_is_left_without_an_owner(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(20, via="a")
    client, reader = await cluster.client("b"), orders.ledger.reader()
    async with client.queue("orders").consume(prefetch=40, idle=8) as messages:
        held = [await anext(messages) for _ in range(20)]
        cluster.cut("a", "b", one_way=True, drop=True)
        await orders.confirm(80, via="c")
        cluster.isolate("a", drop=True)
        await cluster.leader_of("orders", via="c", other_than="a")
        cluster.heal()
        held += [message async for message in messages]
        assert len({message.body for message in held}) == 40
        await cluster.until_shown("orders", messages_unacknowledged=40)
        by_node = await cluster["c"].node.calls.call_all(CHANNELS(None))
        assert sum(it["messages_unacknowledged"] for rows in by_node.values() for it in rows) == 40
        for message in held:
            reader.receive(message).settled = True
            await message.ack()
        async for message in messages:
            reader.receive(message).settled = True
            await message.ack()
        await cluster.until_shown("orders", messages=0)
    orders.ledger.check()


@story(seeds=2)
async def test_a_consumer_keeps_its_deliveries_when_the_leader_dies(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="b")
    async with (await cluster.client("b")).queue("orders").consume(idle=5) as messages:
        held = [await anext(messages) for _ in range(10)]
        cluster.kill("a")
        assert await orders.consume(via="c", idle=5) == []
        assert [message async for message in messages] == []
        for message in held:
            await message.ack()
    await cluster.until_shown("orders", messages=0)


@pytest.mark.parametrize("fault", ["kill", "power_cut", "isolate"])
@pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
@story()
async def test_what_a_lost_node_held_goes_to_other_consumers(cluster, fault, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="a")
    queue, reader = (await cluster.client("b")).queue("orders"), orders.ledger.reader()
    for _ in range(5):
        reader.receive(await queue.get())
    getattr(cluster, fault)("b")
    assert len(await orders.drain(via="c")) == 10


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_a_failover_does_not_flag_a_whole_backlog(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(1000, via="b")
    await orders.consume(10, via="b", prefetch=10)
    cluster.kill("a")
    assert sum(line.seen_fresh for line in await orders.drain(via="b")) > 900


async def declare_with_limit(cluster, kind, limit):
    await cluster.declare("graveyard", type="quorum")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "graveyard"}
    if limit is not None:
        arguments["x-delivery-limit"] = limit
    return await cluster.declare("orders", type=kind, arguments=arguments)


async def consume_and_die_on_poison(cluster, processed):
    """A worker process that is killed by its handler. Returns whether it was."""
    host = cluster.world.add_host("worker")

    async def work():
        client = await cluster.client()
        async with client.queue("orders").consume(prefetch=100, idle=1) as messages:
            async for message in messages:
                if message.body == b"poison":
                    await asyncio.sleep(0.1)
                    host.kill()
                    cluster.network.on_exit(host)
                    await asyncio.Future()
                processed.add(message.body)
                await message.ack()

    task = host.spawn(work())
    await cluster.until(lambda: task.done() or not host.alive)
    return not host.alive


GOOD = [b"%d" % number for number in range(99)]


@pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
@story()
async def test_a_poison_message_takes_no_other_with_it(cluster, kind):
    await declare_with_limit(cluster, kind, 20)
    client, processed = await cluster.client(), set()
    await client.queue("orders").publish_many([b"poison", *GOOD])
    deaths = [await consume_and_die_on_poison(cluster, processed) for _ in range(25)]
    assert sum(deaths) == 21
    assert processed == set(GOOD)
    await cluster.until_shown("graveyard", messages=1)
    assert (await client.queue("graveyard").get()).body == b"poison"


@pytest.mark.parametrize("kind", ["quorum", "mirrored", "classic"])
@story()
async def test_without_a_limit_nothing_is_dropped(cluster, kind):
    await declare_with_limit(cluster, kind, None)
    await (await cluster.client()).queue("orders").publish_many([b"poison", *GOOD])
    for _ in range(25):
        assert await consume_and_die_on_poison(cluster, set())
    await cluster.until_shown("orders", messages_ready=100)


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_failovers_cost_no_delivery_attempts(cluster, kind):
    orders = await declare_with_limit(cluster, kind, 1)
    await orders.confirm(100)
    async with (await cluster.client()).queue("orders").consume(prefetch=100):
        for _ in range(25):
            leader = (await cluster.until_shown("orders", messages_unacknowledged=100))["leader"]
            cluster.kill(leader)
            await cluster.leader_of("orders", other_than=leader)
            await cluster.restart(leader)
            await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) == 100
    assert (await cluster.show("graveyard"))["messages"] == 0


@story()
async def test_an_ack_is_not_dropped_by_a_node_that_has_yet_to_hear_of_its_queue(cluster):
    cluster.isolate("c")
    await asyncio.sleep(3)
    client = await cluster.client("ac")
    queue = await client.declare_queue("orders", type="quorum", node="a")
    await queue.publish(b"once")
    with pytest.raises(Unavailable):
        async with queue.consume() as messages:
            message = await anext(messages)
            cluster.kill("a")
            await message.ack()
    assert client.node == "c"
    cluster.heal()
    await cluster.until_shown("orders", via="b", messages=0)


@story()
async def test_an_ack_counts_after_the_second_delivery_of_its_message_was_handed_back(cluster):
    await cluster.declare("q", type="mirrored", node="a")
    client = await cluster.client("b")
    await client.queue("q").publish(b"1")
    async with client.queue("q").consume() as messages:
        (message,) = await take(messages, 1)
        cluster.kill("a")
        await cluster.leader_of("q", via="b", other_than="a")
        await cluster.until_shown("q", via="b", messages_unacknowledged=1)
    await message.ack()
    assert await counts(client.queue("q")) == (0, 0)
