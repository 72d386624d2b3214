"""The routing keys that a user may publish and bind with."""

import pytest

from broker.client import AccessRefused, PublishRefused
from tests.simulation.steps.accounts import add_user, log_in
from tests.simulator.cluster import story

ANYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


async def limit(cluster, user="ann", exchange="amq.topic", write="", read=""):
    await cluster.call("topic_permission.set", user=user, exchange=exchange, write=write, read=read)


@story()
async def test_publishing_and_binding_take_a_matching_key_on_every_node(cluster):
    await add_user(cluster, **ANYTHING)
    async with log_in(via="b") as ann:
        queue, topics = await ann.declare_queue("q"), ann.exchange("amq.topic")
        await queue.bind("amq.topic", routing_key="#")
        await topics.publish(b"before", routing_key="secret")
        await limit(cluster, write=r"^news\.", read=r"^sport\.")

        await topics.publish(b"allowed", routing_key="news.eu")
        for key, headers in [
            ("secret", {}),
            ("news.eu", {"CC": ["secret"]}),
            ("news.eu", {"BCC": ["secret"]}),
        ]:
            with pytest.raises(PublishRefused, match="write access to topic 'secret'"):
                await topics.publish(b"refused", routing_key=key, headers=headers)
        assert (await cluster.show("q"))["messages"] == 2

        await queue.bind("amq.topic", routing_key="sport.#")
        for operation in "binding.add", "binding.remove":
            for kind, name in ("queue", "q"), ("exchange", "amq.fanout"):
                way = {"source": "amq.topic", "destination_type": kind, "destination": name}
                with pytest.raises(AccessRefused, match="read access to topic '#'"):
                    await ann.call(operation, routing_key="#", **way)

        await cluster.call("topic_permission.clear", user="ann")
        await topics.publish(b"after", routing_key="secret")


@story(nodes=1)
async def test_a_name_in_a_pattern_stands_for_itself(cluster):
    await add_user(cluster, "a.n", **ANYTHING)
    await limit(cluster, "a.n", write="^{vhost}-{username}$")
    async with log_in("a.n") as client:
        await client.exchange("amq.topic").publish(b"", routing_key="/-a.n")
        with pytest.raises(PublishRefused, match="access to topic"):
            await client.exchange("amq.topic").publish(b"", routing_key="/-ann")


@story(nodes=1)
async def test_they_bind_one_user_on_one_topic_exchange_and_go_with_the_user(cluster):
    await add_user(cluster, **ANYTHING)
    await add_user(cluster, "bob", **ANYTHING)
    for exchange in "later", "amq.direct":
        await limit(cluster, exchange=exchange)
    await cluster.restart("a")
    async with log_in() as ann, log_in("bob") as bob:
        later = await ann.declare_exchange("later", type="topic")
        with pytest.raises(PublishRefused, match="access to topic"):
            await later.publish(b"", routing_key="k")
        await later.publish(b"", routing_key="")
        await bob.exchange("later").publish(b"", routing_key="k")
        for exchange in "amq.direct", "amq.topic":
            await ann.exchange(exchange).publish(b"", routing_key="k")
    await cluster.call("user.delete", name="ann")
    assert await cluster.call("topic_permission.list") == []
