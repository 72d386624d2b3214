"""Which nodes should hold a queue, and which should lead it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from broker.catalog.definitions import Mirroring, QueueDefinition
from broker.catalog.names import quoted
from broker.metadata.metadata import Metadata
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import Unavailable
from broker.replication.mirrors import MirrorRecord


class Placement:
    """Chooses nodes by the policies, by who is in reach, and by how many queues each leads."""

    def __init__(
        self, links: Links, directory: Directory, metadata: Metadata, random: Random
    ) -> None:
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._random = random
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._id = links.node_id
        self._declaring = Counter[str]()  # Leaders chosen, and not yet in the directory.

    def eligible(self) -> list[str]:
        return [n for n in self._membership.staying() if self._links.reachable(n)]

    def least_busy(self, nodes: Sequence[str]) -> list[str]:
        """By queues led; this node first among equals."""
        led, own = self._directory.queue_counts, self._id
        return sorted(nodes, key=lambda node: (led[node] + self._declaring[node], node != own))

    def _spare(self, besides: Sequence[str]) -> list[str]:
        spare = [node for node in self.eligible() if node not in besides]
        self._random.shuffle(spare)
        return spare

    @contextmanager
    def place(self, queue: QueueDefinition, leader_name: str | None) -> Iterator[QueueDefinition]:
        """A new queue with its nodes, leader first. It counts as led until the block ends."""
        nodes = self._founders(queue, self._first_leader(queue, leader_name))
        reports = filter(None, map(self._metadata.reports.of, nodes))
        if queue.durable and any("disk" in report.alarms for report in reports):
            raise Unavailable(
                f"no durable queue can be made now: {self._metadata.reports.blocked_reason()}"
            )
        founders = tuple((node, self._links.boot_of(node)) for node in nodes)
        self._declaring[nodes[0]] += 1
        try:
            yield replace(queue, founders=founders, nodes=tuple(nodes))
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
            nodes = [*up, *(n for n in self._membership.staying() if n not in up)][: queue.size]
            if len(up) <= len(nodes) // 2:
                raise Unavailable("a quorum queue needs a majority of its nodes to be up")
            return nodes
        wanted = self._mirrored_on(self._catalog.mirroring_of(queue), leader, [])
        return [
            leader,
            *(node for node in wanted if node != leader and self._links.reachable(node)),
        ]

    def quorum_nodes(self, queue: QueueDefinition) -> list[str]:
        """Its nodes that are staying, and spare ones up to its size."""
        staying = self._membership.staying()
        kept = [node for node in queue.nodes if node in staying][: queue.size]
        return (
            kept + self._spare(kept)[: queue.size - len(kept)] if len(kept) < queue.size else kept
        )

    def mirroring(self, queue: QueueDefinition) -> Mirroring | None:
        """By its policy. Without one, it is mirrored just long enough to get off a leaving node."""
        mirroring = self._catalog.mirroring(queue.id)
        home = self._membership.record_of(queue).master.node
        if mirroring or queue.owner is not None or home in self._membership.staying():
            return mirroring
        return Mirroring("exactly", count=1)

    def replicas_asked(self, queue: QueueDefinition) -> int:
        """How many its policy asks for, of this cluster. A name counts even if no node has it."""
        mirroring = self.mirroring(queue)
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
        return (kept + self._spare(kept) if len(kept) < count else kept)[:count]

    def _named(self, mirroring: Mirroring) -> list[str]:
        name_of = self._membership.name_of
        return [node for node in self.eligible() if name_of(node) in mirroring.names]
