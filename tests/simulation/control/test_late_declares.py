"""A queue that is founded on a node as that is removed confirms nothing that would go with it."""

import asyncio
from contextlib import ExitStack, suppress
from unittest.mock import Mock, patch

import pytest

from broker.client import BrokerError
from broker.peers import wire
from broker.protocol.errors import Unavailable
from broker.storage.errors import NewerFormat
from tests.simulation.steps.changes import hold_changes
from tests.simulation.steps.mirrors import mirror
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import address_of, story
from tests.simulator.traffic import Traffic


async def declare_if_possible(cluster, **options):
    with suppress(BrokerError):
        await cluster.declare("orders", node="a", **options)


async def hold_a_declare_in_the_log(cluster, kind):
    """It waits for the disk of the only disc node, c. The queue's home is a."""
    for name in "abde":
        await cluster.call("node.set_type", via="c", name=name, type="ram")
    await cluster.until(lambda: wire.CATALOG not in cluster["a"].replicas)
    cluster["c"].disk.stall()
    arguments = {"x-quorum-initial-group-size": 1} if kind == "quorum" else {}
    log = cluster["c"].replicas[wire.CATALOG].log
    before = log.last_index
    cluster.background(declare_if_possible(cluster, via="b", type=kind, arguments=arguments))
    await until_at_once(lambda: log.last_index > before)


async def declare_as_its_home_leaves(cluster, kind):
    await hold_a_declare_in_the_log(cluster, kind)
    removing = cluster.background(cluster.call("node.remove", via="b", name="a"))
    await until_at_once(lambda: wire.MEMBERSHIP not in cluster["a"].replicas)
    return removing


async def hold_the_removal_in_the_log(cluster):
    for name in "bde":
        cluster[name].disk.stall()
    logs = [cluster[name].replicas[wire.MEMBERSHIP].log for name in "bcde"]
    before = max(log.last_index for log in logs)
    await until_at_once(lambda: max(log.last_index for log in logs) > before)


async def check_that_the_removal_takes_nothing(cluster, removing, publisher):
    """Publish while the removal is held in the log, and then let it go ahead."""
    tally = await Traffic(cluster, "orders").publish(5, client=publisher)
    for name in "bde":
        cluster[name].disk.resume()
    cluster.heal()
    assert await removing == {"warnings": []}
    assert not tally.confirmed


@story(nodes=5, seeds=3)
async def test_a_leaving_node_that_restarts_and_forgets_it_confirms_nothing(cluster):
    publishers = {name: await cluster.client(name, timeout=1) for name in "de"}
    removing = await declare_as_its_home_leaves(cluster, "classic")
    await hold_the_removal_in_the_log(cluster)
    cluster.kill("a")
    await cluster.start("a")
    metadata = cluster["a"].node.metadata
    await until_at_once(lambda: metadata.reports.of_peers, every_s=0.00002)
    source = metadata.membership.name_of(next(iter(metadata.reports.of_peers)))
    cluster.cut("a", source)  # It waits for the membership from there.
    cluster["c"].disk.resume()
    await asyncio.sleep(0.3)
    publisher = publishers["e" if source == "d" else "d"]
    await check_that_the_removal_takes_nothing(cluster, removing, publisher)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story(nodes=5, seeds=6)
async def test_a_queue_that_is_founded_as_its_node_is_removed_confirms_nothing(cluster, kind):
    publisher = await cluster.client("a", timeout=1)
    removing = await declare_as_its_home_leaves(cluster, kind)
    await hold_the_removal_in_the_log(cluster)
    cluster["c"].disk.resume()
    await until_at_once(lambda: cluster["a"].node.led_queues.led)
    await check_that_the_removal_takes_nothing(cluster, removing, publisher)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story(nodes=5, seeds=2)
async def test_a_queue_that_is_founded_on_a_leaving_node_serves_once_it_has_moved(cluster, kind):
    removing = await declare_as_its_home_leaves(cluster, kind)
    cluster["c"].disk.resume()
    await until_at_once(lambda: cluster["b"].node.metadata.catalog.queues)
    orders = Traffic(cluster, "orders")
    await orders.confirm(5, via="b")
    assert await removing == {"warnings": []}
    assert len(await orders.drain(via="b")) == 5


@story(nodes=4)
async def test_an_unused_queue_serves_on_a_leaving_node_if_others_store_it_too(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="c", arguments=arguments)
    members = (await cluster.until_shown("orders", dormant=True, within_s=120))["members"]
    spare = cluster[cluster.others(members)]
    spare.node.replicas.fenced[cluster.queue_id("orders")] = NewerFormat("manifest", 2, 1)
    assert (await cluster.call("node.remove", via="a", name="c"))["leaving"]
    await orders.confirm(5, via="a")


