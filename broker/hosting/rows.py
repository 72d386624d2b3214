"""The row that stands for a dormant replica, in memory and on disk."""

import asyncio
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, TypeVar

import msgspec

from broker.hosting.stats import NOTHING, Readings
from broker.queues.settings import QueueSettings
from broker.storage.disk import Disk
from broker.storage.entry import Checkpoint
from broker.storage.jobs import run_job
from broker.storage.row_file import Change, RowFile

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
logger = logging.getLogger("broker.hosting")

SPARE_CHANGES = 1000  # The file is written anew once it has this many beyond twice its rows.


class Summary(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a queue's leader left when it fell asleep. It stays true until the queue wakes."""

    fingerprint: int  # Of the settings that it was worked out under.
    counts: Readings[int] = NOTHING
    message_bytes: int = 0
    messages_lost: int = 0
    head_arrived_ms: int | None = None
    due_ms: int | None = None  # When a message expires or is released.
    ttl_start_ms: int | None = None  # No message's TTL begins before this.

    def holds_under(self, settings: QueueSettings) -> bool:
        return self.fingerprint == fingerprint(settings, not self.counts.messages)


@lru_cache(256)
def _fingerprint(settings: QueueSettings | int | None) -> int:
    return zlib.crc32(msgspec.msgpack.encode(settings))


def fingerprint(settings: QueueSettings, is_empty: bool) -> int:
    """Of the settings that can give a dormant queue something to do."""
    return _fingerprint(settings.expires_ms if is_empty else settings)


class Whole(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """All the rest of a replica that holds no message, and so needs no directory."""

    replica_id: int
    vote: str | None
    last_term: int
    roster: bytes
    state: bytes


class Row(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A replica that is not running, and has not changed since this was written."""

    reign: _Count
    last_index: _Count
    voters: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]  # The last leader first.
    summary: Summary
    whole: Whole | None

    @property
    def rest_reign(self) -> int:
        """Replicas that rest in one reign have equal logs. A founder that began dormant has yet to
        follow the first leader, so it ranks below those that fell asleep under that one."""
        return self.reign if self.last_index else 0

    def checkpoint(self) -> Checkpoint:
        assert self.whole is not None
        return Checkpoint(
            self.last_index, self.whole.last_term, self.whole.roster, self.whole.state
        )


_decode = msgspec.msgpack.Decoder(list[tuple[int, Row | None]]).decode


@lru_cache(1024, typed=True)
def _shared(value: T) -> T:
    """Most rows differ in little, so equal parts are kept once."""
    return value


def compact(row: Row) -> Row:
    whole = row.whole and msgspec.structs.replace(row.whole, roster=_shared(row.whole.roster))
    return Row(row.reign, row.last_index, _shared(row.voters), _shared(row.summary), _shared(whole))


class Rows:
    """This node's rows. Changes that are made at about the same time share one sync."""

    def __init__(self, disk: Disk, on_written: Callable[[], None]) -> None:
        self._disk = disk
        self._on_written = on_written
        self._file = RowFile(disk)
        self.by_id: dict[int, Row] = {}  # Every row that the file may hold.
        self._unwritten: list[tuple[Sequence[Change], asyncio.Future[None]]] = []
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        async with self._lock:
            self._file = RowFile(self._disk)
            self.by_id = await run_job(self._disk, self._read)
        if self._file.was_damaged:
            logger.error("the file of dormant queues is damaged")
            with suppress(OSError):  # Or rows that were left out could return at the next start.
                await self._write([])

    def _read(self) -> dict[int, Row]:
        rows: dict[int, Row] = {}
        for changes, follows_damage in self._file.read(_decode):
            if follows_damage:
                # A stale row has forgotten votes and entries, so its group must replace it. That
                # goes for a sole voter's too, since its queue may have moved or been converted.
                rows = {}
            for queue_id, row in changes:
                if row:
                    rows[queue_id] = compact(row)
                else:
                    rows.pop(queue_id, None)
            self._file.change_count += len(changes)
        return rows

    async def save(self, rows: dict[int, Row]) -> None:
        """Raises OSError. They may be on disk even so, and must then be cancelled before use."""
        self.by_id |= rows
        await self._write(list(rows.items()))

    async def cancel(self, queue_id: int) -> None:
        """It must be durable before the replica changes. Raises OSError."""
        if queue_id in self.by_id:
            await self._write([(queue_id, None)])

    async def seal(self) -> None:
        if not self._file.is_sealed:
            async with self._lock:
                with suppress(OSError):  # The last seal stays true.
                    await run_job(self._disk, self._file.seal)

    async def scrub(self) -> None:
        async with self._lock:
            is_intact = await run_job(self._disk, self._file.check)
        if not is_intact:
            logger.error("the file of dormant queues is damaged, and is being replaced from memory")
            await self._write([])

    async def _write(self, changes: Sequence[Change]) -> None:
        """Whoever gets the lock writes for all who are waiting."""
        written = asyncio.get_running_loop().create_future()
        self._unwritten.append((changes, written))
        async with self._lock:
            if not written.done():
                batch, self._unwritten = self._unwritten, []
                await self._write_batch(batch)
        await written

    async def _write_batch(
        self, batch: list[tuple[Sequence[Change], asyncio.Future[None]]]
    ) -> None:
        changes = [change for part, _ in batch for change in part]
        cancelled = [queue_id for queue_id, row in changes if row is None]
        file = self._file
        # A rewrite needs room for every row, so it comes only with a change that can wait.
        is_wasteful = not cancelled and file.change_count > 2 * len(self.by_id) + SPARE_CHANGES
        if file.takes_appends and not is_wasteful:
            job = partial(file.append, changes)
        else:
            kept = self.by_id.copy()
            for queue_id in cancelled:
                kept.pop(queue_id, None)
            job = partial(file.rewrite, kept.items())
        try:
            await run_job(self._disk, job)
        except Exception as error:
            for _, written in batch:
                written.set_exception(error)
            return
        self._on_written()
        for queue_id in cancelled:
            self.by_id.pop(queue_id, None)
        for _, written in batch:
            written.set_result(None)


def may_have_rows(disk: Disk) -> bool:
    """It blocks. The file outlasts its last row, so it must be read."""
    file = RowFile(disk)
    latest = dict(change for frame in file.read(_decode) for change in frame.changes)
    return any(latest.values()) or file.was_damaged
