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
    """Who is a mirrored queue's master, and who are its mirrors."""

    version: int
    epoch: int
    master: RecordedReplica
    mirrors: tuple[RecordedReplica, ...]  # Oldest first.
    shut_down: bool = False  # The master left in good order, with nobody synchronised.
    # Replicas that have been dropped, or were synchronised and have a gap to close.
    lapsed: tuple[RecordedReplica, ...] = ()
    incarnation: int = 0  # That of the queue's last repair, whatever its type; see `reign.py`.

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "MirrorRecord":
        record = cls(*fields)
        return record._replace(
            master=RecordedReplica(*record.master),
            mirrors=tuple(map(RecordedReplica._make, record.mirrors)),
            lapsed=tuple(map(RecordedReplica._make, record.lapsed)),
        )

    @property
    def awaited(self) -> dict[str, int]:
        return {mirror.node: mirror.replica_id for mirror in self.mirrors}

    def has_lapsed(self, node: str, replica_id: int) -> bool:
        """Whether it was synchronised, and is not now."""
        return RecordedReplica(node, replica_id, True) in self.lapsed

    def heirs(self, unsynchronised_too: bool) -> list[RecordedReplica]:
        """The mirrors that may be promoted, in order."""
        ranked = sorted(self.mirrors, key=lambda mirror: not mirror.synchronised)
        return [mirror for mirror in ranked if mirror.synchronised or unsynchronised_too]

    def with_mirrors(self, epoch: int, mirrors: Sequence[RecordedReplica]) -> "MirrorRecord":
        return self._next(epoch, self.master, tuple(mirrors))

    def promoting(
        self, heir: RecordedReplica, term: int, stays: Callable[[RecordedReplica], bool]
    ) -> "MirrorRecord":
        """`heir` is master in a new epoch. The master that it replaces is the youngest mirror."""
        others = (r for r in (*self.mirrors, self.master) if r.node != heir.node and stays(r))
        return self._next(max(self.epoch, term) + 1, heir, tuple(others))

    def _next(
        self, epoch: int, master: RecordedReplica, mirrors: tuple[RecordedReplica, ...]
    ) -> "MirrorRecord":
        dropped = [each for each in self.mirrors if each not in mirrors]
        whole = (self.master._replace(synchronised=True), *self.heirs(False))
        lapsed = {each.node: each for each in (*dropped, *self.lapsed, *whole)}
        for each in (master, *mirrors):
            old = lapsed.get(each.node)
            if old and (each is master or each.synchronised or each.replica_id != old.replica_id):
                del lapsed[each.node]
        still_lapsed = tuple(lapsed.values())
        return MirrorRecord(
            self.version + 1, epoch, master, mirrors, False, still_lapsed, self.incarnation
        )
