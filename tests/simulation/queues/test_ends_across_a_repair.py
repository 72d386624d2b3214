"""A replica that a repair has given up can end its queue alone, which binds no successor."""

import asyncio
from unittest.mock import patch

import pytest

from broker.peers import wire
from tests.simulation.steps.repairs import repair
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of


@pytest.mark.parametrize("cut_off_for_s", [0.3, 1.6, 2.4, 3.8])
@story(nodes=5)
async def test_its_last_consumer_takes_no_repaired_queue_along(cluster, cut_off_for_s):
    def leads(name, group):
        return cluster[name].node.directory.leads(group)

    home, asked, *_ = (
        n for n in cluster.names if not leads(n, wire.CATALOG) and not leads(n, wire.MEMBERSHIP)
    )
    orders = await cluster.declare("orders", node=home, auto_delete=True)
    consumer = await (await cluster.client(home)).queue("orders").consume().__aenter__()
    old = cluster.replica(home, "orders")
    cluster.isolate(home)
    await cluster.until_shown("orders", state="down", via=asked, within_s=90)
    with patch.object(cluster.invariants, "_require"):  # The old copy has a past of its own.
        await repair(cluster, via=asked)
        await orders.confirm(10, via=asked)
        cancelling = cluster.background(consumer.__aexit__(None, None, None))
        await cluster.until(lambda: old.machine.has_tombstone)
        await asyncio.sleep(cut_off_for_s)
        # It reaches the catalog's leader first, and hears of the repair only later.
        cluster.heal()
        cluster.cut(home, [n for n in cluster.others(home) if not leads(n, wire.CATALOG)])
        await asyncio.sleep(15)
        cluster.heal()
        await cluster.until(lambda: old.host.closed)
        await cancelling
    cluster.invariants.forgive(group_of(old))
    assert (await cluster.show("orders", via=asked))["messages"] == 10
