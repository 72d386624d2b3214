"""A restarted classic queue goes on doubting resent transient messages, whoever leads it."""

import asyncio
from contextlib import suppress

import pytest

from broker.client import PublishUnknown
from tests.simulation.steps.messages import lose_a_confirm_and_the_power
from tests.simulator.cluster import story


async def convert(cluster):
    await cluster.call("queue.convert", via="b", name="orders", type="quorum")
    await cluster.settled("orders", via="b", converting=False)
    await asyncio.sleep(5)  # Long enough to fall asleep.


async def move(cluster):
    definition = {"ha-mode": "nodes", "ha-params": ["b"], "ha-sync-mode": "automatic"}
    await cluster.call("policy.set", via="b", name="ha", pattern="orders", definition=definition)
    await cluster.settled("orders", via="b", members=["b"])


@pytest.mark.parametrize("change", [convert, move])
@story(dormant_after_s=1.0)
async def test_a_message_that_was_delivered_is_not_taken_again(cluster, change):
    await cluster.declare("orders", node="a")
    sent = (await cluster.client("a")).queue("orders")
    async with (await cluster.client("b")).queue("orders").consume() as messages:
        publishing = await lose_a_confirm_and_the_power(cluster, sent, messages)
        await cluster.restart("a")
    await change(cluster)
    cluster.heal()
    with suppress(PublishUnknown):
        await publishing
    assert await sent.get() is None
