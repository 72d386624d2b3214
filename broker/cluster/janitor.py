"""Clears up after nodes that went away. Each chore falls to the leader of the group it changes."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.cluster import wire
from broker.protocol.errors import BrokerError

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

logger = logging.getLogger("broker.cluster")

SWEEP_S = 0.5
# Each node learns of a death by a dial of its own, and this node's may be on its way.
DIAL_S = 0.5
# Long enough that a node's clients keep their temporary queues through a brief partition.
ORPHAN_GRACE_S = 5.0


class Janitor:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._due = False
        cluster.calls.handlers |= {"lacks": self._lacks, "reaches": self._reaches}
        cluster.calls.handlers["finds_gone"] = self._finds_gone

    def wake(self) -> None:
        if not self._due:
            self._due = True
            self._cluster.tasks.keep(self._sweep)

    async def _sweep(self) -> None:
        await asyncio.sleep(SWEEP_S)
        self._due, cluster = False, self._cluster
        if not all(shared.trusted for shared in cluster.shared.values()):
            return
        try:
            await self._publish_own_address()
            if cluster.leads(wire.MEMBERSHIP):
                await self._finish_removals()
                await self._drop_dead_records()
            if cluster.leads(wire.CATALOG):
                await self._delete_orphans()
        except BrokerError as error:
            logger.debug("clearing up has to wait: %s", error)
            self.wake()

    async def _publish_own_address(self) -> None:
        cluster, address = self._cluster, self._cluster.config.address
        if (record := cluster.membership.nodes.get(cluster.id)) and record.address != address:
            await cluster.membership_state.change(("update", cluster.id, {"address": address}))

    async def _finish_removals(self) -> None:
        cluster = self._cluster
        for node in [n for n, record in cluster.membership.nodes.items() if record.leaving]:
            report = cluster.health.report_of(node)
            # One that is out of reach may be restarting, with the only replica of a queue.
            if report and cluster.reachable(node) and not report.replica_count:
                await cluster.membership_state.change(("remove", node))
            else:
                self.wake()

    async def _drop_dead_records(self) -> None:
        cluster = self._cluster
        queues, applied = cluster.catalog.queues, cluster.catalog_state.index
        if dead := [q for q in cluster.membership.mirrors if q <= applied and q not in queues]:
            await cluster.membership_state.change(("drop_records", dead))

    async def _delete_orphans(self) -> None:
        cluster = self._cluster
        for queue in list(cluster.catalog.queues.values()):
            if queue.durable:
                continue
            if await self.is_orphan(queue, ORPHAN_GRACE_S):
                logger.info("deleting %s, which went with its node", cluster.label(queue.id))
                # Tried once: a leader that was frozen or cut off has judged by old links.
                command = commands.delete_queue(queue.id, queue.owner)
                await cluster.catalog_state.change(command, patient=False)
            elif not cluster.directory.lead(queue.id) or self._owner_is_away(queue):
                self.wake()

    def _owner_is_away(self, queue: QueueDefinition) -> bool:
        return queue.owner is not None and not self._cluster.reachable(queue.owner.node)

    async def is_orphan(self, queue: QueueDefinition, grace_s: float) -> bool:
        """Whether a temporary queue has lost its owner's node, or every replica."""
        cluster = self._cluster
        if queue.owner is not None:
            _, node, boot, _ = queue.owner
            if cluster.boot_of(node) > boot or await self._is_away(node, grace_s):
                return True
        if cluster.directory.lead(queue.id):
            return False
        for node in cluster.health.holders(queue):
            if not await self._is_away(node, grace_s):
                lacks = False
                with suppress(BrokerError):
                    lacks = await cluster.calls.call(node, "lacks", queue.id)
                if not lacks:
                    return False
        return True

    async def has_lost(self, node: str, group: int) -> bool:
        """Whether a node is gone, or says that it has no replica of that group."""
        with suppress(BrokerError):
            if self._cluster.reachable(node):
                return bool(await self._cluster.calls.call(node, "lacks", group))
        return await self.is_gone_for_all(node)

    async def is_gone_for_all(self, node: str) -> bool:
        """One that is gone as seen from here may be cut off from here only, and serving others."""
        cluster = self._cluster
        if not cluster.links.is_gone(node):
            return False
        peers = [peer for peer in cluster.links.peers if cluster.reachable(peer)]
        answers = await cluster.calls.call_each(peers, "finds_gone", node)
        return all(map(answers.get, peers)) and cluster.links.is_gone(node)

    async def _finds_gone(self, node: str) -> bool:
        cluster, links = self._cluster, self._cluster.links
        await cluster.changed.until(lambda: cluster.reachable(node) or links.is_gone(node), DIAL_S)
        return links.is_gone(node)

    async def _is_away(self, node: str, grace_s: float) -> bool:
        if self._cluster.links.gone_for_s(node) <= grace_s:
            return False
        return not await self.is_cut_off_from(node) and not self._cluster.reachable(node)

    async def is_cut_off_from(self, node: str) -> bool:
        """Whether that node is out of reach from here, though it may be serving others."""
        cluster = self._cluster
        if cluster.reachable(node):
            return False
        peers = [peer for peer in cluster.links.peers if cluster.reachable(peer)]
        answers = await cluster.calls.call_each(peers, "reaches", node)
        return any(answers.get(peer, True) for peer in peers)

    async def _reaches(self, node: str) -> bool:
        return self._cluster.reachable(node)

    async def _lacks(self, group: int) -> bool:
        replicas = self._cluster.replicas
        is_here = group in replicas.hosted or replicas.waits_out_shortage(group)
        return replicas.is_accounted_for(group) and not is_here
