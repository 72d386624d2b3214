"""The forwarders that this node has to queues, and calls on their leaders."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from random import Random
from typing import Any, TypeVar

from broker.config import Config
from broker.forwarding.forwarder import Forwarder, ask_to_wake
from broker.forwarding.pacing import Pacer
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers import wire
from broker.peers.calls import Calls, Request
from broker.peers.directory import Directory, Lead
from broker.peers.links import Links
from broker.protocol.errors import NotFound, QueueDown, Unavailable
from broker.queues.wire import Recall, parse_from_leader
from broker.turn import Turn

R = TypeVar("R")

RETRY_S = 0.05
HURRIED_AT_ONCE = 400


class Forwarders:
    """Makes a `Forwarder` for each queue that is used from here, and passes it its answers."""

    def __init__(
        self,
        config: Config,
        *,
        links: Links,
        calls: Calls,
        directory: Directory,
        metadata: Metadata,
        turn: Turn,
        random: Random,
        wall_ms: Callable[[], int],
    ) -> None:
        self._config = config
        self._links = links
        self._calls = calls
        self._directory = directory
        self._metadata = metadata
        self._catalog = metadata.catalog
        self.next_serial = itertools.count(1).__next__  # For consumers, settles and chains.
        self._make = partial(
            Forwarder,
            links=links,
            directory=directory,
            metadata=metadata,
            turn=turn,
            random=random,
            next_serial=self.next_serial,
            wall_ms=wall_ms,
            timeout_s=config.publish_timeout_s,
            patience=self._patience,
        )
        self._forwarders: dict[int, Forwarder] = {}
        self.pacer = Pacer()
        links.handlers |= wire.FROM_LEADER.handled_by(self._receive)

    def to(self, queue_id: int) -> Forwarder:
        if (forwarder := self._forwarders.get(queue_id)) is None:
            forwarder = self._make(queue_id)
            if queue_id in self._catalog.queues:
                self._forwarders[queue_id] = forwarder
            else:
                forwarder.on_deleted()
        return forwarder

    def _patience(self, queue_id: int) -> int:
        """How many looks a queue's consumers wait before they ask for an election. Queues with a
        publisher waiting go first, and when there are thousands the rest take turns."""
        return 2 + queue_id % (1 + len(self._forwarders) // HURRIED_AT_ONCE)

    def _receive(self, node: str, queue_id: int, reign: int, array: Sequence[Any]) -> None:
        message = parse_from_leader(array)
        # A node that has just restarted answers a recall before it has a forwarder, or a catalog.
        forwarder = self._forwarders.get(queue_id)
        if forwarder is None and isinstance(message, Recall):
            forwarder = self._make(queue_id)
        if forwarder and forwarder.lead == (node, reign):
            forwarder.receive(message)

    def on_leaders_changed(self, queue_ids: Collection[int]) -> None:
        if len(queue_ids) > len(self._forwarders) and isinstance(queue_ids, dict):
            queue_ids = [queue_id for queue_id in self._forwarders if queue_id in queue_ids]
        for queue_id in queue_ids:
            if forwarder := self._forwarders.get(queue_id):
                forwarder.retarget()
                is_dormant = forwarder.lead and not self._directory.has_leader(queue_id)
                if is_dormant and forwarder.drop_if_idle():
                    del self._forwarders[queue_id]

    def on_deleted(self, queue_id: int) -> None:
        if forwarder := self._forwarders.pop(queue_id, None):
            forwarder.on_deleted()

    def why_unanswered(self, queue_id: int) -> Unavailable:
        queue = self._catalog.queues.get(queue_id)
        if queue and not self._directory.lead(queue_id):
            return self._metadata.diagnosis.why_leaderless(queue)
        return Unavailable(f"{self._metadata.label(queue_id)} did not answer in time")

    async def call_leader(self, request: Request[R], check: Check = lambda: None) -> R:
        """Ask the leader of the queue whose id is the request's first argument.

        It waits out a change of leader. Raises NotFound, QueueDown, or in the end Unavailable.
        """
        queue_id = request.arguments[0]
        loop = asyncio.get_running_loop()
        label = self._metadata.label(queue_id)
        deadline = loop.time() + self._config.operation_timeout_s
        while queue := self._catalog.queues.get(queue_id):
            check()
            try:
                if (lead := self._directory.lead(queue_id)) is None:
                    ask_to_wake(self._links, self._metadata, queue)
                    raise self._metadata.diagnosis.why_leaderless(queue)
                return await self._calls.call(lead.node, request)
            except Unavailable as error:
                if isinstance(error, QueueDown) or loop.time() > deadline:
                    raise
            await self._metadata.changed.until(partial(self._has_moved, queue_id, lead), RETRY_S)
        raise NotFound(f"no {label}")

    def _has_moved(self, queue_id: int, old: Lead | None) -> bool:
        return self._directory.lead(queue_id) not in (None, old)
