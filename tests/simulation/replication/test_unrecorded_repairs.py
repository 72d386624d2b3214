"""A repair that is not in the queue's record stops the old replicas too, through the catalog."""

import asyncio
from contextlib import suppress
from functools import partial
from unittest.mock import AsyncMock, patch

import pytest

from broker.client import BrokerError
from broker.metadata.metadata import Metadata
from tests.simulation.steps.removals import bystanders
from tests.simulation.steps.repairs import repair, with_two_pasts
from tests.simulator.cluster import story
from tests.simulator.traffic import Traffic


async def repaired_without_a_record(cluster, ahead_s=0, **arguments):
    """As if a forced recovery of membership had lost the record."""
    heir, *lost = bystanders(cluster)[:3]
    arguments["x-quorum-initial-group-size"] = 1
    orders = await cluster.declare("orders", type="quorum", node=heir, arguments=arguments)
    for name in lost:
        await cluster.call("queue.add_member", name="orders", node=name)
    await cluster.until_shown("orders", synchronised=[heir, *lost])
    await asyncio.sleep(1)
    cluster.jump_clock(heir, ahead_s)
    cluster.kill(lost)
    asked = cluster.others([heir, *lost])[0]
    await cluster.until_shown("orders", leader=None, via=asked)
    with patch.object(Metadata, "swap_record", AsyncMock(return_value=True)):
        await repair(cluster, via=asked)
    await orders.confirm(10, via=asked)
    await asyncio.sleep(10)
    metadata = cluster[asked].node.metadata
    assert not metadata.membership.recorded_incarnation(cluster.queue_id("orders"))
    return heir, lost, arguments


@pytest.mark.parametrize("way", ["if_empty", "redeclare"])
@story(nodes=5)
async def test_replicas_that_were_given_up_cannot_have_the_queue_deleted(cluster, way):
    expiry = {"x-expires": 40_000} if way == "redeclare" else {}
    with with_two_pasts(cluster):
        heir, lost, arguments = await repaired_without_a_record(cluster, **expiry)
        await cluster.stop(heir)
        await cluster.start(lost)
        await asyncio.sleep(60)
        call = partial(cluster.call, via=lost[0], name="orders")
        with suppress(BrokerError):
            if way == "if_empty":
                await call("queue.delete", if_empty=True)
            else:
                await call("queue.declare", type="quorum", arguments=arguments)
        await cluster.restart(heir)
        await asyncio.sleep(10)
        assert (await cluster.show("orders", via=heir))["messages"] == 10


@story(nodes=5)
async def test_replicas_that_were_given_up_confirm_nothing(cluster):
    with with_two_pasts(cluster):
        heir, lost, _ = await repaired_without_a_record(cluster)
        await cluster.stop(heir)
        await cluster.start(lost)
        await asyncio.sleep(15)
        with pytest.raises(BrokerError):
            await (await cluster.client(lost[0], timeout=30)).queue("orders").publish(b"later")
        await cluster.restart(heir)
        await asyncio.sleep(10)
        assert (await cluster.show("orders", via=heir))["messages"] == 10


@story(nodes=5)
async def test_a_second_repair_outranks_one_that_only_the_catalog_knows(cluster):
    with with_two_pasts(cluster):
        heir, (second, _), _ = await repaired_without_a_record(cluster, ahead_s=600)
        await cluster.stop(heir)
        await cluster.start(second)
        await asyncio.sleep(15)
        await repair(cluster, via=second)
        await Traffic(cluster, "orders").confirm(3, via=second)
        await cluster.restart(heir)
        await asyncio.sleep(20)
        assert (await cluster.show("orders", via=second))["messages"] == 3
