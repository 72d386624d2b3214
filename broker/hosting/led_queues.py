"""The queues that this node leads, and the calls that any node makes on them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from broker.catalog.definitions import QueueDefinition
from broker.hosting.dormant import DormantReplicas, Woken
from broker.hosting.figures import Figures
from broker.hosting.hosted import HostedReplica
from broker.hosting.led_queue import LedQueue
from broker.hosting.rows import Row
from broker.hosting.stats import Detail, Query, QueueStats, pack_stats, total, unpack_stats
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.protocol.errors import Unavailable
from broker.protocol.message import Message
from broker.queues.filters import Filter
from broker.queues.jobs import backups, browsing, clearing, handover
from broker.queues.jobs.browsing import Found, Peeked
from broker.queues.jobs.clearing import Rounds
from broker.queues.jobs.host import JobHost, serving
from broker.queues.marks import Mark
from broker.tasks import sliced

STATS = Call[[Sequence[Any]], list[QueueStats]]("stats", pack_stats, unpack_stats)
# The first argument of each of the others is a queue's id. Their handlers name the rest.
TOUCH = Call[[int, bool, bool], list[QueueStats]]("touch", pack_stats, unpack_stats)
END = Call[[int, Rounds | None], tuple[Rounds | None, int, int, int]]("end")
PURGE = Call[[int, int, int, int, int], tuple[int, int, int]]("purge")
DRAIN = Call[[int], int]("drain")
COUNT_STUCK = Call[[int, int, bool], int | None]("count_stuck")
DELETE = Call[[int, bool, bool], int]("delete")
PEEK = Call[[int, int, int, Filter], tuple[list[Peeked], int | None]](
    "peek", decode=lambda step: ([*map(Peeked._make, step[0])], step[1])
)
FIND_DEAD = Call[[int, int, int | None, int, Filter], Found]("find_dead", decode=Found._make)
FIND_MATCHING = Call[[int, int, int | None, Filter], tuple[int, Sequence[int], int, int]](
    "find_matching"
)
DISCARD = Call[[int, int, Sequence[int]], int]("discard")
READ_FOR_BACKUP = Call[[int, int | None, int, int | None, bool], backups.Step]("read_for_backup")
BEGIN_RESTORE = Call[[int, bytes, bool], int]("begin_restore")
LOAD_BACKUP = Call[[int, bytes, int, Sequence[Message], Sequence[Mark], Sequence[Any]], None](
    "load_backup"
)
REDRIVE = Call[[int, int, Sequence[int]], int]("redrive")
NEXT_WAITING = Call[[int], tuple[int, list[int]]]("next_waiting")
LIST_DELAYED = Call[[int, int], tuple[int, list[tuple[int, int]]]]("list_delayed")
READ_WAITING = Call[[int, int, Sequence[int]], list[Message | None]]("read_waiting")
REMOVE_WAITING = Call[[int, int, Sequence[int]], None]("remove_waiting")

P = ParamSpec("P")
R = TypeVar("R")


class LedQueues:
    """Starts a `LedQueue` for each term that a replica here leads, and passes messages to it."""

    def __init__(
        self,
        make: Callable[[HostedReplica, Woken | None, Callable[[], bool]], LedQueue],
        dormant: DormantReplicas,
        directory: Directory,
        links: Links,
        calls: Calls,
        metadata: Metadata,
        replicas_asked: Callable[[QueueDefinition], int],
        wall_ms: Callable[[], int],
    ) -> None:
        self._id = links.node_id
        self._links = links
        self._make = make
        self._dormant = dormant
        self._directory = directory
        self._metadata = metadata
        self._catalog = metadata.catalog
        self.figures = Figures(links, directory, metadata, replicas_asked, wall_ms)
        self.led: dict[int, LedQueue] = {}
        self._held: list[tuple[str, object, int, int, Sequence[Any]]] = []  # Each with its link.
        links.handlers |= wire.TO_LEADER.handled_by(self._receive)
        calls.serve(STATS, self._stats)
        calls.serve(TOUCH, self._touch)
        calls.serve(END, self._by_id(clearing.end_of))
        calls.serve(PURGE, self._purge)
        calls.serve(DRAIN, self._by_id(clearing.drain))
        calls.serve(COUNT_STUCK, self._count_stuck)
        calls.serve(DELETE, self._by_id(clearing.delete))
        calls.serve(PEEK, self._by_id(browsing.peek))
        calls.serve(FIND_DEAD, self._by_id(browsing.find_dead))
        calls.serve(REDRIVE, self._by_id(browsing.redrive))
        calls.serve(FIND_MATCHING, self._by_id(browsing.find_matching))
        calls.serve(DISCARD, self._by_id(browsing.discard))
        calls.serve(READ_FOR_BACKUP, self._by_id(backups.read))
        calls.serve(BEGIN_RESTORE, self._by_id(backups.begin))
        calls.serve(LOAD_BACKUP, self._by_id(backups.load))
        calls.serve(NEXT_WAITING, self._by_id(handover.next_waiting))
        calls.serve(LIST_DELAYED, self._by_id(handover.list_delayed))
        calls.serve(READ_WAITING, self._by_id(handover.read))
        calls.serve(REMOVE_WAITING, self._by_id(handover.remove))

    def start(self, hosted: HostedReplica) -> None:
        if hosted.group in self._catalog.queues:
            woken = self._dormant.resumed_by(hosted)
            led = self.led[hosted.group] = self._make(hosted, woken, lambda: bool(self._held))
            led.start()

    def stop(self, queue_id: int) -> None:
        if led := self.led.pop(queue_id, None):
            led.stop()

    def _receive(self, node: str, queue_id: int, reign: int, message: Sequence[Any]) -> None:
        """A node that has been away may have limits that were lifted meanwhile, and would drop
        what it had just confirmed. So its queues hear nothing until it has caught up."""
        if self._held or self._metadata.lease.is_behind:
            self._held.append((node, self._links.peers.get(node), queue_id, reign, message))
        else:
            self._pass_on(node, queue_id, reign, message)

    def release_held(self) -> None:
        """Call it once the leaders have been told of the catalog's changes."""
        if not self._held or self._metadata.lease.is_behind or self._catalog.has_work_left:
            return
        held, self._held = self._held, []
        for node, link, queue_id, reign, message in held:
            if link is self._links.peers.get(node):  # What a lost link carried is sent again.
                self._pass_on(node, queue_id, reign, message)

    def _pass_on(self, node: str, queue_id: int, reign: int, message: Sequence[Any]) -> None:
        if (led := self.led.get(queue_id)) and led.reign == reign:
            led.run(led.receive, node, message)
        else:  # Its sender tells the next leader everything again.
            self._dormant.wake(queue_id)

    def find(self, queue_id: int) -> LedQueue:
        if queue_id not in self.led or queue_id not in self._catalog.queues:
            self._dormant.wake(queue_id)
            raise Unavailable(f"{self._metadata.label(queue_id)} is changing leader")
        if self._held:  # A call must not overtake what is held: a deletion would miss a reject.
            raise Unavailable(f"{self._metadata.label(queue_id)} is on a node that is catching up")
        self.led[queue_id].is_used = True
        return self.led[queue_id]

    def _by_id(self, job: Callable[Concatenate[JobHost, P], R]) -> Callable[Concatenate[int, P], R]:
        return lambda queue_id, /, *args, **kwargs: job(self.find(queue_id), *args, **kwargs)

    async def _purge(
        self, queue_id: int, incarnation: int, token: int, stop: int, letters_stop: int
    ) -> tuple[int, int, int]:
        led = self.find(queue_id)
        return await clearing.purge(led, led.mover, incarnation, token, stop, letters_stop)

    async def _count_stuck(self, queue_id: int, stop: int, is_first: bool) -> int | None:
        led = self.find(queue_id)
        return await clearing.count_stuck(led, led.mover, stop, is_first)

    async def _touch(self, queue_id: int, is_use: bool, redeclares: bool) -> list[QueueStats]:
        """Unlike `_stats`, it fails unless the queue is serving, and may count as a use of it."""
        led = self.find(queue_id)
        queue = serving(led)
        if redeclares and queue.redeclare():
            await led.barrier()
        if is_use:
            led.run(queue.lifetime.note_use)
        return [self.figures.measure(led, Detail.COUNTS)]

    async def measure(self, query: Query) -> list[QueueStats]:
        """The statistics of those of the wanted queues that this node leads or keeps."""
        records = []
        rows, wanted = self._dormant.rows, query.queue_ids
        async for queue_id in sliced({**self.led, **rows} if wanted is None else wanted):
            if (queue := self._catalog.queues.get(queue_id)) is None:
                continue
            if led := self.led.get(queue_id):
                if led.state.live or not query.skips_empty:
                    records.append(self.figures.measure(led, query.detail))
            elif (row := rows.get(queue_id)) and (
                (row.summary.counts.messages or not query.skips_empty)
                and self._keeps(queue_id, row, is_asked=wanted is not None)
            ):
                records.append(self.figures.measure_dormant(queue, row, query.detail))
        return records

    def _keeps(self, queue_id: int, row: Row, is_asked: bool) -> bool:
        """In a partial partition, the node that asks may have chosen another keeper than this."""
        lead = self._directory.lead(queue_id)
        if lead is None or lead.node == self._id:
            return lead is not None
        return is_asked and lead.reign == row.rest_reign

    async def _stats(self, fields: Sequence[Any]) -> list[QueueStats]:
        query = Query(*fields)
        records = await self.measure(query)
        if not query.by_vhost:
            return records
        groups = defaultdict(list)
        for record in records:
            groups[record.vhost].append(record)
        return [total(group, vhost) for vhost, group in groups.items()]
