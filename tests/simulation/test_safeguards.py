"""The checks bite: each story passes as the broker is, and fails with one safeguard cut out."""

import asyncio
import inspect
import sys
import textwrap
from unittest.mock import patch

import pytest

from broker.metadata.membership import Membership
from broker.peers.wire import MEMBERSHIP
from broker.queues.leader import intake
from broker.queues.replicated.producers import Producers
from broker.replication import messages
from broker.replication.leader import Leader
from broker.replication.replica import Replica
from broker.storage import journal_files
from broker.storage.journal import Journal
from broker.storage.log_end import LogEnd
from broker.storage.writer import Writer
from tests.simulator.cluster import simulate
from tests.simulator.invariants import reconciler_of


def rewritten(method, old, new):
    """Patch a method with its own source, changed in one place."""
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    assert source.count(old) == 1, f"{method.__qualname__} no longer says {old!r}"
    scope = {}
    exec(source.replace(old, new), vars(module), scope)
    class_name = method.__qualname__.rpartition(".")[0]
    owner = getattr(module, class_name) if class_name else module
    return patch.object(owner, method.__name__, scope[method.__name__])


async def power_fails_everywhere(cluster):
    orders = await cluster.declare("orders", type="quorum")
    await asyncio.sleep(2)  # The catalog checkpoints.
    for _ in range(5):  # A cut may happen to keep what was not synced.
        for _ in range(4):
            await orders.confirm(5)
        cluster.power_cut("abc")
        await cluster.start("abc")
    await orders.drain()


async def power_fails_after_large_batches(cluster):
    orders = await cluster.declare("orders", type="quorum")
    for _ in range(3):  # A power cut may happen to spare what was not synced.
        for _ in range(5):
            await orders.confirm(1, size=100_000)
        cluster.power_cut("abc")
        await cluster.start("abc")
    await orders.drain()


async def power_fails_after_a_rollover(cluster):
    orders, bills = [await cluster.declare(name, type="quorum") for name in ("orders", "bills")]
    await asyncio.sleep(2)  # The catalog checkpoints, and the queues get their directories.
    for name in "abc":
        cluster[name].node.stores.journal._file_bytes_max = 20_000
        cluster[name].host.spawn(call(cluster.replica(name, "orders").log.spill))
    await orders.confirm(5)
    while any("journal/0000000001.journal" in cluster[name].disk.paths() for name in "abc"):
        await bills.confirm(1, size=1000)
    cluster.power_cut("abc")
    await cluster.start("abc")
    await orders.drain()


async def a_voter_restarts_between_two_candidates(cluster):
    cluster.isolate("c")
    log = cluster["c"].replicas[MEMBERSHIP].log
    request = messages.Vote.kind, log.term + 5, 1, log.last_index + 9, log.term + 4
    for candidate in "ab":
        voter = cluster["c"].replicas[MEMBERSHIP]
        cluster["c"].host.spawn(call(voter.receive, cluster[candidate].node.id, request))
        await asyncio.sleep(0.1)
        cluster.power_cut("c")
        await cluster.start("c")
        await cluster.until(lambda: MEMBERSHIP in cluster["c"].replicas)
    assert cluster["c"].replicas[MEMBERSHIP].log.vote == cluster["a"].node.id


async def call(function, *arguments):
    function(*arguments)


async def an_old_entry_reaches_a_majority_and_is_overwritten(cluster):
    """Figure 8 of the Raft paper."""
    orders = await cluster.declare("orders", type="quorum", node="a")
    a, b, c = (cluster.replica(name, "orders") for name in "abc")
    receive = Replica.receive

    def hear_little(replica, node, message):
        if replica in (a, b, c) and message[0] == messages.PreVote.kind:
            return
        if replica in (a, b, c) and message[0] == messages.Append.kind:
            if replica is not c or message[1] != 3:
                return
            old_entries = [entry for entry in message[-1] if entry[1] < 3]
            message = (*message[:-1], old_entries)
        receive(replica, node, message)

    steps = [("a", lambda: a.leader.propose(b""))]
    steps += [(name, it.election.campaign) for name, it in (("b", b), ("a", a), ("b", b))]
    with patch.object(Replica, "receive", hear_little):
        for name, step in steps:
            cluster[name].host.spawn(call(step))
            await asyncio.sleep(0.1)
        assert b.leader.term == 4 and c.log.last_index == b.log.term_start(b.log.last_index - 1)
    await orders.confirm(5)
    await orders.drain()


