"""The membership group's state: the cluster's nodes, and each mirrored queue's record.

A node's record says what should be. Each group's leader brings its own roster into line with it
(see control/reconciler.py), so a join or a removal needs nobody to see it through.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from broker.catalog.definitions import Mirroring, QueueDefinition
from broker.catalog.names import quoted
from broker.metadata import zones
from broker.protocol.errors import NotFound, PreconditionFailed, Unavailable
from broker.records import Record, UnknownKind, members_of
from broker.replication.mirrors import MirrorRecord, RecordedReplica
from broker.replication.reign import reign_of
from broker.replication.roster import FOUNDER


class NodeRecord(NamedTuple):
    name: str
    address: str
    type: str  # "disc" or "ram"
    leaving: bool = False
    zone: str = ""


class Command(Record):
    """Any change of the membership group's state."""


class Noop(Command):
    kind = "noop"


class Join(Command):
    kind = "join"
    node: str
    name: str
    address: str
    type: str
    zone: str = ""
    replaces: str | None = None  # The namesake that was vetted, or "". Format 1 replaces any.


class UpdateNode(Command):
    kind = "update"
    node: str
    changes: dict[str, Any]  # By the names of `NodeRecord`'s fields.


class RemoveNode(Command):
    kind = "remove"
    node: str


class SwapRecord(Command):
    """Compare-and-set. It results in whether the record now stands, or in None if its catalog
    index is too old to show that the queue still exists."""

    kind = "swap_record"
    queue_id: int
    record: Sequence[Any]  # The fields of a `MirrorRecord`.
    catalog_index: int = 0  # One at which the queue existed.


class DropRecords(Command):
    kind = "drop_records"
    queue_ids: Sequence[int]
    catalog_index: int = 0  # One by which they had been deleted.


_COMMANDS = members_of(Command)


def last_disc_node(name: str) -> PreconditionFailed:
    return PreconditionFailed(f"node {quoted(name)} is the last disc node: make another one first")


