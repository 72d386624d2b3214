"""A copy that took another's place is kept, and the one that it replaced never serves again."""

import errno
from contextlib import suppress
from unittest.mock import patch

import pytest

from broker.client import BrokerError
from tests.simulation.cluster import story
from tests.simulation.invariants import group_of
from tests.simulation.traffic import Traffic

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
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch.object(cluster["a"].disk, "make_directory", side_effect=full):
        with suppress(BrokerError):
            await cluster.call("queue.declare", name="orders", node="a")
        assert cluster.logged("fenced", on="a")
    await cluster.call("queue.repair", name="orders", accept_loss=True)
    orders = Traffic(cluster, "orders")
    await orders.confirm(10)
    await cluster.restart("a")
    assert len(await orders.drain()) == 10
