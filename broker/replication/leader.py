"""Leading a group for one term: proposing entries, and deciding when they are committed."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from broker.replication import messages
from broker.replication.progress import Progress, State
from broker.replication.roster import Roster, Rule
from broker.storage.entry import COMMAND, CONFIG, NUMBER_BITS, Entry

if TYPE_CHECKING:
    from broker.replication.replica import Replica

_NUMBERS_IN_RESERVE = 1 << 32
STALL_S = 4.0


class Leader:
    """A replica's role for the term that it leads."""

    def __init__(self, replica: "Replica", awaited: dict[str, int]) -> None:
        self.replica = replica
        self._log = replica.log
        self._host = replica.host
        self.term = self._log.term
        self.progress: dict[str, Progress] = {}
        # Under the mirror rule, the replica id on each node that every commit waits for.
        self.awaited = awaited
        self.syncing = False  # Whether every mirror may fetch the backlog.
        self.excused: set[str] = set()  # Members that are lost, which `copies_min` cannot ask for.
        self.established = False
        self._next_number = self.term << NUMBER_BITS
        self._on_applied: dict[int, Callable[[Any], object]] = {}
        self._pump_due = False

    @property
    def leads(self) -> bool:
        return self.replica.leader is self

    @property
    def roster_is_committed(self) -> bool:
        """Whether the roster may change: one change at a time, and only after a commit in this
        term, which rules out an earlier leader's unfinished change."""
        return self.established and self.replica.rosters[-1][0] <= self.replica.commit_index

    @property
    def sendable_index(self) -> int:
        """A roster with one voter goes out only once it is durable here. Were it lost here and
        kept by the voter that it demotes, that one would neither stand nor vote for us."""
        index, roster = self.replica.rosters[-1]
        unsafe = index > self._log.durable_index and roster.rule is Rule.MAJORITY
        return index - 1 if unsafe and len(roster.voters) == 1 else self._log.last_index

    def start(self) -> None:
        self._match_progress_to_roster()
        self.propose(b"", self._establish)
        self._host.on_change()

    def _establish(self, _: object) -> None:
        self.established = True
        if self.replica.tuning.eager:
            self.share_commit()
        self._host.on_established()
        self._host.on_change()

    def propose(
        self,
        command: bytes,
        on_applied: Callable[[Any], object] | None = None,
        *,
        payload: bytes = b"",
        size: int = 0,
        sync: bool = True,
        kind: int = COMMAND,
    ) -> None:
        """Append an entry. `on_applied` gets the machine's result, unless the term ends first."""
        if self.replica.leader is not self:
            return
        index = self._log.last_index + 1
        first = self._next_number if size else 0
        self._next_number += size
        if on_applied:
            self._on_applied[index] = on_applied
        # Skipping the fsync is safe only where no other replica could outlive the entry.
        sync = sync or not self.replica.roster.is_sole
        entry = tuple.__new__(Entry, (index, self.term, kind, first, size, command, payload))
        self.replica.append((entry,), sync)
        self.replica.upkeep.touch()
        if self.progress and not self._pump_due:
            self._pump_due = True
            self._host.at_end_of_turn(self._pump)
        if (self._next_number + _NUMBERS_IN_RESERVE) >> NUMBER_BITS != self.term:
            self._host.soon(self.replica.step_down)

    def _pump(self) -> None:
        self._pump_due = False
        if self.replica.leader is self:
            for follower in self.progress.values():
                follower.pump()

    def on_applied(self, index: int, result: object) -> None:
        if callback := self._on_applied.pop(index, None):
            self._host.run(callback, result)  # Its fault must not cut the applying short.

    def advance_commit(self) -> None:
        roster = self.replica.roster
        if roster.is_sole:
            index = self._log.durable_index
        elif roster.rule is Rule.MIRROR:
            held = [self._held_by(node, replica_id) for node, replica_id in self.awaited.items()]
            index = min([self._log.durable_index, *held])
        else:
            # There is progress for each other member of this roster, and for no other replica.
            held = [self._log.durable_index] if self._host.node_id in roster.voters else []
            for node, follower in self.progress.items():
                if node in roster.voters:
                    held.append(follower.match_index)
            held.sort()
            index = held[-roster.majority]
        if roster.copies_min:
            self._pump()  # What waited to be durable here cannot commit without being sent.
            present = [
                (n, m.replica_id) for n, m in roster.members.items() if n not in self.excused
            ]
            held = sorted((self._held_by(*member) for member in present), reverse=True)
            index = min([index, *held[: roster.copies_min]])
        # An entry from an earlier term can be overwritten even when enough replicas hold it, so
        # only our own commit by counting (Raft paper, 5.4.2).
        if index > self.replica.commit_index and self._log.term_at(index) == self.term:
            self.replica.commit(index)
            self.replica.upkeep.touch()

    def _held_by(self, node: str, replica_id: int) -> int:
        if node == self._host.node_id:
            return self._log.durable_index
        follower = self.progress.get(node)
        return follower.match_index if follower and follower.replica_id == replica_id else 0

    def share_commit(self, force: bool = False) -> None:
        if self.leads:
            for follower in self.progress.values():
                follower.share_commit(force)

    # Members.

    def change_roster(self, roster: Roster) -> None:
        """The caller changes at most one voter, and never removes this replica."""
        if not self.roster_is_committed:
            raise RuntimeError("a roster change is already under way")
        removed = [f for f in self.progress.values() if not roster.has(f.node, f.replica_id)]

        def finish(_: object) -> None:
            for follower in removed:
                self._retire(follower.node, follower.replica_id)
            self._pump()
            self._host.on_change()

        self.propose(roster.encode(), finish, kind=CONFIG)
        for follower in removed:  # It asks from now on, so any later leader can retire it too.
            self.replica.send(follower.node, messages.Resign())
        self._match_progress_to_roster()

    def _match_progress_to_roster(self) -> None:
        roster = self.replica.roster
        for follower in list(self.progress.values()):
            if not roster.has(follower.node, follower.replica_id):
                follower.suspend(State.OFFLINE)
                del self.progress[follower.node]
        for node in self.replica.peers:
            if node not in self.progress:
                follower = self.progress[node] = Progress(
                    self, node, roster.members[node].replica_id
                )
                if self._host.reachable(node):
                    follower.probe(self._log.last_index)

    def _retire(self, node: str, replica_id: int) -> None:
        self.replica.send(node, messages.Retire(self.replica.commit_index, replica_id))

    def on_reply(self, node: str, replica_id: int, reply: messages.Message) -> None:
        follower = self.progress.get(node)
        if follower is None:
            return
        match reply:
            case _ if replica_id != follower.replica_id:
                self.on_absent(node)
            case messages.Accepted():
                was_current = follower.is_current
                was_whole = follower.missing == 0
                follower.on_accepted(reply.index, reply.missing_bodies)
                if was_whole != (follower.missing == 0) or was_current != follower.is_current:
                    self._host.on_change()
                if follower.match_index > self.replica.commit_index:
                    self.advance_commit()
            case messages.Rejected(previous_index, _) if 0 < previous_index <= follower.match_index:
                # It lacks what it said was on its disk, so it is not the replica that promised.
                self.on_absent(node)
            case messages.Rejected(previous_index, retry_index):
                follower.on_rejected(previous_index, retry_index)
            case messages.SnapshotMore(index, offset):
                follower.on_snapshot_more(index, offset)

    def on_absent(self, node: str) -> None:
        if (follower := self.progress.get(node)) and follower.online:
            follower.suspend(State.ABSENT)
            self._review_majority()

    def _review_majority(self) -> None:
        """Step down if too few voters are in reach, or too few of those have their replicas."""
        roster, own = self.replica.roster, self._host.node_id
        voters = roster.voters
        in_reach = sum(node == own or self._host.reachable(node) for node in voters)
        left = len(voters) - sum(f.node in voters and not f.online for f in self.progress.values())
        # If not even a removal could commit, a leader would only hide the need for a repair.
        can_go_on = 2 * left > len(voters) - self.roster_is_committed
        if roster.rule is Rule.MAJORITY and not (can_go_on and in_reach >= roster.majority):
            self.replica.step_down()
        else:
            self._host.on_change()

    def on_pre_vote(self, node: str, replica_id: int, last_index: int) -> None:
        if self.replica.roster.has(node, replica_id):
            # The logs cannot agree beyond the end of its own. One that has lost what it once
            # acknowledged is found out by its refusal.
            follower = self.progress[node]
            previous = min(max(last_index, follower.match_index), self._log.last_index)
            # It must hear from us at once, or each further pre-vote would start a snapshot again.
            follower.probe(self._log.last_index if follower.needs_snapshot(previous) else previous)
        elif self.roster_is_committed:
            self._retire(node, replica_id)

    def on_peer(self, node: str, up: bool) -> None:
        if follower := self.progress.get(node):
            if up:
                follower.probe(self._log.last_index)
            else:
                follower.suspend(State.OFFLINE)
        if up:
            self._host.on_change()
        else:
            self._review_majority()

    def is_stalled(self, node: str) -> bool:
        """Whether that member is gone, or has stopped acknowledging."""
        follower = self.progress.get(node)
        return follower is None or not follower.online or follower.silent_s() > STALL_S

    def successors(self, learners_too: bool = False) -> list[str]:
        """The voters that could take over at once, the furthest ahead first."""
        voters = self.progress if learners_too else self.replica.roster.voters
        ready = [f for f in self.progress.values() if f.node in voters and f.is_current]
        ready.sort(key=lambda follower: -follower.match_index)
        return [follower.node for follower in ready if follower.missing == 0]

    @property
    def may_sleep(self) -> bool:
        """Whether a majority, and every member in reach, has all of the log and all the bodies."""
        replica, last_index = self.replica, self._log.last_index
        roster = replica.roster
        in_reach = [it for it in self.progress.values() if self._host.reachable(it.node)]
        return (
            self.roster_is_committed
            and replica.applied_index == last_index
            and roster.rule is Rule.MAJORITY
            and len(roster.voters) == len(roster.members)
            and not (roster.copies_min or replica.backfill.missing or self._log.busy)
            and len(in_reach) + 1 >= roster.majority
            and all(it.is_current and it.match_index == last_index for it in in_reach)
            and not any(it.missing for it in in_reach)
        )

    def sleep(self, note: Sequence[Any]) -> None:
        """For a leader that is at rest. Its followers stop too, and so hold no election."""
        for node in self.progress:
            self.replica.send(node, messages.Sleep(self._log.last_index, note))
        if not self._host.on_sleep(note):
            self.replica.step_down()

    def hand_over(self, node: str) -> None:
        """Stop leading, and have `node` stand without waiting for its timer."""
        # The link is ordered, so it has our whole log by the time that it reads this.
        self.progress[node].pump()
        self.replica.send(node, messages.Campaign())
        self.replica.step_down()
