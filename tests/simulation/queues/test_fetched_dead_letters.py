"""Dead letters of a leader that has yet to fetch some of their bodies."""

import asyncio

from broker.replication.backfill import Backfill
from tests.simulator.cluster import story
from tests.simulator.upheavals import SHORT_LOG, TO_DEAD, declare, letters, take_all


@story(**SHORT_LOG)
async def test_none_overtakes_one_whose_body_is_being_fetched(cluster, monkeypatch):
    dead = await declare(cluster, "classic", "dead", node="b")
    full = {"max-length": 0, "overflow": "reject-publish"}
    await cluster.call("policy.set", name="full", pattern="^dead$", definition=full)
    work = await declare(cluster, "quorum", message_ttl=0, **TO_DEAD)
    cluster.kill("c")
    for body in letters(b"abcdefghij"):
        await work.publish(body * 500)
    await asyncio.sleep(3)  # An idle replica checkpoints.
    with monkeypatch.context() as patch:
        patch.setattr(Backfill, "on_fetch", lambda *_: None)
        await cluster.restart("c")
        await cluster.until(lambda: cluster.history("work").snapshots_installed)
        cluster.kill("b")  # It falls behind, and so cannot be elected.
        await (await cluster.client("c")).queue("work").publish(b"k")
        cluster.kill("a")
        await cluster.restart("b")
        await cluster.until_shown("work", leader="c", messages_dead_lettering=11)
        await cluster.call("policy.delete", name="full")
        await asyncio.sleep(3)  # Time for a retry.
        assert cluster.replica("c", "work").backfill.missing
    await cluster.until_shown("work", messages=0)
    assert b"".join(message.body[:1] for message in await take_all(dead)) == b"abcdefghijk"
