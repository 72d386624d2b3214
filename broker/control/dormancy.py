"""Decides when a queue falls asleep, and wakes the dormant ones that have something to do.

A leader puts its queue to sleep once nobody has used it for a while and nothing is left to do. A
client's request wakes it by way of its keeper. What no client asks for is found here: a message
that falls due, new settings, and replicas that are missing, behind or in the wrong place.
"""

import asyncio
import heapq
from collections.abc import Callable, Collection

import msgspec

from broker.catalog.definitions import QueueDefinition
from broker.control.placement import Placement
from broker.hosting.dormant import DormantReplicas, Nap
from broker.hosting.figures import earliest_ttl_start_ms
from broker.hosting.led_queue import LedQueue
from broker.hosting.led_queues import LedQueues
from broker.hosting.replicas import Replicas
from broker.hosting.rows import Row, Summary, fingerprint
from broker.metadata.metadata import Metadata
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.queues.leader.clocks import Clocks
from broker.replication.reign import TERM_MAX, incarnation_of
from broker.tasks import sliced

TICK_S = 0.5
# With more replicas than this awake on a node, its queues fall asleep after a short while. One that
# is then soon needed again is given the usual time, so that a queue in steady use stays awake.
CROWD = 500
CROWDED_AFTER_S = 2.0
# A queue is woken this long before it has something to do, and sleeps only for longer than twice.
AHEAD_S = 1.5
OVERDUE_MS = 5000
# After a change, the other nodes have this long to announce their rests before a lack is acted on.
RESTS_WAIT_S = 2.0
# Queues that no client is waiting for are woken this many at a time. Unless they are due, they also
# wait while this many others have only just woken.
WAKES_AT_ONCE = 32
WAKE_POLL_S = 0.02
JUST_WOKEN_MAX = 300
# Each wake uses a term. From this one on a queue stays awake, and keeps the rest for failovers.
SLEEPLESS_TERM = TERM_MAX // 2 + 1


