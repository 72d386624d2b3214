"""Keeps a mirrored queue's record: the master adds and drops mirrors, and a mirror takes over.

The rule that makes this safe is in replication/mirrors.py.
"""

import asyncio
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from broker.catalog.definitions import QueueDefinition
from broker.control.placement import Placement
from broker.control.reaper import Reaper
from broker.hosting.hosted import HostedReplica
from broker.metadata.membership import heirs_of
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.replication.leader import Leader
from broker.replication.mirrors import MirrorRecord, RecordedReplica
from broker.replication.progress import State
from broker.replication.roster import Member, Rule

if TYPE_CHECKING:
    from broker.control.reconciler import Reconciler

logger = logging.getLogger("broker.control")

# How long a mirror defers to each reachable replica with a better claim, in case that is lost.
DEFERENCE_S = 3.0
# A mirror that owes an answer for longer than this is not worth waiting for again yet.
PROMPT_S = 0.5
CATCH_UP_POLL_S = 0.01


class MirrorKeeper:
    """The part of a `Reconciler` that works under the mirror rule."""

    def __init__(
        self,
        hosted: HostedReplica,
        reconciler: "Reconciler",
        *,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        placement: Placement,
        reaper: Reaper,
    ) -> None:
        self._hosted = hosted
        self._reconciler = reconciler
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._placement = placement
        self._reaper = reaper
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        self.sync_order: bool | None = None  # An operator's, which overrides `ha-sync-mode`.
        self._masterless: tuple[int, float] | None = None  # The epoch, and since when.

    async def _swap(self, record: MirrorRecord, patient: bool = True) -> bool:
        record = record._replace(incarnation=self._hosted.replica.incarnation)
        return await self._metadata.swap_record(self._hosted.group, record, patient)

    async def step(self, queue: QueueDefinition) -> bool:
        replica = self._hosted.replica
        record = self._membership.record_of(queue)
        leader = replica.leader
        if leader is None:
            if replica.leader_node is None and replica.log.durable_term == replica.log.term:
                await self._consider_taking_over(queue, record)
            else:
                self._masterless = None
            return False
        if record.master.node != self._id or record.epoch > leader.term:
            replica.step_down()
            return False
        return await self._keep(queue, record, leader)

    async def claim(self, queue: QueueDefinition, leader: Leader) -> bool:
        """Under the majority rule: whether the record names this leader alone. If not, ask for it.

        Nobody keeps a quorum queue's record, so it may name replicas that fell behind long ago.
        Dropped mirrors go from it too, or their nodes would count as needed whenever it is down.
        """
        record = self._membership.record_of(queue)
        own = RecordedReplica(self._id, leader.replica.log.replica_id, True)
        # Only a record of this term rules out an earlier leader's claim that is still on its way.
        # And after a conversion, nothing else shows that an elected leader has been replaced.
        is_plain = not queue.conversion and self._placement.mirroring(queue) is None
        is_final = record.epoch >= leader.term or is_plain
        if record.master == own and not (record.mirrors or record.lapsed) and is_final:
            return True
        if record.epoch > leader.term:
            leader.replica.step_down()
        else:
            await self._swap(MirrorRecord(record.version + 1, leader.term, own, ()))
        return False

    # As master.

    async def _keep(self, queue: QueueDefinition, record: MirrorRecord, leader: Leader) -> bool:
        replica = leader.replica
        roster = replica.roster
        responsive = {
            n: f.replica_id for n, f in leader.progress.items() if not leader.is_stalled(n)
        }
        wanted = self._placement.mirror_nodes(queue, record, responsive)
        if queue.type == "quorum" and not roster.copies_min:
            held = [mirror.node for mirror in record.mirrors if mirror.node in responsive]
            majority = self._placement.full_size(queue) // 2 + 1
            if self._reconciler.hold_copies(leader, min(1 + len(held), majority)):
                return False
            if held and not leader.roster_is_committed:
                wanted = [self._id, *held]  # They stay until the roster can ask for their copies.
        self._set_syncing(queue, record, leader)
        mirrors = self._mirrors_to_record(record, leader, wanted, bool(queue.conversion))
        if mirrors != record.mirrors or leader.awaited != record.awaited:
            return await self._record_mirrors(record.with_mirrors(leader.term, mirrors), leader)
        heirs = [mirror.node for mirror in record.heirs(False) if mirror.node in wanted]
        if heirs and (replica.upkeep.disk_stalled or self._id not in wanted):
            # If this fails the record has changed, and the next step must read it again.
            return not await self.hand_over(queue, leader, heirs[0])
        if not leader.roster_is_committed:
            return False
        if self._placement.mirroring(queue) is None:
            # The record lists no mirror by now, so none can take over. They follow as learners.
            members = roster.members.items()
            sole_voter = {n: Member(m.replica_id, votes=n == self._id) for n, m in members}
            leader.change_roster(replace(roster, rule=Rule.MAJORITY, members=sole_voter))
            return False
        complete = {self._id, *(mirror.node for mirror in record.heirs(False))}
        is_short = len(complete) < self._placement.replicas_asked(queue)
        for node, follower in leader.progress.items():
            # One that is away with the backlog is worth more than a replacement that lacks it.
            away = node not in responsive and record.has_lapsed(node, follower.replica_id)
            needed = (away and is_short) or len(leader.progress) < roster.copies_min
            lost = follower.state is State.ABSENT or node in self._membership.removed
            if node not in record.awaited and (lost or not (node in wanted or needed)):
                leader.change_roster(roster.without(node))
                return False
        if complete == set(wanted) and self._reconciler.finish_conversion(queue, leader):
            return False
        listed = {self._id, *record.awaited}
        joining = [node for node in wanted if node not in listed and self._links.reachable(node)]
        await self._reconciler.invite(leader, joining)
        # A stand-in goes when the node that it stands in for is gone, which wakes nobody.
        return bool(joining) or not record.awaited.keys() <= set(wanted)

    def _set_syncing(self, queue: QueueDefinition, record: MirrorRecord, leader: Leader) -> None:
        mirroring = self._catalog.mirroring(queue.id)
        if all(follower.missing == 0 for follower in leader.progress.values() if follower.online):
            self.sync_order = None
        automatic = mirroring is not None and mirroring.automatic_sync
        syncing = automatic if self.sync_order is None else self.sync_order
        syncing |= bool(queue.conversion)
        # A node cannot leave before its replica has been replaced.
        syncing |= not {self._id, *record.awaited} <= set(self._membership.staying())
        leader.syncing = syncing
        for node, follower in leader.progress.items():
            returning = self.sync_order is None and record.has_lapsed(node, follower.replica_id)
            if follower.syncing != (syncing or returning):
                follower.syncing = syncing or returning
                follower.share_commit(force=True)

    def _mirrors_to_record(
        self, record: MirrorRecord, leader: Leader, wanted: list[str], converting: bool
    ) -> tuple[RecordedReplica, ...]:
        mirrors = []
        complete = [self._id, *(mirror.node for mirror in record.heirs(False))]
        # A complete replica that is no longer wanted stays while new ones fetch the backlog.
        replacing = leader.syncing and any(
            node not in complete and not self._links.is_gone(node) for node in wanted
        )
        for mirror in record.mirrors:
            follower = leader.progress.get(mirror.node)
            if not follower or follower.replica_id != mirror.replica_id:
                continue
            stays = mirror.node in wanted or (replacing and mirror.synchronised)
            if stays and not leader.is_stalled(mirror.node):
                whole = mirror.synchronised if follower.missing is None else follower.missing == 0
                mirrors.append(mirror._replace(synchronised=whole))
        if not leader.roster_is_committed:
            return tuple(mirrors)
        for node, follower in leader.progress.items():
            stands_in = replacing and converting and follower.missing == 0  # It was a voter.
            if node in record.awaited or not (node in wanted or stands_in):
                continue
            if follower.is_current and follower.silent_s() < PROMPT_S:
                # Waiting for it holds the commit index still, until it has caught up.
                leader.awaited.setdefault(node, follower.replica_id)
                if follower.match_index >= leader.replica.commit_index:
                    mirrors.append(
                        RecordedReplica(node, follower.replica_id, follower.missing == 0)
                    )
        return tuple(mirrors)

    async def _record_mirrors(self, record: MirrorRecord, leader: Leader) -> bool:
        catching_up = [
            follower
            for node, follower in leader.progress.items()
            if node in leader.awaited
            and follower.match_index < leader.replica.commit_index
            and node not in record.awaited
            and follower.is_current
            and follower.silent_s() < PROMPT_S
        ]
        if catching_up:
            await asyncio.sleep(CATCH_UP_POLL_S)
            self._reconciler.wake()
        elif await self._swap(record) and leader.leads:
            # Only a change of our own, once committed, lets us stop waiting for anyone.
            leader.awaited = record.awaited
            names = [self._membership.name_of(mirror.node) for mirror in record.mirrors]
            logger.info("%s: the mirrors are now %s", self._hosted.label, names)
            self._hosted.run(leader.advance_commit)
            self._reconciler.wake()
        return True

    async def hand_over(self, queue: QueueDefinition, leader: Leader, node: str | None) -> bool:
        record = self._membership.record_of(queue)
        if record.master.node != self._id or not leader.leads:
            return False
        for heir in record.heirs(unsynchronised_too=False):
            if node in (None, heir.node) and not leader.is_stalled(heir.node):
                if not await self._swap(record.promoting(heir, leader.term, lambda _: True)):
                    return await self.hand_over(queue, leader, node)
                leader.replica.step_down()
                return True
        return False

    async def note_shutdown(self, queue: QueueDefinition) -> None:
        """Leave word, for `ha-promote-on-shutdown`, that the master did not fail."""
        record = self._membership.record_of(queue)
        if record.master.node == self._id and record.mirrors:
            await self._swap(record._replace(version=record.version + 1, shut_down=True))

    # Without a master.

    async def _consider_taking_over(self, queue: QueueDefinition, record: MirrorRecord) -> None:
        now = self._hosted.now()
        if not self._directory.lead(wire.MEMBERSHIP):
            # Nobody could take over meanwhile, so this time counts against no better claim.
            self._masterless = None
            await self._metadata.changed.until(lambda: self._directory.lead(wire.MEMBERSHIP))
            self._reconciler.wake()
            return
        if self._masterless is None or self._masterless[0] != record.epoch:
            self._masterless = record.epoch, now
        heirs = heirs_of(record, self._catalog.mirroring(queue.id))
        # Whatever the policy would risk, a conversion must not cost the backlog.
        line = [record.master, *(h for h in heirs if h.synchronised or not queue.conversion)]
        whole = [each.node for each in (record.master, *record.heirs(False))]
        ahead = 0
        for heir in line:
            if heir[:2] == (self._id, self._hosted.replica.log.replica_id):
                if heir.node not in whole and not await self._may_give_up_backlog(queue, whole):
                    self._masterless = None  # Older mirrors could not act either.
                elif now - self._masterless[1] >= ahead * DEFERENCE_S:
                    await self.take_over(record, heir)
                return
            # After its own start, a node gives links a moment to come up.
            ahead += self._links.reachable(heir.node) or self._links.is_awaited(heir.node)

    async def _may_give_up_backlog(self, queue: QueueDefinition, whole: list[str]) -> bool:
        """Silence is not reason enough for that, nor is a policy that may have changed since."""
        catalog = self._catalog
        mirroring = catalog.mirroring(queue.id)
        if not await self._reaper.have_lost(whole, queue.id) or self._metadata.lease.doubt():
            return False
        return catalog.queues.get(queue.id) == queue and catalog.mirroring(queue.id) == mirroring

    async def take_over(self, record: MirrorRecord, own: RecordedReplica) -> None:
        replica = self._hosted.replica
        promoted = record.promoting(
            own,
            replica.log.term,
            lambda other: other != record.master and self._links.reachable(other.node),
        )
        # Tried once: after an outage, a replica with a better claim may be back in reach.
        if await self._swap(promoted, patient=False):
            self._masterless = None
            self._hosted.run(replica.lead_epoch, promoted.epoch, promoted.awaited)
