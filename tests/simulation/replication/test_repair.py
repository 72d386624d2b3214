"""What `queue repair --accept-loss` brings back, and that those it gave up cannot undo it."""

import asyncio
from functools import partial
from unittest.mock import patch

import pytest

from broker.client import BrokerError, PreconditionFailed
from broker.control.reconciler import Reconciler
from broker.replication.follower import Follower
from broker.replication.replica import Replica
from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulation.steps.replicas import confirm_everywhere
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of
from tests.simulator.traffic import Traffic


async def lose_the_majority(cluster):
    """Cut off a, which goes on leading, and one follower. Returns the traffic and who is where."""
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await confirm_everywhere(cluster, orders, 10)
    heir, other = [name for name in (await cluster.settled("orders"))["members"] if name != "a"]
    cluster.isolate("a" + other, drop=True)
    await cluster.until_shown("orders", via=heir, leader=None)
    return orders, heir, "a" + other


async def until_another_incarnation_is_heard(cluster):
    """Or until none can be, because each replica that was given up has found that out."""
    heard, answer = asyncio.Event(), Replica._on_other_incarnation

    def answer_and_tell(replica, *message):
        answer(replica, *message)
        heard.set()

    with patch.object(Replica, "_on_other_incarnation", answer_and_tell):
        await cluster.until(lambda: heard.is_set() or cluster.logged("repaired without"))
    await asyncio.sleep(0.05)  # Time for an answer to arrive, but not for an election.


def new_replicas_stay_empty():
    on_snapshot = Follower.on_snapshot

    def drop_those_of_queues(follower, snapshot):
        if follower._replica.host.group < 0:
            on_snapshot(follower, snapshot)

    return patch.object(Follower, "on_snapshot", drop_those_of_queues)


