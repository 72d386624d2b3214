"""What an operator does to a cluster: node types, joins, stops, removals and replicas."""

import asyncio
from collections import Counter
from random import Random

import pytest

from broker.client import BrokerError, PreconditionFailed, Unavailable
from broker.metadata import identity
from broker.storage.files import save_document
from broker.storage.replay import Replay
from tests.simulation.steps.disks import IN_SEGMENTS
from tests.simulator.cluster import address_of, story
from tests.simulator.disk import SimulatedDisk


async def start_with_one_disc_node(cluster):
    for name in "bc":
        cluster[name].settings["node_type"] = "ram"
    await cluster.start("abc")
    await cluster.ready()


async def members(cluster, via):
    return {n["name"]: n["type"] for n in (await cluster.call("status", via=via))["nodes"]}


def stores_catalog(cluster, name):
    """Whether a start would find it, in its directory or in the journal."""
    copy = SimulatedDisk(Random(0))
    copy.restore(cluster[name].disk.copy())
    return "replicas/catalog" in Replay(copy, 1 << 20).paths


@story(started=False)
async def test_a_ram_node_stores_messages_but_no_catalog(cluster):
    await start_with_one_disc_node(cluster)
    orders = await cluster.declare("orders", via="b")
    await orders.confirm(20, via="c")
    assert [stores_catalog(cluster, name) for name in "abc"] == [True, False, False]
    cluster.power_cut("abc")
    await cluster.start("bc")
    await asyncio.sleep(10)
    assert "disc nodes: waiting for a" in cluster["b"].node.backend.unready_reason()
    await cluster.start("a")
    assert len(await orders.drain()) == 20


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(started=False, seeds=2)
async def test_without_the_disc_node_queues_fail_over_but_nothing_is_declared(cluster, kind):
    await start_with_one_disc_node(cluster)
    orders = await cluster.declare("orders", type=kind, node="a")
    await orders.confirm(10)
    cluster.kill("a")
    await orders.confirm(10, via="b")
    client = await cluster.client("b", timeout=20)
    assert (await client.declare_queue("orders")).name == "orders"
    for change in client.declare_queue("new"), client.call("node.remove", name="c"):
        with pytest.raises(Unavailable, match="disc nodes: waiting for a"):
            await change
    cluster.add_machine("d", join=address_of("b"))
    await cluster.start("d")
    await cluster.until(lambda: "disc nodes" in cluster["d"].node.backend.unready_reason())
    cluster.kill("c")
    await cluster.restart("c")
    assert len(await orders.drain(via="c")) == 20
    await cluster.start("a")
    await cluster.ready("d")


@story(started=False)
async def test_the_last_disc_node_can_be_neither_removed_nor_made_ram(cluster):
    await start_with_one_disc_node(cluster)
    for operation, arguments in (
        ("node.remove", {"force": True}),
        ("node.set_type", {"type": "ram"}),
    ):
        with pytest.raises(PreconditionFailed, match="last disc node"):
            await cluster.call(operation, name="a", **arguments)


@story(started=False, seeds=2)
async def test_the_catalog_follows_a_change_of_node_types(cluster):
    await start_with_one_disc_node(cluster)
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(5)
    await cluster.call("node.set_type", name="b", type="disc")
    await cluster.call("node.set_type", name="a", type="ram")
    await cluster.until(lambda: not stores_catalog(cluster, "a"))
    cluster.power_cut("abc")
    await cluster.restart("bc")
    await cluster.declare("new", via="b")
    await cluster.restart("a")
    assert await members(cluster, "a") == {"a": "ram", "b": "disc", "c": "ram"}
    assert len(await orders.drain()) == 5


@story(started=False, seeds=3)
async def test_a_declare_returns_only_when_every_reachable_node_has_it(cluster):
    await start_with_one_disc_node(cluster)
    client = await cluster.client("b")
    for number in range(10):
        await client.declare_exchange(f"x{number}")
        assert all(cluster[n].node.metadata.catalog.find_exchange("/", f"x{number}") for n in "abc")


@story(seeds=3)
async def test_a_node_back_from_a_partition_routes_by_the_bindings_made_meanwhile(cluster):
    client, late = await cluster.client("a"), await cluster.client("c")
    await client.declare_exchange("news", type="fanout")
    cluster.isolate("c")
    await asyncio.sleep(3)
    queue = await client.declare_queue("inbox")
    await queue.bind("news")
    publish = cluster.background(late.exchange("news").publish(b"headline"))
    await asyncio.sleep(2)
    cluster.heal()
    await publish
    assert (await queue.get()).body == b"headline"


@story(nodes=1, seeds=2)
async def test_a_quorum_queue_grows_to_its_size_as_nodes_join(cluster):
    orders = await cluster.declare(
        "orders", type="quorum", arguments={"x-quorum-initial-group-size": 3}
    )
    await orders.confirm(50)
    async with orders.publishing(via="a"):
        for name in "bc":
            await cluster.join(name)
        await cluster.until_shown("orders", synchronised=list("abc"))
        await cluster.join("d")
        await asyncio.sleep(5)
        await cluster.until_shown("orders", members=list("abc"))
    cluster.power_cut("a")
    assert len(await orders.drain(via="d")) == orders.confirmed


