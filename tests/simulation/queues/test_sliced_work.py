"""Work on a whole backlog goes a slice at a time, and comes to the same as if it did not."""

import asyncio

import pytest

from broker.hosting import led_queue
from broker.queues.leader import backlog, overflow
from broker.queues.leader.waiting import Waiting
from broker.queues.replicated import table
from broker.queues.replicated.state import QueueState
from tests.simulator.cluster import story
from tests.simulator.upheavals import bodies, declare, numbered, publish_each, take_all

SLICE = 8
SENT = numbered(100)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """Fails the story if more than a slice is inherited or removed at once."""
    monkeypatch.setattr(table, "PAGE_BITS", 2)
    monkeypatch.setattr(table, "PAGES_PER_SLICE", 2)
    for module in backlog, overflow, led_queue:
        monkeypatch.setattr(module, "MESSAGES_PER_SLICE", SLICE)

    def limited(method):
        def checked(self, numbers):
            assert len(numbers) <= SLICE
            return method(self, numbers)

        return checked

    monkeypatch.setattr(Waiting, "inherit", limited(Waiting.inherit))
    monkeypatch.setattr(QueueState, "_dequeue", limited(QueueState._dequeue))


@story()
async def test_a_new_leader_serves_only_once_it_knows_the_whole_backlog(cluster):
    work = await declare(cluster, "quorum")
    await work.publish_many(SENT, order_key="k")
    await work.publish(b"urgent", priority=9)
    held = await work.get(), await work.get()
    await work.publish(b"last", priority=9)
    cluster.kill("a")
    assert (await work.get()).body == b"last"
    assert await work.get() is None
    await held[1].ack()
    assert await bodies(work) == b"".join(SENT[1:])


@story(nodes=2)
async def test_a_restart_drops_every_transient_message(cluster):
    work = await declare(cluster, "classic")
    await publish_each(work, [(body, {"persistent": n % 2 == 0}) for n, body in enumerate(SENT)])
    await cluster.restart("a")
    await cluster.leader_of("work")
    assert [message.body for message in await work.peek(100)] == SENT[::2]


@story()
async def test_a_purge_lets_nothing_of_a_key_slip_out(cluster):
    work = await declare(cluster, "quorum", retry_backoff=[60_000])
    await work.publish_many(SENT, order_key="k")
    await (await work.get()).nack()
    taking = cluster.background(take_all(work))
    await asyncio.sleep(0.1)
    assert await work.purge() == len(SENT)
    assert await taking == []


@pytest.mark.parametrize("limit", [{"max-length": 3}, {"max-length-bytes": 9}])
@story()
async def test_a_new_limit_trims_a_backlog_to_size(cluster, limit):
    work = await declare(cluster, "quorum")
    await work.publish_many(SENT)
    await cluster.call("policy.set", name="p", pattern="work", definition=limit)
    await cluster.until_shown("work", messages=3)
    assert await bodies(work) == b"97 98 99 "
