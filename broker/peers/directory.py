"""Which node leads each group, as far as this node can reach.

A dormant queue has no leader, but it has a *keeper*, which answers for it and wakes it. Each of its
replicas announces a *rest*, with the reign in which it fell asleep. While a majority rest in one
reign there can have been no later leader, so their counts are true and any can be the keeper.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from broker.peers import wire
from broker.peers.links import Links
from broker.replication.reign import incarnation_of
from broker.turn import Turn

RESTS_PER_MESSAGE = 2000


class Lead(NamedTuple):
    """A group's leader or keeper. The higher reign counts (see replication/reign.py)."""

    node: str
    reign: int


class Rest(NamedTuple):
    """What a dormant replica announces."""

    reign: int
    majority: int
    was_leader: bool


_shared_rest = lru_cache(4096)(Rest)


class Directory:
    """Leaders and dormant replicas announce themselves to every peer, and over each new link."""

    def __init__(
        self,
        links: Links,
        turn: Turn,
        recorded_incarnation: Callable[[int], int],
        on_change: Callable[[Collection[int]], None],
    ) -> None:
        self._id = links.node_id
        self._links = links
        self._turn = turn
        self._recorded_incarnation = recorded_incarnation
        self._on_change = on_change
        # A deposed leader may not know it yet, so several nodes can announce one group.
        self._announcements: dict[int, dict[str, int]] = {}
        # An outranked leader does not count again when its successor goes.
        self._latest_reigns: dict[int, int] = {}
        self._rests: dict[str, dict[int, Rest]] = {}  # By node, so that a link's loss is one step.
        self._unsent: dict[str, list[int]] = {}  # For each peer, rests that it has yet to hear of.
        self._is_sending = False
        self.queue_counts = Counter[str]()  # Those that each node leads, or led before they slept.
        self._resting_counts = Counter[str]()
        links.handlers |= wire.LEADS.handled_by(self._on_leads)
        links.handlers |= wire.RESIGNS.handled_by(self._on_resigns)
        links.handlers |= wire.RESTS.handled_by(self._on_rests)

    def lead(self, group: int) -> Lead | None:
        """Its leader or, while it is dormant, its keeper. Never one that a repair has given up:
        that needs no majority, so the replicas that it left out may know nothing of it."""
        lead = self._announced_lead(group)
        if lead and incarnation_of(lead.reign) < self._recorded_incarnation(group):
            return None
        return lead

    def _announced_lead(self, group: int) -> Lead | None:
        reign, nodes, rest = self._latest_rest(group)
        if group in self._announcements and (latest := self._latest_reigns[group]) >= reign:
            for node, announced in self._announcements[group].items():
                if announced == latest:
                    return Lead(node, latest)
            if latest > reign:
                return None
        if rest is None or len(nodes) < rest.majority:
            return None
        return Lead(nodes[0] if rest.was_leader else sorted(nodes)[group % len(nodes)], reign)

    def _latest_rest(self, group: int) -> tuple[int, list[str], Rest | None]:
        """The highest reign that replicas rest in, their nodes, and the first one's rest."""
        reign, nodes, first = -1, [], None
        for node, rests in self._rests.items():
            if (rest := rests.get(group)) is None or rest.reign < reign:
                continue
            if rest.reign > reign:
                reign, nodes, first = rest.reign, [node], rest
            elif rest.was_leader:
                nodes, first = [node, *nodes], rest
            else:
                nodes.append(node)
        return reign, nodes, first

    def leads(self, group: int) -> bool:
        """Whether this node is its leader or its keeper."""
        return (lead := self.lead(group)) is not None and lead.node == self._id

    def has_leader(self, group: int) -> bool:
        """Whether it is awake, and led."""
        return group in self._announcements

    def dormant_nodes(self, group: int) -> list[str]:
        """The nodes whose replicas are dormant, and as far ahead as any that is."""
        return self._latest_rest(group)[1]

    # What this node announces.

    def announce(self, group: int, reign: int) -> None:
        self._links.broadcast(wire.LEADS([(group, reign)]))
        self._on_leads(self._id, [(group, reign)])

    def resign(self, group: int, reign: int | None = None) -> None:
        """With a reign, only if that is still the one announced."""
        announced = self._announcements.get(group, {}).get(self._id)
        if announced is not None and reign in (None, announced):
            self._links.broadcast(wire.RESIGNS(group))
            self._on_resigns(self._id, group)

    def announce_rests(self, changes: Sequence[tuple[int, Rest | None]]) -> None:
        """Announce that these replicas of this node's are dormant, or that they no longer are."""
        for peer in self._links.peers:
            self._unsent.setdefault(peer, []).extend(group for group, _ in changes)
        self._send_soon()
        self._on_rests(self._id, changes)

    def withdraw_rests(self, groups: Iterable[int]) -> None:
        """Those of them that this node has announced."""
        own = self._rests.get(self._id, {})
        if changes := [(group, None) for group in groups if group in own]:
            self.announce_rests(changes)

    @property
    def has_unsent_rests(self) -> bool:
        return bool(self._unsent)

    def _send_soon(self) -> None:
        if self._unsent and not self._is_sending:
            self._is_sending = True
            self._turn.step(self._send_rests)

    def _send_rests(self) -> None:
        """A message for each peer in a turn, with each rest as it stands by then."""
        own = self._rests.get(self._id, {})
        for peer, groups in list(self._unsent.items()):
            part = groups[-RESTS_PER_MESSAGE:]
            del groups[-RESTS_PER_MESSAGE:]
            if not groups:
                del self._unsent[peer]
            self._links.send(peer, wire.RESTS([(group, own.get(group)) for group in part]))
        self._is_sending = bool(self._unsent)
        if self._is_sending:
            self._turn.next(self._send_rests)

    # What every node has announced.

    def on_link(self, node: str, up: bool) -> None:
        leader = self._id if up else node
        led = {group: by[leader] for group, by in self._announcements.items() if leader in by}
        if up:
            self._links.send(node, wire.LEADS(list(led.items())))
            if own := self._rests.get(self._id):
                self._unsent[node] = list(own)
                self._send_soon()
            return
        self._unsent.pop(node, None)
        for group in led:
            self._withdraw(node, group)
        self.forget_rests(node)
        self._on_change(led)

    def forget_rests(self, node: str) -> None:
        self.queue_counts[node] -= self._resting_counts.pop(node, 0)
        self._on_change(self._rests.pop(node, {}))

    def _on_leads(self, node: str, led: Sequence[tuple[int, int]]) -> None:
        for group, reign in led:
            reigns = self._announcements.setdefault(group, {})
            self.queue_counts[node] += group > 0 and node not in reigns
            reigns[node] = reign
            self._latest_reigns[group] = max(reign, self._latest_reigns.get(group, 0))
        # This comes before the replica can help that leader to confirm anything. So the old rests
        # are no majority by then, and their counts cannot pass for true if the leader is lost.
        own = self._rests.get(self._id, {})
        self.withdraw_rests(it for it, reign in led if it in own and own[it].reign < reign)
        self._on_change([group for group, _ in led])

    def _on_resigns(self, node: str, group: int) -> None:
        self._withdraw(node, group)
        self._on_change((group,))

    def _withdraw(self, node: str, group: int) -> None:
        reigns = self._announcements.get(group, {})
        if reigns.pop(node, None) is not None:
            self.queue_counts[node] -= group > 0
            if not reigns:
                del self._announcements[group], self._latest_reigns[group]

    def _on_rests(self, node: str, changes: Sequence[tuple[int, wire.Array | None]]) -> None:
        rests, gained = self._rests.setdefault(node, {}), 0
        for group, fields in changes:
            if old := rests.pop(group, None):
                gained -= old.was_leader
            if fields:
                rests[group] = rest = _shared_rest(*fields)
                gained += rest.was_leader
        self.queue_counts[node] += gained
        self._resting_counts[node] += gained
        self._on_change([group for group, _ in changes])
