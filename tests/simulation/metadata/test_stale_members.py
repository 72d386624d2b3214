"""Nodes that have not heard of a removal do not route by old bindings."""

import asyncio

import pytest

from broker.peers import wire
from tests.simulation.metadata.test_stale_pairs import check_that_a_confirm_is_true
from tests.simulation.metadata.test_stale_peers import with_one_disc_node
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story


async def begin_to_remove_c(cluster):
    """Returns once a has logged the removal's last step, which it has yet to commit."""
    while not cluster["a"].node.directory.leads(wire.MEMBERSHIP):
        await cluster.restart("bc")
        await asyncio.sleep(2)
    replica = cluster["a"].replicas[wire.MEMBERSHIP]
    cluster.network.slow("b", "a", delay_s=0.05)
    cluster.background(cluster.call("node.remove", via="a", name="c"))
    await until_at_once(lambda: len(replica.roster.members) == 2)
    before = replica.last_command_index
    await until_at_once(lambda: replica.last_command_index > before)


@story()
async def test_a_binding_waits_for_a_node_that_was_cut_off_as_it_was_removed(cluster):
    inbox, news = await with_one_disc_node(cluster)
    await begin_to_remove_c(cluster)
    cluster.isolate("c")
    await until_at_once(lambda: cluster["a"].node.metadata.membership.removed)
    await inbox.bind("news")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(news.publish(b"headline"), 3)


@story()
async def test_a_node_that_may_have_been_removed_makes_no_majority(cluster):
    inbox, _ = await with_one_disc_node(cluster)
    await begin_to_remove_c(cluster)
    await asyncio.sleep(0.025)
    cluster.cut("a", "bc", one_way=True)
    await asyncio.sleep(3)
    await inbox.bind("news")
    news = (await cluster.client("b")).exchange("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)
