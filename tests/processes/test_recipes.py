"""Delays, keys, peek, redrive and convert through the command, HTTP and the blocking client."""

import threading

import pytest

from broker.client import Redriven
from broker.client.blocking import connect
from tests.processes.api import Api, path
from tests.processes.dead_letters import with_dead_letters
from tests.processes.harness import error_line
from tests.processes.metrics import scrape

HOUR_MS = 3_600_000


@pytest.fixture
def client(shared_cluster):
    with connect(shared_cluster.url) as client:
        yield client


@pytest.fixture
def api(shared_cluster):
    return Api(shared_cluster.nodes[0])


def test_the_blocking_client_has_each_feature(shared_cluster, client):
    queue = client.declare_queue("recipe-blocking", dedup_window=HOUR_MS, retry_backoff=[1])
    for body in (b"first", b"again"):
        queue.publish(body, message_id="1", order_key="k")
    message = queue.get()
    with pytest.raises(ValueError, match="delay"):
        message.nack(delay=-1)
    message.nack(delay=HOUR_MS)
    shared_cluster.wait_queue(queue.name, messages_delayed=1)
    queue.convert("quorum")
    assert (queue.show()["type"], queue.show()["converting"]) == ("quorum", False)
    assert [(each.body, each.state) for each in queue.peek(5)] == [(b"first", "delayed")]

    work, dead = with_dead_letters(shared_cluster, client, "recipe-steps", 3)
    reports = []
    result = dead.redrive(progress=lambda step: reports.append((step, threading.current_thread())))
    assert reports == [(result, threading.current_thread())]
    assert (result, work.show()["messages_ready"]) == (Redriven(3, 1, 0), 3)


def test_a_blocking_publish_many_copies_properties_that_its_input_reuses(client):
    def items(properties):
        for number in range(50):
            properties["headers"]["n"] = number
            yield b"", properties

    queue = client.declare_queue("recipe-pairs")
    assert queue.publish_many(items({"headers": {}})) == 50
    assert [each.headers["n"] for each in queue.peek(99)] == list(range(50))


def test_the_command_publishes_with_options_and_peeks_at_bodies_as_text(shared_cluster, client):
    run, name = shared_cluster.output, "recipe-peek"
    run("queue", "declare", name, "--arg=x-retry-backoff=[10, 20]", "--arg=x-dedup-window=600000")
    assert client.queue(name).show()["arguments"]["x-retry-backoff"] == [10, 20]
    run("publish", name, "later", "--delay", HOUR_MS, "--message-id", "1")
    client.queue(name).publish(b"a duplicate", message_id="1")
    long = "é" * 1000
    run("publish", name, "--lines=-", "--order-key=k", stdin=b"\x1b[2J\xff\n%b\n" % long.encode())
    lines = run("queue", "peek", name, "--count", 9).decode().splitlines()
    assert [line.split()[:3] + line.split()[5:] for line in lines[1:]] == [
        ["0", "ready", "no", "5", r"\x1b[2J\xff"],
        ["1", "behind", "no", "2000", long[:200] + "..."],
        ["2", "delayed", "no", "5", "later"],
    ]
    (shown,) = shared_cluster.json("queue", "peek", name, "--position", 1)
    assert (shown["position"], shown["body"], shown["headers"]) == (1, long, {"x-order-key": "k"})
    header, *rows = map(str.split, run("queue", "list").decode().splitlines())
    (listed,) = [dict(zip(header, row, strict=False)) for row in rows if row[0] == name]
    assert (listed["READY"], listed["DELAYED"]) == ("2", "1")
    for options, cause in (
        (("x", "--delay=-1"), "--delay"),
        (("x", "--order-key="), "--order-key"),
        (("--lines=-", "--message-id=1"), "duplicate"),
    ):
        assert cause in error_line(shared_cluster.run("publish", name, *options))


def test_the_command_redrives_and_converts(shared_cluster, client):
    work, dead = with_dead_letters(shared_cluster, client, "recipe-redrive", 5)
    result = shared_cluster.json("queue", "redrive", dead.name, "--count", 2)
    assert result == {"name": dead.name, "moved": 2, "skipped": 0, "reasons": {}, "remaining": 4}
    said = shared_cluster.output("queue", "redrive", dead.name).decode()
    assert said.splitlines() == [
        f"Sent back 3 messages from {dead.name}",
        "Skipped 1: each has no history of being dead-lettered by this broker",
    ]
    shown = shared_cluster.json("queue", "convert", work.name, "--type", "quorum")
    assert (shown["type"], shown["converting"], shown["messages"]) == ("quorum", False, 5)
    client.declare_queue("recipe-transient", durable=False)
    refused = shared_cluster.run("queue", "convert", "recipe-transient", "--type", "quorum")
    assert "not durable" in error_line(refused)


def test_http_peeks_and_counts_what_is_delayed(shared_cluster, client, api):
    queue = client.declare_queue("recipe-http", node=api.node.name)
    route = path("queues", "/", queue.name, "peek")
    api.publish("/", queue.name, "later", properties={"headers": {"x-delay": HOUR_MS}})
    # Each is more than one answer from the leader holds.
    queue.publish_many([b"a" * 2**20, b"\xff" * 2**20])
    peeked = api.do("POST", route, {"count": 5, "truncate": 3})
    assert [(each["position"], each["state"], each["payload"]) for each in peeked] == [
        (0, "ready", "aaa"),
        (1, "ready", "////"),
        (2, "delayed", "lat"),
    ]
    assert [each["payload"] for each in api.do("POST", route, {"position": 2})] == ["later"]
    assert api.do("POST", route, {"position": 3}) == []
    assert "'position'" in api.request("POST", route, {"position": -1}).reason
    assert api.status("POST", path("queues", "/", "recipe-missing", "peek")) == 404
    samples = scrape(api, "/metrics/per-object")
    own = {each.name: each.value for each in samples if each.labels.get("queue") == queue.name}
    assert (own["broker_queue_messages_delayed"], own["rabbitmq_queue_messages_ready"]) == (1, 2)
    queue.delete()


def test_http_redrives_in_steps_and_converts(shared_cluster, client, api):
    work, dead = with_dead_letters(shared_cluster, client, "recipe-http-work", 3)
    redrive = path("queues", "/", dead.name, "redrive")
    convert = path("queues", "/", work.name, "convert")
    for route, body, cause in (
        (redrive, {"count": 0}, "'count'"),
        (redrive, {"cursor": "start"}, "cursor"),
        (convert, {"type": "stream"}, "'type'"),
    ):
        reply = api.request("POST", route, body)
        assert reply.status == 400 and cause in reply.reason
    nothing = dict.fromkeys(("configure", "write", "read"), "")
    stranger = api.add_user("recipe-stranger", "management", "/", nothing)
    for route in (redrive, convert, path("queues", "/", dead.name, "peek")):
        assert stranger.status("POST", route, {"type": "quorum"} if route == convert else {}) == 401
    api.do("DELETE", "users/recipe-stranger")

    first = api.do("POST", redrive, {"count": "1"})
    assert (first["moved"], first["remaining"]) == (1, 3)
    last = api.do("POST", redrive, {"cursor": first["cursor"]})
    assert list(last.pop("reasons").values()) == [1]
    assert last == {"moved": 2, "skipped": 1, "remaining": 0, "cursor": None}
    assert api.status("POST", convert, {"type": "mirrored"}) == 204
    shared_cluster.wait_queue(work.name, mirrored=True, converting=False, messages=3)
