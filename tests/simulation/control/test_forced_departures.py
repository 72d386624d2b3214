"""`--force` deletes a running node's queue only if that node cannot run it."""

import asyncio
from unittest.mock import patch

from broker.hosting.queue_replicas import QueueReplicas
from broker.storage.errors import Damaged
from tests.simulator.cluster import story


def remove(cluster):
    return cluster.call("node.remove", via="a", name="c", force=True)


async def fence(cluster, error):
    hosted = cluster["c"].node.replicas.hosted[cluster.queue_id("orders")]

    async def fail():
        hosted.contain(error)

    await cluster["c"].host.spawn(fail())
    await cluster.until_shown("orders", via="a", leader=None)


@story()
async def test_a_queue_that_its_node_has_yet_to_open_is_moved(cluster):
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(10)
    prepare = QueueReplicas._prepare

    async def prepare_slowly(queue_replicas, queue_id):
        await asyncio.sleep(8)
        return await prepare(queue_replicas, queue_id)

    with patch.object(QueueReplicas, "_prepare", prepare_slowly):
        await cluster.restart("c")
        assert await remove(cluster) == {"warnings": []}
    assert len(await orders.drain(via="a")) == 10


@story()
async def test_a_queue_that_only_failed_a_write_is_moved(cluster):
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(10)
    await fence(cluster, OSError("a write failed"))
    assert await remove(cluster) == {"warnings": []}
    assert len(await orders.drain(via="a")) == 10


@story()
async def test_a_damaged_queue_is_deleted(cluster):
    await cluster.declare("orders", node="c")
    await fence(cluster, Damaged(cluster.directory("orders"), "a bad block"))
    (warning,) = (await remove(cluster))["warnings"]
    assert warning.startswith("deleted") and "'orders'" in warning
    await cluster.until(lambda: cluster["c"].exit_reason)
    assert await cluster.call("queue.list", via="a") == []
