"""What a node makes of a proxy's header, of the name that a browser uses, and of early logins."""

import json
import socket
import ssl
from base64 import b64encode
from http.client import HTTPConnection

import pika
import pytest
import trustme

from broker.client import blocking
from tests.processes.api import Api
from tests.processes.harness import TIMEOUT_S, wait_until

ADMINISTRATOR = {"password": "chosen", "tags": "administrator"}
VERSION_1 = b"PROXY TCP4 127.0.0.1 127.0.0.1 4660 80\r\n"
VERSION_2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\x7f\0\0\1\x7f\0\0\1\x12\x34\0\x50"


def from_page_of(host):
    return {"Host": host, "Origin": f"http://{host}", "X-Requested-With": "page"}


@pytest.mark.parametrize(("user", "password"), [("guest", "guest"), ("admin", "change-me")])
def test_a_published_password_works_only_under_a_loopback_name(start_cluster, user, password):
    cluster = start_cluster(0, http=True)
    node = cluster.add(default_user=user, default_password=password)
    node.start()
    wait_until(lambda: " ready" in node.log())
    api, browser, foreign = Api(node, user, password), Api(node, None), from_page_of("a.example")
    login = {"username": user, "password": password}
    refused = api.request("PUT", "users/second", ADMINISTRATOR, foreign)
    assert refused.status == 401 and "only under localhost" in refused.reason
    assert api.status("GET", "definitions", headers={"Host": "a.example"}) == 401
    assert browser.status("POST", "login", login, foreign) == 401
    cookie = browser.request("POST", "login", login).headers["Set-Cookie"].partition(";")[0]
    browser.headers = {"Cookie": cookie}
    assert browser.status("GET", "whoami", headers=foreign) == 401
    for host in "localhost:1", "127.0.0.1", "[::1]:1":
        assert browser.status("GET", "whoami", headers=from_page_of(host)) == 200
    assert api.status("PUT", "users/second", ADMINISTRATOR, from_page_of("localhost")) == 201
    assert Api(node, "second", "chosen").status("GET", "whoami", headers=foreign) == 200


def test_guest_is_not_local_behind_a_web_proxy(shared_cluster):
    api = Api(shared_cluster.nodes[0])
    assert api.status("GET", "whoami", headers={"X-Forwarded-For": "127.0.0.1"}) == 401


@pytest.mark.parametrize("with_tls", [False, True])
def test_a_proxys_header_may_come_first(start_cluster, tmp_path, with_tls):
    authority, pem, tls = trustme.CA(), tmp_path / "node.pem", ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(tls)
    node = start_cluster(0, http=True).add(**{"tls_cert": pem} if with_tls else {})
    node.start()
    wait_until(lambda: " ready" in node.log())
    Api(node, tls=tls if with_tls else None).add_user("ann", "management")

    def whoami(login, *pieces):
        connection = HTTPConnection("127.0.0.1")
        raw = socket.create_connection(("127.0.0.1", node.http_port), TIMEOUT_S)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            raw.sendall(piece)
        with tls.wrap_socket(raw, server_hostname="127.0.0.1") if with_tls else raw as opened:
            connection.sock = opened
            headers = {"Authorization": f"Basic {b64encode(login).decode()}"}
            connection.request("GET", "/api/whoami", headers=headers)
            return json.load(connection.getresponse())

    assert whoami(b"guest:guest")["name"] == "guest"
    for header in VERSION_1, VERSION_2:
        assert "localhost" in whoami(b"guest:guest", header)["reason"]
        assert whoami(b"ann:secret", *(bytes([byte]) for byte in header))["name"] == "ann"
    with pytest.raises(OSError):
        whoami(b"ann:secret", b"PROXY nonsense\r\n")


def test_a_silent_http_socket_is_closed(start_cluster):
    (node,) = start_cluster(1, http=True, handshake_timeout_s=1).nodes
    for start in b"", VERSION_1[:9], VERSION_1, b"GET / HTTP/1.1\r\n":
        with socket.create_connection(("127.0.0.1", node.http_port), TIMEOUT_S) as raw:
            raw.sendall(start)
            assert raw.recv(1) == b""


def test_pika_does_not_blame_the_password_for_a_starting_node(start_cluster):
    cluster = start_cluster(0)
    first, second = cluster.add(), cluster.add()
    for node in cluster.nodes:
        node.settings["peers"] = f"{first.address},{second.address}"
    first.start()
    wait_until(lambda: "waiting for" in first.log())
    with pytest.raises(pika.exceptions.AMQPConnectionError, match="the node is starting") as told:
        pika.BlockingConnection(pika.URLParameters(first.amqp_url))
    assert "Probable" not in type(told.value).__name__
    second.start()
    with pika.BlockingConnection(pika.URLParameters(f"{first.amqp_url}?connection_attempts=20")):
        pass


def test_a_default_user_that_is_set_later_takes_the_place_of_guest(start_cluster):
    (node,) = start_cluster(1, http=True).nodes
    node.stop()
    node.settings |= {"default_user": "admin", "default_password": "chosen"}
    node.start()
    with wait_until(lambda: blocking.connect(f"broker://admin:chosen@{node.address}/")) as admin:
        assert admin.call("user.list") == [{"name": "admin", "tags": ["administrator"]}]
    assert Api(node).status("GET", "whoami") == 401
