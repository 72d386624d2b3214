"""The management API's routes, on real nodes. Each test has a vhost of its own."""

import socket
from base64 import b64encode
from urllib.parse import quote

import pika
import pytest

from tests.processes.api import Api, path
from tests.processes.harness import wait_until


@pytest.fixture
def api(shared_cluster):
    return Api(shared_cluster.nodes[0])


@pytest.fixture
def vhost(api, request):
    name = request.node.originalname
    assert api.status("PUT", f"vhosts/{name}") == 201
    yield name
    api.do("DELETE", f"vhosts/{name}")


def test_a_queue_from_declaration_to_deletion(shared_cluster, api, vhost):
    queue = f"queues/{vhost}/orders"
    wanted = {"durable": "true", "arguments": {"x-queue-type": "quorum"}, "node": "node3"}
    assert [api.status("PUT", queue, wanted) for _ in range(2)] == [201, 204]
    conflict = api.request("PUT", queue, {"arguments": {"x-queue-type": "classic"}})
    assert conflict.status == 400 and "inequivalent arg 'x-queue-type'" in conflict.reason

    wait_until(lambda: [each["lag"] for each in api.get(queue)["replicas"]] == [0, 0, 0])
    shown = api.get(queue)
    leader = {"node": "node3", "leader": True, "online": True, "synchronised": True}
    assert shown["replicas"][0] == leader | {"lag": 0, "term": shown["term"]}
    url = shared_cluster.nodes[1].url + vhost
    assert shared_cluster.json("queue", "show", "orders", url=url) == shown

    assert api.publish(vhost, "orders", "one").json == {"routed": True}
    shown = api.get(queue)
    assert (shown["messages"], shown["message_stats"]["publish"]) == (1, 1)
    assert shown["head_message_age_ms"] >= 0
    assert api.get(f"vhosts/{vhost}")["messages_ready"] == 1
    assert api.status("DELETE", f"{queue}?if-empty=true") == 400
    assert api.status("DELETE", f"{queue}/contents") == 204
    assert api.get(queue)["head_message_age_ms"] is None
    assert [api.status("DELETE", queue) for _ in range(2)] == [204, 404]


@pytest.mark.parametrize("name", ["a/b", "100%25 %2F", "{x}?#&", "<b>注文</b>", "a+b c", "quorum"])
def test_any_name_fits_in_a_path(api, vhost, name):
    api.do("PUT", path("queues", vhost, name))
    assert api.get(path("queues", vhost, name))["name"] == name
    assert [queue["name"] for queue in api.get(f"queues/{vhost}")] == [name]


def test_messages_keep_their_bodies_and_properties(api, vhost):
    api.do("PUT", f"queues/{vhost}/q")
    properties = {"delivery_mode": 2, "message_id": "m", "headers": {"a": {"b": [1, True, "é"]}}}
    binary = b64encode(b"\xff\x00").decode()
    api.publish(vhost, "q", "żółw", properties=properties)
    api.publish(vhost, "q", binary, payload_encoding="base64")
    assert api.publish(vhost, "nowhere", "x").json == {"routed": False}

    (cut,) = api.take(vhost, "q", "ack_requeue_true", count="1", truncate=3)
    assert (cut["payload"], cut["payload_bytes"], cut["message_count"]) == ("ż", 7, 1)
    text, data = api.take(vhost, "q")
    assert (text["payload"], text["properties"], text["routing_key"]) == ("żółw", properties, "q")
    assert (data["payload"], data["payload_encoding"]) == (binary, "base64")
    assert api.take(vhost, "q") == []


def test_looking_at_a_message_costs_no_attempt_but_rejecting_does(api, vhost):
    limited = {"x-queue-type": "quorum", "x-delivery-limit": 1}
    dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    api.do("PUT", f"queues/{vhost}/dead")
    api.do("PUT", f"queues/{vhost}/q", {"arguments": limited | dead_letters})
    api.publish(vhost, "q", "m")
    for ackmode in ["ack_requeue_true"] * 4 + ["reject_requeue_true"] * 2:
        assert len(api.take(vhost, "q", ackmode)) == 1
    (dead,) = wait_until(lambda: api.take(vhost, "dead"))
    assert dead["properties"]["headers"]["x-death"][0]["reason"] == "delivery_limit"


def test_a_refused_publish_is_an_error(api, vhost):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    api.do("PUT", f"queues/{vhost}/q", {"arguments": arguments})
    assert [api.publish(vhost, "q", "m").status for _ in range(2)] == [200, 503]
    assert api.publish(vhost, "q", "m").json["error"] == "publish_refused"
    assert api.publish(vhost, "q", "m", exchange="missing").status == 404


