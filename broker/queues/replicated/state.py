"""The replicated state of one queue, the same for every type: which messages it holds, and the
few facts about them that must outlive a leader. Bodies stay in the log."""

import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, repeat
from typing import Any, NamedTuple

import msgpack

from broker.protocol.chunks import Facts
from broker.queues.marks import Marks
from broker.queues.replicated import commands
from broker.queues.replicated.admission import NO_LIMIT, Limit, screen
from broker.queues.replicated.columns import Columns
from broker.queues.replicated.dedup import RecentIds
from broker.queues.replicated.outbox import Outbox
from broker.queues.replicated.producers import Origin, Part, Producers, source_queue
from broker.queues.replicated.table import Table
from broker.ranges import Ranges
from broker.storage.entry import GAP, NUMBER_BITS, Entry

# The sets of queued messages that have a mark of the same name.
_FLAGS = "transient", "delayed", "keyed", "blind"
# A purge or a discard that is repeated with the next leader finds its count among this many.
_PURGES_KEPT = 16
_NO_BACKUP = b"", 0


class Enqueued(NamedTuple):
    added: Ranges  # In the queue's numbers.
    # For each part, the bounds of the producer's numbers, or None if it was off its chain.
    refused: list[Sequence[int] | None]


class Audience(NamedTuple):
    """What the next leader must know of the consumers."""

    nodes: tuple[str, ...] = ()
    active: tuple[str, int] | None = None
    has_subscribed: bool = False
    # Silent nodes whose deliveries went to others, though their consumers may yet return.
    away: tuple[str, ...] = ()


