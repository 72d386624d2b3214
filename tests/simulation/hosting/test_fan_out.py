"""A large message for many queues crosses each link once, and keeps its place in every queue."""

import asyncio

from tests.simulator.cluster import story

MIB = 1 << 20


async def bound_queues(cluster, client, count, kind):
    queues = []
    for number in range(count):
        queue = await client.declare_queue(f"leaf-{number}", type=kind, node="abc"[number % 3])
        await queue.bind("amq.fanout")
        queues.append(queue)
    for queue in queues:
        await cluster.settled(queue.name)
    return queues


@story()
async def test_a_fan_out_is_forwarded_and_replicated_once_for_each_peer(cluster):
    client, body = await cluster.client("a"), cluster.random.randbytes(MIB // 2)
    queues = await bound_queues(cluster, client, 18, "quorum")
    before = cluster.network.bytes_sent
    await client.exchange("amq.fanout").publish(body)
    # Once from the client, and once each way between each pair of nodes.
    assert cluster.network.bytes_sent - before < 8 * len(body)
    for queue in queues:
        assert (await queue.get()).body == body


@story(seeds=2)
async def test_paced_copies_keep_their_order_and_pass_queues_that_do_not_answer(cluster):
    client = await cluster.client("a")
    queues = await bound_queues(cluster, client, 15, "classic")
    bodies = [b"first", cluster.random.randbytes(2 * MIB), b"last"]
    cluster["b"].disk.latency_s = (2.5, 2.5)
    publishing = asyncio.create_task(client.exchange("amq.fanout").publish_many(bodies))
    await cluster.until_shown(queues[-1].name, messages=3, within_s=2)
    cluster["b"].disk.latency_s = (0.001, 0.001)
    await publishing
    for queue in queues:
        assert [(await queue.get()).body for _ in bodies] == bodies
