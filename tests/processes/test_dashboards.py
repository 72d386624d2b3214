"""The metrics that our Grafana dashboard and RabbitMQ's are drawn from."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pika

from tests.processes.api import Api, path
from tests.processes.harness import wait_until
from tests.processes.metrics import scrape

DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana" / "broker.json"
# Every other word in a query must be a metric or a label that a node exports.
PROMQL = {"sum", "max", "rate", "histogram_quantile", "vector", "and", "or", "on", "group_left"}
FROM_PROMETHEUS_AND_GRAFANA = {"job", "instance", "label_values", "__rate_interval"}
MESSAGES = "rabbitmq_global_messages_"


def test_every_query_of_our_dashboard_uses_what_a_node_exports(shared_cluster):
    samples = scrape(Api(shared_cluster.nodes[0], user=None))
    metrics = {sample.name for sample in samples}
    labels = {label for sample in samples for label in sample.labels}
    dashboard = json.loads(DASHBOARD.read_text())
    panels = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    assert panels and all(panel["targets"] for panel in panels)
    assert not any(panel.get("panels") for panel in dashboard["panels"]), "a row is collapsed"
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += [it["query"] for it in dashboard["templating"]["list"] if it["type"] == "query"]
    for query in queries:
        words = set(re.findall(r"[A-Za-z_]\w*", query)) - PROMQL - FROM_PROMETHEUS_AND_GRAFANA
        assert words & metrics and words <= metrics | labels, query
        assert all(
            name.endswith(("_total", "_bucket")) for name in re.findall(r"rate\((\w+)", query)
        )


def test_the_metrics_of_rabbitmqs_overview_follow_what_clients_do(start_cluster):
    (node,) = start_cluster(nodes=1, http=True).nodes
    api = Api(node)

    def values():
        return {sample.name: sample.value for sample in scrape(Api(node, user=None))}

    wait_until(lambda: values()["rabbitmq_connections"] == 0)
    before = values()

    def rises(*names):
        now = values()
        return [now[name] - before[name] for name in names]

    with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", node.amqp_port)) as client:
        publisher, consumer = client.channel(), client.channel()
        publisher.confirm_delivery()
        for name in "abc":
            publisher.queue_declare(name)
            publisher.queue_bind(name, "amq.fanout")
        for _ in range(5):
            publisher.basic_publish("amq.fanout", "", b"m")
        for auto_ack in (True, True, False, False, False, False):
            consumer.basic_get("a", auto_ack)
        consumer.basic_consume("b", lambda *_: None, auto_ack=True)
        consumer.basic_qos(prefetch_count=4)
        consumer.basic_consume("c", lambda *_: None)
        expected = {
            "received_confirm": 5,
            "confirmed": 5,
            "routed": 15,
            "delivered": 14,
            "delivered_consume_auto_ack": 5,
            "delivered_consume_manual_ack": 4,
            "delivered_get_auto_ack": 2,
            "delivered_get_manual_ack": 3,
            "get_empty": 1,
        }
        names = [f"{MESSAGES}{name}_total" for name in expected]
        wait_until(lambda: rises(*names) == list(expected.values()))
        parties = "rabbitmq_global_publishers", "rabbitmq_global_consumers", "rabbitmq_consumers"
        assert rises(*parties) == [1, 2, 2]
        churn = [
            f"rabbitmq_{kind}_{event}_total"
            for kind in ("connections", "channels")
            for event in ("opened", "closed")
        ]
        assert rises(*churn) == [1, 0, 2, 0]
        stats = api.get("overview")["message_stats"]
        assert [stats[name] for name in ("deliver", "deliver_no_ack", "get")] == [4, 5, 3]
    wait_until(lambda: rises(*churn, *parties) == [1, 1, 2, 2, 0, 0, 0])
    assert 3 < before["rabbitmq_process_open_fds"] < before["rabbitmq_process_max_fds"]
    assert "rabbitmq_build_info" in before and not any("erlang" in name for name in before)


def test_each_route_names_itself_in_the_nodes_identity(shared_cluster):
    api = Api(shared_cluster.nodes[0])
    for route, endpoint in (
        ("", "aggregated"),
        ("/per-object", "per-object"),
        ("/detailed", "detailed"),
    ):
        samples = scrape(api, f"/metrics{route}")
        (identity,) = [each.labels for each in samples if each.name == "rabbitmq_identity_info"]
        assert identity["rabbitmq_endpoint"] == endpoint


def test_detailed_metrics_are_chosen_by_family_and_vhost(shared_cluster):
    api, name = Api(shared_cluster.nodes[0]), 'a"b\\{,=é} 9 #'
    vhosts = "detailed-1", "detailed-2", "detailed-3"
    for vhost in vhosts:
        api.do("PUT", path("vhosts", vhost))
        api.do("PUT", path("queues", vhost, name), {"node": "node1"})
    api.publish(vhosts[0], name, "12345")

    def detailed(query):
        found = defaultdict(list)
        for each in scrape(api, f"/metrics/detailed?{query}"):
            if each.labels.get("queue") == name:
                found[each.name.removeprefix("rabbitmq_detailed_")].append(each.value)
        return {metric: sorted(values) for metric, values in found.items()}

    assert detailed("") == detailed("family=unknown") == {}
    assert detailed("family=queue_coarse_metrics&vhost=detailed-1&vhost=detailed-2") == {
        "queue_messages": [0, 1],
        "queue_messages_ready": [0, 1],
        "queue_messages_unacked": [0, 0],
    }
    assert detailed("family=queue_metrics&family=queue_consumer_count") == {
        "queue_consumers": [0, 0, 0],
        "queue_messages_bytes": [0, 0, 5],
    }
    assert detailed("family=ra_metrics").keys() == {"raft_term"}
    for vhost in vhosts:
        api.do("DELETE", path("vhosts", vhost))
