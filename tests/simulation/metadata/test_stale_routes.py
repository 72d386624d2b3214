"""A node that has missed a binding must not confirm, as unroutable, what it would take."""

import asyncio
import json

import pytest

from broker.client import Unavailable
from broker.peers import wire
from tests.simulator.cluster import story


async def prepare(cluster):
    """The catalog's leader, a node that follows it, an unbound queue, and that node's exchange."""
    leader = next(n for n in cluster.names if cluster[n].node.directory.leads(wire.CATALOG))
    third, late = cluster.others(leader)
    client = await cluster.client(third)
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node=third)
    news = (await cluster.client(late)).exchange("news")
    await news.publish(b"before the binding")
    return leader, late, inbox, news


async def check_that_nothing_is_dropped(news, inbox):
    """For a node that may never serve again, and so may never answer."""
    publishing = asyncio.ensure_future(news.publish(b"1"))
    await asyncio.sleep(2)
    assert not publishing.done() or publishing.exception() or (await inbox.show())["messages"]
    publishing.cancel()


async def check_that_a_confirm_is_true(cluster, publishing, inbox):
    await asyncio.sleep(2)
    cluster.heal()
    await publishing
    assert (await inbox.show())["messages"] == 1


@story(seeds=6)
async def test_a_node_that_was_frozen_routes_by_the_bindings_made_meanwhile(cluster):
    _, late, inbox, news = await prepare(cluster)
    cluster.pause(late)
    await asyncio.sleep(2)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await asyncio.sleep(0.1)
    cluster.resume(late)
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=6)
async def test_a_node_that_has_yet_to_notice_a_partition_does_not_route_by_old_bindings(cluster):
    _, late, inbox, news = await prepare(cluster)
    await asyncio.sleep(cluster.random.random())
    cluster.isolate(late)
    await inbox.bind("news")
    await check_that_a_confirm_is_true(
        cluster, cluster.background(news.publish(b"headline")), inbox
    )


@story(seeds=6)
async def test_a_binding_reaches_a_node_that_is_cut_off_from_the_catalogs_leader_alone(cluster):
    leader, late, inbox, news = await prepare(cluster)
    cluster.cut(leader, late)
    await asyncio.sleep(3)
    await inbox.bind("news")
    await check_that_a_confirm_is_true(
        cluster, cluster.background(news.publish(b"headline")), inbox
    )


@story(seeds=6)
async def test_a_binding_waits_for_a_node_that_has_just_lost_its_last_link(cluster):
    leader, late, inbox, news = await prepare(cluster)
    cluster.cut(leader, late)
    await asyncio.sleep(3 + cluster.random.random())
    cluster.isolate(late)
    await inbox.bind("news")
    await check_that_a_confirm_is_true(
        cluster, cluster.background(news.publish(b"headline")), inbox
    )


@story(seeds=6)
async def test_a_node_that_was_frozen_does_not_take_a_removed_binding_for_present(cluster):
    await cluster.declare("orders", type="quorum", node="b")
    here, there = await cluster.client("a"), await cluster.client("b")
    await here.queue("orders").bind("amq.direct")
    cluster.pause("a")
    await there.queue("orders").unbind("amq.direct")
    binding = cluster.background(here.queue("orders").bind("amq.direct"))
    await asyncio.sleep(0.05)
    cluster.resume("a")
    await binding
    await here.exchange("amq.direct").publish(b"1")
    assert (await there.queue("orders").show())["messages"] == 1


@story(seeds=6)
async def test_a_node_that_was_frozen_does_not_take_a_deleted_exchange_for_present(cluster):
    here, there = await cluster.client("a"), await cluster.client("b")
    await here.declare_exchange("news")
    cluster.pause("a")
    await there.call("exchange.delete", name="news")
    declaring = cluster.background(here.declare_exchange("news"))
    await asyncio.sleep(0.05)
    cluster.resume("a")
    await declaring
    assert "news" in [exchange["name"] for exchange in await there.call("exchange.list")]


@pytest.mark.parametrize("frozen_s", [0.95, 1.5], ids=["links kept", "links lost"])
@story(seeds=3)
async def test_a_node_that_keeps_freezing_takes_publishes_in_between(cluster, frozen_s):
    await cluster.declare("orders", type="classic", node="a")
    orders = (await cluster.client("a")).queue("orders")
    for _ in range(3):
        cluster.pause("a")
        await asyncio.sleep(frozen_s)
        publishing = cluster.background(orders.publish(b"1"))
        cluster.resume("a")
        await cluster.until(publishing.done, within_s=1)
        await asyncio.sleep(0.1)


