"""The requests that RabbitMQ's tools make, and what each needs to find in the answers."""

import re
from pathlib import Path

import pika
import pytest

from tests.processes.api import EVERYTHING, Api, path
from tests.processes.harness import wait_until

MONITORING_DOCS = Path(__file__).parents[2] / "docs" / "monitoring.md"


@pytest.fixture
def api(shared_cluster):
    return Api(shared_cluster.nodes[0])


@pytest.fixture
def vhost(api, request):
    name = request.node.name
    yield name
    api.request("DELETE", path("vhosts", name))
    api.request("DELETE", path("users", name))


def connect(node, vhost="/"):
    return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", node.amqp_port, vhost))


def test_terraform_creates_reads_changes_and_destroys_a_vhost(api, vhost):
    settings = {"description": "", "tags": "", "tracing": False, "default_queue_type": "undefined"}
    assert api.status("PUT", f"vhosts/{vhost}", settings) == 201
    shown = api.get(f"vhosts/{vhost}")
    assert (shown["name"], shown["description"], shown["tracing"]) == (vhost, "", False)
    assert api.get(f"vhost-limits/{vhost}") == []

    assert api.status("PUT", f"vhosts/{vhost}", settings | {"default_queue_type": "quorum"}) == 204
    for limit in "max-connections", "max-queues":  # It clears both at every change.
        assert api.status("DELETE", f"vhost-limits/{vhost}/{limit}") == 204
    assert api.get(f"vhosts/{vhost}")["default_queue_type"] == "quorum"

    assert api.status("DELETE", f"vhosts/{vhost}") == 204
    assert api.status("GET", f"vhost-limits/{vhost}") == 404


def test_tracing_is_refused_rather_than_ignored(api, vhost):
    traced = api.request("PUT", f"vhosts/{vhost}", {"tracing": True})
    assert (traced.status, traced.reason) == (400, "tracing is not supported")
    assert api.status("GET", f"vhosts/{vhost}") == 404


def test_the_new_routes_keep_to_the_tags(api, vhost):
    api.do("PUT", f"vhosts/{vhost}")
    user = api.add_user(vhost, "management", vhost)
    assert user.get(f"vhost-limits/{vhost}") == user.get("overview")["contexts"] == []
    for route in (
        "vhost-limits/%2F",
        "user-limits/guest",
        "user-limits/nobody",
        "nodes/node1/memory",
    ):
        assert user.status("GET", route) == 401, route
    assert user.status("GET", "/metrics/detailed") == 401
    assert user.status("DELETE", f"vhost-limits/{vhost}/max-queues") == 401
    assert user.status("PUT", f"vhost-limits/{vhost}/max-queues", {"value": -1}) == 401


def test_ansible_finds_nothing_to_change_on_its_second_run(api, vhost):
    user, topic = vhost, {"exchange": "amq.topic", "write": "^a", "read": "^b"}
    assert api.status("GET", f"vhosts/{vhost}") == api.status("GET", f"users/{user}") == 404
    api.do("PUT", f"vhosts/{vhost}")
    assert api.status("PUT", f"users/{user}", {"password": "secret", "tags": ""}) == 201
    assert api.get(f"users/{user}/topic-permissions") == []
    api.do("PUT", f"permissions/{vhost}/{user}", EVERYTHING)
    api.do("PUT", f"topic-permissions/{vhost}/{user}", topic)

    owner = {"user": user, "vhost": vhost}
    assert api.get(f"vhosts/{vhost}")["tracing"] is False
    assert api.get(f"users/{user}")["tags"] == []
    assert api.get(f"users/{user}/permissions") == [owner | EVERYTHING]
    assert api.get(f"users/{user}/topic-permissions") == [owner | topic]
    # With `update_password: always`, this is how it tells a right password from a wrong one.
    assert Api(api.node, user, "secret").request("GET", "whoami").reason == "Not management user"
    assert Api(api.node, user, "wrong").request("GET", "whoami").reason != "Not management user"


def test_telegraf_gets_every_nodes_figures(api):
    assert {"queue_totals", "object_totals", "message_stats"} <= api.get("overview").keys()
    assert api.get("federation-links") == []
    nodes = api.get("nodes")
    assert len(nodes) == 3
    for node in nodes:
        assert 3 < node["fd_used"] < node["fd_total"]
        # It decodes these as integers, and gives up on all nodes at a fraction.
        assert {type(node[name]) for name in ("disk_free", "mem_limit", "uptime")} == {int}
        total = api.get(f"nodes/{node['name']}/memory")["memory"]["total"]
        assert total.keys() == {"rss"} and 0.5 < total["rss"] / node["mem_used"] < 2
    assert api.status("GET", "nodes/nobody/memory") == 404


