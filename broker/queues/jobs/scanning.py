"""Reads a queue's messages by number, a step at a time. Any leader can take the next step."""

from typing import NamedTuple

from broker.protocol.message import Message
from broker.queues.jobs.host import JobHost
from broker.ranges import Ranges

_MESSAGES_MAX = 2000


class Scanned(NamedTuple):
    """Some messages, and the span of numbers that is left. It is empty at the end."""

    found: dict[int, Message]
    start: int
    stop: int


async def scan(host: JobHost, numbers: Ranges, start: int, stop: int | None) -> Scanned:
    """The first of `numbers` in this span. With no `stop`, it ends at the last that is there now,
    so that a scan does not follow a queue that keeps growing."""
    if stop is None:
        await host.barrier()  # A leader that has been replaced would name too low a number.
        stop = max(start, numbers.last + 1) if numbers else start
    if not (wanted := numbers.between(start, stop).head(_MESSAGES_MAX)):
        return Scanned({}, stop, stop)
    found = await host.read(wanted)
    return Scanned(found, max(found, default=wanted.first) + 1, stop)
