"""A node that is cut off does not pass for a working one, and an edit cannot undo a deletion."""

import asyncio

import pytest

from broker.admin import perform
from broker.protocol.errors import NotFound
from broker.sessions.access.source import Source
from broker.sessions.access.tokens import Unchecked
from tests.simulation.steps.accounts import http_session
from tests.simulator.cluster import USER, story

BROWSER = Source("192.0.2.1", 1)


@story()
async def test_a_node_that_is_cut_off_vouches_for_neither_its_queue_nor_a_login(cluster):
    await cluster.declare("plain", node="c")
    machine = cluster["c"]
    tokens = machine.node.backend.tokens
    ticket = tokens.issue(USER, published=False)
    cluster.isolate("c")
    shown = await cluster.until_shown("plain", via="c", state="unavailable", leader="c")
    assert "no majority" in shown["reason"]
    with pytest.raises(Unchecked):
        await machine.host.spawn(tokens.holder(ticket, BROWSER))
    cluster.heal()
    await cluster.until_shown("plain", via="c", state="running", reason=None)
    assert await machine.host.spawn(tokens.holder(ticket, BROWSER)) == USER


@story(seeds=3)
async def test_an_edit_that_races_with_a_deletion_does_not_bring_the_policy_back(cluster):
    await cluster.call("policy.set", name="cap", pattern="^q", definition={"max-length": 1})

    def start(node, operation, **arguments):
        admin = cluster[node].node.backend.admin
        session = http_session(cluster[node].node)
        return cluster[node].host.spawn(perform(admin, session, operation, arguments))

    # Both read the policy in the same instant, and the deletion is the first to be proposed.
    deleted, edited = await asyncio.gather(
        start("a", "policy.delete", name="cap"),
        start("a", "policy.edit", name="cap", changes={"priority": 3}),
        return_exceptions=True,
    )
    assert deleted is None and isinstance(edited, NotFound)
    assert await cluster.call("policy.list") == []
