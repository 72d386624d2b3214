"""Publishes a queue's outbox to its dead-letter exchange, with the queue as producer."""

import logging
from typing import TYPE_CHECKING

from broker.node.sender import Sender
from broker.protocol.message import Message, Outcome
from broker.protocol.properties import inspect_properties
from broker.queues import commands
from broker.queues.deaths import dead_letter
from broker.queues.marks import marks_of
from broker.queues.outbox import Parcel
from broker.queues.reader import Reader
from broker.ranges import Ranges

if TYPE_CHECKING:
    from broker.node.led_queue import LedQueue

logger = logging.getLogger("broker.queues")

ROUND_MESSAGES_MAX = 256
ROUND_BYTES_MAX = 1 << 20
RETRY_S = 1.0


class DeadLetterMover:
    """A round at a time. Confirmed messages leave the outbox, and refused ones go to its back
    under new numbers. The rest keep their numbers, so a repeat is recognised and not doubled."""

    def __init__(self, led: "LedQueue") -> None:
        self._led = led
        self._reader = Reader(led, led.state.live, self.wake)
        self._sender: Sender | None = None
        self._busy = False
        self._out: dict[int, int] = {}  # The queue's number, by the producer's.
        self._moved, self._refused = Ranges(), Ranges()

    def wake(self) -> None:
        if not self._busy and self._led.state.outbox.parcels:
            self._resume_in(0)

    def stop(self) -> None:
        if self._sender:
            self._sender.abandon()

    def _resume_in(self, delay_s: float) -> None:
        self._busy = True
        self._led.later(delay_s, self._start_round)

    def _start_round(self) -> None:
        led, self._busy = self._led, False
        if led.node.unready_reason() or led.id not in led.node.catalog.queues:
            self._resume_in(RETRY_S)
            return
        letters = self._read()
        if not letters:
            if not led.state.outbox.parcels:
                self._reader.release()
            return
        self._busy, self._moved, self._refused = True, Ranges(), Ranges()
        self._out = {parcel.first_number: parcel.start for parcel, _ in letters}
        self._sender = Sender(
            led.node,
            lambda numbers, outcome, _: led.run(self._on_resolved, numbers, outcome),
            producer=b"queue %d" % led.id,
            epoch=led.term,
            resent_below=1 << 63,
        )
        for parcel, message in letters:
            self._send(self._sender, parcel, message)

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

    def _send(self, sender: Sender, parcel: Parcel, message: Message) -> None:
        catalog, settings = self._led.node.catalog, self._led.settings
        queue, exchange = catalog.queues[self._led.id], settings.dead_letter_exchange
        letter = dead_letter(message, queue.name, parcel.reason, parcel.time_ms, settings)
        traits = inspect_properties(letter.message[1])
        routed = (
            ()
            if exchange is None
            else catalog.route(queue.vhost, exchange, letter.keys, traits.headers)
        )
        targets = [q for q in routed if catalog.queues[q].name not in letter.left_unaided]
        if targets:
            sender.send(parcel.first_number, [letter.message], targets, marks_of(traits))
            return
        if routed:
            logger.warning(
                "dropped a dead letter of %r that was going round in a cycle", queue.name
            )
        waits = settings.keeps_unroutable_dead_letters and exchange is not None and not routed
        number = Ranges.span(parcel.first_number, parcel.first_number + 1)
        self._on_resolved(number, Outcome.REFUSED if waits else Outcome.CONFIRMED)

    def _on_resolved(self, numbers: Ranges, outcome: Outcome) -> None:
        for number in numbers:
            own = self._out.pop(number)
            if outcome is not Outcome.UNKNOWN:
                (self._moved if outcome is Outcome.CONFIRMED else self._refused).add(own, own + 1)
        if not self._out:
            self.stop()
            delay_s = 0 if self._moved else RETRY_S
            command = commands.MOVED, self._moved.bounds, self._refused.bounds
            self._led.propose(command, lambda _: self._resume_in(delay_s))
