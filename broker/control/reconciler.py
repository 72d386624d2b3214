"""Brings one group's roster into line with what is wanted, a safe step at a time.

Nothing here remembers a plan. Each step looks at the wanted nodes and the roster as they are, so
any leader finishes what another began. A reconciler sleeps when there is nothing that it can do.

A queue's commit rule changes only while its leader is both the sole voter and the only replica in
the mirror record. Then no other replica can lead by either rule, whichever roster it has seen.
Between mirrored and quorum, the roster's `copies_min` keeps confirms on several disks meanwhile.
"""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from random import Random
from typing import cast

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.control.mirroring import MirrorKeeper
from broker.control.placement import Placement
from broker.control.reaper import Reaper
from broker.hosting.hosted import HostedReplica
from broker.hosting.replicas import INVITE, LACKS
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.calls import ROLL_CALL_S, Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import BrokerError, Unavailable
from broker.protocol.message import PRODUCER_IDLE_S
from broker.queues.replicated.state import QueueState
from broker.replication.leader import Leader
from broker.replication.mirrors import MirrorRecord
from broker.replication.progress import State
from broker.replication.reign import incarnation_of
from broker.replication.roster import Member, Roster, Rule
from broker.tasks import Tasks, Turnstile

logger = logging.getLogger("broker.control")

POLL_S = 0.25
REPROBE_S = 1.0
STEPS_PER_TURN = 200  # Of all the reconcilers of queues together.


