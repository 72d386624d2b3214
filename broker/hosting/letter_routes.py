"""Where each letter in a queue's outbox goes, and in what form: a dead one through the dead-letter
exchange, and a redriven one back to the queue that it died in."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from broker.catalog.definitions import QueueDefinition
from broker.catalog.matchers import with_hashed_properties
from broker.catalog.names import quoted
from broker.forwarding.chain import Source
from broker.forwarding.forwarders import Forwarders
from broker.forwarding.sender import Sender, weight_of
from broker.metadata.metadata import Metadata
from broker.protocol.message import Message, Outcome
from broker.protocol.properties import inspect_properties
from broker.protocol.tables import split_table
from broker.queues import deaths
from broker.queues.jobs.host import NOWHERE, Letter
from broker.queues.marks import DELAY, ORDER_KEY, Mark, marks_of
from broker.queues.replicated.outbox import REDRIVE
from broker.queues.replicated.producers import queue_as_producer
from broker.queues.replicated.state import QueueState
from broker.queues.wire import BATCH_BYTES_MAX
from broker.ranges import Ranges
from broker.replication.reign import incarnation_of
from broker.tasks import Signal

logger = logging.getLogger("broker.queues")

_ALL_NUMBERS = 1 << 63
_Runs = list[tuple[int, list[Message], Mark]]  # Each starts with its first letter's number.


class LetterRoutes:
    """The `Routes` of one queue, for one term."""

    def __init__(
        self,
        queue: QueueDefinition,
        reign: int,
        state: QueueState,
        metadata: Metadata,
        forwarders: Forwarders,
    ) -> None:
        self._id = queue.id
        self._vhost = queue.vhost
        self._name = queue.name
        self._reign = reign
        self._outbox = state.outbox
        self._catalog = metadata.catalog
        self._lease = metadata.lease
        self._forwarders = forwarders

    @property
    def version(self) -> int:
        return self._catalog.version

    def are_current(self) -> bool:
        return not self._lease.doubt() and self._id in self._catalog.queues

    def has_leader(self, target: int) -> bool:
        return self._forwarders.to(target).lead is not None

    def has_limit(self, target: int) -> bool:
        settings = self._catalog.settings(target)
        return settings.length_max is not None or settings.bytes_max is not None

    def send(self, letters: Sequence[Letter], target: int) -> "SentLetters":
        """The queue is their producer, and any of them may have been sent by an earlier leader.
        A target with a limit gets only those that fit one batch."""
        finished = self._outbox.gaps_below(letters[0].number)
        lowest = self._outbox.numbers.first
        producer = queue_as_producer(self._id, incarnation_of(self._reign))
        source = Source(producer, self._reign, _ALL_NUMBERS, lowest, finished)
        runs = self._addressed(letters, target)
        if target in self._catalog.queues and self.has_limit(target):
            runs = _first_batch(runs)
        return SentLetters(self._forwarders, source, target, runs)

    def origin_of(self, message: Message) -> int | None:
        """The queue that it last died in, if that is another one and still exists."""
        history = deaths.history_of(deaths.headers_of(message))
        origin = self._catalog.find_queue(self._vhost, history[0]["queue"]) if history else None
        return origin.id if origin and origin.id != self._id else None

    def why_no_origin(self, message: Message) -> str:
        """Completes "it", for a message whose `origin_of` is None."""
        if not (history := deaths.history_of(deaths.headers_of(message))):
            return "has no history of being dead-lettered by this broker"
        if (name := history[0]["queue"]) == self._name:
            return "last died in this same queue"
        return f"died in queue {quoted(name)}, which has been deleted"

    def sort(self, letters: Sequence[Letter]) -> dict[int, Ranges]:
        """Their numbers, by target. A letter that is under none is to be dropped."""
        by_target = defaultdict[int, Ranges](Ranges)
        for _, group in groupby(letters, Letter.envelope):
            alike = list(group)
            for target in self._targets_of(alike[0]):
                bytes_max = self._body_bytes_max(target)
                for number, (_, _, body), _, _ in alike:
                    # One that can never fit would stand in the way of those that can.
                    fits = bytes_max is None or len(body) <= bytes_max
                    by_target[target if fits else NOWHERE].add(number, number + 1)
        return dict(by_target)

    def _body_bytes_max(self, target: int) -> int | None:
        if target == NOWHERE:
            return None
        settings = self._catalog.settings(target)
        refuses = settings.overflow != "drop-head" and not settings.dead_letters_overflow
        return settings.bytes_max if refuses else None

    def _targets_of(self, letter: Letter) -> Sequence[int]:
        if letter.reason == REDRIVE:  # If its queue has been deleted since, it rejoins this one.
            return [self.origin_of(letter.message) or self._id]
        catalog = self._catalog
        settings = self._catalog.settings(self._id)
        if settings.dead_letter_exchange is None:
            return ()
        headers = deaths.headers_of(letter.message)
        table = b""
        if catalog.routes_by_headers(self._vhost):
            properties = self._rewrite(letter)[1]
            table = inspect_properties(properties).headers
            if catalog.routes_by_properties(self._vhost):
                table = with_hashed_properties(table, properties)
        keys = deaths.dead_letter_keys(letter.message[0], headers, settings)
        routed = catalog.route(self._vhost, settings.dead_letter_exchange, keys, table)
        if not routed:
            return [NOWHERE] if settings.keeps_unroutable_dead_letters else ()
        visited = deaths.left_unaided(headers, self._name, letter.reason)
        targets = [target for target in routed if catalog.queues[target].name not in visited]
        if not targets:
            logger.warning(
                "dropped a dead letter of %r that was going round in a cycle", self._name
            )
        return targets

    def _addressed(self, letters: Sequence[Letter], target: int) -> _Runs:
        """The messages as `target` is to hold them."""
        runs: _Runs = []
        next_number, last_mark = 0, None
        for _, group in groupby(letters, Letter.envelope):
            alike = list(group)
            rejoins = alike[0].reason == REDRIVE and target == self._id
            route, properties, _ = alike[0].message if rejoins else self._rewrite(alike[0])
            mark = _mark_of(properties)
            for number, (_, _, body), _, _ in alike:
                if number != next_number or mark != last_mark:
                    runs.append((number, [], mark))
                runs[-1][1].append((route, properties, body))
                next_number = number + 1
                last_mark = mark
        return runs

    def _rewrite(self, letter: Letter) -> Message:
        _, message, reason, time_ms = letter
        if reason == REDRIVE:
            return deaths.as_published(message, deaths.history_of(deaths.headers_of(message))[0])
        settings = self._catalog.settings(self._id)
        return deaths.dead_letter(message, self._name, reason, time_ms, settings)


class SentLetters:
    """The `Consignment` of some letters that have been handed to their target's forwarder."""

    def __init__(self, forwarders: Forwarders, source: Source, target: int, runs: _Runs) -> None:
        self.confirmed = Ranges()
        self.was_refused = False
        self.count = self._unanswered = sum(len(messages) for _, messages, _ in runs)
        self._progress = Signal()
        self._sender = Sender(forwarders, self._on_resolved, source)
        for number, messages, mark in runs:
            # As mandatory ones, they are refused if their target is deleted, and so routed again.
            self._sender.send(number, messages, [target], mark, mandatory=True)

    def _on_resolved(self, numbers: Ranges, outcome: Outcome, _: str) -> None:
        if outcome is Outcome.CONFIRMED:
            self.confirmed |= numbers
        self.was_refused |= outcome is Outcome.REFUSED
        self._unanswered -= len(numbers)
        self._progress.notify()

    async def answered(self, timeout_s: float) -> bool:
        return await self._progress.until(lambda: not self._unanswered, timeout_s)

    def abandon(self) -> None:
        self._sender.abandon()


def _first_batch(runs: _Runs) -> _Runs:
    """Up to the run that fills a batch by its size."""
    room = BATCH_BYTES_MAX
    for count, (_, messages, _) in enumerate(runs, 1):
        if (room := room - weight_of(messages)) <= 0:
            return runs[:count]
    return runs


def _mark_of(properties: bytes) -> Mark:
    traits = inspect_properties(properties)
    has_marks = ORDER_KEY in traits.headers or b"BCC" in traits.headers
    headers = split_table(traits.headers) if has_marks else {}
    headers.pop(DELAY, None)  # It has had its delay.
    return marks_of(traits, headers)
