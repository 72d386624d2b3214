"""Which node leads each group, as far as this node can reach."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from broker.peers import wire
from broker.peers.links import Links


class Lead(NamedTuple):
    """A group's leader. Of two, the one with the higher reign counts (see replication/reign.py)."""

    node: str
    reign: int


class Directory:
    """Leaders announce themselves to every peer, and again over each new link."""

    def __init__(self, links: Links, on_change: Callable[[int], None]) -> None:
        self._id = links.node_id
        self._links = links
        self._on_change = on_change
        # A deposed leader may not know it yet, so several nodes can claim one group.
        self._claims: dict[int, dict[str, int]] = {}
        # For each claimed group. An outranked claim does not count again when its successor goes.
        self._latest_reigns: dict[int, int] = {}
        self.queue_counts = Counter[str]()
        links.handlers |= wire.LEADS.handled_by(self._on_leads)
        links.handlers |= wire.RESIGNS.handled_by(self._withdraw)

    def lead(self, group: int) -> Lead | None:
        for node, reign in self._claims.get(group, {}).items():
            if reign == self._latest_reigns[group]:
                return Lead(node, reign)
        return None

    def leads(self, group: int) -> bool:
        """Whether this node does."""
        return (lead := self.lead(group)) is not None and lead.node == self._id

    def announce(self, group: int, reign: int) -> None:
        self._links.broadcast(wire.LEADS([(group, reign)]))
        self._on_leads(self._id, [(group, reign)])

    def resign(self, group: int) -> None:
        if self._id in self._claims.get(group, ()):
            self._links.broadcast(wire.RESIGNS(group))
            self._withdraw(self._id, group)

    def on_link(self, node: str, up: bool) -> None:
        claimant = self._id if up else node
        led = [(group, by[claimant]) for group, by in self._claims.items() if claimant in by]
        if up:
            self._links.send(node, wire.LEADS(led))
        else:
            for group, _ in led:
                self._withdraw(node, group)

    def _on_leads(self, node: str, led: Sequence[tuple[int, int]]) -> None:
        for group, reign in led:
            claims = self._claims.setdefault(group, {})
            self.queue_counts[node] += group > 0 and node not in claims
            claims[node] = reign
            self._latest_reigns[group] = max(reign, self._latest_reigns.get(group, 0))
            self._on_change(group)

    def _withdraw(self, node: str, group: int) -> None:
        claims = self._claims.get(group, {})
        if claims.pop(node, None) is not None:
            self.queue_counts[node] -= group > 0
            if not claims:
                del self._claims[group], self._latest_reigns[group]
            self._on_change(group)
