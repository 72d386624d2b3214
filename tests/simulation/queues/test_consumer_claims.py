"""Consumers and gets caught half way when a link breaks or a new leader is taking claims."""

import asyncio

from broker.sessions.channel import Channel
from tests.simulator.cluster import story


async def fail_over_with_a_consumer_on_the_old_leader(cluster):
    """The new leader then waits a while for that node's claim. Returns it and the other node."""
    await (await cluster.client("a")).queue("orders").consume().__aenter__()
    await asyncio.sleep(1)
    cluster.kill("a")
    leader = await cluster.leader_of("orders", via="b", other_than="a")
    return leader, cluster.others("a" + leader)[-1]


@story(nodes=5)
async def test_a_newcomer_that_dies_while_it_waits_is_given_nothing(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    leader, other = await fail_over_with_a_consumer_on_the_old_leader(cluster)
    queue = (await cluster.client(other)).queue("orders")
    cluster.background(queue.consume().__aenter__())
    await asyncio.sleep(0.1)
    cluster.kill(other)
    await orders.confirm(10, via=leader)
    await asyncio.sleep(10)
    assert len(await orders.drain(via=leader)) == 10


@story(nodes=5)
async def test_an_ack_that_comes_with_a_late_claim_is_not_lost_behind_a_newcomer(cluster):
    await cluster.declare("orders", type="quorum", node="a")
    clients = {name: await cluster.client(name) for name in "bcde"}
    await clients["b"].queue("orders").publish_many([b"1", b"2", b"3", b"4"])
    held = {name: await client.queue("orders").get() for name, client in clients.items()}
    leader, other = await fail_over_with_a_consumer_on_the_old_leader(cluster)
    newcomer = cluster.background(clients[leader].queue("orders").consume(idle=5).__aenter__())
    await asyncio.sleep(0.1)
    await held[other].ack()
    await asyncio.sleep(0.1)
    cluster.network.break_links(leader, other)
    assert [message.body async for message in await newcomer] == []
    await cluster.until_shown("orders", messages=3)


@story()
async def test_a_get_that_waits_through_a_broken_link_takes_one_message(cluster):
    await cluster.declare("orders", type="classic", node="a")
    queue = (await cluster.client("b")).queue("orders")
    assert await queue.get() is None
    await queue.publish_many([b"1", b"2"])
    cluster["a"].disk.stall()
    getting = cluster.background(queue.get())
    await asyncio.sleep(0.1)
    cluster.network.break_links("a", "b")
    await asyncio.sleep(1)
    cluster["a"].disk.resume()
    await (await getting).nack(requeue=True)
    await cluster.until_shown("orders", messages_ready=2)
    assert (await queue.get()).body == b"1"


@story()
async def test_a_node_out_of_contact_does_not_deliver_what_it_had_buffered(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    async with (await cluster.client("b")).queue("orders").consume(idle=1) as messages:
        channels = [each for session in cluster["b"].node.sessions for each in session.channels]
        for channel in channels:
            channel.pause_deliveries()  # As when the client's socket is full.
        await orders.confirm(5, via="a")
        await asyncio.sleep(0.1)
        cluster.cut("a", "b")
        assert len(await orders.drain(via="a")) == 5

        async def resume():
            for channel in channels:
                channel.resume_deliveries()

        await cluster["b"].host.spawn(resume())
        assert [message.body async for message in messages] == []
        cluster.heal()


@story()
async def test_a_get_does_not_wait_for_an_ack_to_a_queue_that_is_down(cluster):
    client = await cluster.client("b")
    down = await client.declare_queue("down", type="classic", node="a")
    healthy = await client.declare_queue("healthy", type="classic", node="b")
    await down.publish(b"1")
    await healthy.publish(b"2")
    message = await down.get()
    cluster.kill("a")
    await message.ack()
    await asyncio.sleep(0.1)
    assert (await healthy.get()).body == b"2"


@story()
async def test_an_auto_ack_get_that_is_answered_twice_does_not_lag_ever_after(cluster):
    await cluster.declare("orders", type="classic", node="a")
    queue, machine = (await cluster.client("b")).queue("orders"), cluster["b"]

    async def open_channel():
        return Channel(machine.node.backend.messaging, next(iter(machine.node.sessions)), None)

    async def get():
        fetched = await machine.host.spawn(channel.get("orders", auto_ack=True))
        return fetched and fetched.delivery.messages[0][2]

    channel = await machine.host.spawn(open_channel())
    await queue.publish_many([b"1", b"2", b"3", b"4"])
    assert await get() == b"1"
    cluster["a"].disk.stall()
    getting = cluster.background(get())
    await asyncio.sleep(0.1)
    cluster.network.break_links("a", "b")
    await asyncio.sleep(1)
    cluster["a"].disk.resume()
    assert await getting == b"2"
    await asyncio.sleep(1)
    assert await get() == b"3"
    await asyncio.sleep(1)
    assert (await queue.show())["messages"] == 1


@story(seeds=2)
async def test_a_node_does_not_go_back_to_a_leader_that_it_has_seen_replaced(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    async with (await cluster.client("c")).queue("orders").consume(idle=3) as messages:
        await orders.confirm(1, via="a")
        await (await anext(messages)).ack()
        await cluster.until_shown("orders", messages=0)
        cluster.cut("a", "c", one_way=True)  # It holds up a delivery, and a's resignation.
        await orders.confirm(1, via="a")
        cluster["a"].host.call(
            cluster.replica("a", "orders").leader.hand_over, cluster["b"].node.id
        )
        assert (await anext(messages)).redelivered
        cluster["b"].host.call(cluster.replica("b", "orders").step_down)
        await asyncio.sleep(0.05)
        cluster.heal()
        assert all([message.redelivered async for message in messages])


@story()
async def test_a_consumer_that_times_out_gives_up_its_share_of_the_channels_prefetch(cluster):
    client, machine, received = await cluster.client("b"), cluster["b"], []
    for name in "slow", "other":
        await (await client.declare_queue(name, node="a")).publish(name.encode())

    class Sink:
        def on_delivery(self, subscription, delivery):
            received.append(subscription.tag)

        def on_cancelled(self, subscription, error):
            received.append("cancelled")

    async def consume():
        channel = Channel(machine.node.backend.messaging, next(iter(machine.node.sessions)), None)
        channel.set_shared_prefetch(1)
        for name, arguments in ("slow", {"x-consumer-timeout": 1000}), ("other", {}):
            (await channel.consume(name, Sink(), tag=name, arguments=arguments)).start()
            await cluster.until(lambda: received)

    await machine.host.spawn(consume())
    await cluster.until(lambda: len(received) == 3)
    assert received == ["slow", "cancelled", "other"]
