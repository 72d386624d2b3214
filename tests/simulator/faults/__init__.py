"""Random faults, none of which takes away the last copy of a message."""

import asyncio

from broker.hosting.replicas import DISK_ERROR_PAUSE_S, PAUSE_DOUBLINGS_MAX
from broker.peers.peer import HANDSHAKE_TIMEOUT_S
from tests.simulator.faults.alarms import AlarmFaults
from tests.simulator.faults.directories import DirectoryFaults
from tests.simulator.faults.disks import DiskFaults
from tests.simulator.faults.links import LinkFaults
from tests.simulator.faults.operators import Operator
from tests.simulator.faults.processes import ProcessFaults
from tests.simulator.faults.warden import Warden

# The longest that a replica rests, after its disk has failed again and again.
REST_S_MAX = DISK_ERROR_PAUSE_S * 2**PAUSE_DOUBLINGS_MAX


def _none_rests(cluster):
    if any(cluster[name].is_booting for name in cluster.names):
        return False
    nodes = [cluster[name].node for name in cluster.running]
    return not any(isinstance(it, OSError) for n in nodes for it in n.replicas.fenced.values())


def _all_are_linked(cluster):
    nodes = [cluster[name].node for name in cluster.running]
    return all(node.links.reachable(other.id) for node in nodes for other in nodes)


class Faults:
    def __init__(self, cast, attendance, queues, *, loses_disks, messages_wait):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.cluster.random
        self._warden = Warden(cast.cluster)
        self._operator = Operator(cast.cluster, self._warden, attendance, queues)
        self._directories = directories = DirectoryFaults(cast.cluster, self._warden)
        self._strike_alone = directories.start_stale, directories.start_clone
        # A message that waits for its time would wait out a jump of hours.
        self._kinds = self._draw_kinds(queues, loses_disks, 2 if messages_wait else 7200)

    def _draw_kinds(self, queues, loses_disks, jump_s_max):
        cluster, random, warden, operator = (
            self._cluster,
            self._random,
            self._warden,
            self._operator,
        )
        processes = ProcessFaults(cluster, warden, jump_s_max)
        links, disks = LinkFaults(cluster, warden), DiskFaults(cluster, warden)
        kinds = [
            processes.kill,
            processes.power_cut,
            processes.power_cut_all,
            processes.die_while_writing,
            processes.stop,
            processes.pause,
            processes.pause_long,
            processes.jump_clock,
            processes.join,
            links.isolate,
            links.cut,
            links.reset,
            links.slow,
            disks.stall,
            disks.slow,
            disks.fail_sync,
            disks.fail_call,
            disks.fill,
            self._directories.start_empty,
            *self._strike_alone,
            AlarmFaults(self._cast, warden, queues).raise_one,
            operator.change_node_type,
            operator.rebalance,
            operator.suspend_node,
        ]
        if not loses_disks:
            kinds += [operator.change_policy, operator.change_member, operator.remove_node] * 2
        # A few kinds at a time dig deeper than all at once.
        kinds = random.sample(kinds, random.choice((2, 4, 8, len(kinds))))
        if self._directories.start_stale in kinds:
            kinds.append(self._directories.back_up)
        if loses_disks:
            kinds += [random.choice((disks.wipe, disks.wipe, disks.flip_bit))] * 2
        if any(queue.plan.may_lose for queue in queues):
            kinds += [self._kill_the_only_whole_copy] * max(1, len(kinds) // 3)
        if any(queue.plan.conversions for queue in queues):
            kinds += [operator.convert] * max(1, len(kinds) // 3)
        return kinds

    async def inflict(self, count):
        random, repairs = self._random, []
        for _ in range(count):
            kind = random.choice(self._kinds)
            if kind in self._strike_alone:
                await asyncio.gather(*repairs)
                await self._until_whole()
            await self._a_bad_moment()
            self._cast.stir()
            await asyncio.sleep(random.uniform(0, random.choice((0.015, 0.03))))
            repairs.append(self._cluster.background(kind()))
            if kind in self._strike_alone:
                await repairs[-1]
        await asyncio.gather(*repairs)
        self._cluster.note("the faults are over")
        await self._until_whole()
        # An alarm outlasts its cause until the node next looks, and its peers hear of that.
        await self._cluster.until(lambda: not _alarms(self._cluster), "every alarm to end")

    async def _until_whole(self):
        """Each fault has undone itself. What remains is for the broker to put right."""
        cluster = self._cluster

        def is_whole():
            is_booting = any(cluster[name].is_booting for name in cluster.names)
            if self._warden.held or cluster.running != cluster.names or is_booting:
                return False
            first, *others = (cluster[name].node.metadata.membership for name in cluster.names)
            all_stay = len(first.staying()) == len(cluster.names)
            return all_stay and all(it.nodes == first.nodes for it in others)

        in_doubt_s = self._operator.in_doubt_until - cluster.loop.now
        await asyncio.sleep(max(in_doubt_s, cluster.network.backlog_s()))
        await cluster.until(lambda: _none_rests(cluster), within_s=REST_S_MAX + 1)
        while True:
            await cluster.until(is_whole, "every node to be a running member")
            await cluster.ready()
            # A majority makes a node ready, while an earlier dial may have yet to time out.
            await cluster.until(lambda: _all_are_linked(cluster), within_s=2 * HANDSHAKE_TIMEOUT_S)
            if is_whole():  # Nodes that have just started may have had a removal yet to apply.
                return

    async def _a_bad_moment(self):
        """Any moment, or else one just after the cluster has begun to change shape."""
        random, journal = self._random, self._cluster.world.journal
        if random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, random.choice((0.02, 0.5, 3))))
        else:
            await journal.wait_for("leading queue|are now|joined|fenced|linked to", within_s=2)

    async def _kill_the_only_whole_copy(self):
        cluster, queue = self._cluster, await self._operator.renew_mirrors()
        await cluster.world.journal.wait_for("mirrors are now", within_s=0.5)
        masters = [it for it in self._warden.free if cluster[it].node.directory.leads(queue.id)]
        await self._warden.at_once(cluster.kill, masters)


def _alarms(cluster):
    return any(cluster[name].node.metadata.reports.blocked_reason() for name in cluster.running)
