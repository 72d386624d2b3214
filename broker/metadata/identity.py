"""What a node remembers about itself, in the document `node` of its data directory."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from broker.storage.disk import Disk
from broker.storage.errors import is_shortage
from broker.storage.files import load_document, save_document
from broker.storage.jobs import run_job

logger = logging.getLogger("broker.metadata")

PATH = "node"
RETRY_S = 1.0


@dataclass
class Identity:
    id: str
    name: str
    boot: int = 0  # Rises each time that the node enters service.
    cluster_id: str = ""
    founders: list[Any] = field(default_factory=list)  # (id, name, address, type, zone) of each.
    addresses: list[str] = field(default_factory=list)  # Where the others were last known to be.
    # Every queue up to this id that named this node as a founder has had its replica made. If the
    # files are gone, they were lost, and that replica must never be made again.
    founded_through: int = 0
    unfounded: list[int] = field(default_factory=list)  # But for these, which the disk refused.
    was_reset: bool = False
    catalog_index: int = 0  # How far its catalog had come, where no log may vouch for that.
    runs: list[Any] = field(default_factory=list)  # (run, last stamp) of each; see stamps.py.
    sightings: dict[str, Any] = field(default_factory=dict)  # Each peer's latest `Sighting`.
    unmended: list[int] = field(default_factory=list)  # See hosting/unmended.py.

    @property
    def is_reset_and_alone(self) -> bool:
        return self.was_reset and len(self.addresses) <= 1


class IdentityFile:
    """The file `node` in the data directory."""

    def __init__(self, disk: Disk, on_fatal: Callable[[str], None] = lambda _: None) -> None:
        self._disk = disk
        self._on_fatal = on_fatal
        self._turn = asyncio.Lock()  # Held by a save, across its retries.
        self._writing = asyncio.Lock()  # Held by a write, which outlasts a cancelled save.
        self._is_closed = False

    async def load(self) -> Identity | None:
        fields = await run_job(self._disk, lambda: load_document(self._disk, PATH, ("id", "name")))
        return None if fields is None else Identity(**fields)

    async def save(self, identity: Identity) -> None:
        """Waits out a shortage. Saves land in the order that they were asked for."""
        fields = vars(identity).copy()  # Its collections are replaced, never changed.
        async with self._turn:
            if shortage := await asyncio.shield(self._try_to_write(fields)):
                logger.warning("waiting to write %r: %s", PATH, shortage.strerror)
                while await asyncio.shield(self._try_to_write(fields)):
                    await asyncio.sleep(RETRY_S)

    async def save_or_stop(self, identity: Identity) -> None:
        """For a change that must be durable before anything acts on it. A failure ends the node."""
        try:
            await self.save(identity)
        except OSError as error:
            self._on_fatal(f"cannot write to the data directory: {error}")
            await asyncio.Event().wait()  # Nothing may go on as if it had been saved.

    async def close(self) -> None:
        """Once this returns, no save that was cancelled can overwrite another identity."""
        async with self._writing:
            self._is_closed = True

    async def _try_to_write(self, fields: dict[str, Any]) -> OSError | None:
        """Returns the shortage that prevented it, if any."""
        async with self._writing:
            if self._is_closed:
                return None
            try:
                await run_job(self._disk, lambda: save_document(self._disk, PATH, fields))
            except OSError as error:
                if not is_shortage(error):
                    raise
                return error
            return None