@story(seeds=3)
async def test_a_node_that_was_frozen_drops_no_publish_by_a_limit_lifted_meanwhile(cluster):
    await cluster.declare("orders", node="c")
    await cluster.call("policy.set", name="short", pattern="orders", definition={"max-length": 5})
    orders = (await cluster.client("a")).queue("orders")
    await orders.publish(b"1")
    cluster.pause("c")
    await asyncio.sleep(3)
    await cluster.call("policy.delete", via="a", name="short")
    publishes = [cluster.background(orders.publish(b"1")) for _ in range(20)]
    await asyncio.sleep(1)
    for name in "ab":  # Fetching the change then takes longer than storing the messages.
        cluster.network.slow(name, "c", delay_s=0.005)
        cluster.network.slow("c", name, delay_s=0.005)
    cluster.resume("c")
    await asyncio.gather(*publishes)
    assert (await orders.show())["messages"] == 21


@pytest.mark.parametrize("what", ["binding", "queue"])
@story(seeds=2)
async def test_a_repeated_declaration_waits_for_the_nodes_that_the_first_one_does(cluster, what):
    leader, late, inbox, news = await prepare(cluster)
    first, second = await cluster.client(leader), await cluster.client(leader)
    if what == "queue":
        inbox, news = first.queue("new"), (await cluster.client(late)).exchange("")
        await news.publish(b"before the queue", routing_key="new")

    async def declare(client):
        if what == "queue":
            await client.declare_queue("new", node=leader)
        else:
            await client.queue("inbox").bind("news")

    cluster.isolate(late)
    cluster.background(declare(first))
    await asyncio.sleep(0.1)
    await declare(second)
    publishing = cluster.background(news.publish(b"headline", routing_key="new"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(peer_silence_s=6, operation_timeout_s=30)
async def test_a_binding_waits_for_as_long_as_a_silent_node_may_hold_the_lease(cluster):
    _, late, inbox, news = await prepare(cluster)
    cluster.isolate(late)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=2)
async def test_a_binding_waits_for_a_node_whose_relay_dies(cluster):
    leader, late, inbox, news = await prepare(cluster)
    relay = cluster.others(leader + late)
    client = await cluster.client(leader)
    cluster.cut(leader, late)
    await asyncio.sleep(3)
    cluster.isolate(late)
    binding = cluster.background(client.queue("inbox").bind("news"))
    await asyncio.sleep(0.1)
    cluster.kill(relay)
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    await cluster.start(relay)
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(nodes=5, seeds=2)
async def test_no_binding_is_reported_that_a_majority_is_too_far_away_to_hear_of(cluster):
    for name in "bcde":
        await cluster.call("node.set_type", via="a", name=name, type="ram")
    await cluster.until(lambda: len(cluster["a"].replicas[wire.CATALOG].roster.members) == 1)
    client = await cluster.client("b")
    await client.declare_exchange("news", type="fanout")
    inbox = await client.declare_queue("inbox", node="c")
    news = (await cluster.client("e")).exchange("news")
    await news.publish(b"before the binding")
    cluster.cut("a", "cde")
    cluster.cut("b", "de")
    await asyncio.sleep(3)
    with pytest.raises(Unavailable):  # It is relayed as far as c, and e holds the lease.
        await inbox.bind("news", timeout=15)
    await inbox.bind("news")  # The repeat starts from b, and so reaches e.
    await check_that_a_confirm_is_true(
        cluster, cluster.background(news.publish(b"headline")), inbox
    )


@pytest.mark.parametrize("is_relayed", [False, True], ids=["direct", "relayed"])
@story(seeds=2)
async def test_an_import_waits_for_a_node_that_is_slow_to_receive_it(cluster, is_relayed):
    leader, late, inbox, news = await prepare(cluster)
    client = await cluster.client(leader)
    if is_relayed:
        cluster.cut(leader, late)
        await asyncio.sleep(3)
    for name in cluster.others(late):
        cluster.network.slow(name, late, bytes_per_s=100_000)
    binding = {"source": "news", "destination": "inbox", "destination_type": "queue"}
    bindings = [binding | {"arguments": {"note": f"{n:02}" * 25_000}} for n in range(15)]
    document = json.dumps({"bindings": bindings}).encode()
    await client.call("definitions.import", document=document, vhost_only=True)
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@pytest.mark.parametrize("fault", ["one way", "pause"])
@story(seeds=3)
async def test_a_binding_waits_for_a_node_that_notices_a_partition_late(cluster, fault):
    _, late, inbox, news = await prepare(cluster)
    if fault == "pause":
        cluster.pause(late)
    else:
        cluster.cut(late, cluster.others(late), one_way=True)
    await asyncio.sleep(0.75)
    cluster.isolate(late)
    if fault == "pause":
        cluster.resume(late)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=3)
