"""A node that starts on an empty, older or copied directory costs the cluster nothing."""

import asyncio
import errno

import pytest

from broker.metadata import stamps
from tests.simulator.cluster import address_of, story

KINDS = "classic", "mirrored", "quorum"


async def one_of_each(cluster, node, count=10):
    queues = [await cluster.declare(kind, type=kind, node=node) for kind in KINDS]
    await confirm_each(queues, count)
    return queues


async def confirm_each(queues, count):
    for queue in queues:
        await queue.confirm(count, via="a")


async def assert_whole(cluster, queues):
    for queue in queues:
        await cluster.settled(queue.name)
        assert len(await queue.drain(via="a")) == queue.confirmed


def contents(cluster, name):
    disk = cluster[name].disk
    return {path: disk.read(path, 0, disk.size(path)) for path in disk.paths()}


async def start_empty(cluster, name):
    """Returns the directory that it should have had."""
    real = cluster.copy_directory(name)
    cluster.wipe(name)
    await cluster.start(name)
    return real


async def restart_with(cluster, name, image):
    if cluster[name].is_up:
        cluster.kill(name)
    cluster.restore_directory(name, image)
    await cluster.restart(name)


async def refusal_of(cluster, name):
    """Start it, and return why it gave up, having checked that it touched nothing."""
    before = contents(cluster, name)
    await cluster.start(name)
    await cluster.until(lambda: not cluster[name].is_up, f"{name} to give up", within_s=10)
    assert contents(cluster, name) == before
    return cluster[name].exit_reason


# An empty directory.


@story(seeds=2)
async def test_an_empty_namesake_waits_and_the_real_directory_then_starts_whole(cluster):
    queues = await one_of_each(cluster, "c")
    await cluster.stop("c")
    real = await start_empty(cluster, "c")
    await asyncio.sleep(90)
    reason = cluster["c"].node.backend.unready_reason()
    assert "queue 'classic'" in reason and "`broker node remove c --force`" in reason
    assert len(cluster.logged("node remove", on="c")) <= 3
    await restart_with(cluster, "c", real)
    await assert_whole(cluster, queues)


@story()
async def test_the_command_that_an_empty_namesake_names_lets_it_in(cluster):
    _, *replicated = await one_of_each(cluster, "c")
    cluster.kill("c")
    await start_empty(cluster, "c")
    await cluster.until(lambda: cluster.logged("queue 'classic'", on="c"))
    await cluster.call("node.remove", via="a", name="c", force=True)
    await cluster.ready("c")
    await assert_whole(cluster, replicated)


@story(seeds=2)
async def test_an_empty_namesake_that_costs_nothing_replaces_its_old_self_unaided(cluster):
    queues = [await cluster.declare(kind, type=kind, node="c") for kind in ("mirrored", "quorum")]
    await confirm_each(queues, 10)
    cluster.power_cut("c")
    await start_empty(cluster, "c")
    await cluster.ready("c")
    for queue in queues:
        await cluster.until_shown(queue.name, synchronised=list("abc"))
    await assert_whole(cluster, queues)


@story(nodes=5)
async def test_an_empty_namesake_waits_while_a_queue_needs_the_old_vote(cluster):
    arguments = {"x-quorum-initial-group-size": 3}
    orders = await cluster.declare("orders", type="quorum", node="e", arguments=arguments)
    await orders.confirm(10)
    other = max(set((await cluster.show("orders"))["members"]) - {"e"})
    cluster.kill("e" + other)
    real = await start_empty(cluster, "e")
    await asyncio.sleep(30)
    assert "queue 'orders'" in cluster["e"].node.backend.unready_reason()
    await restart_with(cluster, "e", real)
    assert len(await orders.drain(via="e")) == 10


@story(started=False, seeds=3)
async def test_a_node_that_returns_does_not_commit_its_own_replacement(cluster):
    """The join of its empty namesake lacked a majority, which the real directory completes."""
    for name in "bc":
        cluster[name].settings["node_type"] = "ram"
    await cluster.start("abc")
    await cluster.ready()
    await cluster.stop("b")
    await cluster.restart("b")
    await cluster.stop("c")
    await asyncio.sleep(2)
    cluster["b"].disk.stall()
    real = await start_empty(cluster, "c")
    await asyncio.sleep(1)
    await restart_with(cluster, "c", real)
    cluster["b"].disk.resume()
    await asyncio.sleep(30)
    assert cluster["c"].is_up and not cluster.logged("joined")


@story(nodes=2)
async def test_an_empty_namesake_of_one_of_two_nodes_names_the_command(cluster):
    cluster.kill("b")
    await start_empty(cluster, "b")
    await cluster.until(
        lambda: "node remove b --force" in cluster["b"].node.backend.unready_reason()
    )
    await cluster.call("node.remove", via="a", name="b", force=True)
    await cluster.ready("b")


