"""Taking a node out of the cluster, in good order or by force."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import compress
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.control.bootstrap import listed
from broker.control.leader_proof import LeaderProof
from broker.control.recovery import ForcedRecovery
from broker.control.service import EXPECT_RESET, Service
from broker.hosting.replicas import RELIES_ON, VOTERS
from broker.metadata.membership import RemoveNode, UpdateNode, last_disc_node
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers import wire
from broker.peers.calls import Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable

ELECTION_WAIT_S = 3.0
DRAIN_WAIT_S = 20.0
POLL_S = 0.1

# `ForcedRecovery.force_best`, as of one order.
ForceBest = Callable[[int], Awaitable[str | None]]


class Removal:
    """Carries out an operator's order to remove a node, and refuses one that would lose data."""

    def __init__(
        self,
        *,
        links: Links,
        calls: Calls,
        directory: Directory,
        metadata: Metadata,
        leader_proof: LeaderProof,
        recovery: ForcedRecovery,
        service: Service,
    ) -> None:
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._leader_proof = leader_proof
        self._recovery = recovery
        self._service = service
        self._catalog = metadata.catalog
        self._membership = metadata.membership

    async def reset(self, node: str, force: bool) -> dict[str, Any]:
        """Remove a running node, which then erases its data and becomes a cluster of one."""
        if self._links.is_in_service(node) is None:
            name = quoted(self._membership.name_of(node))
            raise Unavailable(f"node {name} is not running: remove it, and erase its directory")
        if len(self._membership.nodes) == 1 and not force:
            await self._until_definitions_are_read()
        if list(self._membership.nodes) != [self._links.node_id]:
            return await self.remove(node, force, resets=True)
        if self._catalog.queues and not force:
            raise PreconditionFailed(
                "this is the only node, so every queue would be lost: use --force"
            )
        self._service.reset_alone()
        return {"warnings": []}

    async def _until_definitions_are_read(self) -> None:
        """A node takes logins while it replays them, and then knows only some queues and nodes."""
        metadata = self._metadata
        if not await metadata.changed.until(lambda: metadata.is_trusted, ELECTION_WAIT_S):
            raise Unavailable(
                "this node cannot tell yet which queues it has: --force accepts losing them"
            )

    async def voters_of(self, group: int) -> list[str] | None:
        """None unless the group has a leader, and its roster is committed."""
        if (lead := self._directory.lead(group)) is None:
            return None
        return (await self._calls.call_each([lead.node], VOTERS(group))).get(lead.node)

    async def remove(self, node: str, force: bool, resets: bool = False) -> dict[str, Any]:
        name = self._membership.name_of(node)
        drains = bool(self._links.is_in_service(node))
        if len(self._membership.nodes) == 1 or (
            drains and self._membership.staying("disc") == [node]
        ):
            raise last_disc_node(name)
        if not self._links.in_service:
            raise Unavailable("this node is out of service: ask another one")
        check = self._links.pause_check()
        force_best = partial(
            self._recovery.force_best, witnesses=self._recovery.in_reach(), check=check
        )
        warnings = await self._restore_cluster_groups(force and not drains, force_best)
        if self._membership.staying("disc") == [node]:
            raise last_disc_node(name)
        await self._metadata.changed.until(
            lambda: not self._metadata.lease.unready_reason(), ELECTION_WAIT_S
        )
        await self._metadata.changed.until(lambda: not self._at_risk(node, drains), ELECTION_WAIT_S)
        await self._metadata.changed.until(
            lambda: drains or force or self._none_may_need(node), ELECTION_WAIT_S
        )
        check()
        if force and drains and not self._links.is_in_service(node):
            # The order was for a node whose queues can move. Now it would give them up.
            raise Unavailable(
                f"node {quoted(name)} has gone down meanwhile: bring it back, or ask again"
            )
        # It may have returned meanwhile, and be the very vote that these waits were for.
        drains = bool(self._links.is_in_service(node))
        if not drains and not force and self._is_behind():
            raise Unavailable(
                f"this node cannot tell what node {quoted(name)} holds: it is catching up with "
                "the catalog"
            )
        if (at_risk := self._at_risk(node, drains)) and not force:
            remedy = (
                "`queue repair` lets it move" if drains else "once it serves, its queues can move"
            )
            raise PreconditionFailed(
                f"node {quoted(name)} holds the last replica, or part of the majority, of "
                f"{listed(at_risk)}: {remedy}, or --force accepts losing messages there"
            )
        if not force and (unmended := self._unmended_elsewhere(node)):
            raise PreconditionFailed(
                f"node {quoted(name)} may have the only readable copy of messages in "
                f"{listed(unmended)}, where a damaged replica awaits mending: ask again once the "
                "scrub has mended it, for which every node must run, or --force accepts the risk"
            )
        if not drains and not force and (needy := self._metadata.queues_that_may_need(node)):
            raise PreconditionFailed(
                f"node {quoted(name)} may hold the last replica, or part of the majority, of "
                f"{listed(needy)}, where there is no leader to ask: --force accepts that it may "
                "then need `queue repair`"
            )
        if drains and at_risk:
            at_risk = await self._beyond_moving(node, at_risk)
            check()
        if resets or drains:  # A removal overrules a reset that did not go through.
            await self._calls.call(node, EXPECT_RESET(resets))
        if not drains and not at_risk and not warnings:
            return await self._remove_absent(node, force, check)
        if drains:
            for queue in at_risk:
                await self._delete(queue, check)
            await self._metadata.membership_state.change(
                UpdateNode(node, {"leaving": True}), check=check
            )
            gone = await self._metadata.changed.until(lambda: self._has_left(node), DRAIN_WAIT_S)
            if at_risk:
                warnings.append(f"deleted {listed(at_risk)}, which had no other replica")
            if not gone:
                warnings.append("it is still moving its queues: keep it running until it has left")
                if damaged := self._damaged_on(node):
                    warnings.append(f"{listed(damaged)} cannot move until `queue repair`")
                if unmended := self._unmended_elsewhere(node):
                    warnings.append(
                        f"it may have to stay until the scrub has mended {listed(unmended)}"
                    )
                return {"warnings": warnings, "leaving": True}
        else:
            await self._metadata.membership_state.change(RemoveNode(node), check=check)
            warnings += [await self._recover(queue, force_best, check) for queue in at_risk]
        return {"warnings": warnings}

    def _has_left(self, node: str) -> bool:
        """This node is turned away before it can apply its own removal. Lost links prove nothing:
        it may still hold the only replica of a queue."""
        is_own = node == self._links.node_id
        return node in self._membership.removed or (is_own and self._service.is_expelled)

    async def _remove_absent(self, node: str, force: bool, check: Check) -> dict[str, Any]:
        """A removed node is turned away, so first no group may need its vote. Otherwise it could
        return at any moment, and cast the very vote that commits its own removal."""
        await self._metadata.membership_state.change(
            UpdateNode(node, {"leaving": True}), check=check
        )
        deadline = asyncio.get_running_loop().time() + DRAIN_WAIT_S
        while node not in self._membership.removed:
            if asyncio.get_running_loop().time() > deadline:
                warning = (
                    "the node is still needed: it leaves when it has returned, or if asked again"
                )
                return {"warnings": [warning], "leaving": True}
            can_go = not await self._may_be_needed(node) and (force or await self._has_proof(node))
            check()
            if not can_go or self._links.is_in_service(node) or self._at_risk(node, drains=False):
                await asyncio.sleep(POLL_S)
                continue
            try:
                await self._metadata.membership_state.change(RemoveNode(node), patient=False)
                break
            except Unavailable:
                await asyncio.sleep(POLL_S)
        return {"warnings": []}

    async def _may_be_needed(self, node: str) -> bool:
        for group in self._metadata.shared:
            voters = await self.voters_of(group)
            if voters is None or node in voters:
                return True
        leaders = [each for each, led in self._directory.queue_counts.items() if led]
        answers = await self._calls.call_each(leaders, RELIES_ON(node))
        return any(answers.get(leader, True) for leader in leaders)

    async def _has_proof(self, node: str) -> bool:
        """That the leaders which had no need of it are those of every queue, and current."""
        return await self._leader_proof.covers_elections() and self._none_may_need(node)

    def _none_may_need(self, node: str) -> bool:
        return not (self._metadata.queues_that_may_need(node) or self._is_behind())

    def _is_behind(self) -> bool:
        """Whether it may not know of every queue. The lease is no test of that, since a removal may
        be what brings the lease back."""
        own, reports = self._metadata.catalog_state, self._metadata.reports.of_peers.values()
        return not own.trusted or any(report.catalog_index > own.index for report in reports)

    async def _restore_cluster_groups(self, force: bool, force_best: ForceBest) -> list[str]:
        warnings = []
        diagnosis = self._metadata.diagnosis
        for group, why in (
            (wire.MEMBERSHIP, diagnosis.why_no_membership),
            (wire.CATALOG, diagnosis.why_no_catalog),
        ):
            if await self._metadata.changed.until(
                partial(self._directory.lead, group), ELECTION_WAIT_S
            ):
                continue
            if not force:
                raise Unavailable(
                    f"{why()}; if they are lost for good, --force goes on without them"
                )
            await force_best(group)
            warnings.append(
                f"{self._metadata.label(group)} had lost its majority, and its latest changes may "
                "be lost. Never start the lost nodes together again: they would form a second "
                "cluster"
            )
        return warnings

    def _at_risk(self, node: str, drains: bool) -> list[QueueDefinition]:
        """The durable queues that cannot simply carry on without that node."""
        holders = self._metadata.diagnosis.holders
        held = [q for q in self._catalog.queues.values() if q.durable and node in holders(q)]
        if drains:  # Each leader moves its own queue, so only one that has none is left behind.
            return [q for q in held if holders(q) == [node] and not self._directory.lead(q.id)]
        return [queue for queue in held if not self._metadata.is_led(queue.id)]

    def _unmended_elsewhere(self, node: str) -> list[QueueDefinition]:
        groups = sorted(self._metadata.reports.unmended_elsewhere(node))
        return list(filter(None, map(self._catalog.queues.get, groups)))

    def _damaged_on(self, node: str) -> list[QueueDefinition]:
        report = self._metadata.reports.of(node)
        fenced = map(self._catalog.queues.get, report.fenced_by_group if report else ())
        return [queue for queue in fenced if queue and not self._directory.lead(queue.id)]

    async def _beyond_moving(
        self, node: str, queues: list[QueueDefinition]
    ) -> list[QueueDefinition]:
        """Those that a running node cannot run. One that it has yet to open will lead, and move."""
        lacks = await asyncio.gather(*(self._recovery.cannot_run(node, it.id) for it in queues))
        return list(compress(queues, lacks))

    async def _recover(self, queue: QueueDefinition, force_best: ForceBest, check: Check) -> str:
        """The node has been removed by now, so one queue's failure must not hold up the rest."""
        label = self._metadata.label(queue.id)
        try:
            best = await force_best(queue.id)
            holders = self._metadata.diagnosis.holders(queue)
            if not best and not any(holder in self._membership.nodes for holder in holders):
                await self._delete(queue, check)
                return f"deleted {label}, which had no other replica"
        except BrokerError as error:
            check()
            if queue.id not in self._catalog.queues:
                return f"{label} was deleted meanwhile"
            if self._catalog.incarnation_of(queue.id) > queue.incarnation:
                return f"{label} was repaired meanwhile"
            return f"{label} stays down until `queue repair --accept-loss`: {error}"
        if best:
            name = quoted(self._membership.name_of(best))
            return f"{label} goes on from its replica on {name}: messages that it lacked are lost"
        return f"{label} stays down until another of its nodes returns or is removed"

    async def _delete(self, queue: QueueDefinition, check: Check) -> None:
        """Most nodes may be lost and yet to be removed, so it is enough that this one has heard."""
        delete = commands.DeleteQueue(queue.id, ended_in=queue.incarnation)
        try:
            await self._metadata.catalog_state.change(delete, check=check)
        except Unavailable:
            if queue.id in self._catalog.queues:
                raise
        if self._catalog.incarnation_of(queue.id) > queue.incarnation:
            raise Unavailable(f"{self._metadata.label(queue.id)} has been repaired meanwhile")
