"""Takes nodes down and brings them back, so that no two faults handle one node at once."""

import asyncio
import re
from contextlib import contextmanager

from tests.simulator.cluster import address_of
from tests.simulator.invariants import reconciler_of

# A node may exit only with one of these.
REMOVED, DISK_FAILED = "was removed", r"cannot (write|open the journal).*Errno 5\]"


def _leads_a_queue(machine):
    return any(group > 0 and it.leader for group, it in machine.replicas.items())


def _has_a_sound_disk(machine):
    return not machine.disk.is_failing and not machine.node.replicas.fenced


def _has_three_whole_copies(leader):
    replica, followers = leader.replica, leader.progress.values()
    return (
        leader.roster_is_committed
        and reconciler_of(replica)._task is None
        and max(len(replica.roster.voters), len(leader.awaited) + 1) >= 3
        and not replica.backfill.missing
        and all(follower.is_current and follower.missing == 0 for follower in followers)
    )


class Warden:
    def __init__(self, cluster):
        self._cluster, self._random = cluster, cluster.random
        self.held = []  # The nodes that some fault is stopping or starting.
        cluster.background(self._supervise())

    @property
    def free(self):
        return [name for name in self._cluster.running if name not in self.held]

    def victim(self):
        """A free node, more likely a leader, or "" if there is none."""
        leaders = [name for name in self.free if _leads_a_queue(self._cluster[name])]
        return self._random.choice(self.free + leaders or [""])

    def is_fully_replicated(self):
        """Then no one disk holds a last copy or a deciding vote."""
        cluster = self._cluster
        if self.held or cluster.running != cluster.names:
            return False
        replicas = [it for name in cluster.names for it in cluster[name].replicas.values()]
        leaders = [replica.leader for replica in replicas if replica.leader]
        return (
            not any(cluster[name].node.backend.unready_reason() for name in cluster.names)
            and all(map(_has_a_sound_disk, cluster.machines.values()))
            and len(leaders) == len({it.host.group for it in replicas})
            and len(leaders) == len(cluster["a"].node.metadata.catalog.queues) + 2
            and all(map(_has_three_whole_copies, leaders))
        )

    async def a_while(self):
        await asyncio.sleep(self._random.uniform(0, self._random.choice((0.1, 1, 3, 8))))

    @contextmanager
    def holding(self, names):
        self.held += names
        yield
        for name in names:
            self.held.remove(name)

    async def down_and_up(self, names, take_down):
        self.held += names
        await take_down()
        for name in self._random.sample(names, len(names)):
            await self.a_while()
            await self.start(name)
            self.held.remove(name)

    async def at_once(self, fault, names):
        async def take_down():
            fault(names)

        await self.down_and_up(names, take_down)

    async def start(self, name):
        cluster = self._cluster
        if REMOVED in (cluster[name].exit_reason or ""):
            self.erase(name)
        while not cluster[name].is_up:
            try:
                await cluster.start(name)
            except OSError:  # Its disk is full or failing.
                await asyncio.sleep(1)

    def erase(self, name):
        cluster = self._cluster
        cluster.wipe(name)
        cluster[name].settings |= {"peers": tuple(map(address_of, cluster.names)), "join": ""}

    async def _supervise(self):
        """Restart a node that exits for good reason, as its operator would."""
        while True:
            await asyncio.sleep(0.5)
            for name, machine in list(self._cluster.machines.items()):
                if not machine.is_up and name not in self.held:
                    reason = machine.exit_reason
                    assert re.search(f"{REMOVED}|{DISK_FAILED}", reason), f"{name} exits: {reason}"
                    with self.holding(name):
                        await self.start(name)
