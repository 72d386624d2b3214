"""Which messages a replica would have if it went on alone, for a repair to choose among several."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import msgpack

from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges
from broker.storage.entry import GAP, NO_NUMBER, NUMBER_BITS, Entry

Terms = Sequence[tuple[int, int]]  # Terms of a log, each with an index known to be in it.


class Inventory(NamedTuple):
    """Each field but the last is the bounds of a set of message numbers."""

    held: Sequence[int]  # Live, with their bodies, and not overruled by the newest log.
    wanted: Sequence[int]  # Live, or lost to damage and not known to have left the queue.
    inherited: Sequence[int]  # The wanted ones from before the last repair.
    left: Sequence[int]  # Known to have left, even if another replica has lost the news of that.
    live: Sequence[int]  # With or without their bodies.
    overruled: Sequence[int]  # Those that would be held, but for the newest log.
    terms: Terms


def take_inventory(
    encoded: bytes,
    applied_index: int,
    later: Sequence[Entry],
    missing: Ranges,
    repaired_ms: int,
    own: Terms,
    newest: Terms,
) -> Inventory:
    """No leader will say which of the `later` entries are committed, so each counts unless the
    terms of the `newest` log overrule it. `own` are this replica's log's. Blocking.
    """
    state = QueueState()
    state.load(encoded)
    is_complete = state.next_number != NO_NUMBER and not state.has_gaps
    left = Ranges.span(0, state.next_number if is_complete else 0) - state.live
    unaccounted = state.unaccounted.copy()
    in_gaps = _play(state, applied_index, later)
    overruled = Ranges()
    for entry in later:
        # An entry in a place where the newest log has reached a later term was never committed.
        if any(start <= entry.index and term > entry.term for term, start in newest):
            overruled.add(entry.first, entry.first + entry.size)
        else:
            left |= _removed_by(entry)
    left -= state.live
    wanted = state.live | ((unaccounted | in_gaps) - left)
    # A rebuilt state has no times of arrival, but what it lacks is as a rule its oldest part.
    inherited = wanted & (Ranges.span(0, _end_of_terms_before(state, repaired_ms)) | unaccounted)
    whole = state.live - missing
    # No command is the first entry of its term, even if a gap now stands before it.
    starts = {entry.term: entry.index - 1 for entry in reversed(later) if entry.kind != GAP}
    terms = [*own, *starts.items()]
    sets = whole - overruled, wanted, inherited, left, state.live, whole & overruled
    return Inventory._make([*(it.bounds for it in sets), terms])


def count_saved(
    inventories: Mapping[str, Inventory], current: Collection[str], newest: Inventory, term: int
) -> dict[str, int]:
    """For each node, how many of the messages that are still wanted its replica would save.

    The `current` nodes are those that the last repair did not give up. `newest` is of the one among
    them whose log goes furthest, and `term` is the last in that log.
    """
    left = reduce(or_, (Ranges(inventories[node].left) for node in current))
    # Damage may have cost a replica the end of its log, and left messages that are newer still.
    start = max([term << NUMBER_BITS, *newest.wanted[-1:], *newest.left[-1:]])
    newer = (Ranges(inventories[node].held).between(start, NO_NUMBER) for node in current)
    wanted = reduce(or_, newer, Ranges(newest.wanted)) - left
    # Since a repair, the same number may name another message on a replica that it gave up.
    inherited = Ranges(newest.inherited) - left

    def count(node: str) -> int:
        # A salvage may have started the newest log afresh, so it overrules no message of its own.
        upheld = Ranges(inventories[node].overruled) & Ranges(newest.live)
        held = Ranges(inventories[node].held) | upheld
        return len(held & (wanted if node in current else inherited))

    return {node: count(node) for node in inventories}


def _play(state: QueueState, applied_index: int, entries: Sequence[Entry]) -> Ranges:
    """Apply them. Returns the numbers that the messages in a salvaged log's gaps may have had."""
    in_gaps, gap_start = Ranges(), None
    for entry in entries:
        if entry.kind == GAP and gap_start is None:
            if state.next_number != NO_NUMBER:
                gap_start = state.next_number
            elif entry.index > applied_index + 1:  # A rebuilt state is always followed by one.
                gap_start = state.live.last + 1 if state.live else 0
            if gap_start is not None:  # It has the term of the entry before it, and hides no older.
                gap_start = max(gap_start, entry.term << NUMBER_BITS)
        if entry.first and gap_start is not None:
            in_gaps.add(gap_start, entry.first)
            gap_start = None
        state.apply(entry)
    if gap_start is not None:
        in_gaps.add(gap_start, NO_NUMBER)
    return in_gaps


def _removed_by(entry: Entry) -> Ranges:
    """Even those that this replica has lost. A dead letter stays until its target has it."""
    if entry.kind != GAP:
        match commands.parse(msgpack.unpackb(entry.command, use_list=False)):
            case (
                commands.Enqueue(acked=messages)
                | commands.Remove(messages=messages)
                | commands.Purge(messages=messages)
                | commands.Discard(messages=messages)
            ):
                return Ranges(messages)
    return Ranges()


def _end_of_terms_before(state: QueueState, time_ms: int) -> int:
    """The number after the last term whose live messages began to arrive before that time."""
    stop = 0
    while later := state.live.between(stop, NO_NUMBER):
        if state.table.arrival_ms(later.first) >= time_ms:
            break
        stop = ((later.first >> NUMBER_BITS) + 1) << NUMBER_BITS
    return stop
