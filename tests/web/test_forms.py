"""Forms do what they show, and say what became of a request."""

import re

import pytest
from playwright.sync_api import expect

from tests.interop.clients import pika_connection
from tests.processes.api import Api
from tests.web.conftest import CHROMIUM
from tests.web.steps import button, card, fill, fill_in, go, log_in, row_of, send, tile

pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="the web page is not tested: install chromium, and put it on PATH"
)


@pytest.fixture
def api(shared_cluster):
    return Api(shared_cluster.nodes[0])


@pytest.fixture
def vhost(api, request):
    name = request.node.name[-40:]
    api.do("PUT", f"vhosts/{name}", {})
    yield name
    api.request("DELETE", f"vhosts/{name}")


def test_an_edit_of_a_user_sends_only_what_changed(page, api, vhost):
    narrow = {"configure": "^a$", "write": "^b$", "read": "^c$"}
    api.add_user("web-ann", "administrator", vhost, narrow)
    log_in(page, api.node, at="users?name=web-ann")
    dialog = fill(page, "Grant", {"Vhost": vhost})
    expect(dialog.get_by_label("Write")).to_have_value("^b$")
    api.do("PATCH", f"permissions/{vhost}/web-ann", {"configure": ""})
    dialog.get_by_label("Read").fill("^d$")
    send(page)
    assert narrow | {"configure": "", "read": "^d$"} == {
        key: api.get(f"permissions/{vhost}/web-ann")[key] for key in narrow
    }
    fill_in(page, "Topics", {"Vhost": vhost, "Write": "^orders"})
    expect(row_of(page, "web-ann")).to_contain_text('write "^orders"')

    fill(page, "Edit", {"New password": "changed"})
    api.do("PUT", "users/web-ann", {"tags": "monitoring"})
    send(page)
    assert Api(api.node, "web-ann", "changed").get("whoami")["tags"] == ["monitoring"]
    fill(page, "Edit", {"New password": "again"})
    api.do("DELETE", "users/web-ann")
    send(page, refusal="has been deleted")
    assert api.status("GET", "users/web-ann") == 404


def test_a_policy_is_previewed_and_its_mirroring_has_fields(page, api, vhost):
    api.do("PUT", f"queues/{vhost}/logs", {})
    api.do("PUT", f"policies/{vhost}/old", {"pattern": "", "definition": {"delivery-limit": 3}})
    for _ in range(3):
        api.publish(vhost, "logs", "entry")
    log_in(page, api.node, at=f"policies?vhost={vhost}&name=cap")
    wanted = {"Name": "cap", "Most messages": "1", "Priority": "1", "Mirroring": "exactly"}
    dialog = fill(page, "Add policy", wanted)
    button(dialog, "Preview").click()
    expect(dialog.locator("input:invalid")).to_be_focused()
    dialog.get_by_label("Pattern").fill("^logs")
    button(dialog, "Preview").dblclick()
    for words in "apply to 1 queue", "displaces old", "2 messages will be removed", "2 dropped":
        expect(card(page, "Preview")).to_contain_text(words)
    assert api.status("GET", f"policies/{vhost}/cap") == 404
    send(page)

    fill(page, "Edit", {"Mirroring": "all"})
    api.do("PATCH", f"policies/{vhost}/cap", {"definition": {"max-length": 7}})
    send(page, review="No message would go")
    assert api.get(f"policies/{vhost}/cap")["definition"] == {"max-length": 7, "ha-mode": "all"}

    page.goto(f"{api.node.http_url}/#/queues/{vhost}/logs")
    expect(page.get_by_role("main")).to_contain_text("2 over its length limit")
    expect(fill(page, "Convert").get_by_role("option")).to_have_text(["Quorum"])

    page.goto(f"{api.node.http_url}/#/policies")
    go(page, "Operator policies")
    wanted = {"Name": "web-ceiling", "Vhost": vhost, "Pattern": "logs", "Most bytes": "1"}
    fill_in(page, "Add operator policy", wanted, review="Up to 1 message may go")
    expect(row_of(page, "web-ceiling")).to_contain_text("max-length-bytes 1")


def test_convert_offers_no_type_that_a_policy_would_refuse(page, api, vhost):
    api.do("PUT", f"queues/{vhost}/q", {"type": "quorum"})
    log_in(page, api.node, at=f"queues/{vhost}/q")
    expect(fill(page, "Convert").get_by_role("option")).to_have_text(["Mirrored", "Classic"])
    page.keyboard.press("Escape")
    api.do("PUT", f"policies/{vhost}/ha", {"pattern": "", "definition": {"ha-mode": "all"}})
    assert api.status("POST", f"queues/{vhost}/q/convert", {"type": "classic"}) == 400
    expect(fill(page, "Convert").get_by_role("option")).to_have_text(["Mirrored"])


