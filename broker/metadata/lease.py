"""The read lease on the catalog: the one answer to "is this node's copy current?".

A node that routed by old bindings would confirm a message as unroutable, and drop it. So a node
routes, checks a login or changes a definition only while it holds the lease. It does if:

- it has heartbeats from a majority of the voting nodes, or the catalog needs its own vote and it
  has applied every change that it has logged;
- that is also so without the nodes that are leaving, unless membership's leader is in reach and a
  majority of its voters still have the same roster as this node;
- that is also so of the voters on membership's roster, which change one at a time. Two joins, or a
  change of zone, can make a majority of nodes that the others do not count yet;
- it is in touch with a majority of the roster that each of those nodes has, which may be later;
- those nodes trust their copies, which after a restart may lack changes that they had applied, or
  joins that they had voted for;
- they have answered a ping that it sent just now, since a heartbeat may have been long on its way;
- its copies have reached every index that they had when they came to count, that of membership too,
  since a join that it has missed changes what a majority is;
- it has not stood still, which would have let those links lapse unnoticed.

In return, a change of the catalog is reported as done only once every node has either applied it or
been out of touch for long enough to know that it has lost the lease. Those that the leader misses
must be no majority, or they could keep the lease among themselves. See spreading.py.
The lease rests on RAM nodes too, so routing outlasts the disc nodes.
"""

from collections.abc import Collection

from broker.catalog.catalog import Catalog
from broker.metadata.diagnosis import Diagnosis
from broker.metadata.membership import Membership
from broker.metadata.reports import Reports
from broker.metadata.shared_state import SharedState
from broker.metadata.voters import Voters
from broker.peers.links import Links
from broker.peers.wire import Report
from broker.protocol.errors import Unavailable
from broker.tasks import Signal

WAIT_S = 3.0


