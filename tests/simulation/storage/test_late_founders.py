"""A founder that the disk refused, and an invitation that comes while the identity is unsaved."""

import asyncio
import errno
from contextlib import contextmanager
from unittest.mock import patch

from broker.metadata.identity import PATH, RETRY_S
from broker.storage.files import read_document
from tests.simulation.steps.disks import no_room_for_queues
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic


@contextmanager
def no_room_for_the_identity(disk):
    """It needs a new file, whereas the journal has room in the one that it has."""
    create = disk.create

    def refuse(path):
        if path.startswith(PATH):
            raise OSError(errno.ENOSPC, "No space left on device")
        create(path)

    with patch.object(disk, "create", refuse):
        yield


async def declare_without_c(cluster):
    await mirror(cluster, "nodes", ["a", "c"], sync_mode="automatic")
    await cluster.call("queue.declare", via="a", name="orders", node="a")
    await cluster.until(lambda: cluster.logged("fenced", on="c"))
    orders = Traffic(cluster, "orders")
    await orders.confirm(10, via="a")
    return orders


async def move_to_c_if_it_is_ready(cluster, orders):
    await mirror(cluster, "nodes", ["c"], via="a", sync_mode="automatic")
    await asyncio.sleep(5)  # The move takes under a second, unless c holds it up.
    await orders.confirm(10, via="a", size=10_000)


@story()
async def test_a_replica_that_was_invited_is_not_founded_again_at_a_start(cluster):
    disk, identity = cluster["c"].disk, cluster["c"].node.metadata.identity
    with no_room_for_the_identity(disk):
        with no_room_for_queues(disk):
            orders = await declare_without_c(cluster)
        with no_room_for_queues(disk, cluster.directory("orders")):
            await cluster.call("queue.declare", via="a", name="bills", node="a")
            await cluster.until(lambda: identity.founded_through == cluster.queue_id("bills"))
        await move_to_c_if_it_is_ready(cluster, orders)
        cluster.kill("c")
    await cluster.start("c")
    await cluster.until_shown("orders", members=["c"], state="running")
    assert len(await orders.drain(via="a")) == 20


@story(segment_bytes_max=100_000)
async def test_a_late_founder_does_not_take_the_place_of_an_invited_replica(cluster):
    disk, node = cluster["c"].disk, cluster["c"].node
    with no_room_for_queues(disk):
        orders = await declare_without_c(cluster)
        await mirror(cluster, "nodes", ["a"], via="a")
        await cluster.until_shown("orders", members=["a"])
    with no_room_for_queues(disk, cluster.directory("orders")):
        # Its invitation makes the mark durable, so that the one for orders need not wait for that.
        bills = await cluster.declare("bills", node="a")
        await mirror(cluster, "nodes", ["a", "c"], via="a", sync_mode="automatic")
        await cluster.until_shown("bills", synchronised=["a", "c"])
        await mirror(cluster, "nodes", ["a"], via="a")
        await cluster.until(lambda: read_document(disk, PATH)["unfounded"])
    with no_room_for_the_identity(disk):
        await cluster.until(lambda: cluster.queue_id("orders") in node.replicas.paths)
        await move_to_c_if_it_is_ready(cluster, orders)
    await asyncio.sleep(2 * RETRY_S)
    await cluster.until_shown("orders", members=["c"], state="running")
    await orders.confirm(10, via="a")
    journals = {path for path in disk.paths() if path.endswith(".journal")}
    while not journals.isdisjoint(disk.paths()):
        await bills.confirm(1, via="a", size=30_000)
    cluster.kill("c")
    await cluster.start("c")
    await cluster.until_shown("orders", members=["c"], state="running")
    assert len(await orders.drain(via="a")) == 30


@story()
async def test_the_mark_of_an_invited_replica_does_not_pass_over_a_refused_founder(cluster):
    disk = cluster["c"].disk
    with no_room_for_queues(disk):
        declaring = asyncio.create_task(cluster.call("queue.declare", via="a", name="x", node="c"))
        await cluster.until(lambda: cluster.logged("fenced", on="c"))
    with no_room_for_queues(disk, cluster.directory("x")):
        await cluster.declare("bills", node="a")
        await cluster.call(
            "policy.set", via="a", name="ha", pattern="bills", definition={"ha-mode": "all"}
        )
        await cluster.until_shown("bills", members=list("abc"))
        cluster.kill("c")
    await cluster.start("c")
    await asyncio.gather(declaring, return_exceptions=True)
    await cluster.until_shown("x", state="running")


@story()
async def test_a_node_can_leave_though_a_queue_that_it_could_not_found_went_meanwhile(cluster):
    disk = cluster["c"].disk
    with no_room_for_queues(disk):
        await cluster.declare("brief", type="quorum", node="a")
        await cluster.until(lambda: cluster.logged("fenced", on="c"))
        await cluster.call("node.stop", via="a", name="c")
        await cluster.call("queue.delete", via="a", name="brief")
        await asyncio.sleep(10)
    await cluster.call("node.start", via="c", name="c")
    await cluster.ready()
    assert not (await cluster.call("node.remove", via="a", name="c")).get("leaving")
