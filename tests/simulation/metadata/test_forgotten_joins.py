"""A node that restarts without a join that it voted for must not vouch that there was none."""

import asyncio
import errno

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulation.metadata.test_missed_joins import (
    bind_once_possible,
    let_lead_membership,
    membership_leader,
)
from tests.simulation.metadata.test_stale_routes import check_that_a_confirm_is_true
from tests.simulation.steps.leases import (
    declare_inbox,
)
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story


async def restart_a_without_its_roster_beside_b(cluster):
    await cluster.stop("a")
    cluster["a"].disk.fail_next("read", path="membership")
    cluster.heal()
    cluster.cut("ab", "cde")
    await cluster.start("a")
    await asyncio.sleep(5)


async def restart_a_without_its_roster_alone(cluster):
    cluster.power_cut("a")
    cluster["a"].disk.mend()
    cluster["a"].disk.fail_next("read", path="membership")
    cluster.isolate("a")
    await cluster.start("a")
    await asyncio.sleep(5)


async def bind_now_or_once_all_are_linked(cluster, inbox):
    try:
        await inbox.bind("news")
    except Unavailable:
        cluster.heal()
        await cluster.until(lambda: all(len(cluster[n].node.links.peers) == 4 for n in "ab"))
        await inbox.bind("news")


async def leave_no_room_for_the_identity(machine, every_s=0.0005):
    while True:
        machine.disk.fail_next("rename", errno.ENOSPC, path="node")
        await asyncio.sleep(every_s)


@story(seeds=2)
async def test_a_node_that_starts_without_its_replica_waits_for_a_leader_and_says_why(cluster):
    await let_lead_membership(cluster, "b")
    await cluster.stop("c")
    cluster["c"].disk.fail_next("read", path="membership")
    cluster.cut("a", "bc")
    await cluster.until(lambda: not cluster["b"].node.directory.lead(wire.MEMBERSHIP))
    await cluster.start("c")
    await asyncio.sleep(5)
    assert wire.MEMBERSHIP not in cluster["c"].replicas
    assert "its replica on node 'c' is fenced" in cluster["c"].node.backend.unready_reason()
    cluster.heal()
    await cluster.ready()


@story(nodes=1, seeds=2)
async def test_a_founder_that_starts_without_its_replica_does_not_take_itself_for_alone(cluster):
    for name in "bc":
        await cluster.join(name, node_type="ram")
    await declare_inbox(cluster, "a")
    news = (await cluster.client("b")).exchange("news")
    await asyncio.sleep(3)
    await cluster.stop("a")
    cluster["a"].disk.fail_next("read", path="membership")
    cluster.isolate("a")
    await cluster.start("a")
    await asyncio.sleep(5)
    assert cluster.logged("fenced this node's replica of membership", on="a")
    if cluster["a"].node.backend.unready_reason():
        cluster.heal()
        await cluster.ready()
    inbox = (await cluster.client("a")).queue("inbox")
    await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(nodes=1)
async def test_a_lone_node_that_starts_without_its_replica_serves(cluster):
    await cluster.stop("a")
    cluster["a"].disk.fail_next("read", path="membership")
    await cluster.start("a")
    await cluster.ready()
    assert wire.MEMBERSHIP not in cluster["a"].replicas
    orders = await cluster.declare("orders")
    await orders.confirm(1)
    cluster.add_machine("b", join=address_of("a"))
    cluster.background(cluster.start("b"))
    await asyncio.sleep(10)  # A join that cannot be committed leaves it alone.
    await orders.confirm(1, via="a")


