"""A node that is removed takes nothing with it, whatever happens while it goes."""

import asyncio
import errno
from contextlib import suppress
from unittest.mock import patch

import pytest

from broker.catalog import commands
from broker.client import BrokerError, PreconditionFailed, Unavailable
from broker.peers import wire
from tests.simulation.steps.disks import IN_SEGMENTS, newest_segment
from tests.simulation.steps.links import slow_down
from tests.simulator.cluster import story


def leader_of_membership(cluster):
    return next(
        name for name in cluster.names if cluster[name].node.directory.leads(wire.MEMBERSHIP)
    )


def is_leaving(cluster, name, *, seen_from):
    records = cluster[seen_from].node.metadata.membership.nodes.values()
    return any(it.name == name and it.leaving for it in records)


async def ask_to_remove(cluster, name, *, via):
    with suppress(BrokerError):
        await cluster.call("node.remove", via=via, name=name)


@story(seeds=3)
async def test_a_node_that_casts_the_vote_for_its_own_removal_stays_while_it_is_needed(cluster):
    leader = leader_of_membership(cluster)
    dying, leaving = cluster.others(leader)
    orders = await cluster.declare("orders", type="quorum", node=leader)
    cluster.isolate(leaving)
    await asyncio.sleep(3)
    cluster[dying].disk.stall()
    cluster[leaving].disk.stall()
    cluster.background(ask_to_remove(cluster, leaving, via=leader))
    await asyncio.sleep(0.1)
    cluster.heal()
    await cluster.ready(leaving)
    cluster.kill(dying)
    await asyncio.sleep(0.1)
    cluster[leaving].disk.resume()
    await asyncio.sleep(5)
    await orders.confirm(1, via=leader)
    cluster[dying].disk.resume()
    await cluster.start(dying)
    await cluster.until(lambda: cluster[leaving].exit_reason)
    assert len(await orders.drain(via=dying)) == 1


@story(nodes=4, seeds=3)
async def test_a_removal_is_finished_though_every_node_dies_half_way(cluster):
    orders = await cluster.declare("orders", type="quorum", node="d")
    await orders.confirm(100)
    cluster.background(ask_to_remove(cluster, "d", via="a"))
    await cluster.until(lambda: is_leaving(cluster, "d", seen_from="b"))
    cluster.cut(["client"], "a")  # So that it cannot ask again.
    cluster.power_cut("abcd")
    await cluster.start("abcd")
    await cluster.until(lambda: cluster["d"].exit_reason)
    await cluster.until_shown("orders", via="b", synchronised=list("abc"))
    assert len(await orders.drain(via="b")) == 100


@pytest.mark.parametrize("durable", [True, False])
@story(seeds=2)
async def test_a_queue_that_stops_being_mirrored_still_leaves_with_its_messages(cluster, durable):
    definition = {"ha-mode": "exactly", "ha-params": 1}
    await cluster.call("policy.set", name="ha", pattern="^orders$", definition=definition)
    orders = await cluster.declare("orders", type="classic", node="c", durable=durable)
    await orders.confirm(200, size=1000)
    for name in "ab":
        cluster.network.slow("c", name, bytes_per_s=100_000)
    cluster.background(ask_to_remove(cluster, "c", via="a"))
    await cluster.until(lambda: is_leaving(cluster, "c", seen_from="a"))
    await cluster.call("policy.delete", via="a", name="ha")
    await cluster.until(lambda: cluster["c"].exit_reason)
    await cluster.until_shown("orders", lambda it: len(it["members"]) == 1, state="running")
    assert len(await orders.drain(via="a")) == 200


