"""The forwarders that this node has to queues, and calls on their leaders."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from broker.cluster import wire
from broker.node.forwarding.forwarder import Forwarder
from broker.node.forwarding.pacing import Pacer
from broker.protocol.errors import NotFound, QueueDown, Unavailable
from broker.queues.wire import RECALL

if TYPE_CHECKING:
    from broker.node.node import Node

RETRY_S = 0.05


class Forwarders:
    def __init__(self, node: "Node") -> None:
        self._node, self._cluster = node, node.cluster
        self._forwarders: dict[int, Forwarder] = {}
        self.pacer = Pacer()
        self._cluster.links.handlers[wire.FROM_LEADER] = self._receive

    def to(self, queue_id: int) -> Forwarder:
        if (forwarder := self._forwarders.get(queue_id)) is None:
            forwarder = Forwarder(self._node, queue_id)
            if queue_id in self._cluster.catalog.queues:
                self._forwarders[queue_id] = forwarder
            else:
                forwarder.on_deleted()
        return forwarder

    def _receive(self, node: str, queue_id: int, term: int, message: Sequence[Any]) -> None:
        # A node that has just restarted answers a recall before it has a forwarder, or a catalog.
        forwarder = self._forwarders.get(queue_id)
        if forwarder is None and message[0] == RECALL:
            forwarder = Forwarder(self._node, queue_id)
        if forwarder and forwarder.lead == (node, term):
            forwarder.receive(message)

    def on_leader_changed(self, queue_id: int) -> None:
        if forwarder := self._forwarders.get(queue_id):
            forwarder.retarget()

    def on_deleted(self, queue_id: int) -> None:
        if forwarder := self._forwarders.pop(queue_id, None):
            forwarder.on_deleted()

    async def call_leader(
        self, queue_id: int, name: str, *arguments: object, check: Callable[[], None] = lambda: None
    ) -> Any:
        """Waits out a change of leader. Raises NotFound, QueueDown, or Unavailable in the end."""
        cluster, loop = self._cluster, asyncio.get_running_loop()
        label, deadline = cluster.label(queue_id), loop.time() + cluster.config.operation_timeout_s
        while queue := cluster.catalog.queues.get(queue_id):
            check()
            try:
                if (lead := cluster.directory.lead(queue_id)) is None:
                    raise cluster.health.why_leaderless(queue)
                return await cluster.calls.call(lead.node, name, queue_id, *arguments)
            except Unavailable as error:
                if isinstance(error, QueueDown) or loop.time() > deadline:
                    raise
            if lead:
                await asyncio.sleep(RETRY_S)
            else:
                await cluster.changed.until(lambda: cluster.directory.lead(queue_id), RETRY_S)
        raise NotFound(f"no {label}")
