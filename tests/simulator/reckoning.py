"""The end of a random run: every queue must serve again, and account for every message."""

from itertools import pairwise

from tests.simulator.plans import PRIORITY_MAX

PEEK_COUNT = 40


async def reckon(cluster, queues, patterns):
    for pattern in patterns:
        await pattern.reckon()
    may_lose = {queue.name for queue in queues if queue.plan.may_lose}
    for name in (shown["name"] for shown in await cluster.call("queue.list")):
        shown = await cluster.until_shown(name, state="running", converting=False)
        assert name in may_lose or not shown["messages_lost"], f"{name} reports a loss"
    for queue in queues:
        if queue.plan.peeks or queue.plan.priorities:
            await _peek_and_empty(cluster, queue)
        else:
            await queue.empty()
        for name in cluster.running:
            await queue.confirm(2, via=name)
        await queue.empty(via=cluster.random.choice(cluster.running))
        if queue.graveyard:
            await _exhume(cluster, queue)
        shown = await cluster.settled(queue.name, messages=0, consumers=0)
        queue.ledger.check(shown["messages_lost"] if queue.plan.may_lose else 0)
    await cluster.until(
        lambda: not _stray_directories(cluster), lambda: _stray_directories(cluster)
    )


async def _peek_and_empty(cluster, queue):
    """What a peek shows as ready stays as it is, and then comes in that order."""

    async def peek():
        peeked = await (await queue.client()).queue(queue.name).peek(PEEK_COUNT)
        return {queue.ledger.on_peek(it): it for it in peeked if it.state == "ready"}

    await cluster.until_shown(queue.name, consumers=0, messages_unacknowledged=0)
    terms = len(cluster.history(queue.name).leaders)
    first, second = await peek(), await peek()
    came = dict.fromkeys(await queue.empty())
    # A peek reads in steps, so it is one picture only if nothing moved meanwhile.
    may_move = queue.plan.waits or queue.plan.redrives or "x-message-ttl" in queue.plan.limits
    if may_move or terms != len(cluster.history(queue.name).leaders):
        return
    flags = [[(line, it.redelivered) for line, it in each.items()] for each in (first, second)]
    assert flags[0] == flags[1], f"a peek changed {queue.name}"
    assert [it for it in came if it in first] == list(first), f"{queue.name} belied a peek"
    levels = [min(it.priority or 0, PRIORITY_MAX) for it in first.values()]
    assert all(a >= b for a, b in pairwise(levels)), f"{queue.name} ignores priorities: {levels}"


async def _exhume(cluster, queue):
    """Until nothing is in the queue or its graveyard, or on its way from one to the other."""
    client, graveyard = await queue.client(), queue.graveyard.name

    async def is_all_buried():
        async with client.queue(graveyard).consume(idle=0.3) as messages:
            async for message in messages:
                queue.ledger.bury(message)
                await message.ack()
        # In this order, a message that is on the move is met at least once.
        for name in graveyard, queue.name, graveyard:
            shown = await client.queue(name).show()
            if shown["state"] != "running" or shown["messages"] or shown["messages_dead_lettering"]:
                await queue.empty()
                return False
        return True

    await cluster.until(is_all_buried, f"{graveyard} to drain")


def _stray_directories(cluster):
    return {
        (name, directory)
        for name in cluster.names
        for directory in (path.split("/")[1] for path in cluster.queue_files(name))
        if directory.isdecimal()
        and int(directory) not in cluster[name].node.metadata.catalog.queues
    }
