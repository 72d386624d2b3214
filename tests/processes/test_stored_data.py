"""What a release has stored or backed up must open, whole, in every later version.

A released file in `data/` is never rewritten. A new format gets a file of its own beside it, made
by `python -m tests.processes.test_stored_data ARCHIVE BACKUP`.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from broker.backup.file import VERSION as BACKUP_VERSION
from broker.client.blocking import connect
from broker.protocol.message import DURATION_MS_MAX
from broker.storage.files import DOCUMENT_MAGIC, FORMAT_VERSION, preamble
from tests.processes.harness import Cluster

DATA = Path(__file__).with_name("data")
ARCHIVES = sorted(DATA.glob("format-*.tar.gz"))
BACKUPS = sorted(DATA.glob("backup-*.bin"))
TYPES = "classic", "mirrored", "quorum"
# The longest there is. Ten years after an archive was made, its windows and delays run out.
YEARS_MS = DURATION_MS_MAX
SMALL_FILES = {"segment_bytes_max": 2000, "checkpoint_bytes": 8000}


def numbered(numbers):
    return [b"%d" % number * 20 for number in numbers]


def fill(client, kind):
    """Leaves messages 100 to 199, the first returned once, and one that is urgent."""
    arguments = {"x-max-priority": 5, "x-delivery-limit": 9, "x-dead-letter-exchange": "nowhere"}
    arguments |= {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    queue = client.declare_queue(kind, type=kind, node="node1", arguments=arguments)
    queue.bind("news", routing_key=f"{kind}.#")
    for start in range(0, 200, 10):
        queue.publish_many(numbered(range(start, start + 10)))
    for _ in range(99):
        queue.get().ack()
    queue.get().nack(requeue=False)
    queue.get().nack(requeue=True)
    queue.publish(b"urgent", priority=5, headers={"région": "eu"})


def fill_features(client, name, kind):
    """Leaves ids in the window, two messages of a key, and two whose wait is over."""
    arguments = {"x-dedup-window": YEARS_MS, "x-retry-backoff": [1], "x-dead-letter-exchange": "-"}
    queue = client.declare_queue(name, type=kind, node="node1", arguments=arguments)
    queue.publish(b"consumed", message_id="old")
    queue.get().ack()
    queue.publish(b"rejected")
    queue.get().nack(requeue=False)
    queue.publish(b"backed off", message_id="waiting")
    queue.get().nack()
    queue.publish(b"delayed", delay=1)
    queue.publish_many([b"first", b"second"], order_key="k")
    return queue


def fill_waits(client):
    queue = client.declare_queue("distant", type="quorum", node="node1")
    queue.publish(b"backed off")
    queue.get().nack(delay=YEARS_MS)
    queue.publish(b"delayed", delay=YEARS_MS)


def fill_tenant(client):
    client.call("vhost.add", name="shop", description="The shop", tags=["eu"])
    client.call("vhost.set_limit", name="shop", limit="max-queues", value=7)
    client.call("user.set_limit", name="ada", limit="max-channels", value=8)
    client.call("topic_permission.set", user="ada", exchange="news", write="^a", read="^b")
    ceiling = {"max-length": 5}
    client.call("policy.set", name="ceiling", pattern="^asleep", definition=ceiling, operator=True)
    client.declare_exchange("shards", type="x-consistent-hash")
    client.declare_exchange(
        "later", type="x-delayed-message", arguments={"x-delayed-type": "fanout"}
    )


def fill_restored(cluster, client):
    queue = client.declare_queue("restored", type="quorum", node="node1")
    queue.publish_many([b"returned", b"plain"])
    queue.get().nack()
    queue.publish(b"delayed", delay=YEARS_MS)
    cluster.output("backup", file := cluster.directory / "earlier.backup")
    queue.delete()
    cluster.output("restore", file, "--queue", "restored")
    queue.publish(b"poison", message_id="m")
    client.call("queue.discard", name="restored", message_id="m")


def fill_dormant(cluster, client):
    client.declare_queue("asleep", type="quorum", node="node1").publish(b"kept")
    client.declare_queue("asleep empty", type="quorum", node="node1").bind(
        "shards", routing_key="1"
    )
    for name in "asleep", "asleep empty":
        cluster.wait_queue(name, dormant=True)


def write_archive(archive, backup):
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), **SMALL_FILES) as cluster,
    ):
        for node_type in "disc", "disc", "ram":
            cluster.add(node_type=node_type, dormant_after_s=1)
        cluster.found()
        with connect(cluster.nodes[0].url) as client:
            client.declare_exchange("news", type="topic")
            client.call("user.add", name="ada", password="lovelace", tags=["monitoring"])
            fill_tenant(client)
            fill_dormant(cluster, client)
        for node in cluster.nodes:
            del node.settings["dormant_after_s"]
        cluster.restart(*cluster.nodes)
        with connect(cluster.nodes[0].url) as client:
            pair = {"x-quorum-initial-group-size": 2}
            client.declare_queue("repaired", type="quorum", node="node3", arguments=pair).publish(
                b"kept"
            )
            cluster.nodes[2].kill()  # So that it returns by snapshot, and fetches bodies.
            cluster.wait_queue("repaired", lambda shown: shown["state"] != "running")
            client.call("queue.repair", name="repaired", accept_loss=True)
            client.call("policy.set", name="caps", pattern=".", definition={"max-length": 1000})
            for kind in TYPES:
                fill(client, kind)
            fill_features(client, "checkpointed", "quorum")
            fill_waits(client)
            client.declare_queue("brief", type="quorum").publish(b"expires", expiration=20_000)
        cluster.restart(cluster.nodes[2])
        for kind in TYPES[1:]:
            cluster.wait_replicas(kind, 3)
        for name in "checkpointed", "distant":
            cluster.wait_replicas(name, 3)
        with connect(cluster.nodes[0].url) as client:
            converted = fill_features(client, "converted", "classic")
            converted.publish(b"transient", persistent=False)
            converted.convert("quorum")
            fill_features(client, "logged", "quorum")
            fill_restored(cluster, client)
            cluster.output("backup", backup)
            stale = {"x-dedup-window": 1}
            forgetful = client.declare_queue("stale", type="quorum", node="node2", arguments=stale)
            forgetful.publish(b"forgotten", message_id="old")
            cluster.wait_replicas("stale", 3)
        cluster.nodes[1].kill()  # The next leader logs that the window is to be emptied.
        cluster.wait_queue("stale", lambda shown: shown["leader"] != "node2", messages=1)
        cluster.call("queue.purge", name="stale")
        for node in cluster.nodes:
            node.kill()
        with tarfile.open(archive, "w:gz") as tar:
            for node in cluster.nodes:
                tar.add(node.data_dir, node.name)


def check_features(cluster, name):
    cluster.wait_replicas(name, 3)
    with connect(cluster.url) as client:
        queue = client.queue(name)
        assert queue.show()["type"] == "quorum"
        for message_id in "old", "waiting", "new":
            queue.publish(message_id.encode(), message_id=message_id)
        peeked = [(message.body, message.state) for message in queue.peek(10)]
        ready = [b"backed off", b"delayed", b"first", *[b"transient"] * (name == "converted")]
        assert peeked == [*((body, "ready") for body in [*ready, b"new"]), (b"second", "behind")]
        assert queue.get().headers["x-delivery-count"] == 1


def check_since_format_2(cluster):
    with connect(cluster.url) as client:
        shop = client.call("vhost.list")[-1]
        assert (shop["name"], shop["description"], list(shop["tags"])) == (
            "shop",
            "The shop",
            ["eu"],
        )
        assert client.call("vhost.list_limits")[0]["value"] == {"max-queues": 7}
        assert client.call("user.list_limits")[0]["value"] == {"max-channels": 8}
        assert client.call("topic_permission.list")[0]["write"] == "^a"
        assert client.queue("asleep").show()["operator_policy"] == "ceiling"
        client.exchange("later").publish(b"unroutable", delay=1)
        client.exchange("shards").publish(b"kept", routing_key="any")
        for name in "asleep", "asleep empty", "repaired":
            assert [message.body for message in client.queue(name).peek(9)] == [b"kept"]
        restored = client.queue("restored")
        peeked = [(message.body, message.state) for message in restored.peek(9)]
        assert peeked == [(b"returned", "ready"), (b"plain", "ready"), (b"delayed", "delayed")]
        assert restored.get().headers["x-delivery-count"] == 1


def check_queues(cluster):
    assert {user["name"] for user in cluster.call("user.list")} == {"ada", "guest"}
    cluster.wait_queue("brief", messages=0)
    for kind in TYPES:
        cluster.wait_queue(kind, messages=102, messages_dead_lettering=1, policy="caps")
        with connect(cluster.url) as client:
            client.exchange("news").publish(b"new", routing_key=f"{kind}.today")
            urgent, returned, *rest = (client.queue(kind).get() for _ in range(102))
        assert (urgent.body, urgent.headers["région"]) == (b"urgent", "eu")
        assert returned.redelivered and returned.headers["x-delivery-count"] == 1
        bodies = [message.body for message in (returned, *rest)]
        assert bodies == [*numbered(range(100, 200)), b"new"]
    cluster.wait_queue("distant", messages=2, messages_delayed=2)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_it_opens_whole(archive, tmp_path):
    subprocess.run(["tar", "xzf", archive, "-C", tmp_path], check=True)
    with Cluster(tmp_path) as cluster:
        for _ in range(3):
            cluster.add()
        cluster.found()
        status = cluster.call("status")
        assert [node["type"] for node in status["nodes"]] == ["disc", "disc", "ram"]
        for kind in TYPES:
            cluster.wait_replicas(kind, 1 if kind == "classic" else 3)
        check_queues(cluster)
        if archive.name != "format-1.tar.gz":
            check_since_format_2(cluster)
        for name in "checkpointed", "converted", "logged":
            check_features(cluster, name)
        cluster.wait_queue("stale", messages=0)
        # An older broker reads this file first, and so refuses the directory untouched.
        for node in cluster.nodes:
            assert (node.data_dir / "node").read_bytes().startswith(preamble(DOCUMENT_MAGIC))


@pytest.mark.parametrize("backup", BACKUPS, ids=lambda path: path.name)
def test_a_backup_is_restored_whole(backup, start_cluster):
    cluster = start_cluster(nodes=1)
    cluster.output("restore", backup)
    check_queues(cluster)
    check_since_format_2(cluster)


def test_there_is_a_file_for_each_format():
    assert [path.name for path in BACKUPS] == [
        f"backup-{version}.bin" for version in range(1, BACKUP_VERSION + 1)
    ]
    assert [path.name for path in ARCHIVES] == [
        f"format-{version}.tar.gz" for version in range(1, FORMAT_VERSION + 1)
    ]


if __name__ == "__main__":
    write_archive(*sys.argv[1:])