def test_a_message_that_is_removed_is_shown_whatever_its_headers(page, api, vhost):
    api.do("PUT", f"queues/{vhost}/q", {})
    death = {"queue": "", "reason": "", "exchange": "", "count": 1, "time": 1}
    headers = {"x-death": [death | {"routing-keys": [1 << 60]}]}
    api.publish(vhost, "q", "the only copy", properties={"headers": headers})
    log_in(page, api.node, at=f"queues/{vhost}/q")
    fill_in(page, "Get messages", {"Afterwards": "Remove them"})
    expect(card(page, "Messages").locator("pre")).to_have_text("the only copy")


def test_dead_letters_are_accounted_for(page, api, vhost):
    log_in(page, api.node, at=f"queues?vhost={vhost}")
    wanted = {"Name": "work", "Dead letters": "queue", "Dead-letter queue": "dead"}
    fill_in(page, "Add queue", wanted, review="The dead-letter queue dead does not exist")
    expect(page.locator("main .caution")).to_contain_text("dead letters are lost")
    rejected = {"Afterwards": "Reject them"}
    api.publish(vhost, "work", "first")
    fill_in(page, "Get messages", rejected)
    expect(card(page, "Messages")).to_contain_text("1 dropped for good")

    api.do("PUT", f"queues/{vhost}/dead", {})
    api.publish(vhost, "work", "second", properties={"headers": {"n": 5, "s": "5"}})
    fill_in(page, "Get messages", rejected)
    expect(card(page, "Messages")).to_contain_text("1 dead-lettered")
    card(page, "Messages").get_by_role("link", name="dead", exact=True).click()
    expect(tile(page, "Ready")).to_have_text("1")
    fill_in(page, "Peek")
    expect(page.locator(".deaths")).to_contain_text("Rejected in work")
    expect(card(page, "Messages")).to_contain_text('n 5s "5"')
    fill_in(page, "Purge")
    expect(card(page, "Messages").locator("pre")).to_have_count(0)

    kept = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    api.do("PUT", f"queues/{vhost}/kept", {"arguments": kept | {"x-dead-letter-exchange": "no"}})
    for body in "dies", "stays":
        api.publish(vhost, "kept", body)
    assert api.take(vhost, "kept", "reject_requeue_false", count=1)[0]["outcome"] == "waiting"
    page.goto(f"{api.node.http_url}/#/queues?vhost={vhost}&name=kep")
    go(page, "kept")
    expect(page.get_by_role("main")).to_contain_text("1 dead letter waits here")
    button(page, "Delete").dblclick()
    for words in f"in vhost {vhost}", "2 messages will go for good, counting 1 dead letter":
        expect(page.get_by_role("dialog")).to_contain_text(words)
    send(page)
    expect(page.get_by_role("searchbox")).to_have_value("kep")


def test_likely_mistakes_are_flagged_and_what_is_refused_is_not_offered(page, api, vhost):
    log_in(page, api.node, at=f"queues?vhost={vhost}")
    typo = {"Other arguments: key": "x-max-lenght", "Other arguments: value": "5"}
    dialog = fill(page, "Add queue", {"Name": "jobs ", "Type": "quorum"} | typo)
    expect(dialog.get_by_label("Durable")).to_be_hidden()
    button(dialog, "Add queue").click()
    for words in "ends with a space", "Did you mean x-max-length?":
        expect(dialog).to_contain_text(words)
    button(dialog, "Remove this row").first.click()
    dialog.get_by_label("Name").fill("jobs")
    dialog.get_by_label("Dead letters").select_option("queue")
    dialog.get_by_label("Dead-letter queue").fill("jobs.dead")
    dialog.get_by_label("Add that queue").check()
    send(page)
    expect(card(page, "Settings")).to_contain_text("Dead letters go to jobs.dead")
    assert "x-max-lenght" not in api.get(f"queues/{vhost}/jobs")["arguments"]

    go(page, "Exchanges")
    types = {"Type": "x-delayed-message", "Then routes as": "x-consistent-hash"}
    fill_in(page, "Add exchange", {"Name": "spread", "Vhost": vhost} | types)
    fill_in(page, "Add binding", {"To queue": "jobs", "Weight": "3"})
    assert api.get(f"exchanges/{vhost}/spread/bindings/source")[0]["routing_key"] == "3"