class CatalogLease:
    """Says whether this node holds the lease and, if it does not, why."""

    def __init__(
        self,
        links: Links,
        reports: Reports,
        diagnosis: Diagnosis,
        catalog_state: SharedState[Catalog],
        membership_state: SharedState[Membership],
        voters: Voters,
        changed: Signal,
    ) -> None:
        self._links = links
        self._reports = reports
        self._diagnosis = diagnosis
        self._catalog_state = catalog_state
        self._membership_state = membership_state
        self._voters = voters
        self._changed = changed
        self.starting_reason: str | None = "starting"  # What a starting node is waiting for.
        self._index_owed = self._membership_index_owed = 0

    def on_fresh_report(self, report: Report) -> None:
        """That peer has just been linked or has caught up, and may know of later changes."""
        self._index_owed = max(self._index_owed, report.catalog_index)
        self._membership_index_owed = max(self._membership_index_owed, report.membership_index)

    def on_report_lost(self) -> None:
        """What only a lost peer had cannot be fetched, so this node stops waiting for it."""
        indexes = (report.catalog_index for report in self._reports.of_peers.values())
        self._index_owed = min(self._index_owed, max(indexes, default=0))
        indexes = (report.membership_index for report in self._reports.of_peers.values())
        self._membership_index_owed = min(self._membership_index_owed, max(indexes, default=0))

    @property
    def is_behind(self) -> bool:
        """Whether it is still fetching changes that it remembers, or that a new peer had."""
        shared = self._catalog_state
        return shared.index < max(self._index_owed, shared.remembered_index)

    @property
    def is_behind_on_nodes(self) -> bool:
        """Likewise for its copy of membership."""
        return self._membership_state.index < self._membership_index_owed

    def doubt(self) -> str | None:
        """Why this node's copy may lack a change that a client has been told of."""
        return self.lasting_doubt() or (
            "this node has stood still" if self._links.may_be_stale() else None
        )

    def lasting_doubt(self) -> str | None:
        """As `doubt`, but for a pause of the node's own, which passes within a round trip."""
        if reason := self.unready_reason():
            return reason
        overdue = self._links.overdue()
        if overdue and not self._links.may_be_stale() and self._unready_without(overdue):
            return "the other nodes take too long to answer: see peer_silence_s"
        return None

    async def acquire(self) -> None:
        """Wait until there is no such doubt. Raises Unavailable."""
        if not await self._changed.until(lambda: not self.doubt(), WAIT_S):
            raise Unavailable(self.lasting_doubt() or "this node is not ready")

    def unready_reason(self) -> str | None:
        """As `lasting_doubt`, but for late answers. Pings wait behind the data on a busy link, and
        a node that is only busy must keep its place in a load balancer."""
        return self._unready_without(())

    def _unready_without(self, overdue: Collection[str]) -> str | None:
        if not self._links.in_service:
            return self.starting_reason or "this node is out of service"
        electorates = self._membership_state.state.electorates()
        if len(electorates) > 1 and self._would_know_of_a_removal(overdue):
            del electorates[1:]
        electorates.append(self._voters.known())
        return next(filter(None, (self._unready_among(it, overdue) for it in electorates)), None)

    def _would_know_of_a_removal(self, overdue: Collection[str]) -> bool:
        """A leader's word is not enough, since a link to it or from it may be slow. But no voter
        goes until one of every majority has logged that."""
        voters = self._voters.known()
        reports = (self._reports.of(node) for node in voters if node not in overdue)
        agreeing = sum(it is not None and set(it.voters) == set(voters) for it in reports)
        return self._membership_state.is_led and agreeing > len(voters) // 2

    def _unready_among(self, voters: Collection[str], overdue: Collection[str]) -> str | None:
        if not voters:  # Not even by a veto, since it cannot tell whether it is outnumbered.
            return self._diagnosis.why_no_membership()
        own, nodes = self._links.node_id, self._membership_state.state.nodes
        in_touch = [node for node in voters if node == own or node in self._reports.of_peers]
        has_veto = self._has_a_veto(voters, in_touch)
        if len(in_touch) <= len(voters) // 2 and not has_veto:
            absent = self._diagnosis.absent(voters)
            return f"no majority of the nodes is in reach: waiting for {absent}"
        if not self._catalog_state.trusted:
            return self._diagnosis.why_no_catalog()
        reports = self._reports.of_peers
        sure = [node for node in in_touch if node == own or self._upholds(reports[node], overdue)]
        if sum(node not in overdue for node in sure) <= len(voters) // 2 and not has_veto:
            return "waiting for other nodes to catch up with the catalog"
        if not self._membership_state.trusted and not has_veto:
            return self._diagnosis.why_no_membership()
        if self.is_behind or not self._catalog_state.state.initialised:
            return "catching up with the catalog"
        if own not in nodes or self.is_behind_on_nodes:
            return "catching up with the cluster's nodes"
        return None

    def _upholds(self, report: Report, overdue: Collection[str]) -> bool:
        """A peer's roster may be ahead of this node's, and even of its own copy of membership."""
        own, linked = self._links.node_id, self._reports.of_peers
        voters = report.latest_voters
        in_touch = sum(it == own or (it in linked and it not in overdue) for it in voters)
        has_enough = self._catalog_state.index >= report.remembered_index
        return report.upholds_a_lease and has_enough and in_touch > len(voters) // 2

    def _has_a_veto(self, voters: Collection[str], in_touch: Collection[str]) -> bool:
        """Whether it may go without a majority, since the catalog cannot change without it. Not if
        it could change the catalog while the others are a majority, which holds the lease too."""
        shared = self._catalog_state
        replica = shared.replica
        if replica is None or not replica.has_a_veto(shared.index, shared.logged_index):
            return False
        is_staying = self._links.node_id in self._membership_state.state.staying("disc")
        if len(replica.voters) > 1 and not is_staying:
            return False  # The other voter can take its vote away alone.
        may_change = all(node in in_touch for node in replica.voters)
        is_outnumbered = len(voters) - len(in_touch) > len(voters) // 2
        return not (may_change and is_outnumbered)
