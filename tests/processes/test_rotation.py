"""The manual's procedures for certificates and the cluster secret, under load."""

import signal
import time
from http.client import HTTPException

import pika
import pytest

from broker.client import BrokerError
from broker.client.blocking import connect
from tests.processes.api import Api
from tests.processes.certificates import (
    make_certificates,
    presented,
    settings_in,
    trusting,
    with_tls,
)
from tests.processes.harness import error_line, run_broker, wait_until
from tests.processes.load import Load
from tests.processes.metrics import scrape

OLD, NEW = "the-old-secret-of-this-test", "the-new-secret-of-this-test"


def restart(node, api, **settings):
    """One step of a rolling restart. Every link and replica must be back before the next."""
    assert node.stop() == 0
    node.settings |= settings
    node.start()

    def is_whole():
        try:
            queue, nodes = api.request("GET", "queues/%2F/orders"), api.request("GET", "nodes")
        except ConnectionError:
            return False
        is_linked = nodes.status == 200 and all(each["running"] for each in nodes.json)
        return is_linked and len(queue.json.get("synchronised") or ()) == 3

    wait_until(is_whole, f"{node.name} to be back")


def assert_holds(url, loads, **options):
    with connect(url, **options) as client:
        wanted = sum(load.confirmed for load in loads)
        wait_until(lambda: client.call("queue.show", name="orders")["messages"] == wanted)


def log_in(node):
    reply = Api(node, None).request("POST", "login", {"username": "guest", "password": "guest"})
    return {"Cookie": reply.headers["Set-Cookie"].partition(";")[0], "X-Requested-With": "page"}


def knows(node, login):
    return Api(node, None).status("GET", "whoami", headers=login) == 200


def test_the_secret_rotates_node_by_node(start_cluster):
    cluster = start_cluster(http=True, cluster_secret=OLD)
    cluster.call("queue.declare", name="orders", type="quorum")
    first = cluster.nodes[0]
    earlier = log_in(first)
    with Load(cluster.url, "orders") as load:
        for node in cluster.nodes:
            restart(node, Api(node), cluster_secret=NEW, cluster_secret_previous=OLD)
            assert knows(node, earlier)
            load.wait_progress()
        later = log_in(first)
        for node in cluster.nodes:
            restart(node, Api(node), cluster_secret_previous="")
            assert knows(node, later) and not knows(node, earlier)
            load.wait_progress()
    assert_holds(cluster.url, [load])
    stranger = cluster.add(join=first.address, cluster_secret=OLD)
    stranger.start()
    wait_until(lambda: "the cluster secrets differ" in stranger.log())
    assert not any(secret in node.log() for node in cluster.nodes for secret in (OLD, NEW))


def test_a_running_cluster_changes_to_tls(start_cluster, tmp_path):
    cluster, files = start_cluster(http=True), make_certificates(tmp_path)
    cluster.call("queue.declare", name="orders", type="quorum")
    first, trust, ca_file = cluster.nodes[0], trusting(files), files["tls_ca"]
    plain_amqp, sealed_amqp = pika.URLParameters(first.amqp_url), pika.URLParameters(first.amqp_url)
    sealed_amqp.ssl_options = pika.SSLOptions(trust)

    with Load(cluster.url, "orders") as plain:
        for node in cluster.nodes:
            restart(node, Api(node), **files, tls_optional=True)
            plain.wait_progress()
    with Load(with_tls(cluster.url), "orders", ca_file=ca_file) as sealed:
        with (
            pika.BlockingConnection(plain_amqp),
            pika.BlockingConnection(sealed_amqp),
            connect(first.url),
        ):
            kinds = {(each["protocol"], each["ssl"]) for each in Api(first).get("connections")}
            assert kinds == {(it, tls) for it in ("native", "AMQP 0-9-1") for tls in (False, True)}
        for node in cluster.nodes:
            restart(node, Api(node, tls=trust), tls_optional=False)
            sealed.wait_progress()
    assert_holds(with_tls(cluster.url), [plain, sealed], ca_file=ca_file)
    with pytest.raises(BrokerError, match="needs brokers://"):
        connect(first.url)
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        pika.BlockingConnection(plain_amqp)
    with pytest.raises((HTTPException, ConnectionError)):
        Api(first).get("whoami")