def test_exchanges_and_bindings(api, vhost):
    api.do("PUT", f"queues/{vhost}/q")
    assert api.status("PUT", f"exchanges/{vhost}/x", {"type": "topic", "internal": "false"}) == 201
    assert api.get(f"exchanges/{vhost}/amq.default")["name"] == ""
    between = f"bindings/{vhost}/e/x/q/q"
    for key, arguments in ("a.#", {}), ("a.#", {"n": 1}), ("", {}), ("~", {}), ("50%/ü", {}):
        created = api.request("POST", between, {"routing_key": key, "arguments": arguments})
        shown = api.get(f"bindings/{vhost}/e/x/q/{created.headers['Location']}")
        assert (created.status, shown["routing_key"], shown["arguments"]) == (201, key, arguments)
    api.do("POST", f"bindings/{vhost}/e/amq.fanout/e/x")
    assert api.publish(vhost, "a.b", "m", exchange="amq.fanout").json == {"routed": True}
    assert len(api.get(f"queues/{vhost}/q/bindings")) == 6
    assert len(api.get(f"exchanges/{vhost}/x/bindings/destination")) == 1
    assert api.status("DELETE", f"exchanges/{vhost}/x?if-unused=true") == 400

    for left, binding in zip(range(4, -1, -1), api.get(between), strict=True):
        api.do("DELETE", f"{between}/{quote(binding['properties_key'], safe='')}")
        assert len(api.get(f"exchanges/{vhost}/x/bindings/source")) == left
    assert api.status("DELETE", f"{between}/~") == 404
    assert [api.status("DELETE", f"exchanges/{vhost}/x") for _ in range(2)] == [204, 404]


def test_a_policy_mirrors_a_queue_and_an_action_syncs_it(api, vhost):
    queue = f"queues/{vhost}/q"
    api.do("PUT", queue)
    api.publish(vhost, "q", "older than its mirrors")
    manual = {"ha-mode": "all", "ha-sync-mode": "manual"}
    policy = {"pattern": "^q", "definition": manual, "priority": "3"}
    assert [api.status("PUT", f"policies/{vhost}/ha", policy) for _ in range(2)] == [201, 204]
    assert api.get(f"policies/{vhost}/ha")["priority"] == 3
    wait_until(lambda: len(api.get(queue)["slave_nodes"]) == 2)
    assert api.get(queue)["synchronised_slave_nodes"] == []
    critical = api.request("GET", "health/checks/node-is-mirror-sync-critical")
    assert critical.status == 503
    assert {"name": "q", "virtual_host": vhost, "type": "classic"} in critical.json["queues"]
    api.do("POST", f"{queue}/actions", {"action": "sync"})
    wait_until(lambda: len(api.get(queue)["synchronised_slave_nodes"]) == 2)


def test_lists_filter_sort_and_page(api, vhost):
    queues = [{"name": f"q{number:02}"} for number in range(12)] + [{"name": "Other"}]
    api.do("POST", f"definitions/{vhost}", {"queues": queues})
    wait_until(lambda: all(queue["messages"] == 0 for queue in api.get(f"queues/{vhost}")))
    for key in "q07", "q07", "q03":
        api.publish(vhost, key, "m")

    def names(query):
        return [queue["name"] for queue in api.get(f"queues/{vhost}?{query}")["items"]]

    page = api.get(f"queues/{vhost}?page=3&page_size=5&name=Q&columns=name,message_stats.ack")
    assert page == {
        "items": [{"name": name, "message_stats": {"ack": 0}} for name in ("q10", "q11")],
        "item_count": 2,
        "filtered_count": 12,
        "total_count": 13,
        "page": 3,
        "page_size": 5,
        "page_count": 3,
    }
    assert names("page=1&name=^q.1$&use_regex=true") == ["q01", "q11"]
    assert names("page=1&page_size=2&sort=messages&sort_reverse=true") == ["q07", "q03"]
    assert names("page=1&page_size=2&sort=head_message_age_ms") in (["q03", "q07"], ["q07", "q03"])
    assert names("page=1&page_size=1&sort=term") == ["Other"]
    assert names("page=1&name=absent") == []
    for query in "page=9", "page=0", "page=1&page_size=501", "name=(&use_regex=true":
        assert api.status("GET", f"queues/{vhost}?{query}") == 400


def test_rates_rise_and_return_to_zero(api, vhost):
    api.do("PUT", f"queues/{vhost}/q", {"node": "node2"})
    before = api.get("overview")["message_stats"]["publish"]

    def rate():
        return api.get(f"queues/{vhost}/q")["message_stats"]["publish_details"]["rate"]

    api.publish(vhost, "q", "m")
    assert rate() > 0
    assert api.get("overview")["message_stats"]["publish"] > before
    wait_until(lambda: rate() == 0)


