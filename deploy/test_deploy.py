"""Runs this directory's files against real nodes: `pytest deploy`. It needs haproxy."""

import json
import os
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pika
import pytest

from broker.client import AccessRefused
from broker.client.blocking import connect
from tests.processes.api import Api
from tests.processes.conftest import bytecode_cache, start_cluster  # noqa: F401
from tests.processes.harness import wait_until
from tests.processes.load import Load, assert_holds
from tests.simulation.steps.raw import PREAMBLE, frame

HERE = Path(__file__).parent
PORTS = {7670: "port", 5672: "amqp_port", 15672: "http_port"}


@pytest.fixture
def cluster(start_cluster):  # noqa: F811
    started = start_cluster(http=True)
    Api(started.nodes[0]).add_user("ann", "management", "/")
    return started


@pytest.fixture
def name_server():
    """It gives 127.0.0.1 for the `known` names, and knows no others."""
    server = SimpleNamespace(known=set(), asked=[], socket=socket.socket(type=socket.SOCK_DGRAM))
    server.socket.bind(("127.0.0.1", 0))
    server.socket.settimeout(0.1)
    stop = threading.Event()

    def answer(query):
        question = query[12 : query.index(0, 12) + 5]
        server.asked.append(name := question[1 : 1 + question[0]].decode())
        has_address = name in server.known and question[-3] == 1
        head = bytes([0x81, 0x80 if name in server.known else 0x83, 0, 1, 0, has_address])
        record = bytes.fromhex("c00c 0001 0001 00000001 0004 7f000001") * has_address
        return query[:2] + head + bytes(4) + question + record

    def serve():
        while not stop.is_set():
            with suppress(TimeoutError):
                query, asker = server.socket.recvfrom(512)
                server.socket.sendto(answer(query), asker)

    (thread := threading.Thread(target=serve)).start()
    with server.socket:
        yield server
        stop.set()
        thread.join()


@pytest.fixture
def proxy(request, cluster, name_server, tmp_path):
    """HAProxy with the shipped configuration, in which only the addresses are changed.

    The nodes go by `localhost`, which only the hosts file has, or else by their names in DNS.
    """
    in_dns = getattr(request, "param", "") == "in DNS"
    config, log = (HERE / "haproxy/haproxy.cfg").read_text(), tmp_path / "haproxy.log"
    own_server = f"nameserver test 127.0.0.1:{name_server.socket.getsockname()[1]}"
    config = config.replace("parse-resolv-conf", own_server)
    with ExitStack() as stack:
        listeners = {}
        for port, attribute in PORTS.items():
            listeners[attribute] = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            config = config.replace(f"bind :{port}", f"bind fd@{listeners[attribute].fileno()}")
            for node in cluster.nodes:
                address = f"{node.name if in_dns else 'localhost'}:{getattr(node, attribute)}"
                config = config.replace(f"{node.name}:{port}", address)
        (tmp_path / "haproxy.cfg").write_text(config)
        process = subprocess.Popen(
            # -n keeps it within a small limit of open files.
            ["haproxy", "-db", "-n", "100", "-f", tmp_path / "haproxy.cfg"],
            pass_fds=[listener.fileno() for listener in listeners.values()],
            env=os.environ | ({"FOLLOW_DNS": "1"} if in_dns else {}),
            stdout=stack.enter_context(log.open("wb")),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        ports = {attribute: each.getsockname()[1] for attribute, each in listeners.items()}
        url = f"broker://ann:secret@127.0.0.1:{ports['port']}/"
        amqp_url = f"amqp://ann:secret@127.0.0.1:{ports['amqp_port']}/"
        yield SimpleNamespace(**ports, url=url, amqp_url=amqp_url, log=log.read_text)


def serving_nodes(proxy):
    """Uses every protocol more often than there are nodes, and returns the nodes that answered."""
    names = set()
    for _ in range(4):
        with urlopen(f"http://127.0.0.1:{proxy.http_port}/health/ready") as response:
            assert json.load(response) == {"status": "ok"}
        with pika.BlockingConnection(pika.URLParameters(proxy.amqp_url)) as connection:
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


def test_haproxy_avoids_a_node_that_listens_but_cannot_serve(cluster, proxy, name_server):
    cluster.call("queue.declare", name="orders", type="quorum")
    cluster.call("node.stop", name="node2")
    wait_until(lambda: "native/node2 is DOWN" in proxy.log(), "the check to fail")
    assert serving_nodes(proxy) == {"node1", "node3"}
    # DNS would deny a name that is only in the hosts file, and HAProxy would drop that node.
    assert not name_server.asked


@pytest.mark.parametrize("proxy", ["in DNS"], indirect=True)
def test_haproxy_can_follow_names_in_dns(cluster, proxy, name_server):
    cluster.call("queue.declare", name="orders", type="quorum")
    name_server.known.add("node2")
    wait_until(lambda: re.search("native/node2.* is UP", proxy.log()), "the name to resolve")
    wait_until(lambda: re.search("amqp/node2.* is UP", proxy.log()), "the name to resolve")
    wait_until(lambda: Api(proxy, None).status("GET", "/health/ready") == 200)
    assert serving_nodes(proxy) == {"node2"}


def test_a_node_sees_the_client_behind_haproxy_and_keeps_guest_out(cluster, proxy):
    assert "only connect via localhost" in Api(proxy).request("GET", "whoami").reason
    with pytest.raises(AccessRefused, match="only connect via localhost"):
        connect(proxy.url.replace("ann:secret", "guest:guest"))
    with pytest.raises(pika.exceptions.AMQPConnectionError, match="only connect via localhost"):
        pika.BlockingConnection(pika.URLParameters(f"amqp://127.0.0.1:{proxy.amqp_port}/"))
    hello = frame("hello", {"user": "ann", "password": "secret", "client_id": bytes(16)})
    with socket.create_connection(("127.0.0.1", proxy.port), 30, ("127.0.0.9", 0)) as client:
        client.sendall(PREAMBLE + hello)
        assert b"welcome" in client.recv(4096)
        listed = Api(cluster.nodes[0]).get("connections")
        assert client.getsockname() in [(each["peer_host"], each["peer_port"]) for each in listed]


def test_alerts_name_only_metrics_that_a_node_exports(start_cluster):  # noqa: F811
    with urlopen(f"{start_cluster(1, http=True).nodes[0].http_url}/metrics") as response:
        exported = set(re.findall(r"^\w+", response.read().decode(), re.MULTILINE))
    rules = (HERE / "prometheus/alerts.yml").read_text()
    named = set(re.findall(r"\b(?:broker|rabbitmq)_\w+", rules))
    assert named and named <= exported
