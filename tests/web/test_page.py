"""The web page, driven as a person would drive it, against real nodes."""

import pika
import pytest
from playwright.sync_api import Error, expect

from broker.client.blocking import connect
from tests.interop.clients import pika_connection
from tests.web.conftest import CHROMIUM
from tests.web.steps import (
    MARKUP,
    assert_shown_as_text,
    button,
    card,
    fill_in,
    go,
    log_in,
    tile,
)

pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="the web page is not tested: install chromium, and put it on PATH"
)

# A form of plain text whose one field, with its "=", reads as JSON.
POST_FORM = """action => {
    const form = document.body.appendChild(document.createElement("form"));
    const field = form.appendChild(document.createElement("input"));
    Object.assign(field, { name: '{"routing_key": "web-kept", "payload": "', value: '"}' });
    Object.assign(form, { action, method: "POST", enctype: "text/plain" }).submit();
}"""


@pytest.fixture
def node(shared_cluster):
    return shared_cluster.nodes[0]


def test_the_leader_moves_when_its_node_dies_and_the_message_stays(page, start_cluster):
    cluster = start_cluster(http=True)
    cluster.call("queue.declare", name="audit", type="mirrored", node="node1")
    log_in(page, cluster.nodes[0], at="queues")
    fill_in(page, "Add queue", {"Name": "orders", "Type": "quorum", "Leader's node": "node2"})
    replicas = card(page, "Replicas")
    expect(replicas.locator(".replica.leader")).to_contain_text("node2")
    expect(replicas).to_contain_text("Safe: can lose 1 node")
    fill_in(page, "Publish", {"Body": "the first order"})
    expect(tile(page, "Ready")).to_have_text("1")

    cluster.node("node2").kill()
    expect(replicas.locator(".replica.offline")).to_contain_text("node2")
    expect(replicas.get_by_role("log")).to_contain_text("became the leader")
    expect(replicas.locator(".replica.leader")).to_contain_text(cluster.leader_of("orders").name)
    expect(replicas).to_contain_text("At risk")
    fill_in(page, "Get messages")
    expect(card(page, "Messages").locator("pre")).to_have_text("the first order")

    go(page, "Overview")
    expect(page.locator(".node", has_text="node2")).to_contain_text("down")
    troubled = card(page, "Queues that need attention").get_by_role("row")
    expect(troubled.filter(has_text="orders")).to_contain_text("1 offline")
    expect(troubled.filter(has_text="audit")).to_contain_text("1 missing")
    cluster.nodes[0].kill()
    expect(page.get_by_role("alert")).to_have_text("This node is not answering.")


def test_markup_in_every_name_and_body_stays_text(page, node):
    main = page.get_by_role("main")
    log_in(page, node, at="vhosts")
    fill_in(page, "Add vhost", {"Name": MARKUP})
    assert_shown_as_text(main)
    named = {"Name": MARKUP, "Vhost": MARKUP}

    go(page, "Policies")
    rule = {"Dead letters": "exchange", "Dead-letter exchange": MARKUP}
    fill_in(page, "Add policy", named | rule | {"Pattern": "<i>"}, review=MARKUP)
    assert_shown_as_text(main, 3)

    go(page, "Exchanges")
    fill_in(page, "Add exchange", named | {"Type": "fanout"})
    assert_shown_as_text(page.get_by_role("heading", level=1))

    go(page, "Queues")
    table = {"Arguments: key": MARKUP, "Arguments: value": MARKUP}
    fill_in(page, "Add queue", named | {f"Other {key.lower()}": MARKUP for key in table})
    assert_shown_as_text(card(page, "Settings"), 4)
    fill_in(page, "Add binding", table | {"From exchange": MARKUP, "Routing key": MARKUP})
    assert_shown_as_text(card(page, "Bindings"), 5)
    fill_in(page, "Publish", {"Body": MARKUP, "Headers: key": MARKUP, "Headers: value": MARKUP})
    fill_in(page, "Get messages")
    assert_shown_as_text(card(page, "Messages"), 4)
    fill_in(page, "Unbind")
    expect(button(page, "Unbind")).to_have_count(0)

    go(page, "Queues")
    page.get_by_role("searchbox").fill(MARKUP)
    expect(page.locator("tbody tr")).to_have_count(1)
    assert_shown_as_text(page.locator("tbody"), 2)

    go(page, "Users")
    user = {"Name": MARKUP, "Password": "pässword", "management": True}
    fill_in(page, "Add user", user | {"Full permissions in": MARKUP})
    assert_shown_as_text(main, 3)

    # The new user has only the management tag, and still gets working pages.
    button(page, "Log out").click()
    expect(button(page, "Log in")).to_be_visible()
    log_in(page, node, MARKUP, "pässword", at="queues")
    expect(page.get_by_role("link", name="Users")).to_have_count(0)
    go(page, MARKUP)
    expect(card(page, "Replicas").locator(".replica")).to_have_count(3)
    go(page, "Overview")
    expect(page.locator(".node")).to_have_count(3)
    node.call("user.delete", name=MARKUP)
    expect(page.get_by_role("alert")).to_have_text("Your login has ended.")