async def test_a_node_that_is_slow_to_count_a_silence_does_not_route_by_old_bindings(cluster):
    _, late, inbox, news = await prepare(cluster)
    cluster.isolate(late)
    binding = cluster.background(inbox.bind("news"))
    while not binding.done():
        cluster.pause(late)
        await asyncio.sleep(0.7)  # Too short to count as standing still.
        cluster.resume(late)
        await asyncio.sleep(0.005)
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=3)
async def test_a_slow_node_routes_nothing_in_the_turn_in_which_it_drops_its_links(cluster):
    _, late, inbox, news = await prepare(cluster)
    cluster.isolate(late)
    binding = cluster.background(inbox.bind("news"))
    publishes = []
    while cluster[late].node.links.peers:
        cluster.pause(late)
        await asyncio.sleep(0.35)
        if binding.done():
            publishes.append(cluster.background(news.publish(b"headline")))
        await asyncio.sleep(0.01)
        cluster.resume(late)
        await asyncio.sleep(0)  # It runs for one turn.
    cluster.heal()
    await asyncio.gather(binding, *publishes)
    assert (await inbox.show())["messages"] == len(publishes) > 0


@story(seeds=2)
async def test_a_heartbeat_that_waited_out_a_pause_does_not_prolong_the_lease(cluster):
    _, late, inbox, news = await prepare(cluster)
    cluster.cut(late, cluster.others(late), one_way=True)
    await asyncio.sleep(0.8)
    cluster.pause(late)
    await asyncio.sleep(0.15)
    cluster.isolate(late)
    binding = cluster.background(inbox.bind("news"))
    await asyncio.sleep(0.63)  # Too short to count as standing still.
    cluster.resume(late)
    await binding
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)


@story(seeds=2)
async def test_a_repeated_declaration_of_an_exchange_waits_as_the_first_one_does(cluster):
    leader, late, inbox, _ = await prepare(cluster)
    await inbox.bind("news")
    first, second = await cluster.client(leader), await cluster.client(leader)
    there = await cluster.client(late)
    work = await there.declare_queue(
        "work", node=late, arguments={"x-dead-letter-exchange": "dead"}
    )
    await work.publish(b"job")
    message = await work.get()
    arguments = {"alternate-exchange": "news"}
    cluster.isolate(late)
    cluster.background(first.call("exchange.declare", name="dead", arguments=arguments))
    await asyncio.sleep(0.1)
    await second.call("exchange.declare", name="dead", arguments=arguments)
    await message.nack(requeue=False)
    await asyncio.sleep(2)
    cluster.heal()
    await cluster.until_shown("inbox", via=leader, within_s=10, messages=1)


@story()
async def test_a_change_that_a_slow_node_holds_up_does_not_blame_the_majority(cluster):
    leader, late, _, _ = await prepare(cluster)
    client = await cluster.client(leader)
    for name in cluster.others(late):
        cluster.network.slow(name, late, bytes_per_s=100_000)
    binding = {"source": "news", "destination": "inbox", "destination_type": "queue"}
    bindings = [binding | {"arguments": {"note": f"{n:02}" * 25_000}} for n in range(40)]
    document = json.dumps({"bindings": bindings}).encode()
    with pytest.raises(Unavailable, match="may yet take effect"):
        await client.call("definitions.import", document=document, vhost_only=True, timeout=15)


@story(seeds=2)
async def test_a_binding_waits_for_a_node_whose_firewall_makes_it_look_gone(cluster):
    _, late, inbox, news = await prepare(cluster)
    for name in cluster.others(late):
        cluster.network.refuse(name, late)
    await inbox.bind("news")
    publishing = cluster.background(news.publish(b"headline"))
    await check_that_a_confirm_is_true(cluster, publishing, inbox)
