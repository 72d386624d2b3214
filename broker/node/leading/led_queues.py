"""The queues that this node leads, and the calls that other nodes make on them."""

from collections.abc import Sequence
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

from broker.cluster import wire
from broker.cluster.hosted import HostedReplica
from broker.node.leading import browsing
from broker.node.leading.figures import DEPTHS, field_at, figures_of, is_degraded, lag_of
from broker.node.leading.led_queue import LedQueue
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.replication.roster import Rule

if TYPE_CHECKING:
    from broker.node.node import Node


class Counts(NamedTuple):
    ready: int
    delayed: int
    consumers: int
    letters: int


class LedQueues:
    def __init__(self, node: "Node") -> None:
        self._node, self._cluster = node, node.cluster
        self.led: dict[int, LedQueue] = {}
        self._cluster.links.handlers[wire.TO_LEADER] = self._receive
        self._cluster.calls.handlers |= {
            "count": self._count,
            "describe": self._describe,
            "column": self._column,
            "healthy": self._healthy,
            "depths": self._depths,
            "active": self._active,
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

    async def _count(self, queue_id: int, renews_lease: bool, redeclares: bool) -> Counts:
        led = self._find(queue_id)
        queue = led.serving()
        if redeclares and queue.redeclare():
            await led.hosted.barrier()
        if renews_lease:
            led.run(queue.lifetime.note_use)
        waiting, consumers = queue.backlog.waiting, len(queue.consumers.subscribed)
        letters = len(led.state.outbox) + queue.backlog.deaths_uncommitted
        return Counts(waiting.due_count, len(waiting.delays.pending), consumers, letters)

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

    async def _describe(self, queue_ids: Sequence[int]) -> list[tuple[int, dict[str, Any]]]:
        led = (self.led[queue_id] for queue_id in queue_ids if queue_id in self.led)
        known = self._node.catalog.queues
        return [(q.id, self._replicas(q) | figures_of(q)) for q in led if q.id in known]

    async def _column(self, field: str) -> list[tuple[int, Any]]:
        return [(led.id, field_at(figures_of(led), field)) for led in self.led.values()]

    async def _healthy(self) -> list[int]:
        return [led.id for led in self.led.values() if not is_degraded(led)]

    async def _depths(self) -> list[tuple[str, list[int]]]:
        """Summed for each vhost."""
        sums: dict[str, list[int]] = {}
        for led in self.led.values():
            if led.state.live and (queue := self._node.catalog.queues.get(led.id)):
                before = sums.get(queue.vhost, [0] * len(DEPTHS))
                sums[queue.vhost] = list(map(add, before, led.readings()))
        return list(sums.items())

    async def _active(self, queue_ids: Sequence[int]) -> list[tuple[int, str, int]]:
        """The single active consumer of each of these queues that has one."""
        queues = [(each, self.led[each].queue) for each in queue_ids if each in self.led]
        return [(each, *q.consumers.active) for each, q in queues if q and q.consumers.active]

    def _replicas(self, led: LedQueue) -> dict[str, Any]:
        cluster, replica = self._cluster, led.hosted.replica
        assert replica.leader is not None
        feeds, name_of = replica.leader.feeds, cluster.membership.name_of
        if replica.roster.rule is Rule.MIRROR:
            record = cluster.membership.record_of(cluster.catalog.queues[led.id])
            others = list(record.awaited)
            whole = [mirror.node for mirror in record.mirrors if mirror.synchronised]
        else:
            others = list(feeds)
            whole = replica.leader.successors()
        online = [node for node in others if node in feeds and feeds[node].online]
        return {
            "term": led.term,
            "lags": [0, *(lag_of(led, feeds.get(node)) for node in others)],
            "members": [name_of(node) for node in (cluster.id, *others)],
            "online": [name_of(node) for node in (cluster.id, *online)],
            "synchronised": [
                name_of(n) for n in (cluster.id, *online) if n in (cluster.id, *whole)
            ],
            "syncing": {
                name_of(node): feeds[node].missing
                for node in online
                if feeds[node].may_fetch and feeds[node].missing
            },
        }
