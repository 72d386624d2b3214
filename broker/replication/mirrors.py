"""The mirror rule: who may lead a mirrored queue, as recorded in the membership group.

A master commits only what every mirror in the record holds. The record changes only by
compare-and-set, and a master stops waiting for a mirror only after its own change removed it.
So a promoted mirror holds all that was committed, and once it has taken its epoch the master
before it waits on it for ever: two masters never both confirm.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class RecordedReplica(NamedTuple):
    node: str
    replica_id: int
    synchronised: bool


class MirrorRecord(NamedTuple):
    version: int
    epoch: int
    master: RecordedReplica
    mirrors: tuple[RecordedReplica, ...]  # Oldest first.
    shut_down: bool = False  # The master left in good order, with nobody synchronised.

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "MirrorRecord":
        version, epoch, master, mirrors, shut_down = fields
        master, *mirrors = (RecordedReplica(*each) for each in (master, *mirrors))
        return cls(version, epoch, master, tuple(mirrors), shut_down)

    @property
    def awaited(self) -> dict[str, int]:
        return {mirror.node: mirror.replica_id for mirror in self.mirrors}

    def heirs(self, unsynchronised_too: bool) -> list[RecordedReplica]:
        """The mirrors that may be promoted, in order."""
        ranked = sorted(self.mirrors, key=lambda mirror: not mirror.synchronised)
        return [mirror for mirror in ranked if mirror.synchronised or unsynchronised_too]

    def with_mirrors(self, epoch: int, mirrors: Sequence[RecordedReplica]) -> "MirrorRecord":
        return MirrorRecord(self.version + 1, epoch, self.master, tuple(mirrors))

    def promoting(
        self, heir: RecordedReplica, term: int, stays: Callable[[RecordedReplica], bool]
    ) -> "MirrorRecord":
        """`heir` is master in a new epoch. The master that it replaces is the youngest mirror."""
        others = (r for r in (*self.mirrors, self.master) if r.node != heir.node and stays(r))
        return MirrorRecord(self.version + 1, max(self.epoch, term) + 1, heir, tuple(others))
