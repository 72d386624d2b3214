"""One copy of a replicated log, and the state machine that it feeds.

This is Raft's log (Ongaro and Ousterhout, 2014) with the roles split out: `Follower` takes
entries, `Election` finds a leader, and a `Leader` exists only while this replica leads. What all
roles share is here: the term, the roster, the commit index and applying.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from broker.replication import messages
from broker.replication.backfill import Backfill
from broker.replication.election import BACK_OFF_MAX, Election
from broker.replication.follower import Follower
from broker.replication.host import Host, Machine, Tuning
from broker.replication.leader import Leader
from broker.replication.reign import TERM_MAX, incarnation_of, reign_of, split_reign
from broker.replication.roster import FOUNDER, Member, Roster, Rule
from broker.replication.upkeep import Upkeep
from broker.storage.entry import COMMAND, CONFIG, GAP, Checkpoint, Entry
from broker.storage.log import Log

APPLY_ENTRIES_MAX = 512
APPLY_BYTES_MAX = 4 << 20
# The work of applying grows with the commands, which list ranges, and not with the bodies.
APPLY_COMMAND_BYTES_MAX = 128 << 10
# A message's number holds its term. A repair skips the terms that those it gave up are likely to
# have led, since a client that reconnects may still ack their messages by number.
TERMS_SKIPPED = 100


class Unsound(Exception):
    """This replica cannot go on: it could not apply an entry, its leader contradicts one that it
    knows to be committed, or its group has no term left."""


class Replica:
    """One member of a group. It does no I/O itself: its `Host` and its `Log` do."""

    def __init__(self, host: Host, log: Log, machine: Machine, tuning: Tuning) -> None:
        self.host = host
        self.log = log
        self.machine = machine
        self.tuning = tuning
        checkpoint, later_rosters, held = log.take_recovered()
        if checkpoint.state:
            machine.load(checkpoint.state)
        # (index, roster): the one in force at `applied_index`, then each one after it.
        self.rosters = [(checkpoint.index, Roster.decode(checkpoint.config))]
        self.rosters += [(index, Roster.decode(encoded)) for index, encoded in later_rosters]
        # Only a repair changes it. A replica that joins afterwards is created with it.
        self.incarnation = self.roster.incarnation
        self.is_given_up = False  # By a repair. It keeps its data, but never leads.
        self.commit_index = self.applied_index = checkpoint.index
        self.last_command_index = 0  # No command that it has logged since it started is later.
        self.leader: Leader | None = None
        self.leader_node: str | None = None
        self.is_warm = False  # Whether it has followed a leader, or served as one, since a restart.
        self.follower = Follower(self)
        self.election = Election(self)
        self.backfill = Backfill(self, machine.live - held)
        self.upkeep = Upkeep(self)
        self._apply_waits = False
        log.on_durable = host.guard(self._on_durable)

    @property
    def roster(self) -> Roster:
        return self.rosters[-1][1]

    @property
    def reign(self) -> int:
        return reign_of(self.incarnation, self.log.term)

    @property
    def may_lack_entries(self) -> bool:
        """Only a sole replica commits entries without a sync, and a restart can lose those."""
        return self.roster.is_sole and not self.is_warm

    @property
    def peers(self) -> list[str]:
        return [node for node in self.roster.members if node != self.host.node_id]

    def send(self, node: str, message: messages.Message) -> None:
        self.host.send(node, (message.kind, self.reign, self.log.replica_id, *astuple(message)))

    def receive(self, node: str, array: Sequence[Any]) -> None:
        kind, reign, replica_id, *fields = array
        incarnation, term = split_reign(reign)
        message = messages.BY_KIND[kind](*fields)
        match message:
            case _ if incarnation != self.incarnation:
                self._on_other_incarnation(node, incarnation, replica_id, message)
            case messages.Accepted() | messages.Rejected() | messages.SnapshotMore():
                self._on_reply(node, term, replica_id, message)
            case messages.Append() | messages.Snapshot() if term < self.log.term:
                self._answer_stale_leader(node, term, replica_id)
            case messages.Append():
                self._follow(node, term)
                self.follower.on_append(message)
            case messages.Snapshot():
                self._follow(node, term)
                self.follower.on_snapshot(message)
            case messages.Absent() if self.leader:
                self.leader.on_absent(node)
            case messages.Resign() if node == self.leader_node and term == self.log.term:
                self._lose_leader()
            case messages.Campaign() if node == self.leader_node and term == self.log.term:
                self._lose_leader()
                self.election.campaign()
            case messages.Sleep() if node == self.leader_node and term == self.log.term:
                self._sleep(message)
            case messages.Retire(commit_index, retired_id):
                if retired_id == self.log.replica_id and self.may_discard(reign, commit_index):
                    self.host.on_retired()
            case messages.PreVote(last_index, _) if self.leader:
                self.leader.on_pre_vote(node, replica_id, last_index)
            case messages.PreVote(last_index, last_term):
                if node == self.leader_node:
                    self._lose_leader()
                self.election.on_pre_vote(node, term, last_index, last_term)
            case messages.PreVoted(asked_in_term):
                self._observe(term)
                self.election.on_pre_voted(node, replica_id, asked_in_term)
            case messages.Vote(last_index, last_term):
                self._observe(term)
                self.election.on_vote(node, term, last_index, last_term)
            case messages.Voted():
                self.election.on_voted(node, term, replica_id)
            case messages.Fetch(serial, bytes_max, bounds):
                self.backfill.on_fetch(node, serial, bytes_max, bounds)
            case messages.Fetched(serial, records):
                self.backfill.on_bodies(node, serial, records)

    def _sleep(self, sleep: messages.Sleep) -> None:
        log = self.log
        if (log.last_index, log.last_term) == (sleep.last_index, log.term):
            self.commit(sleep.last_index)
            self.apply_committed()
        is_settled = self.applied_index == log.last_index == sleep.last_index
        if not (is_settled and not self.backfill.missing and self.host.on_sleep(sleep.note)):
            self._lose_leader()

    def _on_other_incarnation(
        self, node: str, incarnation: int, replica_id: int, message: messages.Message
    ) -> None:
        """A repair lies between the sender and this replica, so no term, vote or entry crosses."""
        if incarnation > self.incarnation:
            if isinstance(message, messages.Retire) and message.replica_id == self.log.replica_id:
                self.host.on_retired()
        elif self.leader and self.leader.established:  # By now the repair is on disk.
            if isinstance(message, messages.Absent):
                self.leader.on_absent(node)
            elif not isinstance(message, messages.Retire):
                self.send(node, messages.Retire(self.commit_index, replica_id))

    def _on_reply(self, node: str, term: int, replica_id: int, reply: messages.Message) -> None:
        if term != self.log.term:
            self._observe(term)
        elif self.leader:
            self.leader.on_reply(node, replica_id, reply)

    def _answer_stale_leader(self, node: str, term: int, replica_id: int) -> None:
        """A leader that a later term left out is retired. Any other is told of that term."""
        applied_term = self.log.term_at(self.applied_index) or 0
        # A newcomer's first roster is empty, which says nothing of anyone.
        may_be_member = any(r.has(node, replica_id) or not r.members for _, r in self.rosters)
        if applied_term > term and not may_be_member:
            self.send(node, messages.Retire(self.commit_index, replica_id))
        else:
            self.send(node, messages.Rejected(0, 0))

    def may_discard(self, reign: int, commit_index: int) -> bool:
        """Whether to go, at the word of a leader whose committed roster lacks this replica.

        A stale leader may simply not know that this replica was added. Then both its reign and its
        commit index are behind.
        """
        has_its_messages = self.log.last_index and incarnation_of(reign) == self.incarnation
        if has_its_messages and self.host.is_damaged_elsewhere():
            return False
        last_entry_reign = reign_of(self.incarnation, self.log.last_term)
        knows_roster = reign >= last_entry_reign and commit_index >= self.rosters[-1][0]
        return reign >= self.reign or knows_roster

    def on_peer(self, node: str, up: bool) -> None:
        if self.leader:
            self.leader.on_peer(node, up)
        elif node == self.leader_node:
            self._lose_leader()
        elif up and self.leader_node is None:
            self.election.start_timer()
        self.backfill.on_peer(node)

    # Roles.

    def enter_term(self, term: int, vote: str | None) -> None:
        """A wider term would spill into the reign's incarnation, and pass for a repair."""
        if term > TERM_MAX:
            raise Unsound(f"its group has used up all {TERM_MAX:,} terms")
        self.log.set_vote(term, vote)

    def _observe(self, term: int) -> None:
        """A peer is in that term. An idle leader sends nothing that could be refused, so each
        follower that leaves it says so. Otherwise it would go on passing for the group's leader."""
        if term > self.log.term:
            deposed = None if self.leader else self.leader_node
            self._move_up_to(term)
            if deposed:
                self.send(deposed, messages.Rejected(0, 0))

    def _move_up_to(self, term: int) -> None:
        if term > self.log.term:
            self.step_down()
            self.enter_term(term, None)
            self._lose_leader()

    def _follow(self, node: str, term: int) -> None:
        self._observe(term)
        if self.leader_node != node:
            self.leader_node = node
            self.is_warm = True
            self.election.stop()
            self.follower.reset()
        self.upkeep.touch()

    def _lose_leader(self) -> None:
        self.leader_node = None
        self.follower.reset()
        self.election.start_timer()

    def lead(self, awaited: dict[str, int] | None = None) -> None:
        """Lead the current term, which must be durable. `awaited` is for the mirror rule."""
        self.election.stop()
        self.leader_node = self.host.node_id
        self.leader = Leader(self, awaited or {})
        self.leader.start()
        self.backfill.resume()

    def start_as_founder(self, first_leader: str) -> None:
        if first_leader == self.host.node_id:
            self.lead(dict.fromkeys(self.peers, FOUNDER) if self.roster.rule is Rule.MIRROR else {})
        else:
            self.send(first_leader, messages.PreVote(0, 0))
            self.election.start_timer(back_off=BACK_OFF_MAX)

    def lead_epoch(self, epoch: int, awaited: dict[str, int]) -> None:
        """Become master, once the membership group has granted this replica `epoch`."""
        if epoch <= self.log.term:
            return
        self._observe(epoch)
        self.election.stop()

        def lead_if_current() -> None:
            if self.log.term == epoch and not self.is_given_up:
                self.lead(awaited)

        self.log.when_durable(self.host.guard(lead_if_current))

    def step_down(self) -> None:
        if self.leader is None:
            return
        self.leader = None
        for node in self.peers:
            self.send(node, messages.Resign())
        self._lose_leader()
        self.host.on_deposed()

    def give_up(self) -> None:
        self.is_given_up = True
        self.election.stop()  # A campaign that is under way must not succeed.
        self.step_down()
        self.election.start_timer()

    def force_sole(self, incarnation: int, epoch: int = 0, state_index: int = 0) -> None:
        """Begin that incarnation of the group, with this replica as its only member.

        Its terms will be above `epoch`, which is that of a queue's mirror record. `state_index` is
        for a machine that learned of entries which this log lacks.
        """
        if incarnation <= self.incarnation:
            return
        self._move_up_to(max(self.log.term, epoch) + TERMS_SKIPPED)
        self.incarnation = incarnation
        self.is_given_up = False
        members = {self.host.node_id: Member(self.log.replica_id, True)}
        roster = Roster(Rule.MAJORITY, members, incarnation=incarnation)
        if state_index > self.applied_index:
            encode_state, _ = self.machine.freeze()
            index = max(state_index, self.log.last_index) + 1
            self.install(Checkpoint(index, self.log.term, roster.encode(), encode_state()))
        else:
            index = self.log.last_index + 1
            self.append([Entry(index, self.log.term, CONFIG, 0, 0, roster.encode(), b"")])
        self.election.campaign()

    # The log.

    def append(self, entries: Sequence[Entry], sync: bool = True) -> None:
        self.log.append(entries, sync)
        for entry in entries:
            if entry.kind == COMMAND and entry.command:
                self.last_command_index = entry.index
            elif entry.kind == CONFIG and entry.command:
                self.rosters.append((entry.index, Roster.decode(entry.command)))

    def truncate(self, from_index: int) -> None:
        if from_index <= self.commit_index:
            raise Unsound(f"entry {from_index} is committed here, and differs on the leader")
        self.log.truncate(from_index)
        self.last_command_index = min(self.last_command_index, from_index - 1)
        self.rosters = [pair for pair in self.rosters if pair[0] < from_index]

    def install(self, snapshot: Checkpoint) -> None:
        self.machine.load(snapshot.state)
        self.rosters = [(snapshot.index, Roster.decode(snapshot.config))]
        self.commit_index = self.applied_index = snapshot.index
        self.log.install(snapshot, self.host.guard(self.backfill.expect(self.machine.live)))

    def _on_durable(self) -> None:
        if self.leader:
            self.leader.advance_commit()
        else:
            self.follower.acknowledge()
        self.upkeep.release_cache()

    def commit(self, index: int) -> None:
        if index > self.commit_index:
            self.commit_index = index
            if self.leader or self.tuning.eager or self.upkeep.has_enough_to_apply:
                self.apply_committed()

    def apply_committed(self) -> None:
        if self._apply_waits or self.applied_index >= self.commit_index:
            return
        start = self.applied_index + 1
        stop = min(self.commit_index + 1, start + APPLY_ENTRIES_MAX)
        self._apply_waits = True
        entries = self.log.cached(start, stop, APPLY_BYTES_MAX)
        if entries is None:
            self.log.read_entries(start, stop, APPLY_BYTES_MAX, self.host.guard(self._apply))
        else:
            self._apply(entries)

    def _apply(self, entries: list[Entry]) -> None:
        command_bytes = 0
        for entry in entries:
            if entry.index != self.applied_index + 1:
                break  # A snapshot overtook this read.
            if command_bytes > APPLY_COMMAND_BYTES_MAX:
                break
            command_bytes += len(entry.command)
            for_machine = entry.command if entry.kind == COMMAND else entry.kind == GAP
            try:
                result = self.machine.apply(entry) if for_machine else None
            except Exception as error:
                raise Unsound(f"entry {entry.index} cannot be applied: {error!r}") from error
            self.applied_index = entry.index
            if self.leader:
                self.leader.on_applied(entry.index, result)
        while len(self.rosters) > 1 and self.rosters[1][0] <= self.applied_index:
            del self.rosters[0]
        self._apply_waits = False
        self.upkeep.on_applied()
        if self.applied_index < self.commit_index:
            self.host.soon(self.apply_committed)
