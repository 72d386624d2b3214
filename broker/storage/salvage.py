"""Rebuilding a damaged replica from whatever can still be read, for when no healthy one exists.

The old files are only read until one commit replaces the manifest, so a salvage that is
interrupted can be run again.
"""

import secrets
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import GAP, NO_NUMBER, NUMBER_BITS, Bodies, Checkpoint, Entry
from broker.storage.errors import Damaged
from broker.storage.files import name_for_damaged, read_file
from broker.storage.manifest import Manifest
from broker.storage.reclaim import live_parts
from broker.storage.records import BODIES, record_of
from broker.storage.remains import (
    guess_manifest,
    intact_bodies,
    intact_entries,
    past_bad_blocks,
    start_of,
)
from broker.storage.segment import Segment

_SALVAGED_IDS_START = 1 << 61  # Far from a founder's id.

# Makes a checkpoint's state from its messages, ascending, the count of those that are gone, and
# the numbers that those may have had.
Restate = Callable[[Iterator[Bodies], int, Ranges], bytes]


class Journalled(NamedTuple):
    """What can still be read of a replica in the journal."""

    position: int
    entries: Sequence[Entry]
    votes: Sequence[tuple[int, str | None]]


def rebuild(
    disk: Disk, path: str, segment_bytes_max: int, restate: Restate, journalled: Journalled
) -> None:
    """Leave a replica that opens. Raises NewerFormat, having changed no file."""
    old_files = set(disk.list_directory(path))
    try:
        new = _prepare(past_bad_blocks(disk), path, segment_bytes_max, restate, journalled)
    except OSError:  # Or each try on a disk that is nearly full would leave less room for the next.
        for name in sorted(set(disk.list_directory(path)) - old_files):
            disk.remove(f"{path}/{name}")
        raise
    new.commit()


def _prepare(
    disk: Disk, path: str, segment_bytes_max: int, restate: Restate, journalled: Journalled
) -> Manifest:
    damaged: list[str] = []
    try:
        old = Manifest.load(disk, path)
    except Damaged as error:
        damaged.append(error.path)
        old = guess_manifest(disk, path, journalled.entries)
    if tail := old.tail:
        tail.synced = max(tail.synced, disk.size(tail.path) if disk.exists(tail.path) else 0)
    state_is_lost = False
    try:
        checkpoint, _ = old.read_checkpoint()
    except Damaged as error:
        damaged.append(error.path)
        # One entry early, so that the log starts with a gap: its producers' chains are unknown.
        checkpoint = Checkpoint(max(old.base_index - 1, 0), old.base_term, b"", b"")
        state_is_lost = True
    healthy = [segment for segment in old.segments if _is_healthy(disk, segment)]
    broken = [segment for segment in old.segments if segment not in healthy]

    for each in dict.fromkeys(damaged + [segment.path for segment in broken]):
        _keep_copy(disk, each)
    # It may lack entries that it has acknowledged, so no roster may know it and count its vote.
    replica_id = _SALVAGED_IDS_START + secrets.randbelow(_SALVAGED_IDS_START)
    new = Manifest(disk, path, old.durable, replica_id, old.term, old.vote, old.next_serial)
    new.base_index = checkpoint.index
    new.base_term = checkpoint.term
    new.archives = healthy
    new.live = old.live
    new.position = max(old.position, journalled.position)
    new.term, new.vote = max(
        [(old.term, old.vote), *journalled.votes], key=lambda it: (it[0], it[1] is not None)
    )
    for segment in healthy:
        disk.sync(segment.path)  # A killed process may have left it unsynced.
    for segment in broken:
        new.archive(intact_bodies(disk, segment), segment_bytes_max)
    # The new log will not have these entries, and the segments may have lost their bodies.
    early = [it for it in journalled.entries if it.index <= max(old.base_index, checkpoint.index)]
    new.archive(_bodies_beyond(new.numbers_held(), early), segment_bytes_max)
    last_term = checkpoint.term
    newest = [entry for entry in journalled.entries if entry.index > old.base_index]
    entries = _entries_after(disk, old.log, newest, checkpoint)
    lost_stop = 0 if old.next_number - 1 in new.numbers_held() else old.next_number
    for entry in _with_lost_end(entries, checkpoint, lost_stop, old.base_index):
        if not new.log or new.log[-1].size >= segment_bytes_max:
            new.log.append(new.new_segment())
        new.log[-1].append([record_of(entry)], segment_bytes_max)
        last_term = entry.term
    if held := new.numbers_held():  # An archive has no entries, but its numbers tell their term.
        last_term = max(last_term, held.last >> NUMBER_BITS)
    if last_term > new.term:
        new.term = last_term
        new.vote = None
    if state_is_lost:
        state = restate(*_messages_before_the_log(new, old.base_index + 1))
        checkpoint = checkpoint._replace(state=state)
    new.write_checkpoint(checkpoint)
    return new