class Dormancy:
    """Its three chores serve all of a node's queues."""

    def __init__(
        self,
        after_s: float,
        *,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        placement: Placement,
        replicas: Replicas,
        dormant: DormantReplicas,
        led_queues: LedQueues,
        wall_ms: Callable[[], int],
    ) -> None:
        self._after_s = after_s
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._catalog = metadata.catalog
        self._membership = metadata.membership
        self._placement = placement
        self._replicas = replicas
        self._dormant = dormant
        self._led_queues = led_queues
        self._wall_ms = wall_ms
        self._now = asyncio.get_running_loop().time
        # The dormant queues to look at: those that have changed in this period, and in the last.
        self._fresh: set[int] = set()
        self._ripe: set[int] = set()
        self._alarms: list[tuple[int, int]] = []  # A heap of (wall time, queue id).
        self._alarm_ms: dict[int, int] = {}
        self._wanted: dict[int, None] = {}
        dormant.on_asleep = self._on_asleep

    def review(self, queue_ids: Collection[int] | None = None) -> None:
        """Something has changed for these queues, or for all."""
        rows = self._dormant.rows
        self._fresh.update(rows if queue_ids is None else filter(rows.get, queue_ids))

    # Falling asleep.

    async def keep_putting_to_sleep(self) -> None:
        while True:
            await asyncio.sleep(min(TICK_S, self._after_s))
            await self._put_idle_queues_to_sleep()

    async def _put_idle_queues_to_sleep(self) -> None:
        is_crowded = len(self._replicas.hosted) > CROWD
        soon_s = min(self._after_s, CROWDED_AFTER_S) if is_crowded else self._after_s
        idle = []
        async for led in sliced(list(self._led_queues.led.values()), 2000):
            was_needed_soon = led.slept_s is not None and led.slept_s < self._after_s
            if led.idle_s() >= (self._after_s if was_needed_soon else soon_s):
                idle.append(led)
        async for led in sliced(idle, 25):
            led.run(self._try_to_sleep, led)

    def _try_to_sleep(self, led: LedQueue) -> None:
        leader, queue = led.hosted.replica.leader, self._catalog.queues.get(led.id)
        if not (leader and queue and led.idle_s() and leader.may_sleep and self._knows_enough()):
            return
        # A queue that wakes cannot doubt resends, since the very publish that woke it is one.
        if led.hosted.is_being_mended or led.may_have_forgotten():
            return
        rest = led.prepare_to_sleep() if led.term < SLEEPLESS_TERM else None
        if rest is None or not self.is_in_place(queue, leader.replica.roster.voters):
            return
        summary, clocks = rest
        due_ms = self._due_ms(led.id, summary, clocks.unused_s)
        if due_ms is None or due_ms > self._wall_ms() + 2000 * AHEAD_S:
            # This reads the whole table, so it waits until the sleep is certain.
            ttl_start_ms = earliest_ttl_start_ms(led.state)
            summary = msgspec.structs.replace(summary, ttl_start_ms=ttl_start_ms)
            leader.sleep(msgspec.to_builtins((summary, clocks), builtin_types=[bytes]))

    def _knows_enough(self) -> bool:
        return self._links.in_service and self._metadata.is_trusted

    def is_in_place(self, queue: QueueDefinition, voters: Collection[str]) -> bool:
        """Whether it may sleep with these replicas, since its reconciler would change nothing."""
        staying = self._membership.staying()
        if not queue.durable or queue.conversion or not set(voters) <= set(staying):
            return False
        if queue.type != "quorum":
            return len(voters) == 1 and self._catalog.mirroring(queue.id) is None
        return set(voters) == set(queue.nodes) == set(self._placement.quorum_nodes(queue))

    def found_asleep(self, queue: QueueDefinition) -> Summary | None:
        """For a new queue that can begin dormant."""
        if not self.is_in_place(queue, [node for node, _ in queue.founders]):
            return None
        return Summary(fingerprint(self._catalog.settings(queue.id), is_empty=True))

    # Waking.

    def _on_asleep(self, queue_id: int) -> None:
        self._fresh.add(queue_id)
        self._wanted.pop(queue_id, None)
        self._set_alarm(queue_id)

    def _due_ms(self, queue_id: int, summary: Summary, unused_s: float) -> int | None:
        if (expires_ms := self._catalog.settings(queue_id).expires_ms) is None:
            return summary.due_ms
        ends_ms = self._wall_ms() + expires_ms - int(1000 * unused_s)
        return ends_ms if summary.due_ms is None else min(ends_ms, summary.due_ms)

    def _set_alarm(self, queue_id: int) -> None:
        self._alarm_ms.pop(queue_id, None)
        if queue_id not in self._catalog.queues:
            return
        unused_s = 0.0
        if self._catalog.settings(queue_id).expires_ms is not None:
            nap = self._dormant.naps.setdefault(queue_id, Nap(self._now(), Clocks()))
            unused_s = nap.clocks.unused_s + self._now() - nap.began_at
        due_ms = self._due_ms(queue_id, self._dormant.rows[queue_id].summary, unused_s)
        if due_ms is not None:
            self._alarm_ms[queue_id] = alarm_ms = due_ms - int(1000 * AHEAD_S)
            heapq.heappush(self._alarms, (alarm_ms, queue_id))
        if len(self._alarms) > 2 * len(self._dormant.rows) + 64:
            rows = self._dormant.rows
            self._alarm_ms = {id: ms for id, ms in self._alarm_ms.items() if id in rows}
            self._alarms = sorted((ms, id) for id, ms in self._alarm_ms.items())

    async def keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(RESTS_WAIT_S)
            if not self._knows_enough():
                continue
            ripe, self._ripe, self._fresh = self._ripe, self._fresh, set()
            async for queue_id in sliced(sorted(ripe), 500):
                if self._awaits_rests(queue_id):
                    self._fresh.add(queue_id)
                elif self._dormant.is_asleep(queue_id) and self._needs_waking(queue_id):
                    self._wanted[queue_id] = None

    def _awaits_rests(self, queue_id: int) -> bool:
        """A node that is starting, or taking in an import, has yet to announce its later queues."""
        reports = self._metadata.reports.of_peers
        return any(
            peer not in reports or queue_id > reports[peer].seen_through
            for peer in self._links.peers
            if self._links.reachable(peer)
        )

    def _needs_waking(self, queue_id: int) -> bool:
        """Only its keeper wakes a queue that has one, so that its replicas do not all stand."""
        row, queue = self._dormant.rows[queue_id], self._catalog.queues.get(queue_id)
        if queue is None:
            return False
        if self._has_missed_a_repair(queue_id, row):
            return True
        in_reach = [node for node in row.voters if self._links.reachable(node)]
        if (lead := self._directory.lead(queue_id)) is None:
            return len(in_reach) > len(row.voters) // 2
        if lead.reign != row.rest_reign:  # It has been left behind, and may have been left out.
            is_wanted = self._links.node_id in self._metadata.diagnosis.holders(queue)
            return not is_wanted or self._directory.has_leader(queue_id)
        if lead.node != self._links.node_id:
            return False
        return (
            len(self._directory.dormant_nodes(queue_id)) < len(in_reach)
            or not row.summary.holds_under(self._catalog.settings(queue_id))
            or not self.is_in_place(queue, row.voters)
            or (queue_id in self._alarm_ms and self._alarm_ms[queue_id] <= self._wall_ms())
        )

    def _has_missed_a_repair(self, queue_id: int, row: Row) -> bool:
        return self._metadata.last_repair(queue_id) > incarnation_of(row.reign)

    async def keep_waking(self) -> None:
        """Those that are due go first. A replica that is not the keeper looks again a little later,
        since in a partial partition each node may take another for the keeper."""
        while True:
            room = WAKES_AT_ONCE - self._dormant.waking_count
            now_ms, looked_at = self._wall_ms(), 0
            while self._alarms and self._alarms[0][0] <= now_ms and room > 0 and looked_at < 2000:
                alarm_ms, queue_id = heapq.heappop(self._alarms)
                looked_at += 1
                room -= self._on_alarm(queue_id, alarm_ms)
            while self._wanted and room > 0 and len(self._dormant.woken) < JUST_WOKEN_MAX:
                self._dormant.wake(self._wanted.popitem()[0], for_a_client=False)
                room -= 1
            is_behind = self._wanted or (self._alarms and self._alarms[0][0] <= now_ms)
            await asyncio.sleep(WAKE_POLL_S if is_behind else TICK_S)

    def _on_alarm(self, queue_id: int, alarm_ms: int) -> bool:
        """Returns whether it wakes the queue."""
        due_ms, lead = self._alarm_ms.get(queue_id), self._directory.lead(queue_id)
        if due_ms is None or lead is None or not self._dormant.is_asleep(queue_id):
            return False
        is_keeper = lead.node == self._links.node_id
        if alarm_ms == due_ms + OVERDUE_MS or (alarm_ms == due_ms and is_keeper):
            self._dormant.wake(queue_id, for_a_client=False)
            return True
        if alarm_ms == due_ms:
            heapq.heappush(self._alarms, (due_ms + OVERDUE_MS, queue_id))
        return False
