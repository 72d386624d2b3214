"""Clears up after nodes that are gone. Each chore falls to the leader of the group it changes."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.cluster import wire
from broker.cluster.mirroring import heirs_of
from broker.protocol.errors import BrokerError, NotFound, Unavailable

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

logger = logging.getLogger("broker.cluster")

SWEEP_S = 0.5
# Each node learns of a death by a dial of its own, and this node's may be on its way.
DIAL_S = 0.5


class Janitor:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._due = False
        cluster.calls.handlers |= {"lacks": self._lacks, "finds_gone": self._finds_gone}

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
            if self._holds_nothing(node):
                await cluster.membership_state.change(("remove", node))
            else:
                self.wake()

    def _holds_nothing(self, node: str) -> bool:
        cluster = self._cluster
        report = cluster.health.report_of(node)
        # One that is out of reach may be restarting, with the only replica of a queue.
        if not report or not cluster.reachable(node) or report.replica_count:
            return False
        # Its report says nothing of a queue that it had not heard of.
        unheard_of = (q for q in cluster.catalog.queues.values() if q.id > report.states[0][0])
        return not any(node in queue.nodes for queue in unheard_of)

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
            with suppress(Unavailable):
                # Tried once: a leader that was frozen or cut off has judged by old links.
                if await self.is_orphan(queue) and not await self.delete(queue, patient=False):
                    logger.info("deleted queue %r, which went with its node", queue.name)
                    continue
            if not cluster.directory.lead(queue.id) or self._owner_is_away(queue):
                self.wake()

    def _owner_is_away(self, queue: QueueDefinition) -> bool:
        owner, cluster = queue.owner, self._cluster
        return owner is not None and (
            not cluster.reachable(owner.node) or cluster.links.has_restarted(owner.node, owner.boot)
        )

    async def delete(self, queue: QueueDefinition, patient: bool = True) -> int:
        """Delete a temporary queue whose time is up, unless it has another owner by then.

        It stays while it has dead letters: returns how many, after giving them a moment to leave.
        Raises Unavailable if there is no telling.
        """
        cluster = self._cluster
        if queue.id not in cluster.catalog.queues:
            return 0
        has_exchange = cluster.catalog.settings(queue.id).dead_letter_exchange is not None
        if lead := cluster.directory.lead(queue.id):
            with suppress(NotFound):
                if letters := await cluster.calls.call(lead.node, "drain", queue.id):
                    return int(letters)
        elif has_exchange and not await self._is_lost(queue):
            raise Unavailable(str(cluster.health.why_leaderless(queue)))
        command = commands.delete_queue(queue.id, queue.owner)
        await cluster.catalog_state.change(command, patient=patient)
        return 0

    async def is_orphan(self, queue: QueueDefinition) -> bool:
        """Whether a temporary queue has lost its owner's node, or every replica that could lead."""
        if queue.owner is not None:
            _, node, boot, _ = queue.owner
            if self._cluster.links.has_restarted(node, boot) or await self.is_gone_for_all(node):
                return True
        return not self._cluster.directory.lead(queue.id) and await self._is_lost(queue)

    async def _is_lost(self, queue: QueueDefinition) -> bool:
        record = self._cluster.membership.record_of(queue)
        heirs = heirs_of(record, self._cluster.catalog.mirroring_of(queue))
        return await self.have_lost([each.node for each in (record.master, *heirs)], queue.id)

    async def have_lost(self, nodes: Iterable[str], group: int) -> bool:
        """Whether each of these nodes is gone, or says that it has no replica of that group."""
        for node in nodes:
            lacks = False
            if self._cluster.reachable(node):
                with suppress(BrokerError):
                    lacks = await self._cluster.calls.call(node, "lacks", group)
            if not lacks and not await self.is_gone_for_all(node):
                return False
        return True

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

    async def _lacks(self, group: int) -> bool:
        replicas = self._cluster.replicas
        is_here = group in replicas.hosted or replicas.waits_out_shortage(group)
        return replicas.is_accounted_for(group) and not is_here
