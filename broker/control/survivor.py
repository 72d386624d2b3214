"""A node's part in a forced recovery: it says what it has of a group, and may go on alone."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from broker.hosting.dormant import DormantReplicas
from broker.hosting.hosted import HostedReplica
from broker.hosting.replicas import Replicas
from broker.metadata.membership import UpdateNode
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.queues.replicated.inventory import Inventory, Terms, take_inventory
from broker.queues.replicated.restoring import restore_state
from broker.replication.mirrors import RecordedReplica
from broker.replication.roster import FOUNDER, Roster
from broker.storage.errors import NewerFormat

logger = logging.getLogger("broker.control")

INDEXES_PER_SECOND = 1 << 20  # Far more than a group can use.
INDEXES_SKIPPED = 1 << 40  # More than the lost nodes could use in decades.
INDEX_BY_CLOCK_MAX = 1 << 52  # The journal and JSON hold no more than twice this.

STANDING = Call[[int], Sequence[Any] | None]("standing")
SALVAGE = Call[[int, bool], None]("salvage")
INVENTORY = Call[[int, int, Terms], Sequence[Any]]("inventory")
FORCE = Call[[int, int], str]("force")
REOPEN = Call[[int, bool], None]("reopen")


class Standing(NamedTuple):
    """What one node has of a group. The greatest has, as a rule, the most to save."""

    known_index: int  # Of the node's copy, if the group is the catalog or the membership.
    is_running: bool
    is_whole: bool = False
    log_end: tuple[int, ...] = ()  # Its incarnation, term and index.
    votes: bool = False
    members: tuple[str, ...] = ()  # The nodes in its roster, if that is of its incarnation.
    failure: str = ""  # Set if an I/O error, which may pass, keeps the replica closed.


def _terms_of(hosted: HostedReplica) -> Terms:
    """A term starts with entries that hold no command, so only the log knows where."""
    log, terms = hosted.replica.log, []
    index = log.last_index
    while index >= log.first_index:
        start = max(log.term_start(index), log.first_index)
        terms.append((log.term_at(index) or 0, start))
        index = start - 1
    return terms


def index_after_recovery(index: int, incarnation: int) -> int:
    """Where a forced catalog or membership goes on: above every index that another node may have.
    So no queue id is used twice, and every node takes this state in place of its own.

    An incarnation is a time in seconds, so this is also above an earlier recovery that the survivor
    never heard of. If the clock is plainly wrong, only the survivor's index is there to go by.
    """
    by_clock = INDEXES_SKIPPED + incarnation * INDEXES_PER_SECOND
    return by_clock if index < by_clock < INDEX_BY_CLOCK_MAX else index + INDEXES_SKIPPED


class Survivor:
    """Answers the node that carries out an operator's order; see `recovery.py`."""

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
        self._forcing: set[int] = set()
        calls.serve(STANDING, self._standing)
        calls.serve(SALVAGE, self._salvage)
        calls.serve(INVENTORY, self._inventory)
        calls.serve(FORCE, self._force)
        calls.serve(REOPEN, self._reopen)

    async def _standing(self, group: int) -> Standing | None:
        if group > 0:
            await self._wake(group)
        await self._reopen(group, damaged_too=False)
        self._refuse_if_forcing(group)
        hosted = self._replicas.hosted.get(group)
        shared = self._metadata.shared.get(group)
        known_index = shared.index if shared else 0
        if hosted:
            log = hosted.replica.log
            # One that has only been invited lacks no body, since it knows of none.
            is_whole = log.last_index > 0 and not hosted.replica.backfill.missing
            votes = hosted.replica.roster.has_voter(self._id, log.replica_id)
            log_end = self._incarnation(hosted), log.last_term, log.last_index
            is_roster_current = hosted.replica.roster.incarnation == log_end[0]
            members = tuple(hosted.members) if is_roster_current else ()
            return Standing(known_index, True, is_whole, log_end, votes, members)
        path, error = self._replicas.paths.get(group), self._replicas.fenced.get(group)
        if path and self._replicas.waits_out_shortage(group):
            raise Unavailable(f"it waits out a shortage ({error})")
        return (
            Standing(known_index, False, failure=self._failure(group)) if shared or path else None
        )

    def _incarnation(self, hosted: HostedReplica) -> int:
        """Salvage may have cost it the roster that says which. If the queue's record has it under
        the id that it had before, the record tells."""
        replica, log = hosted.replica, hosted.replica.log
        if not (log.last_index or replica.machine.live):  # Salvage may leave messages and no log.
            return 0
        if queue := self._catalog.queues.get(hosted.group):
            record = self._membership.record_of(queue)
            named = {each.node: each.replica_id for each in (record.master, *record.mirrors)}
            if named.get(self._id, log.replica_id) != log.replica_id:
                return max(replica.incarnation, record.incarnation)
        return replica.incarnation

    def _failure(self, group: int) -> str:
        """Empty unless an I/O error, which may pass, hides what this node knows."""
        path, error = self._replicas.paths.get(group), self._replicas.fenced.get(group)
        # A cluster group's replica that has run since the start has left its state in memory.
        shared = self._metadata.shared.get(group)
        is_in_memory = shared and shared.replica and shared.trusted
        if path and isinstance(error, OSError) and not is_in_memory:
            return f"it cannot open {path} ({error})"
        return ""

    async def _inventory(self, queue_id: int, incarnation: int, newest: Terms) -> Inventory:
        if (hosted := self._replicas.hosted.get(queue_id)) is None:
            raise Unavailable(f"{self._metadata.label(queue_id)} changed meanwhile: try again")
        replica, repaired_ms = hosted.replica, incarnation * 1000
        encode_state, _ = replica.machine.freeze()
        index, missing = replica.applied_index, replica.backfill.missing.copy()
        unapplied = await hosted.unapplied_commands()
        own = _terms_of(hosted)

        def job() -> Inventory:
            state = encode_state()
            return take_inventory(state, index, unapplied, missing, repaired_ms, own, newest)

        return await hosted.ask(partial(hosted.offload, job))

    async def _wake(self, queue_id: int) -> None:
        """Raises Unavailable if this node has a replica that it has yet to open."""
        replicas = self._replicas

        def has_been_seen() -> bool:
            return queue_id <= replicas.seen_through or queue_id not in replicas.paths

        await self._metadata.changed.until(has_been_seen, self._timeout_s / 2)
        if not has_been_seen():
            raise Unavailable("it is still opening its queues")
        await self._dormant.wake_here(queue_id)

    async def _reopen(self, group: int, damaged_too: bool) -> None:
        """Try a fenced replica again: its fault may have been a full or failing disk."""
        async with self._replicas.lock(group):
            error = self._replicas.fenced.get(group)
            worth_trying = error is not None and (damaged_too or isinstance(error, OSError))
            if worth_trying and group in self._replicas.paths:
                await self._replicas.open(group)

    async def _salvage(self, queue_id: int, unreadable_too: bool) -> None:
        """Get a fenced replica running, with no vote. What cannot be read now is lost for good."""
        replicas = self._replicas
        async with replicas.lock(queue_id):
            if not self._links.in_service or self._links.may_be_stale():
                raise Unavailable("that node is not ready")
            if queue_id not in self._catalog.queues:
                raise Unavailable("the queue was deleted meanwhile")
            if not unreadable_too and (failure := self._failure(queue_id)):
                raise Unavailable(failure)
            damage = replicas.fenced.get(queue_id)
            if not damage or queue_id not in replicas.paths or self._directory.lead(queue_id):
                return
            settings = self._catalog.settings(queue_id)
            await replicas.open(queue_id, partial(restore_state, settings, self._wall_ms()))
            if error := replicas.fenced.get(queue_id):
                if not isinstance(damage, OSError):  # Or it would be reopened as if it were whole.
                    replicas.fenced[queue_id] = damage
                raise Unavailable(f"it cannot be salvaged ({error})")

    async def _force(self, group: int, last_repair: int) -> str:
        """Returns the node that the group goes on from: this one, unless another has come to lead.

        `last_repair` is the incarnation in a queue's record as the replicas were compared.
        """
        self._refuse_if_forcing(group)
        self._forcing.add(group)
        try:
            return await self._go_on_alone(group, last_repair)
        finally:
            self._forcing.discard(group)

    def _refuse_if_forcing(self, group: int) -> None:
        if group in self._forcing:
            raise Unavailable("another repair is under way there")

    async def _go_on_alone(self, group: int, last_repair: int) -> str:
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
        if lead := self._directory.lead(group):
            return lead.node
        is_new = group not in replicas.paths
        hosted = await self._heir(group)
        # A slow disk may have taken any time, and what was confirmed meanwhile must stand.
        lead = self._directory.lead(group)
        if lead or self._metadata.last_repair(group) > last_repair:
            if is_new and hosted.replica.log.last_index == 0:
                replicas.discard(group)
            if lead:
                return lead.node
            raise Unavailable("another repair came first: try again if the queue stays down")
        logger.warning(
            "forcing %s to go on from this node's replica alone", self._metadata.label(group)
        )
        incarnation, epoch = await self._record_repair(hosted)
        if shared := self._metadata.shared.get(group):
            for entry in unapplied:
                shared.apply(entry)
            shared.leap_to(index_after_recovery(shared.index, incarnation))
        hosted.run(hosted.replica.force_sole, incarnation, epoch, shared.index if shared else 0)
        await self._metadata.changed.until(lambda: self._directory.leads(group), self._timeout_s)
        if group == wire.CATALOG:
            await self._metadata.membership_state.change(UpdateNode(self._id, {"type": "disc"}))
        return self._id

    async def _heir(self, group: int) -> HostedReplica:
        """The replica that runs here, or else an empty one. That never replaces a queue's."""
        replicas = self._replicas
        async with replicas.lock(group):
            if hosted := replicas.hosted.get(group):
                return hosted
            if failure := self._failure(group):
                raise Unavailable(f"that node has failed meanwhile: {failure}")
            if group > 0 and group in replicas.paths:
                raise PreconditionFailed(f"its replica cannot run: {replicas.fenced.get(group)}")
            await replicas.erase(group, keep_damaged=True)
            replica_id = self._random.getrandbits(62) + FOUNDER + 1
            return replicas.host(group, await replicas.create(group, replica_id, Roster()))

    async def _record_repair(self, hosted: HostedReplica) -> tuple[int, int]:
        """Returns the new incarnation and, for a queue, the epoch of the record that names it.
        Only that record can stop a lost replica that needs no peer."""
        replica = hosted.replica
        queue = self._catalog.queues.get(hosted.group)
        # The clock ranks this above an earlier repair that neither the replica nor a record knows.
        known = max(replica.incarnation, self._metadata.last_repair(hosted.group))
        incarnation = max(known + 1, self._wall_ms() // 1000)
        if queue is None:
            return incarnation, 0
        record = self._membership.record_of(queue)
        own = RecordedReplica(self._id, replica.log.replica_id, True)
        alone = record.promoting(own, replica.log.term, lambda _: False)
        alone = alone._replace(lapsed=(), incarnation=max(incarnation, record.incarnation + 1))
        if not await self._metadata.swap_record(queue.id, alone):
            raise Unavailable("the queue changed meanwhile: try again")
        return alone.incarnation, alone.epoch