@pytest.mark.parametrize("ram_nodes", ["bc", ""], ids=["it leads", "its peer leads"])
@story(seeds=2)
async def test_a_node_that_has_lost_its_roster_is_no_witness_that_none_joined(cluster, ram_nodes):
    for name in ram_nodes:
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    inbox = await declare_inbox(cluster, "a")
    await asyncio.sleep(3)
    cluster.cut("b", "acde")
    await asyncio.sleep(3)
    for name in "de":
        await cluster.join(name, node_type="ram")
    news = (await cluster.client("d")).exchange("news")
    await asyncio.sleep(3)
    await restart_a_without_its_roster_beside_b(cluster)
    assert wire.MEMBERSHIP not in cluster["a"].replicas
    while not ram_nodes and not cluster["b"].node.directory.leads(wire.CATALOG):
        cluster.network.break_links("a", "b")
        await asyncio.sleep(3)
    await bind_now_or_once_all_are_linked(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(seeds=2)
async def test_a_node_that_has_lost_its_roster_makes_no_majority_with_a_stale_one(cluster):
    inbox = await declare_inbox(cluster, "c")
    await asyncio.sleep(3)
    cluster.cut("b", "acde")
    await asyncio.sleep(3)
    for name in "de":
        await cluster.join(name)
    await asyncio.sleep(3)
    await restart_a_without_its_roster_beside_b(cluster)
    await inbox.bind("news")
    publishing = cluster.background(publish_through(cluster, "b"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


async def publish_through(cluster, name):
    await (await cluster.client(name)).exchange("news").publish(b"1")


@pytest.mark.parametrize("halves", [("a", "b"), ("ab", "cd")], ids=["two nodes", "four nodes"])
@story(nodes=1, seeds=2)
async def test_a_node_that_restarts_with_a_join_only_in_its_log_is_no_witness(cluster, halves):
    near, far = halves
    for name in near[1:] + far:
        await cluster.join(name, node_type="ram")
    inbox = await declare_inbox(cluster, "a")
    await asyncio.sleep(3)
    while (leader := membership_leader(cluster)) not in far:
        for name in cluster.others(leader):
            cluster.network.break_links(leader, name)
        await asyncio.sleep(3)
    news = (await cluster.client(leader)).exchange("news")
    witness, replica = near[-1], cluster[leader].replicas[wire.MEMBERSHIP]
    cluster.network.slow(leader, witness, delay_s=0.05)
    before = replica.log.last_index
    cluster.add_machine("e", join=address_of(leader), node_type="ram")
    cluster.background(cluster.start("e"))
    await until_at_once(lambda: replica.log.last_index > before)
    cluster.cut(near[:-1], witness + far + "e")
    await until_at_once(lambda: len(replica.roster.voters) > len(near + far))
    cluster.power_cut(witness)
    await cluster.ready(far + "e")
    cluster.heal()
    cluster.cut(near, far + "e")
    await cluster.start(witness)
    await asyncio.sleep(5)
    try:
        await inbox.bind("news")
    except Unavailable:
        cluster.heal()
        await cluster.until(lambda: len(cluster["a"].node.links.peers) == len(near + far))
        await inbox.bind("news")
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(nodes=1, seeds=2)
async def test_a_lone_node_admits_none_until_it_will_remember_that_it_is_not_alone(cluster):
    inbox = await declare_inbox(cluster, "a")
    await asyncio.sleep(3)
    shortage = cluster.background(leave_no_room_for_the_identity(cluster["a"], every_s=0.01))
    for name in "bc":
        cluster.add_machine(name, join=address_of("a"), node_type="ram")
        cluster.background(cluster.start(name))
    await asyncio.sleep(20)
    shortage.cancel()
    if len(cluster["a"].node.metadata.membership.nodes) == 1:
        cluster["a"].disk.mend()
    await cluster.ready()
    await cluster.until(lambda: len(cluster["b"].node.metadata.membership.nodes) == 3)
    news = (await cluster.client("b")).exchange("news")
    await cluster.until(lambda: len(cluster["a"].replicas[wire.MEMBERSHIP].roster.voters) == 3)
    await restart_a_without_its_roster_alone(cluster)
    await bind_once_possible(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@pytest.mark.parametrize("vote", ["never had", "lost"])
@story(nodes=1, seeds=2)
async def test_a_peer_without_a_vote_is_no_witness_that_none_joined(cluster, vote):
    inbox = await declare_inbox(cluster, "a")
    replica = cluster["a"].replicas[wire.MEMBERSHIP]
    if vote == "lost":
        await cluster.join("b", node_type="ram")
        await asyncio.sleep(3)
        hosted = cluster["b"].node.replicas.hosted[wire.MEMBERSHIP]
        cluster.network.slow("a", "b", delay_s=0.05)
        cluster["b"].host.call(hosted.contain, OSError(errno.ENOSPC, "No space left on device"))
        await until_at_once(lambda: len(cluster["a"].replicas[wire.MEMBERSHIP].roster.voters) == 1)
    else:
        cluster.network.slow("b", "a", delay_s=0.05)
        cluster.background(cluster.join("b", node_type="ram"))
        await until_at_once(lambda: len(replica.roster.members) == 2)
        await until_at_once(lambda: wire.MEMBERSHIP in cluster["b"].replicas)
        await until_at_once(lambda: cluster["b"].replicas[wire.MEMBERSHIP].roster.voters)
    cluster.cut("b", "acde")
    await asyncio.sleep(3)
    for name in "cde":
        await cluster.join(name, node_type="ram")
    news = (await cluster.client("d")).exchange("news")
    await asyncio.sleep(3)
    await restart_a_without_its_roster_beside_b(cluster)
    await bind_now_or_once_all_are_linked(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@story(nodes=1, seeds=2)
async def test_a_peer_whose_vote_was_needed_throughout_is_a_witness_that_none_joined(cluster):
    await cluster.join("b", node_type="ram")
    await asyncio.sleep(3)
    while membership_leader(cluster) != "a":
        cluster.network.break_links("a", "b")
        await asyncio.sleep(3)
    await cluster.stop("a")
    cluster["a"].disk.fail_next("read", path="membership")
    await cluster.start("a")
    await asyncio.sleep(5)
    assert not cluster["b"].node.directory.lead(wire.MEMBERSHIP)
    await cluster.call("vhost.add", via="a", name="later")


@story(nodes=1, seeds=2)
async def test_a_change_of_a_lone_node_does_not_make_it_forget_a_join_under_way(cluster):
    inbox = await declare_inbox(cluster, "a")
    await asyncio.sleep(3)
    a, metadata = cluster["a"], cluster["a"].node.metadata
    shortage = cluster.background(leave_no_room_for_the_identity(a))
    await asyncio.sleep(1)
    cluster.add_machine("b", join=address_of("a"), node_type="ram")
    cluster.background(cluster.start("b"))
    await until_at_once(lambda: len(metadata.identity.addresses) == 2)
    await cluster.call("node.set_type", via="a", name="a", type="disc")
    await asyncio.sleep(0.1)
    shortage.cancel()
    a.disk.mend()
    await until_at_once(lambda: len(metadata.membership.nodes) != 1, every_s=0.0001)
    shortage = cluster.background(leave_no_room_for_the_identity(a))
    await cluster.ready()
    await cluster.join("c", via="b", node_type="ram")
    news = (await cluster.client("b")).exchange("news")
    await cluster.until(lambda: len(a.replicas[wire.MEMBERSHIP].roster.voters) == 3)
    shortage.cancel()
    await restart_a_without_its_roster_alone(cluster)
    await bind_once_possible(cluster, inbox)
    await check_that_a_confirm_is_true(cluster, cluster.background(news.publish(b"1")), inbox)


@pytest.mark.parametrize("node_type", ["ram", "disc"])
@story(nodes=1, seeds=2)
async def test_a_lost_node_can_be_removed_after_a_power_cut_just_after_its_join(cluster, node_type):
    await asyncio.sleep(3)  # For a checkpoint with the user who logs in.
    await cluster.join("b", node_type=node_type)
    await cluster.until(lambda: len(cluster["a"].replicas[wire.MEMBERSHIP].roster.voters) == 2)
    await asyncio.sleep(0.3)  # Too soon for another.
    cluster.power_cut("ab")
    await cluster.start("a")
    await asyncio.sleep(5)
    await cluster.call("node.remove", via="a", name="b", force=True)
    await cluster.ready("a")
    orders = await cluster.declare("orders", via="a")
    await orders.confirm(1, via="a")
