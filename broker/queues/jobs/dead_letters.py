"""Publishes a queue's outbox, with the queue as producer.

Letters are sorted into a lane for each target, and each lane moves at its own pace, so a target
that is full or down holds up no other. A letter leaves the outbox once every lane is done with it.

Lanes are the leader's alone. The next leader sorts the outbox again and sends what is in it, under
the same numbers, and a target that already has a letter recognises it (see `Origin`).
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Final

from broker.protocol.message import Message
from broker.queues.jobs.host import NOWHERE, JobHost, Letter
from broker.queues.replicated import commands
from broker.queues.replicated.outbox import Parcel
from broker.queues.wire import BATCH_BYTES_MAX, BATCH_MESSAGES_ENOUGH
from broker.ranges import Ranges

_UNSORTED: Final = -2  # The lane that every letter starts in.
_END = 1 << 63

# This many lanes have a batch in memory at once. One that waits longer than a turn makes way.
TURNS = 8
TURN_S = 0.5
LETTERS_AT_ONCE = 1024
# After a refusal, a lane tries a few letters at a time, at growing intervals.
PROBE_LETTERS = 16
RETRY_S = 0.02
RETRY_S_MAX = 1.0
# A failover takes less than this. A target that takes nothing for longer counts as stuck.
STUCK_AFTER_S = 5.0


class Lane:
    def __init__(self, target: int, catalog_version: int, now: float) -> None:
        self.target = target
        self.waiting = Ranges()  # Letter numbers, those on their way included.
        # The catalog's version when its first letters were last routed, and when all were.
        self.routed_by = self.sorted_by = catalog_version
        self.moved_at = now
        self.waits_for_its_node = False


class DeadLetterMover:
    """Moves one queue's letters for one term."""

    def __init__(self, host: JobHost) -> None:
        self._host = host
        self._routes = host.routes
        self._outbox = host.state.outbox
        self._lanes: dict[int, Lane] = {}
        self._stuck: set[int] = set()
        self._sorted_below = 0
        self._version_due = 0  # A lane that was last sorted by an older catalog may have a way out.
        self._shared = Ranges()  # Letters that may be in several lanes.
        self._turns = asyncio.Semaphore(TURNS)

    @property
    def is_stuck(self) -> bool:
        """Whether some letter is waiting for more than its turn."""
        return bool(self._stuck)

    def doubt_routes(self) -> None:
        """Before stuck letters are given up, each is routed once more by today's definitions."""
        self._version_due = self._routes.version

    def moving_lanes(self, stop: int) -> list[Lane]:
        """Those in which some letter below `stop` is only waiting for its turn or its route."""
        return [
            lane
            for lane in self._lanes.values()
            if lane.waiting and lane.waiting.first < stop and not self._is_held_up(lane)
        ]

    def _is_held_up(self, lane: Lane) -> bool:
        if lane.target == NOWHERE or self._host.queue_exists(lane.target):
            return lane.target in self._stuck and lane.sorted_by >= self._version_due
        has_a_body = any(it.start < it.stop for it in self._at_hand(lane.waiting.head(1)))
        return not has_a_body and self._is_overdue(lane)

    def _is_overdue(self, lane: Lane) -> bool:
        return not lane.waits_for_its_node and self._host.now() - lane.moved_at > STUCK_AFTER_S

    @contextmanager
    def _off_the_clock(self, lane: Lane) -> Iterator[None]:
        """A wait for this node's disk, lease or turns does not count against the lane's target."""
        began_at = self._host.now()
        lane.waits_for_its_node = True
        try:
            yield
        finally:
            lane.waits_for_its_node = False
            lane.moved_at += self._host.now() - began_at

    @asynccontextmanager
    async def _turn(self, lane: Lane) -> AsyncIterator[None]:
        with self._off_the_clock(lane):
            await self._turns.acquire()
        try:
            yield
        finally:
            self._turns.release()

    def wake(self) -> None:
        if fresh := self._outbox.numbers.between(self._sorted_below, _END):
            self._sorted_below = fresh.last + 1
            self._add(_UNSORTED, fresh)

    def forget(self, numbers: Ranges) -> None:
        """These letters are being purged."""
        self._shared -= numbers
        for lane in self._lanes.values():
            lane.waiting -= numbers
            if not lane.waiting:
                self._stuck.discard(lane.target)

    def _add(self, target: int, numbers: Ranges) -> None:
        if target not in self._lanes:
            self._lanes[target] = Lane(target, self._routes.version, self._host.now())
            self._host.spawn(self._run(self._lanes[target]))
        self._lanes[target].waiting |= numbers

    def _finish(self, lane: Lane, numbers: Ranges) -> None:
        numbers &= lane.waiting
        lane.waiting -= numbers
        if numbers & self._shared:
            for other in self._lanes.values():
                numbers -= other.waiting
            self._shared -= numbers
        if numbers:
            self._host.propose(commands.LettersLeft(numbers.bounds), lambda _: self._host.notify())

    async def _run(self, lane: Lane) -> None:
        pause_s = 0.0
        while lane.waiting:
            if lane.target == NOWHERE:
                await self._hold(lane)
            elif not self._host.queue_exists(lane.target):  # Unsorted, or bound for a deleted one.
                if await self._sort(lane, lane.waiting.head(LETTERS_AT_ONCE)):
                    lane.moved_at = self._host.now()
            elif await self._send(lane, PROBE_LETTERS if pause_s else self._count_for(lane)):
                self._stuck.discard(lane.target)
                pause_s = 0.0
                lane.moved_at = self._host.now()
            else:
                pause_s = min(2 * pause_s or RETRY_S, RETRY_S_MAX)
                await asyncio.sleep(pause_s)
                await self._divert(lane)  # The next try goes by the bindings of that moment.
        del self._lanes[lane.target]
        self._stuck.discard(lane.target)

    # Routing.

    async def _sort(self, lane: Lane, numbers: Ranges) -> Ranges:
        """Move the first of these to the lanes that they belong in. Returns those looked at."""
        letters = await self._read(lane, numbers)
        with self._off_the_clock(lane):
            while not self._routes.are_current():
                await asyncio.sleep(RETRY_S_MAX)
        numbers = Ranges.of(letter.number for letter in letters) & lane.waiting
        by_target = self._routes.sort([letter for letter in letters if letter.number in numbers])
        leaving = numbers - by_target.pop(lane.target, Ranges())
        placed = Ranges()
        for target, own in by_target.items():
            if own := own & leaving:
                self._shared |= own & placed
                placed |= own
                self._add(target, own)
        lane.waiting -= placed
        # A letter that had a target when it died keeps it, sooner than be dropped.
        if not self._host.queue_exists(lane.target):
            dropped = leaving - placed
            if queue := self._host.queue:
                queue.backlog.count_dropped("dead_letter", len(dropped))
            self._finish(lane, dropped)
        await asyncio.sleep(0)
        return numbers

    async def _divert(self, lane: Lane) -> bool:
        """Move on the letters of a lane that is held up, for as long as new definitions send its
        first ones elsewhere. Returns whether any went."""
        version, before = self._routes.version, lane.waiting.copy()
        if lane.sorted_by < self._version_due:
            await self._sort_all(lane)
        while lane.waiting and lane.routed_by < version:
            async with self._turn(lane):
                looked_at = await self._sort(lane, lane.waiting.head(BATCH_MESSAGES_ENOUGH))
            if not looked_at - lane.waiting:
                lane.routed_by = version
        return bool(before - lane.waiting)

    async def _hold(self, lane: Lane) -> None:
        self._stuck.add(NOWHERE)
        await asyncio.sleep(RETRY_S_MAX)
        if lane.routed_by < self._routes.version:
            await self._sort_all(lane)

    async def _sort_all(self, lane: Lane) -> None:
        """As far as the first letter whose body is being fetched, which none may pass."""
        version, numbers = self._routes.version, lane.waiting.copy()
        while numbers := numbers & lane.waiting:
            async with self._turn(lane):
                looked_at = await self._sort(lane, numbers.head(BATCH_MESSAGES_ENOUGH))
            if not looked_at and numbers.first in lane.waiting:  # Else a purge took them meanwhile.
                break
            numbers -= looked_at
            if lane.sorted_by >= self._version_due:
                await asyncio.sleep(RETRY_S)  # A busy catalog must not keep the node at this.
        else:
            lane.routed_by = version
        lane.sorted_by = version

    # Sending.

    def _count_for(self, lane: Lane) -> int:
        """A queue with a limit gets one batch, or it might refuse the first and take the next."""
        return BATCH_MESSAGES_ENOUGH if self._routes.has_limit(lane.target) else LETTERS_AT_ONCE

    async def _send(self, lane: Lane, count: int) -> bool:
        """Returns whether the target took all that it was sent."""
        if not self._is_worth_waiting_for(lane):
            return False
        async with self._turn(lane):
            letters = await self._read(lane, lane.waiting.head(count))
            letters = [letter for letter in letters if letter.number in lane.waiting]
            if not letters or not self._host.queue_exists(self._host.id):
                return False
            batch = self._routes.send(letters, lane.target)
            try:
                await batch.answered(TURN_S)
            except asyncio.CancelledError:
                batch.abandon()
                raise
        try:
            while not await batch.answered(TURN_S) and self._is_worth_waiting_for(lane):
                if lane.target in self._stuck and await self._divert(lane):
                    break
        finally:
            batch.abandon()
        self._finish(lane, batch.confirmed)
        if batch.was_refused and lane.waiting and self._host.queue_exists(lane.target):
            self._stuck.add(lane.target)
        return len(batch.confirmed) == batch.count

    def _is_worth_waiting_for(self, lane: Lane) -> bool:
        if lane.waiting and self._is_overdue(lane):
            self._stuck.add(lane.target)
        return self._routes.has_leader(lane.target)

    async def _read(self, lane: Lane, numbers: Ranges) -> list[Letter]:
        """The first of these, about a batch of them."""
        parcels = list(self._at_hand(numbers))
        wanted = Ranges()
        for parcel in parcels:
            wanted.add(parcel.start, parcel.stop)
        letters = list[Letter]()
        size_bytes = 0
        found: dict[int, Message] = {}
        for parcel in parcels:
            for number, at in enumerate(range(parcel.start, parcel.stop), parcel.first_number):
                if at not in found:
                    if size_bytes >= BATCH_BYTES_MAX:
                        return letters
                    with self._off_the_clock(lane):
                        more = await self._host.read(wanted.between(at, _END))
                    size_bytes += sum(
                        len(message[1]) + len(message[2]) for message in more.values()
                    )
                    wanted -= Ranges.of(more)
                    found |= more
                if at in found:
                    letters.append(Letter(number, found[at], parcel.reason, parcel.time_ms))
        if parcels and not letters:
            # This wait is on the clock: the body may never come, and a purge has to end.
            await asyncio.sleep(RETRY_S_MAX)
        return letters

    def _at_hand(self, numbers: Ranges) -> Iterator[Parcel]:
        """These letters, short of the first whose body is being fetched, which none may pass."""
        for parcel in self._outbox.parcels_of(numbers):
            if missing := self._host.missing.between(parcel.start, parcel.stop):
                yield parcel._replace(stop=missing.first)
                return
            yield parcel
