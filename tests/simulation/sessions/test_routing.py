"""Exchanges, bindings and policies, from the bundled client through a whole cluster."""

import msgpack
import pytest

from broker.client import (
    AccessRefused,
    NotFound,
    PreconditionFailed,
    PublishRefused,
    ResourceLocked,
)
from tests.simulator.cluster import story


async def take_all(queue):
    messages = []
    while message := await queue.get():
        await message.ack()
        messages.append(message)
    return messages


async def bodies_in(queue):
    return [message.body for message in await take_all(queue)]


@story()
async def test_every_node_routes_by_a_binding_as_soon_as_it_is_made(cluster):
    binder, publisher = await cluster.client("a"), await cluster.client("c")
    cluster.network.slow("a", "c", delay_s=0.05)
    cluster.network.slow("b", "c", delay_s=0.05)
    await binder.declare_exchange("events", type="topic")
    events = publisher.exchange("events")
    for type in ("classic", "mirrored", "quorum"):
        queue = await binder.declare_queue(type, type=type, node="b")
        await queue.bind("events", routing_key="order.#")
        await events.publish(type.encode(), routing_key="order.eu.new", mandatory=True)
    await binder.queue("classic").unbind("events", routing_key="order.#")
    await events.publish(b"late", routing_key="order")
    await events.publish(b"unwanted", routing_key="invoice")
    assert await bodies_in(binder.queue("classic")) == [b"classic", b"mirrored", b"quorum"]
    assert await bodies_in(binder.queue("mirrored")) == [b"mirrored", b"quorum", b"late"]
    assert await bodies_in(binder.queue("quorum")) == [b"quorum", b"late"]


@story(nodes=1)
async def test_a_message_crosses_exchanges_and_falls_back_on_an_alternate(cluster):
    client = await cluster.client()
    front = await client.declare_exchange("front", type="fanout")
    sorter = await client.declare_exchange(
        "sorter", type="headers", internal=True, arguments={"alternate-exchange": "amq.fanout"}
    )
    await sorter.bind("front")
    reports, rest = await client.declare_queue("reports"), await client.declare_queue("rest")
    await reports.bind("sorter", arguments={"x-match": "any", "kind": "report", "urgent": True})
    await rest.bind("amq.fanout")
    await front.publish(b"both", headers={"kind": "report", "urgent": True})
    await front.publish(b"neither", headers={"urgent": 1})
    with pytest.raises(PublishRefused, match="internal exchange 'sorter'"):
        await sorter.publish(b"direct")
    assert await bodies_in(reports) == [b"both"]
    assert await bodies_in(rest) == [b"neither"]


