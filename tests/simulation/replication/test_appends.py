"""What an append waits for, and what it does not."""

import asyncio

from tests.simulation.steps.replicas import confirm_everywhere
from tests.simulator.cluster import story
from tests.simulator.upheavals import replicated


async def level_queue(cluster, kind):
    orders = await cluster.declare("orders", type=kind, node="a")
    await confirm_everywhere(cluster, orders, 1)
    return orders, {name: cluster.replica(name, "orders") for name in "abc"}


@story()
async def test_a_follower_accepts_nothing_until_the_new_term_is_on_its_disk(cluster):
    _, replicas = await level_queue(cluster, "quorum")
    cluster["c"].disk.stall()
    cluster["a"].host.call(replicas["a"].leader.hand_over, cluster["b"].node.id)
    await cluster.until(lambda: replicas["c"].leader_node == cluster["b"].node.id)
    await asyncio.sleep(0.5)
    follower, log = replicas["b"].leader.progress[cluster["c"].node.id], replicas["c"].log
    assert log.durable_term < log.term
    assert follower.match_index == 0
    cluster["c"].disk.resume()
    await cluster.until(lambda: follower.match_index == replicas["b"].log.last_index)


@replicated
@story()
async def test_followers_write_an_entry_while_the_leader_is_still_writing_it(cluster, kind):
    orders, replicas = await level_queue(cluster, kind)
    cluster["a"].disk.stall()
    publishing = cluster.background(orders.confirm(1, via="a"))
    await asyncio.sleep(0.5)
    own = replicas["a"].log
    assert own.durable_index < own.last_index
    assert [replicas[name].log.durable_index for name in "bc"] == [own.last_index] * 2
    assert publishing.done() == (kind == "quorum")  # The followers are a majority.
    cluster["a"].disk.resume()
    await publishing


@replicated
@story()
async def test_an_append_does_not_wait_for_the_answer_to_the_one_before(cluster, kind):
    orders, replicas = await level_queue(cluster, kind)
    before, publishing = replicas["a"].log.last_index, []
    for name in "bc":
        cluster[name].disk.stall()
    for _ in range(5):
        publishing.append(cluster.background(orders.confirm(1)))
        await asyncio.sleep(0.1)
    assert [follower.match_index for follower in replicas["a"].leader.progress.values()] == [
        before
    ] * 2
    assert [replicas[name].log.last_index for name in "bc"] == [before + 5] * 2
    for name in "bc":
        cluster[name].disk.resume()
    await asyncio.gather(*publishing)
