"""Backups and poison messages, by the command and over HTTP."""

import json
import stat
import urllib.request

from broker.client.blocking import connect
from tests.processes.api import Api
from tests.processes.harness import error_line, spawn_broker


def test_a_backup_of_three_nodes_is_restored_into_one_despite_a_kill(start_cluster, tmp_path):
    old, new, file = start_cluster(), start_cluster(nodes=1), tmp_path / "backup"
    bodies = [(b"%d" % number).ljust(1000) for number in range(20_000)] + [bytes(16 << 20)]
    old.call("vhost.add", name="shop")
    with connect(old.url + "shop") as client:
        client.declare_queue("orders", type="quorum").publish_many(bodies)
    assert b"20,001 messages of 1 queue" in old.output("backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    assert "cut short" in error_line(new.run("restore", cut))
    new.call("vhost.add", name="shop")
    with connect(new.url + "shop") as client:
        queue = client.declare_queue("orders", type="quorum")
        with spawn_broker("restore", file, "--url", new.url) as command:
            while not queue.show()["messages"]:
                assert command.poll() is None
            command.kill()
        new.nodes[0].kill()
        new.restart(*new.nodes)
        result = json.loads(new.output("restore", file, "--json"))
        assert result["already"] > 0
        assert [message.body for message in queue.peek(30_000)] == bodies


def test_the_same_over_http(start_cluster):
    cluster = start_cluster(nodes=1, http=True)
    (node,) = cluster.nodes
    api = Api(node)

    def post(route, body):
        request = urllib.request.Request(f"{node.http_url}/api/{route}", body, api.headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    with connect(cluster.url) as client:
        queue = client.declare_queue("q")
        queue.publish_many((b"", {"message_id": id, "delay": 600_000}) for id in "abc")
        file = api.request("GET", "backup").body
        assert post("queues/%2F/q/discard", b'{"message_id": "a"}') == {"discarded": 1}
        (found,) = post("queues/%2F/q/peek", b'{"message_id": "c", "count": 5}')
        assert found["position"] == 1 and found["due_ms"] > found["arrived_ms"]
        queue.delete()
        assert post("restore?queue=q", file)["messages"] == 3
        assert [message.message_id for message in queue.peek(9)] == list("abc")
    cluster.call("user.add", name="watcher", password="word", tags=["monitoring"])
    assert Api(node, "watcher", "word").request("GET", "backup").status == 401


def test_one_poison_message_is_found_and_discarded(shared_cluster):
    with connect(shared_cluster.url) as client:
        queue = client.declare_queue("poisoned", type="quorum")
        queue.publish(b"good")
        queue.publish(json={}, headers={"tenant": 7}, message_id="m", priority=2, expiration=99_000)
        wanted = "poisoned", "--header", "tenant=7"
        (shown,) = json.loads(shared_cluster.output("queue", "peek", *wanted, "--json"))
        assert (
            shown.items()
            >= {"message_id": "m", "priority": 2, "expiration": 99_000, "due": None}.items()
        )
        assert shown["arrived"].endswith("Z") and shown["content_type"] == "application/json"
        assert (
            shared_cluster.output("queue", "discard", *wanted)
            == b"Discarded 1 message from poisoned\n"
        )
        assert queue.delete() == 1
