"""A queue's tombstone deletes no repaired successor, however late its deletion arrives."""

import asyncio
from unittest.mock import patch

import pytest

from broker.catalog.commands import DeleteQueue
from broker.client import Unavailable
from broker.control.removal import Removal
from broker.hosting.led_queue import LedQueue
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.queues.jobs.host import serving
from tests.simulation.steps.removals import bystanders
from tests.simulation.steps.repairs import repair, with_two_pasts
from tests.simulator.cluster import story


def catalog_leader(cluster):
    return next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))


async def with_a_consumer(cluster, home):
    """Returns an auto-delete queue, and what makes its only consumer leave."""
    orders = await cluster.declare("orders", node=home, auto_delete=True)
    consumer = await (await cluster.client(home)).queue("orders").consume().__aenter__()

    async def leave():
        cluster.background(consumer.__aexit__(None, None, None))
        await cluster.until(lambda: cluster.replica(home, "orders").machine.has_tombstone)

    return orders, leave


async def begin_a_repair(cluster, via):
    await cluster.until_shown("orders", state="down", via=via, within_s=90)
    repairing = asyncio.ensure_future(repair(cluster, via=via))
    await asyncio.sleep(1.6)  # It waits 2 s for an election.
    return repairing


async def assert_it_stays(cluster, via):
    await asyncio.sleep(15)
    assert (await cluster.show("orders", via=via))["messages"] == 10


@pytest.mark.parametrize("cut_off_for_s", [0.3, 2.4])
@story(nodes=5)
async def test_the_last_consumer_leaves_a_replica_that_was_given_up(cluster, cut_off_for_s):
    home, asked, *_ = bystanders(cluster)
    orders, leave = await with_a_consumer(cluster, home)
    cluster.isolate(home)
    with with_two_pasts(cluster):
        await (await begin_a_repair(cluster, asked))
        await orders.confirm(10, via=asked)
        await leave()
        await asyncio.sleep(cut_off_for_s)
        cluster.heal()
        cluster.cut(home, cluster.others(home + catalog_leader(cluster)))
        await assert_it_stays(cluster, asked)


@story(nodes=5)
async def test_the_deletion_is_on_its_way_during_the_repair(cluster):
    home, asked, *_ = bystanders(cluster)
    orders, leave = await with_a_consumer(cluster, home)
    cluster.cut(home, asked)
    repairing = await begin_a_repair(cluster, asked)
    cluster.cut(home, catalog_leader(cluster), one_way=True)  # Too briefly to close the link.
    await leave()
    with with_two_pasts(cluster):
        await repairing
        await orders.confirm(10, via=asked)
        cluster.heal()
        await assert_it_stays(cluster, asked)


@story(nodes=5)
async def test_a_conditional_delete_hears_late_from_the_old_leader(cluster):
    home, slow, asked, *_ = bystanders(cluster)
    orders = await cluster.declare("orders", node=home)
    client = await cluster.client(slow, timeout=30)
    cluster.cut(home, catalog_leader(cluster) + asked)  # So it cannot finish the deletion itself.
    await asyncio.sleep(15)
    repairing = await begin_a_repair(cluster, asked)
    on_tombstone = LedQueue.on_tombstone

    def delay_the_answer(led):
        cluster.cut(home, slow, one_way=True)  # Too briefly to close the link.
        on_tombstone(led)

    with patch.object(LedQueue, "on_tombstone", delay_the_answer):
        deleting = asyncio.ensure_future(client.call("queue.delete", name="orders", if_empty=True))
        await cluster.until(lambda: cluster.replica(home, "orders").machine.has_tombstone)
    with with_two_pasts(cluster):
        await repairing
        await orders.confirm(10, via=asked)
        cluster.heal()
        with pytest.raises(Unavailable, match="repaired meanwhile"):
            await deleting
        await assert_it_stays(cluster, asked)


