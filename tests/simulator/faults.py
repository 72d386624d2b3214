"""Random faults, none of which takes away the last copy of a message."""

import asyncio
import errno
import re
from functools import partial
from posixpath import dirname
from string import ascii_lowercase

from tests.simulator.cluster import address_of
from tests.simulator.operators import Operator

NOTICE_S = 1.5  # For a silent link to be closed.
STUCK_S = 60


def _leads_a_queue(machine):
    return any(group > 0 and it.leader for group, it in machine.replicas.items())


def _has_failed_sync(machine):
    fenced = machine.node.cluster.replicas.fenced
    return any(getattr(error, "errno", None) == errno.EIO for error in fenced.values())


def _has_a_sound_disk(machine):
    return not machine.disk.is_failing and not machine.node.cluster.replicas.fenced


def _is_fully_replicated(cluster):
    replicas = [it for name in cluster.running for it in cluster[name].replicas.values()]
    leaders = [replica.leader for replica in replicas if replica.leader]
    return (
        cluster.running == cluster.names
        and not any(cluster[name].node.unready_reason() for name in cluster.names)
        and all(map(_has_a_sound_disk, cluster.machines.values()))
        and len(leaders) == len({it.host.group for it in replicas})
        and len(leaders) == len(cluster["a"].node.catalog.queues) + 2
        and all(map(_has_three_whole_copies, leaders))
    )


def _has_three_whole_copies(leader):
    replica, feeds = leader.replica, leader.feeds.values()
    return (
        leader.roster_is_committed
        and replica.host.steward._task is None
        and max(len(replica.roster.voters), len(leader.awaited) + 1) >= 3
        and not replica.backfill.missing
        and all(feed.is_current and feed.missing == 0 for feed in feeds)
    )


