"""The leader's side of publishing: logs each batch, and answers once it is applied."""

from collections.abc import Callable, Sequence
from typing import Any

from broker.protocol.message import PRODUCER_IDLE_S
from broker.queues import wire
from broker.queues.leader.host import QueueHost
from broker.queues.marks import as_queue_reads
from broker.queues.replicated import commands
from broker.queues.replicated.admission import Limit
from broker.queues.replicated.columns import read_columns
from broker.queues.replicated.producers import Epoch, Origin, source_queue
from broker.queues.replicated.state import Enqueued, QueueState
from broker.ranges import Ranges

# Senders that gave up on a stuck leader keep sending; past this they are told to come back.
UNCOMMITTED_BYTES_MAX = 64 << 20


class Intake:
    def __init__(
        self, host: QueueHost, state: QueueState, on_enqueued: Callable[[Ranges], None]
    ) -> None:
        self._host, self._state, self._on_enqueued = host, state, on_enqueued
        self.uncommitted_count = self._uncommitted_bytes = 0
        self.published_count = 0
        self._idle: dict[bytes, None] = {}
        self._turned_away: dict[bytes, Epoch] = {}
        self._sweep()

    def publish(self, node: str, batch: Sequence[Any], limit: Limit | None, seen: bool) -> None:
        origin_fields, numbers, sizes, marks, payload = batch
        origin, host = Origin(*origin_fields), self._host
        self._idle.pop(origin.producer, None)

        def answer_resend() -> None:
            host.send(node, wire.RESEND, origin.producer, origin.epoch)

        if self._turned_away.get(origin.producer) == origin.epoch:
            return  # Its chain is broken, so logging it would only waste space.
        self._turned_away.pop(origin.producer, None)
        if self._uncommitted_bytes > UNCOMMITTED_BYTES_MAX or not host.take_room(len(payload)):
            self._turned_away[origin.producer] = origin.epoch
            # In its turn, after the answers to the batches before it, or they would be resent too.
            if self.uncommitted_count:
                host.propose((commands.FORGET, ()), lambda _: answer_resend())
            else:
                answer_resend()
            return

        def answer(result: Enqueued | None) -> None:
            self.uncommitted_count -= len(sizes)
            self._uncommitted_bytes -= payload_bytes
            if result is None:
                answer_resend()
                return
            refused = result.refused.bounds
            host.send(node, wire.PUBLISHED, origin.producer, origin.epoch, numbers[-1] - 1, refused)
            self.published_count += len(result.added)
            self._on_enqueued(result.added)

        payload_bytes = len(payload)
        self.uncommitted_count += len(sizes)
        self._uncommitted_bytes += payload_bytes
        marks = [(count, as_queue_reads(mark, host.settings)) for count, mark in marks]
        # A dead letter that comes round again is the same message, and no duplicate of it.
        is_forwarded = source_queue(origin.producer) is not None
        now_ms, window_ms = host.wall_ms(), 0 if is_forwarded else host.settings.dedup_window_ms
        columns = read_columns(payload, marks, now_ms, window_ms or 0)
        # What can leave on the strength of this entry alone is synced, even if it is transient.
        # Otherwise a resend after a power cut would be taken as new, and leave twice.
        may_leave = seen or (limit is not None and limit.dead_letters)
        host.propose(
            (commands.ENQUEUE, now_ms, origin, numbers, sizes, marks, limit, seen, columns),
            answer,
            payload=payload,
            size=len(sizes),
            sync=may_leave or not all("transient" in mark for _, mark in marks),
        )

    def forget(self, producer: bytes) -> None:
        self._host.propose((commands.FORGET, [producer]), sync=False)

    def _gives_up(self, producer: bytes) -> bool:
        """A client resends only for so long. A queue does whenever it runs again."""
        source = source_queue(producer)
        return source is None or not self._host.queue_exists(source)

    def _sweep(self) -> None:
        self._turned_away.clear()
        if self._idle:
            self._host.propose((commands.FORGET, list(self._idle)))
        producers = filter(self._gives_up, self._state.producers.by_id)
        self._idle = {p: None for p in producers if p not in self._idle}
        expired_ms = self._host.wall_ms() - (self._host.settings.dedup_window_ms or 0)
        if self._state.recent_ids and self._state.recent_ids.latest_ms < expired_ms:
            self._host.propose((commands.FORGET_IDS, expired_ms))
        self._host.later(PRODUCER_IDLE_S, self._sweep)
