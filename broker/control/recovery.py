"""An operator's last resorts, when a group has lost its majority or its only replica for good."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.control.survivor import FORCE, INVENTORY, REOPEN, SALVAGE, STANDING, Standing
from broker.hosting.replicas import LACKS
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers.calls import Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.queues.replicated.inventory import Inventory, Terms, count_saved

REPAIR_ELECTION_WAIT_S = 2.0
DISK_WAIT_S = 600.0


class ForcedRecovery:
    """Makes one surviving replica the whole of its group, on an operator's word."""

    def __init__(
        self, *, links: Links, calls: Calls, directory: Directory, metadata: Metadata
    ) -> None:
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._catalog = metadata.catalog
        self._membership = metadata.membership

    async def repair(self, queue: QueueDefinition, accept_loss: bool) -> None:
        """Bring back a queue that has no leader, and will not get one by itself."""
        diagnosis = self._metadata.diagnosis
        holders = list(filter(self._links.reachable, diagnosis.holders(queue)))
        check, witnesses = self._links.pause_check(), self.in_reach()
        is_led = partial(self._directory.lead, queue.id)
        if not is_led():
            # A replica that only failed a write may be the best. A damaged one is left to salvage.
            await self._calls.call_each(holders, REOPEN(queue.id, not accept_loss))
        if await self._metadata.changed.until(is_led, REPAIR_ELECTION_WAIT_S):
            return
        if not accept_loss:
            raise PreconditionFailed(
                f"{diagnosis.why_leaderless(queue)}; "
                "--accept-loss goes on from the best replica in reach, and may lose messages"
            )
        fallback = holders[0] if holders else self._links.node_id
        home = await self.force_best(queue.id, witnesses, check, fallback)
        queue = self._catalog.queues.get(queue.id, queue)
        if home and queue.type == "quorum" and home not in queue.nodes:
            # The repair has happened, so this is due even if the operator's client has left.
            await self._metadata.change_catalog(commands.UpdateQueue(queue.id, [home]))

    async def cannot_run(self, node: str, queue_id: int) -> bool:
        """Whether that node's replica is missing, or stays fenced though it is tried again."""
        if not await self._calls.call(node, LACKS(queue_id)):
            return False
        await self._calls.call(node, REOPEN(queue_id, False))
        return await self._calls.call(node, LACKS(queue_id))

    def in_reach(self) -> set[str]:
        return set(filter(self._links.reachable, self._membership.nodes))

    async def _survivors(self, group: int, witnesses: set[str]) -> dict[str, Standing]:
        """The standing in the group of each of those members, and of any other in reach."""

        async def ask(node: str) -> Sequence[Any] | BrokerError | None:
            if not self._links.reachable(node):  # It may be linked, but have its replicas closed.
                return Unavailable("it has gone out of reach")
            try:
                return await self._calls.call(node, STANDING(group))
            except BrokerError as error:
                return error

        asked = witnesses | self.in_reach()
        nodes = [node for node in self._membership.nodes if node in asked]
        standings = {}
        for node, answer in zip(nodes, await asyncio.gather(*map(ask, nodes)), strict=True):
            if isinstance(answer, BrokerError):
                raise self._unheard(node, group, str(answer))
            if answer:
                standings[node] = Standing._make(answer)
        return standings

    def _unheard(self, node: str, group: int, reason: str) -> Unavailable:
        return Unavailable(
            f"node {quoted(self._membership.name_of(node))} may have the best replica of "
            f"{self._metadata.label(group)}, but {reason}: try again, or stop that node "
            "to go on without it"
        )

    async def force_best(
        self, group: int, witnesses: set[str], check: Check, fallback: str | None = None
    ) -> str | None:
        """Make the best surviving replica the whole group, or else an empty one on `fallback`.
        Returns the node that the group goes on from, if there is one.

        `witnesses` were in reach when the order was given. The operator has not given up their
        replicas, so each must answer. `check` raises if the caller's reasons may be out of date.
        """
        last_repair = self._metadata.last_repair(group)
        survivors = await self._survivors(group, witnesses)
        if group > 0:
            await self._require_cluster_groups()
        if group > 0 and not all(standing.is_running for standing in survivors.values()):
            await self._salvage(group, survivors, check, may_end_empty=fallback is not None)
            survivors = await self._survivors(group, witnesses | survivors.keys())
        best = await self._best(group, survivors)
        check()
        if lead := self._directory.lead(group):  # It may have confirmed more since they answered.
            return lead.node
        for node, standing in survivors.items():
            if standing.failure or (group > 0 and not standing.is_running):
                raise self._unheard(node, group, standing.failure or "it is not running")
        if (heir := best or fallback) is None:
            return None
        return await self._calls.call(heir, FORCE(group, last_repair), timeout_s=DISK_WAIT_S)

    async def _require_cluster_groups(self) -> None:
        """Membership records a queue's repair and the catalog notes it, before it can serve."""
        try:
            for shared in self._metadata.shared.values():
                await shared.require_a_leader()
        except Unavailable as error:
            raise Unavailable(
                f"{error}; if they are lost for good, run `broker node remove NAME --force`"
            ) from None

    async def _salvage(
        self, queue_id: int, survivors: dict[str, Standing], check: Check, may_end_empty: bool
    ) -> None:
        """Get the damaged replicas running, so that they can be compared with the rest.

        An I/O error may pass, whereas salvage gives up for good what it cannot read. So an
        unreadable replica is salvaged only by an order that would settle for an empty one, and
        only if all the others are unfinished copies.
        """
        closed = [node for node, standing in survivors.items() if not standing.is_running]
        is_last_hope = len(closed) == 1 and not any(it.votes for it in survivors.values())
        unreadable_too = may_end_empty and is_last_hope
        for node in closed:
            if survivors[node].failure and not unreadable_too:
                raise self._unheard(node, queue_id, survivors[node].failure)
        for node in closed:
            check()
            try:
                call = SALVAGE(queue_id, unreadable_too)
                await self._calls.call(node, call, timeout_s=DISK_WAIT_S)
            except BrokerError as error:
                raise self._unheard(node, queue_id, str(error)) from None

    async def _best(self, group: int, survivors: dict[str, Standing]) -> str | None:
        """Of a queue's replicas, the one that has the most of what the newest still wants."""
        running = {node: it for node, it in survivors.items() if it.is_running}
        if group < 0 or len(running) < 2:
            return max(survivors, key=survivors.__getitem__, default=None)
        incarnations = {node: _incarnation_of(node, running) for node in running}
        current = [node for node in running if incarnations[node] == max(incarnations.values())]
        # Of two logs that end alike, one that was not salvaged knows better.
        ahead = max(current, key=lambda it: (running[it].log_end[1:], running[it].votes))
        newest = await self._inventory(ahead, group, incarnations[ahead], ())
        inventories = {ahead: newest}
        for node in sorted(running.keys() - {ahead}):
            inventories[node] = await self._inventory(node, group, incarnations[node], newest.terms)
        saved = count_saved(inventories, current, newest, running[ahead].log_end[1])
        return max(running, key=lambda node: (saved[node], node in current, running[node]))

    async def _inventory(self, node: str, group: int, incarnation: int, terms: Terms) -> Inventory:
        try:
            call = INVENTORY(group, incarnation, terms)
            return Inventory._make(await self._calls.call(node, call, timeout_s=DISK_WAIT_S))
        except BrokerError as error:
            raise self._unheard(node, group, str(error)) from None


def _incarnation_of(node: str, running: dict[str, Standing]) -> int:
    """Damage may have cost it its own roster, but no roster names an abandoned replica's node."""
    return max(it.log_end[0] for each, it in running.items() if each == node or node in it.members)