@pytest.mark.parametrize("news", ["comes", "comes past the leader", "is slow"])
@story(nodes=5, seeds=3)
async def test_an_absent_node_that_returns_as_it_is_removed_confirms_nothing(cluster, news):
    publishers = {name: await cluster.client(name, timeout=1) for name in "de"}
    await hold_a_declare_in_the_log(cluster, "classic")
    absent = cluster["a"].node.id
    cluster.isolate("a")
    await cluster.until(lambda: not cluster["b"].node.links.reachable(absent))
    removing = cluster.background(cluster.call("node.remove", via="b", name="a"))

    def leader_without_it():
        for name in "bcde":
            replica = cluster[name].replicas[wire.MEMBERSHIP]
            if replica.leader and replica.leader.roster_is_committed:
                return absent not in replica.roster.members and name
        return None

    await until_at_once(leader_without_it)
    leader = leader_without_it()
    await hold_the_removal_in_the_log(cluster)
    cluster.heal()
    if news == "comes past the leader":
        cluster.cut("a", leader)
    if news == "is slow":
        copy = cluster["a"].node.metadata.membership_state
        copy._apply, copy.load = Mock(), Mock()
    cluster["c"].disk.resume()
    await until_at_once(lambda: cluster["a"].node.led_queues.led)
    publisher = publishers["e" if leader == "d" else "d"]
    await check_that_the_removal_takes_nothing(cluster, removing, publisher)


@pytest.mark.parametrize("step", ["update", "join"])
@story(seeds=3)
async def test_a_node_that_returns_as_its_namesake_joins_takes_no_message_with_it(cluster, step):
    cluster.kill("a")
    leader = await cluster.until(
        lambda: next((it for it in "bc" if cluster[it].replicas[wire.MEMBERSHIP].leader), None)
    )
    via, held = cluster.others("a" + leader), []
    state = cluster[via].node.metadata.membership_state

    def change(command, change=state.change, **options):
        if command.kind == step and not held:
            held.append(command)
            cluster.cut(via, leader, one_way=True)
        return change(command, **options)

    state.change, publisher = change, await cluster.client(leader, timeout=1)
    cluster.add_machine("z", name="a", join=address_of(via))
    await cluster.start("z")
    await until_at_once(lambda: held, every_s=0.001)
    await cluster.start("a")
    await cluster.ready("a")
    await asyncio.sleep(0.1)
    cluster.background(declare_if_possible(cluster, via="a"))
    await asyncio.sleep(0.2)
    orders = Traffic(cluster, "orders")
    tally = await orders.publish(5, client=publisher)
    cluster.heal()
    await cluster.ready("z")
    if tally.confirmed:
        assert len(await orders.drain(via="z")) == 5
    else:
        assert step == "join"  # By then the old node is known to be leaving, and gets no queue.


@pytest.mark.parametrize("leavers", ["ab", "a"])
@story(nodes=5, seeds=2)
async def test_a_second_founder_that_leaves_or_is_down_is_no_safeguard(cluster, leavers):
    await mirror(cluster, "nodes", list("ab"))
    declares, may_declare = hold_changes("declare_queue", cluster["d"].node.metadata.catalog_state)
    memberships = [cluster[name].node.metadata.membership_state for name in "cde"]
    removals, may_remove = hold_changes("remove", *memberships)
    publisher = await cluster.client("e", timeout=6)
    cluster.background(declare_if_possible(cluster, via="d"))
    await cluster.until(lambda: declares)
    stopped = cluster["b"].node.id
    await cluster.stop("b")
    await until_at_once(lambda: not cluster["d"].node.links.reachable(stopped))
    removing = [cluster.background(cluster.call("node.remove", via="d", name=it)) for it in leavers]
    await cluster.until(lambda: len({command.node for command in removals}) == len(leavers))
    if "b" in leavers:
        await cluster.restart("b")
    may_declare.set()
    await until_at_once(lambda: cluster["a"].node.led_queues.led)
    orders = Traffic(cluster, "orders")
    publishing = cluster.background(orders.publish(5, client=publisher))
    await asyncio.wait([publishing], timeout=0.05 if "b" in leavers else 5)
    may_remove.set()
    await asyncio.gather(*removing)
    assert not (await publishing).confirmed or len(await orders.drain(via="e")) == 5


@story(nodes=5, seeds=3)
async def test_a_removal_that_failed_is_not_repeated_once_the_node_has_founded_a_queue(cluster):
    removing = await declare_as_its_home_leaves(cluster, "classic")
    leaver, failed = cluster["a"].node, []

    async def fail(*arguments):
        failed.append(arguments)
        raise Unavailable("the leader has changed")

    with ExitStack() as outage:
        for name in "bcde":
            replica = cluster[name].node.metadata.membership_state.replica
            outage.enter_context(patch.object(replica, "commit", fail))
        await until_at_once(lambda: failed)
        cluster["c"].disk.resume()
        await until_at_once(lambda: leaver.led_queues.led)
    assert await removing == {"warnings": []}
    await Traffic(cluster, "orders").confirm(5, via="b")
