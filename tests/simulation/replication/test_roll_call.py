"""A leader changes its voters only on fresh word from those that it would then depend on."""

import asyncio

import pytest

from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulator.cluster import story


@IN_SEGMENTS
@pytest.mark.parametrize("cure", ["restart", "repair"])
@story(seeds=2)
async def test_a_failed_write_just_after_a_lost_disk_needs_no_loss_accepted(cluster, cure):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    await asyncio.sleep(3)
    cluster.power_cut("c")  # Its links stay open until their silence is noticed.
    cluster.wipe("c")
    cluster["b"].disk.fail_next("write", path=cluster.directory("orders"))
    await orders.publish(1, via="a")
    await cluster.start("c")
    if cure == "restart":
        await cluster.restart("b")
    else:
        await cluster.call("queue.repair", via="a", name="orders")
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert len(await orders.drain()) >= 10
