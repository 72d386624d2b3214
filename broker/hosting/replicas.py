"""The replicas that this node hosts: opening, creating, fencing and deleting them."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from random import Random
from typing import Any

from broker.hosting.hosted import HostedReplica
from broker.hosting.stores import Stores
from broker.hosting.unmended import UnmendedReplicas
from broker.metadata.identity import IdentityFile
from broker.metadata.metadata import Metadata
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import Unavailable
from broker.queues.replicated.state import QueueState
from broker.replication import messages
from broker.replication.host import Machine
from broker.replication.reign import incarnation_of, reign_of
from broker.replication.roster import FOUNDER, Roster
from broker.storage.entry import Checkpoint
from broker.storage.errors import Damaged, NewerFormat, StorageError, Unreadable, is_shortage
from broker.storage.log import Log
from broker.storage.memory_store import AnyStore
from broker.storage.replay import DURABLE, TRANSIENT
from broker.storage.salvage import Restate
from broker.tasks import Tasks

logger = logging.getLogger("broker.hosting")

# How long a replica stays fenced after a shortage, and after any other error from the disk. The
# second leaves a leader the time to replace it. Either doubles while the trouble keeps returning.
SHORTAGE_PAUSE_S = 0.5
DISK_ERROR_PAUSE_S = 15.0
PAUSE_DOUBLINGS_MAX = 4
INVITATION_S = 30.0
PROOF_S = 3.0
INFORMED_AT_ONCE = 100
INFORMING_PAUSE_S = 0.06
_NAMES = {wire.CATALOG: "catalog", wire.MEMBERSHIP: "membership"}

INVITE = Call[[int, int, int], int]("invite")
STILL_LEADS = Call[[int, int], bool]("still_leads")
VOTERS = Call[[int], list[str] | None]("voters")
RELIES_ON = Call[[str], bool]("relies_on")
LACKS = Call[[int], bool]("lacks")


class Replicas:
    """Every replica that this node has, whether it is running, fenced or not yet opened."""

    def __init__(
        self,
        stores: Stores,
        *,
        links: Links,
        calls: Calls,
        metadata: Metadata,
        identity_file: IdentityFile,
        tasks: Tasks,
        random: Random,
        make_host: Callable[[int, Log, Machine], HostedReplica],
        on_change: Callable[[], None],
    ) -> None:
        self._stores = stores
        self._links = links
        self._calls = calls
        self._metadata = metadata
        self._catalog = metadata.catalog
        self._identity_file = identity_file
        self._tasks = tasks
        self._random = random
        self._make_host = make_host
        self._on_change = on_change
        self.hosted: dict[int, HostedReplica] = {}
        self.fenced: dict[int, BaseException] = {}
        self.unmended = UnmendedReplicas(metadata.identity, identity_file, tasks)
        self.paths: dict[int, str] = {}  # Of every replica, whether it runs or not.
        # Queues are taken in order of id. Up to this one, each has been opened or founded.
        self.seen_through = 0
        self.founding: set[int] = set()  # Made, but not to run until their mark is durable.
        self._marked_through = 0  # `founded_through` is known to be durable up to here.
        self._busy: dict[int, asyncio.Event] = {}
        self._relapses: dict[int, tuple[int, float]] = {}  # How many, and until when more count.
        self._interrupted: set[int] = set()  # Fenced by a shortage, after they had served.
        # For each that is fenced, the reign of the latest leader that it is known to have had.
        self._last_reigns: dict[int, int] = {}
        # These two are for dormant replicas. The first returns whether a message is for one.
        self.intercept: Callable[[str, int, Sequence[Any]], bool] = lambda *_: False
        self.on_erased: Callable[[int], None] = lambda _: None
        self._uninformed: deque[HostedReplica] = deque()
        links.handlers |= wire.REPLICATE.handled_by(self._receive)
        calls.serve(INVITE, self.invite)
        calls.serve(STILL_LEADS, self._still_leads)
        calls.serve(VOTERS, self._voters)
        calls.serve(RELIES_ON, self._relies_on)
        calls.serve(LACKS, self._lacks)

    async def scan(self) -> None:
        """Find the replicas, at the start of a spell in service."""
        names = [path.removeprefix(f"{DURABLE}/") for path in await self._stores.start()]
        groups = {name: group for group, name in _NAMES.items()}
        self.fenced.clear()
        self._interrupted.clear()
        self._last_reigns.clear()
        self._marked_through = 0
        self.paths = {
            groups.get(name) or int(name): f"{DURABLE}/{name}"
            for name in names
            if name in groups or name.isdecimal()
        }

    @asynccontextmanager
    async def lock(self, group: int) -> AsyncIterator[None]:
        """One change to a group's directory at a time."""
        while group in self._busy:
            await self._busy[group].wait()
        self._busy[group] = done = asyncio.Event()
        try:
            yield
        finally:
            self._unlock(group, done)

    def _lock_next(self, group: int, work: Callable[[], Awaitable[None]]) -> None:
        """Take the turn now, or straight from its holder, and do that work in it. Nobody may reach
        the files of a replica that has stopped until its log has closed."""
        held = self._busy.get(group)
        self._busy[group] = done = asyncio.Event()

        async def run() -> None:
            try:
                if held:
                    await held.wait()
                await work()
            finally:
                self._unlock(group, done)

        self._tasks.spawn(run())

    def _unlock(self, group: int, done: asyncio.Event) -> None:
        if self._busy.get(group) is done:
            del self._busy[group]
        done.set()

    @property
    def queue_count(self) -> int:
        """Of the replicas of queues that are running or dormant."""
        return sum(group > 0 for group in self.hosted) + len(self._stores.rows.by_id)

    def is_busy(self, group: int) -> bool:
        return group in self._busy

    def suspend(self, hosted: HostedReplica, store: Callable[[], Awaitable[None]]) -> None:
        """Stop a replica whose turn is free, and hold that until it has closed and been stored."""
        closing = self.hosted.pop(hosted.group).close()

        async def finish() -> None:
            await closing
            await store()

        self._lock_next(hosted.group, finish)

    def on_link(self, node: str, up: bool) -> None:
        """With many replicas, most are told a little later, so that not all stand at once. Each
        catches up sooner if it has anything else to do."""
        is_informing = bool(self._uninformed)
        for hosted in self.hosted.values():
            hosted.link_changes.append((node, up))
        self._uninformed = deque(sorted(self.hosted.values(), key=lambda it: it.group > 0))
        self._inform_some()
        if self._uninformed and not is_informing:
            self._tasks.spawn(self._inform_the_rest())

    def _inform_some(self) -> None:
        for _ in range(INFORMED_AT_ONCE):
            if self._uninformed:
                self._uninformed.popleft().catch_up()

    async def _inform_the_rest(self) -> None:
        while self._uninformed:
            await asyncio.sleep(INFORMING_PAUSE_S)
            self._inform_some()

    def _receive(self, node: str, group: int, message: Sequence[Any]) -> None:
        if not self._links.reachable(node):
            return
        if hosted := self.hosted.get(group):
            hosted.run(hosted.replica.receive, node, message)
        elif self.intercept(node, group, message):
            return
        elif message[0] in (messages.Append.kind, messages.Snapshot.kind) and self.is_accounted_for(
            group
        ):
            self._links.send(node, wire.REPLICATE(group, (messages.Absent.kind, 0, 0)))

    def is_accounted_for(self, group: int) -> bool:
        """Whether a replica that is not running is truly absent, and not merely on its way."""
        known = group < 0 or (group in self._catalog.queues and group <= self.seen_through)
        is_on_its_way = group in self._busy or group in self.founding
        return known and self._links.in_service and not is_on_its_way

    # The next four are for the holder of the group's turn.

    async def create(
        self, group: int, replica_id: int, roster: Roster, *, leader: str | None = None
    ) -> AnyStore:
        """Founders begin in term 1, having all voted for `leader`, which spares an election."""
        await self._stores.cancel_row(group)  # Left by an erase that failed.
        queue = self._catalog.queues.get(group)
        durable = queue is None or queue.durable
        path = f"{DURABLE if durable else TRANSIENT}/{_NAMES.get(group, group)}"
        term = int(replica_id == FOUNDER)
        start = Checkpoint(0, 0, roster.encode(), b"")
        store = await self._stores.create(path, replica_id, term, leader, start)
        self.paths[group] = path
        identity = self._metadata.identity
        if durable and replica_id != FOUNDER and group > self._marked_through:
            # Had founding failed here, the next start would try again, in place of this replica.
            # The mark in memory proves nothing, since its save may be waiting out a shortage.
            identity.founded_through = mark = max(identity.founded_through, group)
            await self._identity_file.save_or_stop(self._metadata.identity)
            self._marked_through = max(self._marked_through, mark)
        return store

    async def open(self, group: int, restate: Restate | None = None) -> None:
        """With `restate`, salvage it."""
        self.fenced.pop(group, None)
        self._last_reigns[group] = self._last_reign(group)  # Its row is about to go.
        log = None
        try:
            store = await self._stores.revive(group, self.paths[group])
            log = self._stores.log_of(store or await self._stores.open(self.paths[group], restate))
            hosted = self._host_log(group, log)
        except Exception as error:
            if log:  # Or the journal would go on writing to its files.
                await self._stores.close_log(log)
            self.note_fenced(group, error)
        else:
            # A shortage is no restart, so it must not cost the queue its transient messages.
            # Those that were in memory alone have outlasted the log that failed.
            # But one that follows a restart must not save them, since their acks may be lost.
            hosted.replica.is_warm = group in self._interrupted
            self._interrupted.discard(group)
            self._last_reigns.pop(group, None)
            hosted.run(hosted.replica.election.start)
            if group in self._metadata.membership.mirrors:
                hosted.on_change()  # Its record may tell of a repair.

    def host(self, group: int, store: AnyStore) -> HostedReplica:
        return self._host_log(group, self._stores.log_of(store))

    def _host_log(self, group: int, log: Log) -> HostedReplica:
        shared = self._metadata.shared.get(group)
        hosted = self.hosted[group] = self._make_host(group, log, shared or QueueState())
        if shared:
            shared.replica = hosted
        return hosted

    def note_damage(self, hosted: HostedReplica) -> None:
        """Of a replica that may go on running. An only copy has no reason to hold any node back."""
        membership = self._metadata.membership
        record = membership.mirrors.get(hosted.group)
        has_dropped = record and any(it.node in membership.nodes for it in record.lapsed)
        if hosted.group > 0 and (hosted.replica.peers or has_dropped):
            self.unmended.add(hosted.group)

    async def erase(self, group: int, keep_damaged: bool = False) -> None:
        await self._close(group)
        self.unmended.discard(group)
        self._relapses.pop(group, None)
        self._last_reigns.pop(group, None)
        self._interrupted.discard(group)
        cause = self.fenced.pop(group, None)
        self.on_erased(group)
        if path := self.paths.pop(group, None):
            # Set aside after a shortage, it would hold for ever the very space that was lacking.
            is_damaged = cause is not None and not is_shortage(cause)
            await self._remove(group, path, keep=keep_damaged and is_damaged)

    async def _remove(self, group: int, path: str, keep: bool) -> None:
        try:
            row = self._stores.row_of(group)
            if row and row.whole is None:  # On a full disk, this makes room for the next step.
                self._stores.distrust_row(group)
                await self._stores.remove(path, keep=keep)
            await self._stores.cancel_row(group)
            if row is None or self._stores.has_leftovers(path):
                await self._stores.remove(path, keep=keep)
        except OSError as error:
            logger.error("cannot delete %s: %s", path, error)
            self._tasks.spawn(self._remove_later(group, path, keep))

    async def _remove_later(self, group: int, path: str, keep: bool) -> None:
        """Unless a new replica has taken the path, or a new start has found what was left."""
        await asyncio.sleep(DISK_ERROR_PAUSE_S)
        async with self.lock(group):
            if group not in self.paths and self._links.in_service:
                await self._remove(group, path, keep)

    async def _close(self, group: int) -> None:
        if hosted := self.hosted.pop(group, None):
            await hosted.close()

    def discard(self, group: int) -> None:
        """Stop a replica now, and delete its files."""
        self._stop_then(group, erase=True)

    def fence(self, hosted: HostedReplica, error: BaseException) -> None:
        """Stop a replica that cannot be trusted. Its files stay, and its leader replaces it."""
        if isinstance(error, Damaged | Unreadable):
            self.note_damage(hosted)  # A reopening reads no bodies, so it would pass for sound.
        self._stop_then(hosted.group, erase=False)
        replica = hosted.replica
        self._last_reigns[hosted.group] = reign_of(replica.incarnation, replica.log.last_term)
        if replica.is_warm:
            self._interrupted.add(hosted.group)
        self.note_fenced(hosted.group, error)
        if leader := replica.leader_node:
            replica.send(leader, messages.Absent())

    def _stop_then(self, group: int, erase: bool) -> None:
        hosted = self.hosted.pop(group, None)
        closing = hosted.close() if hosted else None

        async def finish() -> None:
            if closing:
                await closing
            if erase and group not in self.hosted:
                await self.erase(group)

        self._lock_next(group, finish)

    def note_fenced(self, group: int, error: BaseException) -> None:
        self.fenced[group] = error
        if not is_shortage(error):
            self._interrupted.discard(group)
        expected = isinstance(error, StorageError | OSError)
        label = self._metadata.label(group)
        logger.error(
            "fenced this node's replica of %s: %s",
            label,
            error,
            exc_info=None if expected else error,
        )
        self._on_change()
        if isinstance(error, OSError):
            self._tasks.spawn(self._reopen_later(group, error))

    def waits_out_shortage(self, group: int) -> bool:
        return is_shortage(self.fenced.get(group))

    async def _reopen_later(self, group: int, error: OSError) -> None:
        """A failed call damages nothing that was durable. Opening the files again is what a restart
        would do: it trims the write that failed, and fences the replica anew if it finds damage."""
        now = asyncio.get_running_loop().time()
        relapses, until = self._relapses.get(group, (0, now))
        relapses = min(relapses + 1, PAUSE_DOUBLINGS_MAX) if now < until else 0
        pause_s = (SHORTAGE_PAUSE_S if is_shortage(error) else DISK_ERROR_PAUSE_S) * 2**relapses
        self._relapses[group] = relapses, now + pause_s + DISK_ERROR_PAUSE_S
        await asyncio.sleep(pause_s)
        # A node that is on its way into service may have passed this replica already.
        while self.fenced.get(group) is error and not self._links.in_service:
            await asyncio.sleep(pause_s)
        await self._reopen(group, error)

    async def _reopen(self, group: int, error: BaseException) -> None:
        """A node that is out of service opens every replica when it returns."""
        async with self.lock(group):
            is_waiting = group in self.paths and self.fenced.get(group) is error
            if is_waiting and self._links.in_service:
                await self.open(group)

    async def invite(self, group: int, reign: int, commit_index: int) -> int:
        """Make an empty replica under a new id, in place of any that the leader has left out."""
        if self.waits_out_shortage(group):  # It is whole, and may know of a later leader.
            await self._reopen(group, self.fenced[group])
        if not self.is_accounted_for(group):
            raise Unavailable("this node is not ready for that group")
        if isinstance(error := self.fenced.get(group), NewerFormat):
            raise Unavailable(str(error))
        if (old := self.hosted.get(group)) and not old.replica.may_discard(reign, commit_index):
            raise Unavailable("this node's replica has seen a later leader, or may mend another")
        is_closed = not old and group in self.paths  # Dormant, or fenced.
        if is_closed and group in self._metadata.reports.unmended_elsewhere(self._links.node_id):
            raise Unavailable("this node's replica may mend another")
        if reign < self._last_reign(group):
            raise Unavailable("this node's replica has seen a later leader")
        if group in self.fenced and not self._record_allows(group, reign):
            raise Unavailable("that leader may have been replaced")
        if group in self.fenced and group in self.paths and not self._last_reign(group):
            await self._require_proof(group, reign)
        async with self.lock(group):
            replica_id = self._random.getrandbits(62) + FOUNDER + 1
            try:
                await self.erase(group, keep_damaged=True)
                roster = Roster(incarnation=incarnation_of(reign))
                hosted = self.host(group, await self.create(group, replica_id, roster))
            except OSError as error:
                raise Unavailable(f"cannot make a replica: {error}") from error
        hosted.later(INVITATION_S, lambda: self._discard_if_unused(hosted))
        return replica_id

    def _last_reign(self, group: int) -> int:
        """Of a replica that is not running. A leader before that one has been replaced, and cannot
        know who counts on this replica. Even an outdated row tells of a leader that there was."""
        row = self._stores.rows.by_id.get(group)
        return max(self._last_reigns.get(group, 0), row.reign if row else 0)

    async def _require_proof(self, group: int, reign: int) -> None:
        """A replica that was fenced at a start knows of no leader. If the one that invites it can
        still commit, no later one has counted on it."""
        error = self.fenced[group]
        answers = await self._calls.call_all(STILL_LEADS(group, reign), PROOF_S)
        is_unchanged = self.fenced.get(group) is error and self.is_accounted_for(group)
        if not (any(answers.values()) and is_unchanged):
            raise Unavailable("that leader may have been replaced")

    async def _still_leads(self, group: int, reign: int) -> bool:
        hosted = self.hosted.get(group)
        if not (hosted and hosted.replica.leader and hosted.replica.reign == reign):
            return False
        await hosted.barrier()
        return True

    def _record_allows(self, group: int, reign: int) -> bool:
        """A leader that needs no peer can commit even after a repair has given it up. Only the
        queue's record shows that."""
        if (queue := self._catalog.queues.get(group)) is None:
            return True
        record = self._metadata.membership.record_of(queue)
        is_current = reign >= reign_of(record.incarnation, record.epoch)
        return is_current and self._metadata.membership_state.trusted

    def _discard_if_unused(self, hosted: HostedReplica) -> None:
        """If its leader died before naming it in a roster, nobody would ever retire it."""
        if hosted.replica.log.last_index == 0:
            self.discard(hosted.group)

    async def _voters(self, group: int) -> list[str] | None:
        """None unless this node leads the group, and its roster is committed."""
        leader = hosted.replica.leader if (hosted := self.hosted.get(group)) else None
        return leader.replica.roster.voters if leader and leader.roster_is_committed else None

    async def _relies_on(self, node: str) -> bool:
        """Whether a group led from here would have no majority in reach without that node. While
        the node is in reach, it may be the only one that answers, or that has the bodies. And a
        mirror may take over for as long as its master waits for it."""
        leaders = [it.replica.leader for it in self.hosted.values() if it.replica.leader]
        if any(node in leader.awaited for leader in leaders):
            return True
        groups = {tuple(leader.replica.roster.voters) for leader in leaders}
        groups.update(row.voters for row in self._stores.rows.by_id.values())
        doubted = {node, *self._links.overdue()}  # A slow link may outlast its node.
        return any(
            self._links.reachable(node)
            or sum(self._links.reachable(n) for n in voters if n not in doubted) <= len(voters) // 2
            for voters in groups
            if node in voters
        )

    async def _lacks(self, group: int) -> bool:
        is_dormant = group not in self.fenced and self._stores.row_of(group) is not None
        is_here = group in self.hosted or is_dormant or self.waits_out_shortage(group)
        return self.is_accounted_for(group) and not is_here

    async def close_all(self) -> None:
        while self._busy or self.hosted:
            waits = [done.wait() for done in self._busy.values()]
            for hosted in self.hosted.values():  # So that a clean stop loses no volatile entry.
                hosted.replica.log.when_durable(lambda: None)
            closing = [self.hosted.pop(group).close() for group in list(self.hosted)]
            await asyncio.gather(*waits, *closing)
        await self._stores.stop()
