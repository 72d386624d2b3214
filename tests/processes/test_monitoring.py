"""Metrics, health checks and logs, on healthy and failing clusters."""

import json
import ssl

import pika
import trustme

from tests.processes.api import Api, path
from tests.processes.harness import wait_until
from tests.processes.metrics import scrape


def totals(node):
    return {s.name: s.value for s in scrape(Api(node, user=None)) if not s.labels}


def test_names_stay_inside_their_labels(shared_cluster):
    api, vhost, name = Api(shared_cluster.nodes[0]), 'line\nbreak"} 1', 'a"b\\n\\{,=é} 9 #'
    api.do("PUT", path("vhosts", vhost))
    api.do("PUT", path("queues", vhost, name))
    api.publish(vhost, name, "12345", properties={"delivery_mode": 2})
    labels = {"vhost": vhost, "queue": name}
    own = {s.name: s.value for s in scrape(api, "/metrics/per-object") if s.labels == labels}
    assert (
        own["rabbitmq_queue_messages_ready"] == own["rabbitmq_queue_messages_published_total"] == 1
    )
    assert own["rabbitmq_queue_messages_bytes"] == 5

    assert not any("queue" in sample.labels for sample in scrape(Api(api.node, user=None)))
    summed = totals(api.node)
    assert summed["rabbitmq_queue_messages"] >= 1 and summed["broker_ready"] == 1
    assert summed["broker_commit_seconds_count"] > 0 and summed["broker_fsync_seconds_sum"] > 0
    wait_until(lambda: totals(api.node)["broker_event_loop_lag_seconds_count"])
    api.do("DELETE", path("vhosts", vhost))


def test_another_nodes_queues_are_sorted_summed_and_show_their_active_consumer(shared_cluster):
    api, vhost = Api(shared_cluster.nodes[0]), "statistics"
    api.do("PUT", path("vhosts", vhost))
    for name, node, depth in ("a", "node2", 1), ("b", "node3", 3), ("c", "node1", 2):
        api.do("PUT", path("queues", vhost, name), {"node": node})
        for _ in range(depth):
            api.publish(vhost, name, "m")
    for field in "messages", "message_bytes", "message_stats.publish":
        assert [row["name"] for row in api.get(f"queues/{vhost}?sort={field}")] == ["a", "c", "b"]
    assert api.get(path("vhosts", vhost))["messages_ready"] == 6

    single = {"node": "node2", "arguments": {"x-single-active-consumer": True}}
    api.do("PUT", path("queues", vhost, "single"), single)
    parameters = pika.ConnectionParameters("127.0.0.1", api.node.amqp_port, vhost)
    with pika.BlockingConnection(parameters) as connection:
        for tag in "first", "second":
            connection.channel().basic_consume("single", print, consumer_tag=tag)
        api.publish(vhost, "single", "m")
        consumers = api.get(path("consumers", vhost))
    statuses = {row["consumer_tag"]: row["activity_status"] for row in consumers}
    assert statuses == {"first": "single_active", "second": "waiting"}
    api.do("DELETE", path("vhosts", vhost))


def test_the_last_node_standing_still_answers(start_cluster):
    cluster = start_cluster(http=True, log_format="json")
    first, second, third = cluster.nodes
    api = Api(first)
    api.do("PUT", "queues/%2F/safe", {"type": "quorum", "node": "node3"})
    api.do("PUT", "queues/%2F/single", {"node": "node3"})
    api.publish("/", "safe", "m")
    cluster.wait_replicas("safe", 3)
    assert api.get("overview")["queue_health"] == {"down": 0, "degraded": 0}
    assert api.get("health/checks/node-is-quorum-critical") == {"status": "ok"}

    assert api.get("queues?unhealthy=true") == []

    third.freeze()
    assert [node["name"] for node in api.get("nodes") if "uptime" in node] == ["node1", "node2"]
    wait_until(lambda: api.get("overview")["queue_health"] == {"down": 1, "degraded": 1})
    safe, single = api.get("queues?unhealthy=true")
    assert (safe["messages"], single["state"], single["messages"]) == (1, "down", None)
    assert [each["node"] for each in safe["replicas"] if not each["online"]] == ["node3"]
    assert api.status("GET", "health/checks/node-is-quorum-critical") == 503
    leader = cluster.node(safe["leader"])
    assert totals(leader)["broker_leader_takeovers_total"] >= 1
    lines = [json.loads(line) for line in leader.log().splitlines()]
    assert any(line["message"].startswith("leading queue 'safe'") for line in lines)

    second.kill()
    probe = Api(first, user=None)
    wait_until(lambda: probe.status("GET", "/health/ready") == 503)
    assert probe.status("GET", "/health/live") == 200
    assert "no majority" in api.request("GET", "healthchecks/node/").reason
    assert [node["running"] for node in api.get("nodes")] == [True, False, False]
    wait_until(lambda: [queue["state"] for queue in api.get("queues")] == ["minority", "down"])
    assert totals(first)["broker_cluster_nodes_reachable"] == 1


def test_an_alarm_shows_everywhere_and_refuses_a_publish(start_cluster):
    (node,) = start_cluster(nodes=1, http=True, disk_free_bytes_min=1 << 60).nodes
    api = Api(node)
    wait_until(lambda: api.get("overview")["alarms"] == [{"node": "node1", "resource": "disk"}])
    assert api.get("nodes/node1")["disk_free_alarm"] is True
    assert api.status("GET", "health/checks/local-alarms") == 503
    assert totals(node)["rabbitmq_alarms_free_disk_space_watermark"] == 1
    assert "low on disk" in api.publish("/", "q", "m").reason


def test_with_a_certificate_it_is_https(start_cluster, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    cluster = start_cluster(nodes=0, http=True)
    node = cluster.add(tls_cert=tmp_path / "pem", tls_key=tmp_path / "pem")
    node.start()
    wait_until(lambda: " ready" in node.log())
    login = {"username": "guest", "password": "guest"}
    assert (
        "Secure" in Api(node, None, tls=trust).request("POST", "login", login).headers["Set-Cookie"]
    )
    assert node.stop() == 0


def test_the_checks_and_the_status_tell_whether_a_zone_can_be_lost(start_cluster):
    cluster = start_cluster(http=True)
    api = Api(cluster.nodes[0])
    api.do("PUT", "queues/%2F/orders", {"type": "quorum"})

    def name_zones(zones):
        for node, zone in zip(cluster.nodes, zones, strict=True):
            if node.settings.get("zone") != zone:
                node.stop()
                node.settings["zone"] = zone
                node.start()
                node.wait_ready()
        wait_until(lambda: [node["zone"] for node in api.get("nodes")] == zones)
        cluster.wait_replicas("orders", 3)

    name_zones(["east", "east", "west"])
    assert api.status("GET", "health/checks/node-is-quorum-critical") == 200
    critical = api.request("GET", "health/checks/zone-is-quorum-critical")
    assert [queue["name"] for queue in critical.json["queues"]] == ["orders"]
    assert cluster.call("status")["can_lose_a_zone"] is False
    name_zones(["east", "north", "west"])
    assert api.status("GET", "health/checks/zone-is-quorum-critical") == 200
    assert api.get("queues/%2F/orders")["can_lose_a_zone"] is True
