"""The delayed and the consistent-hash exchange, and messages that are moved in."""

import asyncio
from collections import Counter

import pytest

from broker.client import PreconditionFailed, PublishRefused, connect
from broker.protocol.message import MOVED_ROUTE, encode_route
from tests.simulation.steps.messages import drain
from tests.simulator.cluster import USER, story


@story()
async def test_a_delayed_exchange_routes_by_its_type_and_delays_once(cluster):
    client = await cluster.client("b")
    arguments = {"x-delayed-type": "topic"}
    later = await client.declare_exchange("later", type="x-delayed-message", arguments=arguments)
    queue = await client.declare_queue("q", type="quorum", node="a")
    await queue.bind(later, routing_key="jobs.*")
    await later.publish(b"unwanted", routing_key="other")
    await later.publish(b"job", routing_key="jobs.one", delay=60_000)
    sent_at = cluster.loop.now
    cluster.kill("a")
    async with queue.consume(auto_ack=True) as messages:
        first = await anext(messages)
        assert cluster.loop.now - sent_at == pytest.approx(60, abs=1)
        assert (first.body, first.headers) == (b"job", {"x-delay": -60_000})
        await later.publish(first.body, routing_key=first.routing_key, headers=first.headers)
        assert (await anext(messages)).headers == first.headers
        assert cluster.loop.now - sent_at < 62


@story(nodes=1)
@pytest.mark.parametrize(
    ("type", "arguments"),
    [
        ("x-delayed-message", {}),
        ("x-delayed-message", {"x-delayed-type": "x-delayed-message"}),
        ("x-consistent-hash", {"hash-property": "app_id"}),
        ("x-consistent-hash", {"hash-property": "message_id", "hash-header": "h"}),
    ],
)
async def test_an_exchange_that_could_not_route_is_refused(cluster, type, arguments):
    with pytest.raises(PreconditionFailed, match="invalid arg"):
        await cluster.call("exchange.declare", name="x", type=type, arguments=arguments)


WAYS = {
    "key": ({}, lambda key: {"routing_key": key}),
    "header": ({"hash-header": "tenant"}, lambda key: {"headers": {"tenant": key}}),
    "property": ({"hash-property": "message_id"}, lambda key: {"message_id": key}),
}


@story()
@pytest.mark.parametrize("way", WAYS)
async def test_keys_spread_by_weight_and_move_only_with_their_queue(cluster, way):
    async def spread(via):
        exchange = (await cluster.client(via)).exchange("shards")
        keys = map(str, range(1200))
        await asyncio.gather(*(exchange.publish(key.encode(), **options(key)) for key in keys))
        found = [(body, name) for name in queues for body in await drain(queues[name])]
        assert len(found) == 1200
        return dict(found)

    client, (arguments, options) = await cluster.client(), WAYS[way]
    await client.declare_exchange("shards", type="x-consistent-hash", arguments=arguments)
    queues = {weight: await client.declare_queue(weight) for weight in "123"}
    for weight, queue in queues.items():
        await queue.bind("shards", routing_key=weight)
    with pytest.raises(PreconditionFailed, match="weight"):
        await queues["1"].bind("shards", routing_key="heavy")
    before = await spread("a")
    assert Counter(before.values()) == pytest.approx({"1": 200, "2": 400, "3": 600}, abs=55)
    await cluster.restart("b")
    assert await spread("b") == before
    await queues["2"].unbind("shards", routing_key="2")
    after = await spread("c")
    assert {before[key] for key in before if before[key] != after[key]} == {"2"}


@story(nodes=1)
async def test_only_an_administrator_may_give_a_message_its_old_route(cluster):
    await cluster.call("user.add", name="app", password="word")
    await cluster.call("permission.set", user="app", configure=".*", write=".*", read=".*")
    queue = await (await cluster.client()).declare_queue("q")
    headers = {MOVED_ROUTE: encode_route("old", "key"), "x-delay": 60_000}
    async with connect("broker://app:word@a") as app:
        with pytest.raises(PublishRefused, match="administrator"):
            await app.queue("q").publish(b"", headers=headers)
    for bad in b"", b"\x09short", 7:
        with pytest.raises(PublishRefused):
            await queue.publish(b"", headers={MOVED_ROUTE: bad})
    await queue.publish(b"", headers=headers, user_id="someone else")
    moved = await queue.get()
    assert (moved.exchange, moved.routing_key, moved.headers) == ("old", "key", {"x-delay": 60_000})


@story(nodes=1)
async def test_any_timestamp_can_be_hashed(cluster):
    client = await cluster.client()
    arguments = {"hash-property": "timestamp"}
    shards = await client.declare_exchange("shards", type="x-consistent-hash", arguments=arguments)
    await (await client.declare_queue("q")).bind(shards, routing_key="1")
    await shards.publish(b"", timestamp=2**63, mandatory=True)


@story(nodes=1)
async def test_topic_permissions_hold_on_a_delayed_topic_exchange(cluster):
    client, arguments = await cluster.client(), {"x-delayed-type": "topic"}
    later = await client.declare_exchange("later", type="x-delayed-message", arguments=arguments)
    await client.call("topic_permission.set", user=USER, exchange="later", write="^ok", read="")
    with pytest.raises(PublishRefused):
        await later.publish(b"", routing_key="secret")