@story()
async def test_a_joiner_may_not_take_a_running_nodes_name(cluster):
    cluster.add_machine("d", join=address_of("a"))
    cluster["d"].settings["name"] = "b"
    await cluster.start("d")
    await cluster.until(
        lambda: "running node is named 'b'" in cluster["d"].node.backend.unready_reason()
    )
    await cluster.declare("still-fine", type="quorum")


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(seeds=2)
async def test_a_node_leaves_service_and_returns_with_its_process_up(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    async with orders.publishing():
        await cluster.call("node.stop", name="a", via="a")
        status = await cluster.call("status", via="a")
        assert (status["ready"], status["reason"]) == (False, "this node is out of service")
        assert await cluster.leader_of("orders", via="b") != "a"
        await asyncio.sleep(1)  # Its links are made anew.
        await cluster.call("node.start", name="a", via="b")
        await cluster.until_shown("orders", synchronised=list("abc"))
    assert cluster["a"].starts == 1
    assert len(await orders.drain(via="a")) == orders.confirmed


@pytest.mark.parametrize("kind", ["quorum", "mirrored"])
@story(seeds=3)
async def test_a_rolling_restart_under_load_fails_no_publish(cluster, kind):
    orders = await cluster.declare("orders", type=kind)
    stopping, sent = asyncio.Event(), 0

    async def publish():
        nonlocal sent
        while not stopping.is_set():
            await orders.confirm(20)
            sent += 20
            await asyncio.sleep(0.01)

    publisher = cluster.background(publish())
    for name in "abc":
        await cluster.restart(name)
        await cluster.until_shown("orders", synchronised=list("abc"))
    stopping.set()
    await publisher
    assert len(await orders.drain()) == sent


@pytest.mark.parametrize("running", [True, False])
@story(nodes=4, seeds=2)
async def test_a_removed_nodes_replicas_are_replaced(cluster, running):
    ha = {"ha-mode": "exactly", "ha-params": 2}
    await cluster.call("policy.set", name="ha", pattern="^mirrored", definition=ha)
    size = {"x-quorum-initial-group-size": 3}
    queues = [
        await cluster.declare("quorum", type="quorum", node="a", arguments=size),
        await cluster.declare("mirrored", node="a"),
    ]
    for queue in queues:
        await queue.confirm(30, via="b")
    if not running:
        cluster.kill("a")
    assert await cluster.call("node.remove", name="a", via="b") == {"warnings": []}
    assert list(await members(cluster, "b")) == list("bcd")
    await cluster.until_shown("quorum", via="b", members=list("bcd"), synchronised=list("bcd"))
    await cluster.until_shown("mirrored", lambda q: len(q["members"]) == 2, via="b")
    if not running:
        await cluster.start("a")
    await cluster.until(lambda: not cluster["a"].is_up)
    assert "removed" in cluster["a"].exit_reason
    for queue in queues:
        assert len(await queue.drain(via="b")) == 30


@pytest.mark.parametrize("operation", ["node.remove", "node.reset"])
@pytest.mark.parametrize("force", [False, True])
@story(seeds=2)
async def test_a_running_node_moves_its_classic_queues_as_it_goes(cluster, operation, force):
    queues = [await cluster.declare(f"q{n}", node="c", durable=bool(n)) for n in range(3)]
    for queue in queues:
        await queue.confirm(100, via="a", size=1000)
    async with queues[1].publishing(via="a"):
        assert await cluster.call(operation, name="c", force=force, via="a") == {"warnings": []}
    for queue in queues:
        await cluster.until_shown(queue.name, lambda it: it["members"] in (["a"], ["b"]), via="a")
        assert len(await queue.drain(via="a")) == queue.confirmed >= 100


@IN_SEGMENTS
@pytest.mark.parametrize("fault", ["dead", "out of service", "damaged"])
@story()
async def test_destroying_a_last_copy_takes_force(cluster, fault):
    await cluster.declare("precious", node="c")
    if fault == "out of service":
        await cluster.call("node.stop", name="c", via="a")
    else:
        cluster.kill("c")
    if fault == "damaged":
        cluster["c"].disk.create(cluster.directory("precious") + "/manifest")
        await cluster.restart("c")
    with pytest.raises(PreconditionFailed, match=r"'precious'.*--force"):
        await cluster.call("node.remove", name="c", via="a")
    result = await cluster.call("node.remove", name="c", force=True, via="a")
    assert "deleted queue 'precious'" in result["warnings"][0]
    assert await cluster.call("queue.list", via="a") == []


@story()
async def test_a_reset_node_is_empty_and_alone_and_can_join_again(cluster):
    orders = await cluster.declare("orders", type="quorum", node="c")
    await orders.confirm(10, via="a")
    await cluster.call("node.reset", name="c", via="a")

    async def is_alone():
        return await members(cluster, "c") == {"c": "disc"}

    await cluster.until(is_alone)
    assert await cluster.call("queue.list", via="c") == [] and not cluster.queue_files("c")
    assert list(await members(cluster, "a")) == ["a", "b"]
    await cluster.restart("c")
    await cluster.until_shown("orders", via="c", synchronised=list("abc"))
    assert len(await orders.drain(via="a")) == 10


@IN_SEGMENTS
@story()
async def test_a_reset_that_a_crash_cut_short_is_finished_at_the_next_start(cluster):
    orders = await cluster.declare("orders", node="c")
    await orders.confirm(10)
    await cluster.stop("c")
    disk = cluster["c"].disk
    assert cluster.queue_files("c")
    save_document(disk, identity.PATH, vars(identity.Identity("new", "c", was_reset=True)))
    await cluster.start("c")
    assert not cluster.queue_files("c")


@story()
async def test_a_reset_node_that_another_has_joined_keeps_its_new_cluster(cluster):
    await cluster.call("node.reset", name="c", via="a")

    async def is_alone():
        return list(await members(cluster, "c")) == ["c"]

    await cluster.until(is_alone)
    await cluster.join("d", via="c")
    await cluster.call("vhost.add", name="shop", via="c")
    await cluster.restart("c")
    assert list(await members(cluster, "c")) == ["c", "d"]
    assert "shop" in [vhost["name"] for vhost in await cluster.call("vhost.list", via="c")]


@pytest.mark.parametrize("restarted", [False, True])
@story(seeds=2)
async def test_a_lone_survivor_recovers_from_a_lost_majority_only_by_force(cluster, restarted):
    queues = [await cluster.declare(kind, type=kind, node="b") for kind in ("quorum", "mirrored")]
    for queue in queues:
        await queue.confirm(20, via="a")
    await asyncio.sleep(3)
    cluster.power_cut("bc")
    if restarted:
        cluster.power_cut("a")
        await cluster.start("a")
    await asyncio.sleep(3)
    with pytest.raises(BrokerError, match="--force"):
        await cluster.call("node.remove", name="b", via="a")
    result = await cluster.call("node.remove", name="b", force=True, via="a")
    assert any("may be lost" in warning for warning in result["warnings"])
    await cluster.call("node.remove", name="c", force=True, via="a")
    await cluster.join("d")
    for queue in queues:
        await cluster.until_shown(queue.name, via="a", synchronised=["a", "d"])
        await queue.confirm(5, via="d")
        assert len(await queue.drain(via="a")) == 25


@story(started=False)
async def test_ram_nodes_recover_the_catalog_when_the_only_disc_node_is_lost(cluster):
    await start_with_one_disc_node(cluster)
    orders = await cluster.declare("orders", type="quorum")
    await orders.confirm(10, via="b")
    cluster.power_cut("a")
    await asyncio.sleep(3)
    await cluster.call("node.remove", name="a", force=True, via="b")
    await cluster.declare("new", via="b")
    cluster.power_cut("bc")
    await cluster.restart("bc")
    assert len(await orders.drain(via="c")) == 10


@story(nodes=4, seeds=2)
async def test_members_are_added_and_removed_under_traffic(cluster):
    size = {"x-quorum-initial-group-size": 1}
    orders = await cluster.declare("orders", type="quorum", node="a", arguments=size)
    async with orders.publishing():
        for name in "bcd":
            await cluster.call("queue.add_member", name="orders", node=name)
        await cluster.until_shown("orders", synchronised=list("abcd"))
        for name in "abc":
            await cluster.call("queue.remove_member", name="orders", node=name)
        with pytest.raises(PreconditionFailed, match="no member"):
            await cluster.call("queue.remove_member", name="orders", node="d")
    await asyncio.sleep(10)
    await cluster.until_shown("orders", members=["d"], leader="d")
    assert len(await orders.drain()) == orders.confirmed


@story()
async def test_rebalance_evens_out_leaders_and_masters(cluster):
    for number in range(6):
        await cluster.declare(f"q{number}", type=("quorum", "mirrored")[number % 2], node="a")
    assert len(await cluster.call("queue.rebalance")) == 4
    assert Counter(q["leader"] for q in await cluster.call("queue.list")) == dict.fromkeys("abc", 2)
    assert await cluster.call("queue.rebalance") == []


@story(nodes=2)
async def test_one_of_two_nodes_goes_on_serving_its_classic_queues(cluster):
    orders = await cluster.declare("orders", node="a")
    cluster.kill("b")
    await asyncio.sleep(5)
    await orders.confirm(5, via="a")
    assert len(await orders.drain(via="a")) == 5


@pytest.mark.parametrize("after_s", [0.4, 0.5, 0.6])
@story()
async def test_a_node_that_enters_service_during_a_handshake_is_seen_to_serve(cluster, after_s):
    for name in "bc":
        cluster.network.slow(name, "a", delay_s=0.15)
    client = await cluster.client("a")
    await client.call("node.stop", name="a")
    await asyncio.sleep(after_s)
    await client.call("node.start", name="a")
    await asyncio.sleep(5)
    for name in "bc":
        assert all(node["in_service"] for node in (await cluster.call("status", via=name))["nodes"])
