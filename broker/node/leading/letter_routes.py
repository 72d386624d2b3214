"""Where each letter in a queue's outbox goes, and in what form: a dead one through the dead-letter
exchange, and a redriven one back to the queue that it died in."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Final, NamedTuple

from broker.catalog.catalog import Catalog
from broker.protocol.message import Message
from broker.protocol.properties import inspect_properties
from broker.protocol.tables import split_table
from broker.queues import deaths
from broker.queues.marks import DELAY, ORDER_KEY, Mark, marks_of
from broker.queues.replicated.outbox import REDRIVE
from broker.ranges import Ranges

logger = logging.getLogger("broker.queues")

# In place of a queue id, for a letter that must wait until the definitions change.
NOWHERE: Final = -1


class Letter(NamedTuple):
    number: int
    message: Message
    reason: str
    time_ms: int

    def envelope(self) -> tuple[object, ...]:
        """Letters that agree in this are routed and rewritten alike."""
        return self.message[0], self.message[1], self.reason, self.time_ms // 1000


class LetterRoutes:
    def __init__(self, catalog: Catalog, queue_id: int, vhost: str, name: str) -> None:
        self._catalog, self._id, self._vhost, self._name = catalog, queue_id, vhost, name

    def origin_of(self, message: Message) -> int | None:
        """The queue that it last died in, if that is another one and still exists."""
        history = deaths.history_of(deaths.headers_of(message))
        origin = self._catalog.find_queue(self._vhost, history[0]["queue"]) if history else None
        return origin.id if origin and origin.id != self._id else None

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
        catalog, settings = self._catalog, self._catalog.settings(self._id)
        if settings.dead_letter_exchange is None:
            return ()
        headers, table = deaths.headers_of(letter.message), b""
        if catalog.routes_by_headers(self._vhost):
            table = inspect_properties(self._rewrite(letter)[1]).headers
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

    def addressed(
        self, letters: Sequence[Letter], target: int
    ) -> list[tuple[int, list[Message], Mark]]:
        """The messages as `target` is to hold them, in runs, each with its first letter number."""
        runs: list[tuple[int, list[Message], Mark]] = []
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
                next_number, last_mark = number + 1, mark
        return runs

    def _rewrite(self, letter: Letter) -> Message:
        _, message, reason, time_ms = letter
        if reason == REDRIVE:
            return deaths.as_published(message, deaths.history_of(deaths.headers_of(message))[0])
        settings = self._catalog.settings(self._id)
        return deaths.dead_letter(message, self._name, reason, time_ms, settings)


def _mark_of(properties: bytes) -> Mark:
    traits = inspect_properties(properties)
    has_marks = ORDER_KEY in traits.headers or b"BCC" in traits.headers
    headers = split_table(traits.headers) if has_marks else {}
    headers.pop(DELAY, None)  # It has had its delay.
    return marks_of(traits, headers)
