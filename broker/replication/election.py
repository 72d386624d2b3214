"""Finding a leader: Raft's election, with a pre-vote so that a lone node disturbs nobody."""

from typing import TYPE_CHECKING

from broker.replication import messages
from broker.replication.host import Timer
from broker.replication.roster import Rule

if TYPE_CHECKING:
    from broker.replication.replica import Replica

TIMEOUT_S = (0.15, 0.3)
# Each fruitless round waits longer, up to this factor, so that a thousand leaderless groups on
# slow disks do not keep cancelling their own elections.
BACK_OFF_MAX = 8.0


class Election:
    """The timer runs exactly while the replica knows no leader."""

    def __init__(self, replica: "Replica") -> None:
        self._replica = replica
        self._log = replica.log
        self._host = replica.host
        self._timer: Timer | None = None
        self._back_off = 1.0
        self._pre_votes: set[str] | None = None
        self._votes: set[str] | None = None
        self._may_insist = False  # Once a round, against an equal rival.
        self._campaign_term = 0

    def start(self) -> None:
        """Begin after a restart. A sole voter has nobody to wait for."""
        if self._replica.roster.is_sole and self._may_stand():
            self.campaign()
        else:
            self.start_timer()

    def hurry(self) -> None:
        """Somebody is waiting for a leader, and no other replica is likely to stand."""
        if self._replica.leader_node is None and self._votes is None:
            self._ask_for_pre_votes()

    def on_leader_announced(self) -> None:
        """One that was left out asks now, since the leader may sleep before its next round."""
        leader = self._host.announced_leader()
        if self._replica.leader_node is None and leader and leader != self._host.node_id:
            self._replica.send(leader, messages.PreVote(self._log.last_index, self._log.last_term))

    def start_timer(self, back_off: float = 1.0) -> None:
        if self._timer:
            self._timer.cancel()
        self._back_off = back_off
        self._timer = self._host.later(
            self._host.between(*TIMEOUT_S) * back_off, self._ask_for_pre_votes
        )

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._pre_votes = self._votes = None

    def _may_stand(self) -> bool:
        roster = self._replica.roster
        votes = roster.has_voter(self._host.node_id, self._log.replica_id)
        return roster.rule is Rule.MAJORITY and votes and not self._replica.is_given_up

    def _is_majority(self, nodes: set[str]) -> bool:
        return len(nodes) >= self._replica.roster.majority

    def _ask_for_pre_votes(self) -> None:
        self.start_timer(min(self._back_off * 1.5, BACK_OFF_MAX))
        self._pre_votes = None
        peers = self._replica.peers
        announced = self._host.announced_leader()
        # A replica that was removed while away may know nobody who can tell it so.
        if announced and announced not in (self._host.node_id, *peers):
            peers.append(announced)
        for node in peers:
            self._replica.send(node, messages.PreVote(self._log.last_index, self._log.last_term))
        if self._replica.roster.rule is Rule.MIRROR:
            self._host.on_masterless()
        elif self._may_stand() and self._log.durable_term == self._log.term:
            self._pre_votes = set()
            self._may_insist = True
            self.on_pre_voted(self._host.node_id, self._log.replica_id, self._log.term)

    def _is_as_complete(self, last_index: int, last_term: int) -> bool:
        return (last_term, last_index) >= (self._log.last_term, self._log.last_index)

    def on_pre_vote(self, node: str, term: int, last_index: int, last_term: int) -> None:
        # A reply with a later term is no pre-vote: it only brings the asker up to date.
        log = self._log
        if self._replica.leader_node or not self._is_as_complete(last_index, last_term):
            return
        if log.durable_term != log.term:
            return  # A vote is on its way to disk, and a new round would only waste it.
        # When a node that led thousands dies, timers alone no longer keep two candidates apart.
        rivals = self._pre_votes is not None and self._may_insist
        level = (term, last_term, last_index) == (log.term, log.last_term, log.last_index)
        if rivals and level and (self._host.node_id < node) == (log.last_index % 2 == 0):
            self._may_insist = False
            return
        if rivals:
            self._pre_votes = None
        self._replica.send(node, messages.PreVoted(term))

    def on_pre_voted(self, node: str, replica_id: int, asked_in_term: int) -> None:
        if self._pre_votes is None or asked_in_term != self._log.term:
            return
        if self._replica.roster.has_voter(node, replica_id):
            self._pre_votes.add(node)
            if self._is_majority(self._pre_votes):
                self.campaign()

    def campaign(self) -> None:
        if not self._may_stand():
            return
        self.start_timer(self._back_off)
        self._campaign_term = term = self._log.term + 1
        self._pre_votes = None
        self._votes = set()
        self._replica.enter_term(term, self._host.node_id)

        def ask() -> None:
            if self._log.term == term:
                for node in self._replica.roster.voters:
                    if node != self._host.node_id:
                        self._replica.send(
                            node, messages.Vote(self._log.last_index, self._log.last_term)
                        )
                self.on_voted(self._host.node_id, term, self._log.replica_id)

        self._log.when_durable(self._host.guard(ask))

    def on_vote(self, node: str, term: int, last_index: int, last_term: int) -> None:
        if term != self._log.term or self._log.vote not in (None, node):
            return
        if self._replica.leader_node or not self._is_as_complete(last_index, last_term):
            return
        self._log.set_vote(term, node)
        self._pre_votes = None
        self.start_timer(self._back_off)

        def reply() -> None:
            if self._log.term == term:
                self._replica.send(node, messages.Voted())

        self._log.when_durable(self._host.guard(reply))

    def on_voted(self, node: str, term: int, replica_id: int) -> None:
        if self._votes is None or not term == self._campaign_term == self._log.term:
            return
        if self._replica.roster.has_voter(node, replica_id):
            self._votes.add(node)
            if self._is_majority(self._votes):
                self._replica.lead()