@story(nodes=1)
async def test_cc_and_bcc_add_keys_and_bcc_is_hidden(cluster):
    client = await cluster.client()
    queues = [await client.declare_queue(name) for name in ("to", "cc", "bcc")]
    await queues[0].publish(b"memo", headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
    for queue in queues:
        assert [message.headers for message in await take_all(queue)] == [{"CC": ["cc", "to"]}]


@story(nodes=1)
async def test_a_publish_notices_that_its_route_has_gone(cluster):
    client = await cluster.client()
    exchange = await client.declare_exchange("x", auto_delete=True)
    first, second = await client.declare_queue("first"), await client.declare_queue("second")
    await first.bind("x", routing_key="one")
    await second.bind("x", routing_key="two")
    await exchange.publish(b"routed", routing_key="one", mandatory=True)
    await first.delete()
    await exchange.publish(b"dropped", routing_key="one")
    with pytest.raises(PublishRefused):
        await exchange.publish(b"returned", routing_key="one", mandatory=True)
    await second.delete()
    with pytest.raises(PublishRefused, match="no exchange 'x'"):
        await exchange.publish(b"nowhere", routing_key="one")


@story()
async def test_definitions_outlast_a_power_cut_and_reach_a_new_node(cluster):
    await cluster.declare("q", type="quorum")
    await cluster.call("exchange.declare", name="x", type="topic", arguments={"note": b"\xff"})
    await cluster.call("binding.add", source="x", destination="q", routing_key="*.b")
    await cluster.call("policy.set", name="p", pattern="^x$", definition={"max-length": 5})
    await cluster.call("vhost.add", name="shop", default_queue_type="quorum")
    await cluster.call("user.add", name="ann", password="secret", tags=["monitoring"])

    async def listings(via):
        kinds = ("exchange", "binding", "policy", "vhost", "user", "permission")
        return {kind: await cluster.call(f"{kind}.list", via=via) for kind in kinds}

    before = await listings("a")
    assert before["exchange"][-1] == {
        "name": "x",
        "vhost": "/",
        "type": "topic",
        "durable": True,
        "auto_delete": False,
        "internal": False,
        "arguments": {"note": "\ufffd"},
        "policy": "p",
    }
    routes = [(row["source"], row["routing_key"], row["destination"]) for row in before["binding"]]
    assert routes == [("", "q", "q"), ("x", "*.b", "q")]
    assert before["policy"][0]["definition"] == {"max-length": 5}
    assert before["user"][-1] == {"name": "ann", "tags": ["monitoring"]}

    cluster.power_cut("abc")
    await cluster.restart("abc")
    await cluster.join("d", node_type="ram")
    for via in "abcd":
        assert await listings(via) == before
    client = await cluster.client("d")
    await client.exchange("x").publish(b"kept", routing_key="a.b")
    assert await bodies_in(client.queue("q")) == [b"kept"]


@story(nodes=1)
async def test_repeating_a_declaration_writes_nothing(cluster):
    client, versions = await cluster.client(), []
    queue = await client.declare_queue("q")
    for _ in range(2):
        await client.declare_exchange("x")
        await queue.bind("x")
        versions.append(cluster["a"].node.metadata.catalog.version)
    assert versions[0] == versions[1]


@pytest.mark.parametrize("type", ["classic", "mirrored", "quorum"])
@story()
async def test_a_policy_takes_hold_of_a_live_queue_and_lets_go(cluster, type):
    await cluster.declare("jobs", type=type, node="b")
    jobs = (await cluster.client("c")).queue("jobs")
    await jobs.publish(b"1")
    limit = {"max-length": 1, "overflow": "reject-publish"}
    await cluster.call("policy.set", via="a", name="short", pattern="^job", definition=limit)
    with pytest.raises(PublishRefused):
        await jobs.publish(b"2")
    shown = await jobs.show()
    assert shown["policy"] == "short"
    assert shown["effective_policy_definition"].items() >= limit.items()
    await cluster.call("policy.delete", via="a", name="short")
    await jobs.publish(b"3")
    assert await bodies_in(jobs) == [b"1", b"3"]


@story()
async def test_an_ha_policy_mirrors_classic_queues_and_passes_quorum_queues_by(cluster):
    await cluster.declare("plain", node="a")
    await cluster.declare("raft", type="quorum")
    await cluster.call("policy.set", name="ha", pattern="", definition={"ha-mode": "all"})
    await cluster.until_shown("plain", policy="ha", mirrored=True, members=["a", "b", "c"])
    assert (await cluster.show("raft"))["policy"] is None
    await cluster.call("policy.delete", name="ha")
    await cluster.until_shown("plain", policy=None, mirrored=False, members=["a"])


BINDING = {"source": "x", "destination": "q"}
POLICY = {"name": "p", "pattern": "", "definition": {"max-length": 1}}
BAD_REQUESTS = [
    ("exchange.explode", {}, PreconditionFailed, "unknown operation 'exchange.explode'"),
    ("exchange.declare", {}, PreconditionFailed, "needs the argument 'name'"),
    ("exchange.declare", {"name": "y", "session": 1}, PreconditionFailed, "no argument 'session'"),
    ("exchange.declare", {"name": b"y"}, PreconditionFailed, "'name' .* must be a string"),
    ("exchange.declare", {"name": "y", "durable": 1}, PreconditionFailed, "must be a boolean"),
    ("exchange.declare", {"name": "y", "arguments": []}, PreconditionFailed, "must be a map"),
    (
        "exchange.declare",
        {"name": "y", "arguments": {b"k": 1}},
        PreconditionFailed,
        "must be a map",
    ),
    ("exchange.declare", {"name": "x", "type": "topic"}, PreconditionFailed, "inequivalent arg"),
    ("exchange.declare", {"name": "y", "passive": True}, NotFound, "no exchange 'y'"),
    ("exchange.declare", {"name": "amq.y"}, AccessRefused, "reserved prefix"),
    ("exchange.delete", {"name": "amq.topic"}, AccessRefused, "system exchange"),
    ("exchange.delete", {"name": "\n"}, AccessRefused, "default exchange"),
    ("exchange.delete", {"name": "x", "if_unused": True}, PreconditionFailed, "in use"),
    ("binding.add", BINDING | {"destination": "gone"}, NotFound, "no queue 'gone'"),
    ("binding.add", BINDING | {"destination": "private"}, ResourceLocked, "exclusive access"),
    ("binding.remove", BINDING | {"destination": "private"}, ResourceLocked, "exclusive access"),
    (
        "binding.add",
        BINDING | {"arguments": {"k": msgpack.Timestamp(1)}},
        PreconditionFailed,
        "invalid arguments",
    ),
    ("policy.set", POLICY | {"priority": True}, PreconditionFailed, "must be a whole"),
    ("policy.set", POLICY | {"pattern": "["}, PreconditionFailed, "invalid pattern"),
    ("policy.set", POLICY | {"definition": {"ha-mode": 1}}, PreconditionFailed, "for ha-mode"),
    ("policy.delete", {"name": "p"}, NotFound, "no policy 'p'"),
    ("vhost.delete", {"name": "v"}, NotFound, "no vhost 'v'"),
    ("vhost.delete", {"name": "/"}, PreconditionFailed, "no administrator"),
    ("user.delete", {"name": "u"}, NotFound, "no user 'u'"),
    ("user.add", {"name": "admin", "password": "p"}, PreconditionFailed, "already exists"),
    ("user.add", {"name": "u", "password": ""}, PreconditionFailed, "1 to 1024 bytes"),
    (
        "user.set_tags",
        {"name": "admin", "tags": "monitoring"},
        PreconditionFailed,
        "an array .* string",
    ),
    ("permission.clear", {"user": "u", "vhost": "/"}, NotFound, "no user 'u'"),
]


@story(nodes=1)
async def test_a_bad_request_is_refused_with_the_reason_and_changes_nothing(cluster):
    client, other = await cluster.client(), await cluster.client()
    await other.declare_queue("private", exclusive=True)
    await client.declare_exchange("x")
    await (await client.declare_queue("q")).bind("x")
    before = cluster["a"].node.metadata.catalog.dump()
    for operation, arguments, error, text in BAD_REQUESTS:
        with pytest.raises(error, match=text):
            await client.call(operation, **arguments)
    assert cluster["a"].node.metadata.catalog.dump() == before


@story(nodes=1)
async def test_properties_that_no_amqp_consumer_could_take_are_refused(cluster):
    queue = await (await cluster.client()).declare_queue("orders")
    await queue.publish(b"fits", headers={"note": "x" * 131_000})
    with pytest.raises(PublishRefused, match="131052"):
        await queue.publish(b"does not", headers={"note": "x" * 131_072})
