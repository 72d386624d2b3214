"""Why a queue, the catalog or membership has no leader, in words for an operator."""

from collections.abc import Collection, Iterable

from broker.catalog.catalog import Catalog
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import describe, quoted
from broker.metadata.membership import Membership, heirs_of
from broker.metadata.reports import Reports
from broker.peers import wire
from broker.peers.links import Links
from broker.protocol.errors import QueueDown, Unavailable


class Diagnosis:
    """Explains a group's state from the metadata and the reports, without asking any node."""

    def __init__(
        self, links: Links, catalog: Catalog, membership: Membership, reports: Reports
    ) -> None:
        self._links = links
        self._catalog = catalog
        self._membership = membership
        self._reports = reports

    def label(self, group: int) -> str:
        if queue := self._catalog.queues.get(group):
            return describe("queue", queue.name, queue.vhost)
        shared = {wire.CATALOG: "the catalog", wire.MEMBERSHIP: "membership"}
        return shared.get(group, f"queue with id {group}")

    def absent(self, nodes: Iterable[str]) -> str:
        names = [
            self._membership.name_of(node) for node in nodes if not self._links.reachable(node)
        ]
        return ", ".join(sorted(names)) or "an election"

    def _fenced(self, group: int, nodes: Iterable[str]) -> str:
        for node in nodes:
            if (report := self._reports.of(node)) and group in report.fenced_by_group:
                name = quoted(self._membership.name_of(node))
                return f"its replica on node {name} is fenced: {report.fenced_by_group[group]}"
        return ""

    def _short(self, group: int, nodes: Iterable[str]) -> str:
        for node in nodes:
            if (report := self._reports.of(node)) and (cause := dict(report.short).get(group)):
                name = quoted(self._membership.name_of(node))
                return f"its replica on node {name} waits out a shortage: {cause}"
        return ""

    def _hindrance(self, group: int, nodes: Collection[str]) -> str:
        trouble = self._fenced(group, nodes) or self._short(group, nodes)
        return trouble or f"waiting for {self.absent(nodes)}"

    def why_no_catalog(self) -> str:
        disc_nodes = [n for n, r in self._membership.nodes.items() if r.type == "disc"]
        cause = self._hindrance(wire.CATALOG, disc_nodes)
        return f"the catalog needs a majority of the disc nodes: {cause}"

    def why_no_membership(self) -> str:
        nodes = self._membership.nodes
        cause = self._hindrance(wire.MEMBERSHIP, nodes)
        return f"this needs a majority of the nodes: {cause}"

    def holders(self, queue: QueueDefinition) -> list[str]:
        """The nodes that should have a replica, as far as is known without asking its leader."""
        if queue.type == "quorum" and not queue.conversion:
            return list(queue.nodes)
        record = self._membership.record_of(queue)
        recorded = [record.master.node, *record.awaited]
        # Only its replicas know which rule a conversion has reached.
        return list(dict.fromkeys([*recorded, *queue.nodes])) if queue.conversion else recorded

    def may_have_a_replica(self, queue: QueueDefinition, node: str) -> bool:
        """Only a leader knows a queue's voters: the catalog says which they should become. And a
        mirror that was dropped may have all that is left, if the master is lost."""
        if queue.has_voters or node in self.holders(queue):
            return True
        return any(mirror.node == node for mirror in self._membership.record_of(queue).lapsed)

    def why_leaderless(self, queue: QueueDefinition) -> Unavailable:
        """QueueDown if only an operator or a node's return can help, so waiting is pointless."""
        label = self.label(queue.id)
        holders = self.holders(queue)
        if not self._links.in_service:
            return Unavailable("this node is out of service")
        if queue.has_voters:
            cause = self._hindrance(queue.id, holders)
            if queue.conversion:
                return Unavailable(f"{label} is being converted, and has no leader: {cause}")
            return Unavailable(
                f"{label} has no leader, which takes a majority of its replicas: {cause}"
            )
        record = self._membership.record_of(queue)
        home = holders[0]
        if heirs := heirs_of(record, self._catalog.mirroring_of(queue)):
            in_reach = [heir for heir in heirs if self._links.reachable(heir.node)]
            whole = [home, *(heir.node for heir in heirs if heir.synchronised)]
            silent = list(filter(self._is_silent, whole))
            if silent and in_reach and not in_reach[0].synchronised:
                return Unavailable(
                    f"{label} has no master: node {quoted(self._membership.name_of(silent[0]))} "
                    "is silent, and may return with messages that the other mirrors lack"
                )
            if in_reach:
                return Unavailable(f"{label} has no master yet: {self.why_no_membership()}")
            return Unavailable(f"{label} has no master: waiting for {self.absent(holders)}")
        if fenced := self._fenced(queue.id, [home]):
            return QueueDown(f"{label} is down, and needs `queue repair`: {fenced}")
        if short := self._short(queue.id, [home]):
            return Unavailable(f"{label} is not running: {short}")
        if self._links.reachable(home):
            return Unavailable(f"{label} has not started")
        name = quoted(self._membership.name_of(home))
        kind = "durable " * queue.durable
        state = "was removed" if home in self._membership.removed else "is down or inaccessible"
        waiting = ", and its policy promotes no unsynchronised mirror" * bool(record.mirrors)
        cause = f"home node {name} of {kind}{label} {state}{waiting}"
        if self._is_silent(home):
            return Unavailable(f"{cause}: it is silent, and may return")
        return QueueDown(cause)

    def _is_silent(self, node: str) -> bool:
        return not self._links.reachable(node) and not self._links.is_gone(node)