def test_messages_are_filtered_and_discarded(page, api, vhost):
    api.do("PUT", f"queues/{vhost}/orders", {})
    for number in range(3):
        properties = {"message_id": f"m{number}", "headers": {"odd": number % 2}}
        api.publish(vhost, "orders", f"order {number}", properties=properties)
    log_in(page, api.node, at=f"queues/{vhost}/orders")
    fill_in(page, "Peek", {"With headers: key": "odd", "With headers: value": "0"})
    bodies = card(page, "Messages").locator("pre")
    expect(bodies).to_have_text(["order 0", "order 2"])
    button(page, "Discard this").first.click()
    send(page, review="1 waiting message matches")
    expect(card(page, "Messages")).to_contain_text("may no longer be in it")
    expect(card(page, "Messages").locator(".chip")).to_have_count(0)
    button(page, "Peek again").click()
    expect(bodies).to_have_text(["order 2"])


def test_the_page_follows_tags_and_vhosts(page, api, vhost):
    api.add_user("web-bob", "administrator")
    log_in(page, api.node, "web-bob", "secret", at=f"vhosts?name={vhost}")
    fill(page, "Edit", {"Default queue type": "quorum", "Tags": "eu, test"})
    api.do("PUT", f"vhosts/{vhost}", {"description": "set elsewhere"})
    send(page)
    fill_in(page, "Limits", {"Most queues": "4"})
    for words in "quorum", "eutest", "set elsewhere", "max-queues 4":
        expect(row_of(page, vhost)).to_contain_text(words)
    fill_in(page, "Limits", {"Most queues": ""})
    expect(row_of(page, vhost)).not_to_contain_text("max-queues")
    go(page, vhost)
    choices = page.get_by_label("Vhost")
    expect(choices).to_have_value(vhost)
    api.do("DELETE", f"vhosts/{vhost}")
    expect(page.locator("#notices")).to_contain_text("so all are listed")
    api.do("PUT", f"vhosts/{vhost}", {})
    expect(choices).to_contain_text(vhost)
    api.do("PUT", "users/web-bob", {"tags": "monitoring"})
    expect(page.get_by_role("link", name="Users")).to_have_count(0)
    page.request.post(
        f"{api.node.http_url}/api/login", data={"username": "guest", "password": "guest"}
    )
    expect(page.locator(".user")).to_have_text("guest")
    api.do("DELETE", "users/web-bob")


def test_a_connection_is_found_by_its_name_and_a_refusal_to_close_it_is_true(page, api):
    api.add_user("web-watcher", "monitoring")
    log_in(page, api.node, "web-watcher", "secret", at="connections")
    named = {"connection_name": "web-billing"}
    port = api.node.amqp_port
    with pika_connection(port), pika_connection(port, client_properties=named) as connection:
        page.get_by_role("searchbox").fill("web-bill")
        expect(page.locator("tbody tr")).to_have_text([re.compile("web-billing")])
        connection.channel().basic_publish("", "web-nowhere", b"")
        expect(page.locator("td[data-label=In]")).not_to_have_text("0/s")
        fill_in(page, "Close", refusal="needs the administrator tag")
    api.do("DELETE", "users/web-watcher")


def test_an_error_is_shown_after_its_page_was_left(page, api, vhost):
    held = []
    page.route(
        "**/api/vhosts/*",
        lambda route: held.append(route) if route.request.method == "DELETE" else route.fallback(),
    )
    log_in(page, api.node, at=f"vhosts?name={vhost}")
    dialog = fill(page, "Delete")
    with page.expect_request(lambda request: request.method == "DELETE"):
        button(dialog, "Delete vhost").click()
    page.goto(f"{api.node.http_url}/#/queues")
    expect(dialog).to_have_count(0)
    held[0].abort()
    expect(page.locator("#notices")).to_contain_text("Delete vhost: The outcome is not known")


def test_nothing_is_off_the_side_of_a_phone(page, api, vhost):
    api.do("PUT", f"queues/{vhost}/{'long-name-' * 8}", {"type": "quorum"})
    page.set_viewport_size({"width": 390, "height": 800})
    log_in(page, api.node)
    beyond = (
        "all => all.filter(it => it.getBoundingClientRect().right > 390).map(it => it.outerHTML)"
    )
    for at, words in (f"queues?vhost={vhost}", "+2"), ("users", "Grant"):
        page.goto(f"{api.node.http_url}/#/{at}")
        expect(page.locator("tbody")).to_contain_text(words)
        assert page.locator("#app *").evaluate_all(beyond) == []
