"""The heartbeats of the other nodes, in which each says how it is doing."""

from collections.abc import Callable, Sequence
from typing import Any

from broker.metadata.membership import Membership
from broker.peers import wire
from broker.peers.links import Links
from broker.peers.wire import Report


class Reports:
    """The latest report from each linked peer, and this node's own alarms."""

    def __init__(
        self,
        links: Links,
        membership: Membership,
        own_report: Callable[[], Report],
        on_report: Callable[[str, Report | None, Report], None],
    ) -> None:
        """`on_report` gets the sender, its previous report on this link, and the new one."""
        self._links = links
        self._membership = membership
        self._own_report = own_report
        self._on_report = on_report
        self.of_peers: dict[str, Report] = {}
        self.own_alarms: tuple[str, ...] = ()
        self._voters: Sequence[str] = ()  # In the last broadcast.
        links.handlers |= wire.REPORT.handled_by(self._receive)

    def of(self, node: str) -> Report | None:
        return self._own_report() if node == self._links.node_id else self.of_peers.get(node)

    def send(self, node: str) -> None:
        self._links.send(node, wire.REPORT(self._own_report()))

    def broadcast(self) -> None:
        report = self._own_report()
        self._voters = report.voters
        self._links.broadcast(wire.REPORT(report))

    def broadcast_if_changed(self, voters: Sequence[str]) -> None:
        """No peer may renew its lease by this node, and go by a roster that this one has left."""
        if voters != self._voters:
            self.broadcast()

    def _receive(self, node: str, fields: Sequence[Any]) -> None:
        before = self.of_peers.get(node)
        report = self.of_peers[node] = Report._make(fields[: len(Report._fields)])
        self._on_report(node, before, report)

    def unmended_elsewhere(self, node: str) -> set[int]:
        """The groups in which a replica of some other node's awaits mending."""
        reports = (self.of(other) for other in self._membership.nodes if other != node)
        return {group for report in reports if report for group in report.unmended}

    def blocked_reason(self) -> str | None:
        """An alarm on any node holds publishers on all, since any node may hold their queue."""
        alarms: dict[str, Sequence[str]] = {self._links.node_id: self.own_alarms}
        alarms |= {node: report.alarms for node, report in self.of_peers.items()}
        name_of = self._membership.name_of
        raised = [f"low on {kind} on {name_of(node)}" for node in alarms for kind in alarms[node]]
        return ", ".join(raised) or None
