"""Whether this node and each queue can serve, and if not, why, in words for an operator."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.cluster import wire
from broker.cluster.mirroring import heirs_of
from broker.cluster.wire import Report
from broker.protocol.errors import QueueDown, Unavailable
from broker.storage.errors import is_shortage

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

_FENCED_REPORTED_MAX = 100


class Health:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self.reports: dict[str, Report] = {}
        self.alarms: tuple[str, ...] = ()
        self._catalog_index_owed = 0
        cluster.links.handlers[wire.REPORT] = self._on_report

    def own_report(self) -> Report:
        cluster = self._cluster
        states = [(shared.index, shared.trusted) for shared in cluster.shared.values()]
        errors = cluster.replicas.fenced.items()
        fenced = [(g, str(e)) for g, e in errors if not is_shortage(e)][:_FENCED_REPORTED_MAX]
        short = [(g, str(e)) for g, e in errors if is_shortage(e)][:_FENCED_REPORTED_MAX]
        # Directories, since after a restart they hold data before any replica runs.
        paths = cluster.replicas.paths
        # A replica that a failed write fenced is whole, and counts: it may be the last.
        ruined = [g for g, e in errors if not isinstance(e, OSError)]
        replica_count = len(paths) - len(paths.keys() & {*ruined, *self._ending_here()})
        replica_count += cluster.queue_replicas.may_owe_a_replica()
        return Report(states, self.alarms, replica_count, fenced, short, cluster.room.shared_bytes)

    def _ending_here(self) -> list[int]:
        """The exclusive queues of a leaving node. They end with its connections, and never move."""
        cluster = self._cluster
        if cluster.id in cluster.membership.staying():
            return []
        queues = map(cluster.catalog.queues.get, cluster.replicas.paths)
        return [queue.id for queue in queues if queue and queue.owner is not None]

    def report_of(self, node: str) -> Report | None:
        return self.own_report() if node == self._cluster.id else self.reports.get(node)

    def _on_report(self, node: str, fields: tuple[object, ...]) -> None:
        before = self.reports.get(node)
        report = self.reports[node] = Report._make(fields[: len(Report._fields)])
        if before is None:  # It may know of changes that were made while we were apart.
            self._catalog_index_owed = max(self._catalog_index_owed, report.states[0][0])
        for shared, state in zip(self._cluster.shared.values(), report.states, strict=True):
            shared.on_report(node, *state)
        if before != report:
            self._cluster.on_state_changed()

    def on_link_down(self, node: str) -> None:
        if self.reports.pop(node, None):
            indexes = (report.states[0][0] for report in self.reports.values())
            self._catalog_index_owed = min(self._catalog_index_owed, max(indexes, default=0))

    def blocked_reason(self) -> str | None:
        """An alarm on any node holds publishers on all, since any may hold their queue."""
        alarms = {self._cluster.id: self.alarms} | {n: r.alarms for n, r in self.reports.items()}
        name_of = self._cluster.membership.name_of
        raised = [f"low on {kind} on {name_of(node)}" for node in alarms for kind in alarms[node]]
        return ", ".join(raised) or None

    def unready_reason(self) -> str | None:
        cluster = self._cluster
        if not cluster.identity.cluster_id:
            return cluster.founding.waiting_for
        if not cluster.in_service:
            return cluster.copies.waiting_for or "this node is out of service"
        nodes = cluster.membership.nodes
        in_touch = [node for node in nodes if node == cluster.id or node in self.reports]
        if len(in_touch) <= len(nodes) // 2 and not self._has_a_veto():
            return f"no majority of the nodes is in reach: waiting for {self._absent(nodes)}"
        if not cluster.catalog_state.trusted:
            return self.why_no_catalog()
        if not cluster.membership_state.trusted and not self._has_a_veto():
            return self.why_no_membership()
        if (
            cluster.catalog_state.index < self._catalog_index_owed
            or not cluster.catalog.initialised
        ):
            return "catching up with the catalog"
        return None if cluster.id in nodes else "catching up with the cluster's nodes"

    def _has_a_veto(self) -> bool:
        """Whether the catalog cannot change without this node."""
        hosted = self._cluster.replicas.hosted.get(wire.CATALOG)
        voters = hosted.replica.roster.voters if hosted else []
        return self._cluster.id in voters and len(voters) <= 2

    def _absent(self, nodes: Iterable[str]) -> str:
        cluster = self._cluster
        names = [cluster.membership.name_of(node) for node in nodes if not cluster.reachable(node)]
        return ", ".join(sorted(names)) or "an election"

    def _fenced(self, group: int, nodes: Iterable[str]) -> str:
        for node in nodes:
            if (report := self.report_of(node)) and group in report.fenced_by_group:
                name = quoted(self._cluster.membership.name_of(node))
                return f"its replica on node {name} is fenced: {report.fenced_by_group[group]}"
        return ""

    def _short(self, group: int, nodes: Iterable[str]) -> str:
        for node in nodes:
            if (report := self.report_of(node)) and (cause := dict(report.short).get(group)):
                name = quoted(self._cluster.membership.name_of(node))
                return f"its replica on node {name} waits out a shortage: {cause}"
        return ""

    def _hindrance(self, group: int, nodes: Collection[str]) -> str:
        trouble = self._fenced(group, nodes) or self._short(group, nodes)
        return trouble or f"waiting for {self._absent(nodes)}"

    def why_no_catalog(self) -> str:
        disc_nodes = [n for n, r in self._cluster.membership.nodes.items() if r.type == "disc"]
        cause = self._hindrance(wire.CATALOG, disc_nodes)
        return f"the catalog needs a majority of the disc nodes: {cause}"

    def why_no_membership(self) -> str:
        nodes = self._cluster.membership.nodes
        cause = self._hindrance(wire.MEMBERSHIP, nodes)
        return f"this needs a majority of the nodes: {cause}"

    def holders(self, queue: QueueDefinition) -> list[str]:
        """The nodes that should have a replica, as far as is known without asking its leader."""
        if queue.type == "quorum" and not queue.conversion:
            return list(queue.nodes)
        record = self._cluster.membership.record_of(queue)
        recorded = [record.master.node, *record.awaited]
        # Only its replicas know which rule a conversion has reached.
        return list(dict.fromkeys([*recorded, *queue.nodes])) if queue.conversion else recorded

    def why_leaderless(self, queue: QueueDefinition) -> Unavailable:
        """QueueDown if only an operator or a node's return can help, so waiting is pointless."""
        cluster, label, holders = self._cluster, self._cluster.label(queue.id), self.holders(queue)
        if not cluster.in_service:
            return Unavailable("this node is out of service")
        if queue.type == "quorum" or queue.conversion:
            cause = self._hindrance(queue.id, holders)
            if queue.conversion:
                return Unavailable(f"{label} is being converted, and has no leader: {cause}")
            return Unavailable(
                f"{label} has no leader, which takes a majority of its replicas: {cause}"
            )
        record, home = cluster.membership.record_of(queue), holders[0]
        if heirs := heirs_of(record, cluster.catalog.mirroring_of(queue)):
            in_reach = [heir for heir in heirs if cluster.reachable(heir.node)]
            whole = [home, *(heir.node for heir in heirs if heir.synchronised)]
            silent = list(filter(self._is_silent, whole))
            if silent and in_reach and not in_reach[0].synchronised:
                return Unavailable(
                    f"{label} has no master: node {quoted(cluster.membership.name_of(silent[0]))} "
                    "is silent, and may return with messages that the other mirrors lack"
                )
            if in_reach:
                return Unavailable(f"{label} has no master yet: {self.why_no_membership()}")
            return Unavailable(f"{label} has no master: waiting for {self._absent(holders)}")
        if fenced := self._fenced(queue.id, [home]):
            return QueueDown(f"{label} is down, and needs `queue repair`: {fenced}")
        if short := self._short(queue.id, [home]):
            return Unavailable(f"{label} is not running: {short}")
        if cluster.reachable(home):
            return Unavailable(f"{label} has not started")
        name, kind = quoted(cluster.membership.name_of(home)), "durable " * queue.durable
        state = "was removed" if home in cluster.membership.removed else "is down or inaccessible"
        waiting = ", and its policy promotes no unsynchronised mirror" * bool(record.mirrors)
        cause = f"home node {name} of {kind}{label} {state}{waiting}"
        if self._is_silent(home):
            return Unavailable(f"{cause}: it is silent, and may return")
        return QueueDown(cause)

    def _is_silent(self, node: str) -> bool:
        return not self._cluster.reachable(node) and not self._cluster.links.is_gone(node)
