"""The replicas of this node in which the scrub has found damage, and has yet to mend it.

They go on serving, so nothing else shows that another node may have the only readable copy of a
message. The heartbeat carries this list, and that node is not given up meanwhile.
"""

from collections.abc import Iterable

from broker.metadata.identity import Identity, IdentityFile
from broker.tasks import Tasks


class UnmendedReplicas:
    """The list is stored, since a restart mends nothing."""

    def __init__(self, identity: Identity, identity_file: IdentityFile, tasks: Tasks) -> None:
        self._identity = identity
        self._identity_file = identity_file
        self._tasks = tasks
        self.peers_by_group: dict[int, list[str]] = dict(identity.unmended)

    def add(self, group: int, peers: Iterable[str]) -> None:
        """A peer stays listed after it has left the roster, since it may still have its files."""
        before = self.peers_by_group.get(group)
        self.peers_by_group[group] = after = sorted({*peers, *(before or ())})
        if after != before:
            self._store()

    def discard(self, group: int) -> None:
        if self.peers_by_group.pop(group, None) is not None:
            self._store()

    def _store(self) -> None:
        self._identity.unmended = sorted(self.peers_by_group.items())
        self._tasks.spawn(self._identity_file.save_or_stop(self._identity))
