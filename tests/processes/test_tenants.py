"""The procedures of docs/tenants.md, and the same through the HTTP API."""

import re
import shlex
from pathlib import Path

import pika
import pytest

from tests.processes.api import Api, path
from tests.processes.harness import wait_until

PAGE = (Path(__file__).parents[2] / "docs/tenants.md").read_text()


def connect(node, user, password, vhost, name):
    login = pika.PlainCredentials(user, password)
    properties = {"connection_name": name}
    return pika.BlockingConnection(
        pika.ConnectionParameters(
            "127.0.0.1", node.amqp_port, vhost, login, client_properties=properties
        )
    )


def test_the_page_s_commands_do_what_it_says(start_cluster):
    cluster = start_cluster(nodes=1)
    (node,) = cluster.nodes

    def follow(heading, connection=""):
        """Returns the rows that the section's first command prints."""
        block = re.search(rf"^## {heading}\n.*?^```sh\n(.*?)^```", PAGE, re.M | re.S)[1]
        block = block.replace(":7670", f":{node.port}")
        printed = []
        for line in block.replace("10.0.0.7:51234 -> node1", connection).splitlines():
            command, _, url = line.partition(" --url ")
            printed.append(cluster.output(*shlex.split(command)[1:], url=url).decode())
        return [re.split(r"  +", row) for row in printed[0].splitlines()[1:]]

    follow("Add a tenant")
    assert follow("Limits") == [["shop", "200", "500"]]
    assert node.call("user.list_limits") == []

    with connect(node, "ann", "correct-horse", "shop", "idle"):
        busy = connect(node, "ann", "correct-horse", "shop", "busy")
        channel = busy.channel()
        channel.confirm_delivery()
        channel.queue_declare("orders", durable=True)
        channel.basic_publish("", "orders", b"")
        node.call("queue.declare", name="empty")
        rows = follow("Which queues are full")
        assert [row[:2] for row in rows] == [["shop", "orders"], ["/", "empty"]]

        listed = node.call("connection.list")
        (name,) = [each["name"] for each in listed if each["user_provided_name"] == "busy"]
        rows = follow("Who is connected", name)
        assert {row[1]: row[6] for row in rows} == {"busy": "1", "idle": "0"}
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="It floods the orders"):
            busy.channel()

    for line in re.findall(r"^audit: .*", PAGE, re.M):
        assert re.search(re.sub(r":\d+", r":\\d+", re.escape(line)), node.log()), line
    assert "correct-horse" not in node.log()


@pytest.fixture
def api(shared_cluster):
    api = Api(shared_cluster.nodes[0])
    api.do("PUT", "vhosts/tenancy", {"description": "Ours", "tags": "a, b"})
    yield api
    api.request("DELETE", "vhosts/tenancy")
    api.request("DELETE", "users/lodger")


def test_limits_have_rabbitmq_s_routes_and_shapes(api):
    lodger = api.add_user("lodger", "policymaker", "tenancy")
    api.do("PUT", "vhosts/tenancy", {"default_queue_type": "classic"})
    shown = api.get("vhosts/tenancy")
    assert (shown["description"], shown["tags"]) == ("Ours", ["a", "b"])

    assert api.status("PUT", "vhost-limits/tenancy/max-queues", {"value": 0}) == 204
    assert api.status("PUT", "vhost-limits/tenancy/max-connections", {"value": -1}) == 204
    assert api.status("PUT", "user-limits/lodger/max-channels", {"value": 3}) == 204
    value = {"max-queues": 0, "max-connections": -1}
    assert lodger.get("vhost-limits") == [{"vhost": "tenancy", "value": value}]
    assert lodger.get("user-limits") == [{"user": "lodger", "value": {"max-channels": 3}}]
    assert api.get("users/lodger")["limits"] == {"max-channels": 3}
    assert api.get("vhost-limits/%2F") == api.get("user-limits/guest") == []

    refused = lodger.request("PUT", "queues/tenancy/q", {})
    assert refused.status == 400
    assert (
        refused.reason == "cannot declare queue 'q': queue limit in vhost 'tenancy' (0) is reached"
    )
    assert lodger.status("DELETE", "user-limits/lodger/max-channels") == 401
    assert api.status("PUT", "vhost-limits/tenancy/max-channels", {"value": 1}) == 400
    assert api.status("PUT", "vhost-limits/tenancy/max-queues", {"value": "x"}) == 400
    assert api.status("GET", "user-limits/nobody") == 404
    assert api.status("DELETE", "vhost-limits/tenancy/max-queues") == 204
    assert lodger.status("PUT", "queues/tenancy/q", {}) == 201

    lodger.publish("tenancy", "q", "taken")
    lodger.take("tenancy", "q", "ack_requeue_true")
    lodger.take("tenancy", "q")
    (line,) = re.findall(r'audit: queue.get done by="lodger".*', api.node.log())
    assert line.endswith('over="HTTP" in="tenancy" name="q" settled="ack" result=1')


def test_connections_are_found_by_client_user_and_vhost(api, shared_cluster):
    watcher = api.add_user("lodger", "monitoring", "tenancy")
    node = shared_cluster.nodes[1]
    with connect(node, "lodger", "secret", "tenancy", "Thumbnailer") as connection:
        connection.channel().basic_publish("", "nowhere", b"")
        (found,) = api.get("connections/username/lodger")
        for text in "thumbnail", "lodger", "tenancy", "^lodger$&use_regex=true":
            assert [it["name"] for it in api.get(f"connections?name={text}")] == [found["name"]]
        route = path("connections", found["name"], "channels")
        wait_until(lambda: api.get(route)[0]["message_stats"]["publish"] == 1)
    with connect(node, "guest", "guest", "tenancy", "Another's"):
        (found,) = api.get("connections?name=Another's")
        refused = watcher.request("DELETE", path("connections", found["name"]))
        assert refused.status == 401 and "administrator tag" in refused.reason
