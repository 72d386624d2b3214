"""Clears up after nodes that are gone. Each chore falls to the leader of the group it changes."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.control.leader_proof import LeaderProof
from broker.hosting.led_queues import DRAIN
from broker.hosting.replicas import LACKS
from broker.metadata.membership import DropRecords, RemoveNode, UpdateNode, heirs_of
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, NotFound, Unavailable
from broker.tasks import Tasks

logger = logging.getLogger("broker.control")

SWEEP_S = 0.5
# Each node learns of a death by a dial of its own, and this node's may be on its way.
DIAL_S = 0.5
# How much later than a queue's leader this node may hear that the queue is deleted.
DELETION_NEWS_S = 1.0

FINDS_GONE = Call[[str], bool]("finds_gone")


class Reaper:
    """Deletes temporary queues and the records of nodes once their owners are gone for certain."""

    def __init__(
        self,
        address: str,
        zone: str,
        links: Links,
        calls: Calls,
        directory: Directory,
        metadata: Metadata,
        leader_proof: LeaderProof,
        tasks: Tasks,
    ) -> None:
        self._place: dict[str, Any] = {"address": address, "zone": zone}
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._leader_proof = leader_proof
        self._tasks = tasks
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        self._due = False
        calls.serve(FINDS_GONE, self._finds_gone)

    def wake(self) -> None:
        if not self._due:
            self._due = True
            self._tasks.keep(self._sweep)

    async def _sweep(self) -> None:
        await asyncio.sleep(SWEEP_S)
        self._due = False
        if not self._metadata.is_trusted:
            return
        try:
            await self._publish_own_place()
            if self._directory.leads(wire.MEMBERSHIP):
                await self._finish_removals()
            if self._directory.leads(wire.CATALOG):
                await self._delete_orphans()
            if self._directory.leads(wire.MEMBERSHIP):
                await self._drop_dead_records()
        except BrokerError as error:
            logger.debug("clearing up has to wait: %s", error)
            self.wake()

    async def _publish_own_place(self) -> None:
        record = self._membership.nodes.get(self._id)
        if record and record._replace(**self._place) != record:
            await self._metadata.membership_state.change(UpdateNode(self._id, self._place))

    async def _finish_removals(self) -> None:
        for node in [n for n, record in self._membership.nodes.items() if record.leaving]:
            if await self._can_spare(node):
                # Tried once, since a later try would go by an old report.
                await self._metadata.membership_state.change(RemoveNode(node), patient=False)
            else:
                self.wake()

    async def _can_spare(self, node: str) -> bool:
        """Its count leaves out each damaged replica whose queue announces a leader."""
        report = self._metadata.reports.of(node)
        if not report or not self._holds_nothing(node, report):
            return False
        queues, diagnosis = self._catalog.queues, self._metadata.diagnosis
        damaged = [queues[it] for it in report.fenced_by_group if it in queues]
        if len(report.fenced) >= wire.FENCED_REPORTED_MAX:  # The list may be cut short.
            damaged += [q for q in queues.values() if diagnosis.may_have_a_replica(q, node)]
        if self._metadata.reports.unmended_elsewhere(node) & {queue.id for queue in damaged}:
            return False  # A repair may salvage from it what that replica cannot read.
        if not await self._leader_proof.covers(damaged):
            return False
        latest = self._metadata.reports.of(node)
        return bool(latest and latest.fenced == report.fenced and self._holds_nothing(node, latest))

    def _holds_nothing(self, node: str, report: wire.Report) -> bool:
        # One that is out of reach may be restarting, with the only replica of a queue.
        if not self._links.reachable(node) or report.replica_count:
            return False
        # Its report says nothing of a queue that it had not heard of.
        unheard_of = (q for q in self._catalog.queues.values() if q.id > report.catalog_index)
        return not any(node in queue.nodes for queue in unheard_of)

    async def _drop_dead_records(self) -> None:
        queues, applied = self._catalog.queues, self._metadata.catalog_state.index
        if dead := [q for q in self._membership.mirrors if q <= applied and q not in queues]:
            # From now on a takeover may need this index, so it must not die with this node.
            await self._metadata.catalog_state.spread_own()
            await self._metadata.membership_state.change(DropRecords(dead, applied))

    async def _delete_orphans(self) -> None:
        for queue in list(self._catalog.queues.values()):
            if queue.durable:
                continue
            with suppress(Unavailable):
                # Tried once: a leader that was frozen or cut off has judged by old links.
                if await self.is_orphan(queue) and not await self.delete(queue, patient=False):
                    logger.info("deleted queue %r, which went with its node", queue.name)
                    continue
            if not self._directory.lead(queue.id) or self._owner_is_away(queue):
                self.wake()

    def _owner_is_away(self, queue: QueueDefinition) -> bool:
        owner = queue.owner
        return owner is not None and (
            not self._links.reachable(owner.node)
            or self._links.has_restarted(owner.node, owner.boot)
        )

    async def delete(self, queue: QueueDefinition, patient: bool = True) -> int:
        """Delete a temporary queue whose time is up, unless it has another owner by then.

        It stays while it has dead letters: returns how many, after giving them a moment to leave.
        Raises Unavailable if there is no telling.
        """
        if queue.id not in self._catalog.queues:
            return 0
        try:
            if letters := await self._drain(queue):
                return letters
        except Unavailable:
            # Its leader may have stopped because another deletion came first.
            if not await self._metadata.changed.until(
                lambda: queue.id not in self._catalog.queues, DELETION_NEWS_S if patient else 0
            ):
                raise
            return 0
        command = commands.DeleteQueue(queue.id, queue.owner)
        await self._metadata.catalog_state.change(command, patient=patient)
        return 0

    async def _drain(self, queue: QueueDefinition) -> int:
        has_exchange = self._catalog.settings(queue.id).dead_letter_exchange is not None
        if lead := self._directory.lead(queue.id):
            with suppress(NotFound):
                return await self._calls.call(lead.node, DRAIN(queue.id))
        elif doubt := self._metadata.lease.doubt():
            raise Unavailable(doubt)  # A policy may have given it an exchange, or an heir.
        elif has_exchange and not await self._is_lost(queue):
            raise Unavailable(str(self._metadata.diagnosis.why_leaderless(queue)))
        return 0

    async def is_orphan(self, queue: QueueDefinition) -> bool:
        """Whether a temporary queue has lost its owner's node, or every replica that could lead."""
        if queue.owner is not None:
            _, node, boot, _ = queue.owner
            if self._links.has_restarted(node, boot) or await self.is_gone_for_all(node):
                return True
        return not self._directory.lead(queue.id) and await self._is_lost(queue)

    async def _is_lost(self, queue: QueueDefinition) -> bool:
        record = self._membership.record_of(queue)
        heirs = heirs_of(record, self._catalog.mirroring_of(queue))
        return await self.have_lost([each.node for each in (record.master, *heirs)], queue.id)

    async def have_lost(self, nodes: Iterable[str], group: int) -> bool:
        """Whether each of these nodes is gone, or says that it has no replica of that group."""
        for node in nodes:
            lacks = False
            if self._links.reachable(node):
                with suppress(BrokerError):
                    lacks = await self._calls.call(node, LACKS(group))
            if not lacks and not await self.is_gone_for_all(node):
                return False
        return True

    async def is_gone_for_all(self, node: str) -> bool:
        """One that is gone as seen from here may be cut off from here only, and serving others."""
        if not self._links.is_gone(node):
            return False
        peers = [peer for peer in self._links.peers if self._links.reachable(peer)]
        answers = await self._calls.call_each(peers, FINDS_GONE(node))
        return all(map(answers.get, peers)) and self._links.is_gone(node)

    async def _finds_gone(self, node: str) -> bool:
        links = self._links
        await self._metadata.changed.until(
            lambda: self._links.reachable(node) or links.is_gone(node), DIAL_S
        )
        return links.is_gone(node)
