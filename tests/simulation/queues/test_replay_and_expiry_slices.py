"""Replay and expiry give the loop a turn after each slice."""

import asyncio

from broker.queues.leader import timetable
from broker.queues.leader.expiry import Expiry
from broker.queues.replicated import table
from broker.queues.replicated.state import QueueState
from broker.replication import replica
from tests.simulation.steps.messages import numbered
from tests.simulator.cluster import story

SLICE = 8


def work_per_turn(monkeypatch, owner, name, weigh):
    """A list that gains the weight of the method's results for each turn in which it runs."""
    method, turns, is_open = getattr(owner, name), [], False

    def close_turn():
        nonlocal is_open
        is_open = False

    def counted(*arguments):
        nonlocal is_open
        if not is_open:
            is_open = True
            turns.append(0)
            asyncio.get_running_loop().call_soon(close_turn)
        result = method(*arguments)
        turns[-1] += weigh(result)
        return result

    monkeypatch.setattr(owner, name, counted)
    return turns


@story(nodes=1)
async def test_a_restart_replays_the_log_a_slice_at_a_time(cluster, monkeypatch):
    monkeypatch.setattr(replica, "APPLY_ENTRIES_MAX", SLICE)
    orders = await cluster.declare("orders", type="quorum")
    for _ in range(100):
        await orders.confirm(1)
    cluster.kill("a")
    turns = work_per_turn(monkeypatch, QueueState, "apply", lambda _: 1)
    await cluster.restart("a")
    await cluster.until_shown("orders", messages=100)
    assert sum(turns) >= 100
    assert max(turns) <= SLICE


@story(nodes=1)
async def test_a_backlog_that_is_due_at_once_expires_a_slice_at_a_time(cluster, monkeypatch):
    monkeypatch.setattr(table, "PAGE_BITS", 2)
    monkeypatch.setattr(timetable, "PAGES_PER_SLICE", SLICE // 4)
    turns = work_per_turn(monkeypatch, Expiry, "take_expired", len)
    await cluster.declare("orders", type="quorum", arguments={"x-message-ttl": 1000})
    await (await cluster.client()).queue("orders").publish_many(numbered(100))
    await cluster.until_shown("orders", messages=0)
    assert sum(turns) == 100
    assert max(turns) <= SLICE