def test_certificates_and_their_authority_change_with_no_restart(start_cluster, tmp_path):
    old, new = make_certificates(tmp_path / "old"), make_certificates(tmp_path / "new")
    (both := tmp_path / "both").write_text(old["tls_ca"].read_text() + new["tls_ca"].read_text())
    (mount := tmp_path / "mount").mkdir()
    for link in (mounted := settings_in(mount)).values():
        link.symlink_to(f"..data/{link.name}")

    def update(name, files):
        """As the kubelet updates a Secret's volume."""
        (mount / name).mkdir()
        for setting, path in settings_in(mount / name).items():
            path.write_bytes(files[setting].read_bytes())
        (mount / "..next").symlink_to(name)
        (mount / "..next").replace(mount / "..data")

    def wait_logged(text, times):
        wait_until(lambda: all(node.log().count(text) == times for node in nodes), text)

    def figure(name):
        return {it.labels.get("file"): it.value for it in scrape(api) if it.name == name}

    update("first", old)
    cluster = start_cluster(0, http=True, **mounted)
    first, _ = nodes = cluster.add(), cluster.add()
    for node in nodes:
        node.settings["peers"] = ",".join(each.address for each in nodes)
        node.start()
    api, url = Api(first, tls=trusting({"tls_ca": both})), with_tls(cluster.url)
    wait_logged(" ready\n", 1)
    api.do("PUT", "queues/%2F/orders", {"type": "quorum"})

    with Load(url, "orders", ca_file=both) as load:
        update("too soon", new | {"tls_ca": old["tls_ca"]})
        wait_logged("refused the new TLS files", 1)
        assert presented(first.port) == old["tls_cert"].read_text()
        assert figure("broker_tls_reload_refused") == {None: 1}
        steps = old | {"tls_ca": both}, new | {"tls_ca": both}, new
        for number, files in enumerate(steps, 1):
            update(f"step {number}", files)
            wait_logged("reloaded the TLS files", number)
            load.wait_progress()
        first.send(signal.SIGHUP)
        wait_until(lambda: first.log().count("reloaded the TLS files") == 4)
    for port in first.port, first.amqp_port, first.http_port:
        assert presented(port) == new["tls_cert"].read_text()
    assert figure("broker_tls_reload_refused") == {None: 0}
    assert_holds(url, [load], ca_file=both)

    expiries = figure("broker_tls_expiry_timestamp_seconds")
    days = {file: round((expiry - time.time()) / 86400) for file, expiry in expiries.items()}
    assert days == {"tls_cert": 365, "tls_ca": 3650}
    check = "health/checks/certificate-expiration"
    for within in "364/days", "52/weeks", "11/months":
        assert api.get(f"{check}/{within}") == {"status": "ok"}
    for within, status in {"53/weeks": 503, "13/months": 503, "1/eons": 400, "x/days": 400}.items():
        assert api.status("GET", f"{check}/{within}") == status
    native, *_ = api.request("GET", f"{check}/2/years").json["expired"]
    assert (native["port"], native["cacertfile_expires_on"]) == (first.port, [])
    assert native["certfile_expires_on"] == [
        time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(expiries["tls_cert"]))
    ]


def test_a_change_over_does_not_begin_with_a_certificate_that_peers_refuse(start_cluster, tmp_path):
    files, cluster = make_certificates(tmp_path, NAMES="DNS:elsewhere"), start_cluster(0)
    node = cluster.add(**files, tls_optional=True, join=cluster.add().address)
    assert "not valid for '127.0.0.1'" in error_line(run_broker("start", settings=node.settings))
