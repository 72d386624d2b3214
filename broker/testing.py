"""A real broker for an application's tests, in child processes on free ports."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from broker.client.blocking import connect
from broker.local_cluster import LocalCluster, LocalNode

__all__ = ["Broker", "Node", "start"]


class Node:
    """One node of a test broker. Its URLs reach it alone."""

    def __init__(self, cluster: LocalCluster, process: LocalNode, vhost: str) -> None:
        self._cluster = cluster
        self._process = process
        self.name = process.name
        self.url = process.url + vhost
        self.amqp_url = process.amqp_url + vhost
        self.http_url = process.http_url

    def kill(self) -> None:
        """End it as a crash would. It keeps its data and its ports."""
        self._process.kill()

    def start(self) -> None:
        """Start it again. Returns once it is ready, or at once if too few nodes run for that."""
        if not self._process.running:
            self._process.start()
        nodes = self._cluster.nodes
        if 2 * sum(node.running for node in nodes) > len(nodes):
            self._cluster.wait_ready()

    def log(self) -> str:
        return self._process.log()


class Broker:
    """From `start`, or the `mini_broker` fixture. The user `guest` has the password `guest`."""

    def __init__(self, cluster: LocalCluster, vhost: str = "") -> None:
        self._cluster = cluster
        self.vhost = vhost or "/"
        self.nodes = [Node(cluster, process, vhost) for process in cluster.nodes]
        self.url = cluster.url + vhost
        self.amqp_url = self.nodes[0].amqp_url
        self.http_url = self.nodes[0].http_url

    @contextmanager
    def empty_vhost(self) -> Iterator["Broker"]:
        """The same broker, with URLs for a new vhost that is deleted afterwards."""
        name = f"test-{secrets.token_hex(4)}"
        with connect(self._cluster.url) as client:
            client.call("vhost.add", name=name)
            client.call(
                "permission.set", user="guest", vhost=name, configure=".*", write=".*", read=".*"
            )
        try:
            yield Broker(self._cluster, name)
        finally:
            for node in self.nodes:  # The next test must not find one dead.
                node.start()
            with connect(self._cluster.url) as client:
                client.call("vhost.delete", name=name)


@contextmanager
def start(nodes: int = 1, **settings: object) -> Iterator[Broker]:
    """Run a broker for the time of a `with` block. Keywords are settings for every node."""
    if nodes < 1:
        raise ValueError("a broker needs at least one node")
    with (
        tempfile.TemporaryDirectory(prefix="mini-broker-") as directory,
        LocalCluster(Path(directory), http=True) as cluster,
    ):
        cluster.settings |= settings
        for _ in range(nodes):
            cluster.add()
        try:
            cluster.found()
            yield Broker(cluster)
        finally:
            for node in cluster.nodes:  # Their data is about to go, so they need no clean stop.
                node.kill()