@pytest.mark.parametrize("heir_is_down", [False, True])
@story(seeds=2, nodes=5)
async def test_no_number_of_elections_lets_those_given_up_overrule_it(cluster, heir_is_down):
    orders, heir, given_up = await lose_the_majority(cluster)
    group = group_of(cluster.replica(heir, "orders"))
    await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    await orders.confirm(5, via=heir)
    old = [cluster.replica(name, "orders") for name in given_up]
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        while old[0].log.term < 300:
            await cluster.until(lambda: any(replica.leader for replica in old))
            leader = next(replica.leader for replica in old if replica.leader)
            await cluster.until(leader.successors)
            leader.hand_over(leader.successors()[0])
        if heir_is_down:
            cluster.kill(heir)
        cluster.heal()
        await cluster.until(lambda: all(it.host.closed or it.is_given_up for it in old))
        if heir_is_down:
            await asyncio.sleep(5)  # Time for an election.
            assert not any(replica.leader for replica in old)
            await cluster.start(heir)
        await cluster.until_shown("orders", lambda shown: len(shown["synchronised"]) == 3)
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2, nodes=5)
async def test_an_ack_from_before_a_repair_removes_no_later_message(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    heir, other = [name for name in (await cluster.settled("orders"))["members"] if name != "a"]
    bystander, group = (
        cluster.others("a" + heir + other)[0],
        group_of(cluster.replica("a", "orders")),
    )
    cluster.kill(heir)
    for _ in range(2):  # Up to the term that the heir will lead in, and so to the same numbers.
        cluster.replica(await cluster.leader_of("orders", via="a"), "orders").step_down()
        await asyncio.sleep(3)
    queue = (await cluster.client(bystander)).queue("orders")
    await queue.publish(b"given up")
    held = await queue.get()
    term = cluster.replica("a", "orders").log.term
    cluster.kill("a" + other)
    await cluster.start(heir)
    await cluster.until_shown("orders", via=heir, leader=None)
    with patch("broker.replication.replica.TERMS_SKIPPED", 0):
        await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    await cluster.until_shown("orders", via=heir, leader=heir)
    assert cluster.replica(heir, "orders").log.term == term
    cluster.invariants.forgive(group)
    await queue.publish(b"later")
    later = await queue.get()
    await held.ack()
    await later.nack()
    await asyncio.sleep(1)
    assert (await cluster.show("orders", via=heir))["messages"] == 1


@story(seeds=2, nodes=5)
async def test_a_majority_that_returns_before_the_first_commit_does_not_overrule_it(cluster):
    orders, heir, given_up = await lose_the_majority(cluster)
    group = group_of(cluster.replica(heir, "orders"))
    shared = cluster[heir].node.metadata.shared.values()
    await cluster.until(lambda: all(it.is_led for it in shared))  # An election needs this disk.
    cluster[heir].disk.stall()
    repair = cluster.background(
        cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    )
    await cluster.until(lambda: cluster.logged("forcing", on=heir))
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        cluster.heal()
        await until_another_incarnation_is_heard(cluster)
        cluster.isolate(given_up, drop=True)
        cluster[heir].disk.resume()
        await repair
        await orders.confirm(5, via=heir)
        await asyncio.sleep(3)  # Time for an election.
        cluster.heal()
        await cluster.ready()
        await cluster.until_shown("orders", lambda shown: len(shown["synchronised"]) == 3)
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2, nodes=5)
async def test_a_majority_that_returns_while_its_successor_restarts_does_not_overrule_it(cluster):
    orders, heir, given_up = await lose_the_majority(cluster)
    group, newcomers = group_of(cluster.replica(heir, "orders")), cluster.others(given_up + heir)
    await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    for name in newcomers:
        await cluster.call("queue.add_member", via=heir, name="orders", node=name)
    await cluster.until(lambda: len(cluster.replica(heir, "orders").roster.voters) == 3)
    await orders.confirm(5, via=heir)
    cluster.kill(heir + newcomers)
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        cluster.heal()
        await cluster.start(heir)
        await until_another_incarnation_is_heard(cluster)
        await asyncio.sleep(3)  # Time for an election.
        await cluster.start(newcomers)
        await cluster.until_shown("orders", synchronised=list("abcde"))
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2, nodes=7)
async def test_a_majority_that_meets_a_new_replica_first_does_not_overrule_its_leader(cluster):
    arguments = {"x-quorum-initial-group-size": 4}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    fifth = cluster.others((await cluster.show("orders"))["members"])[0]
    await cluster.call("queue.add_member", name="orders", node=fifth)  # Logs the old roster.
    await cluster.until(lambda: len(cluster.replica("a", "orders").roster.voters) == 5)
    await confirm_everywhere(cluster, orders, 10)
    members = [name for name in (await cluster.settled("orders"))["members"] if name != "a"]
    given_up, survivors = "a" + "".join(members[:2]), "".join(members[2:])
    group = group_of(cluster.replica("a", "orders"))
    cluster.isolate(given_up, drop=True)
    await cluster.until_shown("orders", via=survivors, leader=None)
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        with new_replicas_stay_empty():
            await cluster.call("queue.repair", via=survivors, name="orders", accept_loss=True)
            heir = await cluster.leader_of("orders", via=survivors)
            await cluster.until(lambda: cluster.replica(heir, "orders").peers)
            await orders.confirm(5, via=heir)
            cluster.heal()
            cluster.cut(given_up, heir, drop=True)
            await until_another_incarnation_is_heard(cluster)
            cluster.isolate(given_up, drop=True)
        cluster.network.break_links(*survivors)  # Only a new link makes up for lost entries.
        await asyncio.sleep(3)  # Time for an election.
        cluster.heal()
        await cluster.ready()
        await cluster.until_shown("orders", lambda shown: len(shown["synchronised"]) == 5)
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2, nodes=5)
async def test_a_repair_that_was_cut_short_after_its_record_is_finished_by_its_heir(cluster):
    orders, heir, _ = await lose_the_majority(cluster)
    group = group_of(cluster.replica(heir, "orders"))
    with (
        patch.object(Replica, "force_sole", lambda *_: cluster.loop.call_soon(cluster.kill, heir)),
        patch.object(Reconciler, "_follow_repair", return_value=False),
        pytest.raises(BrokerError),
    ):
        await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        await cluster.start(heir)
        await cluster.until_shown("orders", via=heir, leader=heir)
        cluster.heal()
        await cluster.until_shown("orders", lambda shown: len(shown["synchronised"]) == 3)
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 10


