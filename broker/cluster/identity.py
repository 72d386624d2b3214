"""What a node remembers about itself, in the document `node` of its data directory."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from broker.storage.disk import Disk
from broker.storage.files import load_document, save_document
from broker.storage.jobs import run_job

PATH = "node"


@dataclass
class Identity:
    id: str
    name: str
    boot: int = 0  # Rises each time that the node enters service.
    cluster_id: str = ""
    founders: list[Any] = field(default_factory=list)  # (id, name, address, type) of each.
    addresses: list[str] = field(default_factory=list)  # Where the others were last known to be.
    # Every queue up to this id that named this node as a founder has had its replica made. If the
    # files are gone, they were lost, and that replica must never be made again.
    founded_through: int = 0
    was_reset: bool = False


class IdentityFile:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._lock = asyncio.Lock()

    async def load(self) -> Identity | None:
        fields = await run_job(self._disk, lambda: load_document(self._disk, PATH, ("id", "name")))
        return None if fields is None else Identity(**fields)

    async def save(self, identity: Identity) -> None:
        # Shielded: a cancelled save must keep the lock until its job is over.
        await asyncio.shield(self._save(identity))

    async def _save(self, identity: Identity) -> None:
        async with self._lock:
            fields = vars(identity).copy()  # Its lists are replaced, never changed.
            await run_job(self._disk, lambda: save_document(self._disk, PATH, fields))
