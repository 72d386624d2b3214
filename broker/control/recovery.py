"""An operator's last resorts, when a group has lost its majority or its only replica for good."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.control.survivor import FORCE, HELD, REOPEN, STANDING, Standing
from broker.hosting.replicas import LACKS
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers.calls import Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.ranges import Ranges

REPAIR_ELECTION_WAIT_S = 2.0
SALVAGE_WAIT_S = 600.0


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
        last_repair = self._membership.recorded_incarnation(group)
        survivors = await self._survivors(group, witnesses)
        best = await self._best(group, survivors)
        check()
        if lead := self._directory.lead(group):  # It may have confirmed more since they answered.
            return lead.node
        for node, standing in survivors.items():
            # Salvage gives up for good what cannot be read now. Only an order that would settle
            # for an empty replica goes that far.
            if standing.failure and (node != best or fallback is None):
                raise self._unheard(node, group, standing.failure)
        if (heir := best or fallback) is None:
            return None
        return await self._calls.call(heir, FORCE(group, last_repair), timeout_s=SALVAGE_WAIT_S)

    async def _best(self, group: int, survivors: dict[str, Standing]) -> str | None:
        if not survivors:
            return None
        if source := self._damaged_source(group, survivors):
            return source
        best = max(survivors, key=survivors.__getitem__)
        newest = max(survivors, key=lambda node: survivors[node].log_end)
        running = [node for node in survivors if survivors[node].is_running]
        is_current = survivors[best].log_end == survivors[newest].log_end
        if group < 0 or len(running) < 2 or (is_current and survivors[best].is_whole):
            return best
        # Each lacks older messages or later ones. Only the newest knows which are still wanted.
        try:
            answers = {node: await self._calls.call(node, HELD(group)) for node in running}
        except BrokerError as error:
            raise Unavailable(f"its replicas could not be compared: {error}") from None
        wanted = Ranges(answers[newest][0])
        saved = {node: len(Ranges(held) & wanted) for node, (_, held) in answers.items()}
        return max(running, key=lambda node: (saved[node], survivors[node]))

    def _damaged_source(self, group: int, survivors: dict[str, Standing]) -> str | None:
        """The node of a damaged replica, if all that run are unfinished copies. Copying is what
        finds damage. Salvage costs the damaged messages, whereas a copy lacks all that follow."""
        running = {node for node, standing in survivors.items() if standing.is_running}
        damaged = [node for node in survivors if node not in running]
        queue = self._catalog.queues.get(group)
        if queue is None or any(survivors[node].votes for node in running):
            return None
        if queue.type == "quorum" and not queue.conversion:
            return next(iter(damaged), None)
        record, mirroring = self._membership.record_of(queue), self._catalog.mirroring(group)
        were_whole = {each.node for each in (*record.heirs(False), *record.lapsed)}
        were_voters = queue.type != "quorum" and queue.conversion
        if running & were_whole or were_voters or (mirroring and not mirroring.automatic_sync):
            return None
        return record.master.node if record.master.node in damaged else None
