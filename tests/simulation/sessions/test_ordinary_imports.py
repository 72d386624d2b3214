"""Files that RabbitMQ takes, and what a dry run says of them."""

import asyncio
import json

import pytest

from broker.client import PreconditionFailed
from tests.simulator.cluster import story

QUORUM = {"x-queue-type": "quorum"}


async def imported(cluster, *, dry_run=False, **sections):
    rows = {name: [{"vhost": "/"} | row for row in given] for name, given in sections.items()}
    document = json.dumps({"rabbit_version": "4.3.0", **rows}).encode()
    return await cluster.call("definitions.import", document=document, dry_run=dry_run)


@story(nodes=1)
async def test_whole_numbers_plugins_exchanges_and_event_bindings(cluster):
    def binding(source, key):
        return {
            "source": source,
            "destination": "q",
            "destination_type": "queue",
            "routing_key": key,
        }

    result = await imported(
        cluster,
        policies=[
            {
                "name": "p",
                "pattern": r"^(?!amq\.).*",
                "priority": 1.0,
                "definition": {"max-length": 9.0},
            }
        ],
        queues=[{"name": "q", "arguments": {"x-message-ttl": 60000.0, "own": 1.0}}],
        exchanges=[
            {
                "name": "later",
                "type": "x-delayed-message",
                "arguments": {"x-delayed-type": "direct"},
            },
            {"name": "shards", "type": "x-consistent-hash"},
        ],
        bindings=[
            binding("amq.rabbitmq.event", "#"),
            binding("amq.rabbitmq.log", "#"),
            binding("later", "key"),
            binding("shards", "10"),
        ],
    )
    assert [text.split("'")[1] for text in result["warnings"]] == [
        "amq.rabbitmq.event",
        "amq.rabbitmq.log",
    ]
    assert result["imported"]["bindings"] == 2
    shown = await cluster.show("q")
    assert json.dumps(
        [shown["arguments"], shown["effective_policy_definition"]], sort_keys=True
    ) == ('[{"own": 1.0, "x-message-ttl": 60000}, {"max-length": 9}]')
    with pytest.raises(PreconditionFailed, match="weight"):
        await imported(cluster, bindings=[binding("shards", "x"), binding("shards", "1")])


@story(nodes=1)
async def test_a_vhost_s_file_names_the_option_that_it_needs(cluster):
    with pytest.raises(PreconditionFailed, match="--vhost-only"):
        await cluster.call("definitions.import", document=b'{"queues": [{"name": "q"}]}')


@story(nodes=1)
@pytest.mark.parametrize("by_policy", [False, True])
async def test_a_delayed_retry_becomes_a_back_off(cluster, by_policy):
    keys = {"delayed-retry-type": "all", "delayed-retry-min": 2000, "delayed-retry-max": 5000}
    arguments = QUORUM if by_policy else QUORUM | {f"x-{key}": it for key, it in keys.items()}
    policies = [{"name": "p", "pattern": "", "definition": keys}] * by_policy
    result = await imported(
        cluster, policies=policies, queues=[{"name": "q", "arguments": arguments}]
    )
    queue, waits = (await cluster.client()).queue("q"), []
    await queue.publish(b"")
    async with queue.consume() as messages:
        message = await anext(messages)
        for _ in range(4):
            await message.nack()
            began, message = cluster.loop.now, await anext(messages)
            waits.append(round(cluster.loop.now - began))
    assert (waits, result["warnings"]) == ([2, 4, 5, 5], [])


@story(nodes=1)
async def test_a_dry_run_says_what_would_change_and_changes_nothing(cluster):
    await cluster.call("queue.declare", name="old")
    await cluster.call("policy.set", name="p", pattern="^x", definition={"max-length": 1})
    before = await cluster.call("definitions.export")
    result = await imported(
        cluster,
        dry_run=True,
        policies=[{"name": "p", "pattern": "^new", "definition": {"message-ttl": 1}}],
        queues=[{"name": "old"}, {"name": "new", "arguments": QUORUM}],
    )
    await asyncio.sleep(1)
    assert await cluster.call("definitions.export") == before
    assert (result["new"]["queues"], result["replaced"]) == (1, ["policy 'p' in vhost '/'"])
    of_new_alone = [row["text"] for row in result["differences"] if row["count"] == 1]
    assert "the TTL of a moved message starts again" in of_new_alone
    assert any("20 times" in text for text in of_new_alone)
