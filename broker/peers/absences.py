"""Tells a peer that is gone from one that is only silent.

A lost link is a suspicion: the peer may be paused, or cut off, and come back with all its clients.
That is enough for whatever loses nothing, such as an election. Whatever cannot be undone waits
until the peer is gone, which takes one of these:

- it said that it was leaving, or that it is out of service;
- the last dial of its address was refused, or was answered by another node;
- it has been silent for `GONE_AFTER_S`, counting only time in which this node could have heard it.
"""

from collections.abc import Collection, Mapping

GONE_AFTER_S = 60.0


class Absences:
    """Tells a node that is gone from one that is only silent."""

    def __init__(self) -> None:
        self._boots: dict[str, int] = {}  # From each peer's latest hello.
        self._departed: set[str] = set()
        self._silent_s: dict[str, float] = {}
        # The node that the last dial found at each address, or None if the port refused.
        self._occupants: dict[str, str | None] = {}

    def is_gone(self, node: str, address: str) -> bool:
        """For a peer that has no link in service."""
        return (
            node in self._departed
            or self._occupants.get(address, node) != node
            or self._silent_s.get(node, 0) >= GONE_AFTER_S
        )

    def has_departed(self, node: str) -> bool:
        return node in self._departed

    def has_restarted(self, node: str, boot: int) -> bool:
        return self._boots.get(node, 0) > boot

    def on_linked(self, node: str, address: str, boot: int) -> None:
        self._boots[node] = boot
        self._departed.discard(node)
        self._silent_s.pop(node, None)
        self._occupants.pop(address, None)

    def on_departure(self, node: str) -> None:
        self._departed.add(node)

    def on_dial_answered(self, address: str, node: str | None) -> None:
        self._occupants[address] = node

    def on_dial_unanswered(self, address: str) -> None:
        """A refusal speaks only for its moment, since a node may have started there afterwards."""
        self._occupants.pop(address, None)

    def count_silence(
        self, seconds: float, addresses: Mapping[str, str], linked: Collection[str]
    ) -> None:
        """Called for each stretch that this node has run. `addresses` are the other members'."""
        silent = [node for node in addresses if node not in linked]
        hears_nothing = not linked and self._occupants.keys().isdisjoint(addresses.values())
        # When several peers are all silent, the likelier fault is in this node's own network.
        if hears_nothing and len(silent) > 1:
            self._silent_s.clear()
        else:
            self._silent_s = {node: self._silent_s.get(node, 0) + seconds for node in silent}

    def forget(self) -> None:
        """After this node's own pause, in which any peer may have come back."""
        self._departed.clear()
        self._silent_s.clear()
        self._occupants.clear()
