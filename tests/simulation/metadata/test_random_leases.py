"""Random faults, aimed at changes of the nodes, leave no lease with a node that lacks a change.

Each round chooses some nodes to be left behind. It weakens links, gives an order, and cuts those
nodes off just as a log of membership moves. Others then go over to their side, often by a restart.
"""

import asyncio
from contextlib import suppress
from itertools import combinations, count

from broker.client import BrokerError
from broker.peers import wire
from tests.simulation.steps.links import mend, sever
from tests.simulator.cluster import address_of, story

ROUNDS = 2
NAMES = "abcdefgh"
CHECK_S = 0.01
WAYS = ["sever", "hold", "one way", "refuse"]


class Run:
    def __init__(self, cluster):
        self.cluster, self.random = cluster, cluster.random
        self.zones = self.random.choice(["", "", "wxyz"])
        self.ram_share = self.random.choice([0, 0.5, 1, 1, 1])
        self.done = set()  # The exchanges whose declaration has been answered.
        self.wanted = (f"x{number}" for number in count())
        self.unanswered = []
        self.ways = WAYS  # In which links fail in this round.
        self.behind = self.leaving = ""

    def sometimes(self, share):
        return self.random.random() < share

    def some(self, names, least, most):
        size = min(len(names), self.random.randint(least, most))
        return "".join(self.random.sample(names, size))

    def one_ahead(self):
        members = self.members()
        return self.random.choice([it for it in members if it not in self.behind] or members)

    def nodes(self):
        return {n: self.cluster[n].node for n in self.cluster.running if self.cluster[n].has_node}

    def members(self):
        """By the latest copy that any process has had."""
        machines = [it for it in self.cluster.machines.values() if it.has_node]
        copies = (it.node.metadata.membership_state for it in machines)
        records = max(copies, key=lambda it: it.index).state.nodes.values()
        return "".join(sorted(it.name for it in records))

    # The clients and the oracle.

    def lacking(self, node):
        vhost = node.metadata.catalog.vhosts.get("/")
        return self.done.difference(vhost.exchanges if vhost else ())

    def check(self):
        for name, node in self.nodes().items():
            if lacking := self.lacking(node):
                assert node.metadata.lease.doubt(), f"{name} has the lease without {min(lacking)}"

    async def keep_checking(self):
        while True:
            self.check()
            await asyncio.sleep(CHECK_S)

    async def keep_declaring(self, via):
        """One that got no answer is repeated, perhaps through another node."""
        client = None
        while True:
            await asyncio.sleep(self.random.uniform(0, 1.5))
            if via not in self.nodes() or self.cluster[via].unready_reason():
                continue
            name = self.unanswered.pop() if self.unanswered else next(self.wanted)
            try:
                client = client or await self.cluster.client(via, timeout=12)
                await client.declare_exchange(name, type="fanout")
            except BrokerError:
                self.unanswered.append(name)
                continue
            self.cluster.note(f"{name} is declared through {via}")
            self.done.add(name)
            self.check()

    # The operator.

    def place(self):
        return {"zone": self.random.choice(self.zones)} if self.zones else {}

    async def launch(self, name, **settings):
        kind = "ram" if name != "a" and self.sometimes(self.ram_share) else "disc"
        await self.cluster.start(name, node_type=kind, **self.place(), **settings)
        self.cluster.background(self.keep_declaring(name))

    async def ask(self, operation, via, **arguments):
        """Impatiently, since asking again completes the removal of a node that is out of reach."""

        async def call():
            with suppress(BrokerError):
                await self.cluster.call(operation, via=via, **arguments)

        self.cluster.note(f"{operation} {arguments} through {via}")
        self.cluster.background(call())
        await asyncio.sleep(self.random.choice([0, 0.05]))

    async def order(self):
        cluster, members = self.cluster, self.members()
        kinds = ["type"] + ["join"] * (5 - len(members)) + ["remove"] * len(members)
        kind = self.random.choice(kinds + ["zone"] * len(self.zones))
        names = self.some(self.behind, 2, 2) if self.sometimes(0.8) else self.some(members, 1, 2)
        via = self.one_ahead()
        if kind == "join":
            names = NAMES[len(cluster.names) :][: self.random.choice([1, 2, 2])]
        self.leaving = names if kind == "remove" else ""
        for name in names:
            if kind == "join":
                cluster.add_machine(name, join=address_of(via))
                await self.launch(name)
            elif kind == "zone":
                await self.restart(name, **self.place())
            elif kind == "type":
                wanted = self.random.choice(["ram", "disc"])
                await self.ask("node.set_type", via, name=name, type=wanted)
            else:
                await self.ask("node.remove", via, name=name)

    def rosters(self):
        replicas = (it.metadata.membership_state.replica for it in self.nodes().values())
        return {tuple(it.voters) for it in replicas if it and it.voters}

    def commands(self):
        replicas = (it.metadata.membership_state.replica for it in self.nodes().values())
        return {it.replica.last_command_index for it in replicas if it}

    async def order_and_strike(self):
        """Just after some node has logged the first or second new roster, or command."""
        marks = self.random.choice([self.rosters, self.rosters, self.commands])
        seen = marks()
        ordering = self.cluster.background(self.order())
        with suppress(TimeoutError):
            for wait_s in [2, 0.3][: self.random.randint(1, 2)]:
                async with asyncio.timeout(wait_s):
                    while marks() <= seen:
                        await asyncio.sleep(0.001)
                seen |= marks()
        await asyncio.sleep(self.random.choice([0, 0, 0.002, 0.005, 0.02]))
        self.split()
        await ordering

    # The faults.

    def cut(self, one, other):
        how = self.random.choice(self.ways)
        if how == "sever":
            sever(self.cluster, one, other)
        elif how == "refuse":
            self.cluster.note(f"{other} refuses {one}")
            self.cluster.network.refuse(one, other)
        else:
            self.cluster.cut(one, other, one_way=how == "one way")

    def pairs(self):
        return [self.random.sample(it, 2) for it in combinations(self.cluster.names, 2)]

    def split(self, share=1):
        self.cluster.note(f"leave {self.behind} behind")
        for one, other in self.pairs():
            if (one in self.behind) != (other in self.behind) and self.sometimes(share):
                self.cut(one, other)

    async def change_sides(self, name):
        self.behind = self.behind.replace(name, "") if name in self.behind else self.behind + name
        for other in self.cluster.others(name):
            if (name in self.behind) == (other in self.behind):
                mend(self.cluster, name, other)
            else:
                self.cut(name, other)
        if self.sometimes(0.8) or not self.cluster[name].is_up:
            await self.restart(name, unreadable=self.sometimes(0.2))

    async def slow_down(self, source, targets):
        """By degrees, so that the links never fall silent."""
        delay_s = self.random.choice([0.05, 0.5, 1, 2, 4])
        self.cluster.note(f"slow {source} -> {targets} to {delay_s} s")
        for step in range(1, int(2 * delay_s) + 2):
            for target in targets:
                self.cluster.network.slow(source, target, delay_s=min(delay_s, step / 2))
            await asyncio.sleep(0.25)

    async def restart(self, name, *, unreadable=False, **settings):
        cluster = self.cluster
        if cluster[name].is_up:
            self.random.choice([cluster.kill, cluster.power_cut])(name)
        cluster[name].disk.resume()
        if unreadable:
            cluster.note(f"{name} cannot read its replica of membership")
            cluster[name].disk.fail_next("read", path="membership")
        await cluster.start(name, **settings)

    def harm(self, name):
        cluster = self.cluster
        how = self.random.choice(["kill", "kill", "power_cut", "pause", "stall", "stall"])
        if name in cluster.running and how == "stall":
            cluster.note(f"stall the disk of {name}")
            cluster[name].disk.stall()
        elif name in cluster.running:
            getattr(cluster, how)(name)

    async def weaken(self):
        """What leaves the cluster able to change, and some nodes slow to hear of it."""
        if self.sometimes(0.4):
            source = self.random.choice(self.members())
            await self.slow_down(source, self.some(self.behind, 1, 2).replace(source, ""))
        self.split(self.random.choice([0, 0.5, 1, 1]))
        if self.sometimes(0.15):
            self.cut(*self.random.choice(self.pairs()))
        if self.sometimes(0.1):
            self.harm(self.random.choice(self.members()))
        await asyncio.sleep(self.random.choice([0, 1.5]))

    async def heal(self):
        cluster = self.cluster
        cluster.heal()
        for name, machine in cluster.machines.items():
            machine.disk.mend()
            machine.disk.resume()
            if machine.is_up and not machine.host.running:
                cluster.resume(name)
            elif not machine.is_up and name in self.members():
                await cluster.start(name)

    async def play_a_round(self):
        members = self.members()
        leaders = [n for n, it in self.nodes().items() if it.directory.leads(wire.CATALOG)]
        rest = [it for it in members if it not in leaders] or members
        half = max(1, len(members) // 2)
        self.behind = self.some(rest, half, half + self.sometimes(0.4))
        turncoat = self.random.choice([it for it in rest if it not in self.behind] or rest)
        self.ways = self.random.choice([["sever"], ["sever"], ["hold"], WAYS])
        await self.weaken()
        await self.order_and_strike()
        for name in self.leaving:
            await self.ask("node.remove", self.one_ahead(), name=name)
        await asyncio.sleep(self.random.choice([0, 0.3, 0.5]))
        if self.sometimes(0.7):
            self.harm(turncoat if self.sometimes(0.8) else self.random.choice(members))
        if self.sometimes(0.2):
            await self.change_sides(self.random.choice(rest))
        await self.until_a_change_is_missed()
        await self.change_sides(turncoat)
        await asyncio.sleep(2)
        await self.heal()
        await asyncio.sleep(self.random.choice([0.5, 1.5]))

    async def until_a_change_is_missed(self):
        before = len(self.done)
        for _ in range(40):
            await asyncio.sleep(0.1)
            if len(self.done) > before and any(map(self.lacking, self.nodes().values())):
                return

    async def found(self):
        founders = NAMES[: self.random.choice([2, 3, 3, 3, 4, 5, 5, 5])]
        for name in founders:
            self.cluster.add_machine(name, peers=tuple(map(address_of, founders)))
        for name in founders:
            await self.launch(name)
        await self.cluster.ready()

    async def recover(self):
        """As operations.md says: it may take a restart to read a replica, or to finish a join."""
        cluster = self.cluster
        await self.heal()
        for name, node in self.nodes().items():
            if wire.MEMBERSHIP in node.replicas.fenced:
                await self.restart(name)

        def unready():
            reasons = {name: cluster[name].unready_reason() for name in self.members()}
            return {name: it for name, it in reasons.items() if it or not cluster[name].is_up}

        await cluster.until(lambda: not unready(), lambda: f"ready members: {unready()}")
        before = len(self.done)
        await cluster.until(lambda: len(self.done) > before, "a change to be done")


@story(nodes=0, started=False, seeds=3)
async def test_no_node_holds_the_lease_without_a_change_that_is_done(cluster):
    run = Run(cluster)
    cluster.expect_traceback("Input/output error")
    cluster.background(run.keep_checking())
    await run.found()
    for _ in range(ROUNDS):
        await run.play_a_round()
    await run.recover()
