"""A queue changes its type in place, and keeps what it holds."""

import json
from itertools import permutations

import pytest
from pamqp.commands import Basic

from broker.client import AccessRefused, NotFound, PreconditionFailed
from broker.hosting import led_queue
from tests.simulation.steps.accounts import add_user, grant, log_in
from tests.simulation.steps.conversion import (
    DIRECTIONS,
    TYPES,
    convert,
    converted,
    under_traffic,
)
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


@DIRECTIONS
@story()
async def test_messages_bindings_and_consumers_go_on_undisturbed(cluster, old, new):
    orders = await cluster.declare("orders", type=old, node="a")
    client = await cluster.client("b")
    await client.queue("orders").bind("amq.fanout")
    async with under_traffic(orders), orders.publishing(via="c", every_s=0.002, batch=1):
        await convert(cluster, new)
        shown = await converted(cluster, new)
    assert (shown["leader"], shown["term"], shown["consumers"]) == ("a", 1, 1)
    await orders.drain()
    assert orders.confirmed == len(orders.ledger.lines)
    await client.exchange("amq.fanout").publish(b"still bound")
    assert (await client.queue("orders").get()).body == b"still bound"
    holders = [name for name in cluster.names if cluster.queue_files(name)]
    assert holders == (["a"] if new == "classic" else list("abc"))


@pytest.mark.parametrize(("old", "new"), list(permutations(TYPES[1:])))
@story()
async def test_a_replicated_queue_keeps_its_copies(cluster, old, new):
    orders = await cluster.declare("orders", type=old, node="a")
    await orders.confirm(50)
    copies = [cluster.replica(name, "orders") for name in "abc"]
    await convert(cluster, new)
    await converted(cluster, new)
    assert copies == [cluster.replica(name, "orders") for name in "abc"]
    assert cluster.history("orders").snapshots_installed == 0
    cluster.power_cut("a")
    assert len(await orders.drain(via="bc")) == 50


