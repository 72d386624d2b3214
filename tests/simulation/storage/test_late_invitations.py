"""An invitation whose sender has been replaced, or that meets a replica which is stopping."""

import asyncio
from unittest.mock import patch

import pytest

from broker.peers import wire
from broker.replication.messages import Retire
from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulation.steps.mirrors import mirror
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of


async def lead_elsewhere(cluster, group):
    """Or c would wait for a, whose link seems to be up."""
    machine = cluster["a"]
    if machine.replicas[group].leader:
        reconciler = machine.node.reconcilers.of(machine.node.replicas.hosted[group])
        assert await machine.host.spawn(reconciler.hand_over())
    await cluster.until(lambda: any(cluster[name].node.directory.leads(group) for name in "bc"))


async def move_to_c_behind_an_invitation(cluster):
    """Master a invites c and dies. The invitation stays on the link while b hands the queue on."""
    await mirror(cluster, "nodes", ["a", "b"], sync_mode="automatic")
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10, via="c")
    for group in wire.CATALOG, wire.MEMBERSHIP:
        await lead_elsewhere(cluster, group)
    links = cluster["a"].node.links
    send = links.send

    def cut_before_the_invitation(node, message):
        if "invite" in message:
            cluster.cut("a", "c", one_way=True)
            cluster.loop.call_later(0.01, cluster.kill, "a", context=cluster.network.kernel)
        send(node, message)

    def is_alone():
        replica = cluster["c"].replicas.get(cluster.queue_id("orders"))
        leader = replica and replica.leader
        return leader and leader.roster_is_committed and not replica.peers

    links.send = cut_before_the_invitation
    await mirror(cluster, "nodes", ["c"], via="b", sync_mode="automatic")
    await cluster.until(is_alone)
    await orders.confirm(10, via="c")
    return orders


@IN_SEGMENTS
@pytest.mark.parametrize("fenced_while", ["running", "waking"])
@story(peer_silence_s=60.0, operation_timeout_s=200.0, dormant_after_s=5.0)
async def test_it_does_not_erase_a_fenced_replica_of_a_later_leader(cluster, fenced_while):
    orders = await move_to_c_behind_an_invitation(cluster)
    group, node = cluster.queue_id("orders"), cluster["c"].node
    if fenced_while == "waking":
        cluster.background((await orders.client("c")).call("policy.delete", name="ha"))
        await cluster.until(lambda: node.stores.row_of(group) and not node.replicas.is_busy(group))
    call = "write" if fenced_while == "running" else "read"
    cluster["c"].disk.fail_next(call, path=cluster.directory("orders"))
    publishing = cluster.background(orders.publish(1, via="c"))
    await cluster.until(lambda: group in node.replicas.fenced)
    assert len(node.links.peers) == 2
    cluster.heal()
    await publishing
    await cluster.until(lambda: group in node.replicas.hosted)
    assert cluster.replica("c", "orders").log.last_index
    assert len(await orders.drain(via="c")) >= 20


@IN_SEGMENTS
@story()
async def test_a_master_that_was_given_up_does_not_erase_an_heir_fenced_at_its_start(cluster):
    orders = await cluster.declare("orders", node="a")
    group = group_of(cluster.replica("a", "orders"))
    await cluster.stop("c")
    await mirror(cluster, "nodes", ["a", "c"], via="a", sync_mode="automatic")
    cluster.isolate("a", drop=True)
    await cluster.restart("c")
    await cluster.call("queue.repair", via="c", name="orders", accept_loss=True)
    cluster.invariants.forgive(group)
    await orders.confirm(10, via="c")
    await cluster.stop("c")
    cluster["c"].disk.fail_next("read", path=cluster.directory("orders"))
    await cluster.restart("c")
    await cluster.until(lambda: cluster.logged("fenced", on="c"))
    cluster.heal()
    cluster.network.slow("b", "a", delay_s=0.3)  # So that a links to c before it hears the news.
    await cluster.until_shown("orders", via="c", state="running", synchronised=["a", "c"])
    assert len(await orders.drain(via="c")) == 10


@IN_SEGMENTS
@story(nodes=4)
async def test_a_leader_that_stood_still_does_not_erase_an_heir_fenced_at_its_start(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await cluster.call("queue.remove_member", via="a", name="orders", node="c")
    cluster.cut("a", "c", drop=True)  # So that a wants c as a member, and cannot invite it yet.
    await cluster.until(lambda: len(cluster["a"].node.links.peers) == 2)
    await cluster.ready()
    adding = cluster.background(cluster.call("queue.add_member", via="b", name="orders", node="c"))
    queues, group = cluster["a"].node.metadata.catalog.queues, cluster.queue_id("orders")
    await cluster.until(lambda: len(queues[group].nodes) == 4)
    cluster.pause("a")
    cluster.heal()
    cluster.cut("a", "bd", drop=True)  # When it wakes, a takes those links to be up.
    await adding
    for name in "abd":
        await cluster.call("queue.remove_member", via="b", name="orders", node=name)
    await orders.confirm(10, via="c")
    await cluster.stop("c")
    cluster["c"].disk.fail_next("read", path=cluster.directory("orders"))
    await cluster.restart("c")
    await cluster.until(lambda: group in cluster["c"].node.replicas.fenced)
    cluster.resume("a")
    await cluster.until(lambda: not cluster.replica("a", "orders").leader)
    cluster.heal()
    await cluster.until_shown("orders", via="c", state="running", members=["c"])
    assert len(await orders.drain(via="c")) == 10


@story()
async def test_a_retired_replica_writes_nothing_once_its_successor_is_made(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    disk, links = cluster["c"].disk, cluster["a"].node.links
    for_orders = wire.REPLICATE(cluster.queue_id("orders"), ())[:2]
    send, frames, retirements = links.send, [], []

    def retire_just_after_the_invitation(node, message):
        """As if c's question, which is answered so, had been slow to come."""
        if message[:2] == for_orders and message[2][0] == Retire.kind:
            retirements.append(message)
            return
        send(node, message)
        if "invite" in message:
            send(node, retirements[-1])
            links.send = send

    async def write_the_slow_frame():
        disk.run_first(*frames.pop())

    links.send = retire_just_after_the_invitation
    with patch.object(disk, "run_first", lambda *frame: frames.append(frame)):
        await orders.confirm(5, via="a")
        await orders.confirm(5, via="a")
        await cluster.call("queue.remove_member", via="a", name="orders", node="c")
        await cluster.until(lambda: retirements)
        adding = cluster.background(
            cluster.call("queue.add_member", via="a", name="orders", node="c")
        )
        await cluster.until(lambda: cluster["c"].node.replicas.is_busy(for_orders[1]))
        await asyncio.sleep(0.1)  # Time for the disk's other threads.
    await cluster["c"].host.spawn(write_the_slow_frame())
    await adding
    await cluster.until_shown("orders", synchronised=list("abc"))
    for name in "ba":
        await cluster.call("queue.remove_member", via="a", name="orders", node=name)
    await orders.confirm(10, via="a")
    cluster.kill("c")
    await cluster.start("c")
    await cluster.until_shown("orders", members=["c"], state="running")
    assert len(await orders.drain(via="a")) == 20
