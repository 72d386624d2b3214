"""Which nodes should hold a queue, and which should lead it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from random import Random

from broker.catalog.definitions import Mirroring, QueueDefinition
from broker.catalog.names import quoted
from broker.metadata.metadata import Metadata
from broker.metadata.zones import balanced, spread
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.replication.mirrors import MirrorRecord


class Placement:
    """Chooses nodes by the policies, by who is in reach, and by how many queues each leads."""

    def __init__(
        self,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        random: Random,
        queues_max: int,
    ) -> None:
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._random = random
        self._queues_max = queues_max
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        self._declaring = Counter[str]()  # Leaders chosen, and not yet in the directory.

    def eligible(self) -> list[str]:
        return [n for n in self._membership.staying() if self._links.reachable(n)]

    def least_busy(self, nodes: Sequence[str]) -> list[str]:
        """By the queues that its zone leads, and then its own. This node is first among equals."""
        led, zone_of = self._directory.queue_counts + self._declaring, self._membership.zone_of
        in_zone = Counter[Hashable]()
        for node, count in led.items():
            in_zone[zone_of(node)] += count
        return sorted(nodes, key=lambda node: (in_zone[zone_of(node)], led[node], node != self._id))

    def _spread(self, chosen: Sequence[str], candidates: Sequence[str], count: int) -> list[str]:
        return spread(chosen, candidates, count, self._membership.zone_of)

    def _voters(self, chosen: Sequence[str], candidates: Sequence[str], count: int) -> list[str]:
        return balanced(self._spread(chosen, candidates, count), self._membership.zone_of)

    def full_size(self, queue: QueueDefinition) -> int:
        """How many replicas a quorum queue should have while every node is up."""
        staying = self._membership.staying()
        if not self._membership.has_zones:
            return min(queue.size, len(staying))
        return len(self._voters([], staying, queue.size))

    def _spare(self, besides: Sequence[str]) -> list[str]:
        spare = [node for node in self.eligible() if node not in besides]
        self._random.shuffle(spare)
        return spare

    @contextmanager
    def place(self, queue: QueueDefinition, leader_name: str | None) -> Iterator[QueueDefinition]:
        """A new queue with its nodes, leader first. It counts as led until the block ends."""
        if len(self._catalog.queues) + self._declaring.total() >= self._queues_max:
            raise PreconditionFailed(
                f"the cluster has its limit of {self._queues_max:,} queues: delete some, "
                "or raise queues_max on every node"
            )
        nodes = self._founders(queue, self._first_leader(queue, leader_name))
        reports = filter(None, map(self._metadata.reports.of, nodes))
        if queue.durable and any("disk" in report.alarms for report in reports):
            raise Unavailable(
                f"no durable queue can be made now: {self._metadata.reports.blocked_reason()}"
            )
        founders = tuple((node, self._links.boot_of(node)) for node in nodes)
        self._declaring[nodes[0]] += 1
        try:
            yield queue._replace(founders=founders, nodes=tuple(nodes))
        finally:
            self._declaring[nodes[0]] -= 1

    def _first_leader(self, queue: QueueDefinition, name: str | None) -> str:
        eligible = self.eligible()
        if queue.owner is not None:
            return self._id
        if name is not None:
            if (node := self._membership.find(name)) not in eligible:
                raise Unavailable(f"node {quoted(name)} is down or leaving")
            return node
        mirroring = self._catalog.mirroring_of(queue)
        if mirroring and mirroring.mode == "nodes":
            eligible = self._named(mirroring) or [self._id]
        replicated = queue.type == "quorum" or mirroring is not None
        locator = self._catalog.leader_locator_of(queue)
        local = locator == "client-local" or (locator is None and not replicated)
        if not eligible or (local and self._id in eligible):
            return self._id
        return self.least_busy(eligible)[0]

    def _founders(self, queue: QueueDefinition, leader: str) -> list[str]:
        if queue.type == "quorum":
            up = [leader, *self._spare([leader])]
            in_reach = self._spread([leader], up, queue.size)
            nodes = self._voters(in_reach, self._membership.staying(), queue.size)
            if len(set(up) & set(nodes)) <= len(nodes) // 2:
                raise Unavailable("a quorum queue needs a majority of its nodes to be up")
            return nodes
        wanted = self._mirrored_on(self._catalog.mirroring_of(queue), leader, [])
        return [
            leader,
            *(node for node in wanted if node != leader and self._links.reachable(node)),
        ]

    def quorum_nodes(self, queue: QueueDefinition) -> list[str]:
        """Its nodes that are staying, and spare ones up to its size. A spare one takes the place
        of a node only if that spreads the queue over more zones."""
        staying = self._membership.staying()
        kept = [node for node in queue.nodes if node in staying][: queue.size]
        if len(set(map(self._membership.zone_of, kept))) == min(queue.size, len(staying)):
            return kept
        wanted = self._voters([], kept + self._spare(kept), queue.size)
        return kept if set(wanted) == set(kept) else wanted

    def mirroring(self, queue: QueueDefinition) -> Mirroring | None:
        """By its policy. Without one, it is mirrored just long enough to get off a leaving node."""
        mirroring = self._catalog.mirroring(queue.id)
        home = self._membership.record_of(queue).master.node
        if mirroring or queue.owner is not None or home in self._membership.staying():
            return mirroring
        return Mirroring("exactly", count=1)

    def replicas_asked(self, queue: QueueDefinition) -> int:
        """How many its policy asks for, of this cluster. A name counts even if no node has it."""
        mirroring = None if queue.type == "quorum" else self.mirroring(queue)
        nodes = len(self._membership.staying())
        if mirroring is None:
            return 1
        if mirroring.mode == "nodes":
            return len(set(mirroring.names))
        return nodes if mirroring.mode == "all" else min(mirroring.count, nodes)

    def mirror_nodes(
        self, queue: QueueDefinition, record: MirrorRecord, responsive: Mapping[str, int]
    ) -> list[str]:
        """Where its policy wants replicas. Without the master, if that has to make way.

        `responsive` has the replicas that answer the master, by node. Those with most are kept.
        """
        whole = [mirror.node for mirror in record.heirs(unsynchronised_too=False)]
        returning = [node for node, it in responsive.items() if record.has_lapsed(node, it)]
        held = [*whole, *returning, *record.awaited, *responsive]
        return self._mirrored_on(self.mirroring(queue), record.master.node, held)

    def _mirrored_on(self, mirroring: Mirroring | None, master: str, held: list[str]) -> list[str]:
        if mirroring is None:
            return [master]
        staying = self._membership.staying()
        if mirroring.mode == "all":
            return staying
        named = [n for n in staying if self._membership.name_of(n) in mirroring.names]
        if mirroring.mode == "nodes" and not all(map(self._links.is_gone, named)):
            return named
        eligible = self.eligible()
        kept = [node for node in dict.fromkeys([master, *held]) if node in eligible]
        count = mirroring.count if mirroring.mode == "exactly" else 1
        if len(kept) >= count and not self._membership.has_zones:
            return kept[:count]
        # A mirror makes way for one in another zone only if that will fetch the backlog.
        fixed = kept[: 1 if mirroring.automatic_sync else count]
        return self._spread(fixed, kept + self._spare(kept), count)

    def _named(self, mirroring: Mirroring) -> list[str]:
        name_of = self._membership.name_of
        return [node for node in self.eligible() if name_of(node) in mirroring.names]
