"""The preview of a TTL counts every message that the TTL then removes."""

import asyncio

import pytest

from tests.simulation.control.test_dormancy import asleep
from tests.simulation.sessions.test_http_requests import performing, request
from tests.simulator.cluster import story

POLICY = {"pattern": "orders", "definition": {"message-ttl": 25_000}}


async def behind_one_that_was_delayed(queue):
    await queue.publish(b"young", headers={"x-delay": 30_000})
    await queue.publish(b"old")


async def backing_off(queue):
    await queue.publish(b"old")
    await (await queue.get()).nack(delay=600_000)


async def only_delayed(queue):
    await queue.publish(b"young", headers={"x-delay": 30_000})
    await queue.publish(b"unborn", headers={"x-delay": 600_000})


async def after_an_old_one_has_gone(queue):
    await queue.publish(b"gone")
    await asyncio.sleep(30)
    await queue.publish(b"young", headers={"x-delay": 30_000})
    await (await queue.get()).ack()


@pytest.mark.parametrize("is_dormant", [False, True])
@pytest.mark.parametrize(
    ("fill", "at_risk", "expiring"),
    [
        (behind_one_that_was_delayed, 2, 1),
        (backing_off, 1, 1),
        (only_delayed, 0, 0),
        (after_an_old_one_has_gone, 0, 0),
    ],
)
@story(nodes=1, started=False)
async def test_it_is_an_upper_bound(cluster, fill, at_risk, expiring, is_dormant):
    await cluster.start("a", dormant_after_s=1.0 if is_dormant else 600.0)
    await cluster.ready()
    await cluster.declare("orders")
    async with await cluster.client() as client:
        await fill(client.queue("orders"))
    queue = (await cluster.client()).queue("orders")
    await asyncio.sleep(33)
    before = await (asleep(cluster) if is_dormant else queue.show())
    preview = await request(cluster, "a", performing("policy.preview", name="p", changes=POLICY))
    await cluster.call("policy.set", name="p", **POLICY)
    await asyncio.sleep(6)
    assert before["messages"] - (await queue.show())["messages"] == expiring
    assert preview["messages_at_risk"] == at_risk
