"""Queues share their nodes' links and failure detector, so an idle one costs nothing."""

import asyncio

import pytest

from tests.simulator.cluster import story


async def bytes_sent_while_idle(cluster):
    await asyncio.sleep(5)
    before = cluster.network.bytes_sent
    await asyncio.sleep(20)
    return cluster.network.bytes_sent - before


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story()
async def test_idle_queues_send_nothing_and_still_fail_over(cluster, kind):
    without_queues = await bytes_sent_while_idle(cluster)
    async with await cluster.client() as client:
        for number in range(10):
            queue = await client.declare_queue(f"idle {number}", type=kind, node="a")
            await queue.publish(b"kept")
    assert await bytes_sent_while_idle(cluster) < 1.05 * without_queues
    cluster.power_cut("a")
    async with asyncio.timeout(5):
        for number in range(10):
            await cluster.until_shown(f"idle {number}", via="b", state="running", messages=1)
