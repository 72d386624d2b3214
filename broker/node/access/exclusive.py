"""The exclusive queues of this node's clients, which go when their connection does."""

from typing import TYPE_CHECKING

from broker.catalog import commands
from broker.catalog.definitions import Owner, QueueDefinition
from broker.node.access.session import Session

if TYPE_CHECKING:
    from broker.node.node import Node


class ExclusiveQueues:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._owned: dict[int, list[int]] = {}  # Queue ids, by session.

    def owner_for(self, session: Session) -> Owner:
        node = self._node
        return Owner(session.client_id, node.id, node.cluster.identity.boot, session.serial)

    def is_from_here(self, owner: Owner) -> bool:
        return (owner.node, owner.boot) == (self._node.id, self._node.cluster.identity.boot)

    def is_connected(self, owner: Owner) -> bool:
        return owner.session in self._owned or any(
            session.serial == owner.session for session in self._node.sessions
        )

    def adopt(self, session: Session, queue: QueueDefinition) -> None:
        if queue.owner is not None:
            others = (each for each in self._owned_by(session) if each != queue.id)
            self._owned[session.serial] = [*others, queue.id]
            if session.closed:
                self.on_session_closed(session)

    def _owned_by(self, session: Session) -> list[int]:
        queues = self._node.catalog.queues
        return [each for each in self._owned.get(session.serial, ()) if each in queues]

    async def finish_session(self, session: Session) -> None:
        """Close it, and wait for its queues to go, so that their names are free."""
        owned, node = self._owned_by(session), self._node
        session.close()
        for queue_id in owned:
            if queue_id in node.catalog.queues:
                await node.insist(commands.delete_queue(queue_id, self.owner_for(session)), tries=1)

    def on_session_closed(self, session: Session) -> None:
        for queue_id in self._owned_by(session):
            command = commands.delete_queue(queue_id, self.owner_for(session))
            self._node.spawn(self._node.insist(command))
        self._owned.pop(session.serial, None)
