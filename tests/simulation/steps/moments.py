"""Waiting for a state that lasts only a commit or a round trip, which `cluster.until` may miss."""

import asyncio


async def until_at_once(condition, every_s=0.005):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(every_s)