@story(nodes=5)
async def test_a_redeclare_hears_late_from_the_old_leader(cluster):
    home, slow, asked, *_ = others = bystanders(cluster)
    orders, leave = await with_a_consumer(cluster, home)
    client = await cluster.client(slow)
    cluster.cut(home, cluster.others(others))  # So it cannot finish the deletion itself.
    await asyncio.sleep(8)
    await leave()
    await asyncio.sleep(8)  # Until the consumer's node has given up its own try.

    def pause_the_asker(led):
        cluster.pause(slow)
        return serving(led)

    with patch("broker.hosting.led_queues.serving", pause_the_asker):
        declaring = cluster.background(client.declare_queue("orders", auto_delete=True))
        await cluster.until(lambda: slow not in cluster.running)
    await asyncio.sleep(0.05)  # For the answer to leave.
    cluster.kill(home)
    with with_two_pasts(cluster):
        await asyncio.sleep(3)  # Until the paused node is out of reach.
        await repair(cluster, via=asked)
        await orders.confirm(10, via=asked)
        cluster.resume(slow)
        await declaring
        await assert_it_stays(cluster, asked)


@story(nodes=2)
async def test_there_is_no_repair_while_the_deletion_waits_in_the_catalogs_log(cluster):
    for name in "cde":
        await cluster.join(name, node_type="ram")
    await asyncio.sleep(5)
    follower = "ab".replace(catalog_leader(cluster), "")
    _, leave = await with_a_consumer(cluster, "c")
    cluster.power_cut(follower)
    await leave()
    await asyncio.sleep(20)
    cluster.kill("c")
    with with_two_pasts(cluster):
        with pytest.raises(Unavailable, match="majority of the disc nodes"):
            await (await begin_a_repair(cluster, "d"))
        await cluster.start(follower)
        catalog = cluster["d"].node.metadata.catalog
        await cluster.until(lambda: not catalog.find_queue("/", "orders"), "the deletion")


@story(nodes=5)
async def test_a_forced_removals_deletion_is_on_its_way_during_a_repair(cluster):
    home, slow, asked, *_ = bystanders(cluster)
    orders = await cluster.declare("orders", node=home)
    cluster.kill(home)
    await asyncio.sleep(10)
    delete, reached, go_on = Removal._delete, [], []

    async def delay_the_deletion(removal, *arguments):
        reached.append(True)
        while not go_on:
            await asyncio.sleep(0.01)
        await delete(removal, *arguments)

    with patch.object(Removal, "_delete", delay_the_deletion), with_two_pasts(cluster):
        remove = cluster.call("node.remove", via=slow, name=home, force=True)
        removing = asyncio.ensure_future(remove)
        await cluster.until(lambda: reached)
        repairing = await begin_a_repair(cluster, asked)
        cluster.cut(slow, catalog_leader(cluster), one_way=True)  # Too briefly to close the link.
        go_on.append(True)
        await repairing
        await orders.confirm(10, via=asked)
        cluster.heal()
        await removing
        await asyncio.sleep(5)
        assert (await cluster.show("orders", via=asked))["messages"] == 10


@story(nodes=5)
async def test_a_forced_recovery_of_the_catalog_forgets_the_repair(cluster):
    orders, leave = await with_a_consumer(cluster, "e")
    cluster.cut("abc", "de")
    with with_two_pasts(cluster):
        await (await begin_a_repair(cluster, "c"))
        await orders.confirm(1, via="c")
        cluster.kill("ab")
        for name in "ab":
            await cluster.call("node.remove", via="d", name=name, force=True)
        await asyncio.sleep(2)
        change, released = Metadata.change_catalog, asyncio.Event()

        async def delay_the_deletion(metadata, command, *arguments, **options):
            while isinstance(command, DeleteQueue) and not released.is_set():
                await asyncio.sleep(0.01)
            return await change(metadata, command, *arguments, **options)

        with patch.object(Metadata, "change_catalog", delay_the_deletion):
            await leave()
            cluster.heal()
            await cluster.ready("cde")
            await orders.confirm(10, via="c")
            released.set()
        await asyncio.sleep(15)
        assert (await cluster.show("orders", via="c"))["messages"] == 11


@story(nodes=5)
async def test_a_repair_is_noted_once_though_most_nodes_never_hear_of_it(cluster):
    five = {"x-quorum-initial-group-size": 5}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=five)
    await orders.confirm(3)
    cluster.kill("bcde")
    await cluster.call("node.remove", via="a", name="b", force=True)
    metadata = cluster["a"].node.metadata
    await cluster.until(lambda: metadata.catalog.incarnation_of(cluster.queue_id("orders")))
    await asyncio.sleep(5)
    index = metadata.catalog_state.index
    await asyncio.sleep(10)
    assert metadata.catalog_state.index == index