@story()
async def test_a_quorum_queue_takes_the_nodes_that_an_ha_policy_names(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(20)
    await mirror(cluster, "nodes", ["b", "c"])
    await convert(cluster, "mirrored")
    assert sorted((await converted(cluster, "mirrored", 2))["synchronised"]) == ["b", "c"]
    await convert(cluster, "quorum")
    assert (await converted(cluster, "quorum"))["policy"] is None
    assert len(await orders.drain()) == 20


@story()
async def test_it_keeps_to_the_declared_group_size(cluster):
    await cluster.declare("orders", type="mirrored", arguments={"x-quorum-initial-group-size": 1})
    await convert(cluster, "quorum")
    await converted(cluster, "quorum", copies=1)


@pytest.mark.parametrize("old", TYPES[:2])
@story()
async def test_a_quorum_queue_keeps_the_messages_that_were_transient(cluster, old):
    orders = await cluster.declare("orders", type=old)
    async with orders.publishing(every_s=0.001, batch=1, persistent=False):
        await orders.confirm(10, persistent=False)
        await convert(cluster, "quorum")
    await converted(cluster, "quorum")
    cluster.power_cut("abc")
    await cluster.restart("abc")
    assert len(await orders.drain()) == orders.confirmed


@pytest.mark.parametrize("new", TYPES[1:])
@pytest.mark.parametrize("when", ["it is down", "it drops them"])
@story(seeds=2)
async def test_a_conversion_after_a_restart_revives_no_consumed_transient_message(
    cluster, when, new, monkeypatch
):
    monkeypatch.setattr(led_queue, "MESSAGES_PER_SLICE", 1)
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(50, persistent=False)
    await orders.confirm(1)  # Its sync takes them to the disk too. Their removals get none.
    amqp = await cluster.amqp("a")
    for _ in range(50):
        await amqp.call(Basic.Get(queue="orders", no_ack=True))
    cluster.power_cut("a")
    if when == "it is down":
        await convert(cluster, new)
    cluster["a"].disk.latency_s = (0.05, 0.06)
    await cluster.start("a")
    if when == "it drops them":
        await cluster.world.journal.wait_for("leading queue 'orders'", within_s=10)
        await convert(cluster, new)
    await cluster.until_shown("orders", via="b", synchronised=list("abc"))
    cluster.kill("a")  # The next leader knows nothing of the restart.
    shown = await cluster.until_shown("orders", lambda it: it["messages"], via="b")
    assert shown["messages"] == 1


@pytest.mark.parametrize(
    ("old", "new", "order"), [("classic", "quorum", "09409"), ("quorum", "classic", "99400")]
)
@story()
async def test_priorities_count_as_they_did(cluster, old, new, order):
    queue = await (await cluster.client()).declare_queue("orders", type=old)
    for priority in "094":
        await queue.publish(priority.encode(), priority=int(priority))
    await convert(cluster, new)
    for priority in "09":
        await queue.publish(priority.encode(), priority=int(priority))
    async with queue.consume(idle=0.5) as messages:
        assert b"".join([message.body async for message in messages]).decode() == order


@story()
async def test_a_consumer_from_before_keeps_its_deliveries_as_on_any_quorum_queue(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(1)
    queue = (await cluster.client("b")).queue("orders")
    async with queue.consume(idle=5, arguments={"x-cancel-on-ha-failover": True}) as messages:
        held = await anext(messages)
        await convert(cluster, "quorum")
        cluster.power_cut("a")
        assert await anext(messages, None) is None
        await held.ack()
    await cluster.until_shown("orders", messages=0)


@story()
async def test_it_is_declared_and_exported_as_what_it_has_become(cluster):
    await cluster.declare("orders", type="classic")
    for _ in range(2):
        await convert(cluster, "quorum")
    assert (await converted(cluster, "quorum"))["arguments"] == {"x-queue-type": "quorum"}
    for type in "classic", "quorum", None:
        await cluster.call("queue.declare", name="orders", type=type)
        assert (await cluster.show("orders"))["type"] == "quorum"
    with pytest.raises(PreconditionFailed, match="x-queue-type"):
        await cluster.call("queue.declare", name="orders", type="mirrored")
    exported = await cluster.call("definitions.export")
    assert exported["queues"][0]["arguments"] == {"x-queue-type": "quorum"}
    await cluster.call("queue.delete", name="orders")
    await cluster.call("definitions.import", document=json.dumps(exported).encode())
    assert await cluster.call("definitions.export") == exported


@story()
async def test_what_cannot_be_converted_is_refused_with_the_reason(cluster):
    client = await cluster.client()
    await client.call("queue.declare", name="own", exclusive=True)
    await client.call("queue.declare", name="passing", durable=False)
    await client.call("queue.declare", name="brief", auto_delete=True)
    await client.call("queue.declare", name="orders", type="quorum")
    await mirror(cluster, "all")
    before = cluster["a"].node.metadata.catalog.dump()
    for name, type, reason in [
        ("own", "mirrored", "it is exclusive"),
        ("passing", "mirrored", "it is not durable"),
        ("brief", "quorum", "it is auto-delete"),
        ("brief", "classic", "policy 'ha' mirrors it"),
        ("orders", "classic", "policy 'ha' mirrors it"),
        ("orders", "stream", "expected one of classic, mirrored, quorum"),
    ]:
        with pytest.raises(PreconditionFailed, match=reason):
            await client.call("queue.convert", name=name, type=type)
    with pytest.raises(NotFound):
        await client.call("queue.convert", name="missing", type="quorum")
    assert cluster["a"].node.metadata.catalog.dump() == before


@story()
async def test_it_takes_an_administrator_who_may_configure_the_queue(cluster):
    await cluster.declare("orders")
    await add_user(cluster, configure="orders")

    async def as_ann():
        async with log_in() as ann:
            await ann.call("queue.convert", name="orders", type="quorum")

    with pytest.raises(AccessRefused, match="administrator"):
        await as_ann()
    await cluster.call("user.set_tags", name="ann", tags=["administrator"])
    await grant(cluster, read=".*", write=".*")
    with pytest.raises(AccessRefused, match="configure"):
        await as_ann()
    await converted(cluster, "classic")
    await grant(cluster, configure="orders")
    await as_ann()
    await converted(cluster, "quorum")
