"""Who did what, who is busy, and what a queue has dropped."""

import asyncio
import json

import pytest
from pamqp.commands import Basic, Exchange, Queue

from broker.admin import registry
from broker.client import AccessRefused, NotFound, Unavailable
from tests.simulation.steps.accounts import add_user, log_in
from tests.simulator.cluster import USER, story


def audited(cluster):
    return [line.partition("audit: ")[2] for line in cluster.logged("audit: ")]


def acts(cluster):
    return [" ".join(line.split()[:2]) for line in audited(cluster)]


@story(nodes=1)
async def test_changes_over_amqp_are_logged_and_routine_is_not(cluster):
    amqp = await cluster.amqp("a")
    for _ in range(3):
        await amqp.call(Queue.Declare(queue="q", durable=True))
        await amqp.call(Exchange.Declare(exchange="x"))
        await amqp.call(Queue.Bind(queue="q", exchange="x"))
        own = (await amqp.call(Queue.Declare(exclusive=True))).queue
        await amqp.call(Queue.Bind(queue=own, exchange="x"))
        await amqp.call(Queue.Delete(queue=own))
        await amqp.publish(b"", routing_key="q")
    for read in "queue.list", "status", "user.list", "connection.list", "vhost.list_limits":
        await cluster.call(read)
    await cluster.call("queue.peek", name="q")
    await amqp.call(Queue.Purge(queue="q"))
    await amqp.call(Queue.Delete(queue="q"))
    operations = "queue.declare", "exchange.declare", "binding.add", "queue.purge", "queue.delete"
    assert acts(cluster) == [f"{each} done" for each in operations]
    purge, port = audited(cluster)[3], amqp.name.removeprefix("amqp")
    assert f'by="{USER}"' in purge
    assert purge.endswith(f':{port}" over="AMQP 0-9-1" in="/" name="q" result=3')


@story(nodes=1)
async def test_a_line_has_no_secret_and_no_bulk_and_a_name_cannot_forge_one(cluster):
    await add_user(cluster)
    await cluster.call("user.set_password", name="ann", password="hunter2")
    document = json.dumps({"users": [{"name": "bob", "password": "hunter2"}]}).encode()
    await cluster.call("definitions.import", document=document, dry_run=True)
    await cluster.call("definitions.import", document=document)
    assert audited(cluster)[-1].endswith('document=... imported={"users":1}')
    async with await log_in() as ann:
        with pytest.raises(AccessRefused):
            await ann.call("user.delete", name='x" by="guest\n\x9b' + "x" * 10_000)
    refusal = audited(cluster)[-1]
    assert refusal.startswith('user.delete refused by="ann"') and len(refusal) < 400
    assert r'name="x\" by=\"guest\n\u009bxx' in refusal
    with pytest.raises(NotFound):
        await cluster.call("user.delete", name="nobody")
    assert len(audited(cluster)) == 5 and not cluster.logged("hunter2")


@story(nodes=1)
async def test_a_new_operation_is_logged_without_asking_and_keeps_its_secrets(cluster):
    try:

        @registry.operation("shovel.add")
        async def add_shovel(admin, session, *, name: str, uri: str):
            raise Unavailable("no answer")

        with pytest.raises(Unavailable):
            await cluster.call("shovel.add", name="s", uri="amqp://ann:hunter2@there")
    finally:
        del registry._OPERATIONS["shovel.add"]
    (line,) = audited(cluster)
    assert line.startswith("shovel.add unknown") and line.endswith('name="s" uri=...')


@story(nodes=1)
async def test_a_long_job_gets_a_line_a_minute(cluster):
    await cluster.declare("q")
    client = await cluster.client()
    for _ in range(10):
        await client.call("queue.redrive", name="q")
        await asyncio.sleep(10)
    assert acts(cluster) == ["queue.declare done", *["queue.redrive done"] * 2]


async def amqp_connection(cluster):
    listed = await cluster.call("connection.list", via="a")
    return next(each for each in listed if each["protocol"] != "native")


@story()
async def test_a_connection_s_rate_follows_its_traffic(cluster):
    await cluster.declare("q")
    amqp = await cluster.amqp("b")
    await amqp.call(Basic.Consume(queue="q"))
    for _ in range(50):
        await amqp.publish(b"", routing_key="q")
        amqp.ack(await amqp.receive())
        await asyncio.sleep(0.1)
    stats = (await amqp_connection(cluster))["message_stats"]
    for name in "publish", "confirm", "deliver_get", "ack":
        assert stats[name] == 50 and 6 < stats[f"{name}_details"]["rate"] < 11
    await asyncio.sleep(5)
    stats = (await amqp_connection(cluster))["message_stats"]
    assert (stats["publish"], stats["publish_details"]["rate"]) == (50, 0)


@story()
async def test_closing_a_connection_says_why_it_could_not(cluster):
    await add_user(cluster)
    await cluster.call("user.set_tags", name="ann", tags=["monitoring"])
    await cluster.amqp("b")
    name = (await amqp_connection(cluster))["name"]
    async with await log_in() as ann:
        with pytest.raises(AccessRefused, match="needs the administrator tag"):
            await ann.call("connection.close", name=name)
    for unknown in "nowhere:1 -> b", "nowhere:1 -> z", "b":
        with pytest.raises(NotFound, match="no connection"):
            await cluster.call("connection.close", name=unknown)
    cluster.pause("b")
    with pytest.raises(Unavailable, match="its node 'b' does not answer"):
        await cluster.call("connection.close", name=name, via="a")
    cluster.resume("b")


@story(nodes=1, dormant_after_s=5)
async def test_drops_are_counted_by_cause_and_outlast_a_sleep(cluster):
    async def drops(name):
        stats = (await cluster.show(name))["message_stats"]
        return {
            key: n for key, n in stats.items() if key.startswith("drop") and type(n) is int and n
        }

    dying = {"x-max-length": 1, "x-dead-letter-exchange": ""}
    cases = {
        "full": ({"x-max-length": 1}, {"drop_maxlen": 2}),
        "stale": ({"x-message-ttl": 100}, {"drop_expired": 3}),
        "poisoned": ({"x-delivery-limit": 0}, {"drop_delivery_limit": 1}),
        "unrouted": (dying | {"x-dead-letter-routing-key": "none"}, {"drop_dead_letter": 2}),
        "routed": (dying | {"x-dead-letter-routing-key": "dead"}, {}),
    }
    await cluster.declare("dead")
    amqp = await cluster.amqp("a")
    for name, (arguments, _) in cases.items():
        await cluster.declare(name, arguments=arguments)
        for _ in range(3):
            await amqp.publish(b"", routing_key=name)
    amqp.nack(await amqp.call(Basic.Get(queue="poisoned")), requeue=True)
    await amqp.close()
    for name, (_, expected) in cases.items():
        await cluster.until_shown(name, dormant=True, within_s=600)
        assert await drops(name) == expected
        await cluster.call("queue.purge", name=name)
        assert await drops(name) == expected