class Faults:
    def __init__(self, cluster, queues, loses_disks, stir):
        self._stir = stir
        self._cluster, self._random = cluster, cluster.random
        self._operator = operator = Operator(cluster, queues, self._victim, self._a_while)
        # A message that waits for its time would wait out a jump of hours.
        self._jump_s_max = 2 if any(queue.plan.waits for queue in queues) else 7200
        self._transitions = {}  # The task that is starting or stopping each node.
        kinds = [
            self._kill,
            self._power_cut,
            self._power_cut_all,
            self._die_while_writing,
            self._stop,
            self._pause,
            self._isolate,
            self._cut,
            self._break_link,
            self._slow_link,
            self._stall_disk,
            self._slow_disk,
            self._fail_sync,
            self._fill_disk,
            self._jump_clock,
            operator.change_node_type,
            operator.rebalance,
            operator.suspend_node,
            self._join,
        ]
        if not loses_disks:
            kinds += [operator.change_policy, operator.change_member, operator.remove_node] * 2
        # A few kinds at a time dig deeper than all at once.
        self._kinds = self._random.sample(kinds, self._random.choice((2, 4, 8, len(kinds))))
        if loses_disks:
            self._kinds += [self._random.choice((self._wipe, self._wipe, self._flip_bit))] * 2
        if any(queue.plan.may_lose for queue in queues):
            self._kinds += [self._kill_the_only_whole_copy] * max(1, len(self._kinds) // 3)
        if any(queue.plan.conversions for queue in queues):
            self._kinds += [operator.convert] * max(1, len(self._kinds) // 3)
        self._flipped = False
        self._loss_noticed_at = 0.0
        self._supervisor = cluster.background(self._supervise())

    async def inflict(self, count):
        random, repairs = self._random, []
        for _ in range(count):
            await self._a_bad_moment()
            self._stir()
            await asyncio.sleep(random.uniform(0, 0.015))
            repairs.append(self._cluster.background(random.choice(self._kinds)()))
        _, stuck = await asyncio.wait(repairs, timeout=STUCK_S)
        if stuck:  # A node cannot join, and so takes no orders, until the catalog is back.
            await self._restart_where_a_sync_failed()
        await asyncio.gather(*repairs)

    async def end(self):
        """Each fault has undone itself. What remains is for the broker to put right."""
        cluster = self._cluster
        cluster.note("the faults are over")

        def is_whole():
            if self._transitions or cluster.running != cluster.names:
                return False
            first, *others = (cluster[name].node.cluster.membership for name in cluster.names)
            all_stay = len(first.staying()) == len(cluster.names)
            return all_stay and all(it.nodes == first.nodes for it in others)

        await asyncio.sleep(max(0, self._operator.in_doubt_until - cluster.loop.now))
        await self._restart_where_a_sync_failed()
        await cluster.until(is_whole, "every node to be a running member")

    async def _restart_where_a_sync_failed(self):
        """A file whose sync failed is not used again in that run. Where no leader is left to
        replace the replica, it takes a restart."""
        cluster = self._cluster

        def needs_restart(name):
            is_steady = name in cluster.running and name not in self._transitions
            return is_steady and _has_failed_sync(cluster[name])

        if any(map(needs_restart, cluster.names)):
            await asyncio.sleep(3)
        for name in filter(needs_restart, cluster.names):
            await self._down_and_up(name, partial(cluster.stop, name))

    async def _supervise(self):
        """Restart a node that exits for good reason, as its operator would."""
        cluster = self._cluster
        while True:
            await asyncio.sleep(0.5)
            for name, machine in list(cluster.machines.items()):
                if not machine.is_up and name not in self._transitions:
                    assert re.search(r"was removed|cannot write.*Errno 5\]", machine.exit_reason)
                    self._transitions[name] = None
                    await self._start(name)
                    del self._transitions[name]

    async def _a_bad_moment(self):
        """Any moment, or else one just after the cluster has begun to change shape."""
        random, journal = self._random, self._cluster.world.journal
        if random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, random.choice((0.02, 0.5, 3))))
        else:
            await journal.wait_for("leading queue|are now|joined|fenced|linked to", within_s=2)

    async def _a_while(self):
        await asyncio.sleep(self._random.uniform(0, self._random.choice((0.1, 1, 3, 8))))

    def _victim(self):
        """A running node that no other fault is taking down, or "" if there is none."""
        free = [name for name in self._cluster.running if name not in self._transitions]
        leaders = [name for name in free if _leads_a_queue(self._cluster[name])]
        return self._random.choice(free + leaders or [""])

    async def _down_and_up(self, names, take_down):
        self._transitions |= dict.fromkeys(names)
        await take_down()
        for name in self._random.sample(names, len(names)):
            await self._a_while()
            await self._start(name)
            del self._transitions[name]

    async def _start(self, name):
        cluster = self._cluster
        if "was removed" in (cluster[name].exit_reason or ""):
            self._erase(name)
        while not cluster[name].is_up:
            try:
                await cluster.start(name)
            except OSError:  # Its disk is full or failing.
                await asyncio.sleep(1)

    def _erase(self, name):
        cluster = self._cluster
        cluster.wipe(name)
        cluster[name].settings |= {"peers": tuple(map(address_of, cluster.names)), "join": ""}

    async def _at_once(self, fault, names):
        async def take_down():
            fault(names)

        await self._down_and_up(names, take_down)

    async def _kill(self):
        await self._at_once(self._cluster.kill, self._victim())

    async def _kill_the_only_whole_copy(self):
        cluster, queue = self._cluster, await self._operator.renew_mirrors()
        await cluster.world.journal.wait_for("mirrors are now", within_s=0.5)
        free = [name for name in cluster.running if name not in self._transitions]
        masters = [name for name in free if cluster[name].node.cluster.leads(queue.id)]
        await self._at_once(cluster.kill, masters)

    async def _power_cut(self):
        await self._at_once(self._cluster.power_cut, self._victim())

    async def _power_cut_all(self):
        names = [name for name in self._cluster.running if name not in self._transitions]
        await self._at_once(self._cluster.power_cut, names)

    async def _die_while_writing(self):
        cluster, name, power = self._cluster, self._victim(), self._random.random() < 0.7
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
            await self._down_and_up(name, take_down)

    async def _stop(self):
        name = self._victim()
        await self._down_and_up(name, lambda: self._cluster.stop(name))

    async def _pause(self):
        name = self._victim()
        self._cluster.pause(name)
        await self._a_while()
        self._cluster.resume(name)

    async def _isolate(self):
        names = self._victim() + self._random.choice(("", "", self._victim()))
        await self._partition(names, self._cluster.others(names))

    async def _cut(self):
        await self._partition(self._victim(), self._any_other_machine(""))

    def _any_other_machine(self, name):
        return [self._random.choice([*self._cluster.others(name), "client"])]

    async def _partition(self, these, those):
        random = self._random
        if random.random() < 0.5:
            these, those = those, these
        self._cluster.cut(these, those, one_way=random.random() < 0.3, drop=random.random() < 0.3)
        await self._a_while()
        self._cluster.heal()

    async def _break_link(self):
        for _ in range(self._random.choice((1, 1, 5))):
            name = self._victim()
            (other,) = self._any_other_machine(name)
            self._cluster.note(f"break the link between {name} and {other}")
            self._cluster.network.break_links(name, other)
            await asyncio.sleep(self._random.uniform(0, 0.3))

    async def _slow_link(self):
        name, random = self._victim(), self._random
        self._cluster.note(f"slow the links of {name}")
        for other in self._cluster.others(name):
            self._cluster.network.slow(name, other, delay_s=random.uniform(0, 0.5))
            self._cluster.network.slow(other, name, bytes_per_s=random.choice((2e4, 1e6)))
        await self._a_while()
        self._cluster.heal()

    def _any_disk(self, fault):
        name = self._victim() or "a"
        self._cluster.note(f"{fault} the disk of {name}")
        return self._cluster[name].disk

    async def _stall_disk(self):
        disk = self._any_disk("stall")
        disk.stall()
        await self._a_while()
        disk.resume()

    async def _slow_disk(self):
        disk = self._any_disk("slow")
        disk.latency_s = (0.001, self._random.choice((0.03, 0.3)))
        await self._a_while()
        disk.latency_s = (0.0001, 0.002)

    async def _until_loss_is_noticed(self):
        """A leader that drops a fenced copy while it counts on a lost one has no majority left."""
        while (wait_s := self._loss_noticed_at - self._cluster.loop.now) > 0:
            await asyncio.sleep(wait_s)

    async def _fail_sync(self):
        await self._until_loss_is_noticed()
        disk = self._any_disk("fail a sync on")
        disk.fail_next_sync()
        await asyncio.sleep(2)
        disk._fail_next_sync = False

    async def _fill_disk(self):
        await self._until_loss_is_noticed()
        disk = self._any_disk("fill")
        disk.capacity = disk.used_bytes() + self._random.choice((0, 300, 5000))
        await self._a_while()
        disk.capacity = 1 << 40

    async def _jump_clock(self):
        name = self._random.choice(self._cluster.names)
        self._cluster.jump_clock(name, self._random.uniform(-1, 1) * self._jump_s_max)

    async def _wipe(self):
        """Only from full health, so that the lost disk holds no last copy and no deciding vote."""
        cluster = self._cluster
        if not self._transitions and _is_fully_replicated(cluster):
            name, self._loss_noticed_at = self._victim(), cluster.loop.now + NOTICE_S
            await self._at_once(lambda _: (cluster.kill(name), self._erase(name)), name)

    async def _flip_bit(self):
        """Once, since damage can lie unread, and would add up."""
        cluster, random = self._cluster, self._random

        def damage(name):
            cluster.kill(name)
            disk, paths = cluster[name].disk, cluster[name].disk.paths()
            # Damage to the last write cannot be told from a torn one, so spare newest segments.
            newest = {dirname(path): path for path in paths if path.endswith(".segment")}
            exposed = [it for it in paths if dirname(it) and it != newest.get(dirname(it))]
            path = random.choice([it for it in exposed if disk.size(it)])
            cluster.note(f"flip a bit of {path}")
            disk.flip_bit(path, random.randrange(disk.size(path)))

        if not self._flipped and not self._transitions and _is_fully_replicated(cluster):
            self._flipped, self._loss_noticed_at = True, cluster.loop.now + NOTICE_S
            await self._at_once(damage, self._victim())

    async def _join(self):
        cluster = self._cluster
        if len(cluster.names) < 5:
            name = ascii_lowercase[len(cluster.names)]
            cluster.add_machine(name, join=address_of(self._random.choice(cluster.names)))
            self._transitions[name] = None
            await self._start(name)
            del self._transitions[name]
