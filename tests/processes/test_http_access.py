"""Who may do what over HTTP, and how a browser stays logged in."""

import hashlib
from base64 import b64encode

import pika
import pytest

from tests.processes.api import Api, path

FROM_PAGE = {"X-Requested-With": "page"}


@pytest.fixture(scope="module")
def admin(shared_cluster):
    api = Api(shared_cluster.nodes[0])
    for vhost in "ours", "theirs":
        api.do("PUT", f"vhosts/{vhost}")
        api.do("PUT", f"queues/{vhost}/q")
    yield api
    for vhost in "ours", "theirs":
        api.do("DELETE", f"vhosts/{vhost}")


def log_in(node, user):
    """A client that has only the cookie."""
    browser = Api(node, user=None)
    reply = browser.request("POST", "login", {"username": user, "password": "secret"})
    cookie = reply.headers["Set-Cookie"]
    assert reply.json["name"] == user and "HttpOnly" in cookie and "SameSite=Strict" in cookie
    browser.headers = {"Cookie": cookie.partition(";")[0], **FROM_PAGE}
    return browser


def test_a_login_needs_a_password_and_a_tag(admin):
    for stranger in Api(admin.node, None), Api(admin.node, "guest", "wrong"):
        reply = stranger.request("GET", "overview")
        assert reply.status == 401 and reply.headers["WWW-Authenticate"].startswith("Basic")
    assert admin.status("GET", "whoami", headers={"Authorization": "Basic ???"}) == 401
    refused = admin.add_user("untagged", "", "ours").request("GET", "overview")
    assert refused.status == 401 and "management tag" in refused.reason


def test_each_tag_opens_its_own_routes(admin):
    tags = ["management", "policymaker", "monitoring", "administrator"]
    users = {tag: admin.add_user(f"only-{tag}", tag, "ours") for tag in tags}
    policy = {"pattern": "^none$", "definition": {"max-length": 1}}
    for method, route, body, allowed in [
        ("GET", "queues/ours/q", None, tags),
        ("PUT", "queues/ours/q", None, tags),
        ("GET", "queues/theirs", None, tags[2:]),
        ("GET", "consumers/theirs", None, tags[2:]),
        ("GET", "/metrics/per-object", None, tags[2:]),
        ("PUT", "policies/ours/p", policy, ["policymaker", "administrator"]),
        ("PUT", "policies/theirs/p", policy, tags[3:]),
        ("GET", "users", None, tags[3:]),
        ("PUT", "users/only-administrator", {"tags": "administrator"}, tags[3:]),
        ("GET", "definitions/ours", None, tags[3:]),
        ("POST", "definitions/ours", {"queues": []}, tags[3:]),
        ("DELETE", "queues/theirs/q/contents", None, []),  # A tag grants no permission.
    ]:
        statuses = {tag: user.status(method, route, body) for tag, user in users.items()}
        assert [tag for tag in tags if statuses[tag] < 300] == allowed, (route, statuses)
        assert all(statuses[tag] == 401 for tag in tags if tag not in allowed), (route, statuses)
    assert [tag for tag in tags if "mem_used" in users[tag].get("nodes/node1")] == tags[2:]
    for route in "queues", "exchanges", "bindings":
        assert {row["vhost"] for row in users["management"].get(route)} == {"ours"}
    assert users["management"].get("overview")["object_totals"]["queues"] == 1


def test_permissions_hold_as_on_the_other_protocols(admin):
    reader = admin.add_user(
        "reader", "management", "ours", {"configure": "", "write": "", "read": "^q$"}
    )
    assert reader.take("ours", "q") == []
    assert "write access" in reader.publish("ours", "q", "m").reason
    assert "configure access" in reader.request("DELETE", "queues/ours/q").reason
    assert [admin.status("DELETE", "permissions/ours/reader") for _ in range(2)] == [204, 404]
    assert reader.status("GET", "queues/ours/q") == 401
    assert reader.get("vhosts") == []


def test_a_user_sees_and_closes_only_its_own_connections(admin):
    user = admin.add_user("onlooker", "management", "ours")
    with pika.BlockingConnection(pika.URLParameters(admin.node.amqp_url + "ours")):
        (theirs,) = admin.get("vhosts/ours/connections")
        assert user.get("connections") == []
        assert user.status("DELETE", path("connections", theirs["name"])) == 401


def test_a_user_can_be_given_a_rabbitmq_hash_and_be_changed_in_part(admin):
    salted = b"salt" + hashlib.sha512(b"salt" + "pässword".encode()).digest()
    user = {"password_hash": b64encode(salted).decode(), "tags": "management, team"}
    assert admin.status("PUT", "users/hashed", user) == 201
    assert admin.status("PUT", "users/hashed", {"tags": ["monitoring"]}) == 204
    assert Api(admin.node, "hashed", "pässword").get("whoami")["tags"] == ["monitoring"]
    admin.do("POST", "users/bulk-delete", {"users": ["hashed", "absent"]})
    assert admin.status("GET", "users/hashed") == 404


def test_a_cookie_works_on_every_node_until_logout(shared_cluster, admin):
    admin.add_user("browser", "management")
    browser = log_in(admin.node, "browser")
    browser.node = shared_cluster.nodes[1]
    assert browser.get("whoami")["name"] == "browser"
    browser.do("POST", "logout")
    for browser.node in shared_cluster.nodes:
        reply = browser.request("GET", "whoami")
        assert reply.status == 401 and "WWW-Authenticate" not in reply.headers


def test_a_cookie_needs_its_header_and_ends_with_its_password(admin):
    admin.add_user("forgetful", "management")
    browser = log_in(admin.node, "forgetful")
    bare = Api(admin.node, None).request(
        "GET", "whoami", headers={"Cookie": browser.headers["Cookie"]}
    )
    assert bare.status == 401 and "X-Requested-With" in bare.reason
    admin.do("PUT", "users/forgetful", {"password": "another"})
    assert browser.status("GET", "whoami") == 401


def test_a_write_from_another_origin_is_refused(admin):
    for origin in "http://elsewhere.example", "http://127.0.0.1:1", "null":
        assert admin.status("PUT", "queues/ours/forged", None, {"Origin": origin}) == 403
        assert admin.status("POST", "login", {}, {"Origin": origin}) == 403
    assert admin.status("GET", "queues/ours/forged") == 404
    assert admin.status("PUT", "queues/ours/q", None, {"Origin": admin.node.http_url}) == 204
