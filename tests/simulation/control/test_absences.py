"""When a node takes a peer for gone, and when only for silent."""

import asyncio

import pytest

from broker.peers.absences import GONE_AFTER_S
from tests.simulator.cluster import story


def is_gone(cluster, name, *, seen_from="a"):
    return cluster[seen_from].node.links.is_gone(cluster[name].node.id)


@story()
async def test_a_peer_whose_port_refuses_is_gone_until_it_returns(cluster):
    links, node = cluster["a"].node.links, cluster["c"].node
    boot = node.metadata.identity.boot
    cluster.kill("c")
    await cluster.until(lambda: is_gone(cluster, "c"), within_s=0.5)
    await cluster.restart("c")
    await cluster.until(lambda: not is_gone(cluster, "c"), within_s=1)
    await cluster.until(lambda: links.has_restarted(node.id, boot), within_s=1)
    assert not links.has_restarted(node.id, boot + 1)


@story()
async def test_a_peer_that_said_goodbye_is_gone_though_its_machine_is_silent(cluster):
    cluster.network.names.pop("c")  # As when a container goes, and no dial gets an answer.
    await cluster.stop("c")
    await cluster.until(lambda: is_gone(cluster, "c"), within_s=0.5)


@pytest.mark.parametrize("fault", ["pause", "power_cut", "isolate"])
@story()
async def test_a_silent_peer_is_gone_only_after_a_minute(cluster, fault):
    started = cluster.loop.now
    getattr(cluster, fault)("c")
    await cluster.until(lambda: is_gone(cluster, "c"), within_s=GONE_AFTER_S + 3)
    assert cluster.loop.now - started >= GONE_AFTER_S


@pytest.mark.parametrize("fault", ["pause", "isolate"])
@story()
async def test_a_node_does_not_hold_its_own_absence_against_its_peers(cluster, fault):
    getattr(cluster, fault)("a")
    await asyncio.sleep(GONE_AFTER_S + 10)
    cluster.resume("a")
    cluster.heal()
    for _ in range(500):
        assert not is_gone(cluster, "b")
        await asyncio.sleep(0.01)
