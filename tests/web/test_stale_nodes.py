"""What the page and the API say on a node that is cut off, frozen or starting."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.processes.api import Api
from tests.processes.harness import wait_until
from tests.web.conftest import CHROMIUM
from tests.web.links import relayed_cluster
from tests.web.steps import button, card, go, log_in

pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="the web page is not tested: install chromium, and put it on PATH"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with relayed_cluster(tmp_path_factory.mktemp("relayed")) as started:
        yield started


def test_a_node_whose_links_are_cut_shows_only_its_own_state(page, cluster):
    node, api = cluster.nodes[0], Api(cluster.nodes[0])
    for name in "plain", "doomed":
        node.call("queue.declare", name=name, node=node.name)
    log_in(page, node)
    expect(card(page, "Zones")).to_contain_text("can lose any one zone")
    page.goto(f"{node.http_url}/#/queues/%2F/doomed")
    button(page, "Delete").click()
    dialog, banner = page.get_by_role("dialog"), page.locator(".banner")

    with cluster.links_cut(), ThreadPoolExecutor(10) as pool:
        button(dialog, "Delete queue").click()
        expect(dialog).to_contain_text("Waiting for the cluster")
        expect(button(dialog, "Cancel")).to_be_hidden()
        for _ in range(3):
            page.keyboard.press("Escape")

        wait_until(lambda: api.get("queues/%2F/plain")["state"] == "unavailable")
        shown = api.request("GET", "queues/%2F/plain")
        assert "no majority" in shown.reason and shown.headers["X-Stale"] == "true"
        assert api.get("overview")["queue_health"] == {"down": 2, "degraded": 0}
        assert len(api.get("queues?unhealthy=true")) == 2
        assert api.get("connections") == []
        withheld = "users", "policies", "permissions", "exchanges", "queues/%2F/plain/bindings"
        replies = pool.map(lambda route: api.request("GET", route), withheld)
        assert {(each.status, each.json["error"]) for each in replies} == {(503, "stale")}

        expect(dialog.get_by_role("alert")).to_contain_text("The outcome is not known")
        button(dialog, "Close").click()
        expect(banner).to_contain_text("cannot check your login")
        expect(page.get_by_role("main")).to_be_hidden()
        button(page, "Log in to see its own state").click()
        log_in(page, node, at="queues")
        expect(banner).to_contain_text("node1 may be out of date")
        expect(page.get_by_role("row").filter(has_text="plain")).to_contain_text("unavailable")
        go(page, "Users")
        expect(banner).to_contain_text("does not show this page")
    expect(page.get_by_role("row").filter(has_text="guest")).to_be_visible()
    expect(banner).to_have_count(0)


def test_a_login_outlasts_a_freeze_and_a_restart(page, cluster):
    cluster.wait_ready()
    node, banner = cluster.nodes[0], page.locator(".banner")
    log_in(page, node, at="users")
    expect(page.get_by_role("row").filter(has_text="guest")).to_be_visible()
    node.freeze()
    expect(banner).to_have_text("Waiting for this node…")
    expect(page.locator("main.stale")).to_be_visible()
    with cluster.links_cut():
        node.kill()
        node.start()
        expect(banner).to_contain_text("cannot check your login")
    expect(page.get_by_role("row").filter(has_text="guest")).to_be_visible()
    expect(banner).to_have_count(0)