class Reconciler:
    """Looks after one replica's group for as long as that replica runs."""

    def __init__(
        self,
        hosted: HostedReplica,
        *,
        links: Links,
        calls: Calls,
        directory: Directory,
        metadata: Metadata,
        placement: Placement,
        reaper: Reaper,
        tasks: Tasks,
        turnstile: Turnstile,
        random: Random,
        wall_ms: Callable[[], int],
    ) -> None:
        self._hosted = hosted
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._placement = placement
        self._tasks = tasks
        self._turnstile = turnstile
        self._random = random
        self._wall_ms = wall_ms
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        self.mirrors = MirrorKeeper(
            hosted,
            self,
            links=links,
            directory=directory,
            metadata=metadata,
            placement=placement,
            reaper=reaper,
        )
        self._task: asyncio.Task[None] | None = None
        self._woken = self._finishing = False

    def wake(self) -> None:
        self._woken = True
        if self._task is None and not self._hosted.closed:
            self._task = self._tasks.keep(self._work)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _work(self) -> None:
        self._woken = True  # After a failure, the step that it cut short is still owed.
        while self._woken:
            if self._hosted.group > 0:
                await self._turnstile.wait()
            self._woken = False
            try:
                look_again = await self._step()
            except BrokerError as error:
                logger.debug("%s: %s", self._hosted.label, error)
                look_again = True
                self._woken = False
            if look_again and not self._woken:
                await asyncio.sleep(POLL_S)
                self._woken = True
        if self._task is asyncio.current_task():
            self._task = None

    async def _step(self) -> bool:
        """Returns whether to look again shortly, for a change that will not announce itself."""
        group = self._hosted.group
        replica = self._hosted.replica
        queue = self._catalog.queues.get(group)
        if not self._metadata.membership_state.trusted or (group > 0 and queue is None):
            return False
        if self._follow_repair(queue):
            return False
        if group == wire.CATALOG and self._id in replica.roster.voters:
            self._hosted.has_been_unwanted |= self._id not in self._membership.staying("disc")
        leader = replica.leader
        unanswered = leader is not None and (self._probe_again(leader) | self._excuse(leader))
        if queue and replica.roster.rule is Rule.MIRROR:
            return await self.mirrors.step(queue) or unanswered
        if leader is None:
            return False
        if replica.upkeep.disk_stalled and await self.hand_over():
            return False
        if not leader.roster_is_committed:
            return unanswered
        if queue is None:
            wanted = self._membership.staying("disc" if group == wire.CATALOG else None)
            voters = self._membership.voters_among(wanted)
            return await self._adjust_voters(leader, wanted, voters) or unanswered
        if self._record_doubt(queue, leader):
            return False
        if self._is_dropping_transient():
            return True
        if queue.type == "quorum":
            # An unused queue does not serve on a leaving node, so it cannot wait for a replacement.
            if cast(QueueState, replica.machine).is_unused and await self._make_way(leader):
                return False
            wanted = self._placement.quorum_nodes(queue)
            if wanted and tuple(wanted) != queue.nodes:
                await self._metadata.catalog_state.change(commands.UpdateQueue(group, nodes=wanted))
                return True
            full_size = self._placement.full_size(queue)
            is_full = set(wanted) == set(replica.roster.voters) and len(wanted) == full_size
            if is_full and self.finish_conversion(queue, leader):
                return unanswered
        else:
            return await self._lead_alone(queue, leader) or unanswered
        return await self._adjust_voters(leader, wanted, wanted) or unanswered

    def _record_doubt(self, queue: QueueDefinition, leader: Leader) -> bool:
        """Before a restarted classic queue is converted, mirrored or moved, since only this replica
        knows of the restart. Returns whether it changed the roster."""
        roster = leader.replica.roster
        left_s = self._hosted.reopened_at + PRODUCER_IDLE_S - self._hosted.now()
        if left_s <= 0 or not roster.is_sole:
            return False
        is_mirrored = queue.type != "quorum" and self._placement.mirroring(queue) is not None
        until_ms = self._wall_ms() + int(1000 * left_s)
        # The two clocks drift, which alone is no reason for another entry.
        if not (queue.conversion or is_mirrored) or until_ms < roster.doubts_until_ms + 1000:
            return False
        leader.change_roster(replace(roster, doubts_until_ms=until_ms))
        return True

    def _is_dropping_transient(self) -> bool:
        """A restarted classic queue stays as it is until its transient messages are gone. Some may
        have been consumed, and another replica, or this one once converted, would keep them."""
        replica = self._hosted.replica
        return replica.may_lack_entries and bool(cast(QueueState, replica.machine).transient)

    def _follow_repair(self, queue: QueueDefinition | None) -> bool:
        """If the group was repaired and this replica has missed it, act on that and return True.

        A replica that was given up may need no peer to lead, so it must find this out for itself.
        """
        replica = self._hosted.replica
        lead = self._directory.lead(self._hosted.group)
        record = self._membership.record_of(queue) if queue else None
        announced = incarnation_of(lead.reign) if lead else 0
        latest = max(announced, self._metadata.last_repair(queue.id) if queue else 0)
        if latest <= replica.incarnation and not (record and self._lost_to_format_1(record)):
            return False
        own = self._id, replica.log.replica_id
        if record and record.master[:2] == own and record.incarnation == latest > announced:
            # The repair chose this very replica, and was cut short.
            self._hosted.run(replica.force_sole, record.incarnation, record.epoch)
        elif announced > replica.incarnation or not latest:
            logger.warning("%s was repaired without this replica, which goes", self._hosted.label)
            self._hosted.on_retired()
        elif not replica.is_given_up:
            # Its successor is out of reach. Should that be for good, a second repair needs this.
            logger.warning("%s was repaired without this replica, which waits", self._hosted.label)
            self._hosted.run(replica.give_up)
        return True

    def _lost_to_format_1(self, record: MirrorRecord) -> bool:
        """A repair that was stored in format 1 has no incarnation. It shows only as a record that
        has passed over a sole voter."""
        replica = self._hosted.replica
        is_sole_voter = replica.roster.voters == [self._id] and replica.roster.rule is Rule.MAJORITY
        is_passed_over = record.master.node != self._id and record.epoch > replica.log.last_term
        is_salvaged = not replica.roster.has(self._id, replica.log.replica_id)  # It has a new id.
        return is_sole_voter and is_passed_over and not (replica.incarnation or is_salvaged)

    async def _make_way(self, leader: Leader) -> bool:
        """If this node is leaving, hand over to one that stays. Returns whether it did."""
        staying = self._membership.staying()
        if self._id in staying:
            return False
        heirs = [node for node in leader.successors() if node in staying]
        return bool(heirs) and await self.hand_over(heirs[0])

    async def _lead_alone(self, queue: QueueDefinition, leader: Leader) -> bool:
        """Become a classic queue's only replica, or a mirrored queue's master."""
        roster = leader.replica.roster
        mirrored = self._placement.mirroring(queue) is not None
        if await self._make_way(leader):
            return False
        if mirrored and not roster.copies_min:
            wanted = self._placement.mirror_nodes(queue, self._membership.record_of(queue), {})
            if self.hold_copies(leader, min(roster.majority, len(wanted))):
                return False
        if not await self.mirrors.claim(queue, leader):
            return True
        # The others stay as learners, so that a mirrored queue starts with complete replicas.
        for node, follower in list(leader.progress.items()):
            demoted = roster.with_member(node, Member(follower.replica_id, votes=False))
            if node in roster.voters and await self._try_roster(leader, demoted):
                return False
        if len(roster.voters) > 1:
            return True
        if mirrored:
            leader.change_roster(replace(roster, rule=Rule.MIRROR))
        elif leader.progress:
            leader.change_roster(
                replace(roster, members={self._id: roster.members[self._id]}, copies_min=0)
            )
        else:
            self.finish_conversion(queue, leader)
        return False

    def hold_copies(self, leader: Leader, count: int) -> bool:
        """Before a conversion weakens the rule. Returns whether it changed the roster."""
        if count < 2 or not leader.roster_is_committed:
            return False
        leader.change_roster(replace(leader.replica.roster, copies_min=count))
        return True

    def _excuse(self, leader: Leader) -> bool:
        """A mirrored queue goes on without lost mirrors if most nodes remain, so a conversion does
        too. Returns whether a member is out of reach, and so may come to be gone."""
        if not leader.replica.roster.copies_min:
            return False
        excused = {
            node
            for node, follower in leader.progress.items()
            if follower.state is State.ABSENT or self._links.is_gone(node)
            if self._directory.lead(wire.MEMBERSHIP)
        }
        if excused != leader.excused:
            leader.excused = excused
            self._hosted.run(leader.advance_commit)
        return not all(follower.online for follower in leader.progress.values())

    def finish_conversion(self, queue: QueueDefinition, leader: Leader) -> bool:
        """For a leader whose committed roster is what the queue's type calls for. Returns whether
        it changed the roster."""
        if leader.replica.roster.copies_min:
            leader.change_roster(replace(leader.replica.roster, copies_min=0))
            return True
        if queue.conversion and not self._finishing:
            self._finishing = True
            # Apart from the steps, since its commit may wait for one that drops a mirror.
            self._tasks.spawn(self._finish_conversion(queue))
        return False

    async def _finish_conversion(self, queue: QueueDefinition) -> None:
        try:
            await self._hosted.barrier()  # A classic queue may have only written its last entries.
            finish = commands.FinishConversion(queue.id, queue.conversion)
            await self._metadata.catalog_state.change(finish)
            logger.info("%s is now a %s queue", self._metadata.label(queue.id), queue.type)
        except BrokerError:
            await asyncio.sleep(POLL_S)
        finally:
            self._finishing = False
        self.wake()

    def _probe_again(self, leader: Leader) -> bool:
        """A node drops messages for a replica that it is still looking for. Ask it again."""
        probing = [
            follower for follower in leader.progress.values() if follower.state is State.PROBING
        ]
        for follower in probing:
            if follower.silent_s() > REPROBE_S:
                follower.repeat_probe()
        return bool(probing)

    async def _adjust_voters(
        self, leader: Leader, wanted: list[str], voters: Collection[str]
    ) -> bool:
        """Those that are wanted, but not as voters, stay as learners."""
        roster = leader.replica.roster
        followers = leader.progress.copy()
        for node, follower in followers.items():
            lost = follower.state is State.ABSENT or node in self._membership.removed
            needless = node not in wanted and node not in roster.voters
            if (lost or needless) and await self._try_roster(leader, roster.without(node)):
                return False
        for node, follower in followers.items():
            is_due = node in voters and node not in roster.voters
            if is_due and follower.is_current and follower.missing == 0:
                voter = Member(follower.replica_id, votes=True)
                if await self._try_roster(leader, roster.with_member(node, voter)):
                    return False
        absent = [n for n in wanted if n not in (roster.voters if n in voters else roster.members)]
        if joining := list(filter(self._links.reachable, absent)):
            await self.invite(leader, joining)
            return True
        # Only now, with every replacement in place, do the unwanted go.
        for node in followers:
            goes = node not in wanted and not self._may_count_on_its_veto(node, roster)
            if goes and await self._try_roster(leader, roster.without(node)):
                return False
        surplus = [node for node in roster.voters if node in wanted and node not in voters]
        for node in surplus if set(voters) <= set(roster.voters) else ():
            learner = Member(roster.members[node].replica_id, votes=False)
            if node in followers and await self._try_roster(
                leader, roster.with_member(node, learner)
            ):
                return False
        if self._id not in voters and (heirs := [n for n in leader.successors() if n in voters]):
            await self.hand_over(heirs[0])
        # Whatever held a removal back, such as bodies that the leader lacks, may pass in silence.
        any_lost = any(follower.state is State.ABSENT for follower in leader.progress.values())
        return any_lost or bool(surplus) or any(node not in wanted for node in roster.members)

    def _may_count_on_its_veto(self, node: str, roster: Roster) -> bool:
        """One of the catalog's two voters holds the lease alone until it knows that it is to go."""
        if self._hosted.group != wire.CATALOG or len(roster.voters) != 2:
            return False
        report = self._metadata.reports.of(node)
        return report is None or report.membership_index < self._metadata.membership_state.index

    async def _try_roster(self, leader: Leader, roster: Roster) -> bool:
        """A roster applies at once, so take it only if its majority is up and has every body."""
        before = leader.replica.roster
        if roster.voters != before.voters:
            if not _could_carry(leader, roster, leader.progress):
                return False
            if self._hosted.group == wire.MEMBERSHIP:
                await self._metadata.witness.carry(before.voters, roster.voters)
            # A link outlasts its node by a second, and an idle follower shows no other sign.
            asked = [node for node in leader.successors(learners_too=True) if node in roster.voters]
            answers = await self._calls.call_each(
                asked, LACKS(self._hosted.group), timeout_s=ROLL_CALL_S
            )
            present = [node for node, lacks in answers.items() if not lacks]
            unchanged = leader.leads and leader.replica.roster is before
            if not (unchanged and _could_carry(leader, roster, present)):
                leader.share_commit(force=True)  # One that lacks its replica answers so.
                raise Unavailable("a change of voters has to wait for their answers")
        names = ", ".join(self._membership.name_of(node) for node in roster.voters)
        logger.info("%s: the voters are now %s", self._hosted.label, names)
        leader.change_roster(roster)
        return True

    async def invite(self, leader: Leader, nodes: list[str]) -> None:
        """Add one of these nodes that has no replica yet, as a learner."""
        replica = leader.replica
        roster = replica.roster
        if newcomers := [node for node in nodes if node not in roster.members]:
            node = self._random.choice(newcomers)
            replica_id = await self._calls.call(
                node, INVITE(self._hosted.group, replica.reign, replica.commit_index)
            )
            if leader.leads and replica.roster is roster:
                leader.change_roster(roster.with_member(node, Member(replica_id, votes=False)))
                self._woken = True

    async def hand_over(self, node: str | None = None) -> bool:
        """Pass leadership to `node`, or to the least busy member that is ready for it."""
        leader = self._hosted.replica.leader
        queue = self._catalog.queues.get(self._hosted.group)
        if leader is None:
            return False
        if queue and leader.replica.roster.rule is Rule.MIRROR:
            return await self.mirrors.hand_over(queue, leader, node)
        heirs = [heir for heir in leader.successors() if node in (None, heir)]
        if heirs:
            leader.hand_over(self._placement.least_busy(heirs)[0])
        return bool(heirs)


def _could_carry(leader: Leader, roster: Roster, present: Collection[str]) -> bool:
    """Whether the leader and those present make a majority of that roster with every body."""
    whole = [node for node in leader.successors(learners_too=True) if node in present]
    if not leader.replica.backfill.missing:
        whole.append(leader.replica.host.node_id)
    return sum(node in whole for node in roster.voters) >= roster.majority
