"""Applies commands to a queue's state as its log would."""

import msgpack

from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.records import flatten
from broker.storage.entry import COMMAND, Entry


class Driver:
    def __init__(self):
        self.state = QueueState()
        self.entries = []
        self.next_number = 1 << 40

    def apply(self, kind, *fields, size=0):
        command = flatten(kind(*fields))
        first = self.next_number if size else 0
        self.next_number += size
        entry = Entry(len(self.entries) + 1, 1, COMMAND, first, size, msgpack.packb(command), b"")
        self.entries.append(entry)
        return self.state.apply(entry)

    def enqueue(self, start, stop, *, previous=0, epoch=(0, 1), lowest=1, producer=b"p", **rest):
        """The producer's numbers [start, stop), by default of one byte each and unmarked."""
        count = stop - start
        origin = producer, epoch, previous, lowest, rest.get("finished")
        return self.apply(
            commands.Enqueue,
            (),
            rest.get("time_ms", 0),
            [(origin, (start, stop), rest.get("passed_over", ()))],
            rest.get("sizes", [1] * count),
            rest.get("marks", [(count, {})]),
            rest.get("limit"),
            rest.get("seen", False),
            rest.get("columns"),
            size=count,
        )
