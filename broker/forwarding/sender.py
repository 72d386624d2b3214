"""A publisher's routed messages: hands them to each queue's chain, and merges the answers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter

from broker.forwarding.batch import Run, pack
from broker.forwarding.chain import Chain, Source
from broker.forwarding.forwarder import Forwarder
from broker.forwarding.forwarders import Forwarders
from broker.forwarding.pacing import UNPACED_BYTES_MAX
from broker.protocol.bulk import BULK_BYTES_MIN
from broker.protocol.message import Message, Outcome
from broker.queues import wire
from broker.queues.marks import Mark
from broker.ranges import Ranges

_properties = itemgetter(1)
_body = itemgetter(2)


def weight_of(messages: Sequence[Message]) -> int:
    if len(messages) == 1:
        return len(messages[0][1]) + len(messages[0][2])
    return sum(map(len, map(_body, messages))) + sum(map(len, map(_properties, messages)))


def _cut_after_large_bodies(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """A body that comes last in its batch is found, and passed on, without a copy."""
    start = 0
    for stop, (_, _, body) in enumerate(messages, 1):
        if len(body) >= BULK_BYTES_MIN or stop == len(messages):
            yield messages[start:stop]
            start = stop


class Sender:
    """With no `source`, its messages join those of the node's other such publishers."""

    def __init__(
        self,
        forwarders: Forwarders,
        on_resolved: Callable[[Ranges, Outcome, str], None],
        source: Source | None = None,
    ) -> None:
        self._forwarders = forwarders
        self._on_resolved = on_resolved
        self._source = source
        self.unresolved_bytes = 0
        self._chains: dict[Forwarder, Chain] = {}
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
        stop = first + len(messages)
        self.unresolved_bytes += size_bytes
        if len(queue_ids) > 1 and size_bytes >= BULK_BYTES_MIN:
            self._fan_out(first, messages, queue_ids, mark, mandatory)
            return
        run = Run(first, stop, size_bytes, len(queue_ids), mandatory, self._on_answered)
        for queue_id in queue_ids:
            forwarder = self._forwarders.to(queue_id)
            forwarder.publish(self._own_chain(forwarder), run, messages, mark)

    def _fan_out(
        self,
        first: int,
        messages: Sequence[Message],
        queue_ids: Sequence[int],
        mark: Mark,
        mandatory: bool,
    ) -> None:
        """Each part is a batch of its own, so that every queue has the very same payload."""
        for part in _cut_after_large_bodies(messages):
            stop = first + len(part)
            packed = pack(part)
            run = Run(first, stop, weight_of(part), len(queue_ids), mandatory, self._on_answered)
            for forwarder in map(self._forwarders.to, queue_ids):
                chain, batch = forwarder.publish(
                    self._own_chain(forwarder), run, part, mark, packed
                )
                if run.size_bytes * len(queue_ids) > UNPACED_BYTES_MAX:
                    self._forwarders.pacer.hold(batch, partial(forwarder.resume, chain))
            first = stop

    def _own_chain(self, forwarder: Forwarder) -> Chain | None:
        if self._source is None:
            return None
        if forwarder not in self._chains:
            # A server that answers a stream of temporary queues must not remember them all.
            if len(self._chains) > 2 * self._chains_pruned_at + 64:
                self._chains = {
                    f: chain
                    for f, chain in self._chains.items()
                    if not (f.is_deleted or f.is_dropped)
                }
                self._chains_pruned_at = len(self._chains)
            self._chains[forwarder] = forwarder.new_chain(self._source)
        return self._chains[forwarder]

    def _on_answered(self, runs: list[Run]) -> None:
        confirmed = Ranges()
        refused = None
        unknown = Ranges()
        reason = ""
        for run in runs:
            self.unresolved_bytes -= run.size_bytes
            confirmed.add(run.start, run.stop)
            if run.trouble:
                refused = run.trouble.refused if refused is None else refused | run.trouble.refused
                unknown |= run.trouble.unknown
                reason = run.trouble.reason
        if refused is not None:
            confirmed -= refused | unknown
            for numbers, outcome in (
                (refused - unknown, Outcome.REFUSED),
                (unknown, Outcome.UNKNOWN),
            ):
                if numbers:
                    self._on_resolved(numbers, outcome, reason)
        if confirmed.bounds:
            self._on_resolved(confirmed, Outcome.CONFIRMED, "")

    def abandon(self) -> None:
        """Stop trying what has a chain of its own, and report nothing more."""
        self._on_resolved = lambda *_: None
        for forwarder, chain in self._chains.items():
            forwarder.drop(chain, "")

    def retire(self) -> None:
        """Let the queues forget its source. Only if no copy of a batch can still arrive."""
        for forwarder, chain in self._chains.items():
            forwarder.send(wire.Forget(chain.source.producer))
        self._chains.clear()
