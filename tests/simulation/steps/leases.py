"""Steps of the stories in which a node may miss the binding of `inbox` to `news`."""

import asyncio

from broker.client import Unavailable
from broker.peers import wire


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
