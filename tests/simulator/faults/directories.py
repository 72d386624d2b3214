"""A node is started on the wrong directory: an empty one, an old copy, or that of a running node.

The promise: the slip costs no message, and a copy never serves in place of something newer. The
operator keeps every directory, and goes back to the right one when the node refuses.
"""

import asyncio
import re
from string import ascii_uppercase

from tests.simulator.faults.warden import DISK_FAILED, REMOVED

WITNESS_S = 1.5  # For peers to learn how far a directory has come.
OUT_OF_DATE, DUPLICATE = "out of date", "is a copy"
VERDICT_S = 200  # Other faults may keep the cluster from giving one.


class DirectoryFaults:
    def __init__(self, cluster, warden):
        self._cluster, self._random, self._warden = cluster, cluster.random, warden
        # A copy from the time when its node was alone would know of no peer to ask.
        self._was_never_alone = len(cluster.names) > 1
        self._backups = {}
        self._is_one_empty = False  # If all were, they would found another cluster.

    async def back_up(self):
        if name := self._warden.victim():
            self._backups[name] = self._cluster.copy_directory(name)

    async def start_empty(self):
        cluster, warden, name = self._cluster, self._warden, self._warden.victim()
        if not name or self._is_one_empty or warden.held:
            return
        if len(cluster[name].node.metadata.membership.staying()) < 2:  # A removed node is erased.
            return
        self._is_one_empty = True
        with warden.holding(name):
            real_id, real = cluster[name].node.id, await self._take_out(name)
            warden.erase(name)
            await warden.start(name)
            await warden.a_while()
            if not self._is_the_only_witness(name, real_id):
                namesake = await self._take_out(name)
                if refusal := await self._start_on(name, real):
                    assert REMOVED in refusal, f"{name} refuses its own directory: {refusal}"
                    await self._start_on(name, namesake)
        self._is_one_empty = False

    def _is_the_only_witness(self, name, replaced_id):
        """Once all the others have left, no peer can tell the old directory that it was removed."""
        machine = self._cluster[name]
        if not machine.is_up or machine.is_booting:
            return False
        membership = machine.node.metadata.membership
        return membership.was_removed(replaced_id) and membership.staying() == [machine.node.id]

    async def start_stale(self):
        """Only a peer can tell that a copy is old, so this is for a cluster that is whole."""
        if not self._was_never_alone:
            return
        await self.back_up()
        await asyncio.sleep(WITNESS_S)
        name = self._random.choice(list(self._backups))
        with self._warden.holding(name):
            latest = await self._take_out(name)
            if refusal := await self._start_on(name, self._backups[name], within_s=30):
                assert re.search(f"{OUT_OF_DATE}|{REMOVED}", refusal), f"{name} exits: {refusal}"
                refusal = await self._start_on(name, latest)
                assert not refusal, f"{name} refuses its latest directory: {refusal}"

    async def start_clone(self):
        """Likewise for a whole cluster. The original may stand still for less than a minute."""
        cluster, name = self._cluster, self._warden.victim()
        if len(cluster.names) == 1:
            return
        twin = ascii_uppercase[len(cluster.clones)]
        cluster.clone(name, twin)
        await asyncio.sleep(self._random.choice((0, WITNESS_S)))

        def is_refused():
            is_up = cluster[twin].is_up
            assert not is_up or cluster[twin].node.backend.unready_reason(), (
                f"a clone of {name} serves"
            )
            return not is_up

        if self._random.random() < 0.3:
            cluster.pause(name)
            cluster.loop.call_later(self._random.uniform(1, 10), cluster.resume, name)
        await cluster.start(twin)
        await cluster.until(is_refused, f"the clone of {name} to be refused", within_s=40)
        refusal = cluster[twin].exit_reason
        assert re.search(f"{OUT_OF_DATE}|{DUPLICATE}", refusal), f"{twin} exits: {refusal}"

    async def _take_out(self, name):
        """End the node in any way, and return its directory."""
        cluster = self._cluster
        if cluster[name].is_up and self._random.random() < 0.5:
            await cluster.stop(name)
        elif cluster[name].is_up:
            self._random.choice((cluster.kill, cluster.power_cut))(name)
        return cluster.copy_directory(name)

    async def _start_on(self, name, image, within_s=VERDICT_S):
        """Returns why the node exits, or None once it serves."""
        cluster, machine = self._cluster, self._cluster[name]

        def has_verdict():
            return not machine.is_up or not machine.node.backend.unready_reason()

        cluster.restore_directory(name, image)
        while True:
            machine.exit_reason = None
            await self._warden.start(name)
            await cluster.until(has_verdict, f"{name} to serve or exit", within_s=within_s)
            if machine.is_up or not re.search(DISK_FAILED, machine.exit_reason):
                return machine.exit_reason
