"""A zone is a set of nodes that fail together. A node that names none is a zone of its own."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

ZoneOf = Callable[[str], Hashable]


def spread(
    chosen: Sequence[str], candidates: Sequence[str], count: int, zone_of: ZoneOf
) -> list[str]:
    """Add to the chosen nodes, up to `count`, each time the first candidate of an emptiest zone."""
    nodes, used = list(chosen), Counter(map(zone_of, chosen))
    left = [node for node in dict.fromkeys(candidates) if node not in chosen]
    while left and len(nodes) < count:
        nodes.append(node := min(left, key=lambda node: used[zone_of(node)]))
        left.remove(node)
        used[zone_of(node)] += 1
    return nodes


def balanced(nodes: Sequence[str], zone_of: ZoneOf) -> list[str]:
    """As many of them as can vote while every zone has less than half of the votes.

    A zone's last nodes are left out. With fewer than three zones it cannot be done, and all vote.
    """
    sizes = Counter(map(zone_of, nodes))
    if len(sizes) < 3:
        return list(nodes)
    (largest, size), *_ = sizes.most_common(1)
    allowed = min(size, len(nodes) - size - 1)
    left_out = [node for node in nodes if zone_of(node) == largest][allowed:]
    rest = [node for node in nodes if node not in left_out]
    return balanced(rest, zone_of) if left_out else rest


def voters_among(nodes: Collection[str], zone_of: ZoneOf) -> list[str]:
    """Every node that knows the same members chooses the same voters."""
    chosen = balanced(sorted(nodes), zone_of)
    return [node for node in nodes if node in chosen]


def outlasts_any_zone(nodes: Collection[str], needed: int, zone_of: ZoneOf) -> bool:
    """Whether that many of them would be left, whichever zone were lost."""
    return len(nodes) - max(Counter(map(zone_of, nodes)).values(), default=0) >= needed
