"""A real cluster that changes shape, through the commands that an operator uses."""

import trustme

from tests.processes.harness import error_line, run_broker, wait_until
from tests.processes.load import Load, assert_holds, publish


def names(cluster):
    return sorted(node["name"] for node in cluster.call("status")["nodes"])


def test_a_node_joins_and_a_founder_is_removed_under_load(cluster):
    cluster.call("queue.declare", name="orders", type="quorum", node="node3")
    with Load(cluster.url, "orders") as load:
        joiner = cluster.join(node_type="ram")
        cluster.wait_replicas("orders", 4)
        cluster.output("node", "remove", "node3")
        assert sorted(cluster.wait_replicas("orders", 3)["members"]) == ["node1", "node2", "node4"]
        load.wait_progress()
    assert names(cluster) == ["node1", "node2", "node4"]
    cluster.node("node3").stop()

    cluster.output("node", "set-type", joiner.name, "disc")
    wait_until(lambda: {node["type"] for node in joiner.call("status")["nodes"]} == {"disc"})
    cluster.node("node1").kill()
    assert_holds(cluster, "orders", load.numbers)


def test_a_node_leaves_service_and_returns_and_leaders_spread_again(cluster):
    first = cluster.nodes[0]
    for name in "abc":
        cluster.call("queue.declare", name=name, type="quorum", node=first.name)
    cluster.output("node", "stop", first.name)
    assert first.running
    assert "out of service" in error_line(cluster.run("status", url=first.url))
    leaders = [cluster.wait_queue(name, via=cluster.nodes[1], state="running") for name in "abc"]
    assert first.name not in [shown["leader"] for shown in leaders]

    cluster.output("node", "start", first.name, url=first.url)
    cluster.wait_ready()
    for name in "abc":
        cluster.wait_replicas(name, 3)
    assert cluster.json("queue", "rebalance")
    wait_until(lambda: len({cluster.leader_of(name) for name in "abc"}) == 3, "an even spread")


def test_a_last_copy_is_moved_and_destroying_a_majority_takes_force(cluster):
    survivor, second, third = cluster.nodes
    cluster.call("queue.declare", name="local", node=third.name)
    cluster.call("queue.declare", name="orders", type="quorum", node=survivor.name)
    publish(cluster.url, "orders", range(100))
    publish(cluster.url, "local", range(100))
    assert not cluster.json("node", "reset", third.name)["warnings"]
    cluster.wait_replicas("orders", 2)
    cluster.wait_queue("local", lambda shown: third.name not in shown["members"], messages=100)

    second.kill()
    cluster.wait_queue("orders", state="minority")
    assert "--force" in error_line(cluster.run("node", "remove", second.name, url=survivor.url))
    assert b"Warning" in cluster.output("node", "remove", second.name, "--force", url=survivor.url)
    third.stop()
    survivor.wait_ready()
    assert names(cluster) == [survivor.name]
    assert_holds(cluster, "orders", range(100))


def test_peers_and_clients_use_tls(start_cluster, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    cluster = start_cluster(nodes=0, tls_cert=cert, tls_key=key, tls_ca=ca)
    first, second = cluster.add(), cluster.add()
    for node in cluster.nodes:
        node.settings["peers"] = f"{first.address},{second.address}"
        node.start()

    def over_tls(node, *arguments):
        url = node.url.replace("broker://", "brokers://")
        return run_broker(*arguments, "--url", url, "--ca-file", ca)

    wait_until(lambda: all(over_tls(node, "status").returncode == 0 for node in cluster.nodes))
    assert over_tls(first, "queue", "declare", "orders", "--type", "quorum").returncode == 0
    assert over_tls(first, "publish", "orders", "sealed").returncode == 0
    assert over_tls(second, "consume", "orders", "--count", 1).stdout == b"sealed\n"
    assert "brokers://" in error_line(cluster.run("status"))
    untrusted = cluster.run("status", url=cluster.url.replace("broker://", "brokers://"))
    assert "not trusted" in error_line(untrusted)
