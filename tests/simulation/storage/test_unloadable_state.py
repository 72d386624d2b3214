"""A replica whose files open, but whose state cannot be loaded."""

from unittest.mock import patch

from broker.replication.replica import Replica
from tests.simulator.cluster import story


@story(nodes=1)
async def test_a_replica_that_cannot_start_lets_go_of_the_journal(cluster):
    orders = await cluster.declare("orders")
    await orders.confirm(10)
    path, start = cluster.directory("orders"), Replica.__init__

    def fail_for_a_queue(self, host, *rest):
        if host.group > 0:
            raise ValueError("its state cannot be loaded")
        start(self, host, *rest)

    cluster.expect_traceback("cannot be loaded")
    cluster.kill("a")
    with patch.object(Replica, "__init__", fail_for_a_queue):
        await cluster.restart("a")
        await cluster.until(lambda: cluster["a"].node.replicas.fenced)
    assert path not in cluster["a"].node.stores.journal._logs
    await cluster.restart("a")
    assert len(await orders.drain()) == 10
