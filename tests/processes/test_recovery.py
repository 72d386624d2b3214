"""The commands for a queue whose copies are incomplete or damaged."""

import signal

from tests.processes.harness import error_line, spawn_broker
from tests.processes.load import assert_holds, publish, take


def test_ctrl_c_cancels_a_sync_and_another_completes_it(start_cluster):
    cluster = start_cluster(nodes=2, peer_silence_s=60)
    master, mirror = cluster.nodes
    master.call("queue.declare", name="orders")
    publish(master.url, "orders", range(1000))
    manual = {"ha-mode": "all", "ha-sync-mode": "manual"}
    master.call("policy.set", name="ha", pattern="", definition=manual)
    cluster.wait_queue("orders", lambda shown: mirror.name in shown["online"])

    mirror.freeze()  # So that the sync cannot end by itself.
    with spawn_broker("queue", "sync", "orders", "--url", master.url) as command:
        try:
            cluster.wait_queue("orders", lambda shown: shown["syncing"])
        finally:
            command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
    cluster.wait_queue("orders", syncing={})
    mirror.thaw()

    assert len(cluster.json("queue", "sync", "orders")["synchronised"]) == 2
    assert_holds(cluster, "orders", range(1000))


def test_repair_salvages_a_damaged_only_copy(start_cluster):
    cluster = start_cluster(nodes=1)
    (node,) = cluster.nodes
    cluster.call("queue.declare", name="orders")
    for start in range(1000, 1100, 10):
        publish(node.url, "orders", range(start, start + 10))
    node.stop()
    (file,) = [path for path in node.data_dir.rglob("0*.*") if b"1055" in path.read_bytes()]
    file.write_bytes(file.read_bytes().replace(b"1055", b"oops"))

    cluster.restart(node)
    assert "repair" in error_line(cluster.run("consume", "orders", "--count", 100))
    assert b"down" in cluster.output("queue", "list")
    assert "--accept-loss" in error_line(cluster.run("queue", "repair", "orders"))
    assert cluster.json("queue", "repair", "orders", "--accept-loss")["messages"] == 90
    assert take(node.url, "orders", 90) == [*range(1000, 1050), *range(1060, 1100)]
