"""Limits on vhosts and users, and an operator's cap on a tenant's queues."""

import asyncio
import json

import pytest
from pamqp.commands import Channel, Queue

from broker.catalog.catalog import Catalog
from broker.client import NotAllowed, PreconditionFailed
from broker.protocol.document_parts import parts_of
from tests.simulation.steps.accounts import add_user, grant, log_in
from tests.simulator.amqp import AmqpClient, AmqpClosed
from tests.simulator.cluster import story

EVERYTHING = dict.fromkeys(("configure", "write", "read"), ".*")


def limit(cluster, holder, name, limit, value):
    return cluster.call(f"{holder}.set_limit", name=name, limit=limit, value=value)


def ann_over_amqp(via):
    return AmqpClient.connect(via, "ann", "hunter2")


async def outcomes(attempts):
    """What succeeded, and the texts of the errors."""
    results = await asyncio.gather(*attempts, return_exceptions=True)
    errors = [each for each in results if isinstance(each, Exception)]
    return [each for each in results if each not in errors], {str(each) for each in errors}


@story()
async def test_a_cap_neither_displaces_a_tenant_s_policy_nor_unmirrors_its_queues(cluster):
    own = {"ha-mode": "all", "max-length": 5, "message-ttl": 600_000}
    await cluster.call("policy.set", name="own", pattern="", definition=own)
    await cluster.declare("q")
    await cluster.until_shown("q", synchronised=list("abc"))
    cap = {"max-length": 2, "message-ttl": 900_000}
    await cluster.call(
        "policy.set", name="cap", pattern="", definition=cap, priority=99, operator=True
    )
    queue = (await cluster.client()).queue("q")
    for _ in range(4):
        await queue.publish(b"")
    await asyncio.sleep(10)
    shown = await cluster.show("q")
    assert (shown["policy"], shown["operator_policy"]) == ("own", "cap")
    assert shown["effective_policy_definition"] == own | {"max-length": 2}
    assert (len(shown["synchronised"]), shown["messages"]) == (3, 2)


@story()
async def test_declares_that_race_on_all_nodes_stop_exactly_at_the_limit(cluster):
    await limit(cluster, "vhost", "/", "max-queues", 4)
    clients = [await cluster.client(via) for via in "abc" * 3]
    made, errors = await outcomes(it.declare_queue(f"q{n}") for n, it in enumerate(clients))
    assert len(made) == 4 and all("limit in vhost '/' (4) is reached" in it for it in errors)
    await cluster.declare(made[0].name)
    amqp = await cluster.amqp("b")
    assert not await amqp.is_granted(Queue.Declare(exclusive=True))
    await cluster.call("queue.delete", name=made[0].name)
    await cluster.declare("another")
    counters = [cluster[name].node.backend.messaging.counters for name in "abc"]
    assert sum(each.queues_created for each in counters) == 5
    assert sum(each.queues_deleted for each in counters) == 1


@story(seeds=3)
async def test_logins_that_race_on_all_nodes_stop_exactly_at_the_limit(cluster):
    await add_user(cluster)
    await limit(cluster, "user", "ann", "max-connections", 5)
    admitted, errors = await outcomes(ann_over_amqp(via) for via in "abc" * 5)
    assert len(admitted) == 5
    (error,) = errors
    assert "530" in error and "for user 'ann': user connection limit (5) is reached" in error
    await admitted[0].close()
    await ann_over_amqp("c")


@story()
async def test_connections_from_before_a_limit_count_and_those_of_a_dead_node_do_not(cluster):
    await cluster.call("vhost.add", name="shop")
    await add_user(cluster)
    await grant(cluster, vhost="shop")
    cluster.clients.append(await log_in(via="c", vhost="shop"))
    await limit(cluster, "vhost", "shop", "max-connections", 1)
    refusal = r"vhost 'shop' refused for user 'ann': connection limit \(1\) is reached"
    with pytest.raises(NotAllowed, match=refusal):
        await log_in(via="a", vhost="shop")
    cluster.kill("c")
    cluster.clients.append(await log_in(via="a", vhost="shop"))


@story()
async def test_a_user_s_channels_are_counted_on_all_nodes(cluster):
    await add_user(cluster)
    await limit(cluster, "user", "ann", "max-channels", 2)
    first, _ = await ann_over_amqp("a"), await ann_over_amqp("b")
    with pytest.raises(AmqpClosed, match=r"530.*maximum allowed user limit of \(2\)"):
        await ann_over_amqp("c")
    await first.call(Channel.Close(200, "", 0, 0))
    await ann_over_amqp("c")
    with pytest.raises(AmqpClosed, match="530"):
        await first.call(Channel.Open())


@story(nodes=1)
async def test_a_returning_consumer_waits_for_room(cluster):
    await add_user(cluster, **EVERYTHING)
    async with await log_in() as ann, (await ann.declare_queue("q")).consume() as messages:
        await limit(cluster, "user", "ann", "max-connections", 0)
        (name,) = [
            it["name"] for it in await cluster.call("connection.list") if it["user"] == "ann"
        ]
        await cluster.call("connection.close", name=name)
        await (await cluster.client()).queue("q").publish(b"waited")
        await asyncio.sleep(10)
        assert not ann.connected
        await cluster.call("user.clear_limit", name="ann", limit="max-connections")
        assert (await anext(messages)).body == b"waited"


@story(nodes=1)
async def test_limits_and_descriptions_outlive_a_restart_a_snapshot_and_an_export(cluster):
    async def settings():
        lists = "vhost.list", "vhost.list_limits", "user.list_limits"
        return [await cluster.call(each) for each in lists]

    await cluster.call("vhost.add", name="shop", description="Ours", tags=["live"])
    await add_user(cluster)
    await limit(cluster, "vhost", "shop", "max-queues", 7)
    await limit(cluster, "user", "ann", "max-channels", 3)
    before = await settings()
    await cluster.restart("a")
    await cluster.ready()
    assert await settings() == before

    copy = Catalog()
    copy.load(cluster["a"].node.metadata.catalog.dump())
    shop = copy.vhost("shop")
    assert (shop.description, shop.tags, shop.limits) == ("Ours", ("live",), {"max-queues": 7})
    assert copy.limits_of("user", "ann") == {"max-channels": 3}

    exported = await cluster.call("definitions.export")
    parameter = {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 7}}
    assert exported["parameters"] == [parameter | {"vhost": "shop"}]
    await cluster.call("vhost.delete", name="shop")
    await cluster.call("user.delete", name="ann")
    await add_user(cluster)
    assert await cluster.call("user.list_limits") == []
    await cluster.call("definitions.import", document=json.dumps(exported).encode())
    assert await settings() == before


@story(nodes=1)
async def test_an_import_keeps_to_a_queue_limit_unless_it_brings_that_limit(cluster):
    for number in range(6):
        await cluster.declare(f"q{number}")
    await limit(cluster, "vhost", "/", "max-queues", 2)
    exported = await cluster.call("definitions.export", vhost_only=True)
    for number in range(6):
        await cluster.call("queue.delete", name=f"q{number}")
    bare = json.dumps(exported | {"parameters": []}).encode()
    with pytest.raises(PreconditionFailed, match="would exceed its limit of 2"):
        await cluster.call("definitions.import", document=bare, vhost_only=True)
    for part in parts_of(exported, entries_max=3, bytes_max=10_000):
        await cluster.call("definitions.import", document=part, vhost_only=True)
    assert len(await cluster.call("queue.list")) == 6
