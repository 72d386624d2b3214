"""What many clients do in one turn of a node's loop is one batch, and each hears only its own."""

import asyncio

from pamqp.commands import Basic

from tests.simulator.cluster import story
from tests.simulator.upheavals import bodies, declare, every_type, replicated


async def in_one_turn(cluster, node, act):
    """The node finds on its sockets all that `act` sends."""
    cluster.pause(node)
    result = act()
    await asyncio.sleep(0.1)
    cluster.resume(node)
    return result


@every_type
@story()
async def test_thirty_publishers_and_their_workers_share_an_entry(cluster, kind):
    await declare(cluster, kind)
    publishers = [await cluster.amqp("a") for _ in range(25)]
    natives = [(await cluster.client("a")).queue("work") for _ in range(5)]
    workers = [await cluster.amqp("a") for _ in range(3)]
    for worker in workers:
        await worker.call(Basic.Consume(queue="work"))
    for queue in natives[:3]:
        await queue.publish(b"earlier")
    deliveries = [await worker.receive() for worker in workers]
    await asyncio.sleep(1)
    log = cluster.replica("a", "work").log
    before = log.last_index
    cluster.network.split_share = 0  # The rest of a read would come in another turn.

    def act():
        for worker, delivery in zip(workers, deliveries, strict=True):
            worker.ack(delivery)
        sent = [each.publish(b"x", routing_key="work", delivery_mode=2) for each in publishers]
        return asyncio.gather(*sent, *(queue.publish(b"x") for queue in natives))

    answers = await (await in_one_turn(cluster, "a", act))
    assert answers[:25] == ["ack"] * 25
    assert log.last_index - before == 1
    await cluster.until_shown("work", messages=30)


@story()
async def test_each_publisher_in_a_batch_hears_of_its_own_messages(cluster):
    work = await declare(cluster, "quorum", max_length_bytes=4, overflow="reject-publish")
    publishers = [await cluster.amqp("b") for _ in range(4)]

    def act():
        return [
            [each.publish(body, routing_key="work") for body in (b"too large", b"%d" % number)]
            for number, each in enumerate(publishers)
        ]

    for answers in await in_one_turn(cluster, "b", act):
        assert await asyncio.gather(*answers) == ["nack", "ack"]
    assert sorted(await bodies(work)) == list(b"0123")


@replicated
@story(seeds=3)
async def test_a_shared_batch_is_neither_doubled_nor_reordered_by_a_failover(cluster, kind):
    work = await declare(cluster, kind)
    publishers = {name: await cluster.amqp("b") for name in (b"p", b"q", b"r")}
    answers = []
    for number in range(20):
        for name, each in publishers.items():
            answers.append(each.publish(b"%b%02d " % (name, number), routing_key="work"))
        await asyncio.sleep(0.0005)
        if number == 10:
            cluster.kill("a")
    assert set(await asyncio.gather(*answers)) == {"ack"}
    arrived = (await bodies(work)).split()
    for name in publishers:
        own = [body for body in arrived if body.startswith(name)]
        assert own == [b"%b%02d" % (name, number) for number in range(20)]


@story(publish_timeout_s=5)
async def test_one_publisher_s_timeout_is_not_another_s(cluster):
    work = await declare(cluster, "classic")
    early, late = await cluster.amqp("b"), await cluster.amqp("b")
    cluster.pause("a")
    first = early.publish(b"1", routing_key="work")
    await asyncio.sleep(4)
    second = late.publish(b"2", routing_key="work")
    assert await first == "nack"
    cluster.resume("a")
    assert await second == "ack"
    assert await bodies(work) in (b"2", b"12")