def test_java_and_amqpstorm_can_tell_where_they_are_connected(api, shared_cluster):
    overview = api.get("overview")
    with connect(shared_cluster.nodes[1]) as connection:
        assert connection._impl.server_properties["cluster_name"] == overview["cluster_name"]
    served = {each["node"]: each["port"] for each in overview["contexts"]}
    assert served == {node.name: str(node.http_port) for node in shared_cluster.nodes}
    assert [each["port"] for each in api.get("nodes/node2")["contexts"]] == [served["node2"]]
    for name in served:
        assert api.get(f"healthchecks/node/{name}") == {"status": "ok"}
    assert api.status("GET", "healthchecks/node/nobody") == 404


def test_nservicebus_passes_its_checks_but_for_streams_and_can_delay_a_message(api, vhost):
    overview = api.get("overview")
    assert overview["disable_stats"] is False and overview["node"] and overview["cluster_name"]
    assert tuple(map(int, overview["rabbitmq_version"].split("."))) >= (3, 10)
    assert api.get("feature-flags") == []

    api.do("PUT", f"vhosts/{vhost}")
    with connect(api.node, vhost) as connection:
        channel = connection.channel()
        channel.queue_declare("sales", durable=True, arguments={"x-queue-type": "quorum"})
        shown = api.get(f"queues/{vhost}/sales")  # It insists that there is no delivery limit.
        assert shown["effective_policy_definition"] == {} and "delivery_limit" not in shown

        # A delay is a number of seconds in 28 binary digits, and each 1 waits in its own queue.
        following = "due"
        channel.exchange_declare(following, "topic", durable=True)
        channel.queue_bind("sales", following, "#.sales")
        for bit in range(28):
            level, higher_bits = f"level-{bit}", "*." * (27 - bit)
            arguments = {
                "x-queue-type": "quorum",
                "x-dead-letter-strategy": "at-least-once",
                "x-overflow": "reject-publish",
                "x-message-ttl": 1000 << bit,
                "x-dead-letter-exchange": following,
            }
            channel.exchange_declare(level, "topic", durable=True)
            channel.queue_declare(level, durable=True, arguments=arguments)
            channel.queue_bind(level, level, f"{higher_bits}1.#")
            channel.exchange_bind(following, level, f"{higher_bits}0.#")
            following = level
        channel.basic_publish(following, "0." * 27 + "1.sales", b"later")
        (message,) = wait_until(lambda: api.take(vhost, "sales"))
    assert message["properties"]["headers"]["x-first-death-queue"] == "level-0"


def keda_readings(api):
    """What each trigger of the manual's recipe reads. KEDA fails on anything but a number."""
    triggers = re.findall(
        r"url: http://[^/]+(\S+)\s+valueLocation: (\w+)", MONITORING_DOCS.read_text()
    )
    return [api.get(route)[field] for route, field in triggers]


def test_keda_counts_only_work_and_no_tool_takes_a_dead_node_for_an_idle_one(start_cluster):
    cluster = start_cluster(http=True)
    api = Api(cluster.nodes[0])
    keda = api.add_user("keda", "monitoring")
    api.do("PUT", "queues/%2F/orders", {"node": "node3"})
    for headers in {}, {}, {}, {"x-delay": 3_600_000}:
        api.publish("/", "orders", "m", properties={"headers": headers})
    with connect(api.node) as connection:
        channel = connection.channel()
        channel.basic_get("orders")
        wait_until(lambda: keda_readings(keda) == [2, 1])
        # What its own scaler for RabbitMQ reads over HTTP, and over AMQP.
        assert keda.get("queues/%2F/orders")["messages"] == 4
        assert channel.queue_declare("orders", passive=True).method.message_count == 2

    cluster.node("node3").kill()
    wait_until(lambda: keda_readings(keda) == [None, None])
    assert api.get("nodes/node3/memory") == {"memory": None}
    assert api.status("GET", "healthchecks/node/node3") == 503


def test_a_named_nodes_health_check_gives_that_nodes_reason(start_cluster):
    api = Api(start_cluster(http=True).nodes[0])
    api.do("POST", "nodes/node2/stop")

    def gives_its_own_reason():
        reply = api.request("GET", "healthchecks/node/node2")
        assert reply.status == 503
        # Its links are made anew, and if two dials cross, a question on the loser is lost.
        assert "out of service" in reply.reason or "does not answer" in reply.reason
        return "out of service" in reply.reason

    wait_until(gives_its_own_reason)
