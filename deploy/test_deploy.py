"""Runs this directory's files against real nodes: `pytest deploy`. It needs haproxy."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from broker.client.blocking import connect
from tests.interop.clients import pika_connection
from tests.processes.api import Api
from tests.processes.conftest import bytecode_cache, start_cluster  # noqa: F401
from tests.processes.harness import wait_until
from tests.processes.load import Load, assert_holds

HERE = Path(__file__).parent
PORTS = {7670: "port", 5672: "amqp_port", 15672: "http_port"}


@pytest.fixture
def cluster(start_cluster):  # noqa: F811
    return start_cluster(http=True)


@pytest.fixture
def proxy(cluster, tmp_path):
    """HAProxy with the shipped configuration, in which only the addresses are changed."""
    config, log = (HERE / "haproxy/haproxy.cfg").read_text(), tmp_path / "haproxy.log"
    with ExitStack() as stack:
        listeners = {}
        for port, attribute in PORTS.items():
            listeners[attribute] = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            config = config.replace(f"bind :{port}", f"bind fd@{listeners[attribute].fileno()}")
            for node in cluster.nodes:
                address = f"127.0.0.1:{getattr(node, attribute)}"
                config = config.replace(f"{node.name}:{port}", address)
        (tmp_path / "haproxy.cfg").write_text(config)
        process = subprocess.Popen(
            # -n keeps it within a small limit of open files.
            ["haproxy", "-db", "-n", "100", "-f", tmp_path / "haproxy.cfg"],
            pass_fds=[listener.fileno() for listener in listeners.values()],
            stdout=stack.enter_context(log.open("wb")),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        ports = {attribute: each.getsockname()[1] for attribute, each in listeners.items()}
        url = f"broker://guest:guest@127.0.0.1:{ports['port']}/"
        yield SimpleNamespace(**ports, url=url, log=log.read_text)


def serving_nodes(proxy):
    """Uses every protocol more often than there are nodes, and returns the nodes that answered."""
    names = set()
    for _ in range(4):
        with urlopen(f"http://127.0.0.1:{proxy.http_port}/health/ready") as response:
            assert json.load(response) == {"status": "ok"}
        with pika_connection(proxy.amqp_port) as connection:
            connection.channel().queue_declare("orders", passive=True)
        with connect(proxy.url) as client:
            names.add(client.node)
    return names


def test_haproxy_carries_all_three_protocols_past_a_killed_node(cluster, proxy):
    cluster.call("queue.declare", name="orders", type="quorum")
    cluster.wait_replicas("orders", 3)
    with Load(proxy.url, "orders") as load:
        connections = Api(cluster.nodes[0]).get("connections")
        (publisher,) = [each for each in connections if each["channels"]]
        victim = cluster.node(publisher["node"])
        victim.kill()
        load.wait_progress()
    assert serving_nodes(proxy) == {node.name for node in cluster.others(victim)}
    wait_until(lambda: f"amqp/{victim.name} is DOWN" in proxy.log(), "the check to fail")
    cluster.restart(victim)
    wait_until(lambda: victim.name in serving_nodes(proxy), "the node to get clients again")
    assert_holds(cluster, "orders", load.numbers)


def test_haproxy_avoids_a_node_that_listens_but_cannot_serve(cluster, proxy):
    cluster.call("queue.declare", name="orders", type="quorum")
    cluster.call("node.stop", name="node2")
    wait_until(lambda: "native/node2 is DOWN" in proxy.log(), "the check to fail")
    assert serving_nodes(proxy) == {"node1", "node3"}


def test_alerts_name_only_metrics_that_a_node_exports(start_cluster):  # noqa: F811
    with urlopen(f"{start_cluster(1, http=True).nodes[0].http_url}/metrics") as response:
        exported = set(re.findall(r"^\w+", response.read().decode(), re.MULTILINE))
    rules = (HERE / "prometheus/alerts.yml").read_text()
    named = set(re.findall(r"\b(?:broker|rabbitmq)_\w+", rules))
    assert named and named <= exported
