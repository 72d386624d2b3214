"""The replicas of this node with damage that has been found, and that another node may mend.

They go on serving, so nothing else shows that another replica may have the only readable copy of a
message. The heartbeat carries this list. While a group is on it, no other node erases its replica
of that group, and no absent node is given up without force.
"""

from broker.metadata.identity import Identity, IdentityFile
from broker.tasks import Tasks


class UnmendedReplicas:
    """The list is stored, since a restart mends nothing."""

    def __init__(self, identity: Identity, identity_file: IdentityFile, tasks: Tasks) -> None:
        self._identity = identity
        self._identity_file = identity_file
        self._tasks = tasks
        self.groups = set(identity.unmended)

    def add(self, group: int) -> None:
        self._store(self.groups | {group})

    def discard(self, group: int) -> None:
        if group in self.groups:
            self._store(self.groups - {group})

    def _store(self, groups: set[int]) -> None:
        if groups != self.groups:
            self.groups, self._identity.unmended = groups, sorted(groups)
            self._tasks.spawn(self._identity_file.save_or_stop(self._identity))
