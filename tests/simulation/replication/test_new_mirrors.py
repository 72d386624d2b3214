"""A mirror may be promoted as soon as the record names it, so it must hold every commit by then."""

import asyncio

from broker.control.mirroring import MirrorKeeper
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


@story(seeds=2)
async def test_a_slow_mirror_holds_every_commit_from_its_proposal_on(cluster, monkeypatch):
    await mirror(cluster, "nodes", ["a"])
    orders = await cluster.declare("orders", node="a")
    master, swap, lags = cluster.replica("a", "orders"), MirrorKeeper._swap, []

    def note_lag():
        lags.append(master.commit_index - cluster.replica("c", "orders").log.durable_index)

    async def swap_slowly(keeper, record, **options):
        if record.mirrors and not lags:
            for _ in range(30):
                note_lag()
                await asyncio.sleep(0.01)
        return await swap(keeper, record, **options)

    monkeypatch.setattr(MirrorKeeper, "_swap", swap_slowly)
    cluster.network.slow("a", "c", delay_s=0.05)
    async with orders.publishing(via="a", batch=1, every_s=0.01):
        await mirror(cluster, "nodes", ["a", "c"], via="a")
        await cluster.until_shown("orders", via="a", slave_nodes=["c"], within_s=5)
    assert lags
    assert max(lags) <= 0
    await orders.drain()
