"""A producer's routed messages: gathers a batch for each queue, and merges their answers."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING

from broker.node.forwarding.chain import Batch, Chain, Verdict
from broker.node.forwarding.pacing import UNPACED_BYTES_MAX
from broker.protocol.bulk import BULK_BYTES_MIN
from broker.protocol.message import Message, Outcome, pack_messages
from broker.protocol.sharing import share
from broker.queues import wire
from broker.queues.marks import Mark
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.node import Node

BATCH_BYTES_MAX = 1 << 20
# More would save little, and a window that moves as one batch keeps one process busy at a time.
BATCH_MESSAGES_ENOUGH = 192
_NO_NUMBER = 1 << 64
_properties, _body = itemgetter(1), itemgetter(2)


def weight_of(messages: Sequence[Message]) -> int:
    return sum(map(len, map(_body, messages))) + sum(map(len, map(_properties, messages)))


def _packed(messages: Sequence[Message]) -> tuple[list[int], bytes]:
    return list(map(len, map(_body, messages))), share(pack_messages(messages))


def _cut_after_large_bodies(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """A body that comes last in its batch is found, and passed on, without a copy."""
    start = 0
    for stop, (_, _, body) in enumerate(messages, 1):
        if len(body) >= BULK_BYTES_MIN or stop == len(messages):
            yield messages[start:stop]
            start = stop


class Run:
    """Consecutive messages that go to the same queues."""

    __slots__ = ("awaited", "homes", "refused", "size_bytes", "start", "stop", "unknown")

    def __init__(
        self, start: int, stop: int, size_bytes: int, queues: int, mandatory: bool
    ) -> None:
        self.start, self.stop, self.size_bytes, self.awaited = start, stop, size_bytes, queues
        # It is refused if this many of its queues turn out to be deleted.
        self.homes = queues if mandatory else queues + 1
        self.refused: Ranges | None = None
        self.unknown: Ranges | None = None


class Draft:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.messages: list[Message] = []
        self.marks: list[tuple[int, Mark]] = []
        self.size_bytes = 0


class Sender:
    def __init__(
        self,
        node: "Node",
        on_resolved: Callable[[Ranges, Outcome, str], None],
        *,
        producer: bytes,
        epoch: int = 0,
        resent_below: int = 0,
    ) -> None:
        self._node, self._on_resolved = node, on_resolved
        self.producer, self.epoch, self.resent_below = producer, epoch, resent_below
        # A native client's: it may not have heard what this node has, and may ask again.
        self.lowest_unresolved = _NO_NUMBER
        self.finished: Sequence[int] | None = None  # A queue's: see `Origin`.
        self.unresolved_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._drafts: dict[int, Draft] = {}
        self._chains: dict[int, Chain] = {}
        self._chains_pruned_at = 0

    def send(
        self,
        first: int,
        messages: Sequence[Message],
        queue_ids: Sequence[int],
        mark: Mark,
        mandatory: bool = False,
    ) -> None:
        size_bytes = weight_of(messages)
        if len(queue_ids) > 1 and size_bytes >= BULK_BYTES_MIN:
            for part in _cut_after_large_bodies(messages):
                run = Run(first, first + len(part), weight_of(part), len(queue_ids), mandatory)
                self._fan_out(run, part, queue_ids, mark)
                first = run.stop
            return
        run = Run(first, first + len(messages), size_bytes, len(queue_ids), mandatory)
        self.unresolved_bytes += run.size_bytes
        if not self._drafts:
            self._loop.call_soon(self._flush)
        for queue_id in queue_ids:
            draft = self._drafts.get(queue_id) or self._drafts.setdefault(queue_id, Draft())
            draft.runs.append(run)
            draft.messages += messages
            draft.size_bytes += run.size_bytes
            if draft.marks and draft.marks[-1][1] == mark:
                draft.marks[-1] = draft.marks[-1][0] + len(messages), mark
            else:
                draft.marks.append((len(messages), mark))
            if draft.size_bytes >= BATCH_BYTES_MAX or len(draft.messages) >= BATCH_MESSAGES_ENOUGH:
                self._post(queue_id, self._drafts.pop(queue_id))

    def _fan_out(
        self, run: Run, messages: Sequence[Message], queue_ids: Sequence[int], mark: Mark
    ) -> None:
        """The run is a batch of its own, so that every queue has the very same payload."""
        self.unresolved_bytes += run.size_bytes
        sizes, payload = _packed(messages)
        done, marks = partial(self._on_verdict, [run]), [(len(messages), mark)]
        is_paced, now = len(payload) * len(queue_ids) > UNPACED_BYTES_MAX, self._loop.time()
        add = self._node.forwarders.pacer.add if is_paced else Chain.add
        for queue_id in queue_ids:
            if draft := self._drafts.pop(queue_id, None):
                self._post(queue_id, draft)
            batch = Batch(Ranges.span(run.start, run.stop), sizes, marks, payload, done, now)
            add(self._chain(queue_id), batch)

    def _flush(self) -> None:
        while self._drafts:
            queue_id = next(iter(self._drafts))
            self._post(queue_id, self._drafts.pop(queue_id))

    def _post(self, queue_id: int, draft: Draft) -> None:
        numbers = Ranges()
        for run in draft.runs:
            numbers.add(run.start, run.stop)
        sizes, payload = _packed(draft.messages)
        done = partial(self._on_verdict, draft.runs)
        self._chain(queue_id).add(
            Batch(numbers, sizes, draft.marks, payload, done, self._loop.time())
        )

    def _chain(self, queue_id: int) -> Chain:
        if queue_id not in self._chains:
            # A server that answers a stream of temporary queues must not remember them all.
            if len(self._chains) > 2 * self._chains_pruned_at + 64:
                queues = self._node.catalog.queues
                self._chains = {q: chain for q, chain in self._chains.items() if q in queues}
                self._chains_pruned_at = len(self._chains)
            self._chains[queue_id] = Chain(self._node.forwarders.to(queue_id), self)
        return self._chains[queue_id]

    def _on_verdict(self, runs: list[Run], verdict: Verdict) -> None:
        finished, refused, unknown = Ranges(), Ranges(), Ranges()
        for run in runs:
            if verdict.queue_is_gone:  # As if it had been deleted just before the publish.
                run.homes -= 1
                if not run.homes:
                    run.refused = Ranges.span(run.start, run.stop)
            elif verdict.refused or verdict.unknown:
                run.refused = verdict.refused.between(run.start, run.stop) | (
                    run.refused or Ranges()
                )
                run.unknown = verdict.unknown.between(run.start, run.stop) | (
                    run.unknown or Ranges()
                )
            run.awaited -= 1
            if not run.awaited:
                self.unresolved_bytes -= run.size_bytes
                finished.add(run.start, run.stop)
                if run.refused or run.unknown:
                    refused |= run.refused or Ranges()
                    unknown |= run.unknown or Ranges()
        if refused or unknown:
            reason = verdict.reason or "one of the queues that it was routed to did not take it"
            finished -= refused | unknown
            for numbers, outcome in (
                (refused - unknown, Outcome.REFUSED),
                (unknown, Outcome.UNKNOWN),
            ):
                if numbers:
                    self._on_resolved(numbers, outcome, reason)
        if finished:
            self._on_resolved(finished, Outcome.CONFIRMED, "")

    def abandon(self) -> None:
        """Stop trying, and report nothing more."""
        self._on_resolved = lambda *_: None
        self._drafts.clear()
        for chain in self._chains.values():
            chain.forwarder.drop(chain, "")

    def retire(self) -> None:
        """Let the queues forget this producer. Only if no copy of a batch can still arrive."""
        for chain in self._chains.values():
            chain.forwarder.send(wire.FORGET, self.producer)
        self._chains.clear()
