"""A node's memory of how far the catalog has come, which outlasts its copy and its restarts.

A node that has stored an index holds no lease short of it, and upholds none (see lease.py). For
each change that is done and that some node lacks, every majority of membership's voters has such a
witness. The catalog's leader sees to that (see spreading.py), and `carry` keeps it so.
"""

import asyncio
from collections.abc import Callable, Sequence

from broker.catalog.catalog import Catalog
from broker.metadata.identity import Identity, IdentityFile
from broker.metadata.shared_state import SharedState
from broker.metadata.spreading import WITNESS
from broker.metadata.voters import Voters
from broker.peers.calls import ROLL_CALL_S, Call, Calls
from broker.protocol.errors import Unavailable

# Answered with the last index of the catalog that a node has applied, or remembers.
REACHED = Call[[], int]("catalog reached")


class Witness:
    def __init__(
        self,
        identity: Identity,
        identity_file: IdentityFile,
        calls: Calls,
        shared: SharedState[Catalog],
        voters: Voters,
        on_later_index: Callable[[], None],
    ) -> None:
        self._identity = identity
        self._identity_file = identity_file
        self._calls = calls
        self._shared = shared
        self._voters = voters
        self._on_later_index = on_later_index
        self._storing = asyncio.Lock()
        self._stored_index = shared.remembered_index = identity.catalog_index
        calls.serve(WITNESS, self._testify)
        calls.serve(REACHED, self._reached)

    async def store(self, wanted: int) -> None:
        """Changes that wait for one write share the next."""
        if wanted <= self._stored_index:
            return
        async with self._storing:
            if self._stored_index < wanted:
                # After a restart the copy may have come from a peer that is behind.
                index = self._identity.catalog_index = max(await self._reached(), wanted)
                await self._identity_file.save_or_stop(self._identity)
                self._stored_index = index

    async def carry(self, old: Sequence[str], new: Sequence[str]) -> None:
        """Before membership's voters change. A majority of the old ones includes a witness, and
        half of the new ones have a node in each of their majorities. Raises Unavailable."""
        reached = await self._calls.call_each(old, REACHED(), timeout_s=ROLL_CALL_S)
        if 2 * len(reached) > len(old):
            request = WITNESS(max(reached.values()))
            stored = await self._calls.call_each(new, request, timeout_s=ROLL_CALL_S)
            if 2 * len(stored) >= len(new):
                return
        raise Unavailable("a change of voters has to wait until they know of the catalog")

    async def _reached(self) -> int:
        return max(self._shared.index, self._identity.catalog_index)

    async def _testify(self, index: int) -> Sequence[str]:
        if index > self._shared.remembered_index:
            self._shared.remembered_index = index
            self._on_later_index()
        await self.store(index)
        return self._voters.latest()
