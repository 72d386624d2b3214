"""Which transient messages a restart drops, where mirrors or a conversion could keep them."""

import pytest

from tests.simulation.steps.conversion import convert, whole_again
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story


@pytest.mark.parametrize("new", [None, "quorum"])
@story(seeds=2)
async def test_a_master_that_restarts_alone_keeps_them(cluster, new):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(1)
    await mirror(cluster, "all", sync_mode="manual")  # So that no mirror can take over.
    await cluster.until_shown("orders", members=list("abc"), synchronised=["a"])
    await orders.confirm(10, persistent=False)
    await cluster.stop("a")
    if new:
        await convert(cluster, new)
    await cluster.start("a")
    await cluster.until_shown("orders", state="running", converting=False, leader="a")
    assert len(await orders.drain()) == 11


@story(seeds=3)
async def test_a_master_that_is_back_before_it_is_missed_keeps_them(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10, persistent=False)
    cluster.power_cut("a")
    await cluster.start("a")
    await whole_again(cluster, "mirrored")
    assert await cluster.leader_of("orders") == "a"
    assert len(await orders.drain()) == 10


@story(seeds=2)
async def test_a_mirrored_queue_that_comes_back_as_a_quorum_queue_keeps_them(cluster):
    orders = await cluster.declare("orders", type="mirrored", node="a")
    await orders.confirm(10, persistent=False)
    cluster["a"].disk.stall()
    cluster.background(convert(cluster, "quorum", via="b"))
    catalog = cluster["b"].node.metadata.catalog
    await cluster.until(lambda: catalog.find_queue("/", "orders").conversion)
    cluster.power_cut("abc")
    cluster["a"].disk.resume()
    await cluster.start("abc")
    await whole_again(cluster, "quorum")
    assert len(await orders.drain()) == 10
