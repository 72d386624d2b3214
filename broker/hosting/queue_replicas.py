"""Keeps this node's queue replicas in line with the catalog."""

import asyncio
import heapq
from collections.abc import Callable

from broker.catalog.definitions import QueueDefinition
from broker.hosting.dormant import DormantReplicas
from broker.hosting.replicas import Replicas
from broker.hosting.rows import Row, Summary, Whole, compact
from broker.hosting.stores import Stores
from broker.metadata.identity import IdentityFile
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.wire import Report
from broker.replication.roster import FOUNDER, Member, Roster, Rule
from broker.storage.errors import is_shortage
from broker.storage.memory_store import AnyStore
from broker.storage.replay import DURABLE
from broker.tasks import Tasks, stop_if_it_fails

BATCH_MAX = 64
DORMANT_BATCH_MAX = 1000  # Of those that need no disk job of their own.
# With more queues than this waiting, as after an import, new ones begin dormant.
FOUNDED_AWAKE_MAX = 500
RETRY_S = 5.0


class QueueReplicas:
    """Opens, founds and deletes the replicas of queues, a batch at a time."""

    def __init__(
        self,
        replicas: Replicas,
        dormant: DormantReplicas,
        stores: Stores,
        metadata: Metadata,
        identity_file: IdentityFile,
        tasks: Tasks,
        found_asleep: Callable[[QueueDefinition], Summary | None],
        on_fatal: Callable[[str], None],
    ) -> None:
        self._replicas = replicas
        self._dormant = dormant
        self._stores = stores
        self._found_asleep = found_asleep
        self._metadata = metadata
        self._catalog = metadata.catalog
        self._identity_file = identity_file
        self._tasks = tasks
        self._on_fatal = on_fatal
        self._pending: list[int] = []  # A heap.
        self._worker: asyncio.Task[None] | None = None
        self._unfounded = set(metadata.identity.unfounded)  # The disk refused them: none took part.
        self._started = False
        self._taken_through = 0  # As `seen_through` will be, once the batch is done.

    def report(self, room_bytes: int) -> Report:
        """This node's heartbeat."""
        states = [(shared.index, shared.trusted) for shared in self._metadata.shared.values()]
        errors = self._replicas.fenced.items()
        fenced = [(g, str(e)) for g, e in errors if not is_shortage(e)][: wire.FENCED_REPORTED_MAX]
        short = [(g, str(e)) for g, e in errors if is_shortage(e)][: wire.FENCED_REPORTED_MAX]
        # Replicas are counted by their paths, since after a restart those hold data before any
        # replica runs. One that a failed write fenced is whole and counts, as it may be the last.
        paths = self._replicas.paths
        ruined = [g for g, e in errors if not isinstance(e, OSError) and self._can_spare(g)]
        count = len(paths) - len(paths.keys() & {*ruined, *self._ending_here()})
        count += self._may_owe_a_replica()
        alarms, seen_through = self._metadata.reports.own_alarms, self._replicas.seen_through
        metadata, unmended = self._metadata, self._replicas.unmended.groups
        return Report(
            states,
            alarms,
            count,
            fenced,
            short,
            room_bytes,
            seen_through,
            metadata.may_have_forgotten(),
            metadata.logged_voters(),
            metadata.known_voters(),
            metadata.catalog_state.remembered_index,
            sorted(it for it in unmended if it in paths and not self._is_replaced(it)),
        )

    def _is_replaced(self, group: int) -> bool:
        """No scrub will mend a fenced replica, and its queue has gone on without it."""
        return group in self._replicas.fenced and self._can_spare(group)

    def _can_spare(self, group: int) -> bool:
        """A damaged replica of a queue with no leader may be all that a repair has to salvage."""
        queue = self._catalog.queues.get(group)
        return not (queue and queue.durable) or self._metadata.is_led(queue.id)

    def _ending_here(self) -> list[int]:
        """The exclusive queues of a leaving node. They end with its connections, and never move."""
        if self._metadata.identity.id in self._metadata.membership.staying():
            return []
        queues = map(self._catalog.queues.get, self._replicas.paths)
        return [queue.id for queue in queues if queue and queue.owner is not None]

    def _may_owe_a_replica(self) -> bool:
        """Whether some queue may count on a replica that this node has yet to found."""
        is_behind = not self._started or self._worker is not None
        return is_behind or not self._unfounded <= self._replicas.paths.keys()

    async def stop(self) -> None:
        self._started = False
        self._pending.clear()
        if self._worker:
            await asyncio.wait([self._worker])
        self._replicas.seen_through = self._taken_through = 0
        self._dormant.stop()

    def review(self, changed: list[int]) -> None:
        """Called, with the queues that changed, only while the catalog is trusted."""
        if not self._started:
            self._started = True
            held = (group for group in self._replicas.paths if group > 0)
            changed = [*self._catalog.queues, *held, *self._unfounded]
        for queue_id in changed:
            heapq.heappush(self._pending, queue_id)
        if self._pending and self._worker is None:
            self._worker = self._tasks.spawn(self._work())
            # A batch cannot be tried again: some of its founders may already have taken part.
            stop_if_it_fails(self._worker, "open the queues", self._on_fatal)

    async def _work(self) -> None:
        is_backlog = False
        try:
            while self._has_next():
                is_backlog |= len(self._pending) > FOUNDED_AWAKE_MAX
                await self._reconcile(*self._next_batch(is_backlog))
        finally:
            self._worker = None
            self._metadata.changed.notify()

    def _has_next(self) -> bool:
        """A directory ahead of the catalog waits, until the catalog is known to lack it."""
        return bool(self._pending) and self._pending[0] <= self._metadata.catalog_state.index

    def _next_batch(self, is_backlog: bool) -> tuple[list[int], dict[int, Row], dict[int, Row]]:
        """Those to open, found or delete; dormant ones to take up; and new ones to begin so."""
        batch, old_rows, new_rows = dict[int, None](), dict[int, Row](), dict[int, Row]()
        replicas = self._replicas
        for _ in range(DORMANT_BATCH_MAX):
            if len(batch) == BATCH_MAX or not self._has_next():
                break
            queue_id = heapq.heappop(self._pending)
            queue = self._catalog.queues.get(queue_id)
            is_unseen = queue_id > replicas.seen_through
            if queue is None or queue_id in self._unfounded:
                batch[queue_id] = None
            elif self._is_to_found(queue):
                is_clear = queue_id not in replicas.paths and not replicas.is_busy(queue_id)
                if is_backlog and is_clear and (summary := self._found_asleep(queue)):
                    new_rows[queue_id] = _first_row(queue, summary)
                else:
                    batch[queue_id] = None
            elif is_unseen and (row := self._stores.row_of(queue_id)):
                old_rows[queue_id] = row
            elif is_unseen and queue_id in replicas.paths:
                batch[queue_id] = None
            self._taken_through = max(self._taken_through, queue_id)
        return list(batch), old_rows, new_rows

    async def _reconcile(
        self, batch: list[int], old_rows: dict[int, Row], new_rows: dict[int, Row]
    ) -> None:
        identity = self._metadata.identity
        if new_rows and not await self._save(new_rows):
            batch, new_rows = [*batch, *new_rows], {}
        founded = [pair for pair in await asyncio.gather(*map(self._prepare, batch)) if pair]
        # The mark is durable before a founder takes part, so that none is ever made twice.
        durable = [*new_rows, *(queue.id for queue, _ in founded if queue.durable)]
        identity.founded_through = max([identity.founded_through, *durable])
        # Those above the mark need no save yet, but must be in that of whoever raises it.
        unfounded = set(filter(self._may_be_durable, self._unfounded))
        changed = unfounded.symmetric_difference(identity.unfounded)
        identity.unfounded = sorted(unfounded)
        if durable or any(queue_id <= identity.founded_through for queue_id in changed):
            await self._identity_file.save_or_stop(self._metadata.identity)
        for queue, store in founded:
            self._replicas.founding.remove(queue.id)
            hosted = self._replicas.host(queue.id, store)
            hosted.run(hosted.replica.start_as_founder, queue.founders[0][0])
        self._dormant.announce_rows(old_rows | new_rows)
        self._replicas.seen_through = self._taken_through
        if not batch:
            await asyncio.sleep(0)

    async def _save(self, rows: dict[int, Row]) -> bool:
        try:
            await self._stores.rows.save(rows)
        except OSError:
            return False
        self._replicas.paths.update((queue_id, f"{DURABLE}/{queue_id}") for queue_id in rows)
        return True

    def _may_be_durable(self, queue_id: int) -> bool:
        queue = self._catalog.queues.get(queue_id)
        return queue.durable if queue else queue_id > self._metadata.catalog_state.index

    async def _prepare(self, queue_id: int) -> tuple[QueueDefinition, AnyStore] | None:
        """Open or delete what is on disk. Returns a founder's new store, not yet running."""
        replicas = self._replicas
        async with replicas.lock(queue_id):
            queue = self._catalog.queues.get(queue_id)
            if queue_id in replicas.paths:  # Its leader may have replaced an unfounded one.
                self._unfounded.discard(queue_id)
            if queue is None:
                self._unfounded.discard(queue_id)
                await replicas.erase(queue_id)
            elif self._is_to_found(queue):
                self._unfounded.discard(queue_id)
                await replicas.erase(queue_id)  # Left by a crash before the mark, and never used.
                leader = queue.founders[0][0]
                try:
                    store = await replicas.create(queue_id, FOUNDER, _roster(queue), leader=leader)
                except OSError as error:
                    replicas.note_fenced(queue_id, error)
                    self._unfounded.add(queue_id)
                    asyncio.get_running_loop().call_later(RETRY_S, self._try_again, queue_id)
                else:
                    replicas.founding.add(queue_id)
                    return queue, store
            elif queue_id in replicas.paths and queue_id > replicas.seen_through:
                await replicas.open(queue_id)
        return None

    def _try_again(self, queue_id: int) -> None:
        if self._started:
            self.review([queue_id])

    def _is_to_found(self, queue: QueueDefinition) -> bool:
        if queue.id in self._unfounded:
            return True
        identity = self._metadata.identity
        boot = dict(queue.founders).get(identity.id)
        if boot is None or queue.id <= self._replicas.seen_through:
            return False
        if queue.durable:
            return queue.id > identity.founded_through
        return boot == identity.boot


def _roster(queue: QueueDefinition) -> Roster:
    mirrored = queue.founded_type != "quorum" and len(queue.founders) > 1
    members = {node: Member(FOUNDER, votes=not mirrored) for node, _ in queue.founders}
    return Roster(Rule.MIRROR if mirrored else Rule.MAJORITY, members)


def _first_row(queue: QueueDefinition, summary: Summary) -> Row:
    """A founder as it would be if its node had stopped before the first leader began."""
    voters = tuple(node for node, _ in queue.founders)
    whole = Whole(FOUNDER, voters[0], 0, _roster(queue).encode(), b"")
    return compact(Row(1, 0, voters, summary, whole))
