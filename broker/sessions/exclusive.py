"""The exclusive queues of this node's clients, which go when their connection does."""

import asyncio
from contextlib import suppress

from broker.catalog.definitions import Owner, QueueDefinition
from broker.control.reaper import Reaper
from broker.metadata.metadata import Metadata
from broker.protocol.errors import Unavailable
from broker.sessions.session import Session
from broker.tasks import Tasks

RETRY_S = 1.0


class ExclusiveQueues:
    """Knows which session owns which exclusive queue, and deletes them when it closes."""

    def __init__(self, metadata: Metadata, reaper: Reaper, tasks: Tasks) -> None:
        self._identity = metadata.identity
        self._catalog = metadata.catalog
        self._reaper = reaper
        self._tasks = tasks
        self._owned: dict[int, list[int]] = {}  # Queue ids, by session.

    def enrol(self, session: Session) -> Owner:
        """Before it asks for a queue. Returns the owner that the queue is to name."""
        if not session.closed:
            self._owned.setdefault(session.serial, [])
        return self._owner_for(session)

    def on_defined(self, queue: QueueDefinition) -> None:
        """A declare can take effect though its answer is lost, so the catalog has the last word."""
        if queue.owner is None or not self.is_from_here(queue.owner):
            return
        if (owned := self._owned.get(queue.owner.session)) is None:
            self._tasks.spawn(self._delete(queue.id, queue.owner))
        elif queue.id not in owned:
            owned.append(queue.id)

    def _owner_for(self, session: Session) -> Owner:
        return Owner(session.client_id, self._identity.id, self._identity.boot, session.serial)

    def is_from_here(self, owner: Owner) -> bool:
        return (owner.node, owner.boot) == (self._identity.id, self._identity.boot)

    def is_connected(self, owner: Owner) -> bool:
        return owner.session in self._owned

    def adopt(self, session: Session, queue: QueueDefinition) -> None:
        if queue.owner is not None:
            others = (each for each in self._owned_by(session) if each != queue.id)
            self._owned[session.serial] = [*others, queue.id]
            if session.closed:
                self.on_session_closed(session)

    def _owned_by(self, session: Session) -> list[int]:
        queues = self._catalog.queues
        return [each for each in self._owned.get(session.serial, ()) if each in queues]

    async def finish_session(self, session: Session) -> None:
        """Close it, and wait for its queues to go, so that their names are free."""
        owned = self._owned_by(session)
        session.close()
        for queue_id in owned:
            await self._try_to_delete(queue_id, self._owner_for(session))

    def on_session_closed(self, session: Session) -> None:
        for queue_id in self._owned_by(session):
            self._tasks.spawn(self._delete(queue_id, self._owner_for(session)))
        self._owned.pop(session.serial, None)

    async def _delete(self, queue_id: int, owner: Owner) -> None:
        while not await self._try_to_delete(queue_id, owner):
            await asyncio.sleep(RETRY_S)

    async def _try_to_delete(self, queue_id: int, owner: Owner) -> bool:
        if (queue := self._catalog.queues.get(queue_id)) is None:
            return True
        with suppress(Unavailable):
            return not await self._reaper.delete(queue._replace(owner=owner))
        return False
