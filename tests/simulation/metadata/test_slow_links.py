"""The catalog's lease lasts no longer on a link that delays every heartbeat."""

import asyncio

import pytest

from broker.client import PublishRefused
from tests.simulation.metadata.test_stale_routes import check_that_a_confirm_is_true, prepare
from tests.simulator.cluster import story


async def slow_down_towards(cluster, name, tenths):
    """By degrees, so that no link falls silent."""
    for step in range(1, tenths + 1):
        for other in cluster.others(name):
            cluster.network.slow(other, name, delay_s=step / 10)
        await asyncio.sleep(0.3)
    await asyncio.sleep(3)


@pytest.mark.parametrize("tenths", [5, 10, 16, 20])
@story(seeds=2)
async def test_heartbeats_that_are_still_on_their_way_keep_up_no_lease(cluster, tenths):
    _, late, inbox, news = await prepare(cluster)
    await slow_down_towards(cluster, late, tenths)
    cluster.cut(late, cluster.others(late), one_way=True)
    await asyncio.sleep(1.3)
    await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(seeds=2)
async def test_a_node_routes_while_its_round_trips_are_shorter_than_a_silence(cluster):
    _, late, _, _ = await prepare(cluster)
    await slow_down_towards(cluster, late, 9)
    for _ in range(100):
        assert cluster[late].node.metadata.lease.doubt() is None
        await asyncio.sleep(0.03)


@story(seeds=2, publish_timeout_s=2.0)
async def test_a_node_behind_slower_links_says_so_and_routes_again_when_they_mend(cluster):
    _, late, _, news = await prepare(cluster)
    await slow_down_towards(cluster, late, 20)
    with pytest.raises(PublishRefused, match="take too long to answer"):
        await news.publish(b"refused")
    cluster.heal()
    await cluster.ready()
    await news.publish(b"confirmed")


@story(seeds=6)
async def test_a_lease_that_has_run_out_does_not_return_as_the_slow_links_close(cluster):
    _, late, inbox, news = await prepare(cluster)
    await slow_down_towards(cluster, late, 10)
    cluster.cut(late, cluster.others(late), one_way=True)
    await asyncio.sleep(1.3)
    binding = asyncio.ensure_future(inbox.bind("news"))
    await asyncio.sleep(0.6)
    cluster.isolate(late)
    await binding
    for other in cluster.others(late):
        cluster.network.break_links(late, other)
    # A busy moment, so that one turn of the loop brings the links' ends and then the publish.
    await asyncio.sleep(0)
    cluster.pause(late)
    publishing = cluster.background(news.publish(b"headline"))
    await asyncio.sleep(0.05)
    cluster.resume(late)
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=2)
async def test_a_node_that_fills_its_links_stays_ready_and_refuses_nothing(cluster):
    orders = await (await cluster.client("a")).declare_queue("orders", type="quorum", node="a")
    for other in "bc":
        cluster.network.slow("a", other, bytes_per_s=2e6)
    bodies = [cluster.random.randbytes(100_000) for _ in range(80)]
    publishing = asyncio.gather(*map(orders.publish, bodies))
    lease, doubts = cluster["a"].node.metadata.lease, set()
    while not publishing.done():
        assert lease.unready_reason() is None
        doubts.add(lease.doubt())
        await asyncio.sleep(0.05)
    await publishing
    assert any(doubts), "the links were never full"
    await orders.publish(b"afterwards")