class QueueState:
    """What every replica knows of a queue's messages. It changes only by `apply`."""

    def __init__(self) -> None:
        self.freed_bytes = 0
        self._restore({})

    def _restore(self, dump: Mapping[str, Any]) -> None:
        self.queued = Ranges(dump.get("queued", ()))  # Ready or unacked.
        self.queued_bytes: int = dump.get("queued_bytes", 0)
        self.outbox = Outbox(*dump.get("outbox", ()))
        self.live = self.queued | self.outbox.messages
        self.seen = Ranges(dump.get("seen", ()))
        flags = (Ranges(dump.get(flag, ())) for flag in _FLAGS)
        self.transient, self.delayed, self.keyed, self.blind = flags
        self.recent_ids = RecentIds(*dump.get("recent_ids", ()))
        self.priorities = {level: Ranges(b) for level, b in dump.get("priorities", ())}
        self.attempts = {count: Ranges(b) for count, b in dump.get("attempts", ())}
        self.table = Table.load(dump.get("table", ()))
        self.outbox_bytes = self.table.weigh(self.outbox.messages)
        self.producers = Producers(dump.get("producers", ()))
        self.audience = Audience(*dump.get("consumers", ()))
        self.purges: dict[int, int] = dict(dump.get("purges", ()))  # Counts, by token.
        # The backup that is being restored, or last was, and how many of its messages have come.
        self.restored: tuple[bytes, int] = tuple(dump.get("restored", _NO_BACKUP))
        self.has_tombstone: bool = dump.get("has_tombstone", False)
        self.lost: int = dump.get("lost", 0)
        # From a salvaged log's first gap until the loss is logged, broken chains are no fault.
        self.has_gaps: bool = dump.get("has_gaps", False)
        # Of their indexes. It tells the gaps that a leader saw from those of a later salvage.
        self.gap_sum: int = dump.get("gap_sum", 0)
        # For as long, the numbers of any messages that a rebuilt state may have been made without.
        self.unaccounted = Ranges(dump.get("unaccounted", ()))
        self.next_number: int = dump.get("next_number", 0)
        self._term = 0

    @property
    def is_unused(self) -> bool:
        """Whether it has yet to take a message."""
        return not self.next_number

    def load(self, state: bytes) -> None:
        self.freed_bytes += self.queued_bytes
        packed, recent_ids = msgpack.unpackb(state)
        dump = msgpack.unpackb(zlib.decompress(packed), use_list=False)
        self._restore(dump | {"recent_ids": recent_ids})

    def freeze(self) -> tuple[Callable[[], bytes], Callable[[Ranges], int]]:
        table = self.table.frozen()
        recent_ids = self.recent_ids.dump()
        dump = {
            "queued": self.queued.bounds[:],
            "queued_bytes": self.queued_bytes,
            "outbox": self.outbox.dump(),
            "seen": self.seen.bounds[:],
            **{flag: getattr(self, flag).bounds[:] for flag in _FLAGS},
            "priorities": [(level, r.bounds[:]) for level, r in self.priorities.items()],
            "attempts": [(count, r.bounds[:]) for count, r in self.attempts.items()],
            "producers": self.producers.dump(),
            "consumers": self.audience,
            "purges": list(self.purges.items()),
            "restored": self.restored,
            "has_tombstone": self.has_tombstone,
            "lost": self.lost,
            "has_gaps": self.has_gaps,
            "next_number": self.next_number,
        }
        if self.gap_sum:
            dump["gap_sum"] = self.gap_sum
        if self.unaccounted:
            dump["unaccounted"] = self.unaccounted.bounds[:]

        def encode() -> bytes:
            packed = zlib.compress(msgpack.packb(dump | {"table": table.dump()}), 1)
            state: bytes = msgpack.packb((packed, recent_ids))  # Digests do not compress.
            return state

        return encode, table.weigh

    def outlives_restart(self, numbers: Ranges) -> bool:
        """Whether a fact about these messages must be on disk. One about none always must."""
        if not (self.transient.bounds and numbers.bounds):
            return True
        return (numbers & self.transient).bounds != numbers.bounds

    def apply(self, entry: Entry) -> Any:
        if entry.kind == GAP:
            self.has_gaps = True
            self.gap_sum += entry.index
            self.transient = Ranges()  # It may have been a `Persist`.
        if entry.size or (entry.kind == GAP and entry.first):
            if self.has_gaps:
                # Numbers leap between terms, so the end of an earlier one cannot be counted.
                term_start = entry.first >> NUMBER_BITS << NUMBER_BITS
                self.lost += max(entry.first - max(self.next_number, term_start), 0)
            self.next_number = entry.first + entry.size
        if entry.kind == GAP:
            return None
        if entry.term != self._term:
            self._term = entry.term
            self.outbox.enter_term(entry.term)
        command = commands.parse(msgpack.unpackb(entry.command, use_list=False))
        match command:
            case commands.Enqueue():
                if command.acked:
                    self._free(*self._dequeue(Ranges(command.acked)))
                return self._enqueue(entry.first, command.parts, command)
            case commands.Remove():
                self._free(*self._dequeue(Ranges(command.messages)))
            case commands.EnqueueOne():
                part = Origin(*command.origin), command.bounds, ()
                return self._enqueue(entry.first, [part], command)
            case commands.Return(messages):
                self._count_attempt(Ranges(messages) & self.queued)
            case commands.Seen(messages):
                self.seen |= Ranges(messages) & self.queued
            case commands.Unseen(messages):
                self.seen -= Ranges(messages)
            case commands.DeadLetter(messages, reason, time_ms):
                self._post(*self._dequeue(Ranges(messages)), reason, time_ms)
            case commands.LettersLeft(letters):
                self._leave_outbox(self._letters(letters))
            case commands.Moved(left, again):
                self._leave_outbox(self.outbox.numbers_of(Ranges(left)))
                for parcel in list(self.outbox.parcels_of(self.outbox.numbers_of(Ranges(again)))):
                    taken = self.outbox.take(Ranges((parcel.first_number, parcel.stop_number)))
                    self.outbox.add(taken, parcel.reason, parcel.time_ms)
            case commands.Purge(token, messages, letters):
                self.restored = _NO_BACKUP  # So that the same backup can be loaded again.
                self._remove_counted(token, Ranges(messages), self._letters(letters))
            case commands.Discard(token, messages):
                self._remove_counted(token, Ranges(messages), Ranges())
            case commands.Tombstone():
                self.has_tombstone |= not (self.outbox or self.has_gaps)  # A gap may hide letters.
            case commands.Lose(messages, gap_sum):
                lost = Ranges(messages) & self.live
                self.lost += len(lost)
                if gap_sum in (None, self.gap_sum):
                    self.has_gaps, self.gap_sum, self.unaccounted = False, 0, Ranges()
                self._free(*self._dequeue(lost))
                self._leave_outbox(self.outbox.numbers_of(lost))
            case commands.SetAudience(nodes, active, has_subscribed, away):
                self.audience = Audience(nodes, active, has_subscribed, away)
            case commands.Forget(producers):
                for producer in producers:
                    self.producers.by_id.pop(producer, None)
            case commands.Postpone(messages, due_ms):
                postponed = Ranges(messages) & self.queued
                self.delayed |= postponed
                self.table.put("dues", postponed, lambda a, b: repeat(due_ms, b - a))
            case commands.ForgetIds(before_ms):
                if self.recent_ids.latest_ms < before_ms:
                    self.recent_ids = RecentIds()
            case commands.Persist():
                self.transient = Ranges()
            case commands.BeginRestore(token):
                if self.restored[0] != token and not self.live:
                    self.restored = token, 0
            case commands.Restore():
                return self._restore_messages(entry.first, command)
        return None

    def _letters(self, bounds: Sequence[int]) -> Ranges:
        """A gap may hide deaths, and a logged letter number may then name a later letter."""
        return Ranges(() if self.has_gaps else bounds)

    def _enqueue(
        self, first: int, parts: Sequence[Part], command: commands.Enqueue | commands.EnqueueOne
    ) -> Enqueued:
        if self.has_tombstone:
            return Enqueued(Ranges(), [None] * len(parts))
        refused: list[Sequence[int] | None] = []
        new_count = 0
        news = []
        for part in parts:
            news.append(new := self.producers.admit(part, self.has_gaps))
            refused.append(None if new is None else ())
            new_count += 0 if new is None else len(new)
        added = Ranges((first, first + len(command.sizes)))
        dead = None
        columns = Columns(*command.columns) if command.columns else None
        if new_count < len(command.sizes) or command.limit or (columns and columns.ids):
            # A gap may have held what made room for these, and they may have been confirmed.
            limit = Limit(*command.limit) if command.limit and not self.has_gaps else NO_LIMIT
            left_out, excess = self._screen(
                parts, news, command.sizes, limit, columns, command.time_ms
            )
            added -= left_out.shifted(first)
            dead = excess.shifted(first) if limit.dead_letters else None
            for at, part in enumerate(parts if left_out else ()):
                refused[at] = None if news[at] is None else self.producers.refused(part)
        self._record(first, command.sizes, command.marks, command.time_ms, added, dead)
        if columns:
            self._record_columns(first, columns, added)
        if command.seen:
            self.seen |= added - self.delayed if self.delayed.bounds else added
        return tuple.__new__(Enqueued, (added, refused))

    def _restore_messages(self, first: int, command: commands.Restore) -> Ranges:
        # After a gap, what came before may be unknown, and these may have been reported as loaded.
        is_next = self.has_gaps or self.restored == (command.token, command.position)
        if self.has_tombstone or not is_next:
            return Ranges()
        self.restored = command.token, command.position + len(command.sizes)
        facts = [Facts(*fields) for fields in command.facts]
        marks = [mark for count, mark in command.marks for _ in range(count)]
        start = 0
        for (mark, time_ms), run in groupby(
            zip(marks, (it.arrived_ms for it in facts), strict=True)
        ):
            stop = start + len(list(run))
            span = Ranges.span(first + start, first + stop)
            self._record(
                span.first, command.sizes[start:stop], [(len(span), mark)], time_ms, span, None
            )
            start = stop
        added, keys = Ranges.span(first, first + len(facts)), array("Q", command.keys)
        self.table.put("keys", added & self.keyed, lambda a, b: keys[a - first : b - first])
        self._record_facts(dict(enumerate(facts, first)))
        return added

    def _record_facts(self, facts: Mapping[int, Facts]) -> None:
        delayed = Ranges.of(number for number, it in facts.items() if it.due_ms)
        self.delayed |= delayed
        self.table.put("dues", delayed, lambda a, b: (facts[n].due_ms for n in range(a, b)))
        self.table.put(
            "ttl_starts", delayed, lambda a, b: (facts[n].ttl_start_ms for n in range(a, b))
        )
        self.seen |= Ranges.of(number for number, it in facts.items() if it.redelivered)
        for count, group in groupby(facts, lambda number: facts[number].attempts):
            if count:
                _join(self.attempts, count, Ranges.of(group))
        for death, group in groupby(facts, lambda number: facts[number].death):
            if death:
                self._post(*self._dequeue(Ranges.of(group)), *death)

    def _screen(
        self,
        parts: Sequence[Part],
        news: Sequence[Ranges | None],
        sizes: Sequence[int],
        limit: Limit,
        columns: Columns | None,
        time_ms: int,
    ) -> tuple[Ranges, Ranges]:
        """The positions of the messages that are left out, and of those among them that are new
        and find no room."""
        answered = Ranges()
        starts = []
        at = 0
        for (_, bounds, _), new in zip(parts, news, strict=True):
            numbers = Ranges(bounds)
            if new != numbers:
                answered |= Ranges.of(p for p, n in enumerate(numbers, at) if n not in (new or ()))
            starts.append(at)
            at += len(numbers)
        ids = columns.ids if columns and len(answered) < len(sizes) else b""
        if self.has_gaps:  # Any may have been left out at the time, and must not use up its id.
            ids = b""
        if columns and ids:
            self.recent_ids.advance(time_ms, columns.window_ms)
        room = limit.room(len(self.queued), self.queued_bytes)
        repeats, excess = screen(sizes, answered, ids, self.recent_ids, room, limit.keeps_order)
        for (origin, bounds, _), start in zip(parts, starts, strict=True) if excess else ():
            # Another queue would send again what is refused, though it is a dead letter here now.
            if not limit.dead_letters or source_queue(origin[0]) is None:
                numbered = enumerate(Ranges(bounds), start)
                if own := Ranges.of(number for at, number in numbered if at in excess):
                    self.producers.retract(origin[0], own)
        return answered | repeats | excess, excess

    def _record(
        self,
        first: int,
        sizes: Sequence[int],
        marks: Marks,
        time_ms: int,
        added: Ranges,
        dead: Ranges | None,
    ) -> None:
        kept = added | dead if dead else added
        run_start = first
        is_whole = len(added) == len(sizes)
        for count, mark in marks:
            run = run_start, run_start + count
            for start, stop in (run,) if is_whole else kept.between(*run).runs():
                self.table.add(start, sizes[start - first : stop - first], time_ms, mark.get("ttl"))
            if mark and (marked := added.between(*run)).bounds:
                for flag in mark.keys() & _FLAGS:
                    flagged = getattr(self, flag)
                    flagged |= marked
                if "priority" in mark:
                    _join(self.priorities, mark["priority"], marked)
            run_start += count
        self.queued |= added
        self.live |= kept
        self.queued_bytes += sum(sizes) if is_whole else self.table.weigh(added)
        if dead:
            self._post(dead, self.table.weigh(dead), "maxlen", time_ms)

    def _record_columns(self, first: int, columns: Columns, added: Ranges) -> None:
        dues = array("q", columns.dues)
        keys = array("Q", columns.keys)
        for column in "dues", "ttl_starts":
            self.table.put(column, added & self.delayed, lambda a, b: dues[a - first : b - first])
        self.table.put("keys", added & self.keyed, lambda a, b: keys[a - first : b - first])

    def _dequeue(self, numbers: Ranges) -> tuple[Ranges, int]:
        """Returns those of the messages that were queued, and their bytes."""
        numbers &= self.queued
        body_bytes = self.table.weigh(numbers)
        self.queued -= numbers
        self.queued_bytes -= body_bytes
        for flagged in self.seen, self.transient, self.delayed, self.keyed, self.blind:
            if flagged.bounds:
                flagged -= numbers
        if self.priorities:
            _leave(self.priorities, numbers)
        if self.attempts:
            _leave(self.attempts, numbers)
        return numbers, body_bytes

    def _free(self, numbers: Ranges, body_bytes: int) -> None:
        self.live -= numbers
        self.freed_bytes += body_bytes
        self.table.drop_dead_pages(numbers, self.live)

    def _post(self, messages: Ranges, body_bytes: int, reason: str, time_ms: int) -> None:
        self.outbox.add(messages, reason, time_ms)
        self.outbox_bytes += body_bytes

    def _leave_outbox(self, letters: Ranges) -> None:
        messages = self.outbox.take(letters)
        body_bytes = self.table.weigh(messages)
        self.outbox_bytes -= body_bytes
        self._free(messages, body_bytes)

    def _remove_counted(self, token: int, messages: Ranges, letters: Ranges) -> None:
        before = len(self.live)
        self._free(*self._dequeue(messages))
        self._leave_outbox(letters)
        self.purges[token] = self.purges.pop(token, 0) + before - len(self.live)
        if len(self.purges) > _PURGES_KEPT:
            del self.purges[next(iter(self.purges))]

    def _count_attempt(self, numbers: Ranges) -> None:
        before = [(count, numbers & group) for count, group in self.attempts.items()]
        _leave(self.attempts, numbers)
        for count, group in before:
            _join(self.attempts, count + 1, group)
            numbers -= group
        _join(self.attempts, 1, numbers)


def _join(groups: dict[int, Ranges], key: int, numbers: Ranges) -> None:
    if numbers:
        group = groups.setdefault(key, Ranges())
        group |= numbers


def _leave(groups: dict[int, Ranges], numbers: Ranges) -> None:
    for key, group in list(groups.items()):
        group -= numbers
        if not group:
            del groups[key]
