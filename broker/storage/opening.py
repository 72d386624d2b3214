"""Opening a replica whose newest changes may be in the journal. Blocking."""

from broker.storage.disk import Disk
from broker.storage.errors import Damaged
from broker.storage.journal_files import JOURNAL
from broker.storage.manifest import Manifest
from broker.storage.memory_store import AnyStore
from broker.storage.pending import Pending
from broker.storage.salvage import Journalled, Restate
from broker.storage.store import Store


def open_store(disk: Disk, path: str, pending: Pending | None, segment_bytes_max: int) -> AnyStore:
    """Raises Damaged or NewerFormat."""
    if pending and pending.is_in_doubt:
        raise Damaged(JOURNAL, f"it may have lost changes to {path}")
    # A spill that failed late may have left a directory. A durable one is whole, and may be ahead.
    if pending and pending.memory and not (pending.memory.manifest.durable and disk.exists(path)):
        return pending.memory

    def verify(own: Manifest) -> None:
        if pending and (pending.replica_id != own.replica_id or pending.start > own.position):
            raise Damaged(path, "changes to it are in neither its files nor the journal")

    return Store.open(disk, path, segment_bytes_max=segment_bytes_max, verify=verify)


def salvage_store(
    disk: Disk, path: str, pending: Pending | None, segment_bytes_max: int, restate: Restate
) -> Store:
    """The result holds all that could be read, so the journal is to forget the replica."""
    pending = pending or Pending(path, 0)
    if pending.memory and not disk.exists(path):
        pending.memory.spill()
    journalled = Journalled(pending.end, *pending.for_salvage())
    return Store.salvage(
        disk, path, segment_bytes_max=segment_bytes_max, restate=restate, journalled=journalled
    )
