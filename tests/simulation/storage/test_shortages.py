"""A disk that refuses for a while, for lack of something or by an error, and then recovers."""

import asyncio
import errno
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from broker.hosting.stores import Stores
from broker.peers import wire
from broker.storage import journal
from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulator.cluster import story

EVERY_SHORTAGE = pytest.mark.parametrize("code", ["ENOSPC", "EDQUOT", "EMFILE", "ENFILE"])


@contextmanager
def refusing(disk, code):
    def refuse(*_):
        raise OSError(getattr(errno, code), os.strerror(getattr(errno, code)))

    with patch.multiple(disk, create=refuse, write=refuse, read=refuse):
        yield


@EVERY_SHORTAGE
@pytest.mark.parametrize("durable", [True, False])
@story(nodes=1)
async def test_a_shortage_costs_no_queue_consumer_or_message(cluster, code, durable, monkeypatch):
    if not durable:  # It meets the disk only when it spills.
        monkeypatch.setattr(journal, "HELD_BYTES_MAX", 0)
    queue = await (await cluster.client()).declare_queue("orders", type="classic", durable=durable)
    await queue.publish(b"before", persistent=False)
    async with queue.consume() as messages:
        first = await anext(messages)
        with refusing(cluster["a"].disk, code):
            during = cluster.background(queue.publish(b"during"))
            await asyncio.sleep(6)
            assert cluster.logged("fenced")
        await during
        if not durable:  # It did not wait for the disk.
            assert (await anext(messages)).body == b"during"
        again, second = await anext(messages), await anext(messages)
    assert (first.body, again.body, second.body) == (b"before", b"before", b"during")
    assert again.redelivered
    assert not [path for path in cluster["a"].disk.paths() if "damaged" in path]


@EVERY_SHORTAGE
@story(nodes=1)
async def test_a_starting_node_waits_until_it_can_save_its_identity(cluster, code):
    orders = await cluster.declare("orders")
    await orders.confirm(5)
    await cluster.stop("a")
    shortage = OSError(getattr(errno, code), "not now")
    with patch.object(cluster["a"].disk, "create", side_effect=shortage):
        await cluster.start("a")
        await cluster.until(lambda: cluster.logged("not now"))
    assert len(await orders.drain()) == 5


@IN_SEGMENTS
@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story(nodes=1)
async def test_an_only_replica_returns_by_itself_after_an_io_error(cluster, kind):
    orders = await cluster.declare("orders", type=kind)
    await orders.confirm(10)
    await asyncio.sleep(3)
    cluster["a"].disk.fail_next_sync()
    await orders.publish(1)
    assert cluster.logged("fenced")
    await cluster.settled("orders")
    await orders.confirm(5)
    cluster.power_cut("a")
    await cluster.restart("a")
    assert len(await orders.drain()) >= 15


@story(nodes=1, seeds=2)
async def test_a_shortage_at_a_start_revives_no_acked_transient_message(cluster, monkeypatch):
    orders = await cluster.declare("orders", type="classic")
    await orders.confirm(5, persistent=False)
    await orders.confirm(1)  # Its sync takes them to the disk too. Their acks get none.
    async with (await orders.client()).queue("orders").consume() as messages:
        for message in [await anext(messages) for _ in range(5)]:
            await message.ack()
        await cluster.until_shown("orders", messages=1)
        cluster.power_cut("a")
        shortage = OSError(errno.ENFILE, "not now")
        opening, directory = Stores.open, cluster.directory("orders")

        async def refuse_once(stores, path, *rest):
            if path == directory and not cluster.logged("fenced"):
                raise shortage
            return await opening(stores, path, *rest)

        monkeypatch.setattr(Stores, "open", refuse_once)
        await cluster.restart("a")
        await cluster.until(lambda: cluster.logged("fenced"))
        assert (await cluster.settled("orders"))["messages"] == 1


@story(nodes=2)
async def test_a_replica_that_is_short_during_a_slow_start_is_tried_again(cluster, monkeypatch):
    open_store = Stores.open

    async def open_in_trouble(stores, path, *arguments):
        if path.endswith("catalog"):
            raise OSError(errno.ENOSPC, "No space left on device")
        monkeypatch.undo()
        await asyncio.sleep(2)
        return await open_store(stores, path, *arguments)

    await asyncio.sleep(5)
    await cluster.stop("b")
    monkeypatch.setattr(Stores, "open", open_in_trouble)
    await cluster.start("b")
    await cluster.until(lambda: cluster.logged("fenced this node's replica of the catalog"))
    await cluster.until(lambda: wire.CATALOG in cluster["b"].replicas)