async def a_dropped_mirrors_bid_arrives_late(cluster):
    ha = {"ha-mode": "nodes", "ha-params": ["a", "b"]}
    await cluster.call("policy.set", name="ha", pattern="orders", definition=ha)
    orders = await cluster.declare("orders", node="a")
    node, mirror = cluster["b"].node, cluster.replica("b", "orders")
    stale = node.metadata.membership.record_of(node.metadata.catalog.find_queue("/", "orders"))
    cluster.isolate("b", drop=True)
    await orders.confirm(10, via="a")
    cluster.kill("a")
    cluster.heal()
    await asyncio.sleep(5)
    await cluster["b"].host.spawn(reconciler_of(mirror).mirrors.take_over(stale, stale.mirrors[0]))
    await asyncio.sleep(1)
    await cluster.start("a")
    await orders.drain()


async def a_busy_leader_turns_away_one_batch_of_several(cluster):
    orders = await cluster.declare("orders", type="quorum", node="a")
    await orders.confirm(1, via="b")
    cluster.network.slow("a", "b", delay_s=0.5)
    for name in "abc":
        cluster[name].disk.latency_s = (0.05, 0.05)
    batches = []
    # The leader also spares itself the batches that follow, which would hide the log's own check.
    forgetful = rewritten(intake.Intake.offer, "if self._turned_away:", "if False:")
    with forgetful, patch.object(intake, "UNCOMMITTED_BYTES_MAX", 1000):
        for pause_s, size in (0.02, 2000), (0.2, 0), (0, 0):
            batches.append(asyncio.ensure_future(orders.publish(1, via="b", size=size)))
            await asyncio.sleep(pause_s)
        confirmed = sum(tally.confirmed for tally in await asyncio.gather(*batches))
    assert confirmed == 3, "a batch was overtaken"
    await orders.drain()


LOSS = "lacks committed entry|lost \\d+ confirmed"
SAFEGUARDS = {
    "the fsync before an acknowledgement": (
        power_fails_everywhere,
        (journal_files.write_frame, "        disk.sync(file.path)\n", ""),
        f"{LOSS}|journal is damaged",
    ),
    "the fsync of a batch that skips the journal": (
        power_fails_after_large_batches,
        (Writer._perform, "self.store.sync()", "pass"),
        f"{LOSS}|in neither its files nor the journal",
    ),
    "settling the logs before a journal file is deleted": (
        power_fails_after_a_rollover,
        (Journal._roll_over, "_unsettled = list(self._roll)", "_unsettled = []"),
        LOSS,
    ),
    "the durable vote": (
        a_voter_restarts_between_two_candidates,
        (LogEnd.set_vote, "self._add(Vote(term, vote))", "self._report_soon()"),
        "voted twice",
    ),
    "the current-term commit rule": (
        an_old_entry_reaches_a_majority_and_is_overwritten,
        (Leader.advance_commit, "self._log.term_at(index) == self.term", "True"),
        "lacks committed entry",
    ),
    "the mirror's epoch check": (
        a_dropped_mirrors_bid_arrives_late,
        (Membership._swap_record, "record.version == version + 1", "True"),
        "lacks committed entry",
    ),
    "the producer chain check": (
        a_busy_leader_turns_away_one_batch_of_several,
        (Producers.admit, "previous != chain_end", "False"),
        "overtaken",
    ),
}


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_story_fails_without(safeguard):
    tell, cut, breach = SAFEGUARDS[safeguard]
    simulate(tell, seed=1)
    with rewritten(*cut), pytest.raises(AssertionError, match=breach):
        simulate(tell, seed=1)
