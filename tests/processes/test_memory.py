from tests.benchmarks.brokers import resident_bytes
from tests.benchmarks.driver import Publisher, drive


def test_memory_does_not_grow_with_the_bodies_in_a_backlog_or_at_its_restart(cluster):
    def queue_up(count):
        drive([Publisher(cluster.nodes[0].amqp_port, "backlog", 1024, 1000)], [], count=count)
        return [resident_bytes(node.process.pid) for node in cluster.nodes]

    cluster.call("queue.declare", name="backlog", type="quorum", node="node1")
    warm, full = queue_up(100_000), queue_up(500_000)
    assert max(after - before for before, after in zip(warm, full, strict=True)) < 30 << 20
    for node in cluster.nodes:
        node.kill()
    cluster.restart(*cluster.nodes)
    cluster.wait_queue("backlog", lambda shown: (shown["messages"] or 0) >= 600_000)
    restarted = [resident_bytes(node.process.pid) for node in cluster.nodes]
    assert max(restarted) < max(warm) + (30 << 20)
    cluster.call("queue.delete", name="backlog")
