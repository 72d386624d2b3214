"""Faults of single links."""

import asyncio


def sever(cluster, these, those):
    cluster.cut(these, those, drop=True)
    for one in these:
        for other in those:
            cluster.network.break_links(one, other)


def mend(cluster, one, other):
    for route in cluster.network.route(one, other), cluster.network.route(other, one):
        route.cut = route.refuses = False


async def slow_down(cluster, source, target, delay_s):
    """By degrees, so that the link never falls silent."""
    for step in range(1, 4 * delay_s + 1):
        cluster.network.slow(source, target, delay_s=step / 4)
        await asyncio.sleep(0.3)
    await asyncio.sleep(delay_s)