@pytest.mark.parametrize("absence", ["paused", "cut off from one"])
@story()
async def test_an_empty_namesake_does_not_replace_a_node_that_is_only_silent(cluster, absence):
    identity = cluster["c"].node.id
    cluster.pause("c") if absence == "paused" else cluster.cut("a", "c")
    await asyncio.sleep(2)
    cluster.add_machine("d", name="c", join=address_of("a"))
    await cluster.start("d")
    await asyncio.sleep(30 if absence == "paused" else 90)
    cluster.resume("c") if absence == "paused" else cluster.heal()
    await cluster.until(
        lambda: "a running node is named" in cluster["d"].node.backend.unready_reason()
    )
    assert identity in cluster["a"].node.metadata.membership.nodes and cluster["c"].is_up


# An older copy.


@pytest.mark.parametrize("copied", ["stopped", "running"])
@pytest.mark.parametrize("end", ["stop", "kill"])
@story(seeds=2)
async def test_an_older_copy_is_refused_and_the_latest_then_starts_whole(cluster, copied, end):
    queues = await one_of_each(cluster, "c")
    if copied == "stopped":
        await cluster.stop("c")
    older = cluster.copy_directory("c")
    if copied == "stopped":
        await cluster.restart("c")
    await confirm_each(queues, 10)
    if end == "stop":
        await cluster.stop("c")
    else:
        await asyncio.sleep(2 * stamps.INTERVAL_S)
        cluster.kill("c")
    latest = cluster.copy_directory("c")
    cluster.restore_directory("c", older)
    for _ in range(2):
        assert "out of date" in await refusal_of(cluster, "c")
    await restart_with(cluster, "c", latest)
    await assert_whole(cluster, queues)


