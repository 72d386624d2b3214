"""Publishes a queue's outbox, with the queue as producer: dead letters go to its dead-letter
exchange, and redriven ones back to the queues that they died in."""

import logging
from typing import TYPE_CHECKING

from broker.node.forwarding.sender import Sender
from broker.protocol.message import Message, Outcome
from broker.protocol.properties import inspect_properties
from broker.protocol.tables import split_table
from broker.queues.deaths import as_published, dead_letter, last_death
from broker.queues.leader.reader import BodyReader
from broker.queues.marks import DELAY, marks_of
from broker.queues.replicated import commands
from broker.queues.replicated.outbox import REDRIVE, Parcel
from broker.queues.replicated.producers import queue_as_producer
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.leading.led_queue import LedQueue

logger = logging.getLogger("broker.queues")

ROUND_MESSAGES_MAX = 256
ROUND_BYTES_MAX = 1 << 20
RETRY_S = 1.0


def way_back(led: "LedQueue", message: Message) -> tuple[Message, int] | None:
    """A dead letter as it was published, and the queue that it died in, if that is another and
    still exists."""
    catalog, death = led.node.catalog, last_death(message)
    origin = death and catalog.find_queue(led.vhost, death["queue"])
    if death and origin and origin.id != led.id:
        return as_published(message, death), origin.id
    return None


class DeadLetterMover:
    """A round at a time. Confirmed messages leave the outbox, and refused ones go to its back
    under new numbers. The rest keep their numbers, so a repeat is recognised and not doubled."""

    def __init__(self, led: "LedQueue") -> None:
        self._led = led
        self._reader = BodyReader(led, led.state.live, self.wake)
        self._busy = False
        # By queue, the messages that it has confirmed and another has not: a retry passes it by.
        self._taken: dict[int, Ranges] = {}
        # The round under way.
        self._senders: dict[int, Sender] = {}
        self._awaited = 0
        self._out: dict[int, int] = {}  # The queue's number, by the producer's.
        self._refused, self._unknown = Ranges(), Ranges()

    def wake(self) -> None:
        if not self._busy and self._led.state.outbox.parcels:
            self._resume_in(0)

    def stop(self) -> None:
        while self._senders:
            self._senders.popitem()[1].abandon()

    def _resume_in(self, delay_s: float) -> None:
        self._busy = True
        self._led.later(delay_s, self._start_round)

    def _start_round(self) -> None:
        led, self._busy = self._led, False
        may_misroute = led.node.unready_reason() or led.may_be_stale()
        if may_misroute or led.id not in led.node.catalog.queues:
            self._resume_in(RETRY_S)
            return
        letters = self._read()
        if not letters:
            if not led.state.outbox.parcels:
                self._reader.release()
            return
        self._busy, self._refused, self._unknown = True, Ranges(), Ranges()
        self._out = {parcel.first_number: parcel.start for parcel, _ in letters}
        self._awaited = 1  # This loop counts as one, so that no answer ends the round early.
        for parcel, message in letters:
            (self._send_back if parcel.reason == REDRIVE else self._send_on)(parcel, message)
        self._count_answers(1)

    def _read(self) -> list[tuple[Parcel, Message]]:
        letters: list[tuple[Parcel, Message]] = []
        size = 0
        for parcel in self._led.state.outbox.parcels:
            at = parcel.start
            while at < parcel.stop:
                room = ROUND_MESSAGES_MAX - len(letters) if size < ROUND_BYTES_MAX else 0
                wanted = self._led.state.outbox.messages.between(at, at + 4096) if room else None
                found = self._reader.take(wanted, min(room, parcel.stop - at)) if wanted else ()
                if not found:
                    return letters
                letters += [(parcel.part(n, n + 1), m) for n, m in enumerate(found, at)]
                at, size = at + len(found), size + len(found) * self._reader.bytes_each
        return letters

    def _send_on(self, parcel: Parcel, message: Message) -> None:
        catalog, settings = self._led.node.catalog, self._led.settings
        queue, exchange = catalog.queues[self._led.id], settings.dead_letter_exchange
        letter = dead_letter(message, queue.name, parcel.reason, parcel.time_ms, settings)
        headers = inspect_properties(letter.message[1]).headers
        routed = (
            () if exchange is None else catalog.route(queue.vhost, exchange, letter.keys, headers)
        )
        targets = [q for q in routed if catalog.queues[q].name not in letter.left_unaided]
        for target in targets:
            self._send(parcel, letter.message, target)
        if routed and not targets:
            logger.warning(
                "dropped a dead letter of %r that was going round in a cycle", queue.name
            )
        if settings.keeps_unroutable_dead_letters and exchange is not None and not routed:
            self._refused.add(parcel.start, parcel.stop)

    def _send_back(self, parcel: Parcel, message: Message) -> None:
        """If its queue has been deleted since it was chosen, it rejoins this one."""
        self._send(parcel, *(way_back(self._led, message) or (message, self._led.id)))

    def _send(self, parcel: Parcel, message: Message, target: int) -> None:
        if parcel.start in self._taken.get(target, ()):
            return
        self._awaited += 1
        traits = inspect_properties(message[1])
        headers = split_table(traits.headers)
        headers.pop(DELAY, None)  # It has had its delay.
        sender = self._senders.get(target) or self._open_sender(target)
        # A mandatory one is refused, and so routed again, if its target is deleted meanwhile.
        mandatory = parcel.reason == REDRIVE or self._led.settings.keeps_unroutable_dead_letters
        sender.send(parcel.first_number, [message], [target], marks_of(traits, headers), mandatory)

    def _open_sender(self, target: int) -> Sender:
        led = self._led
        sender = self._senders[target] = Sender(
            led.node,
            lambda numbers, outcome, _: led.run(self._on_resolved, target, numbers, outcome),
            producer=queue_as_producer(led.id),
            epoch=led.term,
            resent_below=1 << 63,
        )
        sender.lowest_unresolved = next(iter(self._out))  # The next leader repeats a whole round.
        return sender

    def _on_resolved(self, target: int, numbers: Ranges, outcome: Outcome) -> None:
        messages = Ranges.of(self._out[number] for number in numbers)
        if outcome is Outcome.CONFIRMED:
            self._taken[target] = self._taken.get(target, Ranges()) | messages
        elif outcome is Outcome.REFUSED:
            self._refused |= messages
        else:
            self._unknown |= messages
        self._count_answers(len(numbers))

    def _count_answers(self, count: int) -> None:
        self._awaited -= count
        if self._awaited:
            return
        self.stop()
        moved = Ranges.of(self._out.values()) - self._refused - self._unknown
        self._taken = {q: left for q, taken in self._taken.items() if (left := taken - moved)}
        command = commands.MOVED, moved.bounds, (self._refused - self._unknown).bounds
        self._led.propose(command, lambda _: self._resume_in(0 if moved else RETRY_S))