def _bodies_beyond(held: Ranges, entries: Iterable[Entry]) -> Iterator[Bodies]:
    for entry in entries:
        if len(held.between(entry.first, entry.first + entry.size)) < entry.size:
            yield Bodies(entry.first, entry.size, entry.payload)


def _messages_before_the_log(
    manifest: Manifest, log_start: int
) -> tuple[Iterator[Bodies], int, Ranges]:
    """The intact ones that a lost checkpoint may have held, and which of its own are gone."""
    held = manifest.numbers_held()
    count, bounds = manifest.live or (0, held.bounds)
    intact = held & Ranges(bounds)
    replayed_from = min((it.numbers.first for it in manifest.log if it.numbers), default=NO_NUMBER)
    wanted = intact.between(0, replayed_from)

    def read() -> Iterator[Bodies]:
        left = wanted.copy()
        for bodies in manifest.bodies(wanted):
            yield from live_parts(bodies, left)
            left.remove(0, bodies.first + bodies.size)

    lost_count = max(count - len(intact), 0)
    if manifest.live is None and log_start > 1:  # Any may have been before the log.
        return read(), 0, Ranges.span(0, replayed_from) - held
    return read(), lost_count, Ranges(bounds) - held if lost_count else Ranges()


def _is_healthy(disk: Disk, segment: Segment) -> bool:
    try:
        segment.check_file()
        for _ in segment.scan(disk.read(segment.path, 0, segment.synced)):
            pass
    except Damaged:
        return False
    return True


def _keep_copy(disk: Disk, path: str) -> None:
    if disk.exists(path):
        copy = name_for_damaged(disk, path)
        disk.create(copy)
        disk.write(copy, 0, [read_file(disk, path)])
        disk.sync(copy)


def _entries_after(
    disk: Disk, log: list[Segment], journalled: Sequence[Entry], checkpoint: Checkpoint
) -> Iterator[Entry]:
    """Consecutive entries, with an empty one in place of each that is nowhere to be read."""
    index, term = checkpoint.index, checkpoint.term
    starts = [start_of(disk, segment) for segment in log]
    term_starts = {entry.term: entry.index for entry in reversed(journalled)}
    starts += [(start, newer) for newer, start in term_starts.items()]
    sources: list[Iterable[Entry]] = [
        *(intact_entries(disk, segment) for segment in log),
        journalled,
    ]
    in_journal = {entry.index: entry for entry in journalled}
    for position, source in enumerate(sources):
        later = starts[position + 1 :]
        for entry in source:
            # A newer term may have replaced it, in the journal or under a manifest that is lost.
            if any(start <= entry.index and newer > entry.term for start, newer in later):
                break
            if entry.kind == BODIES or entry.index <= index or entry.term < term:
                continue
            if entry.index > index + 1:
                copies = _copies(
                    disk, log[position + 1 :], later, range(index + 1, entry.index + 1)
                )
                yield from _between(index, term, entry, ChainMap(in_journal, copies))
            index, term = entry.index, entry.term
            yield entry


def _copies(
    disk: Disk, segments: Sequence[Segment], starts: Sequence[tuple[int, int]], wanted: range
) -> dict[int, Entry]:
    """Under a lost manifest, the log that an earlier salvage wrote follows its own sources."""
    indexes = [index for index, _ in starts[: len(segments)]]
    return {
        entry.index: entry
        for segment, start, following in zip(segments, indexes, [*indexes[1:], 0], strict=False)
        if 0 < start < wanted.stop and not start < following <= wanted.start
        for entry in intact_entries(disk, segment)
        if entry.index in wanted
    }


def _between(index: int, term: int, end: Entry, spares: Mapping[int, Entry]) -> Iterator[Entry]:
    """What comes after that index and before `end`: a spare if it is of the same log, or a gap."""
    # Logs that agree on an entry agree on all before it.
    agrees = end.index in spares and spares[end.index].term == end.term
    for lost in range(index + 1, end.index):
        spare = spares.get(lost)
        if spare and term <= spare.term <= end.term and (agrees or spare.term == end.term):
            term = spare.term
            yield spare
        else:
            yield Entry(lost, term, GAP, 0, 0, b"", b"")


def _with_lost_end(
    entries: Iterator[Entry], checkpoint: Checkpoint, stop: int, base_index: int
) -> Iterator[Entry]:
    """If the log had later messages, end it with a gap that says where their numbers stopped.

    Nor may it end before its old base, or a replica that lacks that entry would rank as high.
    """
    index = checkpoint.index
    term = checkpoint.term
    next_number = 0
    for entry in entries:
        index, term = entry.index, entry.term
        next_number = max(next_number, entry.first + entry.size)
        yield entry
    if stop > next_number:
        yield Entry(index + 1, term, GAP, stop, 0, b"", b"")
    elif index < base_index:
        yield Entry(index + 1, term, GAP, 0, 0, b"", b"")
