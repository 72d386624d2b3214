"""Partitions, resets and slow links."""

import asyncio


class LinkFaults:
    def __init__(self, cluster, warden):
        self._cluster, self._random, self._warden = cluster, cluster.random, warden

    async def isolate(self):
        victim = self._warden.victim
        names = victim() + self._random.choice(("", "", victim()))
        await self._partition(names, self._cluster.others(names))

    async def cut(self):
        await self._partition(self._warden.victim(), self._any_other_machine(""))

    def _any_other_machine(self, name):
        return [self._random.choice([*self._cluster.others(name), "client"])]

    async def _partition(self, these, those):
        random = self._random
        if random.random() < 0.5:
            these, those = those, these
        self._cluster.cut(these, those, one_way=random.random() < 0.3, drop=random.random() < 0.3)
        await self._warden.a_while()
        self._cluster.heal()

    async def reset(self):
        for _ in range(self._random.choice((1, 1, 5))):
            name = self._warden.victim()
            (other,) = self._any_other_machine(name)
            self._cluster.note(f"break the link between {name} and {other}")
            self._cluster.network.break_links(name, other)
            await asyncio.sleep(self._random.uniform(0, 0.3))

    async def slow(self):
        name, random = self._warden.victim(), self._random
        self._cluster.note(f"slow the links of {name}")
        for other in self._cluster.others(name):
            self._cluster.network.slow(name, other, delay_s=random.uniform(0, 0.5))
            self._cluster.network.slow(other, name, bytes_per_s=random.choice((2e4, 1e6)))
        await self._warden.a_while()
        self._cluster.heal()
