"""A copy that took another's place is kept, and the one that it replaced never serves again."""

from contextlib import suppress
from unittest.mock import patch

import pytest

from broker.client import BrokerError
from tests.simulation.steps.disks import no_room_for_queues
from tests.simulation.steps.replicas import confirm_everywhere
from tests.simulator.cluster import story
from tests.simulator.invariants import group_of
from tests.simulator.traffic import Traffic

SINGLE_COPIES = pytest.mark.parametrize(
    "options",
    [{"type": "classic"}, {"type": "quorum", "arguments": {"x-quorum-initial-group-size": 1}}],
    ids=["classic", "quorum"],
)


@SINGLE_COPIES
@story()
async def test_a_copy_that_was_given_up_does_not_come_back_to_life(cluster, options):
    given_up = await cluster.declare("orders", node="a", **options)
    await given_up.confirm(10)
    cluster.kill("a")
    await cluster.until(lambda: cluster.logged("lost the link", on="b"))
    await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    orders = Traffic(cluster, "orders")
    await orders.confirm(5, via="b")
    group = group_of(cluster.replica("b", "orders"))
    cluster.invariants.forgive(group)  # For a moment the old copy replays a past of its own.
    await cluster.restart("a")
    await cluster.until(lambda: not cluster.queue_files("a"))
    cluster.invariants.forgive(group)
    assert len(await orders.drain(via="a")) == 5


@story()
async def test_a_founder_that_could_not_make_its_replica_keeps_the_one_made_later(cluster):
    with no_room_for_queues(cluster["a"].disk):
        with suppress(BrokerError):
            await cluster.call("queue.declare", name="orders", node="a")
        assert cluster.logged("fenced", on="a")
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    orders = Traffic(cluster, "orders")
    await orders.confirm(10)
    await cluster.restart("a")
    assert len(await orders.drain()) == 10


@story(seeds=2)
async def test_a_sole_voter_that_was_given_up_may_hear_the_term_before_the_record(cluster):
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(10)
    with patch("broker.replication.leader.Leader.successors", return_value=[]):  # None gets a vote.
        await cluster.call("queue.convert", name="orders", type="quorum")
        followers = cluster.replica("a", "orders").leader.progress
        await cluster.until(
            lambda: sum(follower.is_current for follower in followers.values()) == 2
        )
        cluster.isolate("a", drop=True)
        await cluster.until(lambda: not any(follower.online for follower in followers.values()))
    await cluster.until_shown("orders", via="b", leader=None)
    await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
    await orders.confirm(5, via="b")
    heir = (await cluster.until_shown("orders", via="b", synchronised=["b", "c"]))["leader"]
    group, follower = group_of(cluster.replica(heir, "orders")), cluster.others("a" + heir)
    with patch.object(cluster.invariants, "_require"):  # The old copy has a past of its own.
        cluster.heal()
        cluster.cut("a", heir, drop=True)
        cluster.network.slow("a", follower, delay_s=0.3)
        cluster.network.slow(follower, "a", delay_s=0.3)
        old = cluster.replica("a", "orders")
        await cluster.until(lambda: old.is_given_up)
        cluster.heal()
        await cluster.until_shown("orders", synchronised=list("abc"))
        assert old.host.closed
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2, nodes=5)
async def test_a_majority_that_was_given_up_does_not_overrule_its_successor(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=arguments)
    await confirm_everywhere(cluster, orders, 10)
    heir, other = [name for name in (await cluster.settled("orders"))["members"] if name != "a"]
    given_up = "a" + other
    cluster.isolate(given_up, drop=True)
    await cluster.until_shown("orders", via=heir, leader=None)
    await cluster.call("queue.repair", via=heir, name="orders", accept_loss=True)
    for name in cluster.others(given_up + heir):
        await cluster.call("queue.add_member", via=heir, name="orders", node=name)
    for name in given_up:
        await cluster.call("queue.remove_member", via=heir, name="orders", node=name)
    await orders.confirm(5, via=heir)
    group = group_of(cluster.replica(heir, "orders"))
    with patch.object(cluster.invariants, "_require"):  # The old copies have a past of their own.
        cluster.heal()
        for name in given_up:  # They hear each other sooner than they hear the heir.
            cluster.network.slow(heir, name, delay_s=0.05)
        await cluster.until(lambda: not any(map(cluster.queue_files, given_up)))
    cluster.invariants.forgive(group)
    assert len(await orders.drain()) == 15


@story(seeds=2)
async def test_a_repaired_queues_dead_letters_are_not_taken_for_repeats_of_earlier_ones(cluster):
    dying = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    await cluster.declare("dead", node="b")
    await cluster.declare("orders", node="a", arguments=dying)
    client = await cluster.client("b")
    async with client.queue("dead").consume(auto_ack=True, idle=10) as messages:
        await client.queue("orders").publish(b"before")
        assert (await anext(messages)).body == b"before"
        cluster.kill("a")
        await cluster.until(lambda: cluster.logged("lost the link", on="b"))
        await cluster.call("queue.repair", via="b", name="orders", accept_loss=True)
        await client.queue("orders").publish(b"after")
        assert [message.body async for message in messages] == [b"after"]
