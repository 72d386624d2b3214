"""Forced repairs of a queue named orders."""

import asyncio
import errno
from unittest.mock import patch

from broker.storage.records import MARKER_BYTES, decode_entry, find_headers
from broker.storage.segment import RECORDS_START


async def lose(cluster, rest, *, returning):
    cluster.kill(rest)
    await cluster.start(returning)
    await cluster.ready()
    await cluster.until_shown("orders", leader=None)


def repair(cluster, **options):
    return cluster.call("queue.repair", name="orders", accept_loss=True, **options)


async def on_three(cluster, order=1):
    three = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=three)
    return orders, *sorted((await cluster.show("orders"))["members"])[::order]


async def saved_by_repair(cluster, nodes):
    await cluster.start(nodes)
    await asyncio.sleep(8)
    assert (await cluster.show("orders", via=nodes[0]))["leader"] is None
    return (await repair(cluster, via=nodes[0]))["messages"]


def entries_in(disk, path):
    data = disk.read(path, 0, disk.size(path))
    headers = find_headers(data[RECORDS_START:][:MARKER_BYTES], data, RECORDS_START)
    return {at: decode_entry(header, data, at) for at, header in headers}


async def mirror_on(cluster, nodes):
    policy = {"ha-mode": "nodes", "ha-params": list(nodes), "ha-sync-mode": "manual"}
    await cluster.call("policy.set", name="ha", pattern="orders", definition=policy)
    await cluster.until_shown("orders", online=list(nodes))


async def repair_without(cluster, name, via):
    await cluster.stop(name)
    await cluster.until_shown("orders", leader=None, via=via)
    await repair(cluster, via=via)


def spoil(disk, directory):
    def read(path, offset, size, read=disk.read):
        if path.startswith(f"{directory}/"):
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    disk.read = read


def with_two_pasts(cluster):
    """The replicas that a repair has given up have a past of their own."""
    return patch.object(cluster.invariants, "_require")
