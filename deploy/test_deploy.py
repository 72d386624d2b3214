"""Runs these files against real nodes: `make deployment`. It needs haproxy and prometheus."""

import json
import os
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from urllib.request import urlopen

import pika
import pytest

from broker.client import AccessRefused
from broker.client.blocking import connect
from tests.processes.api import Api
from tests.processes.certificates import make_certificates, trusting, with_tls
from tests.processes.conftest import bytecode_cache, start_cluster  # noqa: F401
from tests.processes.harness import wait_until
from tests.processes.load import Load, assert_holds
from tests.simulation.steps.raw import PREAMBLE, frame

HERE = Path(__file__).parent
PORTS = {7670: "port", 5672: "amqp_port", 15672: "http_port"}


@pytest.fixture
def cluster(request, start_cluster, tmp_path):  # noqa: F811
    if getattr(request, "param", "") == "with TLS":
        started = start_cluster(0, http=True, **make_certificates(tmp_path))
        node = started.add()
        node.start()
        wait_until(lambda: " ready" in node.log())
        Api(node, tls=trusting(started.settings)).add_user("ann", "management", "/")
        return started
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
    absent = "|".join({"node1", "node2", "node3"} - {node.name for node in cluster.nodes})
    config = re.sub(f"    server ({absent}) .*\n", "", config)
    variables = {"FOLLOW_DNS": "1"} if in_dns else {}
    if ca_file := cluster.settings.get("tls_ca"):
        variables["TLS_CA"] = str(ca_file)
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
            env=os.environ | variables,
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


@pytest.mark.parametrize("cluster", ["with TLS"], indirect=True)
def test_haproxy_checks_over_tls_and_passes_it_through(cluster, proxy):
    (node,), trust = cluster.nodes, trusting(cluster.settings)
    node.stop()
    wait_until(lambda: "native/node1 is DOWN" in proxy.log(), "the check to fail")
    node.start()
    wait_until(lambda: "native/node1 is UP" in proxy.log(), "the check to pass")
    assert Api(proxy, "ann", "secret", trust).get("whoami")["name"] == "ann"
    with connect(with_tls(proxy.url), ca_file=cluster.settings["tls_ca"]) as client:
        client.declare_queue("orders")
    parameters = pika.URLParameters(proxy.amqp_url)
    parameters.ssl_options = pika.SSLOptions(trust)
    with pika.BlockingConnection(parameters) as connection:
        connection.channel().queue_declare("orders", passive=True)


def test_every_alert_passes_a_test_in_promtool():
    rules, tests = HERE / "prometheus/alerts.yml", HERE / "prometheus/alerts.test.yml"
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    seen_firing = set(re.findall(r'alertname="(\w+)"', tests.read_text()))
    assert set(re.findall(r"alert: (\w+)", rules.read_text())) == seen_firing
    subprocess.run(["promtool", "check", "config", rules.with_name("prometheus.yml")], check=True)


@pytest.mark.parametrize("cluster", ["with TLS"], indirect=True)
def test_prometheus_scrapes_over_tls_what_the_alerts_name_and_sees_an_outage(cluster, tmp_path):
    (node,), rules = cluster.nodes, (HERE / "prometheus/alerts.yml").read_text()
    config = (HERE / "prometheus/prometheus.tls.yml").read_text().replace("15s", "200ms")
    config = re.sub(r"targets: .*", f"targets: ['127.0.0.1:{node.http_port}']", config)
    directory = cluster.settings["tls_ca"].parent
    (directory / "prometheus.yml").write_text(config.replace(": broker", ": kubernetes-pods"))
    (directory / "alerts.yml").write_text(rules)
    log = tmp_path / "prometheus.log"

    def labels(label, query):
        with suppress(OSError), urlopen(f"http://{address}/api/v1/query?query={quote(query)}") as r:
            return {each["metric"][label] for each in json.load(r)["data"]["result"]}
        return set()

    with ExitStack() as stack:
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command.append("--web.listen-address=127.0.0.1:0")
        output = stack.enter_context(log.open("wb"))
        process = stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=output))
        stack.callback(process.kill)
        address = wait_until(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))[1]
        wait_until(lambda: labels("rabbitmq_cluster", "broker:ready:max == 1"), "a scrape")
        named = set(re.findall(r"\b(?:broker|rabbitmq)_\w+", rules)) - {"rabbitmq_cluster"}
        assert named and named <= labels("__name__", '{job="kubernetes-pods"}')
        node.kill()
        outage = {"BrokerNodeDown", "BrokerUnavailable"}
        wait_until(lambda: outage <= labels("alertname", "ALERTS"), "the alerts")