def test_any_node_lists_and_closes_another_nodes_clients(shared_cluster, api, vhost):
    parameters = pika.URLParameters(shared_cluster.nodes[2].amqp_url + vhost + "?heartbeat=30")
    parameters.client_properties = {"connection_name": "worker"}
    connection = pika.BlockingConnection(parameters)
    channel = connection.channel(7)
    channel.queue_declare("q", durable=True, arguments={"x-single-active-consumer": True})
    channel.basic_qos(prefetch_count=5)
    for tag in "first", "second":
        channel.basic_consume("q", lambda *_: None, consumer_tag=tag)

    (shown,) = api.get(f"vhosts/{vhost}/connections")
    assert (shown["node"], shown["user_provided_name"], shown["timeout"]) == ("node3", "worker", 30)
    (listed,) = api.get(path("connections", shown["name"], "channels"))
    assert (listed["number"], listed["consumer_count"]) == (7, 2)
    consumers = api.get(f"consumers/{vhost}")
    assert [(c["consumer_tag"], c["prefetch_count"], c["active"]) for c in consumers] == [
        ("first", 5, True),
        ("second", 5, False),
    ]
    assert api.get(f"queues/{vhost}/q")["consumer_details"] == consumers

    route = path("connections", shown["name"])
    assert api.status("DELETE", route, headers={"X-Reason": "maintenance"}) == 204
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="maintenance"):
        channel.start_consuming()
    assert api.status("DELETE", route) == 404


def test_bad_requests_are_refused_with_a_reason(api, vhost):
    api.do("PUT", f"queues/{vhost}/q")
    queue, get = f"queues/{vhost}/new", f"queues/{vhost}/q/get"
    for method, route, body, status, reason in [
        ("PUT", queue, b"{", 400, "not valid JSON"),
        ("PUT", queue, b"[]", 400, "a JSON object"),
        ("PUT", queue, b'{"arguments": {"x": NaN}}', 400, "not finite"),
        ("PUT", queue, b'{"node": "\\ud800"}', 400, "not valid Unicode"),
        ("PUT", queue, b"[" * 100_000, 400, "nested too deeply"),
        ("PUT", queue, {"arguments": {"x": 1 << 70}}, 400, "invalid arguments"),
        ("PUT", queue, {"durable": "perhaps"}, 400, "true or false"),
        ("PUT", queue, {"node": "node9"}, 404, "node9"),
        ("PUT", f"queues/{vhost}/{'n' * 256}", None, 400, "255 bytes"),
        ("PUT", "queues/missing/q", None, 404, "no vhost"),
        ("POST", get, {"count": 1, "ackmode": "x"}, 400, "ack_requeue_true"),
        ("POST", get, {"count": 10**9, "ackmode": "ack_requeue_true"}, 400, "'count'"),
        ("POST", f"queues/{vhost}/q/discard", {"headers": {"a": 1}, "id": "m"}, 400, "message_id"),
        ("POST", f"queues/{vhost}/q/redrive", {"message-id": "m"}, 400, "message_id"),
        ("PUT", f"policies/{vhost}/p", {"definition": {"max-length": 1}}, 400, "'pattern'"),
        ("PUT", "users/nobody", {"tags": ""}, 400, "needs password"),
        ("PATCH", "overview", None, 405, "Not Allowed"),
        ("GET", "absent", None, 404, "Not Found"),
    ]:
        reply = api.request(method, route, body)
        assert reply.status == status and reason in reply.reason, (route, reply)
    assert api.publish(vhost, "q", "?", payload_encoding="base64").status == 400
    assert "'colour'" in api.publish(vhost, "q", "m", properties={"colour": "red"}).reason
    assert api.status("PUT", queue, b"", {"Content-Length": str(1 << 40)}) == 413


def test_a_malformed_request_leaves_no_secret_in_the_log(api):
    with socket.create_connection(("127.0.0.1", api.node.http_port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\nAuthorization: Basic hunter2\x00\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert api.get("health/checks/protocol-listener/amqp") == {"status": "ok"}
    assert "hunter2" not in api.node.log()


def test_a_long_list_comes_whole(api, vhost):
    bindings = [
        {"source": "amq.topic", "destination": "q", "destination_type": "queue", "routing_key": key}
        for key in map(str, range(3000))
    ]
    api.do("POST", f"definitions/{vhost}", {"queues": [{"name": "q"}], "bindings": bindings})
    keys = sorted(map(str, range(3000)))
    listed = api.get(f"exchanges/{vhost}/amq.topic/bindings/source?columns=routing_key")
    assert listed == [{"routing_key": key} for key in keys]
    exported = api.get(f"definitions/{vhost}")
    assert sorted(binding["routing_key"] for binding in exported["bindings"]) == keys
    assert [queue["name"] for queue in exported["queues"]] == ["q"]