@story(seeds=2)
async def test_a_node_is_not_removed_while_it_still_votes_in_a_queue_that_dropped_it(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await cluster.call("queue.remove_member", name="orders", node="b")
    await orders.confirm(10)
    # The catalog drops c, but the queue loses its majority before its roster can follow.
    cluster.kill("c")
    dropped = commands.UpdateQueue(cluster.queue_id("orders"), [cluster["a"].node.id], 1)
    await cluster["a"].host.spawn(cluster["a"].node.metadata.change_catalog(dropped))
    with pytest.raises(PreconditionFailed, match=r"'orders'.*--force"):
        await cluster.call("node.remove", via="a", name="c")
    await cluster.restart("c")
    await cluster.call("node.remove", via="a", name="c")
    assert len(await orders.drain(via="a")) == 10


@story(seeds=2)
async def test_a_node_is_not_removed_while_a_leader_that_reaches_it_needs_its_vote(cluster):
    await cluster.restart("c")  # So that it leads nothing which b must reach.
    orders = await cluster.declare("orders", type="quorum", node="a")
    await cluster.call("queue.remove_member", name="orders", node="b")
    await orders.confirm(200, size=1000)
    cluster.cut("b", "c")
    cluster.network.slow("a", "b", bytes_per_s=100_000)
    await asyncio.sleep(3)
    await cluster.call("node.remove", via="b", name="c")
    cluster.heal()
    await cluster.until(lambda: cluster["c"].exit_reason)
    assert len(await orders.drain(via="a")) == 200


@story()
async def test_a_reset_that_failed_does_not_make_a_later_removal_erase_the_node(cluster):
    async def fail(*_, **__):
        raise Unavailable("membership has no leader")

    identity = cluster["c"].node.id
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(cluster["a"].node.metadata.membership_state, "change", fail)
        await cluster.call("node.reset", name="c", via="a")
    await cluster.call("node.remove", name="c", via="a")
    await cluster.until(lambda: "c" not in cluster.running)
    assert identity.encode() in cluster["c"].disk.read("node", 0, cluster["c"].disk.size("node"))


@pytest.mark.parametrize("pinned", [False, True])
@story()
async def test_a_removal_that_is_still_moving_a_classic_queue_says_so(cluster, pinned):
    if pinned:
        definition = {"ha-mode": "nodes", "ha-params": ["c"]}
        await cluster.call("policy.set", name="ha", pattern="^orders$", definition=definition)
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(300, size=10_000)
    for name in "ab":
        cluster.network.slow("c", name, bytes_per_s=100_000)
    assert (await cluster.call("node.remove", via="a", name="c"))["leaving"]
    cluster.heal()
    await cluster.until(lambda: cluster["c"].exit_reason)
    assert len(await orders.drain(via="a")) == 300


@story()
async def test_a_node_is_not_removed_before_it_has_founded_a_queue_that_needs_it(cluster):
    cluster["c"].disk.fail_next("exists", errno.ENOMEM, path=r"replicas/\d")
    arguments = {"x-quorum-initial-group-size": 2}
    declaring = cluster.background(
        cluster.declare("orders", via="a", type="quorum", node="c", arguments=arguments)
    )
    await cluster.until(lambda: cluster.logged("fenced", on="c"))
    await ask_to_remove(cluster, "c", via="a")
    await cluster.until(lambda: cluster["c"].exit_reason)
    await (await declaring).confirm(1, via="a")


@story(nodes=5, seeds=2)
async def test_a_node_that_is_behind_does_not_remove_the_home_of_a_queue_that_it_missed(cluster):
    await cluster.call("node.set_type", via="a", name="e", type="ram")
    await cluster.until(lambda: wire.CATALOG not in cluster["e"].replicas)
    cluster.isolate("e")
    await cluster.until(lambda: not cluster["a"].node.links.reachable(cluster["e"].node.id))
    orders = await cluster.declare("orders", via="a", node="d")
    await orders.confirm(5, via="a")
    await cluster.stop("d")
    metadata = cluster["e"].node.metadata
    with patch.object(metadata.catalog_state, "_pull", lambda _: asyncio.sleep(60)):
        cluster.heal()
        await cluster.until(lambda: len(metadata.reports.of_peers) == 3)
        with pytest.raises(Unavailable, match="cannot tell what node 'd' holds"):
            await cluster.call("node.remove", via="e", name="d")
    await cluster.restart("d")
    assert len(await orders.drain(via="a")) == 5


@story(seeds=2)
async def test_an_exclusive_queue_does_not_keep_its_node_from_leaving(cluster):
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(10, via="a")
    await (await cluster.client("c")).declare_queue("replies", exclusive=True)
    assert await cluster.call("node.remove", via="a", name="c") == {"warnings": []}

    async def only_orders_is_left():
        return [it["name"] for it in await cluster.call("queue.list", via="a")] == ["orders"]

    await cluster.until(only_orders_is_left)
    assert len(await orders.drain(via="a")) == 10


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@IN_SEGMENTS
@story()
async def test_damage_that_a_move_finds_costs_only_the_damaged_messages(cluster, kind):
    arguments = {"x-quorum-initial-group-size": 1} if kind == "quorum" else {}
    orders = await cluster.declare("orders", type=kind, node="c", arguments=arguments)
    for _ in range(10):
        await orders.confirm(10, size=10_000)
    await asyncio.sleep(5)
    await cluster.restart("c")
    await cluster.settled("orders")
    disk, segment = cluster["c"].disk, newest_segment(cluster, "c", "orders")
    disk.flip_bit(segment, disk.size(segment) // 3)
    answer = await cluster.call("node.reset", via="a", name="c")
    assert answer.get("leaving") and "'orders'" in answer["warnings"][-1]
    repaired = await cluster.call("queue.repair", via="a", name="orders", accept_loss=True)
    assert repaired["messages_lost"] <= 10
    await cluster.until(lambda: cluster.logged("erasing all data", on="c"))
    await cluster.until_shown("orders", via="a", messages=100 - repaired["messages_lost"])


@story(nodes=5, seeds=2)
async def test_a_dead_voter_whose_heartbeats_still_arrive_is_no_part_of_a_majority(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    for name in "de":
        await cluster.call("queue.remove_member", name="orders", node=name)
    await orders.confirm(5)
    members = (await cluster.settled("orders"))["members"]
    b, c = (it for it in members if it != "a")
    via = cluster.others(members)[0]
    await slow_down(cluster, c, "a", delay_s=6)
    cluster.pause(c)  # It hangs for good.
    cluster.kill(b)
    await asyncio.sleep(2)
    removed = await cluster.call("node.remove", via=via, name=b)
    assert "still needed" in removed["warnings"][0]
    await asyncio.sleep(10)
    assert len(cluster[via].node.metadata.membership.nodes) == 5
