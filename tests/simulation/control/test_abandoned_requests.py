"""A node that was frozen must not carry out what its client has since given up."""

import asyncio
from base64 import b64encode
from functools import partial

import pytest

from broker.client import Unavailable
from tests.simulation.steps.raw import Raw, frame
from tests.simulator.cluster import PASSWORD, USER, story


@pytest.mark.parametrize("verb", ["unbind", "purge", "delete"])
@story(seeds=3)
async def test_a_node_that_was_frozen_destroys_nothing_for_a_client_that_left(cluster, verb):
    await cluster.declare("orders", type="quorum", node="b")
    client = await cluster.client()
    (frozen,) = (name for name in cluster.names if list(cluster[name].node.sessions))
    orders = client.queue("orders")
    await orders.bind("amq.direct")
    destroy = partial(getattr(orders, verb), *["amq.direct"] * (verb == "unbind"))
    cluster.pause(frozen)
    try:
        await destroy()
    except Unavailable:  # The client repeats only an unbind by itself.
        await destroy()
    await client.declare_queue("orders", type="quorum")
    await orders.bind("amq.direct")
    await orders.publish(b"1")
    cluster.resume(frozen)
    await asyncio.sleep(15)
    await client.exchange("amq.direct").publish(b"2")
    assert (await orders.show())["messages"] == 2


ORDERS_AND_REVERSALS = {
    "convert": (
        ("queue.convert", {"name": "orders", "type": "classic"}),
        ("queue.convert", {"name": "orders", "type": "quorum"}),
    ),
    "member": (
        ("queue.remove_member", {"name": "orders", "node": "d"}),
        ("queue.add_member", {"name": "orders", "node": "d"}),
    ),
}


@pytest.mark.parametrize("order", ORDERS_AND_REVERSALS)
@story(nodes=5, seeds=3)
async def test_a_node_that_was_frozen_takes_no_replica_away_for_a_client_that_left(cluster, order):
    await cluster.declare("orders", type="quorum", node="c")
    client = await cluster.client("ab")
    (frozen,) = (name for name in "ab" if list(cluster[name].node.sessions))
    cluster.pause(frozen)
    for operation, arguments in ORDERS_AND_REVERSALS[order]:
        try:
            await client.call(operation, **arguments)
        except Unavailable:
            await client.call(operation, **arguments)
    cluster.resume(frozen)
    await asyncio.sleep(15)
    await cluster.until_shown("orders", type="quorum", synchronised=list("abcde"))


GRANT = {"user": "ada", "configure": ".*", "write": ".*", "read": ".*"}
POLICY = {"name": "short", "pattern": ".*", "definition": {"max-length": 1}}
# The operations that make and remove each, then their arguments.
CHANGES = {
    "exchange": ("exchange.declare", "exchange.delete", {"name": "news"}, {"name": "news"}),
    "vhost": ("vhost.add", "vhost.delete", {"name": "shop"}, {"name": "shop"}),
    "policy": ("policy.set", "policy.delete", POLICY, {"name": "short"}),
    "permission": ("permission.set", "permission.clear", GRANT, {"user": "ada"}),
}


@pytest.mark.parametrize("undone", ["making", "removal"])
@pytest.mark.parametrize("kind", CHANGES)
@story(seeds=2)
async def test_a_node_that_was_frozen_repeats_no_change_that_was_since_undone(
    cluster, kind, undone
):
    make, remove, making, removing = CHANGES[kind]
    steps = [(make, making), (remove, removing)]
    client, watcher = await cluster.client("ab"), await cluster.client("c")
    await client.call("user.add", name="ada", password="secret")
    if undone == "removal":
        await client.call(make, **making)
        steps.reverse()
    (frozen,) = (name for name in "ab" if list(cluster[name].node.sessions))
    cluster.pause(frozen)
    for operation, arguments in steps:
        try:
            await client.call(operation, **arguments)
        except Unavailable:
            await client.call(operation, **arguments)
    wanted = await watcher.call(f"{kind}.list")
    cluster.resume(frozen)
    await asyncio.sleep(15)
    assert await watcher.call(f"{kind}.list") == wanted


@story(seeds=3)
async def test_a_node_that_was_frozen_does_not_bring_back_a_deleted_queue(cluster):
    client, watcher = await cluster.client("ab"), await cluster.client("c")
    (frozen,) = (name for name in "ab" if list(cluster[name].node.sessions))
    cluster.pause(frozen)
    await client.declare_queue("orders", type="quorum")
    await client.queue("orders").delete()
    cluster.resume(frozen)
    await asyncio.sleep(15)
    assert await watcher.call("queue.list") == []


@story(seeds=3)
async def test_a_node_that_was_frozen_changes_no_node_for_a_client_that_left(cluster):
    raw = await Raw.open(login=True)
    cluster.pause("a")
    await asyncio.sleep(3)
    raw.transport.write(frame("call", 1, "node.set_type", {"name": "c", "type": "ram"}))
    raw.transport.close()
    await asyncio.sleep(1)
    cluster.resume("a")
    await asyncio.sleep(15)
    nodes = (await cluster.call("status", via="b"))["nodes"]
    assert [node["type"] for node in nodes] == ["disc"] * 3


@pytest.mark.parametrize("path", ["orders", "orders/contents"], ids=["delete", "purge"])
@pytest.mark.parametrize("client_leaves", [True, False])
@story(seeds=2, http_port=15672)
async def test_a_node_that_was_frozen_destroys_only_for_an_http_client_that_waited(
    cluster, path, client_leaves
):
    orders = await cluster.declare("orders", type="quorum", node="b")
    reader, writer = await asyncio.open_connection("a", 15672)
    await asyncio.sleep(0.1)
    cluster.pause("a")
    login = b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    head = f"DELETE /api/queues/%2F/{path} HTTP/1.1\r\nHost: a\r\nAuthorization: Basic {login}"
    writer.write(f"{head}\r\n\r\n".encode())
    if client_leaves:
        writer.close()
    await orders.confirm(1, via="b")
    await asyncio.sleep(5)
    cluster.resume("a")
    await asyncio.sleep(15)
    if client_leaves:
        assert len(await orders.drain(via="b")) == 1
    else:
        assert b" 204 " in await reader.readline()
        writer.close()


@pytest.mark.parametrize("operation", ["queue.repair", "node.remove"])
@story(nodes=5, seeds=2)
async def test_a_node_that_froze_in_a_last_resort_does_not_finish_it(cluster, operation):
    size = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=size)
    await orders.confirm(5)
    others = "".join((await cluster.show("orders"))["members"][1:])
    arguments = {
        "queue.repair": {"name": "orders", "accept_loss": True},
        "node.remove": {"name": others[0], "force": True},
    }
    raw = await Raw.open(login=True)
    cluster.kill(others)
    await asyncio.sleep(2)
    raw.transport.write(frame("call", 1, operation, arguments[operation]))
    await asyncio.sleep(1)
    cluster.pause("a")
    await cluster.start(others)
    await orders.confirm(5, via=others)
    await asyncio.sleep(5)
    cluster.resume("a")
    await asyncio.sleep(15)
    assert not cluster.logged("forcing")
    assert len(await orders.drain()) == 10
