"""Puts together what a node knows about its cluster."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from broker.catalog.catalog import Catalog
from broker.catalog.commands import Command
from broker.catalog.definitions import QueueDefinition
from broker.metadata.diagnosis import Diagnosis
from broker.metadata.identity import Identity, IdentityFile
from broker.metadata.lease import CatalogLease
from broker.metadata.membership import Membership, SwapRecord
from broker.metadata.reports import Reports
from broker.metadata.shared_state import Check, S, SharedState
from broker.metadata.spreading import Spreader
from broker.metadata.voters import Voters
from broker.metadata.witness import Witness
from broker.peers import wire
from broker.peers.calls import Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.peers.wire import Report
from broker.protocol.errors import NotFound, Unavailable
from broker.replication.mirrors import MirrorRecord
from broker.tasks import Signal, Tasks

RETRY_S = 1.0
CATCH_UP_S = 3.0


class Metadata:
    """This node's identity, its copies of the catalog and of membership, and how current they are.

    `changed` is notified after any of that may have changed, and after a change of leaders.
    """

    def __init__(
        self,
        identity: Identity,
        membership: Membership,
        *,
        links: Links,
        calls: Calls,
        directory: Directory,
        tasks: Tasks,
        identity_file: IdentityFile,
        timeout_s: float,
        own_report: Callable[[], Report],
        on_change: Callable[[], None],
        on_fatal: Callable[[str], None],
    ) -> None:
        self.identity = identity
        self.catalog = Catalog()
        self.membership = membership
        self.changed = Signal()
        self._directory = directory
        self._on_change = on_change
        self.reports = Reports(links, membership, own_report, self._on_report)
        self.diagnosis = Diagnosis(links, self.catalog, membership, self.reports)
        self.label = self.diagnosis.label

        def share(group: int, state: S, why_leaderless: Callable[[], str]) -> SharedState[S]:
            return SharedState(
                group,
                state,
                calls=calls,
                directory=directory,
                spreader=Spreader(
                    group,
                    links,
                    calls,
                    membership,
                    self.reports,
                    self.known_voters,
                    self.may_have_forgotten,
                    timeout_s,
                ),
                tasks=tasks,
                changed=self.changed,
                timeout_s=timeout_s,
                why_leaderless=why_leaderless,
                on_change=on_change,
                on_fatal=on_fatal,
                remember=self.remember_catalog if group == wire.CATALOG else None,
            )

        self.catalog_state = share(wire.CATALOG, self.catalog, self.diagnosis.why_no_catalog)
        self.membership_state = share(wire.MEMBERSHIP, membership, self.diagnosis.why_no_membership)
        self.shared: dict[int, SharedState[Any]] = {
            wire.CATALOG: self.catalog_state,
            wire.MEMBERSHIP: self.membership_state,
        }
        self._voters = Voters(identity, links, calls, tasks, self.membership_state, on_change)
        self.witness = Witness(
            identity, identity_file, calls, self.catalog_state, self._voters, self._on_later_index
        )
        self.lease = CatalogLease(
            links,
            self.reports,
            self.diagnosis,
            self.catalog_state,
            self.membership_state,
            self._voters,
            self.changed,
        )

    @property
    def is_trusted(self) -> bool:
        """Whether its copies of both the catalog and membership are."""
        return all(state.trusted for state in self.shared.values())

    def may_have_forgotten(self) -> bool:
        return self._voters.may_have_forgotten()

    def known_voters(self) -> Sequence[str]:
        return self._voters.known()

    def logged_voters(self) -> Sequence[str]:
        return self._voters.logged()

    def is_led(self, queue_id: int) -> bool:
        """Whether it announces a leader, and its record knows of no later one."""
        lead = self._directory.lead(queue_id)
        return lead is not None and lead.reign >= self.membership.recorded_reign(queue_id)

    def last_repair(self, queue_id: int) -> int:
        """Its incarnation. The catalog hears of it after the record, but a forced recovery of
        membership may lose the record."""
        recorded = self.membership.recorded_incarnation(queue_id)
        return max(recorded, self.catalog.incarnation_of(queue_id))

    def queues_that_may_need(self, node: str) -> list[QueueDefinition]:
        """The durable ones that may have a replica there, and no sound leader elsewhere."""
        unmended, may_have = (
            self.reports.unmended_elsewhere(node),
            self.diagnosis.may_have_a_replica,
        )
        return [
            queue
            for queue in self.catalog.queues.values()
            if queue.durable
            if queue.id in unmended or (not self.is_led(queue.id) and may_have(queue, node))
        ]

    def may_be_leaving(self) -> bool:
        """The order to leave is committed before the removal is proposed. A node that was away
        meanwhile is behind its peers, and any other has given up its replica of membership."""
        is_seated = len(self.identity.addresses) <= 1 or self.logged_voters()
        is_staying = self.identity.id in self.membership.staying()
        return not (is_staying and is_seated) or self.lease.is_behind_on_nodes

    async def remember_catalog(self) -> None:
        """Every majority of the nodes must know of a change that was reported as done, after a
        restart too. If all were told, their logs see to that, unless some of them keep none."""
        has_ram_node = any(node.type == "ram" for node in self.membership.nodes.values())
        if has_ram_node or not self.membership_state.trusted:
            await self.witness.store(self.catalog_state.index)

    def _on_later_index(self) -> None:
        self.reports.broadcast()
        self._on_change()

    def _on_report(self, node: str, before: Report | None, report: Report) -> None:
        if before is None or report.upholds_a_lease != before.upholds_a_lease:
            self.lease.on_fresh_report(report)
        for shared, state in zip(self.shared.values(), report.states, strict=True):
            shared.on_report(node, *state)
        self._voters.on_report(node)
        if before != report:
            self._on_change()

    def on_link_down(self, node: str) -> None:
        if self.reports.of_peers.pop(node, None):
            self.lease.on_report_lost()

    async def change_catalog(
        self, command: Command, check: Check = lambda: None, spare_indexes: int = 0
    ) -> Any:
        result = await self.catalog_state.change(command, spare_indexes, check=check)
        await asyncio.sleep(0)  # Lets this node act on the change before the caller goes on.
        return result

    async def swap_record(self, queue_id: int, record: MirrorRecord, patient: bool = True) -> bool:
        """Returns whether that record now stands. Raises NotFound for a deleted queue."""
        while queue_id in self.catalog.queues:
            command = SwapRecord(queue_id, record, self.catalog_state.index)
            if (stands := await self.membership_state.change(command, patient=patient)) is not None:
                return bool(stands)
            is_later = partial(self._has_catalog_beyond, command.catalog_index)
            if not patient or not await self.changed.until(is_later, CATCH_UP_S):
                raise Unavailable(f"{self.label(queue_id)} may have been deleted meanwhile")
        raise NotFound(f"no {self.label(queue_id)}")

    def _has_catalog_beyond(self, index: int) -> bool:
        return self.catalog_state.index > index

    async def change_catalog_eventually(self, command: Command) -> None:
        """For a change that has no client to report to. It waits out any loss of the catalog."""
        while True:
            try:
                await self.change_catalog(command)
                return
            except Unavailable:
                await asyncio.sleep(RETRY_S)
