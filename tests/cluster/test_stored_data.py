"""Data that format version 1 wrote must open, whole, in every later version.

`data/format-1.tar.gz` is never rewritten. A new format gets an archive of its own beside it, made
by `python -m tests.cluster.test_stored_data ARCHIVE`.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from broker.client.blocking import connect
from broker.storage.files import FORMAT_VERSION
from tests.cluster.harness import Cluster

ARCHIVES = sorted(Path(__file__).with_name("data").glob("format-*.tar.gz"))
TYPES = "classic", "mirrored", "quorum"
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


def write_archive(archive):
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), **SMALL_FILES) as cluster,
    ):
        for node_type in "disc", "disc", "ram":
            cluster.add(node_type=node_type)
        cluster.found()
        cluster.nodes[2].kill()  # So that it returns by snapshot, and fetches bodies.
        with connect(cluster.nodes[0].url) as client:
            client.declare_exchange("news", type="topic")
            client.call("user.add", name="ada", password="lovelace", tags=["monitoring"])
            client.call("policy.set", name="caps", pattern=".", definition={"max-length": 1000})
            for kind in TYPES:
                fill(client, kind)
            client.declare_queue("brief", type="quorum").publish(b"expires", expiration=20_000)
        cluster.restart(cluster.nodes[2])
        for kind in TYPES[1:]:
            cluster.wait_replicas(kind, 3)
        for node in cluster.nodes:
            node.kill()
        with tarfile.open(archive, "w:gz") as tar:
            for node in cluster.nodes:
                tar.add(node.data_dir, node.name)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_it_opens_whole(archive, tmp_path):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    with Cluster(tmp_path) as cluster:
        for _ in range(3):
            cluster.add()
        cluster.found()
        status = cluster.call("status")
        assert [node["type"] for node in status["nodes"]] == ["disc", "disc", "ram"]
        assert {user["name"] for user in cluster.call("user.list")} == {"ada", "guest"}
        cluster.wait_queue("brief", messages=0)
        for kind in TYPES:
            cluster.wait_replicas(kind, 1 if kind == "classic" else 3)
            cluster.wait_queue(kind, messages=101, messages_dead_lettering=1, policy="caps")
            with connect(cluster.url) as client:
                client.exchange("news").publish(b"new", routing_key=f"{kind}.today")
                urgent, returned, *rest = (client.queue(kind).get() for _ in range(102))
            assert (urgent.body, urgent.headers["région"]) == (b"urgent", "eu")
            assert returned.redelivered and returned.headers["x-delivery-count"] == 1
            bodies = [message.body for message in (returned, *rest)]
            assert bodies == [*numbered(range(100, 200)), b"new"]


def test_there_is_an_archive_for_each_format():
    assert [path.name for path in ARCHIVES] == [
        f"format-{version}.tar.gz" for version in range(1, FORMAT_VERSION + 1)
    ]


if __name__ == "__main__":
    write_archive(sys.argv[1])