@story(seeds=3)
async def test_an_older_copy_elects_no_leader_that_lacks_what_it_promised_to_keep(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    older = cluster.copy_directory("b")
    cluster.cut("a", "c")
    await orders.confirm(10, via="a")
    await asyncio.sleep(1)
    cluster.power_cut("abc")
    cluster.heal()
    cluster.restore_directory("b", older)
    await cluster.start("c")
    assert "out of date" in await refusal_of(cluster, "b")
    await cluster.restart("a")
    assert len(await orders.drain(via="c")) == 10


@story()
async def test_a_peer_that_was_away_learns_from_another_what_a_node_has_written(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    cluster.kill("c")
    older = cluster.copy_directory("b")
    await orders.confirm(10, via="a")
    await cluster.stop("b")
    await cluster.restart("c")
    cluster.kill("a")
    cluster.restore_directory("b", older)
    assert "out of date" in await refusal_of(cluster, "b")


@story(nodes=1)
async def test_an_older_copy_of_the_only_disc_node_does_not_serve_alone(cluster):
    await cluster.join("b", node_type="ram")
    orders = await cluster.declare("orders", node="a")
    older = cluster.copy_directory("a")
    await orders.confirm(10)
    await cluster.stop("a")
    cluster.restore_directory("a", older)
    assert "out of date" in await refusal_of(cluster, "a")


@story()
async def test_an_older_copy_that_started_out_of_reach_is_refused_at_its_first_link(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    older = cluster.copy_directory("c")
    await orders.confirm(10, via="a")
    await cluster.stop("c")
    cluster.restore_directory("c", older)
    cluster.isolate("c")
    for _ in range(20):  # Starts raise its stamp, and must not make up for what it lacks.
        await cluster.start("c")
        await cluster.until(lambda: cluster["c"].node.links.in_service)
        cluster.kill("c")
    await cluster.start("c")
    await asyncio.sleep(5)
    cluster.heal()
    assert "out of date" in await cluster.until(lambda: cluster["c"].exit_reason)


@pytest.mark.parametrize("kind", ["mirrored", "quorum"])
@story(seeds=2)
async def test_a_replica_that_alone_went_back_in_time_is_rebuilt(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10, via="a")
    older, replica_id = cluster.copy_directory("c"), cluster.replica("c", "orders").log.replica_id
    await orders.confirm(10, via="a")
    await asyncio.sleep(1)
    cluster.kill("c")
    identity, disk = contents(cluster, "c")["node"], cluster["c"].disk
    cluster.restore_directory("c", older)
    disk.create("node")
    disk.write("node", 0, [identity])
    await cluster.restart("c")
    await asyncio.sleep(5)
    await cluster.until_shown("orders", synchronised=list("abc"))
    assert cluster.replica("c", "orders").log.replica_id != replica_id
    cluster.kill("a")
    assert len(await orders.drain(via="c")) == 20


@story()
async def test_a_backup_of_every_stopped_node_can_be_restored(cluster):
    queues = await one_of_each(cluster, "c")
    await cluster.stop("abc")
    backup = {name: cluster.copy_directory(name) for name in "abc"}
    await cluster.restart("abc")
    await cluster.call("queue.purge", name="quorum")
    await cluster.stop("abc")
    cluster.invariants.histories.clear()
    for name, image in backup.items():
        cluster.restore_directory(name, image)
    await cluster.restart("abc")
    for kind in KINDS:
        assert (await cluster.settled(kind))["messages"] == queues[0].confirmed


@story()
async def test_a_node_that_restarts_very_often_out_of_reach_is_taken_back(cluster, monkeypatch):
    monkeypatch.setattr(stamps, "RUNS_MAX", 3)
    cluster.isolate("c")
    for _ in range(5):
        cluster.kill("c")
        await cluster.start("c")
        await cluster.until(lambda: cluster["c"].node.links.in_service)
    cluster.heal()
    await cluster.ready()


# A second copy.


@pytest.mark.parametrize("advertise", ["x", "c"])
@pytest.mark.parametrize("reaches_original", [True, False])
@story(seeds=2)
async def test_a_clone_is_refused_and_the_original_is_unharmed(
    cluster, advertise, reaches_original
):
    queues = await one_of_each(cluster, "c")
    await asyncio.sleep(5)
    cluster.clone("c", "x", advertise=address_of(advertise))
    if not reaches_original:
        cluster.cut("x", "c")
    assert "is a copy: node 'c' is running at c:" in await refusal_of(cluster, "x")
    assert not cluster.logged("lost the link")
    await confirm_each(queues, 10)
    await cluster.restart("c")
    await assert_whole(cluster, queues)


@pytest.mark.parametrize("advertise", ["x", "c"])
@story(seeds=2)
async def test_a_clone_does_not_take_the_place_of_a_paused_original(cluster, advertise):
    queues = await one_of_each(cluster, "c")
    await asyncio.sleep(5)
    cluster.pause("c")
    cluster.clone("c", "x", advertise=address_of(advertise))
    await asyncio.sleep(2)
    await cluster.start("x")
    await asyncio.sleep(30)
    assert "has stopped at c:" in cluster["x"].node.backend.unready_reason()
    cluster.resume("c")
    await cluster.until(lambda: cluster["x"].exit_reason)
    await confirm_each(queues, 10)
    await assert_whole(cluster, queues)


@story(seeds=5)
async def test_one_of_two_copies_that_start_together_serves(cluster):
    queues = await one_of_each(cluster, "c")
    await cluster.stop("c")
    cluster.clone("c", "x")
    await asyncio.gather(cluster.start("c"), cluster.start("x"))
    await asyncio.sleep(5)
    assert cluster["c"].is_up != cluster["x"].is_up
    await assert_whole(cluster, queues)


@story()
async def test_a_directory_may_move_to_another_machine_and_the_one_left_is_refused(cluster):
    queues = await one_of_each(cluster, "c")
    await cluster.stop("c")
    cluster.clone("c", "x")
    await cluster.restart("x")
    await confirm_each(queues, 10)
    assert await refusal_of(cluster, "c")
    await assert_whole(cluster, queues)


@story()
async def test_an_idle_cluster_writes_no_stamps(cluster):
    await one_of_each(cluster, "c")
    await asyncio.sleep(10)
    before = [contents(cluster, name)["node"] for name in "abc"]
    await asyncio.sleep(30)
    assert [contents(cluster, name)["node"] for name in "abc"] == before


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
@story()
async def test_a_stamp_that_cannot_be_saved_stops_nothing_and_is_saved_later(cluster, code):
    queues = await one_of_each(cluster, "c")
    await asyncio.sleep(5)
    older = cluster.copy_directory("c")
    cluster["c"].disk.fail_next("write", code, path="^node")
    await confirm_each(queues, 10)
    await asyncio.sleep(2)
    assert cluster["c"].is_up and not cluster["c"].disk.is_failing
    cluster.kill("c")
    cluster.restore_directory("c", older)
    assert "out of date" in await refusal_of(cluster, "c")


@story(nodes=2)
async def test_a_removed_node_s_copy_from_a_time_alone_exits_before_it_leads(cluster):
    await cluster.call("node.remove", via="a", name="b")
    await cluster.until(lambda: not cluster["b"].is_up)
    alone = cluster.copy_directory("a")
    cluster.wipe("b")
    await cluster.start("b")
    await cluster.ready()
    await cluster.call("node.remove", via="b", name="a")
    await cluster.until(lambda: not cluster["a"].is_up)
    cluster.restore_directory("a", alone)
    leads_before = len(cluster.logged("leading", on="a"))
    await cluster.start("a")
    await cluster.until(lambda: not cluster["a"].is_up)
    assert "removed from its cluster" in cluster["a"].exit_reason
    assert len(cluster.logged("leading", on="a")) == leads_before
