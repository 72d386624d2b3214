"""How far each node's data directory has got, so that an older copy of one can be told from it.

A directory cannot know that it is out of date. Only its peers can, so each node keeps a counter,
its stamp, and raises it at each start and soon after its replicas have written. A stamp is
announced once it is durable, and peers store it and pass it on. A directory that lacks a stamp
which was announced has therefore lost something.

Two copies of a directory would count through the same stamps, so each stamp belongs to a run, which
is one life of a process and has a random id. A directory lists its runs, each with its last stamp.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from broker.metadata.identity import Identity, IdentityFile
from broker.peers import wire
from broker.peers.links import Links

logger = logging.getLogger("broker.metadata")

# The least time between two stamps, and so the most that a copy can lag by unnoticed.
INTERVAL_S = 0.25
RUNS_MAX = 100


class Sighting(NamedTuple):
    run: str
    stamp: int
    address: str

    def is_within(self, runs: Sequence[Sequence[Any]]) -> bool:
        """Whether a directory with these earlier runs has all that was written by then."""
        for run, last_stamp in runs:
            if run == self.run:
                return bool(self.stamp <= last_stamp)
        return len(runs) == RUNS_MAX and self.stamp < runs[0][1]  # Too old to be listed.


class Stamps:
    """Raises this node's stamp as it writes, and remembers its peers' stamps."""

    def __init__(
        self,
        run: str,
        address: str,
        identity: Identity,
        file: IdentityFile,
        links: Links,
        was_removed: Callable[[str], bool],
    ) -> None:
        self.run = run
        self.earlier_runs = identity.runs
        self._address = address
        self._identity = identity
        self._file = file
        self._links = links
        self._was_removed = was_removed
        self._stamp = self._durable_stamp = identity.runs[-1][1] + 1 if identity.runs else 1
        self._has_written = False
        self._due = asyncio.Event()
        links.handlers |= wire.STAMPS.handled_by(self._on_stamps)

    def begin(self) -> None:
        """Put this run in the identity, which the caller must save before any link is made."""
        self._identity.runs = [*self.earlier_runs, (self.run, self._stamp)][-RUNS_MAX:]

    def sighting_of(self, node: str) -> Sighting | None:
        return Sighting(*seen) if (seen := self._identity.sightings.get(node)) else None

    def on_written(self) -> None:
        self._has_written = True
        if self._links.peers:  # A node alone has nobody to tell.
            self._due.set()

    def on_linked(self, node: str) -> None:
        self._links.send(node, wire.STAMPS(self._identity.sightings | self._own()))
        if self._has_written:
            self._due.set()

    def _own(self) -> dict[str, Sighting]:
        return {self._identity.id: Sighting(self.run, self._durable_stamp, self._address)}

    def _on_stamps(self, sender: str, sightings: Mapping[str, Sequence[Any]]) -> None:
        known = {
            n: seen for n, seen in self._identity.sightings.items() if not self._was_removed(n)
        }
        for node, fields in sightings.items():
            seen = Sighting(*fields)
            before = self.sighting_of(node)
            if node == self._identity.id or self._was_removed(node) or seen == before:
                continue
            if node == sender or before is None or seen.stamp > before.stamp:
                known[node] = seen
                self._due.set()
        self._identity.sightings = known

    async def keep(self) -> None:
        while True:
            await self._due.wait()
            await self.save()
            await asyncio.sleep(INTERVAL_S)

    async def save(self) -> None:
        """Store what peers have announced, and announce a new stamp if replicas have written."""
        self._due.clear()
        if self._has_written:
            self._has_written = False
            self._stamp += 1
            self.begin()
        stamp = self._stamp
        try:
            await self._file.save(self._identity)
        except OSError as error:  # Nothing rests on a stamp that was never announced.
            logger.debug("cannot save this node's stamp: %s", error)
            self._due.set()
            return
        if stamp > self._durable_stamp:
            self._durable_stamp = stamp
            self._links.broadcast(wire.STAMPS(self._own()))
