"""An operator's last resorts, when a group has lost its majority or its only replica for good."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.hosting.dormant import DormantReplicas
from broker.hosting.hosted import HostedReplica
from broker.hosting.replicas import LACKS, Replicas
from broker.metadata.membership import UpdateNode
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.queues.replicated.restoring import restore_state
from broker.ranges import Ranges
from broker.replication.mirrors import RecordedReplica
from broker.replication.roster import FOUNDER, Roster
from broker.storage.errors import NewerFormat
from broker.storage.salvage import Restate

logger = logging.getLogger("broker.control")

INDEXES_PER_SECOND = 1 << 20  # Far more than a group can use.
INDEXES_SKIPPED = 1 << 40  # More than the lost nodes could use in decades.
INDEX_BY_CLOCK_MAX = 1 << 52  # The journal and JSON hold no more than twice this.
REPAIR_ELECTION_WAIT_S = 2.0

STANDING = Call[[int], Sequence[Any] | None]("standing")
HELD = Call[[int], Sequence[Sequence[int]]]("held")
FORCE = Call[[int], None]("force")
REOPEN = Call[[int, bool], None]("reopen")


class Standing(NamedTuple):
    """What one node has of a group. The greatest has, as a rule, the most to save."""

    known_index: int  # Of the node's copy, if the group is the catalog or the membership.
    is_running: bool
    is_whole: bool = False
    log_end: tuple[int, ...] = ()  # Its incarnation, term and index.
    votes: bool = False
    failure: str = ""  # Set if an I/O error, which may pass, keeps a queue's replica closed.


def _may_lead_alone(queue: QueueDefinition) -> bool:
    return queue.type != "quorum" or bool(queue.original_type) or len(queue.nodes) == 1


def index_after_recovery(index: int, incarnation: int) -> int:
    """Where a forced catalog or membership goes on: above every index that another node may have.
    So no queue id is used twice, and every node takes this state in place of its own.

    An incarnation is a time in seconds, so this is also above an earlier recovery that the survivor
    never heard of. If the clock is plainly wrong, only the survivor's index is there to go by.
    """
    by_clock = INDEXES_SKIPPED + incarnation * INDEXES_PER_SECOND
    return by_clock if index < by_clock < INDEX_BY_CLOCK_MAX else index + INDEXES_SKIPPED


class ForcedRecovery:
    """Makes one surviving replica the whole of its group, on an operator's word."""

    def __init__(
        self,
        *,
        links: Links,
        calls: Calls,
        directory: Directory,
        metadata: Metadata,
        replicas: Replicas,
        dormant: DormantReplicas,
        random: Random,
        wall_ms: Callable[[], int],
        timeout_s: float,
    ) -> None:
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._replicas = replicas
        self._dormant = dormant
        self._random = random
        self._wall_ms = wall_ms
        self._timeout_s = timeout_s
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        calls.serve(STANDING, self._standing)
        calls.serve(HELD, self._held)
        calls.serve(FORCE, self._force)
        calls.serve(REOPEN, self._reopen)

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
        home = await self.force_best(queue.id, witnesses, check)
        if home is None:
            home = holders[0] if holders else self._id
            await self._calls.call(home, FORCE(queue.id))
        if queue.type == "quorum" and home not in queue.nodes:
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

    async def force_best(self, group: int, witnesses: set[str], check: Check) -> str | None:
        """Make the best surviving replica the whole group. Returns its node, if there is one.

        `witnesses` were in reach when the order was given. The operator has not given up their
        replicas, so each must answer. `check` raises if the caller's reasons may be out of date.
        """
        survivors = await self._survivors(group, witnesses)
        best = await self._best(group, survivors)
        check()
        if lead := self._directory.lead(group):  # It may have confirmed more since they answered.
            return lead.node
        for node, standing in survivors.items():
            if standing.failure and node != best:
                raise self._unheard(node, group, standing.failure)
        if best is not None:
            await self._calls.call(best, FORCE(group), timeout_s=600)
        return best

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

    async def _standing(self, group: int) -> Standing | None:
        if group > 0:
            await self._get_running(group)
        hosted = self._replicas.hosted.get(group)
        shared = self._metadata.shared.get(group)
        known_index = shared.index if shared else 0
        if hosted:
            log = hosted.replica.log
            # One that has only been invited lacks no body, since it knows of none.
            is_whole = log.last_index > 0 and not hosted.replica.backfill.missing
            incarnation = hosted.replica.incarnation if log.last_index else 0
            votes = hosted.replica.roster.has_voter(self._id, log.replica_id)
            log_end = incarnation, log.last_term, log.last_index
            return Standing(known_index, True, is_whole, log_end, votes)
        path, error = self._replicas.paths.get(group), self._replicas.fenced.get(group)
        if path and not shared and isinstance(error, OSError):
            return Standing(0, False, failure=f"it cannot open {path} ({error})")
        return Standing(known_index, False) if shared or path else None

    async def _held(self, queue_id: int) -> Sequence[Sequence[int]]:
        """The bounds of the messages that it knows of, and of those that it has the bodies of.
        Both include all in entries that are not applied."""
        if (hosted := self._replicas.hosted.get(queue_id)) is None:
            raise Unavailable(f"{self._metadata.label(queue_id)} changed meanwhile: try again")
        known, missing = hosted.replica.machine.live.copy(), hosted.replica.backfill.missing.copy()
        for entry in await hosted.unapplied_commands():
            known.add(entry.first, entry.first + entry.size)
        return known.bounds, (known - missing).bounds

    async def _get_running(self, queue_id: int) -> None:
        """Raises Unavailable if this node has a replica that is sound, but cannot run yet."""
        replicas = self._replicas

        def has_been_seen() -> bool:
            return queue_id <= replicas.seen_through or queue_id not in replicas.paths

        await self._metadata.changed.until(has_been_seen, self._timeout_s / 2)
        if not has_been_seen():
            raise Unavailable("it is still opening its queues")
        await self._dormant.wake_here(queue_id)
        await self._reopen(queue_id, damaged_too=False)
        if queue_id in replicas.paths and replicas.waits_out_shortage(queue_id):
            raise Unavailable(f"it waits out a shortage ({replicas.fenced[queue_id]})")

    async def _reopen(self, group: int, damaged_too: bool) -> None:
        """Try a fenced replica again: its fault may have been a full or failing disk."""
        async with self._replicas.lock(group):
            error = self._replicas.fenced.get(group)
            worth_trying = error is not None and (damaged_too or isinstance(error, OSError))
            if worth_trying and group in self._replicas.paths:
                await self._replicas.open(group)

    def _restater(self, queue_id: int) -> Restate:
        catalog = self._catalog
        now_ms = self._wall_ms()
        if queue_id not in catalog.queues:
            raise Unavailable("the queue was deleted meanwhile")
        return partial(restore_state, catalog.settings(queue_id), now_ms)

    async def _force(self, group: int) -> None:
        replicas = self._replicas
        await self._dormant.wake_here(group)
        # No leader will ever say which of a survivor's last changes are committed, so all count.
        survivor = replicas.hosted.get(group) if group in self._metadata.shared else None
        unapplied = await survivor.unapplied_commands() if survivor else []
        # One that stood still may be reading an order that was given up long ago.
        if not replicas.is_accounted_for(group) or self._links.may_be_stale():
            raise Unavailable("that node is not ready")
        if isinstance(error := replicas.fenced.get(group), NewerFormat):
            raise PreconditionFailed(str(error))
        logger.warning(
            "forcing %s to go on from this node's replica alone", self._metadata.label(group)
        )
        async with replicas.lock(group):
            if group not in replicas.hosted and group in replicas.paths and group > 0:
                await replicas.open(group, self._restater(group), start=False)
            elif group not in replicas.hosted:
                await replicas.erase(group, keep_damaged=True)
                replica_id = self._random.getrandbits(62) + FOUNDER + 1
                replicas.host(group, await replicas.create(group, replica_id, Roster()))
        if (hosted := replicas.hosted.get(group)) is None:
            raise PreconditionFailed(f"nothing could be salvaged: {replicas.fenced.get(group)}")
        incarnation, epoch = await self._record_repair(hosted)
        if shared := self._metadata.shared.get(group):
            for entry in unapplied:
                shared.apply(entry)
            shared.leap_to(index_after_recovery(shared.index, incarnation))
        hosted.run(hosted.replica.force_sole, incarnation, epoch, shared.index if shared else 0)
        await self._metadata.changed.until(lambda: self._directory.leads(group), self._timeout_s)
        if group == wire.CATALOG:
            await self._metadata.membership_state.change(UpdateNode(self._id, {"type": "disc"}))

    async def _record_repair(self, hosted: HostedReplica) -> tuple[int, int]:
        """Returns the new incarnation, and the epoch of the record that names it, if one does.

        Only a queue's record can stop a lost replica that needs no peer. The survivor of two nodes
        cannot change the record, and goes on without it if every lost replica needs a peer.
        """
        replica = hosted.replica
        queue = self._catalog.queues.get(hosted.group)
        # The clock ranks this above an earlier repair that neither the replica nor a record knows.
        incarnation = max(replica.incarnation + 1, self._wall_ms() // 1000)
        if not queue or not (self._directory.lead(wire.MEMBERSHIP) or _may_lead_alone(queue)):
            return incarnation, 0
        record = self._membership.record_of(queue)
        own = RecordedReplica(self._id, replica.log.replica_id, True)
        alone = record.promoting(own, replica.log.term, lambda _: False)
        alone = alone._replace(incarnation=max(incarnation, record.incarnation + 1))
        if not await self._metadata.swap_record(queue.id, alone):
            raise Unavailable("the queue changed meanwhile: try again")
        return alone.incarnation, alone.epoch
