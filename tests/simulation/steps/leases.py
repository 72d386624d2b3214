"""Steps of the stories in which a node may miss the binding of `inbox` to `news`."""

import asyncio

from broker.client import Unavailable
from broker.peers import wire


def names_by_id(cluster):
    """The order in which zones choose their voters."""
    return sorted(cluster.names, key=cluster["a"].node.metadata.membership.find)


async def part_the_leaders(cluster):
    """Returns the leader of membership and that of the catalog, once they are two nodes."""
    while True:
        leaders = [
            next(name for name in cluster.names if cluster[name].node.directory.leads(group))
            for group in (wire.MEMBERSHIP, wire.CATALOG)
        ]
        if len(set(leaders)) == 2:
            return leaders
        cluster.isolate(leaders[0])
        await asyncio.sleep(3)
        cluster.heal()
        await asyncio.sleep(5)


async def declare_inbox(cluster, node):
    client = await cluster.client(node)
    await client.declare_exchange("news", type="fanout")
    return await client.declare_queue("inbox", node=node)


async def publisher_on(cluster, name):
    news = (await cluster.client(name)).exchange("news")
    await news.publish(b"before the binding")
    return news


async def is_bound(inbox):
    try:
        await inbox.bind("news", timeout=15)
    except Unavailable:
        return False
    return True


async def leave_one_disc_node(cluster, disc):
    for name in cluster.others(disc):
        await cluster.call("node.set_type", via=disc, name=name, type="ram")
    await asyncio.sleep(3)


async def pair_two_of_five_in_a_zone(cluster):
    """Returns the only disc node, d, e, b and c. If c moves into the zone of the disc node and b,
    then b and c lose their votes, and d and e are a majority."""
    disc, _, _, b, _ = names = names_by_id(cluster)
    await cluster.restart(disc + b, zone="x")
    await leave_one_disc_node(cluster, disc)
    return names
