"""Nodes that die, stop, stand still, join, or find that their clock has jumped."""

import asyncio
from string import ascii_lowercase

from tests.simulator.cluster import address_of

PAUSE_S_MAX = 60


class ProcessFaults:
    def __init__(self, cluster, warden, jump_s_max):
        self._cluster, self._random, self._warden = cluster, cluster.random, warden
        self._jump_s_max = jump_s_max
        self._long_pauses_left = 2  # The others work on meanwhile, which is most of a run's cost.

    async def kill(self):
        await self._warden.at_once(self._cluster.kill, self._warden.victim())

    async def power_cut(self):
        await self._warden.at_once(self._cluster.power_cut, self._warden.victim())

    async def power_cut_all(self):
        await self._warden.at_once(self._cluster.power_cut, self._warden.free)

    async def die_while_writing(self):
        cluster, name, power = self._cluster, self._warden.victim(), self._random.random() < 0.7
        dead = asyncio.Event()

        def die():
            (cluster.power_cut if power else cluster.kill)(name)
            dead.set()

        async def take_down():
            cluster[name].disk.cut_during_next_job(die, power=power)
            try:
                await asyncio.wait_for(dead.wait(), 2)
            except TimeoutError:
                die()

        if name:
            await self._warden.down_and_up(name, take_down)

    async def stop(self):
        name = self._warden.victim()
        await self._warden.down_and_up(name, lambda: self._cluster.stop(name))

    async def pause(self):
        await self._pause_during(self._warden.a_while())

    async def pause_long(self):
        seconds_max = self._random.choice((15, PAUSE_S_MAX)) if self._long_pauses_left > 0 else 3
        self._long_pauses_left -= 1
        await self._pause_during(asyncio.sleep(self._random.uniform(1, seconds_max)))

    async def _pause_during(self, wait):
        name = self._warden.victim()
        self._cluster.pause(name)
        await wait
        self._cluster.resume(name)

    async def jump_clock(self):
        name = self._random.choice(self._cluster.names)
        self._cluster.jump_clock(name, self._random.uniform(-1, 1) * self._jump_s_max)

    async def join(self):
        cluster = self._cluster
        if len(cluster.names) < 5:
            name = ascii_lowercase[len(cluster.names)]
            cluster.add_machine(name, join=address_of(self._random.choice(cluster.names)))
            with self._warden.holding(name):
                await self._warden.start(name)