class Membership:
    """A state machine, which every node feeds the same commands."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.removed: dict[str, str] = {}  # Names, by the ids that may never return.
        self.mirrors: dict[int, MirrorRecord] = {}
        self._dropped_at = 0  # Every dropped record's queue was deleted by this catalog index.
        self.nodes_version = 0  # Local to this node.
        self._changed_queues: dict[int, None] = {}

    def bootstrap(self, founders: Sequence[Any]) -> None:
        self.nodes = {
            node: NodeRecord(name, address, node_type, False, *zone)
            for node, name, address, node_type, *zone in founders
        }

    def addresses(self) -> dict[str, str]:
        return {node: record.address for node, record in self.nodes.items()}

    def was_removed(self, node: str) -> bool:
        return node in self.removed

    def name_of(self, node: str) -> str:
        return self.nodes[node].name if node in self.nodes else self.removed.get(node, node)

    def find(self, name: str) -> str:
        for node, record in self.nodes.items():
            if record.name == name:
                return node
        raise NotFound(f"no node {quoted(name)} in this cluster")

    def staying(self, of_type: str | None = None) -> list[str]:
        return [n for n, r in self.nodes.items() if not r.leaving and of_type in (None, r.type)]

    @property
    def has_zones(self) -> bool:
        return any(record.zone for record in self.nodes.values())

    def zone_of(self, node: str) -> Hashable:
        record = self.nodes.get(node)
        return record.zone if record and record.zone else (node,)

    def voters_among(self, nodes: Collection[str]) -> Collection[str]:
        """Those of them that vote on the catalog and on membership. The others follow."""
        return zones.voters_among(nodes, self.zone_of) if self.has_zones else nodes

    def electorates(self) -> list[Collection[str]]:
        """The voters and, if some nodes are leaving, those that will vote once they have left.
        The others may have completed a removal without this node's hearing of it."""
        staying = self.staying()
        later = [self.voters_among(staying)] if 0 < len(staying) < len(self.nodes) else []
        return [self.voters_among(self.nodes), *later]

    def record_of(self, queue: QueueDefinition) -> MirrorRecord:
        """Until its first change, a queue's record is implied by its founders."""
        if stored := self.mirrors.get(queue.id):
            return stored
        master, *mirrors = (RecordedReplica(node, FOUNDER, True) for node, _ in queue.founders)
        return MirrorRecord(0, 1, master, tuple(mirrors))

    def recorded_incarnation(self, queue_id: int) -> int:
        record = self.mirrors.get(queue_id)
        return record.incarnation if record else 0

    def recorded_reign(self, queue_id: int) -> int:
        record = self.mirrors.get(queue_id)
        return reign_of(record.incarnation, record.epoch) if record else 0

    def take_changed_queues(self) -> list[int]:
        changed = self._changed_queues
        self._changed_queues = {}
        return list(changed)

    def apply(self, index: int, command: Sequence[Any]) -> Any:
        kind, *fields = command
        if kind not in _COMMANDS:
            raise UnknownKind(kind)
        match _COMMANDS[kind](*fields):
            case Noop():
                return None
            case SwapRecord(queue_id, record, catalog_index):
                return self._swap_record(queue_id, MirrorRecord.decode(record), catalog_index)
            case DropRecords(queue_ids, catalog_index):
                self._dropped_at = max(self._dropped_at, catalog_index)
                for queue_id in queue_ids:
                    self.mirrors.pop(queue_id, None)
                return None
            case Join(node, name, address, node_type, zone, replaces):
                self._join(node, NodeRecord(name, address, node_type, zone=zone), replaces)
            case UpdateNode(node, changes):
                self._update(node, changes)
            case RemoveNode(node):
                if node in self.nodes:
                    self.removed[node] = self.nodes.pop(node).name
        self.nodes_version += 1
        return None

    def _swap_record(self, queue_id: int, record: MirrorRecord, catalog_index: int) -> bool | None:
        """A replica that a repair gave up can never write the record again."""
        current = self.mirrors.get(queue_id)
        # A dropped record looks like one that never changed, so a replaced master could win its
        # queue back, and confirm messages after a deletion that found the queue empty.
        if current is None and catalog_index < self._dropped_at:
            return None
        version, incarnation = (current.version, current.incarnation) if current else (0, 0)
        if record.version == version + 1 and record.incarnation >= incarnation:
            self.mirrors[queue_id] = record
            self._changed_queues[queue_id] = None
        return self.mirrors.get(queue_id) == record

    def _join(self, node: str, record: NodeRecord, replaces: str | None) -> None:
        if node in self.removed:
            raise PreconditionFailed("that node was removed: erase its data directory first")
        # A namesake is the same machine with its disk wiped, so it takes the old one's place.
        for other in [n for n, r in self.nodes.items() if r.name == record.name and n != node]:
            if replaces not in (None, other):
                raise Unavailable(f"another node has joined as {quoted(record.name)} meanwhile")
            self.removed[other] = self.nodes.pop(other).name
            record = record if self.staying("disc") else record._replace(type="disc")
        self.nodes.setdefault(node, record)

    def _update(self, node: str, changes: dict[str, Any]) -> None:
        if node not in self.nodes:
            raise NotFound("that node is no longer in the cluster")
        record = self.nodes[node]._replace(**changes)
        if (record.leaving or record.type != "disc") and self.staying("disc") == [node]:
            raise last_disc_node(record.name)
        self.nodes[node] = record

    def dump(self) -> Any:
        mirrors = list(self.mirrors.items())
        return [self.nodes.copy(), self.removed.copy(), mirrors, self._dropped_at]

    def load(self, state: Any) -> None:
        nodes, removed, mirrors, *dropped_at = state  # Format 1 lacks the last.
        self._dropped_at = dropped_at[0] if dropped_at else 0
        self.nodes = {node: NodeRecord(*fields) for node, fields in nodes.items()}
        self.removed = dict(removed)
        self.mirrors = {queue_id: MirrorRecord.decode(fields) for queue_id, fields in mirrors}
        self._changed_queues |= dict.fromkeys(self.mirrors)
        self.nodes_version += 1


def heirs_of(record: MirrorRecord, mirroring: Mirroring | None) -> list[RecordedReplica]:
    """The mirrors that the policy lets take over, in order."""
    if mirroring is None:
        return record.heirs(unsynchronised_too=False)
    if record.shut_down:
        return record.heirs(mirroring.promote_unsynced_on_shutdown)
    return record.heirs(mirroring.promote_unsynced_on_failure)