@IN_SEGMENTS
@story(seeds=2)
async def test_a_failed_write_and_then_a_lost_disk_are_repaired_without_loss(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10, via="a")
    await asyncio.sleep(3)
    leader = cluster.replica("a", "orders").leader
    change_roster = leader.change_roster

    def lose_c_as_b_is_dropped(roster):
        cluster.loop.call_soon(cluster.power_cut, "c")
        change_roster(roster)

    cluster["b"].disk.fail_next("write", path=cluster.directory("orders"))
    with patch.object(leader, "change_roster", lose_c_as_b_is_dropped):
        doubtful = cluster.background(orders.publish(1, via="a"))
        await cluster.until(lambda: not cluster["c"].is_up)
    cluster.wipe("c")
    await cluster.start("c")
    await cluster.until(lambda: cluster.logged("part of the majority, of queue 'orders'", on="c"))
    await cluster.until_shown("orders", via="a", leader=None)
    with pytest.raises(PreconditionFailed, match="--accept-loss"):
        await cluster.call("queue.repair", via="b", name="orders")
    repaired = await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    assert (repaired["messages"], repaired["messages_lost"]) == (11, 0)
    await doubtful
    await cluster.until_shown("orders", synchronised=list("abc"))
    await orders.confirm(5)
    cluster.kill("a")
    assert len(await orders.drain(via="b")) == 16


@pytest.mark.parametrize("restarts", [False, True])
@story(seeds=2, nodes=5)
async def test_a_second_repair_outranks_the_first(cluster, restarts):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await confirm_everywhere(cluster, orders, 10)
    first, second = [name for name in (await cluster.show("orders"))["members"] if name != "a"]
    group = group_of(cluster.replica("a", "orders"))
    cluster.kill("a" + second)
    await cluster.until_shown("orders", via=first, leader=None)
    await cluster.call("queue.repair", via=first, name="orders", accept_loss=True)
    if restarts:
        cluster.kill(first)
    else:
        cluster.isolate(first, drop=True)
    with patch.object(cluster.invariants, "_require"):  # The old copy has a past of its own.
        await cluster.restart(second)
        await cluster.until_shown("orders", via=second, leader=None)
        await cluster.call("queue.repair", via=second, name="orders", accept_loss=True)
        await orders.confirm(5, via=second)
        if restarts:
            await cluster.start(first)
        cluster.heal()
        await cluster.until_shown("orders", via=second, synchronised=[first, second])
    cluster.invariants.forgive(group)
    assert len(await orders.drain(via=second)) == 15


@IN_SEGMENTS
@story(seeds=2)
async def test_a_repair_prefers_a_replica_that_only_failed_a_write_to_one_that_lags(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("b")
    await orders.confirm(10, via="a")
    await asyncio.sleep(3)
    cluster["a"].disk.fail_next_sync()
    await orders.publish(1, via="a")
    cluster.kill("c")
    cluster.wipe("c")
    await cluster.start("bc")
    await cluster.ready()
    await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    assert len(await orders.drain()) >= 10


@story(seeds=2, nodes=5)
async def test_a_second_repair_of_a_classic_queue_retires_the_first_heir(cluster):
    await cluster.declare("orders", node="a")
    group = group_of(cluster.replica("a", "orders"))
    for lost, heir in ("ab", "bc"):
        cluster.kill(lost)
        await cluster.until(partial(cluster.logged, f"lost the link to node '{lost}'", on=heir))
        await cluster.until_shown("orders", via=heir, leader=None)
        await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    orders = Traffic(cluster, "orders")
    await orders.confirm(5, via="c")
    cluster.kill("c")
    with patch.object(cluster.invariants, "_require"):  # The old copy has a past of its own.
        await cluster.restart("b")
        await cluster.until(lambda: cluster.logged("which waits", on="b"))
        await cluster.until_shown("orders", via="b", leader=None)
        await cluster.restart("c")
        await cluster.until(lambda: group[1] not in cluster["b"].node.replicas.paths)
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 5


@story(nodes=2)
async def test_the_survivor_of_two_nodes_repairs_a_quorum_queue_by_removing_the_other(cluster):
    """While the other may return, it may bring a deletion of the queue that is yet to commit."""
    orders = await cluster.declare("orders", type="quorum", node="a")
    await confirm_everywhere(cluster, orders, 10)
    cluster.kill("b")
    await cluster.until_shown("orders", via="a", leader=None)
    with pytest.raises(BrokerError, match=r"waiting for b.*node remove NAME --force"):
        await cluster.call("queue.repair", via="a", name="orders", accept_loss=True)
    await cluster.call("node.remove", via="a", name="b", force=True)
    await orders.confirm(5, via="a")
    assert len(await orders.drain(via="a")) == 15


@IN_SEGMENTS
@story()
async def test_a_leader_whose_followers_are_fenced_makes_way_for_a_repair(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(10)
    await asyncio.sleep(3)
    for name in "bc":
        cluster[name].disk.fail_next_sync()
    await orders.publish(1, via="a")
    await cluster.call("queue.repair", name="orders")
    await orders.confirm(1, via="a")
    await orders.drain()
