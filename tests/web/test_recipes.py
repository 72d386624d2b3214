"""Delays, keys, peek, redrive and convert on the web page."""

import pytest
from playwright.sync_api import expect

from broker.client.blocking import connect
from broker.queues.jobs.browsing import MESSAGES_MAX
from tests.processes.dead_letters import with_dead_letters
from tests.web.conftest import CHROMIUM
from tests.web.steps import MARKUP, assert_shown_as_text, card, fill_in, go, log_in, tile

pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="the web page is not tested: install chromium, and put it on PATH"
)


def test_peek_shows_each_state_and_convert_keeps_the_messages(page, shared_cluster):
    log_in(page, shared_cluster.nodes[0], at="queues")
    backoff = {"Other arguments: key": "x-retry-backoff", "Other arguments: value": "[10, 20]"}
    fill_in(page, "Add queue", {"Name": "web-peeked", "Type": "classic"} | backoff)
    expect(card(page, "Settings")).to_contain_text("x-retry-backoff [10,20]")
    fill_in(page, "Publish", {"Body": "later", "Delay (ms)": "3600000", "Message id": "m-1"})
    for body in ("first", MARKUP):
        fill_in(page, "Publish", {"Body": body, "Order key": MARKUP})
    expect(tile(page, "Delayed")).to_have_text("1")
    fill_in(page, "Convert", {"Type": "quorum"})
    expect(card(page, "Replicas")).to_contain_text("Safe: can lose 1 node")
    expect(page.locator(".heading .chip")).to_have_text(["quorum", "durable"])

    fill_in(page, "Peek")
    messages = card(page, "Messages")
    expect(messages.locator("pre")).to_have_text(["first", MARKUP, "later"])
    expect(messages.locator(".chip:first-of-type")).to_have_text(
        ["ready", "behind its key", "delayed"]
    )
    assert_shown_as_text(messages, 3)
    fill_in(page, "Peek", {"From position": "2"})
    expect(messages.locator("pre")).to_have_text(["later"])
    expect(messages).to_contain_text('message_id "m-1"')
    go(page, "Queues")
    row = page.get_by_role("row").filter(has_text="web-peeked")
    expect(row.locator("td.number").nth(1)).to_have_text("1")


def test_redrive_sends_back_a_count_and_then_the_rest_in_steps(page, shared_cluster):
    with connect(shared_cluster.url) as client:
        work, dead = with_dead_letters(shared_cluster, client, "web-redriven", MESSAGES_MAX + 12)
    log_in(page, shared_cluster.nodes[0], at=f"queues/%2F/{dead.name}")
    fill_in(page, "Redrive", {"How many": "2"})
    expect(page.locator("#notices")).to_have_text("Sent back 2 messages.")
    fill_in(page, "Redrive")
    said = f"Sent back {MESSAGES_MAX + 10:,} messages. 1 had no queue to go back to."
    expect(page.locator("#notices")).to_have_text(said)
    expect(tile(page, "Ready")).to_have_text("1")
    shared_cluster.wait_queue(work.name, messages_ready=MESSAGES_MAX + 12)
