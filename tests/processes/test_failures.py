"""Real processes, killed and frozen."""

import signal

import pytest

from broker.local_cluster import url_of
from tests.processes.harness import error_line, wait_until
from tests.processes.load import Load, assert_holds, publish, take


def declare(cluster, name, type, replicas=3):
    """A queue that node1 leads, with all its replicas in place."""
    cluster.call("queue.declare", name=name, type=type, node="node1")
    cluster.wait_replicas(name, replicas)


@pytest.mark.parametrize("type", ["quorum", "mirrored"])
def test_the_leader_dies_under_load_and_catches_up_on_its_return(cluster, type):
    declare(cluster, "orders", type)
    leader = cluster.nodes[0]
    with Load(cluster.url, "orders") as load:
        leader.kill()
        load.wait_progress()
    assert cluster.leader_of("orders") is not leader
    if type == "quorum":
        assert b"+1 (offline: node1)" in cluster.output("queue", "list")

    cluster.restart(leader)
    cluster.wait_replicas("orders", 3)
    # Whoever leads next needs the returned node: for its majority, or as the copy that is left.
    cluster.leader_of("orders").kill()
    assert_holds(cluster, "orders", load.numbers)


def test_all_nodes_killed_keep_what_was_confirmed_and_forget_what_was_acked(start_cluster):
    cluster = start_cluster(segment_bytes_max=16_384, checkpoint_bytes=32_768)
    replicas = {"quorum": 3, "mirrored": 3, "classic": 1}
    for type, count in replicas.items():
        declare(cluster, type, type, count)
        for start in range(0, 5000, 1000):
            publish(cluster.url, type, range(start, start + 1000))
        assert take(cluster.url, type, 2000) == list(range(2000))
    for node in cluster.nodes:
        node.kill()
    cluster.restart(*reversed(cluster.nodes))
    for type in replicas:
        assert_holds(cluster, type, range(2000, 5000))


def test_a_frozen_follower_holds_up_neither_type(cluster):
    declare(cluster, "quorum", "quorum")
    declare(cluster, "mirrored", "mirrored")
    leader, _, follower = cluster.nodes
    with Load(leader.url, "quorum") as quorum, Load(leader.url, "mirrored") as mirrored:
        follower.freeze()
        quorum.wait_progress()
        mirrored.wait_progress()
        follower.thaw()
    for name, load in (("quorum", quorum), ("mirrored", mirrored)):
        cluster.wait_replicas(name, 3)
        assert_holds(cluster, name, load.numbers)


def test_without_a_majority_nothing_is_confirmed_and_the_error_says_why(start_cluster):
    cluster = start_cluster(publish_timeout_s=1)
    declare(cluster, "orders", "quorum")
    publish(cluster.url, "orders", range(10))
    survivor, *others = cluster.nodes
    for node in others:
        node.kill()
    wait_until(lambda: not survivor.call("status")["ready"], "the node to notice")
    cluster.wait_queue("orders", state="minority")
    assert "majority" in error_line(cluster.run("status"))
    assert "majority" in error_line(cluster.run("publish", "orders", "10"))

    cluster.restart(others[0])
    assert_holds(cluster, "orders", range(10))


def test_a_classic_queue_is_down_with_its_node_and_returns_with_it(cluster):
    home, *others = cluster.nodes
    declare(cluster, "local", "classic", replicas=1)
    cluster.call("queue.declare", name="elsewhere", node="node2")
    publish(url_of(others), "local", range(100))
    home.kill()
    cluster.wait_queue("local", state="down")
    assert home.name in error_line(cluster.run("publish", "local", "refused"))
    assert home.name in error_line(cluster.run("consume", "local"))
    publish(cluster.url, "elsewhere", range(3))

    cluster.restart(home)
    assert_holds(cluster, "local", range(100))
    assert_holds(cluster, "elsewhere", range(3))


def test_a_rolling_restart_under_load_fails_no_publish(cluster):
    declare(cluster, "quorum", "quorum")
    declare(cluster, "mirrored", "mirrored")
    with Load(cluster.url, "quorum") as quorum, Load(cluster.url, "mirrored") as mirrored:
        for node in cluster.nodes:
            assert node.stop() == 0
            quorum.wait_progress()
            mirrored.wait_progress()
            cluster.restart(node)
            cluster.wait_replicas("quorum", 3)
            cluster.wait_replicas("mirrored", 3)
    assert_holds(cluster, "quorum", quorum.numbers)
    assert_holds(cluster, "mirrored", mirrored.numbers)


def test_a_node_outlives_signals_that_do_not_ask_it_to_stop(start_cluster):
    (node,) = start_cluster(1).nodes
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        node.send(number)
        assert node.call("status")["ready"]
    assert node.stop() == 0
