"""Showing that queues have leaders elsewhere, before a node's directory is barred for good.

A leader that was paused or cut off announces itself until it learns of its successor, which may
have confirmed messages on other nodes since. A classic or mirrored queue's record names that
successor. An election leaves no record, so an elected leader has to commit an entry.
"""

import asyncio
from collections.abc import Iterable

from broker.catalog.definitions import QueueDefinition
from broker.hosting.replicas import PROOF_S, STILL_LEADS
from broker.metadata.metadata import Metadata
from broker.peers.calls import Calls
from broker.peers.directory import Directory
from broker.tasks import sliced

ASKED_AT_ONCE = 200


class LeaderProof:
    def __init__(self, calls: Calls, directory: Directory, metadata: Metadata) -> None:
        self._calls = calls
        self._directory = directory
        self._metadata = metadata

    async def covers_elections(self) -> bool:
        """Only a leader knows its voters, so any queue that has them may depend on any node."""
        return await self.covers(q for q in self._metadata.catalog.queues.values() if q.has_voters)

    async def covers(self, queues: Iterable[QueueDefinition]) -> bool:
        """Whether each of them that is durable has a leader that no other has replaced."""
        asked: list[int] = []
        async for queue in sliced([queue for queue in queues if queue.durable]):
            if not self._metadata.is_led(queue.id):
                return False
            # A dormant queue is not woken: a majority at rest rules out a later leader.
            if queue.has_voters and self._directory.has_leader(queue.id):
                asked.append(queue.id)
        for start in range(0, len(asked), ASKED_AT_ONCE):
            if not all(await asyncio.gather(*map(self._ask, asked[start : start + ASKED_AT_ONCE]))):
                return False
        return True

    async def _ask(self, queue_id: int) -> bool:
        if (lead := self._directory.lead(queue_id)) is None:
            return False
        if not self._directory.has_leader(queue_id):  # It has fallen asleep meanwhile.
            return True
        request = STILL_LEADS(queue_id, lead.reign)
        return any((await self._calls.call_each([lead.node], request, timeout_s=PROOF_S)).values())
