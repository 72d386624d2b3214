"""Definitions through the command and the API, on real nodes."""

import json
import socket
import stat

from tests.processes.api import Api
from tests.processes.harness import error_line
from tests.unit.catalog.exports import PASSWORD, rabbitmq_export


def test_an_import_works_at_once_survives_a_restart_and_round_trips(start_cluster, tmp_path):
    cluster, file = start_cluster(http=True), tmp_path / "definitions.json"
    api = Api(cluster.nodes[1])
    api.add_user("native", "management", "/")
    api.do("PUT", "queues/%2F/copied", {"type": "mirrored"})
    api.do("PUT", "policies/%2F/ha", {"pattern": "^ha", "definition": {"ha-mode": "all"}})
    # As Windows PowerShell saves it.
    text = json.dumps(rabbitmq_export(), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    file.write_bytes(text.encode("utf-16"))
    assert b"topic permissions 1" in cluster.output("definitions", "import", file)

    clerk = Api(cluster.nodes[2], "clerk", PASSWORD)
    published = clerk.publish("shop", "sale.eu", "m", "sales", properties={"delivery_mode": 2})
    assert published.json == {"routed": True}
    api.do("PUT", "queues/%2F/later")
    cluster.restart(*cluster.nodes)
    assert "access to topic 'refund.eu'" in clerk.publish("shop", "refund.eu", "m", "sales").reason
    for queue in "zamówienia", "receipts":
        assert [message["payload"] for message in clerk.take("shop", queue)] == ["m"]

    cluster.output("definitions", "export", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    exported = json.loads(file.read_bytes())
    assert exported == api.get("definitions")
    other = Api(start_cluster(nodes=1, http=True).nodes[0])
    assert other.do("POST", "definitions", exported)["warnings"] == []
    assert other.get("definitions") == exported
    assert Api(other.node, "native", "secret").get("queues/%2F/copied")["mirrored"] is True


def test_an_invalid_file_changes_nothing(shared_cluster, tmp_path):
    document, file = rabbitmq_export(), tmp_path / "definitions.json"
    document["bindings"][-1]["destination"] = "misspelt"
    file.write_text(json.dumps(document))
    assert "queue 'misspelt'" in error_line(shared_cluster.run("definitions", "import", file))
    api = Api(shared_cluster.nodes[0])
    assert api.status("GET", "vhosts/shop") == api.status("GET", "users/clerk") == 404


def test_topic_permissions_are_managed_by_the_api_and_the_command(shared_cluster):
    api, route = Api(shared_cluster.nodes[0]), "topic-permissions/%2F/reporter"
    reporter = api.add_user("reporter", "management", "/")
    rule = {"exchange": "amq.topic", "write": "^news", "read": ""}
    assert [api.status("PUT", route, rule) for _ in range(2)] == [201, 204]
    shared_cluster.output("user", "set-topic-permissions", "reporter", "other", "a", "b")
    rows = api.get(route)
    assert rows[0] == rule | {"user": "reporter", "vhost": "/"} == api.get(f"{route}/amq.topic")
    assert rows == api.get("users/reporter/topic-permissions")
    assert rows == shared_cluster.json("user", "list-topic-permissions")
    assert reporter.status("DELETE", route) == 401
    assert "access to topic" in reporter.publish("/", "gossip", "m", "amq.topic").reason

    shared_cluster.output("user", "clear-topic-permissions", "reporter", "amq.topic")
    assert reporter.publish("/", "gossip", "m", "amq.topic").status == 200
    assert api.get("vhosts/%2F/topic-permissions") == rows[1:]
    assert [api.status("DELETE", route) for _ in range(2)] == [204, 404]


def test_policies_keep_their_meaning_through_an_import_and_a_conversion(start_cluster, tmp_path):
    cluster, file = start_cluster(http=True), tmp_path / "definitions.json"
    api, rule = Api(cluster.nodes[0]), {"vhost": "/", "pattern": "^jobs", "apply-to": "queues"}
    mirrored = {"ha-mode": "nodes", "ha-params": ["r1@localhost", f"r2@{socket.gethostname()}"]}
    mirrored |= {"dead-letter-exchange": "", "dead-letter-routing-key": "failed"}
    policies = [
        rule | {"name": "ha", "definition": mirrored},
        rule | {"name": "few", "priority": 1, "definition": {"delivery-limit": 3, "max-length": 1}},
    ]
    queues = [{"vhost": "/", "name": name} for name in ("jobs", "failed")]
    assert api.do("POST", "definitions", {"policies": policies, "queues": queues})["warnings"] == []
    cluster.wait_replicas("jobs", 2)
    for payload in "abc":
        api.publish("/", "jobs", payload, properties={"delivery_mode": 2})
    for _ in range(5):
        assert len(api.take("/", "jobs", "reject_requeue_true")) == 3

    cluster.output("queue", "convert", "jobs", "--type", "quorum")
    assert len(api.take("/", "jobs", "reject_requeue_false")) == 3
    cluster.wait_queue("failed", messages=3)

    cluster.call("queue.declare", name="odd", arguments={"weight": float("nan")})
    ceiling = {"pattern": "", "definition": {"message-ttl": 600_000}}
    assert (
        api.add_user("maker", "policymaker", "/").status(
            "PUT", "operator-policies/%2F/top", ceiling
        )
        == 401
    )
    api.do("PUT", "operator-policies/%2F/top", ceiling)
    assert cluster.json("policy", "list", "--operator") == api.get("operator-policies")
    cluster.output("definitions", "export", file, "--rabbitmq", 3)
    assert json.loads(file.read_bytes()) == api.get("definitions?rabbitmq=3")
    other = start_cluster()
    other.output("definitions", "import", file)
    shown = other.wait_replicas("jobs", 3)
    assert (shown["type"], shown["policy"], shown["operator_policy"]) == ("quorum", "ha", "top")
    assert other.call("definitions.export") == cluster.call("definitions.export")