def test_a_mirror_is_synchronised_and_its_queue_purged_and_deleted(page, node):
    with connect(node.url) as client:
        client.declare_queue("web-audit").publish_many([b"entry"] * 3)
    manual = {"ha-mode": "all", "ha-sync-mode": "manual"}
    node.call("policy.set", name="web", pattern="^web-audit$", definition=manual)
    log_in(page, node, at="queues/%2F/web-audit")
    expect(page.get_by_text("unsynchronised", exact=True)).to_have_count(2)
    button(page, "Sync").click()
    expect(page.locator(".replica.synchronised")).to_have_count(2)
    fill_in(page, "Get messages", {"Afterwards": "Remove them"})
    expect(tile(page, "Ready")).to_have_text("2")
    fill_in(page, "Purge")
    expect(tile(page, "Ready")).to_have_text("0")
    fill_in(page, "Delete")
    expect(page.get_by_role("heading", level=1)).to_have_text("Queues")
    assert "web-audit" not in [queue["name"] for queue in node.call("queue.list")]


def test_a_consumer_is_listed_and_its_connection_closed(page, node):
    node.call("user.add", name="web-worker", password="secret")
    everything = dict.fromkeys(("configure", "write", "read"), ".*")
    node.call("permission.set", user="web-worker", vhost="/", **everything)
    log_in(page, node)
    login, named = pika.PlainCredentials("web-worker", "secret"), {"connection_name": MARKUP}
    with pika_connection(node.amqp_port, credentials=login, client_properties=named) as connection:
        channel = connection.channel()
        channel.queue_declare("web-jobs", durable=True)
        channel.basic_consume("web-jobs", print, consumer_tag=MARKUP)
        page.goto(f"{node.http_url}/#/queues/%2F/web-jobs")
        assert_shown_as_text(card(page, "Consumers"))
        go(page, "Connections")
        row = page.get_by_role("row").filter(has_text="web-worker")
        assert_shown_as_text(row)
        fill_in(page, "Close", within=row)
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker):
            channel.start_consuming()
    expect(row).to_have_count(0)


def test_a_form_says_what_is_wrong_and_changes_nothing(page, node):
    log_in(page, node, at="users")
    fill_in(page, "Add user", {"Name": "guest", "Password": "new"}, refusal="That name is taken")
    go(page, "Queues")
    fill_in(page, "Add queue", {"Name": ".."}, refusal="cannot address")
    ttl = {"Name": "web-bad", "Other arguments: key": "x-message-ttl"}
    fill_in(page, "Add queue", ttl | {"Other arguments: value": "soon"}, refusal="x-message-ttl")
    fill_in(
        page, "Add queue", ttl | {"Other arguments: value": str(2**53 + 1)}, refusal="too large"
    )
    assert "web-bad" not in [queue["name"] for queue in node.call("queue.list")]


def test_a_long_list_is_searched_sorted_and_paged_by_keyboard(page, node):
    with connect(node.url) as client:
        for number in range(60):
            client.declare_exchange(f"web-page-{number:02}")
    log_in(page, node, at="exchanges")
    names = page.locator("tbody tr td:first-child")
    page.keyboard.press("/")
    page.keyboard.type("web-page")
    expect(page.locator(".pager")).to_contain_text("50 of 60")
    button(page, "Next").press("Enter")
    expect(names).to_have_count(10)
    expect(button(page, "Next")).to_be_focused()
    page.reload()
    expect(names.first).to_have_text("web-page-50")
    page.get_by_role("button", name="Name").press("Enter")
    expect(names.first).to_have_text("web-page-59")

    # A row that arrives above does not take the focus away.
    link = page.get_by_role("link", name="web-page-58")
    link.focus()
    node.call("exchange.declare", name="web-page-99")
    expect(names.first).to_have_text("web-page-99")
    expect(link).to_be_focused()


def test_login_logout_and_theme(page, node):
    page.goto(node.http_url)
    expect(page.get_by_label("User")).to_be_focused()
    page.keyboard.type("guest")
    page.get_by_label("Password").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).not_to_be_empty()
    log_in(page, node)
    expect(page.locator(".node")).to_have_count(3)
    expect(card(page, "Depth").locator("path.line")).to_have_count(3)

    button(page, "Switch between light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    button(page, "Log out").click()
    expect(button(page, "Log in")).to_be_visible()
    assert page.request.get(f"{node.http_url}/api/whoami").status == 401


def test_the_policy_forbids_markup_from_strings_and_inline_code(browser, node):
    with browser.new_context() as context:
        page = context.new_page()
        headers = page.goto(node.http_url).headers
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")
        unchanged = page.request.get(node.http_url, headers={"If-None-Match": headers["etag"]})
        assert unchanged.status == 304


def test_a_page_from_another_origin_cannot_use_the_login(browser, shared_cluster):
    here, other = shared_cluster.nodes[:2]
    here.call("queue.declare", name="web-kept")
    with browser.new_context() as context:
        page = context.new_page()
        log_in(page, here)
        # Another port is another origin but the same site, so the cookie does go along.
        page.goto(f"{other.http_url}/health/live")
        url = f"{here.http_url}/api/exchanges/%2F/amq.default/publish"
        with page.expect_response(url) as answer:
            page.evaluate(POST_FORM, url)
        assert answer.value.status == 403
    assert here.call("queue.show", name="web-kept")["messages"] == 0
