"""The mirror rule: who may lead a mirrored queue, as recorded in the membership group.

A master commits only what every mirror in the record holds. The record changes only by
compare-and-set, and a master stops waiting for a mirror only after its own change removed it.
So a promoted mirror holds all that was committed, and once it has taken its epoch the master
before it waits on it for ever: two masters never both confirm.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Copy(NamedTuple):
    node: str
    replica_id: int
    synchronised: bool


class MirrorRecord(NamedTuple):
    version: int
    epoch: int
    master: Copy
    mirrors: tuple[Copy, ...]  # Oldest first.
    shut_down: bool = False  # The master left in good order, with nobody synchronised.

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "MirrorRecord":
        version, epoch, master, mirrors, shut_down = fields
        return cls(version, epoch, Copy(*master), tuple(Copy(*m) for m in mirrors), shut_down)

    @property
    def awaited(self) -> dict[str, int]:
        return {mirror.node: mirror.replica_id for mirror in self.mirrors}

    def heirs(self, unsynchronised_too: bool) -> list[Copy]:
        """The mirrors that may be promoted, in order."""
        ranked = sorted(self.mirrors, key=lambda mirror: not mirror.synchronised)
        return [mirror for mirror in ranked if mirror.synchronised or unsynchronised_too]

    def with_mirrors(self, epoch: int, mirrors: Sequence[Copy]) -> "MirrorRecord":
        return MirrorRecord(self.version + 1, epoch, self.master, tuple(mirrors))

    def promoting(self, heir: Copy, term: int, stays: Callable[[Copy], bool]) -> "MirrorRecord":
        """`heir` is master in a new epoch. The master that it replaces is the youngest mirror."""
        others = (c for c in (*self.mirrors, self.master) if c.node != heir.node and stays(c))
        return MirrorRecord(self.version + 1, max(self.epoch, term) + 1, heir, tuple(others))
