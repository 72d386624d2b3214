"""This node's journal and the stores under it, for coroutines to make, open and remove."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Set
from contextlib import suppress
from functools import partial
from posixpath import dirname
from typing import Any

from broker.hosting.rows import Row, Rows
from broker.replication.reign import split_reign
from broker.storage.cache import CacheBudget
from broker.storage.disk import Disk
from broker.storage.entry import Checkpoint
from broker.storage.errors import is_shortage
from broker.storage.jobs import run_job
from broker.storage.journal import Journal
from broker.storage.log import Log
from broker.storage.manifest import Manifest
from broker.storage.memory_store import AnyStore, MemoryStore
from broker.storage.opening import open_store, salvage_store
from broker.storage.recovery import read_segments
from broker.storage.replay import DURABLE, TRANSIENT, Replay
from broker.storage.room import Room
from broker.storage.salvage import Restate
from broker.storage.scrub import Place, Step, check
from broker.storage.store import remove_replica, set_aside
from broker.turn import Turn

logger = logging.getLogger("broker.hosting")

CACHE_BYTES_MAX = 48 << 20
TICK_S = 1.0


class Stores:
    """Every replica's data is in the journal, in a directory, in both, or else in a row."""

    def __init__(self, disk: Disk, room: Room, turn: Turn, segment_bytes_max: int) -> None:
        self._disk = disk
        self._room = room
        self._turn = turn
        self._segment_bytes_max = segment_bytes_max
        self.on_written: Callable[[], None] = lambda: None
        self.on_fatal: Callable[[str], None] = lambda _: None
        self._budget = CacheBudget(CACHE_BYTES_MAX)
        self._journal: Journal | None = None
        self.rows = Rows(disk, lambda: self.on_written())
        self._outdated_rows: set[int] = set()  # The replica's own files count, and not its row.
        self._half_removed: set[str] = set()  # A power cut could still bring these back.

    @property
    def journal(self) -> Journal:
        assert self._journal, "the stores have not been started"
        return self._journal

    async def start(self) -> list[str]:
        """Replay the journal, and give the path of every replica. Waits out a shortage."""

        def job() -> Replay:
            self._disk.remove(TRANSIENT)
            replay = Replay(self._disk, self._segment_bytes_max)
            replay.adopt()
            return replay

        await self.stop()
        while True:
            try:
                replay = await run_job(self._disk, job)
                await self.rows.load()
                break
            except OSError as error:
                if not is_shortage(error):
                    self.on_fatal(f"cannot open the journal: {error}")
                    await asyncio.Event().wait()  # No replica may start without it.
                logger.warning("waiting to open the journal: %s", error.strerror)
                await asyncio.sleep(TICK_S)
        for file in replay.files:
            if file.is_damaged:
                logger.error("%s is damaged", file.path)
        turn, size = self._turn, self._segment_bytes_max
        self._journal = Journal(self._disk, replay, self._room, size, turn.step, turn.write)
        self._journal.on_written = self.on_written
        self._journal.on_failure = lambda error: self.on_fatal(f"cannot write the journal: {error}")
        paths = replay.paths
        self._match_rows(set(replay.directories), replay.pending)
        return [*paths, *map(_path_of, self.rows.by_id)]

    def _match_rows(self, directories: Set[str], journalled: Container[str]) -> None:
        """A stop may have come while a replica was falling asleep or waking, and left both."""
        self._outdated_rows = {
            queue_id
            for queue_id, row in self.rows.by_id.items()
            if (path := _path_of(queue_id)) in journalled
            or (path in directories) == (row.whole is not None)
        }

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if self._journal:
                self._journal.tick()

    async def keep_sealing(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            await self.rows.seal()

    async def scrub(self) -> None:
        if self._journal and (path := await _ask(self._journal.scrub)):
            logger.error("%s is damaged, and is being replaced from memory", path)
        with suppress(OSError):
            await self.rows.scrub()

    async def stop(self) -> None:
        """For when every log has closed."""
        journal = self._journal
        self._journal = None
        if journal:
            await _ask(journal.close)
            await self.rows.seal()

    async def create(
        self, path: str, replica_id: int, term: int, vote: str | None, start: Checkpoint
    ) -> MemoryStore:
        disk = self._disk
        durable = not path.startswith(TRANSIENT)

        def clear_the_way() -> None:
            if disk.exists(path):  # Left by an erase that failed.
                # While this sync fails, each try would leave one more.
                disk.sync_directory(dirname(path))
                set_aside(disk, path)

        if path in self._half_removed:
            await self.remove(path, keep=True)
        if durable:
            await run_job(disk, clear_the_way)
        manifest = Manifest(disk, path, durable, replica_id, term, vote)
        store = MemoryStore(manifest, start, self._segment_bytes_max)
        if error := await _ask(partial(self.journal.found, store)):
            raise error
        return store

    async def open(self, path: str, restate: Restate | None = None) -> AnyStore:
        """With `restate`, salvage it."""
        found = self._disk, path, self.journal.pending.get(path), self._segment_bytes_max
        if restate is None:
            return await run_job(self._disk, partial(open_store, *found))
        store = await run_job(self._disk, partial(salvage_store, *found, restate))
        self.journal.forget(path)
        return store

    # Dormant replicas.

    def row_of(self, group: int) -> Row | None:
        """Its row, if the replica is dormant."""
        return None if group in self._outdated_rows else self.rows.by_id.get(group)

    def distrust_row(self, group: int) -> None:
        self._outdated_rows.add(group)

    def has_leftovers(self, path: str) -> bool:
        return path in self._half_removed or path in self.journal.pending

    def is_settled(self, path: str) -> bool:
        """Whether a closed replica's directory holds all of it."""
        pending = self.journal.pending.get(path)
        return pending is None or not (pending.changes or pending.memory)

    async def let_go(self, path: str, has_directory: bool) -> None:
        """The replica's row is durable."""
        if has_directory:
            self.journal.forget(path)
            return
        try:
            await self.remove(path, keep=False)
        except OSError as error:  # What is left is as good as the row, and goes when it wakes.
            logger.error("cannot delete %s: %s", path, error)

    async def revive(self, group: int, path: str) -> AnyStore | None:
        """End a replica's dormancy on disk. Returns its store, if its row was all that it had."""
        row, store = self.row_of(group), None
        if row and row.whole:
            _, term = split_reign(row.reign)
            store = await self.create(
                path, row.whole.replica_id, term, row.whole.vote, row.checkpoint()
            )
        await self.cancel_row(group)
        return store

    async def cancel_row(self, group: int) -> None:
        await self.rows.cancel(group)
        self._outdated_rows.discard(group)

    async def scrub_closed(self, path: str) -> AsyncIterator[Step]:
        """Read back a dormant replica's directory. The caller holds its turn during each step."""

        def start() -> Manifest:
            manifest = Manifest.load(self._disk, path)
            read_segments(manifest)
            return manifest

        def step(manifest: Manifest, place: Place) -> Step:
            try:
                return check(manifest, place)
            finally:
                self._disk.release(path)

        manifest, place = await run_job(self._disk, start), Place()
        while True:
            yield (done := await run_job(self._disk, partial(step, manifest, place)))
            if done.next_place is None:
                return
            place = done.next_place

    def log_of(self, store: AnyStore) -> Log:
        return Log(self.journal, store, self._budget)

    async def close_log(self, log: Log) -> None:
        await _ask(log.close)

    async def remove(self, path: str, keep: bool) -> None:
        """The directory goes first: without the journal's part it would seem to be an older one."""
        journal = self.journal
        pending = journal.pending.get(path)
        if pending is None or not pending.is_in_memory_alone:

            def job() -> None:
                if keep and self._disk.exists(path):
                    set_aside(self._disk, path)
                else:
                    remove_replica(self._disk, path)

            self._half_removed.add(path)
            await run_job(self._disk, job)
            self._half_removed.discard(path)
        journal.forget(path)


def _path_of(queue_id: int) -> str:
    return f"{DURABLE}/{queue_id}"


async def _ask(request: Callable[[Callable[..., None]], None]) -> Any:
    """What the request gives to its callback."""
    answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    request(lambda result=None: None if answer.done() else answer.set_result(result))
    return await answer
