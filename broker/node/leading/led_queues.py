"""The queues that this node leads, and the calls that other nodes make on them."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from broker.cluster import wire
from broker.cluster.hosted import HostedReplica
from broker.node.leading import browsing
from broker.node.leading.figures import measure
from broker.node.leading.led_queue import LedQueue
from broker.node.leading.stats import Detail, Query, QueueStats, pack_stats, total
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.replication.roster import Rule

if TYPE_CHECKING:
    from broker.node.node import Node

# Between slices the node goes on with its other work.
_MEASURED_PER_SLICE = 1000


class LedQueues:
    def __init__(self, node: "Node") -> None:
        self._node, self._cluster = node, node.cluster
        self.led: dict[int, LedQueue] = {}
        self._cluster.links.handlers[wire.TO_LEADER] = self._receive
        self._cluster.calls.handlers |= {
            "stats": self._stats,
            "touch": self._touch,
            "delete": lambda queue_id, *conditions: self._find(queue_id).delete(*conditions),
            "drain": lambda queue_id: self._find(queue_id).drain(),
            "see_off": lambda queue_id, stop: self._find(queue_id).see_off(stop),
            "end": self._end,
            "purge": lambda queue_id, *rest: self._find(queue_id).purge(*rest),
            "peek": lambda queue_id, *rest: browsing.peek(self._find(queue_id), *rest),
            "find_dead": lambda queue_id, *rest: browsing.find_dead(self._find(queue_id), *rest),
            "redrive": lambda queue_id, *rest: browsing.redrive(self._find(queue_id), *rest),
            "sync": self._sync,
            "hand_over": self._hand_over,
        }

    def start(self, hosted: HostedReplica) -> None:
        if hosted.group in self._node.catalog.queues:
            led = self.led[hosted.group] = LedQueue(self._node, hosted)
            led.start()

    def stop(self, queue_id: int) -> None:
        if led := self.led.pop(queue_id, None):
            led.stop()

    def _receive(self, node: str, queue_id: int, term: int, message: Sequence[Any]) -> None:
        if (led := self.led.get(queue_id)) and led.term == term:
            led.receive(node, message)

    def _find(self, queue_id: int) -> LedQueue:
        if queue_id not in self.led or queue_id not in self._node.catalog.queues:
            raise Unavailable(f"{self._cluster.label(queue_id)} is changing leader")
        return self.led[queue_id]

    async def _touch(self, queue_id: int, renews_lease: bool, redeclares: bool) -> bytes:
        """Unlike `_stats`, it fails unless the queue is serving, and may count as a use of it."""
        led = self._find(queue_id)
        queue = led.serving()
        if redeclares and queue.redeclare():
            await led.hosted.barrier()
        if renews_lease:
            led.run(queue.lifetime.note_use)
        return pack_stats([measure(led, Detail.COUNTS)])

    async def _end(self, queue_id: int) -> tuple[int, int]:
        """A message number and a letter number that part what the queue holds from what follows."""
        led = self._find(queue_id)
        await led.hosted.barrier()  # A leader that has been replaced would name too low a one.
        queued, letters = led.state.queued, led.state.outbox.numbers
        return queued.last + 1 if queued else 0, letters.last + 1 if letters else 0

    async def _sync(self, queue_id: int, on: bool) -> None:
        hosted = self._find(queue_id).hosted
        if hosted.replica.roster.rule is not Rule.MIRROR and not self._node.catalog.mirroring(
            queue_id
        ):
            raise PreconditionFailed(f"{self._cluster.label(queue_id)} is not mirrored")
        hosted.steward.mirrors.sync_order = on
        hosted.steward.wake()

    async def _hand_over(self, queue_id: int, node: str) -> bool:
        return await self._find(queue_id).hosted.steward.hand_over(node)

    async def measure(self, query: Query) -> list[QueueStats]:
        """The statistics of those of the wanted queues that this node leads."""
        records, known = [], self._node.catalog.queues
        queue_ids = list(self.led) if query.queue_ids is None else query.queue_ids
        for count, queue_id in enumerate(queue_ids, 1):
            if count % _MEASURED_PER_SLICE == 0:
                await asyncio.sleep(0)
            led = self.led.get(queue_id)
            if led and queue_id in known and (not query.skips_empty or led.state.live):
                records.append(measure(led, query.detail))
        return records

    async def _stats(self, *fields: Any) -> bytes:
        query = Query(*fields)
        records = await self.measure(query)
        if query.by_vhost:
            groups = defaultdict(list)
            for record in records:
                groups[record.vhost].append(record)
            records = [total(group, vhost) for vhost, group in groups.items()]
        return pack_stats(records)
