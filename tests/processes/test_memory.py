import pytest

from tests.benchmarks.brokers import resident_bytes
from tests.benchmarks.driver import Publisher, drive

LIMIT_BYTES = 115 << 20


@pytest.mark.parametrize(
    ("queue_type", "count", "size"),
    [
        ("quorum", 600_000, 1024),  # Over five times the limit.
        ("classic", 600_000, 1024),
        ("mirrored", 1_000_000, 16),
    ],
)
def test_memory_does_not_grow_with_the_bodies_in_a_backlog_or_at_its_restart(
    start_cluster, queue_type, count, size
):
    def queue_up(count):
        drive([Publisher(cluster.nodes[0].amqp_port, "backlog", size, 1000)], [], count=count)
        return [resident_bytes(node.process.pid) for node in cluster.nodes]

    cluster = start_cluster(memory_bytes_max=LIMIT_BYTES)
    cluster.call("queue.declare", name="backlog", type=queue_type, node="node1")
    warm, full = queue_up(100_000), queue_up(count - 100_000)
    assert max(after - before for before, after in zip(warm, full, strict=True)) < 30 << 20
    for node in cluster.nodes:
        node.kill()
    cluster.restart(*cluster.nodes)
    cluster.wait_queue("backlog", lambda shown: (shown["messages"] or 0) >= count)
    restarted = [resident_bytes(node.process.pid) for node in cluster.nodes]
    assert max(restarted) < min(max(warm) + (30 << 20), LIMIT_BYTES)
    cluster.call("queue.delete", name="backlog")
